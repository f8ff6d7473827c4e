/* The jobs of an expert on a GPU: which of them a launch has, what they work on, and where a
 * tile lies. */
#ifndef MW_OPS_MOE_CUDA_JOBS_H
#define MW_OPS_MOE_CUDA_JOBS_H

#include "ops/moe/layer.h"

typedef enum mw_moe_part {
    MOE_PART_W1,
    MOE_PART_W2,
    MOE_PART_B1,
    MOE_PART_B2,
    MOE_PARTS
} mw_moe_part;

/* The stages that have one group an expert. The gradients are in the order of mw_moe_part. */
typedef enum mw_moe_job {
    MOE_JOB_GATE_UP,
    MOE_JOB_DOWN,
    MOE_JOB_RETURN,
    MOE_JOB_BACK_DOWN,
    MOE_JOB_BACK_ACTIVATION,
    MOE_JOB_BACK_GATE_UP,
    MOE_JOB_W1_GRADIENT,
    MOE_JOB_W2_GRADIENT,
    MOE_JOB_B1_GRADIENT,
    MOE_JOB_B2_GRADIENT,
    MOE_JOBS
} mw_moe_job;

/* How a parameter or its gradient lies in memory, in elements. A bias is a matrix of one row. */
typedef struct mw_moe_matrix {
    int64_t expert_stride, row_stride;
    int64_t rows, columns;
    bool out_in; /* Its rows are the outputs. */
    bool accumulate;
} mw_moe_matrix;

/* What may change from call to call, beside the tensors. */
typedef struct mw_moe_settings {
    mw_moe_matrix parameters[MOE_PARTS];
    mw_moe_matrix gradients[MOE_PARTS];
} mw_moe_settings;

/* The size of a job's tiles. */
typedef struct mw_moe_block {
    int64_t rows, columns;
} mw_moe_block;

MW_SHARED const mw_moe_settings *mw_moe_settings_of(const mw_task *task)
{
    return (const mw_moe_settings *)mw_moe_data(task, MOE_SETTINGS);
}

/* Where an expert's parameter or gradient begins, `offset` elements on. Null if there is none. */
MW_SHARED void *mw_moe_expert_data(const mw_view *view, const mw_moe_matrix *matrix, int64_t expert,
                                   int64_t offset)
{
    return view->data ? (char *)view->data +
                            (expert * matrix->expert_stride + offset) * mw_float_size(view->dtype)
                      : NULL;
}

/* One tile of a job. In a product, rows are the expert's and columns are outputs; the columns of
 * MOE_JOB_GATE_UP are pairs of gate and up. In a gradient, they are those of its mw_moe_matrix. */
typedef struct mw_moe_tile {
    int64_t row, rows;
    int64_t column, columns;
    int64_t expert_row, expert_rows; /* All of the expert's rows. */
} mw_moe_tile;

typedef struct mw_moe_product {
    mw_moe_port in, out;
    mw_moe_part weight;
    bool is_transposed;
} mw_moe_product;

MW_SHARED mw_moe_product mw_moe_product_of(int job)
{
    switch (job) {
    case MOE_JOB_GATE_UP:
        return (mw_moe_product){MOE_X_ROWS, MOE_HIDDEN, MOE_PART_W1, false};
    case MOE_JOB_DOWN:
        return (mw_moe_product){MOE_HIDDEN, MOE_RESULTS, MOE_PART_W2, false};
    case MOE_JOB_BACK_DOWN:
        return (mw_moe_product){MOE_DY_ROWS, MOE_HIDDEN_GRADIENT, MOE_PART_W2, true};
    default:
        return (mw_moe_product){MOE_PRE_GRADIENT, MOE_RESULTS, MOE_PART_W1, true};
    }
}

/* A gradient is the sum over rows of what came in times the gradient of what went out. What comes
 * into a bias is 1, which is MOE_NONE here, and the routing weight is folded into what comes into
 * W2 and b2. */
typedef struct mw_moe_factors {
    mw_moe_port incoming, outgoing;
} mw_moe_factors;

MW_SHARED mw_moe_factors mw_moe_factors_of(int part)
{
    if (part == MOE_PART_W1 || part == MOE_PART_B1)
        return (mw_moe_factors){part == MOE_PART_W1 ? MOE_X_ROWS : MOE_NONE, MOE_PRE_GRADIENT};
    return (mw_moe_factors){part == MOE_PART_W2 ? MOE_HIDDEN : MOE_ROW_WEIGHTS, MOE_DY_ROWS};
}

/* Where MOE_JOB_GATE_UP keeps (g, u), if it does. */
MW_SHARED mw_moe_port mw_moe_kept_port(const mw_task *task)
{
    return mw_moe_layer_of(task)->is_backward ? MOE_RECOMPUTED : MOE_SAVED;
}

/* A bit for each job that an expert with rows has in this launch. */
MW_SHARED unsigned mw_moe_busy_jobs(const mw_task *task)
{
    if (!mw_moe_layer_of(task)->is_backward)
        return 1U << MOE_JOB_GATE_UP | 1U << MOE_JOB_DOWN;
    unsigned jobs = 0;
    for (int part = 0; part < MOE_PARTS; part++)
        if (mw_moe_has(task, (mw_moe_port)(MOE_W1_GRADIENT + part)))
            jobs |= 1U << (MOE_JOB_W1_GRADIENT + part);
    if (mw_moe_has_results(task))
        jobs |= 1U << MOE_JOB_BACK_GATE_UP;
    if (mw_moe_passes_activation(task))
        jobs |= 1U << MOE_JOB_BACK_DOWN;
    if (mw_moe_passes_activation(task) || mw_moe_has(task, MOE_W2_GRADIENT))
        jobs |= 1U << MOE_JOB_BACK_ACTIVATION |
                (mw_moe_data(task, MOE_SAVED) ? 0 : 1U << MOE_JOB_GATE_UP);
    return jobs;
}

/* An expert without rows only has its gradients to clear, unless they are added to. */
MW_SHARED unsigned mw_moe_idle_jobs(const mw_task *task, unsigned jobs)
{
    unsigned overwriting = 0;
    for (int part = 0; part < MOE_PARTS; part++)
        if (!mw_moe_settings_of(task)->gradients[part].accumulate)
            overwriting |= 1U << (MOE_JOB_W1_GRADIENT + part);
    return mw_moe_layer_of(task)->shape.local_experts ? jobs & overwriting : 0;
}

/* The terms of each sum in a product. */
MW_SHARED int64_t mw_moe_k_size(const mw_moe_shape *shape, mw_moe_job job)
{
    if (job == MOE_JOB_DOWN)
        return shape->intermediate;
    return job == MOE_JOB_BACK_GATE_UP ? shape->pre : shape->hidden;
}

MW_SHARED int64_t mw_moe_columns(const mw_moe_shape *shape, mw_moe_job job)
{
    return job == MOE_JOB_DOWN || job == MOE_JOB_BACK_GATE_UP ? shape->hidden : shape->intermediate;
}

/* What the tiles of `job` cover together, for an expert with `rows`. */
MW_SHARED mw_moe_block mw_moe_extent(const mw_task *task, mw_moe_job job, int64_t rows)
{
    if (job < MOE_JOB_W1_GRADIENT)
        return (mw_moe_block){rows, mw_moe_columns(&mw_moe_layer_of(task)->shape, job)};
    const mw_moe_matrix *matrix = &mw_moe_settings_of(task)->gradients[job - MOE_JOB_W1_GRADIENT];
    return (mw_moe_block){matrix->rows, matrix->columns};
}

MW_SHARED int64_t mw_moe_count_tiles(mw_moe_block extent, mw_moe_block block)
{
    return mw_divide_up(extent.rows, block.rows) * mw_divide_up(extent.columns, block.columns);
}

/* The tile that `task` runs. */
MW_SHARED mw_moe_tile mw_moe_tile_of(const mw_task *task)
{
    mw_moe_job job = (mw_moe_job)mw_moe_layer_of(task)->job;
    const int64_t *bounds = mw_moe_table(task, MOE_BOUNDS) + task->group;
    const mw_moe_block *blocks = (const mw_moe_block *)mw_moe_data(task, MOE_BLOCKS);
    mw_moe_block block = blocks[task->group * MOE_JOBS + job];
    mw_moe_block extent = mw_moe_extent(task, job, bounds[1] - bounds[0]);
    int64_t across = mw_divide_up(extent.columns, block.columns);
    int64_t row = task->tile / across * block.rows;
    int64_t column = task->tile % across * block.columns;
    return (mw_moe_tile){.row = row,
                         .rows = mw_min(block.rows, extent.rows - row),
                         .column = column,
                         .columns = mw_min(block.columns, extent.columns - column),
                         .expert_row = bounds[0],
                         .expert_rows = bounds[1] - bounds[0]};
}

/* The rows of `port` from `row` and `column` on. MOE_X_ROWS and MOE_DY_ROWS stand for the tokens
 * whose addresses they hold. */
MW_SHARED mw_rows mw_moe_rows(const mw_task *task, mw_moe_port port, int64_t row, int64_t column)
{
    const mw_view *view = mw_moe_view(task, port);
    if (port == MOE_X_ROWS || port == MOE_DY_ROWS)
        return (mw_rows){(const void *const *)view->data + row, NULL, 0, column,
                         mw_moe_view(task, MOE_X)->dtype};
    return (mw_rows){NULL, mw_view_row(view, row), view->stride, column, view->dtype};
}

/* The tokens whose results `task` sums. */
MW_SHARED mw_region mw_moe_combined_tokens(const mw_task *task)
{
    int64_t each = mw_moe_table(task, MOE_COMBINE)[1];
    int64_t first = task->tile * each;
    return (mw_region){first, mw_min(each, mw_moe_view(task, MOE_IDS)->rows - first), 0, 0};
}

/* Cuts the sums of results into tiles of `each` tokens. */
MW_SHARED void mw_moe_cut_combine(const mw_task *task, int64_t each)
{
    int64_t *combine = mw_moe_table(task, MOE_COMBINE);
    bool is_wanted = mw_moe_has_results(task) || mw_moe_has_scores(task);
    combine[0] = is_wanted ? mw_divide_up(mw_moe_view(task, MOE_IDS)->rows, each) : 0;
    combine[1] = each;
}

#endif
