/* How an expert's work is cut into tiles on a GPU. The cut changes the speed, and never a result.
 * The constants come from the hardware's data sheets: none has been tuned by measuring. */
#ifndef MW_OPS_MOE_CUDA_TILING_CUH
#define MW_OPS_MOE_CUDA_TILING_CUH

#include "cuda/task.cuh"
#include "cuda/tiles/multiply.cuh"
#include "ops/moe/cuda/jobs.h"

namespace mw_moe_cuda
{

/* Tiles of each job for each worker, where there is so much work. Raising it evens out the end of
 * a launch, and pays a task's fixed costs more often. */
constexpr int TILES_A_WORKER = 4;
/* The most terms in all passes of a tile, if it has several. Raising it spreads the workers over
 * more experts, whose rows and weights then push each other out of the cache. */
constexpr int MAX_TILE_TERMS = 4096;
/* With up to so many rows, slim tiles are used if wide ones would leave half the workers idle. */
constexpr int MAX_SLIM_ROWS = 64;
/* Rows for each warp in a tile of element-wise work. */
constexpr int MAX_WARP_ROWS = 8;

MW_INLINE bool uses_tensor_cores(const mw_task *task, mw_moe_job job)
{
    mw_dtype dtype = mw_moe_view(task, MOE_X)->dtype;
    if (job >= MOE_JOB_W1_GRADIENT)
        return mw_tiles::suits_tensor_cores(job < MOE_JOB_B1_GRADIENT ? dtype : MW_FLOAT32, dtype);
    auto weights = (mw_moe_port)(MOE_W1 + (int)mw_moe_product_of(job).weight);
    return mw_tiles::suits_tensor_cores(dtype, mw_moe_view(task, weights)->dtype);
}

/* What one pass of `job` covers, if `experts` are as busy as this one. */
MW_INLINE mw_moe_block choose_pass(const mw_task *task, mw_moe_job job, mw_moe_block extent,
                                   int64_t experts)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    int halves = job == MOE_JOB_GATE_UP && shape->pre != shape->intermediate ? 2 : 1;
    if (!uses_tensor_cores(task, job))
        return {mw_tiles::plain::ROWS, mw_tiles::plain::COLUMNS / halves};
    mw_moe_block wide = {mw_tiles::wide::ROWS, mw_tiles::wide::COLUMNS / halves};
    bool is_slim = job < MOE_JOB_W1_GRADIENT &&
                   (extent.rows <= mw_tiles::slim::ROWS ||
                    (extent.rows <= MAX_SLIM_ROWS &&
                     2 * experts * mw_moe_count_tiles(extent, wide) <= task->workers));
    return is_slim ? mw_moe_block{mw_tiles::slim::ROWS, mw_tiles::slim::COLUMNS / halves} : wide;
}

/* The size of the tiles of `job`, for an expert with `rows`. */
MW_INLINE mw_moe_block cut(const mw_task *task, mw_moe_job job, mw_moe_block extent, int64_t rows,
                           int64_t busy_experts)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    int64_t experts = rows ? busy_experts : shape->local_experts - busy_experts;
    int64_t wanted = mw_divide_up((int64_t)task->workers * TILES_A_WORKER, mw_max(experts, 1));
    if (job == MOE_JOB_BACK_ACTIVATION)
        return {MW_WARPS * mw_min(mw_divide_up(rows, wanted * MW_WARPS), MAX_WARP_ROWS),
                extent.columns};
    mw_moe_block pass = choose_pass(task, job, extent, experts);
    int64_t k_size = job < MOE_JOB_W1_GRADIENT ? mw_moe_k_size(shape, job) : mw_max(rows, 1);
    int64_t passes = mw_divide_up(extent.columns, pass.columns);
    int64_t pieces = mw_max(mw_divide_up(wanted, mw_divide_up(extent.rows, pass.rows)),
                            mw_divide_up(passes, mw_max(MAX_TILE_TERMS / k_size, 1)));
    return {pass.rows, mw_divide_up(passes, pieces) * pass.columns};
}

} // namespace mw_moe_cuda

#endif
