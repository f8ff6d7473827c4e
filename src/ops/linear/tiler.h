/* The one tiler: how a node's work is cut on a CPU. The cut changes the speed, and never a result.
 */
#ifndef MW_OPS_LINEAR_TILER_H
#define MW_OPS_LINEAR_TILER_H

#include "ops/node.h"

/* Where a stage stands among the work of a launch. */
typedef struct mw_tiling {
    /* Multiply-adds for a row, in this stage and in those whose groups run between its own. */
    double row_work;
    mw_tensor bounds;   /* Of a grouped stage, or 0. */
    mw_tensor trailing; /* If it is there, background work fills the end of the launch. */
    int32_t background;
    int32_t unused;
} mw_tiling;

typedef struct mw_product_shape {
    int64_t k_size;
    int64_t columns; /* With a gate, pairs. */
    int64_t halves;  /* The outputs of a column. */
    int64_t max_rows, max_columns;
} mw_product_shape;

/* Sets the largest tile, by which scratch is sized. A `max_columns` that is set stays a bound. */
void mw_limit_tiles(mw_product_shape *shape, bool needs_scratch);

/* `run_bytes`: of a weight's stored row that lie along the product's columns, or 0 if it lies along
 * K. Tiles are a multiple of `grain` columns. */
mw_cut mw_cut_product(const mw_task *group, const mw_tiling *tiling, const mw_product_shape *shape,
                      int64_t rows, int64_t run_bytes, int64_t grain);

/* A stored matrix, of which each element sums so many terms. */
mw_cut mw_cut_gradient(const mw_task *group, const mw_tiling *tiling, int64_t rows, int64_t columns,
                       int64_t terms);

/* Whole rows, each of which takes as long as element-wise work on `elements`. */
mw_cut mw_cut_rows(const mw_task *group, int64_t rows, int64_t elements);

/* Whether a product with so many multiply-adds a row is too short to wake another worker for. */
bool mw_is_one_tile(int64_t rows, int64_t row_work);

#endif
