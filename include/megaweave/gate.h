/* The gate of a Mixture-of-Experts layer, which chooses each token's experts. One launch a pass.
 *
 * With T tokens, hidden size H, E experts and K choices a token:
 *
 *     logits[t]  = x[t] W^T + logit_bias,  and s are their scores
 *     ids[t]     = the K experts with the largest s + bias, by falling value. Among equal values
 *                  the larger logit comes first, and then the lower id
 *     weights[t] = scaling * s[ids[t]], divided by their sum + epsilon if it normalises
 *
 * The caller owns every tensor. Those behind a void pointer need no alignment, outputs must not
 * overlap inputs, and a tensor without elements may be null. A refused call writes nothing. Calls
 * are thread-safe and take turns on their workspace, except that no other call may be using a
 * handle when its owner, the caller, destroys it. */
#ifndef MEGAWEAVE_GATE_H
#define MEGAWEAVE_GATE_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/dtype.h"
#include "megaweave/image.h"
#include "megaweave/launch.h"
#include "megaweave/workspace.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mw_gate mw_gate;

typedef enum mw_scoring {
    MW_SCORING_SQRTSOFTPLUS = 0, /* sqrt(log(1 + exp(z))) */
    MW_SCORING_SOFTMAX = 1,      /* Over all experts. */
    MW_SCORING_SIGMOID = 2
} mw_scoring;

typedef enum mw_normalize {
    MW_NORMALIZE_SEVERAL = 0, /* If K > 1. */
    MW_NORMALIZE_ALWAYS = 1,
    MW_NORMALIZE_NEVER = 2
} mw_normalize;

/* What ranks a group of experts, among their values of s + bias. */
typedef enum mw_group_score {
    MW_GROUP_TOP2 = 0, /* The sum of the best two. */
    MW_GROUP_MAX = 1
} mw_group_score;

typedef struct mw_gate_options {
    size_t size; /* sizeof(mw_gate_options) */
    int64_t hidden_size;
    int64_t experts;
    int64_t top_k;
    int64_t groups;     /* Equal runs of experts. 0: 1. */
    int64_t top_groups; /* A token chooses within its best so many. 0: all. */
    mw_group_score group_score;
    mw_scoring scoring;
    mw_normalize normalize;
    float scaling;    /* 0: 1. */
    const char *name; /* Copied. Its label in traces and dumps, or null. A block ignores it. */
    double epsilon;   /* Added to the sum that normalises. From 1e-100 to 1. 0: 1e-20. */
} mw_gate_options;

/* A matrix [outputs, inputs] or a vector, of any float dtype, which is read where it lies. */
typedef struct mw_dense_parameter {
    const void *data;
    mw_dtype dtype;
    int64_t stride; /* Elements from row to row. 0: no gaps. */
} mw_dense_parameter;

/* Where its gradient goes: the same shape, without gaps, in any float dtype. */
typedef struct mw_dense_gradient {
    void *data;
    mw_dtype dtype;
    int accumulate; /* Add instead of overwriting. */
} mw_dense_gradient;

typedef struct mw_gate_inputs {
    size_t size; /* sizeof(mw_gate_inputs) */
    int64_t tokens;
    const void *x;                 /* [T, H] */
    int64_t x_stride;              /* Elements from token to token. 0: H. */
    mw_dtype dtype;                /* Of x and its gradient. */
    mw_dense_parameter weight;     /* [E, H] */
    mw_dense_parameter logit_bias; /* [E], or null data */
    const float *bias;             /* [E], or null for zeros. It only affects the choice. */
    const float *bias_vl;          /* [E]: takes its place for the tokens that are marked. */
    const uint8_t *image_mask;     /* [T], not 0 for a marked token; or null. Needs `bias_vl`. */
} mw_gate_inputs;

/* What the forward pass writes, and the backward pass reads. */
typedef struct mw_gate_routing {
    float *logits;  /* [T, E] */
    float *weights; /* [T, K] */
    int64_t *ids;   /* [T, K] */
} mw_gate_routing;

enum {
    MW_GATE_WANT_X = 1,
    MW_GATE_WANT_WEIGHT = 2,
    MW_GATE_WANT_LOGIT_BIAS = 4
};

typedef struct mw_gate_gradients {
    size_t size;     /* sizeof(mw_gate_gradients) */
    unsigned wanted; /* MW_GATE_WANT_ bits. Nothing else is computed. */
    void *x;         /* [T, H], overwritten */
    mw_dense_gradient weight;
    mw_dense_gradient logit_bias;
} mw_gate_gradients;

/* A gate involves no other rank, so `workspace` is one without a group. */
MW_API mw_status mw_gate_create(mw_workspace *workspace, const mw_gate_options *options,
                                mw_gate **gate);

/* Takes null. */
MW_API void mw_gate_destroy(mw_gate *gate);

/* The image of a pass, to look at. The caller destroys it. */
MW_API mw_status mw_gate_plan(const mw_gate_options *options, int backward, mw_image **image);

MW_API mw_status mw_gate_forward(mw_gate *gate, const mw_gate_inputs *inputs,
                                 const mw_launch_options *options, const mw_gate_routing *routing);

/* `dlogits` [T, E] and `dweights` [T, K] are the gradients of those results, or null for zeros. It
 * reads x and the weight of `inputs`, and the logits and ids of `routing`. */
MW_API mw_status mw_gate_backward(mw_gate *gate, const mw_gate_inputs *inputs,
                                  const mw_gate_routing *routing, const float *dlogits,
                                  const float *dweights, const mw_launch_options *options,
                                  const mw_gate_gradients *gradients);

#ifdef __cplusplus
}
#endif
#endif
