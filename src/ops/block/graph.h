/* One pass of a block: the stages of the gate, the shared expert and the routed ones in a graph. */
#ifndef MW_OPS_BLOCK_GRAPH_H
#define MW_OPS_BLOCK_GRAPH_H

#include "ops/block/shared.h"
#include "ops/moe/layer.h"
#include "ops/router/layer.h"

typedef struct mw_block_pass {
    mw_gate_layer gate;
    mw_moe_layer routed;
    mw_shared shared;
    mw_dense dense;
} mw_block_pass;

/* Checks the options, fills in `pass`, which is all zero at first, and compiles it. */
mw_status mw_block_compile(const mw_block_options *options, int rank, int ranks, bool is_backward,
                           mw_block_pass *pass, mw_image **image);

#endif
