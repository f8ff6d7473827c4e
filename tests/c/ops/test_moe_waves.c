/* A long forward pass works in waves. */
#include <sys/mman.h>

#include "cases.h"
#include "scene.h"

static void use_waves(scene *at, int64_t tokens)
{
    mw_moe_options options = moe_case_options(&at->call.problem->spec);
    options.wave_tokens = tokens;
    mw_moe_saved_release(at->call.saved);
    at->call.saved = NULL;
    mw_moe_destroy(at->call.moe);
    assert_ok(mw_moe_create(at->workspace, &options, &at->call.moe));
    moe_poison_outputs(&at->call);
}

static mw_status infer(const scene *at)
{
    const moe_call *call = &at->call;
    return mw_moe_forward(call->moe, &call->inputs, &call->launch, call->ports[MOE_Y].data, NULL);
}

static void check_bits(scene *at)
{
    const tensor *y = &at->call.ports[MOE_Y];
    static unsigned char whole[1 << 16];
    moe_check_forward(&at->call);
    assert_true(y->bytes <= (int64_t)sizeof whole);
    for (int64_t i = 0; i < y->bytes; i++)
        whole[i] = y->data[i];
    use_waves(at, 7 + at->rank);
    assert_ok(infer(at));
    int64_t launches = scene_stats(at).launches;
    assert_ok(infer(at));
    assert_int_equal(scene_stats(at).launches, launches + 6);
    if (y->bytes)
        assert_memory_equal(y->data, whole, (size_t)y->bytes);
}

static void waves_change_no_bit(void **state)
{
    (void)state;
    scene_run((moe_case){ON(1, 40), .padding = 3, ALL_IN(MW_BFLOAT16)}, check_bits);
    scene_run((moe_case){ON(3, 40, 0, 10)}, check_bits);
}

static void check_late_id(scene *at)
{
    use_waves(at, 4);
    const tensor *ids = &at->call.ports[MOE_IDS];
    if (at->rank == 0)
        tensor_set(ids, tensor_count(ids) - 1, 1000);
    assert_fails(infer(at), at->rank ? MW_ERROR_PEER : MW_ERROR_ARGUMENT, "token 19", "id 1000");
    assert_true(tensor_is_poison(&at->call.ports[MOE_Y]));
}

static void a_bad_id_in_a_late_wave_writes_nothing(void **state)
{
    (void)state;
    scene_run((moe_case){ON(2, 20, 3)}, check_late_id);
}

/* All slots are masked, so the buffers are sized and nothing is multiplied. */
static void check_qwen_shape(test_rank *self)
{
    const int64_t tokens = 32768;
    const size_t bytes = (size_t)128 * 2 * 768 * 2048 * 2;
    char *zeros = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    static int32_t ids[32768 * 8];
    mw_workspace *workspace = NULL;
    mw_moe *moe = NULL;
    mw_workspace_stats stats = {sizeof stats};
    assert_true(zeros != MAP_FAILED);
    memset(ids, 0xff, sizeof ids);
    assert_ok(mw_workspace_create(self->group, &workspace));
    assert_ok(mw_moe_create(
        workspace, &(mw_moe_options){sizeof(mw_moe_options), NULL, 2048, 768, 128, 8}, &moe));
    mw_moe_inputs inputs = {sizeof inputs,
                            tokens,
                            zeros,
                            0,
                            ids,
                            zeros,
                            MW_BFLOAT16,
                            MW_INT32,
                            .gate_up = {zeros, MW_BFLOAT16},
                            .down = {zeros, MW_BFLOAT16}};
    assert_ok(mw_moe_reserve(moe, tokens, false));
    assert_ok(mw_moe_forward(moe, &inputs, &(mw_launch_options){sizeof(mw_launch_options), 2},
                             zeros + bytes / 2, NULL));
    assert_ok(mw_workspace_query(workspace, &stats));
    assert_in_range(stats.private_bytes + stats.symmetric_bytes, 128 << 20, 512 << 20);
    mw_moe_destroy(moe);
    mw_workspace_destroy(workspace);
    munmap(zeros, bytes);
}

static void a_long_prompt_needs_under_512_mib(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        ranks_run((test_ranks){ranks}, check_qwen_shape);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(waves_change_no_bit),
        cmocka_unit_test(a_bad_id_in_a_late_wave_writes_nothing),
        cmocka_unit_test(a_long_prompt_needs_under_512_mib),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
