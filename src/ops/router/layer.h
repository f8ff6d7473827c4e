/* The gate as stages of a graph, and the arguments that a call gives them. */
#ifndef MW_OPS_ROUTER_LAYER_H
#define MW_OPS_ROUTER_LAYER_H

#include "ops/dense/dense.h"

typedef enum mw_gate_port {
    GATE_X,
    GATE_WEIGHT,
    GATE_LOGIT_BIAS,
    GATE_BIAS,
    GATE_BIAS_VL,
    GATE_MASK,
    GATE_LOGITS,
    GATE_WEIGHTS,
    GATE_IDS,
    GATE_DLOGITS,
    GATE_DWEIGHTS,
    GATE_GIVEN_GRADIENT, /* Where a block's caller gave the weights, it gets their gradient. */
    GATE_X_GRADIENT,
    GATE_WEIGHT_GRADIENT,
    GATE_LOGIT_BIAS_GRADIENT,
    GATE_PORTS
} mw_gate_port;

/* A call's flags, beside the MW_GATE_WANT_ bits and a block's own. */
enum {
    GATE_CHOOSES = 1 << 28,
    GATE_WANT_GIVEN = 1 << 29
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

typedef struct mw_gate_layer {
    mw_gate_shape shape;
    mw_tensor tensors[GATE_PORTS]; /* 0 for a port that this graph lacks. */
} mw_gate_layer;

/* Unused arguments are for no tensor. */
typedef struct mw_gate_arguments {
    mw_argument by_port[GATE_PORTS + 1]; /* The last is for the dense stages. */
    int64_t tokens;
    mw_dtype dtype;
    unsigned accumulating; /* MW_GATE_WANT_ bits. */
} mw_gate_arguments;

/* shape.c */
mw_status mw_gate_read_shape(const mw_gate_options *options, mw_gate_shape *shape);
void mw_gate_write_terms(const mw_gate_shape *shape, char *terms, size_t bytes);

/* graph.c. Where `is_inner`, later stages of a backward pass read the weights and write their
 * gradient. `addend`, float32 [T, H] or none, is added to the gradient of x. The flags of a
 * backward call are its MW_GATE_WANT_ bits. */
void mw_gate_add_tensors(const mw_dense_builder *builder, bool is_backward, bool is_inner,
                         mw_gate_layer *layer);
void mw_gate_add_forward(const mw_dense_builder *builder, const mw_gate_layer *layer);
void mw_gate_add_backward(const mw_dense_builder *builder, const mw_gate_layer *layer,
                          mw_tensor addend);

/* arguments.c. `arguments` is all zero at first, and takes the inputs before all else. */
mw_status mw_gate_bind_inputs(const mw_gate_layer *layer, const mw_gate_inputs *given,
                              const mw_gate_routing *routing, mw_gate_arguments *arguments);
void mw_gate_bind_tokens(const mw_gate_layer *layer, mw_gate_port port, const void *data,
                         mw_dtype dtype, mw_gate_arguments *arguments);
mw_status mw_gate_bind_gradients(const mw_gate_layer *layer, const mw_gate_gradients *gradients,
                                 mw_gate_arguments *arguments);

#endif
