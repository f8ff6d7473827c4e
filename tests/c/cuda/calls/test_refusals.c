/* What a workspace on a GPU refuses at once, and that it serves the next call. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "passes.h"
#include "support/graphs.h"

static void check_creation(test_rank *self)
{
    (void)self;
    const char *variable = "MEGAWEAVE_EXPERIMENTAL_CUDA";
    mw_workspace *workspace = NULL;
    assert_fails(mw_workspace_create_cuda(NULL, 0, NULL), MW_ERROR_ARGUMENT, "place");
    assert_fails(mw_workspace_create_cuda(NULL, -1, &workspace), MW_ERROR_ARGUMENT, "no GPU -1");
    assert_fails(mw_workspace_create_cuda(NULL, 99, &workspace), MW_ERROR_ARGUMENT, "no GPU 99");
#if ON_HOST_FORM
    setenv("FAKE_CUDA_MAJOR", "7", 1);
    assert_fails(mw_workspace_create_cuda(NULL, 1, &workspace), MW_ERROR_UNSUPPORTED,
                 "GPU 1 is sm_76", "sm_80");
    unsetenv("FAKE_CUDA_MAJOR");
#endif
    setenv(variable, "0", 1);
    assert_fails(mw_workspace_create_cuda(NULL, 0, &workspace), MW_ERROR_UNSUPPORTED, variable);
    unsetenv(variable);
    assert_fails(mw_workspace_create_cuda(NULL, 0, &workspace), MW_ERROR_UNSUPPORTED, variable,
                 "has not run on a GPU");
    assert_null(workspace);
}

static void a_workspace_needs_the_switch_and_a_recent_gpu(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 1, .no_group = true}, check_creation);
}

static mw_status do_nothing(const mw_task *task)
{
    (void)task;
    return MW_OK;
}

static void check_operators(scene *at)
{
    const char *reason = "runs only on the CPU";
    register_task("users", do_nothing);
    mw_graph *graph = new_graph(1);
    mw_tensor out = TENSOR(graph, "out", MW_ROLE_OUTPUT, .rows = 1, .columns = 1);
    STAGE(graph, "own", .task = "users", ACCESSES(all(out, MW_WRITE)));
    mw_image *image = NULL;
    mw_program *program = NULL;
    assert_ok(mw_graph_compile(graph, &image));
    assert_fails(mw_program_create(at->workspace, image, &program), MW_ERROR_UNSUPPORTED, "\"own\"",
                 "\"users\"", reason);
    mw_image_destroy(image);
    mw_graph_destroy(graph);

    mw_gate *gate = NULL;
    mw_block *block = NULL;
    mw_mhc *mhc = NULL;
    assert_fails(mw_gate_create(at->workspace,
                                SPEC(mw_gate_options, .hidden_size = 8, .experts = 4, .top_k = 2),
                                &gate),
                 MW_ERROR_UNSUPPORTED, "gate", reason);
    assert_fails(mw_block_create(at->workspace,
                                 SPEC(mw_block_options, .hidden_size = 8, .intermediate_size = 8,
                                      .experts = 4, .top_k = 2),
                                 &block),
                 MW_ERROR_UNSUPPORTED, "block", reason);
    assert_fails(mw_mhc_create(at->workspace, SPEC(mw_mhc_options, .hidden_size = 8), &mhc),
                 MW_ERROR_UNSUPPORTED, "mhc", reason);
    assert_true(!program && !gate && !block && !mhc);
    moe_check_passes(&at->call);
}

static void only_the_moe_layer_runs_on_a_gpu(void **state)
{
    (void)state;
    scene_run((moe_case){SMALL}, check_operators);
}

/* Rank 0 is the culprit. */
static void expect_refusal(const scene *at, mw_status status, const char *name, const char *reason)
{
    assert_fails(status, at->rank ? MW_ERROR_PEER : MW_ERROR_ARGUMENT, name, reason,
                 at->rank ? "rank 0 refused" : "");
    moe_check_untouched(&at->call);
}

static void check_each_pointer(const scene *at, void *bad, const char *reason)
{
#define POINTER(field) offsetof(moe_call, field)
    static const struct {
        size_t offset;
        const char *name;
    } pointers[] = {
        {POINTER(ports[MOE_Y].data), "\"y\""},
        {POINTER(inputs.x), "\"x\""},
        {POINTER(inputs.ids), "\"ids\""},
        {POINTER(inputs.routing_weights), "\"routing_weights\""},
        {POINTER(inputs.gate_up.data), "\"gate_up\""},
        {POINTER(inputs.down.data), "\"down\""},
        {POINTER(inputs.gate_up_bias.data), "\"gate_up bias\""},
        {POINTER(inputs.down_bias.data), "\"down bias\""},
        {POINTER(ports[MOE_DY].data), "\"dy\""},
        {POINTER(gradients.x), "\"x gradient\""},
        {POINTER(gradients.routing_weights), "\"routing_weights gradient\""},
        {POINTER(gradients.gate_up.data), "\"gate_up gradient\""},
        {POINTER(gradients.down.data), "\"down gradient\""},
        {POINTER(gradients.gate_up_bias.data), "\"gate_up bias gradient\""},
        {POINTER(gradients.down_bias.data), "\"down bias gradient\""},
    };
    for (size_t i = 0; i < COUNT_OF(pointers); i++) {
        moe_call call = at->call;
        if (at->rank == 0)
            memcpy((char *)&call + pointers[i].offset, (void *)&bad, sizeof bad);
        expect_refusal(at, (i ? begin_backward : begin_forward)(&call), pointers[i].name, reason);
    }
}

static void check_places(scene *at)
{
    static char plain[4096];
    void *memory = NULL;
    check_each_pointer(at, plain, "is host memory");
    assert_cuda(cudaHostAlloc(&memory, sizeof plain, cudaHostAllocDefault));
    check_each_pointer(at, memory, "is host memory");
    assert_cuda(cudaFreeHost(memory));

    int count = 0;
    assert_cuda(cudaGetDeviceCount(&count));
    if (count > 1) {
        moe_call call = at->call;
        assert_cuda(cudaSetDevice(1));
        assert_cuda(cudaMalloc(&memory, sizeof plain));
        check_each_pointer(at, memory, "is on GPU 1, and the workspace is on GPU 0");
        call.launch.stream = new_stream();
        expect_refusal(at, begin_forward(&call), "stream", "not one of the workspace's GPU, 0");
        assert_cuda(cudaStreamDestroy(call.launch.stream));
        assert_cuda(cudaFree(memory));
    } else {
        print_message("another GPU's pointers and streams are left out: there is only one\n");
    }
    moe_check_passes(&at->call);
}

static void pointers_and_streams_must_be_of_the_workspaces_gpu(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run((moe_case){SMALL, ON(ranks, 8, 7), .biased = true}, check_places);
}

static void check_mixture(scene *at)
{
    mw_workspace *on_cpu = NULL;
    assert_ok(mw_workspace_create(at->self->group, &on_cpu));
    moe_call other = moe_call_create(at->call.problem, on_cpu, at->rank);
    for (int round = 0; round < 2; round++) {
        assert_fails(moe_call_forward(at->rank ? &other : &at->call), MW_ERROR_MISMATCH,
                     "rank 0 is on a GPU, and that of rank 1 on the CPU");
        moe_check_passes(&other);
        moe_check_passes(&at->call);
    }
    moe_call_free(&other);
    mw_workspace_destroy(on_cpu);
}

static void a_group_serves_both_kinds_of_workspace_but_not_in_one_call(void **state)
{
    (void)state;
    scene_run((moe_case){SMALL, ON(2, 8, 7)}, check_mixture);
}

static void be_child(scene *at)
{
    mw_workspace *another = NULL;
    alarm(60);
    assert_fails(begin_backward(&at->call), MW_ERROR_STATE, "fork");
    assert_fails(mw_workspace_check(at->workspace, NULL), MW_ERROR_STATE, "fork");
    assert_int_not_equal(mw_workspace_create_cuda(NULL, 0, &another), MW_OK);
    assert_non_null(strstr(mw_last_error(), "fork"));
    assert_true(scene_stats(at).launches > 0);
    mw_moe_saved_release(at->call.saved);
    mw_moe_destroy(at->call.moe);
    mw_workspace_destroy(at->workspace);
    _exit(0);
}

static void check_fork(scene *at)
{
    moe_check_passes(&at->call);
    moe_poison_outputs(&at->call);
    assert_ok(begin_forward(&at->call));
    pid_t child = fork();
    if (child == 0)
        be_child(at);
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_ok(moe_call_backward(&at->call));
    check_results(&at->call);
}

static void a_forked_child_is_refused_and_disturbs_no_launch(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_fork);
}

#if ON_HOST_FORM
static void check_link(scene *at)
{
    setenv("FAKE_CUDA_ATOMICS", "0", 1);
    assert_int_not_equal(moe_call_forward(&at->call), MW_OK);
    assert_non_null(strstr(mw_last_error(), "lacks native atomics"));
    unsetenv("FAKE_CUDA_ATOMICS");
    moe_check_passes(&at->call);
}

static void peers_need_native_atomics(void **state)
{
    (void)state;
    scene_run((moe_case){SMALL, ON(2, 8, 7)}, check_link);
}
#endif

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_workspace_needs_the_switch_and_a_recent_gpu),
        cmocka_unit_test(only_the_moe_layer_runs_on_a_gpu),
        cmocka_unit_test(pointers_and_streams_must_be_of_the_workspaces_gpu),
        cmocka_unit_test(a_group_serves_both_kinds_of_workspace_but_not_in_one_call),
        cmocka_unit_test(a_forked_child_is_refused_and_disturbs_no_launch),
#if ON_HOST_FORM
        cmocka_unit_test(peers_need_native_atomics),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
