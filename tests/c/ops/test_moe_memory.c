/* What the layer allocates, and what it does when it cannot. The linker passes the library's
 * allocations through this file. */
#include <errno.h>
#include <sys/mman.h>

#include "cases.h"
#include "scene.h"

static atomic_int allocations;
static atomic_int doomed; /* The number of the allocation that is to fail, from 1. */

#define WRAP(function, failure, parameters, arguments)                                             \
    void *__real_##function parameters;                                                            \
    void *__wrap_##function parameters;                                                            \
    void *__wrap_##function parameters                                                             \
    {                                                                                              \
        if (++allocations != doomed)                                                               \
            return __real_##function arguments;                                                    \
        errno = ENOMEM;                                                                            \
        return failure;                                                                            \
    }

// NOLINTBEGIN(bugprone-reserved-identifier)
WRAP(malloc, NULL, (size_t bytes), (bytes))
WRAP(calloc, NULL, (size_t count, size_t bytes), (count, bytes))
WRAP(realloc, NULL, (void *old, size_t bytes), (old, bytes))
WRAP(aligned_alloc, NULL, (size_t alignment, size_t bytes), (alignment, bytes))
WRAP(mmap, MAP_FAILED, (void *at, size_t bytes, int access, int flags, int file, off_t offset),
     (at, bytes, access, flags, file, offset))
// NOLINTEND(bugprone-reserved-identifier)

/* Fails the `number`th allocation of a first pass on the last rank. Returns whether there was one.
 */
static bool check_failure(const scene *at, bool backward, int number)
{
    atomic_int *last_failure = (atomic_int *)at->context;
    bool culprit = at->rank == at->self->ranks - 1;
    mw_workspace *workspace = NULL;
    assert_ok(mw_workspace_create(at->self->group, &workspace));
    moe_call call = moe_call_create(at->call.problem, workspace, at->rank);
    if (backward)
        assert_ok(moe_call_forward(&call));
    moe_poison_outputs(&call);

    allocations = 0;
    doomed = culprit ? number : 0;
    mw_status status = (backward ? moe_call_backward : moe_call_forward)(&call);
    doomed = 0;
    if (culprit)
        *last_failure = allocations >= number;
    ranks_meet(at->self);
    bool failed = *last_failure;
    if (status != MW_OK) {
        assert_true(failed);
        if (culprit)
            assert_fails(status, MW_ERROR_MEMORY, "memory");
        else
            assert_true(strstr(mw_last_error(), "rank 1") && strstr(mw_last_error(), "memory"));
        moe_check_untouched(&call);
    } else {
        moe_check_port(&call, backward ? MOE_D_X : MOE_Y);
    }
    moe_check_passes(&call);
    moe_call_free(&call);
    assert_ok(mw_workspace_trim(workspace));
    mw_workspace_destroy(workspace);
    return failed;
}

static void check_failures(scene *at)
{
    moe_check_passes(&at->call);
    for (int backward = 0; backward < 2; backward++) {
        int number = 1;
        while (check_failure(at, backward, number))
            number++;
        assert_true(number > 1);
    }
}

static void each_allocation_of_a_pass_may_fail(void **state)
{
    (void)state;
    atomic_int *last_failure = shared_allocate(sizeof *last_failure);
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run_planned((moe_case){SIZES(9, 5, 4, 2), ON(ranks, 8, 7)},
                          (test_ranks){.context = last_failure}, check_failures);
    shared_free(last_failure, sizeof *last_failure);
}

static void check_creation(scene *at)
{
    mw_moe_options options = moe_case_options(&at->call.problem->spec);
    mw_status status = MW_ERROR_MEMORY;
    for (doomed = 1; status != MW_OK; doomed++) {
        mw_workspace *workspace = NULL;
        mw_moe *moe = NULL;
        allocations = 0;
        status = mw_workspace_create(NULL, &workspace);
        status = status ? status : mw_moe_create(workspace, &options, &moe);
        if (allocations >= doomed)
            assert_fails(status, MW_ERROR_MEMORY, "memory");
        else
            assert_ok(status);
        mw_moe_destroy(moe);
        mw_workspace_destroy(workspace);
    }
    assert_true(doomed > 3);
    doomed = 0;
}

static void each_allocation_of_a_creation_may_fail(void **state)
{
    (void)state;
    scene_run((moe_case){0}, check_creation);
}

static void check_beyond_the_machine(scene *at)
{
    assert_int_not_equal(mw_moe_reserve(at->call.moe, INT64_C(1) << 38, 1), MW_OK);
    assert_non_null(strstr(mw_last_error(), "memory"));
    moe_check_passes(&at->call);
}

static void more_than_the_machine_has_is_an_error(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run((moe_case){ON(ranks, 8, 7)}, check_beyond_the_machine);
}

/* One launch a pass, and no allocation. */
static void check_steady(const scene *at, moe_call *call)
{
    mw_workspace_stats before = scene_stats(at);
    allocations = 0;
    moe_check_passes(call);
    assert_int_equal(allocations, 0);
    mw_workspace_stats after = scene_stats(at);
    assert_int_equal(after.launches, before.launches + 2);
    assert_int_equal(after.growths, before.growths);
}

static void check_high_water_mark(scene *at)
{
    int ranks = at->self->ranks;
    const moe_case smaller[] = {
        {"another layer", ON(ranks, 90, 90), .route = route_evenly},
        {"fewer tokens", ON(ranks, 3, 0)},
        {"another routing", ON(ranks, 20, 30), .route = route_by_slot},
        {"a narrower layer", SIZES(20, 8, 4, 2), ON(ranks, 60, 60), ALL_IN(MW_BFLOAT16)},
    };
    moe_check_passes(&at->call);
    check_steady(at, &at->call);
    for (size_t i = 0; i < COUNT_OF(smaller); i++) {
        mw_moe_saved_release(at->call.saved);
        at->call.saved = NULL;
        moe_problem problem = moe_problem_create(smaller[i]);
        moe_call call = moe_call_create(&problem, at->workspace, at->rank);
        check_steady(at, &call);
        moe_call_free(&call);
        moe_problem_free(&problem);
    }
    check_steady(at, &at->call);
}

static void layers_share_a_workspace_below_its_high_water_mark(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run((moe_case){ON(ranks, 90, 90), .route = route_evenly}, check_high_water_mark);
}

static void check_reserving(scene *at)
{
    at->call.launch.workers = 0;
    assert_ok(mw_moe_reserve(at->call.moe, at->call.inputs.tokens, 1));
    int64_t before = scene_stats(at).launches;
    moe_check_passes(&at->call);
    assert_int_equal(scene_stats(at).launches, before + 2);

    mw_workspace_stats full = scene_stats(at);
    assert_true(full.private_bytes > 0 && full.saved_bytes > 0);
    assert_ok(mw_workspace_trim(at->workspace));
    assert_int_equal(scene_stats(at).saved_bytes, full.saved_bytes);
    moe_check_backward(&at->call);
    mw_moe_saved_release(at->call.saved);
    at->call.saved = NULL;
    assert_ok(mw_workspace_trim(at->workspace));
    mw_workspace_stats empty = scene_stats(at);
    assert_int_equal(empty.private_bytes + empty.symmetric_bytes + empty.saved_bytes, 0);
    moe_check_passes(&at->call);
}

static void reserving_and_trimming(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run((moe_case){.experts = 6, ON(ranks, 300, 300), .route = route_evenly},
                  check_reserving);
}

static void measure(scene *at)
{
    moe_check_passes(&at->call);
    mw_workspace_stats stats = scene_stats(at);
    *(_Atomic int64_t *)at->context +=
        stats.private_bytes + stats.symmetric_bytes + stats.saved_bytes;
}

static void memory_follows_the_slots_and_not_the_experts(void **state)
{
    (void)state;
    _Atomic int64_t *bytes = shared_allocate(2 * sizeof *bytes);
    for (int i = 0; i < 2; i++)
        scene_run_planned((moe_case){SIZES(2, 1, i ? 384 : 8, 8), ON(2, 16000, 16000)},
                          (test_ranks){.context = &bytes[i]}, measure);
    /* One bit for each token and expert would be 1.5 MB more. */
    assert_in_range(bytes[1], 1, bytes[0] + 32000 * 384 / 8);
    shared_free(bytes, 2 * sizeof *bytes);
}

static void check_saved_bytes(scene *at)
{
    const moe_case *spec = &at->call.problem->spec;
    int64_t slots = spec->tokens[0] * spec->top_k;
    int64_t values = slots * 2 * spec->intermediate * 4;
    at->call.inputs.recompute = 1;
    moe_check_passes(&at->call);
    assert_in_range(scene_stats(at).saved_bytes, 0, values / 8);
    at->call.inputs.recompute = 0;
    moe_check_passes(&at->call);
    assert_in_range(scene_stats(at).saved_bytes, values, values * 3 / 2);
}

static void only_the_values_before_the_activation_are_saved(void **state)
{
    (void)state;
    scene_run((moe_case){SIZES(64, 32, 4, 2), ON(1, 200), .route = route_evenly},
              check_saved_bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_allocation_of_a_pass_may_fail),
        cmocka_unit_test(each_allocation_of_a_creation_may_fail),
        cmocka_unit_test(more_than_the_machine_has_is_an_error),
        cmocka_unit_test(layers_share_a_workspace_below_its_high_water_mark),
        cmocka_unit_test(reserving_and_trimming),
        cmocka_unit_test(memory_follows_the_slots_and_not_the_experts),
        cmocka_unit_test(only_the_values_before_the_activation_are_saved),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
