/* Values and gradients against float64. */
#include <math.h>
#include <sys/mman.h>

#include "cases.h"
#include "scene.h"

/* `pick` has a bit for each of the four gradients: it is added to, and not overwritten. */
static void check_adding(moe_call *call, unsigned pick)
{
    mw_moe_gradient *targets[] = {&call->gradients.gate_up, &call->gradients.down,
                                  &call->gradients.gate_up_bias, &call->gradients.down_bias};
    moe_poison_outputs(call);
    for (int which = 0; which < 4; which++) {
        int port = MOE_D_GATE_UP + which;
        targets[which]->accumulate = (int)(pick >> which & 1);
        for (int64_t i = 0; targets[which]->accumulate && i < tensor_count(&call->ports[port]); i++)
            tensor_set(&call->ports[port], i, call->values[port][i]);
    }
    assert_ok(moe_call_backward(call));
    for (int which = 0; which < 4; which++) {
        const tensor *sum = &call->ports[MOE_D_GATE_UP + which];
        for (int64_t i = 0; targets[which]->accumulate && i < tensor_count(sum); i++)
            tensor_set(sum, i, tensor_get(sum, i) / 2);
        targets[which]->accumulate = 0;
    }
    for (int port = MOE_D_X; port < MOE_PORTS; port++)
        moe_check_port(call, port);
}

/* With its elements poisoned too, all that a tensor spans must be poison. */
static void check_gaps(const tensor *output)
{
    for (int64_t i = 0; i < tensor_count(output); i++)
        tensor_poison_element(output, i);
    assert_true(tensor_is_poison(output));
}

static const moe_case *cases;
static size_t case_count;

static void check_case(scene *at)
{
    moe_call *call = &at->call;
    unsigned number = (unsigned)((const moe_case *)at->context - cases);
    call->launch.shuffle = back_end_is_cpu() ? 0 : number;
    moe_check_passes(call);
    for (int port = MOE_Y; port < MOE_PORTS; port++)
        check_gaps(&call->ports[port]);
    moe_check_untouched(call);
    if (number % back_end_stride())
        return;
    call->inputs.recompute = 1;
    moe_check_forward(call);
    check_adding(call, 15);
}

static void listed_case(void **state)
{
    scene_run_planned(*(const moe_case *)*state, (test_ranks){.context = *state}, check_case);
}

static void cases_on_one_rank(void **state)
{
    (void)state;
    scene_run_each(cases, case_count, 1, check_case);
}

static void cases_on_several_ranks(void **state)
{
    (void)state;
    unsigned seen = 1 << 1;
    for (size_t i = 0; i < case_count; i++) {
        int ranks = moe_case_complete(cases[i]).ranks;
        if (!(seen >> ranks & 1))
            scene_run_each(cases, case_count, ranks, check_case);
        seen |= 1U << ranks;
    }
}

static void check_subsets(scene *at)
{
    moe_call *call = &at->call;
    moe_check_forward(call);
    for (unsigned pick = 0; pick < 16; pick += back_end_stride())
        check_adding(call, pick);
    for (int pass = 0; pass < 2; pass++) {
        for (unsigned wanted = 0; wanted < 64; wanted += back_end_stride()) {
            call->gradients.wanted = wanted;
            moe_check_backward(call);
        }
        mw_moe_saved_release(call->saved);
        call->saved = NULL;
    }
}

static void each_subset_of_gradients_with_and_without_a_handle(void **state)
{
    (void)state;
    moe_case spec = {.hidden = 13, .intermediate = 6, .biased = true, .ranks = 1, .tokens = {9, 8}};
    for (; spec.ranks <= 2; spec.ranks++)
        scene_run(spec, check_subsets);
}

static void check_unwanted_are_null(scene *at)
{
    moe_call *call = &at->call;
    moe_check_forward(call);
    call->gradients = (mw_moe_gradients){
        .size = sizeof call->gradients, .wanted = MW_MOE_WANT_X, .x = call->gradients.x};
    moe_check_backward(call);
}

static void unwanted_gradients_need_no_buffer(void **state)
{
    (void)state;
    scene_run((moe_case){.biased = true}, check_unwanted_are_null);
}

static void check_idle_experts(scene *at)
{
    moe_call *call = &at->call;
    const int ports[] = {MOE_GATE_UP, MOE_DOWN, MOE_D_GATE_UP, MOE_D_DOWN};
    for (size_t i = 0; i < COUNT_OF(ports); i++) {
        const tensor *weights = &call->ports[ports[i]];
        size_t bytes = (size_t)weights->bytes / 4;
        for (size_t expert = 1; expert < 4; expert += 2)
            assert_int_equal(mprotect(weights->data + expert * bytes, bytes, PROT_NONE), 0);
    }
    call->gradients.gate_up.accumulate = call->gradients.down.accumulate = 1;
    moe_check_forward(call);
    assert_ok(moe_call_backward(call));
    moe_check_port(call, MOE_D_X);
}

static void adding_leaves_experts_without_tokens_alone(void **state)
{
    (void)state;
    scene_run((moe_case){SIZES(128, 128, 4, 1), ON(1, 8), .route = route_with_gaps, .mapped = true},
              check_idle_experts);
}

/* Tiles are some small multiple of a power of two, and the workspace must grow and serve again. */
static void check_batch_sizes(scene *at)
{
    const int64_t edges[] = {2, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4};
    for (size_t edge = 0; edge < COUNT_OF(edges); edge += back_end_stride())
        for (int64_t tokens = edges[edge] - 1; tokens <= edges[edge] + 1; tokens++)
            scene_check_case(at, (moe_case){SIZES(9, 3, 2, 2), ON(at->self->ranks, tokens, 0),
                                            .route = route_by_slot, .biased = true});
}

static void batches_around_each_tile_size(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run((moe_case){.ranks = ranks}, check_batch_sizes);
}

static void check_stale_values(scene *at)
{
    moe_call *call = &at->call;
    tensor_poison(&call->ports[MOE_X]);
    tensor_poison(&call->ports[MOE_DY]);
    assert_ok(moe_call_forward(call));
    assert_ok(moe_call_backward(call));
    assert_true(isnan(tensor_get(&call->ports[MOE_Y], 0)));
    mw_moe_saved_release(call->saved);
    call->saved = NULL;
    for (uint64_t step = 0; step < 2; step++)
        scene_check_case(at, (moe_case){ON(at->self->ranks, 30, 25), .seed = step});
}

static void a_workspace_full_of_nan_leaves_none(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run((moe_case){ON(ranks, 60, 60), .route = route_evenly}, check_stale_values);
}

/* An argument picks tests by a pattern, such as "gpt-oss*". */
int main(int argc, char **argv)
{
    static struct CMUnitTest tests[8 + MAX_CASES] = {
        cmocka_unit_test(each_subset_of_gradients_with_and_without_a_handle),
        cmocka_unit_test(unwanted_gradients_need_no_buffer),
        cmocka_unit_test(batches_around_each_tile_size),
        cmocka_unit_test(a_workspace_full_of_nan_leaves_none),
    };
    /* A GPU does not heed mprotect. */
    if (back_end_is_cpu()) {
        tests[4] = (struct CMUnitTest)cmocka_unit_test(adding_leaves_experts_without_tokens_alone);
    } else {
        tests[4] = (struct CMUnitTest)cmocka_unit_test(cases_on_one_rank);
        tests[5] = (struct CMUnitTest)cmocka_unit_test(cases_on_several_ranks);
    }
    case_count = moe_cases(&cases);
    for (size_t i = 0; i < case_count && (back_end_is_cpu() || argc > 1); i++)
        if (back_end_takes_mapped() || !moe_case_complete(cases[i]).mapped)
            tests[8 + i] = (struct CMUnitTest){.name = cases[i].name,
                                               .test_func = listed_case,
                                               .initial_state = (void *)&cases[i]};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
