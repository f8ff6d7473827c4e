/* The MoE layer as a graph. One graph serves every routing, token count, dtype and layout. */
#ifndef MW_OPS_MOE_GRAPH_H
#define MW_OPS_MOE_GRAPH_H

#include "ops/moe/layer.h"

/* The marks by which several ranks size their buffers. All MoE layers of a workspace share them. */
#define MOE_CAPACITY_ROWS "moe rows"
#define MOE_CAPACITY_RECORDS "moe records"
#define MOE_CAPACITY_TOKENS "moe tokens"
#define MOE_CAPACITY_RESULTS "moe results"

/* Both take a layer with its shape and direction, and fill in its tensors. A port that already has
 * a tensor keeps it, which is how another operator feeds the layer or takes its result. */
void mw_moe_add_tensors(mw_graph *graph, mw_moe_layer *layer);
void mw_moe_add_stages(mw_graph *graph, const mw_kernels *kernels, mw_moe_layer *layer);

/* Tells the dumper what the layer's tensors hold, in whichever graph they are. */
mw_status mw_moe_register_adapter(void);

#endif
