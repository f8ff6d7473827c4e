/* How an expert's work is cut into tiles. The cut changes the speed, and never a result. */
#ifndef MW_OPS_MOE_TILING_H
#define MW_OPS_MOE_TILING_H

#include "ops/moe/layer.h"

/* The work of this rank, in units of mw_moe_load_of. */
typedef struct mw_moe_load {
    int64_t total;
    int64_t left; /* Of the expert at hand, and those after it. */
} mw_moe_load;

/* One tile of a job. In a product, rows are the expert's and columns are outputs; the columns of
 * MOE_JOB_GATE_UP are pairs of gate and up. In a gradient, they are those of its mw_moe_matrix. */
typedef struct mw_moe_tile {
    int64_t row, rows;
    int64_t column, columns;
    int64_t expert_row, expert_rows; /* All of the expert's rows. */
} mw_moe_tile;

/* Roughly the time that an expert with so many rows takes. */
int64_t mw_moe_load_of(int64_t rows);

/* The terms of each sum in a product. */
int64_t mw_moe_depth(const mw_moe_shape *shape, mw_moe_job job);

/* No tile of a product is larger, so scratch is sized by it. */
mw_moe_block mw_moe_largest_block(const mw_moe_shape *shape, mw_moe_job job);

/* Chooses the tiles of `job` for an expert with `rows`, and returns their count. */
int64_t mw_moe_cut(const mw_task *task, mw_moe_job job, int64_t rows, const mw_moe_load *load,
                   mw_moe_block *block);

/* Tokens in a tile that sums results. */
int64_t mw_moe_combine_tokens(const mw_task *task, int64_t tokens);

/* The tile that `task` runs. */
mw_moe_tile mw_moe_tile_of(const mw_task *task);

#endif
