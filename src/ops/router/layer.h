/* The router as a node, forward and backward, and the gate's tensors and arguments around it. */
#ifndef MW_OPS_ROUTER_LAYER_H
#define MW_OPS_ROUTER_LAYER_H

#include "megaweave/nodes.h"
#include "ops/operator.h"

enum {
    /* Scoring and ranking one expert takes about as long as element-wise work on so many values. */
    GATE_EXPERT_WORK = 16
};

/* The options, with their defaults filled in. */
typedef struct mw_gate_shape {
    int64_t hidden, experts, top_k;
    int64_t groups, top_groups; /* Both 1 where groups make no difference. */
    mw_group_score group_score;
    mw_scoring scoring;
    int32_t normalizes;
    float scaling;
    double epsilon;
} mw_gate_shape;

/* Tensors are 0 where there is none. */
typedef struct mw_router {
    mw_gate_shape shape;
    mw_router_spec ports;
    mw_tensor is_given; /* If it is there, the caller has chosen the weights and the ids. */

    mw_tensor dlogits, dweights;
    mw_tensor addend;         /* float32: another term of the gradient of x. */
    mw_tensor given_gradient; /* If it is there, `dweights` goes to it and no further. */
    mw_tensor x_gradient, weight_gradient, logit_bias_gradient;
} mw_router;

/* shape.c. Sizes of 0 in `given`, which may be null, are those of `sizes`. */
mw_status mw_gate_read_options(const mw_gate_options *given, mw_gate_shape sizes,
                               mw_gate_shape *shape);
void mw_gate_write_terms(const mw_gate_shape *shape, char *terms, size_t bytes);

/* node.c. The forward one makes the outputs that are missing. */
mw_status mw_router_add(mw_graph *graph, mw_router *router);
mw_status mw_router_add_backward(mw_graph *graph, const mw_router *router);

/* arguments.c: the tensors that gate.h passes. Where `is_inner`, later stages of a backward pass
 * read the weights and write their gradient. */
void mw_gate_add_tensors(mw_graph *graph, bool is_backward, bool is_inner, mw_router *router);

/* `inputs` receives a checked copy of `given`. */
mw_status mw_gate_bind_inputs(const mw_router *router, const mw_gate_inputs *given,
                              const mw_gate_routing *routing, mw_gate_inputs *inputs,
                              mw_binder *binder);
mw_status mw_gate_bind_gradients(const mw_router *router, const mw_gate_gradients *gradients,
                                 mw_dtype dtype, mw_binder *binder);

void mw_bind_dense(mw_binder *binder, mw_tensor tensor, const mw_dense_parameter *given);
mw_status mw_bind_dense_gradient(mw_binder *binder, const char *name, mw_tensor tensor,
                                 const mw_dense_gradient *given);

#endif
