/* One workspace under many handles, threads, groups and forks. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "scene.h"
#include "support/random.h"

static void check_traffic(scene *at)
{
    const moe_case *spec = &at->call.problem->spec;
    int64_t rows = spec->tokens[1] * spec->hidden * (int64_t)mw_dtype_size(spec->dtype);
    moe_check_passes(&at->call);
    int64_t before = scene_stats(at).sent_bytes;
    moe_check_forward(&at->call);
    int64_t between = scene_stats(at).sent_bytes;
    moe_check_backward(&at->call);
    if (at->rank == 1) {
        assert_in_range(between - before, rows, rows * 3 / 2);
        /* x may travel again, with dy. */
        assert_in_range(scene_stats(at).sent_bytes - between, rows, rows * 5 / 2);
    }
}

static void a_row_travels_once_to_a_rank_with_four_of_its_experts(void **state)
{
    (void)state;
    scene_run(
        (moe_case){SIZES(256, 3, 8, 4), ON(2, 0, 50), .route = route_by_slot, .dtype = MW_BFLOAT16},
        check_traffic);
}

/* Micro-batches of two layers go forward and backward in a seeded order that all ranks share. */
static void check_handles(scene *at)
{
    enum {
        BATCHES = 12
    };
    moe_problem problems[BATCHES];
    moe_call calls[BATCHES];
    mw_moe *layers[BATCHES];
    for (int i = 0; i < BATCHES; i++) {
        problems[i] = moe_problem_create((moe_case){
            SIZES(11 + i % 2, 7, 5, 2), ON(at->self->ranks, 1 + 9 * i, 30, i % 3), .seed = i});
        calls[i] = moe_call_create(&problems[i], at->workspace, at->rank);
        calls[i].inputs.recompute = i % 5 == 0;
        layers[i] = calls[i].moe;
        calls[i].moe = layers[i % 2];
        moe_check_forward(&calls[i]);
    }
    uint64_t order = 1;
    for (int step = 0; step < 5 * BATCHES; step++) {
        moe_call *call = &calls[random_below(&order, BATCHES)];
        (random_below(&order, 3) ? moe_check_backward : moe_check_forward)(call);
    }
    for (int i = 0; i < BATCHES; i++) {
        calls[i].moe = layers[i];
        moe_call_free(&calls[i]);
        moe_problem_free(&problems[i]);
    }
}

static void many_handles_wait_for_their_backward_passes(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 3; ranks += 2)
        scene_run((moe_case){.ranks = ranks}, check_handles);
}

static void check_lifetimes(scene *at)
{
    moe_check_passes(&at->call);
    mw_workspace_destroy(at->workspace);
    mw_moe_destroy(at->call.moe);
    at->workspace = NULL;
    at->call.moe = NULL;
    if (at->self->group)
        assert_ok(mw_shmem_close(at->self->group));
    at->self->group = NULL;
}

static void a_handle_outlives_its_layer_workspace_and_group(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run((moe_case){ON(ranks, 9, 9)}, check_lifetimes);
}

static void *repeat_passes(void *call)
{
    for (int i = 0; i < 20; i++)
        moe_check_passes(call);
    return NULL;
}

/* Threads 0 and 1 share a layer, thread 2 their workspace, and thread 3 only the pool. */
static void check_threads(scene *at)
{
    mw_workspace *apart = NULL;
    assert_ok(mw_workspace_create(NULL, &apart));
    moe_problem problems[4];
    moe_call calls[4];
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) {
        problems[i] = moe_problem_create((moe_case){ON(1, 5 + 6 * i), .seed = i});
        calls[i] = moe_call_create(&problems[i], i < 3 ? at->workspace : apart, 0);
        calls[i].launch.workers = 1 + i;
    }
    mw_moe *spare = calls[1].moe;
    calls[1].moe = calls[0].moe;
    for (int i = 0; i < 4; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, repeat_passes, &calls[i]), 0);
    for (int i = 0; i < 20; i++) {
        assert_true(scene_stats(at).launches >= 0);
        assert_ok(mw_workspace_trim(at->workspace));
        sleep_seconds(1e-3);
    }
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    calls[1].moe = spare;
    for (int i = 0; i < 4; i++) {
        moe_call_free(&calls[i]);
        moe_problem_free(&problems[i]);
    }
    mw_workspace_destroy(apart);
}

static void threads_take_turns(void **state)
{
    (void)state;
    scene_run((moe_case){0}, check_threads);
}

static void check_fork(scene *at)
{
    moe_check_passes(&at->call);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
#if defined(__SANITIZE_THREAD__)
        /* TSan cannot start a thread in the child of a process that has several. */
        at->call.launch.workers = 1;
#endif
        if (at->self->group) {
            assert_fails(moe_call_forward(&at->call), MW_ERROR_STATE, "fork");
        } else {
            moe_check_backward(&at->call);
            moe_check_passes(&at->call);
        }
        moe_call_free(&at->call);
        mw_workspace_destroy(at->workspace);
        _exit(0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    moe_check_backward(&at->call);
    moe_check_passes(&at->call);
}

static void a_forked_child_runs_alone_and_leaves_a_group_to_its_parent(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run((moe_case){ON(ranks, 40, 9)}, check_fork);
}

static void check_on_group(const scene *at, int first, int count)
{
    mw_shmem *group = ranks_open_group(at->self, first, count);
    if (!group)
        return;
    scene within = {.rank = at->rank - first};
    assert_ok(mw_workspace_create(group, &within.workspace));
    scene_check_case(&within, (moe_case){ON(count, 12, 7, 9)});
    mw_workspace_destroy(within.workspace);
    assert_ok(mw_shmem_close(group));
}

static void check_groups(scene *at)
{
    moe_check_forward(&at->call);
    check_on_group(at, 1, 2);
    moe_check_backward(&at->call);
    assert_ok(mw_shmem_close(at->self->group));
    at->self->group = NULL;
    check_on_group(at, 0, 2);
    check_on_group(at, 2, 1);
    check_on_group(at, 0, 3);
}

static void groups_beside_and_after_each_other(void **state)
{
    (void)state;
    scene_run((moe_case){ON(3, 9, 9, 9)}, check_groups);
}

/* Nothing but the passes themselves keeps these ranks in step. */
static void check_racing(scene *at)
{
    moe_problem problem = moe_problem_create(
        (moe_case){SIZES(5, 3, 3, 1), ON(3, 0, 1, 2), .route = route_by_slot, .seed = 1});
    moe_call small = moe_call_create(&problem, at->workspace, at->rank);
    uint64_t order = 1;
    uint64_t pauses = at->rank;
    for (int step = 0; step < 200; step++) {
        moe_call *call = random_below(&order, 2) ? &small : &at->call;
        call->launch.workers = 1 + random_below(&pauses, 2);
        if (!random_below(&pauses, 8))
            sleep_seconds(1e-3);
        (random_below(&order, 2) ? moe_check_backward : moe_check_forward)(call);
    }
    moe_call_free(&small);
    moe_problem_free(&problem);
}

static void a_fast_rank_never_overwrites_a_slow_ones_rows(void **state)
{
    (void)state;
    scene_run((moe_case){SIZES(16, 4, 5, 2), ON(3, 40, 3, 9)}, check_racing);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_row_travels_once_to_a_rank_with_four_of_its_experts),
        cmocka_unit_test(many_handles_wait_for_their_backward_passes),
        cmocka_unit_test(a_handle_outlives_its_layer_workspace_and_group),
        cmocka_unit_test(threads_take_turns),
        cmocka_unit_test(a_forked_child_runs_alone_and_leaves_a_group_to_its_parent),
        cmocka_unit_test(groups_beside_and_after_each_other),
        cmocka_unit_test(a_fast_rank_never_overwrites_a_slow_ones_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
