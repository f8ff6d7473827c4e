/* The memory that the layer's tasks need on a GPU. They use shared memory instead where it fits. */
#ifndef MW_OPS_MOE_CUDA_SCRATCH_H
#define MW_OPS_MOE_CUDA_SCRATCH_H

#include "ops/moe/layer.h"

enum {
    MOE_GPU_SORTERS = 8, /* The warps of a worker. Each sorts a stretch of the slots. */
    /* The slots up to which one worker routes, and that a tile has beyond that. Lowering it costs
     * more calls the latency of further stages. */
    MOE_GPU_STRETCH = 2048,
    MOE_GPU_SORT_TILES = 32,         /* At most. One worker sums their counts. */
    MOE_GPU_SEND_ELEMENTS = 1 << 14, /* In a tile, at least. */
    MOE_GPU_SEND_TILES = 32,         /* For a peer, at most. */
    MOE_LISTERS = 2,                 /* The column of MOE_COMBINE. */
    MOE_GPU_TERM_BYTES = 16          /* An address and a weight, for each slot that a tile sums. */
};

/* The stages that route a large call, and the columns of MOE_SORT_TILES. */
typedef enum mw_moe_sorting {
    MOE_SORT_COUNT,
    MOE_SORT_SUM,
    MOE_SORT_PLACE,
    MOE_SORT_LIST,
    MOE_SORTINGS
} mw_moe_sorting;

/* A count for each sorter and expert. */
MW_SHARED int64_t mw_moe_gpu_route_bytes(const mw_moe_shape *shape)
{
    return MOE_GPU_SORTERS * shape->experts * 8;
}

/* For each expert and the end, and for each rank: its first record, and its first row. */
MW_SHARED int64_t mw_moe_gpu_plan_bytes(const mw_moe_shape *shape)
{
    return 2 * (mw_moe_groups(shape) + 1) * shape->ranks * 8;
}

#endif
