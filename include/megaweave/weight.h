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
 * overrides the layout. */
typedef struct mw_strides {
    int64_t expert;
    int64_t output;
    int64_t input;
} mw_strides;

/* For a format whose scales lie apart from its codes: one for each block of the matrix. */
typedef struct mw_scales {
    const void *data;
    mw_dtype dtype;
    int64_t block_outputs;
    int64_t block_inputs;
    mw_strides strides; /* From block to block. */
} mw_scales;

typedef struct mw_weight {
    const void *data;
    mw_dtype dtype; /* Its format. */
    mw_strides strides;
    mw_layout layout;
    mw_scales scales; /* Null data for a format that has none. */
} mw_weight;

#ifdef __cplusplus
}
#endif
#endif
