/* Two products with an activation between them, forward and backward: the routed experts if the
 * weights are grouped, and a shared expert if they are dense. */
#ifndef MW_OPS_LINEAR_FEED_FORWARD_H
#define MW_OPS_LINEAR_FEED_FORWARD_H

#include "ops/linear/linear.h"

typedef enum mw_ffn_part {
    FFN_GATE_UP,
    FFN_DOWN,
    FFN_GATE_UP_BIAS,
    FFN_DOWN_BIAS,
    FFN_UP, /* If there is one, FFN_GATE_UP has the gate outputs alone. */
    FFN_UP_BIAS,
    FFN_GATE_UP_A, /* An adapter's factors. The first one's B has the gate and up outputs. */
    FFN_GATE_UP_B,
    FFN_DOWN_A,
    FFN_DOWN_B,
    FFN_PARTS
} mw_ffn_part;

/* Tensors are 0 where there is none. Those from `saved` on have a row for each row of x. */
typedef struct mw_ffn {
    int64_t hidden_size, intermediate_size;
    mw_activation activation; /* With its defaults filled in. */
    bool interleaved, background;
    /* Forward only: the ranks with slices, or 0. It then makes `hidden` itself, and `result` has
     * this rank's columns. */
    int slices;
    mw_precision precision;
    int64_t first_expert;
    float adapter_scales[2]; /* Forward only. 0: 1. */
    mw_source x, dy;
    mw_tensor weights[FFN_PARTS], gradients[FFN_PARTS];

    /* The backward pass computes the gradient of x, or the scores, if these are there. It adds to
     * no gradient before `after` is written. */
    mw_tensor wants_x, wants_scores, after;

    mw_tensor saved;        /* (g, u). If it is absent, the backward pass computes them again. */
    mw_tensor hidden;       /* act(g, u). Backward: its gradient, then factor * act(g, u). */
    mw_tensor pre_gradient; /* Of (g, u). */
    mw_tensor result;       /* The output, or the gradient of x. Backward, it may be `hidden`. */
    /* A row's factor is its weight, which the caller applies forward, or the sigmoid of its logit.
     */
    mw_tensor row_weights, row_logits;
    mw_tensor scores; /* The gradient of either. */
} mw_ffn;

mw_status mw_ffn_add_forward(mw_graph *graph, const mw_ffn *ffn);

/* The stages up to `result`, and then those that nothing waits for. */
mw_status mw_ffn_add_backward(mw_graph *graph, const mw_ffn *ffn);
mw_status mw_ffn_add_late_gradients(mw_graph *graph, const mw_ffn *ffn);

/* For a product of the network whose rows are those of the two sources. */
mw_linear_options mw_ffn_options(const mw_ffn *ffn, mw_source first, mw_source second);

/* low_rank.c: the adapter whose first factor is part `a`. Without one, these add nothing. */

/* Writes (in A^T) B^T to `out`, which is new if it is 0. `low` receives in A^T. */
mw_status mw_ffn_add_adapter(mw_graph *graph, const mw_ffn *ffn, mw_ffn_part a, mw_source in,
                             mw_tensor *low, mw_tensor *out);

/* Adds (dy B) A to `dx`, if `when` holds. `low_gradient` receives dy B. */
mw_status mw_ffn_add_adapter_backward(mw_graph *graph, const mw_ffn *ffn, mw_ffn_part a,
                                      mw_source dy, mw_tensor dx, mw_condition when,
                                      mw_tensor *low_gradient);

/* The factors' gradients. `low` is computed if it is 0. */
mw_status mw_ffn_add_adapter_gradients(mw_graph *graph, const mw_ffn *ffn, mw_ffn_part a,
                                       mw_source in, mw_source dy, mw_tensor low,
                                       mw_tensor low_gradient);

/* activation_gradient.c. `has_gradient`: whether `hidden` has been written. */
void mw_ffn_add_activation_gradient(mw_graph *graph, const mw_ffn *ffn, mw_linear_common common,
                                    mw_condition has_gradient);

#endif
