/* One pass of a block: a router, a shared expert and the routed ones. */
#ifndef MW_OPS_BLOCK_GRAPH_H
#define MW_OPS_BLOCK_GRAPH_H

#include "megaweave/block.h"
#include "ops/moe/arguments.h"
#include "ops/router/layer.h"

/* In the order of their MW_BLOCK_WANT_ bits. */
typedef enum mw_shared_part {
    SHARED_GATE_PROJ,
    SHARED_UP_PROJ,
    SHARED_DOWN_PROJ,
    SHARED_GATE,
    SHARED_PARTS
} mw_shared_part;

extern const char *const mw_shared_names[SHARED_PARTS];

typedef struct mw_block_pass {
    mw_moe_pass routed;
    mw_router router;
    /* The shared expert's. They are 0 for what it lacks. */
    mw_tensor weights[SHARED_PARTS], gradients[SHARED_PARTS], saved;
} mw_block_pass;

mw_status mw_block_build(mw_graph *graph, const void *given, mw_variant variant, void *memory);

#endif
