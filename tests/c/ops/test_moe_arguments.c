/* A bad argument on one rank is an error on all, writes nothing, and the next call works. */
#include <math.h>

#include "cases.h"
#include "scene.h"

/* A value for one field of a struct, and a text that the error must hold. */
typedef struct fault {
    size_t offset, bytes;
    int64_t value;
    const char *text;
} fault;

#define FIELD(type, field) offsetof(type, field), sizeof((type){0}.field)
#define INPUT(field) FIELD(moe_call, inputs.field)
#define GRADIENT(field) FIELD(moe_call, gradients.field)
#define PORT(port) FIELD(moe_call, ports[port].data)
#define OPTION(field) FIELD(mw_moe_options, field)

static void spoil(void *target, const fault *what)
{
    int32_t narrow = (int32_t)what->value;
    memcpy((char *)target + what->offset, what->bytes == 4 ? (void *)&narrow : &what->value,
           what->bytes);
}

static const fault of_both_passes[] = {
    {INPUT(size), 0, "size"},
    {INPUT(tokens), -3, "-3"},
    {INPUT(x), 0, "\"x\""},
    {INPUT(x_stride), -37, "-37"},
    {INPUT(x_stride), INT64_MAX / 4, "overflow"},
    {INPUT(ids), 0, "\"ids\""},
    {INPUT(routing_weights), 0, "\"routing_weights\""},
    {INPUT(dtype), MW_INT32, "int32"},
    {INPUT(dtype), 99, "dtype"},
    {INPUT(ids_dtype), MW_FLOAT32, "float32"},
    {INPUT(routing_dtype), MW_BYTE, "routing"},
    {INPUT(layout), 2, "layout"},
    {INPUT(gate_up.data), 0, "gate_up is null"},
    {INPUT(gate_up.dtype), MW_INT64, "gate_up"},
    {INPUT(gate_up.strides.input), 2, "gate_up"},
    {INPUT(gate_up.strides.output), INT64_MAX / 8, "overflow"},
    {INPUT(down.data), 0, "down is null"},
    {INPUT(down.dtype), -1, "down"},
    {INPUT(down.strides.expert), -1, "down"},
    {INPUT(down.strides.expert), INT64_MAX - 9, "overflow"},
    {INPUT(gate_up_bias.dtype), MW_BYTE, "gate_up_bias"},
    {INPUT(down_bias.strides.output), 2, "down_bias"},
    {FIELD(moe_call, launch.size), 0, "size"},
    {FIELD(moe_call, launch.workers), -2, "-2"},
};

static const fault of_forward[] = {
    {INPUT(tokens), INT64_MAX / 2, "overflow"},
    {PORT(MOE_Y), 0, "\"y\""},
};

static const fault of_backward[] = {
    {PORT(MOE_DY), 0, "\"dy\""},
    {GRADIENT(size), 0, "size"},
    {GRADIENT(wanted), 1 << 20, "wanted"},
    {GRADIENT(x), 0, "gradient of x"},
    {GRADIENT(routing_weights), 0, "gradient of routing_weights"},
    {GRADIENT(gate_up.data), 0, "gate_up is null"},
    {GRADIENT(gate_up.strides.input), 3, "gate_up"},
    {GRADIENT(gate_up.strides.expert), 3, "overlap"},
    {GRADIENT(down.dtype), MW_INT32, "down"},
    {GRADIENT(down.strides.output), INT64_MAX / 8, "overflow"},
    {GRADIENT(gate_up_bias.data), 0, "gate_up_bias is null"},
    {GRADIENT(down_bias.strides.expert), -5, "down_bias"},
};

static bool is_culprit(const scene *at)
{
    return at->rank == at->self->ranks / 2;
}

static void expect_refusal(const scene *at, mw_status status, const char *text)
{
    if (is_culprit(at))
        assert_fails(status, MW_ERROR_ARGUMENT, text);
    else
        assert_fails(status, MW_ERROR_PEER, "rank 1", text);
}

static void check_recovery(scene *at)
{
    moe_check_untouched(&at->call);
    moe_check_passes(&at->call);
    moe_poison_outputs(&at->call);
}

static void check_faults(scene *at, const fault *faults, size_t count, bool backward)
{
    for (size_t i = 0; i < count; i++) {
        moe_call call = at->call;
        if (is_culprit(at))
            spoil(&call, &faults[i]);
        call.saved = backward ? call.saved : NULL;
        expect_refusal(at, (backward ? moe_call_backward : moe_call_forward)(&call),
                       faults[i].text);
        assert_true(backward || !call.saved);
        check_recovery(at);
    }
}

static void on_one_and_three_ranks(void (*body)(scene *at))
{
    for (int ranks = 1; ranks <= 3; ranks += 2)
        scene_run((moe_case){SIZES(9, 5, 6, 3), ON(ranks, 8, 7, 6), .biased = true, .padding = 1,
                             .wide_ids = ranks == 3},
                  body);
}

static void check_fields(scene *at)
{
    check_faults(at, of_both_passes, COUNT_OF(of_both_passes), false);
    check_faults(at, of_forward, COUNT_OF(of_forward), false);
    check_faults(at, of_both_passes, COUNT_OF(of_both_passes), true);
    check_faults(at, of_backward, COUNT_OF(of_backward), true);
    check_faults(at, &(fault){INPUT(tokens), 5, "tokens"}, 1, true);
}

static void bad_fields(void **state)
{
    (void)state;
    on_one_and_three_ranks(check_fields);
}

static void check_ids(scene *at)
{
    const struct {
        double id;
        const char *text;
    } ids[] = {{6, "6"}, {-2, "-2"}, {-0x1p31, "-2147483648"}, {0x1p32, "4294967296"}};
    moe_call *call = &at->call;
    const int64_t index = 4 * 3 + 1;
    for (size_t i = 0; i < COUNT_OF(ids) - !call->problem->spec.wide_ids; i++)
        for (int backward = 0; backward < 2; backward++) {
            mw_moe_saved_release(call->saved);
            call->saved = NULL;
            if (is_culprit(at))
                tensor_set(&call->ports[MOE_IDS], index, ids[i].id);
            mw_status status = (backward ? moe_call_backward : moe_call_forward)(call);
            expect_refusal(at, status, ids[i].text);
            expect_refusal(at, status, "token 4");
            expect_refusal(at, status, "slot 1");
            tensor_set(&call->ports[MOE_IDS], index, call->values[MOE_IDS][index]);
            check_recovery(at);
        }
}

static void ids_out_of_range(void **state)
{
    (void)state;
    on_one_and_three_ranks(check_ids);
}

static void check_null_structs(scene *at)
{
    moe_call *call = &at->call;
    bool bad = is_culprit(at);
    expect_refusal(
        at,
        mw_moe_forward(call->moe, bad ? NULL : &call->inputs, NULL, call->ports[MOE_Y].data, NULL),
        "inputs");
    check_recovery(at);
    expect_refusal(at,
                   mw_moe_backward(call->moe, &call->inputs, call->saved, call->ports[MOE_DY].data,
                                   NULL, bad ? NULL : &call->gradients),
                   "gradients");
    check_recovery(at);
    expect_refusal(at, mw_moe_reserve(call->moe, bad ? -7 : 10, 1), "-7");
    check_recovery(at);

    if (bad)
        assert_ok(mw_workspace_refuse(at->workspace, "100%s a binding's reason"));
    else
        expect_refusal(at, moe_call_forward(call), "100%s a binding's reason");
    check_recovery(at);
}

static void null_structs_and_a_bindings_refusal(void **state)
{
    (void)state;
    on_one_and_three_ranks(check_null_structs);
}

static void check_foreign_handle(scene *at)
{
    moe_case spec = at->call.problem->spec;
    spec.intermediate = 2;
    moe_problem problem = moe_problem_create(spec);
    moe_call other = moe_call_create(&problem, at->workspace, at->rank);
    moe_check_forward(&other);
    assert_ok(moe_call_forward(&at->call));
    moe_poison_outputs(&at->call);
    moe_call call = at->call;
    call.saved = is_culprit(at) ? other.saved : call.saved;
    expect_refusal(at, moe_call_backward(&call), "saved");
    check_recovery(at);
    moe_call_free(&other);
    moe_problem_free(&problem);
}

static void a_handle_of_another_layer(void **state)
{
    (void)state;
    on_one_and_three_ranks(check_foreign_handle);
}

static void check_creation(scene *at)
{
    const fault faults[] = {
        {OPTION(size), 0, "size"},
        {OPTION(hidden_size), 0, "hidden_size"},
        {OPTION(hidden_size), INT64_MAX / 2, "4611686018427387903"},
        {OPTION(intermediate_size), -4, "-4"},
        {OPTION(intermediate_size), INT64_MAX, "intermediate_size"},
        {OPTION(experts), 0, "experts"},
        {OPTION(top_k), 0, "top_k"},
        {OPTION(activation.kind), 77, "77"},
    };
    const struct {
        mw_activation activation;
        const char *text;
    } activations[] = {
        {{MW_SWIGLU, .limit = -1}, "limit"},
        {{MW_SWIGLU, .limit = NAN}, "limit"},
        {{MW_SWIGLU, .alpha = 2}, "alpha"},
        {{MW_SWIGLU, .up_limit = 2}, "up_limit"},
        {{MW_GPT_OSS, .alpha = NAN}, "alpha"},
        {{MW_GEGLU, .limit = 3}, "limit"},
        {{MW_GEGLU_ERF, .limit = 3}, "limit"},
        {{MW_RELU2, .limit = 3}, "limit"},
        {{MW_SWIGLU_SOFTCAP, .limit = 0}, "limit"},
        {{MW_SWIGLU_SOFTCAP, .limit = INFINITY}, "limit"},
        {{MW_SWIGLU_SOFTCAP, .limit = 1, .up_limit = -1}, "up_limit"},
    };
    const mw_moe_options good = moe_case_options(&at->call.problem->spec);
    mw_moe *moe = NULL;
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        mw_moe_options options = good;
        spoil(&options, &faults[i]);
        assert_fails(mw_moe_create(at->workspace, &options, &moe), MW_ERROR_ARGUMENT,
                     faults[i].text);
    }
    for (size_t i = 0; i < COUNT_OF(activations); i++) {
        mw_moe_options options = good;
        options.activation = activations[i].activation;
        assert_fails(mw_moe_create(at->workspace, &options, &moe), MW_ERROR_ARGUMENT,
                     activations[i].text);
    }
    assert_null(moe);

    mw_workspace_stats stats = {0};
    assert_fails(mw_workspace_query(at->workspace, &stats), MW_ERROR_ARGUMENT, "size");
    stats.size = sizeof stats;
    const mw_moe_inputs *inputs = &at->call.inputs;
    const mw_status nulls[] = {
        mw_moe_create(NULL, &good, &moe),
        mw_moe_create(at->workspace, NULL, &moe),
        mw_moe_create(at->workspace, &good, NULL),
        mw_moe_reserve(NULL, 1, 0),
        mw_moe_forward(NULL, inputs, NULL, &stats, NULL),
        mw_moe_backward(NULL, inputs, NULL, &stats, NULL, &at->call.gradients),
        mw_workspace_create(NULL, NULL),
        mw_workspace_trim(NULL),
        mw_workspace_refuse(NULL, "none"),
        mw_workspace_query(NULL, &stats),
        mw_workspace_query(at->workspace, NULL),
    };
    for (size_t i = 0; i < COUNT_OF(nulls); i++)
        assert_int_equal(nulls[i], MW_ERROR_ARGUMENT);
    mw_moe_destroy(NULL);
    mw_moe_saved_release(NULL);
    mw_workspace_destroy(NULL);
}

static void bad_options_and_null_objects(void **state)
{
    (void)state;
    scene_run((moe_case){0}, check_creation);
}

/* A program that was built against a later header passes a longer struct. */
static void check_longer_struct(scene *at)
{
    struct {
        mw_moe_inputs known;
        int64_t later;
    } inputs = {at->call.inputs, 0};
    inputs.known.size = sizeof inputs;
    void *y = at->call.ports[MOE_Y].data;
    assert_fails(mw_moe_forward(at->call.moe, &inputs.known, NULL, y, NULL), MW_ERROR_ARGUMENT,
                 "mw_moe_inputs.size");
    assert_ok(mw_moe_forward(at->call.moe, &at->call.inputs, NULL, y, NULL));
    moe_check_port(&at->call, MOE_Y);
}

static void a_struct_of_another_release_is_refused(void **state)
{
    (void)state;
    scene_run((moe_case){0}, check_longer_struct);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_fields),
        cmocka_unit_test(ids_out_of_range),
        cmocka_unit_test(null_structs_and_a_bindings_refusal),
        cmocka_unit_test(a_handle_of_another_layer),
        cmocka_unit_test(bad_options_and_null_objects),
        cmocka_unit_test(a_struct_of_another_release_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
