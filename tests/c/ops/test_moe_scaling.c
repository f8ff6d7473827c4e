/* The layer on 64 simulated cores. Tasks have modelled costs, so nothing here is timed, and the
 * arithmetic is not even run. */
#include <stdlib.h>
#include <sys/mman.h>

#include "ops/linear/product.h"
#include "ops/moe/layer.h"
#include "replay/replay.h"
#include "routing.h"
#include "support/check.h"

enum {
    WORKERS = 64,
    TOP_K = 8,
    MULTIPLY_ADDS_A_NS = 40,
    /* Reading a tile's weights costs as much as so many more rows, and gathering its rows as much
     * as so many more outputs. */
    WEIGHT_ROWS = 4,
    GATHER_OUTPUTS = 16
};

typedef struct sizes {
    int64_t hidden, intermediate, experts;
} sizes;

static const sizes granite = {1024, 512, 32};
static const sizes qwen = {2048, 768, 128};

typedef struct pass {
    const sizes *layer;
    int64_t tokens;
    bool is_skewed, is_backward;
} pass;

static int64_t count_work(const mw_task *task, const mw_task_type *type)
{
    const mw_region *tile = &task->piece;
    if (strcmp(type->name, "moe.combine") == 0)
        return tile->rows * TOP_K * mw_moe_layer_of(task)->shape.hidden * 16;
    if (!type->flops)
        return tile->rows * mw_task_region(task, 0).columns * 64;
    int64_t terms = (int64_t)type->flops(task) / 2 / (tile->rows * tile->columns);
    if (strcmp(type->name, "linear.gradient") == 0)
        return (terms + WEIGHT_ROWS) * (tile->rows + GATHER_OUTPUTS) * tile->columns;
    const mw_product_shape *shape = &((const mw_product_params *)task->params)->shape;
    return (tile->rows + WEIGHT_ROWS) * (tile->columns * shape->halves + GATHER_OUTPUTS) *
           shape->k_size;
}

static mw_status model(const mw_task *task, const mw_task_type *type, int64_t *nanoseconds)
{
    bool writes_tables = !type->cut;
    *nanoseconds = writes_tables ? 2000 + 5 * TOP_K * mw_moe_view(task, MOE_IDS)->rows
                                 : count_work(task, type) / MULTIPLY_ADDS_A_NS;
    return writes_tables ? type->run(task) : MW_OK;
}

static replay_report simulate(pass p, int workers)
{
    static const replay_costs costs = {
        .transfer = 100, .syscall = 1000, .wake = 5000, .rise = 30000, .step = 5};
    size_t bytes =
        (size_t)(2 * p.layer->experts * p.layer->hidden * p.layer->intermediate) * sizeof(uint16_t);
    void *untouched = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int32_t *ids = calloc((size_t)p.tokens * TOP_K, sizeof *ids);
    assert_true(untouched != MAP_FAILED && ids);
    draw_ids(ids, p.tokens, TOP_K, p.layer->experts, p.is_skewed, (unsigned short[]){1, 2, 3});
    scatter_ids(ids, p.tokens * TOP_K, p.layer->experts);
    mw_workspace *workspace = NULL;
    mw_moe *moe = NULL;
    mw_moe_saved *saved = NULL;
    mw_moe_options shape = {sizeof shape,     NULL, p.layer->hidden, p.layer->intermediate,
                            p.layer->experts, TOP_K};
    assert_ok(mw_workspace_create(NULL, &workspace));
    assert_ok(mw_moe_create(workspace, &shape, &moe));
    mw_launch_options options = {.size = sizeof options, .workers = workers};
    mw_moe_inputs inputs = {.size = sizeof inputs,
                            .tokens = p.tokens,
                            .x = untouched,
                            .ids = ids,
                            .routing_weights = ids,
                            .dtype = MW_BFLOAT16,
                            .ids_dtype = MW_INT32,
                            .gate_up = {untouched, MW_BFLOAT16},
                            .down = {untouched, MW_BFLOAT16}};
    mw_moe_gradients gradients = {.size = sizeof gradients,
                                  .wanted = MW_MOE_WANT_X | MW_MOE_WANT_GATE_UP | MW_MOE_WANT_DOWN,
                                  .x = untouched,
                                  .gate_up = {untouched, MW_BFLOAT16, .accumulate = 1},
                                  .down = {untouched, MW_BFLOAT16, .accumulate = 1}};
    replay_report report;
    replay_next(&costs, model, &report);
    assert_ok(mw_moe_forward(moe, &inputs, &options, untouched, &saved));
    if (p.is_backward) {
        replay_next(&costs, model, &report);
        assert_ok(mw_moe_backward(moe, &inputs, saved, untouched, &options, &gradients));
    }
    mw_moe_saved_release(saved);
    mw_moe_destroy(moe);
    mw_workspace_destroy(workspace);
    munmap(untouched, bytes);
    free(ids);
    return report;
}

static void assert_speedup(pass p, double least)
{
    double speedup = (double)simulate(p, 1).span / (double)simulate(p, WORKERS).span;
    print_message("T=%lld: %.1f times as fast\n", (long long)p.tokens, speedup);
    assert_true(speedup >= least);
}

static void one_token_does_not_queue_at_the_scheduler(void **state)
{
    (void)state;
    assert_speedup((pass){&granite, 1}, 22);
    assert_speedup((pass){&granite, 1, .is_backward = true}, 27);
}

/* The busiest expert is the last, where its tiles decide when the launch ends. */
static void a_busy_expert_does_not_end_alone(void **state)
{
    (void)state;
    assert_speedup((pass){&qwen, 16, .is_skewed = true}, 50);
    assert_speedup((pass){&qwen, 16, .is_skewed = true, .is_backward = true}, 55);
}

static void many_tokens_keep_all_workers_busy(void **state)
{
    (void)state;
    assert_speedup((pass){&granite, 512, .is_skewed = true}, 52);
    assert_speedup((pass){&granite, 512, .is_skewed = true, .is_backward = true}, 52);
}

static void writes_to_shared_lines_follow_tiles_and_workers(void **state)
{
    (void)state;
    replay_report report = simulate((pass){&granite, 16, .is_backward = true}, WORKERS);
    assert_in_range(report.traffic[REPLAY_READY].writes, 1, report.tiles);
    assert_in_range(report.traffic[REPLAY_RUNS].writes, 1, 4 * report.tiles);
    assert_in_range(report.traffic[REPLAY_POOL].writes, WORKERS, 3 * WORKERS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_token_does_not_queue_at_the_scheduler),
        cmocka_unit_test(a_busy_expert_does_not_end_alone),
        cmocka_unit_test(many_tokens_keep_all_workers_busy),
        cmocka_unit_test(writes_to_shared_lines_follow_tiles_and_workers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
