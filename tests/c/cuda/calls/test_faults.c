/* Failures that a kernel meets, or that other ranks cause. The last rank is the culprit. */
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "ops/trap.h"
#include "passes.h"

static bool is_culprit(const scene *at)
{
    return at->rank == at->self->ranks - 1;
}

static void set_id(const scene *at, const moe_call *call, double id)
{
    if (is_culprit(at))
        tensor_set(&call->ports[MOE_IDS], 5, id);
}

static void mend_id(const scene *at, const moe_call *call)
{
    set_id(at, call, call->values[MOE_IDS][5]);
}

static mw_status pass_with_bad_id(const scene *at, moe_call *call, mw_status (*pass)(moe_call *))
{
    set_id(at, call, 77);
    mw_status status = pass(call);
    mend_id(at, call);
    return status;
}

static mw_status bad_id_forward(const scene *at, moe_call *call)
{
    return pass_with_bad_id(at, call, moe_call_forward);
}

static mw_status bad_id_backward(const scene *at, moe_call *call)
{
    return pass_with_bad_id(at, call, moe_call_backward);
}

static mw_status bad_argument(const scene *at, moe_call *call)
{
    moe_call spoilt = *call;
    spoilt.inputs.x_stride = is_culprit(at) ? -3 : 0;
    return moe_call_backward(&spoilt);
}

static mw_status bindings_refusal(const scene *at, moe_call *call)
{
    return is_culprit(at) ? mw_workspace_refuse(call->workspace, "a reason")
                          : moe_call_forward(call);
}

static mw_status other_direction(const scene *at, moe_call *call)
{
    return (is_culprit(at) ? moe_call_backward : moe_call_forward)(call);
}

static mw_status other_gradients(const scene *at, moe_call *call)
{
    moe_call spoilt = *call;
    spoilt.gradients.wanted = is_culprit(at) ? MW_MOE_WANT_X : MW_MOE_WANT_DOWN;
    return moe_call_backward(&spoilt);
}

/* Those outputs hold NaN, and all else is as it was. */
static void check_spoilt(moe_call *call, int first, int end)
{
    for (tensor *output = call->ports + first; output < call->ports + end; output++) {
        assert_true(!tensor_count(output) || !tensor_is_poison(output));
        for (int64_t i = 0; i < tensor_count(output); i++)
            assert_true(isnan(tensor_get(output, i)));
        tensor_poison(output);
    }
    moe_check_untouched(call);
}

static void check_messages(scene *at)
{
    static mw_status (*const mishaps[])(const scene *, moe_call *) = {
        bad_id_forward,   bad_id_backward, bad_argument,
        bindings_refusal, other_direction, other_gradients};
    mw_workspace *on_cpu = NULL;
    assert_ok(mw_workspace_create(at->self->group, &on_cpu));
    moe_call model = moe_call_create(at->call.problem, on_cpu, at->rank);
    moe_check_passes(&model);
    moe_check_passes(&at->call);
    for (size_t i = 0; i < (at->self->ranks > 1 ? COUNT_OF(mishaps) : 3); i++) {
        mw_failure wanted;
        mw_failure_keep(&wanted, mishaps[i](at, &model));
        assert_int_equal(wanted.status == MW_OK, mishaps[i] == bindings_refusal && is_culprit(at));
        moe_poison_outputs(&at->call);
        assert_int_equal(mishaps[i](at, &at->call), wanted.status);
        if (wanted.status != MW_OK)
            assert_string_equal(mw_last_error(), wanted.message);
        if (mishaps[i] == bad_id_backward)
            check_spoilt(&at->call, MOE_D_X, MOE_PORTS);
        else
            check_spoilt(&at->call, MOE_Y, MOE_Y + (mishaps[i] == bad_id_forward));
        moe_check_forward(&model);
        moe_check_forward(&at->call);
    }
    moe_check_backward(&at->call);
    moe_call_free(&model);
    mw_workspace_destroy(on_cpu);
}

static void a_failure_reads_as_on_the_cpu_and_the_next_call_works(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_messages);
}

static void expect_bad_id(const scene *at, mw_status status, const char *id)
{
    assert_fails(status, is_culprit(at) ? MW_ERROR_ARGUMENT : MW_ERROR_PEER, id, "token 2");
}

static void check_next_call(scene *at)
{
    moe_call *call = &at->call;
    set_id(at, call, 77);
    assert_ok(begin_forward(call));
    assert_cuda(cudaDeviceSynchronize());
    mend_id(at, call);
    expect_bad_id(at, begin_forward(call), "77");
    assert_null(call->saved);
    assert_ok(mw_workspace_check(at->workspace, NULL));
    check_spoilt(call, MOE_Y, MOE_Y + 1);
    moe_check_passes(call);
}

/* Launches that were queued behind a failed one still run. */
static void check_first_of_several(scene *at)
{
    moe_call calls[2] = {moe_call_create(at->call.problem, at->workspace, at->rank),
                         moe_call_create(at->call.problem, at->workspace, at->rank)};
    moe_check_forward(&calls[0]);
    moe_check_forward(&calls[1]);
    moe_check_passes(&at->call);
    moe_poison_outputs(&at->call);
    hold held = {0};
    hold_begin(&held, &at->call);
    for (int i = 0; i < 2; i++) {
        calls[i].launch.stream = held.stream;
        set_id(at, &calls[i], 77 + i);
        assert_ok(begin_forward(&calls[i]));
    }
    assert_ok(begin_forward(&at->call));
    assert_ok(begin_backward(&at->call));
    hold_end(&held, &at->call);
    expect_bad_id(at, mw_workspace_check(at->workspace, NULL), "77");
    assert_ok(mw_workspace_check(at->workspace, NULL));
    check_results(&at->call);
    moe_call_free(&calls[0]);
    moe_call_free(&calls[1]);
}

/* The rank that has not checked fails its next call, and so that call fails on all. */
static void check_by_one_rank(scene *at)
{
    moe_call *call = &at->call;
    set_id(at, call, 77);
    assert_ok(begin_forward(call));
    assert_cuda(cudaDeviceSynchronize());
    mend_id(at, call);
    if (is_culprit(at))
        expect_bad_id(at, mw_workspace_check(at->workspace, NULL), "77");
    assert_fails(begin_forward(call), MW_ERROR_PEER, "rank 1 refused", "77");
    moe_check_passes(call);
}

static void the_first_fault_comes_once_from_a_later_call(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_next_call);
    on_one_and_two_ranks(check_first_of_several);
    scene_run((moe_case){SMALL, ON(2, 8, 7)}, check_by_one_rank);
}

static void check_late_ids(scene *at)
{
    moe_call *call = &at->call;
    const int64_t slots[] = {2777, 4100};
    for (size_t i = 0; i < COUNT_OF(slots) && is_culprit(at); i++)
        tensor_set(&call->ports[MOE_IDS], slots[i], 77 + (double)i);
    assert_fails(moe_call_forward(call), is_culprit(at) ? MW_ERROR_ARGUMENT : MW_ERROR_PEER,
                 "token 1388, slot 1 has id 77");
    for (size_t i = 0; i < COUNT_OF(slots) && is_culprit(at); i++)
        tensor_set(&call->ports[MOE_IDS], slots[i], call->values[MOE_IDS][slots[i]]);
    moe_check_forward(call);
}

static void a_large_call_names_its_first_bad_id(void **state)
{
    (void)state;
    scene_run((moe_case){SMALL, ON(2, 1, 2100)}, check_late_ids);
}

typedef enum moment {
    BEFORE_THE_CALL,
    BEFORE_THE_KERNEL,
    IN_THE_KERNEL /* Only the host form can be held up there. */
} moment;

static struct {
    moment when;
    void (*happen)(void);
    atomic_int *has_ended; /* The other rank's test. */
} mishap;

static void be_killed(void)
{
    raise(SIGKILL);
}

static void stall(void)
{
    await_counter(mishap.has_ended, 1);
    _exit(0);
}

/* Returns on rank 0 only, which waits as a caller does that knows nothing of the workspace. */
static mw_status suffer(scene *at)
{
    moe_call *call = &at->call;
    hold held = {0};
    moe_check_forward(call);
    ranks_meet(at->self);
    if (is_culprit(at)) {
        const tensor *down = &call->ports[MOE_DOWN];
        int64_t offset = (int64_t)((uintptr_t)down->data % (uintptr_t)getpagesize());
        if (mishap.when == BEFORE_THE_KERNEL)
            hold_begin(&held, call);
        if (mishap.when == IN_THE_KERNEL)
            trap_set(down->data - offset, offset + down->bytes, mishap.happen);
        if (mishap.when != BEFORE_THE_CALL)
            assert_ok(begin_forward(call));
        if (mishap.when == IN_THE_KERNEL)
            assert_cuda(cudaDeviceSynchronize());
        mishap.happen();
    }
    MW_TRY(begin_forward(call));
    assert_cuda(cudaDeviceSynchronize());
    return mw_workspace_check(at->workspace, NULL);
}

static void at_each_moment(void (*happen)(void), double timeout, void (*body)(scene *at))
{
    mishap.happen = happen;
    for (mishap.when = 0; mishap.when < IN_THE_KERNEL + ON_HOST_FORM; mishap.when++) {
        mishap.has_ended = shared_allocate(sizeof *mishap.has_ended);
        scene_run_planned((moe_case){SMALL, ON(2, 8, 7)},
                          (test_ranks){.timeout = timeout, .killed = (happen == be_killed) << 1},
                          body);
        shared_free(mishap.has_ended, sizeof *mishap.has_ended);
    }
}

static void check_death(scene *at)
{
    assert_fails(suffer(at), MW_ERROR_PEER, "rank 1 died");
    assert_fails(moe_call_forward(&at->call), MW_ERROR_PEER, "rank 1 died");
}

static void a_rank_is_killed(void **state)
{
    (void)state;
    at_each_moment(be_killed, 0, check_death);
}

static void check_death_in_blocking_launch(scene *at)
{
    if (!is_culprit(at))
        setenv("CUDA_LAUNCH_BLOCKING", "1", 1);
    check_death(at);
}

static void a_rank_is_killed_while_a_launch_blocks(void **state)
{
    (void)state;
    mishap.happen = be_killed;
    mishap.when = BEFORE_THE_KERNEL;
    scene_run_planned((moe_case){SMALL, ON(2, 8, 7)}, (test_ranks){.killed = 2},
                      check_death_in_blocking_launch);
}

static void check_timeout(scene *at)
{
    assert_fails(suffer(at), MW_ERROR_TIMEOUT, "timed out after", "waited for rank 1",
                 mishap.when == IN_THE_KERNEL ? "stage \"await" : "stage \"agree\"", "wanted",
                 "saw", "MEGAWEAVE_TIMEOUT");
    assert_int_not_equal(moe_call_forward(&at->call), MW_OK);
    assert_non_null(strstr(mw_last_error(), "rank 1"));
    *mishap.has_ended = 1;
}

static void a_rank_never_comes_or_stalls(void **state)
{
    (void)state;
    /* A real device takes seconds to start. */
    at_each_moment(stall, ON_HOST_FORM ? 1.5 : 15, check_timeout);
}

static int say_yes(void *context)
{
    (void)context;
    return 1;
}

static void check_cancel(scene *at)
{
    moe_call *call = &at->call;
    hold held = {0};
    moe_check_forward(call);
    if (is_culprit(at))
        hold_begin(&held, call);
    assert_ok(begin_forward(call));
    if (!is_culprit(at)) {
        assert_fails(mw_workspace_check(at->workspace, &(mw_cancel){say_yes}), MW_ERROR_CANCELLED,
                     "cancel");
        assert_cuda(cudaDeviceSynchronize());
        assert_int_not_equal(moe_call_forward(call), MW_OK);
    }
    ranks_meet(at->self);
    if (is_culprit(at)) {
        hold_end(&held, call);
        assert_fails(mw_workspace_check(at->workspace, NULL), MW_ERROR_PEER, "rank 0", "cancel");
    }
}

static void the_cancel_hook_stops_a_waiting_kernel(void **state)
{
    (void)state;
    scene_run((moe_case){SMALL, ON(2, 8, 7)}, check_cancel);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failure_reads_as_on_the_cpu_and_the_next_call_works),
        cmocka_unit_test(the_first_fault_comes_once_from_a_later_call),
        cmocka_unit_test(a_large_call_names_its_first_bad_id),
        cmocka_unit_test(a_rank_is_killed),
        cmocka_unit_test(a_rank_is_killed_while_a_launch_blocks),
        cmocka_unit_test(a_rank_never_comes_or_stalls),
        cmocka_unit_test(the_cancel_hook_stops_a_waiting_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
