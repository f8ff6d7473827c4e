/* The experts of a Mixture-of-Experts layer, forward and backward, in one launch a rank.
 *
 * With T tokens, hidden size H, intermediate size I, E experts and K choices a token:
 *
 *     (g, u) = x[t] W1[e] + b1[e],  where e = ids[t][k]
 *     y[t]   = sum over k of  routing_weights[t][k] (act(g, u) W2[e] + b2[e])
 *
 * An id of -1 masks its slot. Rank r of R holds experts r*E/R up to (r+1)*E/R and passes only their
 * weights. Each rank passes its own tokens, any number of them.
 *
 * The caller owns every tensor. None needs any alignment, outputs must not overlap inputs, and a
 * tensor without elements may be null. A refused call writes nothing. Calls are thread-safe and
 * take turns on their workspace, except that no other call may be using a handle when its owner,
 * the caller, destroys or releases it. */
#ifndef MEGAWEAVE_MOE_H
#define MEGAWEAVE_MOE_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/activation.h"
#include "megaweave/dtype.h"
#include "megaweave/launch.h"
#include "megaweave/program.h"
#include "megaweave/weight.h"
#include "megaweave/workspace.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mw_moe mw_moe;

/* What a forward pass keeps for its backward pass, beside the caller's own inputs. */
typedef mw_saved mw_moe_saved;

typedef struct mw_moe_options {
    size_t size;      /* sizeof(mw_moe_options) */
    const char *name; /* Copied. Ranks that call layers of different names get an error. */
    int64_t hidden_size;
    int64_t intermediate_size;
    int64_t experts; /* On all ranks together. */
    int64_t top_k;
    mw_activation activation;
    int interleaved; /* W1's outputs are g0 u0 g1 u1 ..., not all gates and then all ups. */
    /* A forward pass that saves nothing works in waves of at most so many tokens, with a launch for
     * each and the same bits. 0: as many as need about 360 MiB, or give each expert 128 rows. */
    int64_t wave_tokens;
    int separate_up; /* `gate_up` has the gate outputs alone, and `up` the others. */
    mw_precision precision;
    /* Of the low-rank adapters of W1 and W2, or 0. With one, a weight counts as W + B A. */
    int64_t adapter_ranks[2];
} mw_moe_options;

typedef mw_strides mw_moe_strides;

/* This rank's part of a weight or a bias. In a bias's strides, `output` must be 1 and `input` is
 * ignored. */
typedef mw_weight mw_moe_parameter;

typedef struct mw_moe_inputs {
    size_t size; /* sizeof(mw_moe_inputs) */
    int64_t tokens;
    const void *x;               /* [T, H] */
    int64_t x_stride;            /* Elements from token to token. 0: H. */
    const void *ids;             /* [T, K] */
    const void *routing_weights; /* [T, K] */
    mw_dtype dtype;              /* Of x, y and their gradients. The same on all ranks. */
    mw_dtype ids_dtype;          /* MW_INT32 or MW_INT64 */
    mw_dtype routing_dtype;
    mw_layout layout;              /* MW_LAYOUT_IN_OUT here overrides that of both weights. */
    mw_moe_parameter gate_up;      /* W1 */
    mw_moe_parameter down;         /* W2 */
    mw_moe_parameter gate_up_bias; /* b1 [E, 2I], or null data */
    mw_moe_parameter down_bias;    /* b2 [E, H], or null data */
    int recompute;       /* Keep no pre-activation values: the backward pass computes them again. */
    mw_moe_parameter up; /* With `separate_up`. Each weight may have a format of its own. */
    mw_moe_parameter up_bias;
    /* Floats, each in its own layout. A has rank outputs, and B those of its weight: with
     * `separate_up`, all gates and then all ups. */
    mw_moe_parameter gate_up_a, gate_up_b, down_a, down_b;
} mw_moe_inputs;

/* Where the gradient of a weight or a bias goes. It has its parameter's shape and any float dtype,
 * and each expert's part lies after the one before.
 */
typedef struct mw_moe_gradient {
    void *data;
    mw_dtype dtype;
    int accumulate; /* Add instead of overwriting. Adding skips the experts without tokens. */
    mw_moe_strides strides;
} mw_moe_gradient;

enum {
    MW_MOE_WANT_X = 1,
    MW_MOE_WANT_ROUTING_WEIGHTS = 2,
    MW_MOE_WANT_GATE_UP = 4,
    MW_MOE_WANT_DOWN = 8,
    MW_MOE_WANT_GATE_UP_BIAS = 16,
    MW_MOE_WANT_DOWN_BIAS = 32,
    MW_MOE_WANT_UP = 64,
    MW_MOE_WANT_UP_BIAS = 128,
    MW_MOE_WANT_GATE_UP_A = 256,
    MW_MOE_WANT_GATE_UP_B = 512,
    MW_MOE_WANT_DOWN_A = 1024,
    MW_MOE_WANT_DOWN_B = 2048
};

typedef struct mw_moe_gradients {
    size_t size;           /* sizeof(mw_moe_gradients) */
    unsigned wanted;       /* MW_MOE_WANT_ bits, the same on all ranks. Nothing else is computed. */
    void *x;               /* [T, H], overwritten */
    void *routing_weights; /* [T, K] in the inputs' routing_dtype, overwritten */
    mw_moe_gradient gate_up;
    mw_moe_gradient down;
    mw_moe_gradient gate_up_bias;
    mw_moe_gradient down_bias;
    mw_moe_gradient up;
    mw_moe_gradient up_bias;
    mw_moe_gradient gate_up_a, gate_up_b, down_a, down_b;
} mw_moe_gradients;

/* Not collective. */
MW_API mw_status mw_moe_create(mw_workspace *workspace, const mw_moe_options *options,
                               mw_moe **moe);

/* Not collective. Takes null. */
MW_API void mw_moe_destroy(mw_moe *moe);

/* The image that `rank` of `ranks` would run for such a layer, to look at. The caller destroys it.
 */
MW_API mw_status mw_moe_plan(const mw_moe_options *options, int rank, int ranks, int backward,
                             mw_image **image);

/* Collective and optional. Grows the workspace now, so that passes of up to `tokens` a rank find
 * room under even routing. With `training`, backward passes do too. */
MW_API mw_status mw_moe_reserve(mw_moe *moe, int64_t tokens, int training);

/* Collective. Writes `y` [T, H]. If `saved` is not null, it receives a handle for the backward
 * pass, which the caller releases. */
MW_API mw_status mw_moe_forward(mw_moe *moe, const mw_moe_inputs *inputs,
                                const mw_launch_options *options, void *y, mw_moe_saved **saved);

/* Collective. `inputs` holds the same values as in the forward pass that made `saved`, and `dy` is
 * [T, H]. A handle serves any number of backward passes, in any order that all ranks share. With a
 * null handle on all ranks, the pre-activation values are computed again. */
MW_API mw_status mw_moe_backward(mw_moe *moe, const mw_moe_inputs *inputs,
                                 const mw_moe_saved *saved, const void *dy,
                                 const mw_launch_options *options,
                                 const mw_moe_gradients *gradients);

/* Returns the handle to its pool. Not collective, never waits for a launch, and takes null. */
MW_API void mw_moe_saved_release(mw_moe_saved *saved);

#ifdef __cplusplus
}
#endif
#endif
