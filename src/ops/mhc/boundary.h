/* What a boundary's graphs, tasks and calls share: its shape, and its tensors by port. */
#ifndef MW_OPS_MHC_BOUNDARY_H
#define MW_OPS_MHC_BOUNDARY_H

#include <math.h>

#include "base/error.h"
#include "base/sizes.h"
#include "kernels/kernels.h"
#include "megaweave/nodes.h"
#include "ops/node.h"

enum {
    MHC_MAX_STREAMS = MW_BLEND_ROWS - 1,
    MHC_MAX_LOGITS = MHC_MAX_STREAMS * (MHC_MAX_STREAMS + 2),

    /* Blocks of tokens. Raising it feeds more workers and keeps a block's streams in cache for the
     * next stage, but each block costs time in every launch, even if it is empty. */
    MHC_BLOCKS = 64,

    /* A block's tokens are a multiple of this. Raising it reads phi less often, but leaves small
     * batches to fewer workers. */
    MHC_GRAIN = 8,

    /* Tokens of one matrix product. Raising it reads phi less often, but the product's other side
     * must stay in L2. */
    MHC_BATCH = 8,

    /* Columns that are summed in fp32; such slices are then summed in fp64. It fixes the bits.
     * Raising it reads longer runs of memory, but a slice of phi must stay in L2. */
    MHC_SLICE = 2048,

    /* Columns of a tile of phi's gradient. Raising it reads longer runs, and feeds fewer workers.
     */
    MHC_PHI_TILE = 512
};

typedef struct mw_mhc_shape {
    int64_t hidden;
    int64_t streams;
    int64_t logits; /* The rows of phi: 2n + n^2, or n or 0 for a last boundary. */
    int64_t rounds;
    float epsilon;
    float norm_epsilon;
    int32_t unshifted;
    int32_t last;
} mw_mhc_shape;

typedef enum mw_mhc_port {
    MHC_NONE,

    /* The inputs, and in the same order their gradients. */
    MHC_Y,
    MHC_X,
    MHC_PRE,
    MHC_POST,
    MHC_MIX,
    MHC_PHI,
    MHC_ALPHA,
    MHC_BIAS,
    MHC_GAMMA,
    MHC_D_Y,
    MHC_D_X,
    MHC_D_PRE,
    MHC_D_POST,
    MHC_D_MIX,
    MHC_D_PHI,
    MHC_D_ALPHA,
    MHC_D_BIAS,
    MHC_D_GAMMA,

    /* The outputs, and in the same order their gradients. */
    MHC_R,
    MHC_NEW_PRE,
    MHC_NEW_POST,
    MHC_NEW_MIX,
    MHC_BLOCK_INPUT,
    MHC_D_R,
    MHC_D_NEW_PRE,
    MHC_D_NEW_POST,
    MHC_D_NEW_MIX,
    MHC_D_BLOCK_INPUT,

    MHC_SAVED, /* z, and then 1 / sqrt(mean(v^2) + norm_epsilon) */

    MHC_PARTIALS,     /* For each slice of v: its part of phi v, and then of the sum of v^2. */
    MHC_D_W,          /* The gradient of w. */
    MHC_D_WEIGHTS,    /* What the weights of w, pre or pre', get through it. */
    MHC_D_LOGITS,     /* The gradient of alpha z + bias. */
    MHC_D_PRODUCT,    /* The gradient of phi v, and then what v gets for each unit of itself. */
    MHC_PENDING,      /* See mw_mhc_pending_factor. */
    MHC_GAMMA_SHARES, /* Each block's part of norm_weight's gradient. */
    MHC_BLOCK_OF,     /* The block that a token is in. */
    MHC_PORTS
} mw_mhc_port;

/* Every stage's parameters. A port that the graph lacks has tensor 0. */
typedef struct mw_mhc_boundary {
    mw_mhc_shape shape;
    mw_tensor tensors[MHC_PORTS];
} mw_mhc_boundary;

/* What a task starts from. Its first access tells its tokens. */
typedef struct mw_mhc_tile {
    const mw_task *task;
    const mw_kernels *kernels;
    mw_mhc_shape shape;
    int64_t first;
    int64_t end;
} mw_mhc_tile;

static inline mw_status mw_mhc_open(const mw_task *task, mw_mhc_tile *tile)
{
    mw_region tokens = mw_task_region(task, 0);
    *tile = (mw_mhc_tile){.task = task,
                          .shape = ((const mw_mhc_boundary *)task->params)->shape,
                          .first = tokens.row,
                          .end = tokens.row + tokens.rows};
    return mw_kernels_get(&tile->kernels);
}

static inline const mw_view *mw_mhc_view(const mw_mhc_tile *tile, mw_mhc_port port)
{
    return &tile->task->views[((const mw_mhc_boundary *)tile->task->params)->tensors[port]];
}

static inline bool mw_mhc_has(const mw_mhc_tile *tile, mw_mhc_port port)
{
    return mw_mhc_view(tile, port)->data;
}

/* An element of a tensor that is there. */
static inline void *mw_mhc_at(const mw_mhc_tile *tile, mw_mhc_port port, int64_t row,
                              int64_t column)
{
    const mw_view *view = mw_mhc_view(tile, port);
    return (char *)view->data + (row * view->stride + column) * (int64_t)mw_dtype_size(view->dtype);
}

/* A row from `column` on. Its data is null if the tensor is absent. */
static inline mw_row mw_mhc_row(const mw_mhc_tile *tile, mw_mhc_port port, int64_t row,
                                int64_t column)
{
    if (!mw_mhc_has(tile, port))
        return (mw_row){0};
    return (mw_row){mw_mhc_at(tile, port, row, column), mw_mhc_view(tile, port)->dtype};
}

static inline float *mw_mhc_floats(const mw_mhc_tile *tile, mw_mhc_port port, int64_t row)
{
    return mw_mhc_row(tile, port, row, 0).data;
}

static inline mw_row mw_mhc_scratch_row(float *data)
{
    return (mw_row){data, MW_FLOAT32};
}

/* phi from `column` on. */
static inline mw_weight mw_mhc_phi(const mw_mhc_tile *tile, int64_t column)
{
    mw_row first = mw_mhc_row(tile, MHC_PHI, 0, column);
    return (mw_weight){first.data, first.dtype, {0, tile->shape.streams * tile->shape.hidden, 1}};
}

/* The weights of a token's streams in w. */
static inline const float *mw_mhc_weights(const mw_mhc_tile *tile, int64_t token)
{
    static const float of_first[MHC_MAX_STREAMS] = {1};
    const float *weights =
        mw_mhc_floats(tile, tile->shape.unshifted ? MHC_NEW_PRE : MHC_PRE, token);
    return weights ? weights : of_first;
}

/* Whether a number that fp32 holds well would leave its range if it became `scaled`. */
static inline bool mw_mhc_leaves_range(double value, double scaled)
{
    return isnormal((float)value) && !isnormal((float)scaled);
}

/* The norm's factor, if it would take the token's MHC_D_PRODUCT out of range and so is still to be
 * applied. Otherwise 1. */
static inline float mw_mhc_pending_factor(const mw_mhc_tile *tile, int64_t token)
{
    return *mw_mhc_floats(tile, MHC_PENDING, token);
}

static inline int64_t mw_mhc_slices(const mw_mhc_shape *shape)
{
    return mw_divide_up(shape->streams * shape->hidden, MHC_SLICE);
}

mw_status mw_mhc_read_shape(const mw_mhc_options *options, mw_mhc_shape *shape);

/* Adds the caller's tensors and the stages of one direction, and fills in the boundary's ports. */
mw_status mw_mhc_build(mw_graph *graph, bool backward, mw_mhc_boundary *boundary);

#endif
