/* The GPU's tasks for what travels between ranks. */
#ifndef MW_OPS_MOE_CUDA_EXCHANGE_CUH
#define MW_OPS_MOE_CUDA_EXCHANGE_CUH

#include "cuda/task.cuh"
#include "ops/moe/cuda/scratch.h"
#include "ops/moe/traffic.h"

namespace mw_moe_cuda
{

MW_OUTLINE void match(const mw_task *task)
{
    if (int turn = mw_thread(); turn < task->ranks - 1) {
        int64_t tokens =
            mw_moe_noted(task, MOE_NOTE_TOKENS, task->rank, mw_moe_peer_at(task, turn));
        int64_t tiles =
            mw_divide_up(tokens * mw_moe_layer_of(task)->shape.hidden, MOE_GPU_SEND_ELEMENTS);
        mw_moe_table(task, MOE_SEND_TILES)[turn] =
            mw_min(mw_min(tiles, tokens), MOE_GPU_SEND_TILES);
    }
    if (mw_thread() != 0)
        return;
    if (mw_moe_has_room(task))
        mw_moe_match(task);
    else
        mw_fail(MW_ERROR_STATE, "the routing needs more than was reserved for the worst case");
}

MW_OUTLINE void send_records(const mw_task *task)
{
    mw_moe_send_records(task);
}

/* A tile has a stretch of the tokens. Each warp gathers one at a time, into the peer's memory. */
MW_OUTLINE void send_tokens(const mw_task *task)
{
    const mw_moe_parcel parcel = mw_moe_parcel_of(task);
    int64_t first = parcel.count * task->tile / task->tiles;
    int64_t count = parcel.count * (task->tile + 1) / task->tiles - first;
    auto gather = [&](char *there) {
        for (int64_t i = mw_thread() / MW_WARP; i < count; i += MW_WARPS)
            mw_copy(there + i * parcel.row_bytes,
                    mw_view_row(parcel.source, parcel.tokens[first + i]), parcel.row_bytes,
                    mw_thread() % MW_WARP, MW_WARP);
    };
    if (count)
        mw_put_with(task, mw_moe_layer_of(task)->tensors[parcel.target],
                    mw_view_row(mw_moe_view(task, parcel.target), parcel.first_row + first),
                    count * parcel.row_bytes, parcel.rank, count, gather);
}

MW_OUTLINE void return_results(const mw_task *task)
{
    mw_moe_return_results(task);
}

} // namespace mw_moe_cuda

#endif
