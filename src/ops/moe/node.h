/* The experts as a node. One graph serves every routing, token count, dtype and layout. */
#ifndef MW_OPS_MOE_NODE_H
#define MW_OPS_MOE_NODE_H

#include "ops/moe/layer.h"
#include "ops/node.h"

/* shape.c */
mw_status mw_moe_read_shape(const mw_moe_options *options, int rank, int ranks,
                            mw_moe_shape *shape);

/* Writes what ranks must agree on in a layer, as an mw_call's terms. */
void mw_moe_write_terms(const char *name, const mw_moe_shape *shape, char *terms, size_t bytes);

/* node.c. These take a layer with its shape and the tensors that go in and out, and fill in the
 * others. Between the two, other nodes may make the addend. */
void mw_moe_add_routing(mw_graph *graph, mw_moe_layer *layer, mw_stage *senders);
mw_status mw_moe_add_experts(mw_graph *graph, mw_moe_layer *layer, const mw_stage *senders);

enum {
    /* The stages that send, which `senders` has room for. */
    MOE_SENDERS = 3
};

/* tensors.c */
void mw_moe_add_tensors(mw_graph *graph, mw_moe_layer *layer);

/* adapter.c: tells the dumper what the layer's tensors hold. */
mw_status mw_moe_register_adapter(void);

/* Each list of ports ends at its first MOE_NONE, and ports that a graph lacks drop out. A stage
 * with a group for each expert has its own share of all that is cut by expert, and the whole of the
 * rest.
 */
typedef struct mw_moe_stage {
    const char *name;
    const mw_task_type *type;
    mw_task_class task_class;
    mw_moe_port writes[12], updates[5], sends[3], reads[11];
    int64_t scratch_bytes, gpu_scratch_bytes;
    bool background;
} mw_moe_stage;

/* On a GPU, column `job` of MOE_TILES has its tile counts. */
mw_stage mw_moe_add_by_expert(mw_graph *graph, mw_moe_layer *layer, int job, mw_moe_stage stage);

/* Column `job` of `table` has its tile counts. */
mw_stage mw_moe_add_spread(mw_graph *graph, mw_moe_layer *layer, int job, int64_t groups,
                           mw_moe_port table, mw_moe_stage stage);

/* cuda/stages.c: what spreads `route` in a large call, and `plan`. */
void mw_moe_add_gpu_sorting(mw_graph *graph, mw_moe_layer *layer);
void mw_moe_add_gpu_listing(mw_graph *graph, mw_moe_layer *layer);

/* cuda/stages.c: a GPU's products and gradients, in place of the linear nodes. */
void mw_moe_add_gpu_products(mw_graph *graph, mw_moe_layer *layer);
void mw_moe_add_gpu_late_gradients(mw_graph *graph, mw_moe_layer *layer);

#endif
