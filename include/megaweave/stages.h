/* Ready-made stages.
 *
 * Each function adds one stage to a graph, with a group for each part of its input, and returns the
 * stage's output. Where `out` is 0, that is a new fp32 scratch tensor named like the stage. Tensors
 * may have any float dtype, and need fixed columns. Sums are kept in fp32, and a row's bits do not
 * depend on the other rows or on the cut.
 *
 * As in graph.h, one thread at a time may use the graph, it copies the specs and their names, and
 * failures stick to it. */
#ifndef MEGAWEAVE_STAGES_H
#define MEGAWEAVE_STAGES_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/activation.h"
#include "megaweave/graph.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out = in W + bias: a linear node of nodes.h that keeps the cut of its input. */
typedef struct mw_matmul_spec {
    size_t size; /* sizeof(mw_matmul_spec) */
    const char *name;
    mw_tensor in;
    mw_tensor weight; /* [outputs, inputs], of fixed shape */
    mw_tensor bias;   /* [1, outputs], or 0 */
    mw_tensor out;
    int in_out;           /* The weight is [inputs, outputs]. */
    int64_t tile_columns; /* The most in a tile. 0: the tiler decides. */
} mw_matmul_spec;

typedef enum mw_elementwise_op {
    MW_COPY = 0, /* a, in the dtype of `out` */
    MW_ADD = 1,
    MW_MULTIPLY = 2,
    MW_ACTIVATE = 3 /* act(a, b), or act(a) for an activation without a gate */
} mw_elementwise_op;

typedef struct mw_elementwise_spec {
    size_t size; /* sizeof(mw_elementwise_spec) */
    const char *name;
    mw_elementwise_op op;
    mw_tensor a;
    mw_tensor b;
    mw_tensor out; /* May be `a` or `b`. */
    mw_activation activation;
} mw_elementwise_spec;

/* out = weight * in / sqrt(mean(in^2) + epsilon) + bias, row by row */
typedef struct mw_norm_spec {
    size_t size; /* sizeof(mw_norm_spec) */
    const char *name;
    mw_tensor in;
    mw_tensor weight; /* [1, columns], or 0 */
    mw_tensor bias;   /* Likewise. */
    mw_tensor out;
    float epsilon; /* 0: 1e-6. */
    int centred;   /* Subtract the row's mean first, as LayerNorm does. */
} mw_norm_spec;

MW_API mw_tensor mw_graph_matmul(mw_graph *graph, const mw_matmul_spec *spec);
MW_API mw_tensor mw_graph_elementwise(mw_graph *graph, const mw_elementwise_spec *spec);
MW_API mw_tensor mw_graph_norm(mw_graph *graph, const mw_norm_spec *spec);

/* Puts each part of `in` to every rank as soon as it is written, and signals it. Each part of the
 * result holds that part of all ranks, one after another. `in` has equal parts, and the same shape
 * on all ranks. */
MW_API mw_tensor mw_graph_put(mw_graph *graph, const char *name, mw_tensor in);

/* Sums a result of mw_graph_put over the ranks. It adds in rank order, so all ranks get the same
 * bits. */
MW_API mw_tensor mw_graph_reduce(mw_graph *graph, const char *name, mw_tensor in, mw_tensor out);

#ifdef __cplusplus
}
#endif
#endif
