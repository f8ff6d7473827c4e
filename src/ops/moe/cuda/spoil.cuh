/* What a failed launch leaves in its outputs. The host hears of the failure only later, and until
 * then nothing may pass for a result. */
#ifndef MW_OPS_MOE_CUDA_SPOIL_CUH
#define MW_OPS_MOE_CUDA_SPOIL_CUH

#include "cuda/task.cuh"
#include "ops/moe/cuda/jobs.h"

namespace mw_moe_cuda
{

MW_INLINE void fill_with_nan(void *data, mw_dtype dtype, int64_t rows, int64_t columns,
                             int64_t stride)
{
    const float nan = mw_from_bfloat16(0x7fc0);
    for (int64_t row = mw_thread() / MW_WARP; data && row < rows; row += MW_WARPS)
        for (int64_t column = mw_thread() % MW_WARP; column < columns; column += MW_WARP)
            mw_element_store(data, dtype, row * stride + column, nan);
}

/* A gradient that is added to keeps its sums only if the launch was refused. */
MW_OUTLINE void spoil(const mw_task *task, bool loses_sums)
{
    for (int i = 0; i < 2; i++) {
        const mw_view *view = mw_moe_view(task, i ? MOE_ROUTING_GRADIENT : MOE_SUM);
        fill_with_nan(view->data, view->dtype, view->rows, view->columns, view->stride);
    }
    for (int part = 0; part < MOE_PARTS; part++) {
        const mw_view *view = mw_moe_view(task, (mw_moe_port)(MOE_W1_GRADIENT + part));
        const mw_moe_matrix *matrix = &mw_moe_settings_of(task)->gradients[part];
        if (matrix->accumulate && !loses_sums)
            continue;
        for (int64_t expert = 0; expert < mw_moe_layer_of(task)->shape.local_experts; expert++)
            fill_with_nan(mw_moe_expert_data(view, matrix, expert, 0), view->dtype, matrix->rows,
                          matrix->columns, matrix->row_stride);
    }
}

} // namespace mw_moe_cuda

#endif
