/* Making blocks, with the roundings that ggml's files have. */
#ifndef MW_FORMATS_QUANTIZE_H
#define MW_FORMATS_QUANTIZE_H

#include <stdbool.h>
#include <stdint.h>

#include "megaweave/dtype.h"

enum {
    MW_QUANTIZED_BLOCK = 32
};

/* Writes the codes of one block of finite values. Returns its scale, which the caller stores as a
 * float16 in the first two bytes, or NaN if it has stored that itself. */
typedef float mw_quantizer(const float *values, uint8_t *block);

/* Null for a format that has none. */
mw_quantizer *mw_quantizer_find(mw_dtype format);

#endif
