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
    FFN_PARTS
} mw_ffn_part;

/* Tensors are 0 where there is none. Those from `saved` on have a row for each row of x. */
typedef struct mw_ffn {
    int64_t hidden_size, intermediate_size;
    mw_activation activation; /* With its defaults filled in. */
    bool interleaved, background;
    mw_precision precision;
    int64_t first_expert;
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

/* activation_gradient.c. `has_gradient`: whether `hidden` has been written. */
void mw_ffn_add_activation_gradient(mw_graph *graph, const mw_ffn *ffn, mw_linear_common common,
                                    mw_condition has_gradient);

#endif
