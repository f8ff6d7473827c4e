/* The limits of docs/limits.md. At each one the call works, or says that memory is lacking. Past it
 * the refusal names the value and the limit, and needs no memory to speak of. */
#include <limits.h>
#include <stdio.h>
#include <sys/resource.h>

#include "base/machine.h"
#include "megaweave/megaweave.h"
#include "shmem/group.h"
#include "stress/footprint.h"
#include "stress/size.h"
#include "support/check.h"
#include "support/ranks.h"

#define SPEC(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

enum {
    MAX_WIDTH = 1 << 28,
    MAX_EXPERTS = 1 << 18,
    MAX_RANKS_OF_A_GROUP = 4096,
    MAX_WORKERS = 4096
};

/* The sizes of a layer, of which each row of `limits` changes one. */
enum {
    HIDDEN,
    INTERMEDIATE,
    EXPERTS,
    TOP_K,
    SHARED,
    STREAMS,
    ROUNDS,
    RANKS,
    SIZES
};

static mw_status plan_experts(const int64_t *s, mw_image **image)
{
    return mw_moe_plan(SPEC(mw_moe_options, NULL, s[HIDDEN], s[INTERMEDIATE], s[EXPERTS], s[TOP_K]),
                       0, (int)s[RANKS], 1, image);
}

static mw_status plan_gate(const int64_t *s, mw_image **image)
{
    return mw_gate_plan(SPEC(mw_gate_options, s[HIDDEN], s[EXPERTS], s[TOP_K]), 1, image);
}

static mw_status plan_block(const int64_t *s, mw_image **image)
{
    return mw_block_plan(
        SPEC(mw_block_options, NULL, s[HIDDEN], s[INTERMEDIATE], s[EXPERTS], s[TOP_K], s[SHARED]),
        0, (int)s[RANKS], 1, image);
}

static mw_status plan_mhc(const int64_t *s, mw_image **image)
{
    return mw_mhc_plan(SPEC(mw_mhc_options, s[HIDDEN], s[STREAMS], s[ROUNDS]), 1, image);
}

typedef struct limit {
    mw_status (*plan)(const int64_t *sizes, mw_image **image);
    int which;
    const char *name;
    int most;
} limit;

static const limit limits[] = {
    {plan_experts, HIDDEN, "hidden_size", MAX_WIDTH},
    {plan_experts, INTERMEDIATE, "intermediate_size", MAX_WIDTH},
    {plan_experts, EXPERTS, "experts", MAX_EXPERTS},
    {plan_experts, TOP_K, "top_k", MAX_WIDTH},
    {plan_experts, RANKS, "ranks", 1 << 20},
    {plan_gate, HIDDEN, "hidden_size", MAX_WIDTH},
    {plan_gate, EXPERTS, "experts", MAX_WIDTH},
    {plan_gate, TOP_K, "top_k", 8},
    {plan_block, HIDDEN, "hidden_size", MAX_WIDTH},
    {plan_block, INTERMEDIATE, "intermediate_size", MAX_WIDTH},
    {plan_block, EXPERTS, "experts", MAX_EXPERTS},
    {plan_block, SHARED, "shared", MAX_WIDTH},
    {plan_block, RANKS, "ranks", 1 << 20},
    {plan_mhc, HIDDEN, "hidden_size", MAX_WIDTH},
    {plan_mhc, STREAMS, "streams", 8},
    {plan_mhc, ROUNDS, "sinkhorn_rounds", 1 << 16},
};

static mw_status plan_with(const limit *l, int64_t value)
{
    int64_t sizes[SIZES] = {16, 16, 8, 2, 16, 4, 20, 1};
    sizes[l->which] = value;
    mw_image *image = NULL;
    mw_status status = l->plan(sizes, &image);
    mw_image_destroy(image);
    return status;
}

static void cap_address_space(int64_t mib)
{
    rlim_t most = (rlim_t)(footprint_field("VmSize:") * 1024 + (mib << 20));
    assert_true(IS_SANITIZED || setrlimit(RLIMIT_AS, &(struct rlimit){most, most}) == 0);
}

static void in_a_process(void (*body)(test_rank *self), int ranks)
{
    ranks_run((test_ranks){.ranks = ranks, .no_group = ranks == 1}, body);
}

static void check_past(test_rank *self)
{
    (void)self;
    cap_address_space(4);
    for (const limit *l = limits; l < limits + COUNT_OF(limits); l++) {
        char most[32];
        snprintf(most, sizeof most, "%d", l->most);
        assert_fails(plan_with(l, l->most + 1), MW_ERROR_ARGUMENT, l->name, most);
        assert_fails(plan_with(l, l->which == RANKS ? INT_MAX : INT64_MAX), MW_ERROR_ARGUMENT,
                     l->name, most);
        assert_fails(plan_with(l, -1), MW_ERROR_ARGUMENT, "-1");
    }
    mw_shmem_id id;
    mw_shmem *group = NULL;
    assert_ok(mw_shmem_id_create(&id));
    assert_fails(mw_shmem_open(&id, 0, MAX_RANKS_OF_A_GROUP + 1, NULL, &group), MW_ERROR_ARGUMENT,
                 "1 to 4096 ranks");
}

static void past_a_limit_the_refusal_names_it(void **state)
{
    (void)state;
    in_a_process(check_past, 1);
}

static void check_at(test_rank *self)
{
    (void)self;
    /* The largest images take seconds, and the quick form has too little memory for them. */
    bool has_room = QUICK_OR_FULL(false, true);
    cap_address_space(has_room ? 2048 : 8);
    for (const limit *l = limits; l < limits + COUNT_OF(limits); l++) {
        bool is_large = l->which == RANKS || l->most == MAX_EXPERTS;
        if (has_room || !is_large)
            assert_ok(plan_with(l, l->most));
        else if (!IS_SANITIZED)
            assert_fails(plan_with(l, l->most), MW_ERROR_MEMORY, "out of memory");
    }
}

static void at_a_limit_only_memory_can_lack(void **state)
{
    (void)state;
    in_a_process(check_at, 1);
}

static mw_status copy_in_stages(int stages, int64_t parts)
{
    mw_graph *g = NULL;
    mw_image *image = NULL;
    assert_ok(mw_graph_create("copies", 1, &g));
    mw_tensor x =
        mw_graph_tensor(g, SPEC(mw_tensor_spec, "x", MW_ROLE_INPUT, .columns = 1, .parts = parts));
    for (int i = 0; i < stages; i++) {
        char name[32];
        snprintf(name, sizeof name, "copy %d", i);
        x = mw_graph_elementwise(g, SPEC(mw_elementwise_spec, name, MW_COPY, x));
    }
    mw_status status = mw_graph_compile(g, &image);
    mw_image_destroy(image);
    mw_graph_destroy(g);
    return status;
}

static void check_graphs(test_rank *self)
{
    (void)self;
    cap_address_space(16);
    assert_fails(copy_in_stages(16385, 1), MW_ERROR_ARGUMENT, "16384 stages");
    assert_fails(copy_in_stages(1, (1 << 22) + 1), MW_ERROR_ARGUMENT, "4194305 parts", "4194304");
}

static void a_graph_past_its_limits_is_refused(void **state)
{
    (void)state;
    in_a_process(check_graphs, 1);
}

/* The most ranks of a group, all on this host, would need 2 TiB. */
static void mailboxes_that_do_not_fit_are_refused(void **state)
{
    (void)state;
    mw_shmem group = {.ranks = MAX_RANKS_OF_A_GROUP,
                      .slot_bytes = MW_STEP_PAYLOAD_BYTES(MAX_RANKS_OF_A_GROUP),
                      .heap = {.fd = -1, .sharers = MAX_RANKS_OF_A_GROUP}};
    if (mw_machine_free_bytes() > mw_mailbox_bytes(&group) * group.ranks) {
        print_message("machine: has memory for all mailboxes\n");
        skip();
    }
    assert_fails(mw_segment_create(&group, 1, 0), MW_ERROR_MEMORY, "mailboxes", "available");
}

/* A pass that saves values has no waves. Nothing is read or written, so one number stands for every
 * tensor. */
static void check_tokens(test_rank *self)
{
    float any = 0;
    mw_workspace *workspace = NULL;
    mw_moe *moe = NULL;
    assert_ok(mw_workspace_create(self->group, &workspace));
    assert_ok(mw_moe_create(workspace, SPEC(mw_moe_options, NULL, 1, 1, 2, 1), &moe));
    mw_moe_inputs *inputs = SPEC(mw_moe_inputs, .x = &any, .ids = &any, .routing_weights = &any,
                                 .ids_dtype = MW_INT32, .gate_up = {&any}, .down = {&any});
    for (int bits = 40; bits < 63; bits++) {
        bool is_culprit = self->rank == self->ranks - 1;
        inputs->tokens = is_culprit ? INT64_C(1) << bits : 0;
        mw_saved *saved = NULL;
        mw_status status = mw_moe_forward(moe, inputs, NULL, &any, &saved);
        assert_true(is_culprit ? status == MW_ERROR_MEMORY || status == MW_ERROR_ARGUMENT
                               : status == MW_ERROR_PEER);
        assert_true(strstr(mw_last_error(), "out of memory") ||
                    strstr(mw_last_error(), "overflows 64 bits"));
    }
    inputs->tokens = 0;
    assert_fails(mw_moe_forward(moe, inputs, SPEC(mw_launch_options, MAX_WORKERS + 1), NULL, NULL),
                 MW_ERROR_ARGUMENT, "workers is 4097", "4096");
    assert_ok(mw_moe_forward(moe, inputs, NULL, NULL, NULL));
    mw_moe_destroy(moe);
    mw_workspace_destroy(workspace);
}

static void tokens_are_limited_by_memory_alone(void **state)
{
    (void)state;
    in_a_process(check_tokens, 1);
    in_a_process(check_tokens, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(past_a_limit_the_refusal_names_it),
        cmocka_unit_test(at_a_limit_only_memory_can_lack),
        cmocka_unit_test(a_graph_past_its_limits_is_refused),
        cmocka_unit_test(mailboxes_that_do_not_fit_are_refused),
        cmocka_unit_test(tokens_are_limited_by_memory_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
