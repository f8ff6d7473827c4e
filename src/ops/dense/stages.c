/* Adding a dense stage, and cutting it into tiles. */
#include <string.h>

#include "ops/dense/dense.h"

enum {
    /* Raising it evens out the end of a stage, and gathers the same rows more often. */
    TILES_A_WORKER = 4,
    /* With fewer tokens than this, a product's time is that of reading its weight. */
    STREAMING_TOKENS = 6,
    /* Multiply-adds in the smallest tile that is worth another worker. */
    MIN_TILE = STREAMING_TOKENS << 16,
    /* Rows of a product are not cut finer, because each piece reads the whole weight. */
    MIN_ROWS = 48,
    /* A product's columns are cut first, down to so many. Each piece gathers the rows again. */
    WIDE_COLUMNS = 256,
    CUT_COLUMNS = sizeof(mw_dense_cut) / sizeof(int64_t)
};

typedef struct params {
    int64_t constants[DENSE_CONSTANTS_BYTES / sizeof(int64_t)];
    mw_tensor cuts;
    int32_t number;
    uint8_t axes[DENSE_MAX_OPERANDS + 1][2];
} params;

mw_status mw_dense_begin(const char *name, int ranks, mw_dense *dense, mw_dense_builder *builder)
{
    *builder = (mw_dense_builder){.dense = dense};
    MW_TRY(mw_kernels_get(&dense->kernels));
    MW_TRY(mw_graph_create(name, ranks, &builder->graph));
    dense->cuts = mw_dense_tensor(builder, "dense tiles",
                                  (mw_tensor_spec){.role = MW_ROLE_INPUT,
                                                   .dtype = MW_INT64,
                                                   .rows = 1,
                                                   .columns = DENSE_MAX_STAGES * CUT_COLUMNS});
    return MW_OK;
}

mw_tensor mw_dense_tensor(const mw_dense_builder *builder, const char *name, mw_tensor_spec spec)
{
    spec.size = sizeof spec;
    spec.name = name;
    return mw_graph_tensor(builder->graph, &spec);
}

void mw_dense_add(const mw_dense_builder *builder, const mw_dense_stage *stage)
{
    mw_dense *dense = builder->dense;
    if (dense->count == DENSE_MAX_STAGES || stage->constants_bytes > DENSE_CONSTANTS_BYTES) {
        mw_graph_refuse(builder->graph, "too many dense stages, or constants of one");
        return;
    }
    mw_graph_require(builder->graph, mw_task_register(stage->type));
    params fixed = {.cuts = dense->cuts, .number = dense->count};
    if (stage->constants)
        memcpy(fixed.constants, stage->constants, stage->constants_bytes);
    mw_access accesses[DENSE_MAX_OPERANDS];
    for (int i = 0; i < DENSE_MAX_OPERANDS; i++) {
        const mw_dense_operand *operand = &stage->operands[i];
        accesses[i] = (mw_access){.tensor = operand->tensor, .mode = operand->mode, .span = MW_ALL};
        fixed.axes[i][0] = (uint8_t)operand->rows;
        fixed.axes[i][1] = (uint8_t)operand->columns;
    }
    mw_graph_stage(builder->graph, &(mw_stage_spec){.size = sizeof(mw_stage_spec),
                                                    .name = stage->name,
                                                    .task = stage->type->name,
                                                    .task_class = stage->task_class,
                                                    .params = &fixed,
                                                    .params_bytes = sizeof fixed,
                                                    .accesses = accesses,
                                                    .access_count = DENSE_MAX_OPERANDS,
                                                    .groups = 1,
                                                    .tile_table = dense->cuts,
                                                    .tile_column = dense->count * CUT_COLUMNS,
                                                    .own_regions = true,
                                                    .scratch_bytes = stage->scratch_bytes,
                                                    .background = builder->background});
    dense->extents[dense->count] = stage->extent;
    dense->extents[dense->count++].background = builder->background;
}

/* Background work is cut for one worker too, which must soon be free for what has arrived. */
static int64_t count_pieces(const mw_dense_extent *extent, int64_t tokens, int workers)
{
    int64_t load = extent->most_columns ? mw_max(tokens, STREAMING_TOKENS) : tokens;
    int64_t work = mw_times(mw_times(load, extent->rows + extent->k_size), extent->columns);
    int64_t wanted = workers > 1 || extent->background ? (int64_t)workers * TILES_A_WORKER : 1;
    return mw_max(1, mw_min(wanted, work / MIN_TILE));
}

static mw_dense_cut cut_stage(const mw_dense *dense, const mw_dense_extent *extent, int64_t tokens,
                              int workers)
{
    int64_t rows = extent->rows ? extent->rows : tokens;
    if (!rows)
        return (mw_dense_cut){0};
    int64_t pieces = count_pieces(extent, tokens, workers);
    int64_t down = mw_min(pieces, extent->most_columns ? mw_max(1, rows / MIN_ROWS) : rows);
    if (extent->most_rows) {
        down = mw_min(down, mw_divide_up(pieces, mw_max(1, extent->columns / WIDE_COLUMNS)));
        down = mw_max(down, mw_divide_up(rows, extent->most_rows));
    }
    mw_dense_cut cut = {.rows = mw_divide_up(rows, down), .columns = extent->columns};
    if (extent->most_columns) {
        int64_t across =
            mw_max(mw_divide_up(pieces, down), mw_divide_up(cut.columns, extent->most_columns));
        cut.columns =
            mw_min(extent->most_columns, mw_round_up(mw_divide_up(cut.columns, across),
                                                     dense->kernels->microkernels->column_grain));
    }
    cut.across = mw_divide_up(extent->columns, cut.columns);
    cut.tiles = mw_times(mw_divide_up(rows, cut.rows), cut.across);
    return cut;
}

int64_t mw_dense_cut_all(const mw_dense *dense, int64_t tokens, int workers, unsigned flags,
                         unsigned accumulating, mw_dense_cuts *cuts)
{
    int64_t most = 0;
    memset(cuts, 0, sizeof *cuts);
    for (int i = 0; i < dense->count; i++) {
        const mw_dense_extent *extent = &dense->extents[i];
        if (extent->when && !(extent->when & flags))
            continue;
        cuts->stages[i] = cut_stage(dense, extent, tokens, workers);
        cuts->stages[i].accumulate = (extent->when & accumulating) != 0;
        most = mw_max(most, cuts->stages[i].tiles);
    }
    return most;
}

const void *mw_dense_constants(const mw_task *task)
{
    return ((const params *)task->params)->constants;
}

const mw_dense_cut *mw_dense_cut_of(const mw_task *task)
{
    const params *fixed = task->params;
    return (const mw_dense_cut *)task->views[fixed->cuts].data + fixed->number;
}

static void follow(const mw_task *task, mw_dense_axis axis, int64_t *first, int64_t *count)
{
    if (axis == DENSE_WHOLE)
        return;
    const mw_dense_cut *cut = mw_dense_cut_of(task);
    int64_t each = axis == DENSE_ROWS ? cut->rows : cut->columns;
    *first = each * (axis == DENSE_ROWS ? task->tile / cut->across : task->tile % cut->across);
    *count = mw_min(each, *count - *first);
}

void mw_dense_narrow(const mw_task *task, int access, mw_tensor tensor, mw_region *region)
{
    (void)tensor;
    const uint8_t *axes = ((const params *)task->params)->axes[access];
    follow(task, (mw_dense_axis)axes[0], &region->row, &region->rows);
    follow(task, (mw_dense_axis)axes[1], &region->column, &region->columns);
}
