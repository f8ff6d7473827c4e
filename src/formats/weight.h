/* Checking a weight's descriptor, and all address arithmetic on it. */
#ifndef MW_FORMATS_WEIGHT_H
#define MW_FORMATS_WEIGHT_H

#include <stdbool.h>

#include "megaweave/weight.h"

typedef struct mw_weight_shape {
    int64_t experts, outputs, inputs;
} mw_weight_shape;

/* Checks `weight`, and fills in its strides and the layout that they give. Errors continue a
 * sentence that begins with the tensor's name. The parts of a gradient may not overlap. */
mw_status mw_weight_resolve(mw_weight *weight, mw_weight_shape shape, bool is_gradient);

/* The rest take a resolved weight. */

/* What begins at that expert, output and input. Null data stays null. A packed weight is
 * only cut between experts. */
mw_weight mw_weight_at(const mw_weight *weight, int64_t expert, int64_t output, int64_t input);

/* From one stored row to the next. */
static inline int64_t mw_weight_row_stride(const mw_weight *weight)
{
    return weight->layout == MW_LAYOUT_OUT_IN ? weight->strides.output : weight->strides.input;
}

/* With its share of the scales. */
double mw_weight_element_bytes(const mw_weight *weight);

/* Its memory as a tensor, for the checker and the dumper: the stored rows of one matrix, or with
 * `by_expert` a row for each expert, from its first element to its last. */
mw_view mw_weight_view(const mw_weight *weight, mw_weight_shape shape, bool by_expert);

#endif
