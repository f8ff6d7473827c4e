/* A whole Mixture-of-Experts block in one launch a rank: gate, routed experts and shared expert.
 *
 *     y[t] = routed(x[t], gate(x[t])) + c[t] act(x[t] Wg^T, x[t] Wu^T) Wd^T
 *
 * gate.h and moe.h give the first term. The shared expert has the routed experts' activation, and
 * c[t] is 1, or sigmoid(x[t] w) with a shared gate w. It computes while tokens travel. A token's
 * terms are summed in float32 and rounded once, and so are those of its gradient.
 *
 * Every rank holds the gate and the shared expert whole, and their gradients sum its own tokens.
 * The rules of moe.h on ownership and threads hold, but a refused forward pass may have written
 * `routing`. */
#ifndef MEGAWEAVE_BLOCK_H
#define MEGAWEAVE_BLOCK_H

#include "megaweave/gate.h"
#include "megaweave/moe.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mw_block mw_block;

typedef struct mw_block_options {
    size_t size;      /* sizeof(mw_block_options) */
    const char *name; /* As in mw_moe_options, like the other fields of the same names. */
    int64_t hidden_size;
    int64_t intermediate_size;
    int64_t experts;
    int64_t top_k;
    int64_t shared_size; /* S. 0: no shared expert. Several are one, with the sum of their sizes. */
    mw_activation activation;
    int interleaved; /* Only the routed experts can be. */
    int shared_gate;
    const mw_gate_options *gate; /* Copied. Null: defaults. Sizes of 0 in it are the block's. */
    int64_t wave_tokens;
} mw_block_options;

typedef struct mw_block_experts {
    size_t size; /* sizeof(mw_block_experts) */

    /* This rank's routed experts, as in mw_moe_inputs. */
    mw_layout layout;
    int recompute;
    mw_moe_parameter gate_up;
    mw_moe_parameter down;
    mw_moe_parameter gate_up_bias;
    mw_moe_parameter down_bias;

    /* Null data for what the block lacks. */
    mw_dense_parameter shared_gate_proj; /* Wg [S, H], unless the activation has no gate */
    mw_dense_parameter shared_up_proj;   /* Wu [S, H] */
    mw_dense_parameter shared_down_proj; /* Wd [H, S] */
    mw_dense_parameter shared_gate;      /* w [H] */

    /* The caller has chosen: the forward pass reads the weights and ids of `routing`, which follow
     * the rules of moe.h, and writes only its logits. Ranks may differ in this. */
    int routing_given;
} mw_block_experts;

enum {
    MW_BLOCK_WANT_X = 1,
    MW_BLOCK_WANT_GATE_WEIGHT = 2,
    MW_BLOCK_WANT_LOGIT_BIAS = 4,
    MW_BLOCK_WANT_GATE_UP = 8,
    MW_BLOCK_WANT_DOWN = 16,
    MW_BLOCK_WANT_GATE_UP_BIAS = 32,
    MW_BLOCK_WANT_DOWN_BIAS = 64,
    MW_BLOCK_WANT_SHARED_GATE_PROJ = 128,
    MW_BLOCK_WANT_SHARED_UP_PROJ = 256,
    MW_BLOCK_WANT_SHARED_DOWN_PROJ = 512,
    MW_BLOCK_WANT_SHARED_GATE = 1024
};

typedef struct mw_block_gradients {
    size_t size;     /* sizeof(mw_block_gradients) */
    unsigned wanted; /* MW_BLOCK_WANT_ bits, the same on all ranks. Nothing else is computed. */
    void *x;         /* [T, H], overwritten */
    mw_dense_gradient gate_weight;
    mw_dense_gradient logit_bias;
    mw_moe_gradient gate_up;
    mw_moe_gradient down;
    mw_moe_gradient gate_up_bias;
    mw_moe_gradient down_bias;
    mw_dense_gradient shared_gate_proj;
    mw_dense_gradient shared_up_proj;
    mw_dense_gradient shared_down_proj;
    mw_dense_gradient shared_gate;
    /* [T, K], overwritten, or null. Only with `routing_given`, where this gradient does not flow on
     * into the gate. The gradients of x and of the gate's parameters then need it. */
    float *routing_weights;
} mw_block_gradients;

/* Not collective. */
MW_API mw_status mw_block_create(mw_workspace *workspace, const mw_block_options *options,
                                 mw_block **block);

/* Not collective. Takes null. */
MW_API void mw_block_destroy(mw_block *block);

/* The image of a pass on `rank` of `ranks`, to look at. The caller destroys it. */
MW_API mw_status mw_block_plan(const mw_block_options *options, int rank, int ranks, int backward,
                               mw_image **image);

/* Collective and optional. Grows the workspace as mw_moe_reserve does. */
MW_API mw_status mw_block_reserve(mw_block *block, int64_t tokens, int training);

/* Collective. Writes `y` [T, H] and all of `routing`. If `saved` is not null, it receives a handle
 * for the backward pass, which the caller gives to mw_saved_release. */
MW_API mw_status mw_block_forward(mw_block *block, const mw_gate_inputs *inputs,
                                  const mw_block_experts *experts, const mw_launch_options *options,
                                  void *y, const mw_gate_routing *routing, mw_saved **saved);

/* Collective. `inputs`, `experts` and `routing` hold the values of the forward pass that made
 * `saved`, which may be null on all ranks. `dy` is [T, H], and `dlogits` is [T, E] or null. */
MW_API mw_status mw_block_backward(mw_block *block, const mw_gate_inputs *inputs,
                                   const mw_block_experts *experts, const mw_gate_routing *routing,
                                   const mw_saved *saved, const void *dy, const float *dlogits,
                                   const mw_launch_options *options,
                                   const mw_block_gradients *gradients);

#ifdef __cplusplus
}
#endif
#endif
