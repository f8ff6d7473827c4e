/* The operators as nodes of a graph: tensors in, tensors out. Any number of them fit one launch.
 *
 * A node takes its sizes from its tensors, which need fixed columns, and refuses a launch whose
 * arguments do not suit it. An output that is given as 0 becomes a new fp32 scratch tensor. A
 * weight is a tensor of MW_ROLE_WEIGHT, or any other with fixed rows. Sums are kept in fp32, and a
 * row's bits depend neither on the other rows nor on the workers or ranks.
 *
 * As in graph.h, one thread at a time may use the graph, it copies the specs and their names, and
 * failures stick to it. stages.h has the norm, element-wise work and collectives. */
#ifndef MEGAWEAVE_NODES_H
#define MEGAWEAVE_NODES_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/activation.h"
#include "megaweave/gate.h"
#include "megaweave/graph.h"
#include "megaweave/mhc.h"
#include "megaweave/weight.h"

#ifdef __cplusplus
extern "C" {
#endif

/*     v   = in weight^T + bias,  or act(v) with an activation
 *     out = scale sigmoid(row_logits) v + addend,  rounded once
 *
 * With a weight of several experts it is a grouped product: `in` has `bounds` with a part for each,
 * and part e meets matrix e. Rows outside the bounds are not written. */
typedef struct mw_linear_spec {
    size_t size;      /* sizeof(mw_linear_spec) */
    const char *name; /* Of its stage, and of a new output. */
    mw_tensor in;
    mw_tensor weight;
    mw_tensor bias; /* One row, or 0 */
    mw_tensor out;
    int transposed; /* in weight, which makes the gradient of an input from that of an output. */

    /* The weight has all gate outputs and then all up ones, or with `interleaved` g0 u0 g1 u1. With
     * an `up_weight`, it has the gate outputs alone, and so has the bias unless it is interleaved.
     */
    const mw_activation *activation; /* Or null. */
    int interleaved;
    mw_tensor up_weight;
    mw_tensor up_bias;
    mw_tensor pre_activation; /* float32, or 0: receives v before the activation. */

    float scale;          /* 0: 1. */
    mw_tensor row_logits; /* float32 [rows, 1], or 0 */
    mw_tensor addend;     /* Or 0. With `out` itself, the product accumulates. */
    int background;       /* See mw_stage_spec. */
    mw_precision precision;

    /* If not 0, the result's columns, of which the weights and biases have this rank's slice. See
     * slices.h. */
    int64_t sliced_columns;
} mw_linear_spec;

/* The gradients of a linear node's parameters: dy^T in, and the sum of the rows of dy. */
typedef struct mw_linear_gradient_spec {
    size_t size;      /* sizeof(mw_linear_gradient_spec) */
    const char *name; /* Its scope. */
    mw_tensor in;
    mw_tensor dy;
    mw_tensor weight; /* Of MW_ROLE_GRADIENT, or 0 */
    mw_tensor bias;   /* Likewise. */
} mw_linear_gradient_spec;

/* What gate.h computes. */
typedef struct mw_router_spec {
    size_t size;                    /* sizeof(mw_router_spec) */
    const char *name;               /* Its scope. */
    const mw_gate_options *options; /* Its hidden_size and experts may be 0. */
    mw_tensor x;
    mw_tensor weight;       /* [E, H] */
    mw_tensor logit_bias;   /* [1, E], or 0 */
    mw_tensor bias;         /* [1, E], or 0 */
    mw_tensor bias_vl;      /* Likewise. */
    mw_tensor image_mask;   /* MW_BYTE [T, 1], or 0. Needs `bias_vl`. */
    mw_tensor logits;       /* float32 [T, E] */
    mw_tensor weights;      /* float32 [T, K] */
    mw_tensor ids;          /* int64 [T, K] */
    mw_tensor logit_addend; /* [T, E], or 0: such as an adapter's share of the logits. */
} mw_router_spec;

typedef struct mw_router_outputs {
    mw_tensor logits, weights, ids;
} mw_router_outputs;

/* An adapter, by which a weight counts as W + scale B A. */
typedef struct mw_low_rank {
    mw_tensor a, b; /* [rank, inputs] and [outputs, rank], or 0 */
    float scale;    /* 0: 1. */
} mw_low_rank;

/* What the forward pass of moe.h computes. On several ranks the weights are `sharded`, and the
 * launch has room for the case that all slots of all ranks go to one. A bad id breaks the group. */
typedef struct mw_experts_spec {
    size_t size;      /* sizeof(mw_experts_spec) */
    const char *name; /* Its scope. */
    mw_tensor x;
    mw_tensor ids;
    mw_tensor weights;
    mw_tensor gate_up; /* These six have `experts`, and follow mw_linear_spec. */
    mw_tensor down;
    mw_tensor gate_up_bias;
    mw_tensor down_bias;
    mw_tensor up;
    mw_tensor up_bias;
    mw_activation activation;
    int interleaved;
    mw_tensor addend; /* float32 [T, H], or 0: the last term of each sum. It may be `out`. */
    mw_tensor out;
    mw_precision precision;
    mw_low_rank adapters[2]; /* Of gate and up together, in the order of their bias, and of down. */

    /* No weight is `sharded`: each has all experts, and this rank's slice of their outputs. So have
     * the biases and the adapters' b. See slices.h. */
    int sliced;
} mw_experts_spec;

/* What passes from one boundary of mhc.h to the next, with a row for each token. */
typedef struct mw_mhc_state {
    mw_tensor residual;
    mw_tensor pre; /* These three are float32. */
    mw_tensor post;
    mw_tensor mix;
} mw_mhc_state;

/* What the forward pass of mhc.h computes. A new residual or block input has the dtype of
 * `block_output`. The node cuts its tokens' tensors, so they must have no other cut. */
typedef struct mw_mhc_spec {
    size_t size;                   /* sizeof(mw_mhc_spec) */
    const char *name;              /* Its scope. */
    const mw_mhc_options *options; /* Its hidden_size may be 0. */
    mw_tensor block_output;
    mw_mhc_state state; /* All 0 for the first boundary. */
    mw_tensor phi;
    mw_tensor alpha;
    mw_tensor bias;
    mw_tensor norm_weight; /* Or 0. */
    mw_mhc_state new_state;
    mw_tensor block_input;
} mw_mhc_spec;

typedef struct mw_mhc_node_outputs {
    mw_mhc_state state;
    mw_tensor block_input;
} mw_mhc_node_outputs;

MW_API mw_tensor mw_graph_linear(mw_graph *graph, const mw_linear_spec *spec);
MW_API void mw_graph_linear_gradient(mw_graph *graph, const mw_linear_gradient_spec *spec);
MW_API mw_router_outputs mw_graph_router(mw_graph *graph, const mw_router_spec *spec);
MW_API mw_tensor mw_graph_experts(mw_graph *graph, const mw_experts_spec *spec);
MW_API mw_mhc_node_outputs mw_graph_mhc(mw_graph *graph, const mw_mhc_spec *spec);

#ifdef __cplusplus
}
#endif
#endif
