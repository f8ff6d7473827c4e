/* The products with phi, cut by its columns, so that even one token feeds many workers. */
#include <string.h>

#include "ops/mhc/tasks.h"

int64_t mw_mhc_project_scratch(const mw_kernels *kernels)
{
    return (int64_t)(kernels->scratch_bytes + kernels->packed_bytes(MHC_BATCH, MHC_SLICE));
}

mw_status mw_mhc_project(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    const mw_kernels *kernels = tile.kernels;
    const int64_t logits = tile.shape.logits;
    const int64_t width = tile.shape.streams * tile.shape.hidden;
    const mw_region slice = mw_task_region(task, 0);
    const mw_row phi = mw_mhc_row(&tile, MHC_PHI, 0, slice.column);
    char *packed = (char *)task->scratch + kernels->scratch_bytes;
    mw_product product = {.k_size = slice.columns,
                          .columns = logits,
                          .form = MW_FORM_DOT,
                          .weight_dtype = phi.dtype,
                          .weights = phi.data,
                          .weight_stride = width,
                          .out_stride = task->tiles * (logits + 1)};
    for (int64_t t = tile.first; t < tile.end; t += MHC_BATCH) {
        const mw_row v = mw_mhc_row(&tile, MHC_R, t, slice.column);
        product.rows = mw_min(MHC_BATCH, tile.end - t);
        product.out = mw_mhc_at(&tile, MHC_PARTIALS, t, task->tile * (logits + 1));
        mw_microkernel_find(kernels, product.weight_dtype, product.form)
            ->pack(&product, &(mw_rows){.base = v.data, .stride = width, .dtype = v.dtype}, packed);
        for (int64_t r = 0; r < product.rows; r++) {
            const void *row = mw_mhc_at(&tile, MHC_R, t + r, slice.column);
            product.out[r * product.out_stride + logits] =
                kernels->dot(row, v.dtype, row, v.dtype, slice.columns);
        }
        mw_microkernel_find(kernels, product.weight_dtype, product.form)
            ->multiply(&product, packed, task->scratch);
    }
    return MW_OK;
}

double mw_mhc_project_flops(const mw_task *task)
{
    const mw_mhc_boundary *boundary = task->params;
    const mw_region region = mw_task_region(task, 0);
    return 2.0 * (double)region.rows * (double)region.columns * (double)boundary->shape.logits;
}

static bool has_pending_factors(const mw_mhc_tile *tile)
{
    const float *factors = mw_mhc_floats(tile, MHC_PENDING, 0);
    for (int64_t t = 0; t < tile->end; t++)
        if (factors[t] != 1)
            return true;
    return false;
}

mw_status mw_mhc_phi_gradient(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    const int64_t logits = tile.shape.logits;
    const int64_t width = tile.shape.streams * tile.shape.hidden;
    const int64_t column = task->tile * MHC_PHI_TILE;
    const int64_t columns = mw_min(MHC_PHI_TILE, width - column);
    const mw_row out = mw_mhc_row(&tile, MHC_D_PHI, 0, column);
    const mw_row v = mw_mhc_row(&tile, MHC_R, 0, column);
    if (out.data && has_pending_factors(&tile)) {
        mw_mhc_wide_phi_gradient(&tile, column, columns);
    } else if (out.data && tile.end) {
        mw_outer outer = {
            .terms = tile.end,
            .rows = logits,
            .columns = columns,
            .left = {.base = mw_mhc_floats(&tile, MHC_D_PRODUCT, 0), .stride = logits + 1},
            .right = {.base = v.data, .stride = width, .dtype = v.dtype},
            .out = out.data,
            .out_dtype = out.dtype,
            .out_stride = width};
        tile.kernels->outer(&outer, task->scratch);
    } else if (out.data) {
        for (int64_t row = 0; row < logits; row++)
            memset(mw_mhc_at(&tile, MHC_D_PHI, row, column), 0,
                   (size_t)(columns * mw_float_size(out.dtype)));
    }
    return MW_OK;
}
