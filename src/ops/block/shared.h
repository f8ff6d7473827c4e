/* The shared expert as stages of a graph, and the arguments that a call gives them. */
#ifndef MW_OPS_BLOCK_SHARED_H
#define MW_OPS_BLOCK_SHARED_H

#include "megaweave/block.h"
#include "ops/dense/dense.h"

/* In the order of their MW_BLOCK_WANT_ bits. */
typedef enum mw_shared_part {
    SHARED_GATE_PROJ,
    SHARED_UP_PROJ,
    SHARED_DOWN_PROJ,
    SHARED_GATE,
    SHARED_PARTS
} mw_shared_part;

typedef struct mw_shared {
    int64_t hidden, size;
    mw_activation activation;
    bool is_gated;

    /* 0 for what this graph lacks. */
    mw_tensor x, dy;
    mw_tensor parameters[SHARED_PARTS], gradients[SHARED_PARTS];
    mw_tensor saved;  /* For each token, its gate values and then its up values. */
    mw_tensor pre[2]; /* The same apart. Backward: their gradients. */
    mw_tensor inner;  /* c act(g, u). Backward: first its gradient. */
    mw_tensor dlogit; /* The gradient of the shared gate's logit. */
    mw_tensor result; /* float32 [T, H]: its term of y, or of the gradient of x. */
} mw_shared;

/* Unused arguments are for no tensor. */
typedef struct mw_shared_arguments {
    mw_argument parameters[SHARED_PARTS], gradients[SHARED_PARTS], saved;
} mw_shared_arguments;

/* The stages up to `result`. They take an expert with its sizes and x, and dy for a backward pass,
 * and add nothing for a size of 0. */
void mw_shared_add_result(const mw_dense_builder *builder, mw_shared *shared);
void mw_shared_add_gradients(const mw_dense_builder *builder, const mw_shared *shared);

/* The flags of a backward call for these stages: its MW_BLOCK_WANT_ bits, and their own. */
unsigned mw_shared_flags(unsigned wanted, bool has_saved);

mw_status mw_shared_bind_parameters(const mw_shared *shared, const mw_block_experts *experts,
                                    mw_shared_arguments *arguments);
mw_status mw_shared_bind_gradients(const mw_shared *shared, const mw_block_gradients *gradients,
                                   unsigned *accumulating, mw_shared_arguments *arguments);

#endif
