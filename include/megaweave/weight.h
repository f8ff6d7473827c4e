/* How a weight lies in the caller's memory: one matrix, or one for each expert. It is read in
 * place, and needs no alignment. */
#ifndef MEGAWEAVE_WEIGHT_H
#define MEGAWEAVE_WEIGHT_H

#include <stdint.h>

#include "megaweave/dtype.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum mw_layout {
    MW_LAYOUT_OUT_IN = 0, /* [experts, outputs, inputs] */
    MW_LAYOUT_IN_OUT = 1  /* [experts, inputs, outputs] */
} mw_layout;

/* Distances in elements; all zero for a dense tensor. `output` or `input` must be 1, and that
 * overrides the layout. A packed weight is out-in, and its distances are in bytes. */
typedef struct mw_strides {
    int64_t expert;
    int64_t output;
    int64_t input;
} mw_strides;

/* For a format whose scales lie apart from its codes: one for each block of the matrix, by which
 * the codes are multiplied. The last block of either axis may be short. */
typedef struct mw_scales {
    const void *data;
    mw_dtype dtype; /* A float type, or MW_E8M0. */
    int64_t block_outputs;
    int64_t block_inputs; /* A whole row, or a multiple of the format's `group`. */
    mw_strides strides;   /* From block to block, in elements. `input` is 1. */
} mw_scales;

typedef struct mw_weight {
    const void *data;
    mw_dtype dtype; /* Its format. */
    mw_strides strides;
    mw_layout layout;
    mw_scales scales; /* Null data for a format that has none. */
} mw_weight;

/* How far the activations that meet a weight may be rounded. Gradients never are. */
typedef enum mw_precision {
    MW_PRECISION_DEFAULT = 0, /* The bits of MW_PRECISION_INT8, but each tile rounds for itself. */
    MW_PRECISION_FLOAT32 = 1,
    /* To 8 bits, with an fp32 scale for each 32, for packed weights other than MW_FP8. A node gets
     * a stage that rounds its input once for all experts and tiles. */
    MW_PRECISION_INT8 = 2,
    /* Likewise, and to bfloat16 for such out-in weights, where the CPU has dot products of it. */
    MW_PRECISION_BFLOAT16 = 3
} mw_precision;

typedef struct mw_format_traits {
    mw_dtype dtype;
    int64_t block; /* A row is whole blocks of so many elements. */
    int64_t block_bytes;
    int64_t group; /* The fewest elements that share a scale. */
    int has_scales;
} mw_format_traits;

/* These are thread-safe, and run on the calling thread. */

/* Finds a packed format by its mw_dtype_name, such as "q4_k". */
MW_API mw_status mw_format_named(const char *name, mw_format_traits *traits);

/* Writes the exact values of a packed weight: dense, [experts, outputs, inputs]. */
MW_API mw_status mw_weight_decode(const mw_weight *weight, int64_t experts, int64_t outputs,
                                  int64_t inputs, float *values);

/* Packs rows of floats as MW_Q8_0, MW_Q4_0 or MW_MXFP4, without gaps. It refuses values that the
 * format cannot hold. */
MW_API mw_status mw_weight_quantize(const mw_view *values, mw_dtype format, void *blocks);

#ifdef __cplusplus
}
#endif
#endif
