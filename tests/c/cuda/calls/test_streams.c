/* A pass is work on the caller's stream, and leaves the rest of the caller's CUDA as it was. */
#include <pthread.h>
#include <stdlib.h>

#include "fake/fake_cuda.h"
#include "passes.h"

static void check_order(scene *at)
{
    moe_call *call = &at->call;
    tensor *x = &call->ports[MOE_X];
    void *kept = back_end_allocate((size_t)x->bytes, false);
    moe_check_passes(call);
    moe_poison_outputs(call);
    memcpy(kept, x->data, (size_t)x->bytes);
    tensor_poison(x);

    mw_workspace_stats before = scene_stats(at);
    hold held;
    hold_begin(&held, call);
    assert_cuda(cudaMemcpyAsync(x->data, kept, (size_t)x->bytes, cudaMemcpyDefault, held.stream));
    for (int step = 0; step < 2; step++) {
        assert_ok(begin_forward(call));
        assert_ok(begin_backward(call));
    }
    assert_true(tensor_is_poison(&call->ports[MOE_Y]));
    hold_end(&held, call);
    check_results(call);
    assert_int_equal(scene_stats(at).launches, before.launches + 4);
    assert_int_equal(scene_stats(at).growths, before.growths);
    back_end_free(kept, (size_t)x->bytes, false);
}

static void passes_return_before_the_streams_earlier_work_and_run_after_it(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_order);
}

static void check_change(scene *at)
{
    moe_call *call = &at->call;
    cudaStream_t other = new_stream();
    moe_check_passes(call);
    moe_poison_outputs(call);
    hold held;
    hold_begin(&held, call);
    assert_ok(begin_forward(call));
    call->launch.stream = other;
    assert_ok(begin_backward(call));
    sleep_seconds(0.1);
    assert_int_equal(cudaStreamQuery(other), cudaErrorNotReady);
    assert_true(tensor_is_poison(&call->ports[MOE_D_X]));
    hold_end(&held, call);
    assert_cuda(cudaStreamDestroy(other));
    assert_ok(mw_workspace_check(at->workspace, NULL));
    check_results(call);
    moe_check_passes(call);
}

static void a_pass_on_another_stream_follows_the_one_before(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_change);
}

/* Each batch outgrows the memory that the one before may still be using. */
static void check_growth(scene *at)
{
    moe_problem problems[3];
    moe_call calls[3];
    int64_t heap_bytes = 0;
    for (int i = 0; i < 3; i++) {
        problems[i] = moe_problem_create((moe_case){SMALL, ON(at->self->ranks, 1 + 9 * i, 5 * i)});
        calls[i] = moe_call_create(&problems[i], at->workspace, at->rank);
        assert_ok(begin_forward(&calls[i]));
        assert_true(at->self->ranks == 1 || scene_stats(at).symmetric_bytes > heap_bytes);
        heap_bytes = scene_stats(at).symmetric_bytes;
    }
    for (int i = 0; i < 3; i++)
        assert_ok(begin_backward(&calls[i]));
    assert_int_equal(scene_stats(at).launches, 6);
    assert_ok(mw_workspace_trim(at->workspace));
    assert_int_equal(scene_stats(at).symmetric_bytes + scene_stats(at).private_bytes, 0);
    assert_int_equal(scene_stats(at).sent_bytes > 0, at->self->ranks > 1);
    for (int i = 0; i < 3; i++) {
        check_results(&calls[i]);
        moe_call_free(&calls[i]);
        moe_problem_free(&problems[i]);
    }
    moe_check_passes(&at->call);
}

static void memory_grows_and_is_trimmed_behind_launches(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_growth);
}

/* All tokens of all ranks go to one expert, which is the worst case. */
static void check_reserve(scene *at)
{
    assert_ok(mw_moe_reserve(at->call.moe, at->call.inputs.tokens, 1));
    int64_t growths = scene_stats(at).growths;
    moe_check_passes(&at->call);
    assert_int_equal(scene_stats(at).growths, growths);
}

static void a_reservation_covers_any_routing(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 3; ranks += 2)
        scene_run((moe_case){SIZES(9, 5, 3, 1), ON(ranks, 70, 70, 70), .route = route_by_slot},
                  check_reserve);
}

/* A rank that has closed its group has sent all that it owes. */
static void check_leaving(scene *at)
{
    moe_call *call = &at->call;
    assert_ok(begin_forward(call));
    assert_ok(begin_backward(call));
    if (at->rank == 1) {
        assert_ok(mw_shmem_close(at->self->group));
        at->self->group = NULL;
    }
    mw_workspace_destroy(at->workspace);
    at->workspace = NULL;
    check_results(call);
}

static void check_exit(scene *at)
{
    assert_ok(begin_forward(&at->call));
    assert_ok(begin_backward(&at->call));
    if (at->rank == 1)
        exit(0);
    assert_ok(mw_workspace_check(at->workspace, NULL));
    check_results(&at->call);
}

static void destroying_closing_and_exiting_wait_for_the_launches(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_leaving);
    scene_run((moe_case){SMALL, ON(2, 8, 7)}, check_exit);
}

static void check_capture(scene *at)
{
    moe_call *call = &at->call;
    cudaStream_t captured = new_stream();
    cudaStream_t other = new_stream();
    cudaGraph_t graph = NULL;
    moe_check_passes(call);
    assert_cuda(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal));
    call->launch.stream = at->rank == 0 ? captured : other;
    assert_fails(begin_forward(call), at->rank ? MW_ERROR_PEER : MW_ERROR_UNSUPPORTED,
                 "cannot be captured into a CUDA graph");
    call->launch.stream = other;
    assert_ok(mw_workspace_trim(at->workspace));
    moe_check_passes(call);
    assert_cuda(cudaStreamEndCapture(captured, &graph));
    assert_cuda(cudaGraphDestroy(graph));
    assert_cuda(cudaStreamDestroy(captured));
    assert_cuda(cudaStreamDestroy(other));
}

static void a_capture_takes_no_pass_and_survives_those_beside_it(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_capture);
}

static int current_gpu(void)
{
    int number = -1;
    assert_cuda(cudaGetDevice(&number));
    return number;
}

/* A new thread has no context, and CUDA takes that to mean GPU 0. */
static void *use_from_a_new_thread(void *argument)
{
    moe_call *call = argument;
    moe_check_passes(call);
    assert_ok(mw_workspace_trim(call->workspace));
    mw_workspace *another = NULL;
    assert_ok(mw_workspace_create_cuda(NULL, mw_workspace_device(call->workspace), &another));
    mw_workspace_destroy(another);
    return NULL;
}

static void check_contexts(scene *at)
{
    int own = current_gpu();
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, use_from_a_new_thread, &at->call), 0);
    pthread_join(thread, NULL);
#if ON_HOST_FORM
    assert_int_equal(fake_cuda_contexts(), 1 << own);
#endif
    int count = 0;
    assert_cuda(cudaGetDeviceCount(&count));
    assert_cuda(cudaSetDevice((own + 1) % count));
    moe_check_passes(&at->call);
    assert_int_equal(current_gpu(), (own + 1) % count);
    assert_int_equal(mw_workspace_device(at->workspace), own);
}

static void a_thread_keeps_its_gpu_and_no_other_gets_a_context(void **state)
{
    (void)state;
    scene_run((moe_case){SMALL, ON(2, 8, 7)}, check_contexts);
}

static void check_one_free_sm(scene *at)
{
    setenv("FAKE_CUDA_ONE_FREE_SM", "1", 1);
    at->call.launch.workers = 0;
    moe_check_passes(&at->call);
    moe_check_passes(&at->call);
}

static void a_launch_ends_while_other_kernels_hold_all_but_one_sm(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_one_free_sm);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(passes_return_before_the_streams_earlier_work_and_run_after_it),
        cmocka_unit_test(a_pass_on_another_stream_follows_the_one_before),
        cmocka_unit_test(memory_grows_and_is_trimmed_behind_launches),
        cmocka_unit_test(a_reservation_covers_any_routing),
        cmocka_unit_test(destroying_closing_and_exiting_wait_for_the_launches),
        cmocka_unit_test(a_capture_takes_no_pass_and_survives_those_beside_it),
        cmocka_unit_test(a_thread_keeps_its_gpu_and_no_other_gets_a_context),
        cmocka_unit_test(a_launch_ends_while_other_kernels_hold_all_but_one_sm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
