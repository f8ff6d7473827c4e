/* The products with phi, cut by its columns, so that even one token feeds many workers. */
#include <string.h>

#include "kernels/gemm/gemm.h"
#include "ops/mhc/tasks.h"

int64_t mw_mhc_project_scratch(const mw_kernels *kernels)
{
    return mw_gemm_room(kernels, MHC_BATCH, MHC_SLICE);
}

mw_status mw_mhc_project(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    const mw_kernels *kernels = tile.kernels;
    const int64_t logits = tile.shape.logits;
    const int64_t width = tile.shape.streams * tile.shape.hidden;
    const mw_region slice = mw_task_region(task, 0);
    const mw_weight phi = mw_mhc_phi(&tile, slice.column);
    const int64_t stride = task->tiles * (logits + 1);

    for (int64_t t = tile.first; t < tile.end; t += MHC_BATCH) {
        const mw_row v = mw_mhc_row(&tile, MHC_R, t, slice.column);
        float *out = mw_mhc_at(&tile, MHC_PARTIALS, t, task->tile * (logits + 1));
        mw_gemm_tile gemm = {.kernels = kernels,
                             .in = {.base = v.data, .stride = width, .dtype = v.dtype},
                             .rows = mw_min(MHC_BATCH, tile.end - t),
                             .k_size = slice.columns,
                             .room = task->scratch};
        for (int64_t r = 0; r < gemm.rows; r++) {
            const void *row = mw_mhc_at(&tile, MHC_R, t + r, slice.column);
            out[r * stride + logits] = kernels->dot(row, v.dtype, row, v.dtype, slice.columns);
        }
        MW_TRY(mw_gemm_multiply(&gemm, &phi, NULL, (mw_gemm_output){out, stride, 0, logits}));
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
