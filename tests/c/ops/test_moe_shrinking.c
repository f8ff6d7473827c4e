/* Memory that a long batch took goes back, and a steady loop keeps what it needs. */
#include <stdio.h>
#include <stdlib.h>

#include "cases.h"
#include "runtime/demand.h"
#include "scene.h"

enum {
    LONG = 2000,
    /* On several ranks, the marks fall first and the buffers after them. */
    UNUSED_CALLS = 2 * MW_FIRST_WAIT + 80
};

static moe_case of_tokens(int ranks, int tokens)
{
    return (moe_case){SIZES(128, 16, 4, 2), ON(ranks, tokens, tokens), .route = route_evenly};
}

static void step(moe_call *call)
{
    moe_check_passes(call);
    mw_moe_saved_release(call->saved);
    call->saved = NULL;
}

/* So many launches of a batch of two tokens. */
static void run_short(const scene *at, int launches)
{
    moe_problem problem = moe_problem_create(of_tokens(at->self->ranks, 2));
    moe_call call = moe_call_create(&problem, at->workspace, at->rank);
    mw_moe *own = call.moe;
    call.moe = at->call.moe;
    call.launch.workers = 1;
    for (int i = 0; i < launches; i += 2)
        step(&call);
    call.moe = own;
    moe_call_free(&call);
    moe_problem_free(&problem);
}

static void run_long(scene *at)
{
    at->call.launch.workers = 1;
    step(&at->call);
}

static void on_one_and_two_ranks(void (*body)(scene *at))
{
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run(of_tokens(ranks, LONG), body);
}

static void check_return(scene *at)
{
    run_short(at, 2);
    mw_workspace_stats small = scene_stats(at);
    run_long(at);
    mw_workspace_stats full = scene_stats(at);
    run_short(at, UNUSED_CALLS);
    mw_workspace_stats after = scene_stats(at);
    assert_true(after.private_bytes - small.private_bytes <=
                (full.private_bytes - small.private_bytes) / 20);
    assert_true(after.symmetric_bytes <= full.symmetric_bytes / 20);
    assert_true(after.saved_bytes <= full.saved_bytes / 20);

    /* The batch has come back, so the loop's second round is the last to allocate. */
    run_long(at);
    int64_t growths = scene_stats(at).growths;
    run_short(at, UNUSED_CALLS);
    run_long(at);
    assert_int_equal(scene_stats(at).growths, growths);
}

static void a_long_batchs_memory_returns_unless_the_batch_does(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_return);
}

static void check_reserved(scene *at)
{
    moe_problem problem = moe_problem_create(of_tokens(at->self->ranks, LONG / 8));
    moe_call medium = moe_call_create(&problem, at->workspace, at->rank);
    medium.launch.workers = 1;
    run_long(at);
    mw_workspace_stats full = scene_stats(at);
    assert_ok(mw_moe_reserve(medium.moe, LONG / 8, 1));
    run_short(at, UNUSED_CALLS);
    mw_workspace_stats after = scene_stats(at);
    assert_true(after.saved_bytes <= full.saved_bytes / 4);
    assert_true(after.symmetric_bytes <= full.symmetric_bytes / 2);
    step(&medium);
    assert_int_equal(scene_stats(at).growths, after.growths);
    moe_call_free(&medium);
    assert_true(scene_stats(at).saved_bytes >= after.saved_bytes / 2);
    moe_problem_free(&problem);
}

static void what_was_reserved_stays(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_reserved);
}

static int64_t resident_shared_bytes(void)
{
    static const char field[] = "RssShmem:";
    char line[256];
    int64_t bytes = -1;
    FILE *status = fopen("/proc/self/status", "r");
    assert_non_null(status);
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, sizeof field - 1) == 0)
            bytes = strtoll(line + sizeof field - 1, NULL, 10) << 10;
    fclose(status);
    return bytes;
}

/* Only rank 0 replaces its layer, as a garbage collector might. */
static void check_gone(scene *at)
{
    run_long(at);
    mw_workspace_stats full = scene_stats(at);
    int64_t shared = resident_shared_bytes();
    if (at->rank == 0) {
        mw_moe_destroy(at->call.moe);
        assert_true(scene_stats(at).private_bytes <= MW_LITTLE_BYTES);
        assert_int_equal(scene_stats(at).saved_bytes, 0);
        if (at->self->group)
            assert_true(shared - resident_shared_bytes() >= full.symmetric_bytes / 2);
        mw_moe_options options = moe_case_options(&at->call.problem->spec);
        assert_ok(mw_moe_create(at->workspace, &options, &at->call.moe));
    }
    run_long(at);
}

static void a_layers_memory_goes_with_it(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_gone);
}

static void check_closed(scene *at)
{
    moe_check_passes(&at->call);
    for (int i = 0; i < 2; i++)
        assert_ok(mw_workspace_close(at->workspace));
    assert_fails(moe_call_forward(&at->call), MW_ERROR_STATE, "closed");
    assert_fails(mw_workspace_refuse(at->workspace, "late"), MW_ERROR_STATE, "closed");
}

static void a_closed_workspace_refuses_calls(void **state)
{
    (void)state;
    scene_run(of_tokens(2, 3), check_closed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_batchs_memory_returns_unless_the_batch_does),
        cmocka_unit_test(what_was_reserved_stays),
        cmocka_unit_test(a_layers_memory_goes_with_it),
        cmocka_unit_test(a_closed_workspace_refuses_calls),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
