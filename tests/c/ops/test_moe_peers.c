/* Ranks that differ, come late, stall or die. Rank 1 of 3 is the odd one. */
#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "cases.h"
#include "scene.h"
#include "trap.h"

#define LAYER ON(3, 9, 9, 9), .route = route_evenly, .mapped = true

static struct {
    _Atomic int64_t left_at;
    atomic_int returned;
} * seen;

static int share_notes(void **state)
{
    (void)state;
    seen = shared_allocate(sizeof *seen);
    return 0;
}

static void run_layer(test_ranks plan, void (*body)(scene *at))
{
    scene_run_planned((moe_case){LAYER}, plan, body);
}

static mw_status trim(scene *at)
{
    return mw_workspace_trim(at->workspace);
}

static mw_status barrier(scene *at)
{
    return mw_shmem_barrier(at->self->group);
}

static mw_status reserve(scene *at)
{
    return mw_moe_reserve(at->call.moe, 100, 0);
}

static mw_status forward(scene *at)
{
    return moe_call_forward(&at->call);
}

static mw_status backward(scene *at)
{
    return moe_call_backward(&at->call);
}

static mw_status backward_for_x(scene *at)
{
    moe_call call = at->call;
    call.gradients.wanted = MW_MOE_WANT_X;
    return moe_call_backward(&call);
}

static void expect_mismatch(scene *at, mw_status status, const char *difference)
{
    assert_fails(status, MW_ERROR_MISMATCH, "rank 1", difference);
    moe_check_untouched(&at->call);
    moe_check_passes(&at->call);
    moe_poison_outputs(&at->call);
}

static void check_other_calls(scene *at)
{
    const struct {
        const char *difference;
        mw_status (*usual)(scene *at), (*odd)(scene *at);
    } calls[] = {
        {"barrier", forward, barrier},  {"barrier", forward, trim},
        {"reserve", forward, reserve},  {"backward", forward, backward},
        {"forward", backward, forward}, {"gradients", backward, backward_for_x},
    };
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        expect_mismatch(at, (at->rank == 1 ? calls[i].odd : calls[i].usual)(at),
                        calls[i].difference);
}

static void check_other_layers(scene *at)
{
    const struct {
        const char *difference;
        moe_case spec;
    } layers[] = {
        {"the next layer", {"the next layer", LAYER}},
        {"38", {LAYER, .hidden = 38}},
        {"22", {LAYER, .intermediate = 22}},
        {"experts", {LAYER, .experts = 6}},
        {"top_k", {LAYER, .top_k = 2}},
        {"bfloat16", {LAYER, .dtype = MW_BFLOAT16}},
        {"activation", {LAYER, .activation.kind = MW_GEGLU}},
    };
    for (size_t i = 0; i < COUNT_OF(layers); i++) {
        moe_problem problem = moe_problem_create(layers[i].spec);
        moe_call odd = moe_call_create(&problem, at->workspace, at->rank);
        expect_mismatch(at, moe_call_forward(at->rank == 1 ? &odd : &at->call),
                        layers[i].difference);
        moe_check_untouched(&odd);
        moe_call_free(&odd);
        moe_problem_free(&problem);
    }
}

/* Two micro-batches may have the same routing, and still each rank needs the same one. */
static void check_other_handles(scene *at)
{
    moe_call later = at->call;
    assert_ok(moe_call_forward(&at->call));
    assert_ok(moe_call_forward(&later));
    moe_poison_outputs(&at->call);
    expect_mismatch(at, moe_call_backward(at->rank == 1 ? &later : &at->call), "forward pass");
    mw_moe_saved_release(later.saved);
}

static void ranks_make_different_calls(void **state)
{
    (void)state;
    run_layer((test_ranks){0}, check_other_calls);
    run_layer((test_ranks){0}, check_other_layers);
    run_layer((test_ranks){0}, check_other_handles);
}

static void check_late_rank(scene *at)
{
    const double late = 0.6;
    moe_check_passes(&at->call);
    if (at->rank == 1)
        sleep_seconds(late);
    clock_t before = clock();
    moe_check_forward(&at->call);
    assert_true((double)(clock() - before) / CLOCKS_PER_SEC < late / 4);
}

static void the_others_sleep_until_a_late_rank_comes(void **state)
{
    (void)state;
    run_layer((test_ranks){0}, check_late_rank);
}

static void be_killed(void)
{
    seen->left_at = mw_now();
    raise(SIGKILL);
}

static void exit_early(void)
{
    seen->left_at = mw_now();
    _exit(0);
}

static void stall(void)
{
    await_counter(&seen->returned, 1);
    _exit(0);
}

/* What rank 1 does in place of its pass, or in the middle of it, on first touching `port`. */
typedef struct mishap {
    void (*happen)(void);
    mw_status (*pass)(scene *at);
    int port;
} mishap;

#define BEFORE_THE_CALL MOE_PORTS

static const mishap moments[] = {
    {NULL, forward, BEFORE_THE_CALL}, {NULL, forward, MOE_X},        {NULL, forward, MOE_DOWN},
    {NULL, backward, MOE_DY},         {NULL, backward, MOE_GATE_UP},
};

/* Returns on the other ranks only. */
static mw_status suffer(scene *at)
{
    const mishap *what = at->context;
    at->call.launch.workers = at->rank == 2 ? 3 : 1;
    moe_check_passes(&at->call);
    ranks_meet(at->self);
    if (at->rank == 1 && what->port == BEFORE_THE_CALL)
        what->happen();
    else if (at->rank == 1)
        trap_set(at->call.ports[what->port].data, at->call.ports[what->port].bytes, what->happen);
    return what->pass(at);
}

static void check_death(scene *at)
{
    assert_fails(suffer(at), MW_ERROR_PEER, "rank 1");
    assert_true(mw_now() - seen->left_at < 2000000000);
    assert_int_not_equal(forward(at), MW_OK);
    assert_non_null(strstr(mw_last_error(), "rank 1"));
}

static void a_rank_is_killed_or_exits(void **state)
{
    (void)state;
    for (size_t i = 0; i < 2 * COUNT_OF(moments); i++) {
        mishap what = moments[i / 2];
        what.happen = i % 2 ? be_killed : exit_early;
        run_layer((test_ranks){.context = &what, .killed = i % 2 << 1}, check_death);
    }
}

static void check_closing(scene *at)
{
    moe_check_passes(&at->call);
    if (at->rank != 1)
        assert_fails(forward(at), MW_ERROR_PEER, "rank 1");
}

static void a_rank_skips_its_last_call(void **state)
{
    (void)state;
    run_layer((test_ranks){0}, check_closing);
}

static void check_timeout(scene *at)
{
    assert_fails(suffer(at), MW_ERROR_TIMEOUT, "rank 1", "stage", "wanted", "saw");
    seen->returned = 1;
}

static void a_rank_is_absent_or_stalls(void **state)
{
    (void)state;
    const mishap stalls[] = {{stall, forward, BEFORE_THE_CALL}, {stall, backward, MOE_DY}};
    for (size_t i = 0; i < COUNT_OF(stalls); i++) {
        seen->returned = 0;
        scene_run_planned((moe_case){ON(2, 9, 9), .mapped = true},
                          (test_ranks){.context = &stalls[i], .timeout = 1.5}, check_timeout);
    }
}

static int cancel_from_the_caller(void *caller)
{
    assert_true(pthread_equal(pthread_self(), *(pthread_t *)caller));
    return 1;
}

static void check_cancelled_wait(scene *at)
{
    moe_check_passes(&at->call);
    pthread_t caller = pthread_self();
    if (at->rank == 0) {
        at->call.launch.cancel = (mw_cancel){cancel_from_the_caller, &caller};
        assert_fails(forward(at), MW_ERROR_CANCELLED, "cancel");
    }
    ranks_meet(at->self);
    if (at->rank != 0)
        assert_fails(forward(at), MW_ERROR_PEER, "rank 0");
}

static void take_long(void)
{
    sleep_seconds(0.2);
}

static void check_cancelled_work(scene *at)
{
    moe_call *call = &at->call;
    pthread_t caller = pthread_self();
    call->launch.workers = 1;
    moe_check_passes(call);
    call->launch.cancel = (mw_cancel){cancel_from_the_caller, &caller};
    trap_set(call->ports[MOE_GATE_UP].data, call->ports[MOE_GATE_UP].bytes, take_long);
    assert_fails(forward(at), MW_ERROR_CANCELLED, "cancel");
    assert_null(call->saved);
    call->launch.cancel.poll = NULL;
    moe_check_passes(call);
}

static void the_cancel_hook_ends_a_wait_or_long_work(void **state)
{
    (void)state;
    run_layer((test_ranks){0}, check_cancelled_wait);
    scene_run((moe_case){.experts = 100, ON(1, 200), .mapped = true}, check_cancelled_work);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_make_different_calls),
        cmocka_unit_test(the_others_sleep_until_a_late_rank_comes),
        cmocka_unit_test(a_rank_is_killed_or_exits),
        cmocka_unit_test(a_rank_skips_its_last_call),
        cmocka_unit_test(a_rank_is_absent_or_stalls),
        cmocka_unit_test(the_cancel_hook_ends_a_wait_or_long_work),
    };
    return cmocka_run_group_tests(tests, share_notes, NULL);
}
