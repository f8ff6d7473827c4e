/* A product's stage: its parameters, and its accesses in order. */
#ifndef MW_OPS_LINEAR_PRODUCT_H
#define MW_OPS_LINEAR_PRODUCT_H

#include "ops/linear/linear.h"

enum {
    PRODUCT_OUT,
    PRODUCT_GATES, /* Two accesses to the pre-activation values, since a tile has two runs of them.
                    */
    PRODUCT_UPS,
    PRODUCT_IN,
    PRODUCT_WEIGHT = PRODUCT_IN + MW_SOURCE_ACCESSES,
    PRODUCT_BIAS,
    PRODUCT_UP_WEIGHT,
    PRODUCT_UP_BIAS,
    PRODUCT_ADDEND,
    PRODUCT_LOGITS,
    PRODUCT_QUANTIZED,
    PRODUCT_UPDATE,
    PRODUCT_ACCESSES
};

typedef struct mw_product_params {
    mw_linear_common common;
    mw_product_shape shape;
    mw_activation activation;
    int64_t first_column; /* Of a slice, in the output and the addend. */
    float scale;
    mw_precision precision;
    mw_tensor out, pre_activation, weight, up_weight, addend, row_logits, update;
    bool is_activated, interleaved, transposed;
    int32_t grains;   /* Of all ranks' outputs; 0 without slices. */
    bool joins_terms; /* Gate and up have a weight each, but their bias and update are interleaved.
                       */
} mw_product_params;

extern const mw_task_type mw_product_task;

int64_t mw_product_scratch(const mw_kernels *kernels, const mw_product_shape *shape,
                           bool needs_sums);

#endif
