/* The linear node's stages, with what only the built-in operators ask of them. */
#ifndef MW_OPS_LINEAR_LINEAR_H
#define MW_OPS_LINEAR_LINEAR_H

#include "kernels/kernels.h"
#include "megaweave/nodes.h"
#include "ops/linear/tiler.h"

/* The rows that enter a product. With `addresses`, int64 [rows, 1], each is gathered from where
 * that points, in `tensor` or in `others`. Without a tensor, they are ones. */
typedef struct mw_source {
    mw_tensor tensor, addresses, others;
    int32_t first_column;
} mw_source;

/* What a dump calls a tensor that holds several things in turn, and its valid columns. */
typedef struct mw_alias {
    mw_tensor tensor;
    int32_t columns;
    char name[24];
} mw_alias;

/* The parameters of all these stages begin with it. */
typedef struct mw_linear_common {
    mw_tiling tiling;
    mw_source sources[2];
    mw_alias input, output;
    mw_condition when;
    mw_tensor quantized; /* The first source's tensor in 8 bits, or 0. */
    mw_tensor lent;      /* An optional output that the dumper should give memory. */
} mw_linear_common;

typedef struct mw_linear_options {
    mw_linear_common common;
    bool is_wider;  /* The input and the output may have more columns than the weight needs. */
    bool keeps_cut; /* A dense product has a group for each part of its input. */
    bool only_pre_activation;
    bool rounds_once; /* If the precision names 8 bits, a stage rounds the input. */
    int64_t max_columns;
    int64_t first_expert;
    mw_tensor update; /* float32: added before the activation, as a bias for each row would be. */
    mw_tensor after;  /* The stage waits until this has been written. */
} mw_linear_options;

/* linear.c. `spec->in` is ignored: the input is the first source. Fills in `spec->out`. */
mw_status mw_linear_add(mw_graph *graph, mw_linear_spec *spec, mw_linear_options options);

/* gradient.c. out [N, K] = the sum over rows of the first source [N] times the second [K]. */
mw_status mw_linear_add_gradient(mw_graph *graph, const char *name, mw_tensor out,
                                 mw_linear_options options);

/* quantize.c. Adds a stage that rounds `in` to 8 bits, and returns its output. */
mw_tensor mw_linear_add_quantize(mw_graph *graph, const char *name, mw_tensor in, int64_t columns,
                                 mw_tensor weight);

/* Whether that stage does so in this launch. Otherwise each tile does, with the same bits. */
bool mw_linear_is_quantized(const mw_task *task, mw_tensor in, int weight_access);

/* sources.c */

enum {
    MW_SOURCE_ACCESSES = 3
};

/* The tensor that has a row for each of the source's. */
static inline mw_tensor mw_source_index(mw_source source)
{
    return source.addresses ? source.addresses : source.tensor;
}

/* Checks that it has `columns` from its first on, and fills in its MW_SOURCE_ACCESSES. */
mw_status mw_source_declare(mw_graph *graph, mw_source source, int64_t columns, bool is_wider,
                            mw_axis row_axis, mw_access *accesses);

/* For a task, whose access number `access` is the first of those. */
mw_status mw_source_rows(const mw_task *task, mw_source source, int access, int64_t count,
                         mw_rows *rows);

/* Adds a stage whose parameters begin with an mw_linear_common. If that has bounds, the stage has a
 * group for each expert. */
void mw_linear_stage(mw_graph *graph, const mw_task_type *type, int64_t first_expert,
                     mw_stage_spec stage);

/* The bounds that cut `tensor` into a part for each matrix of `weight`, or 0 for a dense weight. */
mw_status mw_linear_bounds(mw_graph *graph, mw_tensor tensor, const mw_tensor_spec *weight,
                           mw_tensor *bounds);

#endif
