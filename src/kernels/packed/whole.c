/* Packing and decoding a whole weight, outside any launch. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"
#include "formats/format.h"
#include "formats/quantize.h"
#include "formats/weight.h"
#include "kernels/kernels.h"

/* What rounds to infinity as a float16. */
#define TOO_LARGE_A_SCALE 65520.0F

mw_status mw_weight_decode(const mw_weight *weight, int64_t experts, int64_t outputs,
                           int64_t inputs, float *values)
{
    const mw_kernels *kernels = NULL;
    if (!weight || !weight->data || !values || mw_min(experts, mw_min(outputs, inputs)) < 1 ||
        !mw_dtype_is_packed(weight->dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "decoding needs a packed weight, sizes and memory");
    mw_weight all = *weight;
    if (mw_weight_resolve(&all, (mw_weight_shape){experts, outputs, inputs}, false) != MW_OK)
        return mw_fail(MW_ERROR_ARGUMENT, "the weight %s", mw_last_error());
    MW_TRY(mw_kernels_get(&kernels));
    void *scratch = aligned_alloc(MW_CACHE_LINE, kernels->scratch_bytes);
    if (!scratch)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for decoding a weight");
    for (int64_t expert = 0; expert < experts; expert++) {
        mw_weight one = mw_weight_at(&all, expert, 0, 0);
        kernels->packed->decode(&one, inputs, NULL, outputs, values + expert * outputs * inputs,
                                scratch);
    }
    free(scratch);
    return MW_OK;
}

static bool pack_block(const mw_kernels *kernels, mw_quantizer *quantize, const void *from,
                       mw_dtype dtype, uint8_t *to)
{
    float values[MW_QUANTIZED_BLOCK];
    int is_finite = 1;
    kernels->convert(from, dtype, MW_QUANTIZED_BLOCK, values, MW_FLOAT32);
    for (int i = 0; i < MW_QUANTIZED_BLOCK; i++)
        is_finite &= fabsf(values[i]) < INFINITY;
    float scale = is_finite ? quantize(values, to) : INFINITY;
    if (isnan(scale))
        return true;
    kernels->convert(&scale, MW_FLOAT32, 1, to, MW_FLOAT16);
    return fabsf(scale) < TOO_LARGE_A_SCALE;
}

mw_status mw_weight_quantize(const mw_view *values, mw_dtype format, void *blocks)
{
    const mw_kernels *kernels = NULL;
    mw_quantizer *quantize = mw_quantizer_find(format);
    if (!quantize)
        return mw_fail(MW_ERROR_ARGUMENT, "%s cannot be made; q8_0, q4_0 and mxfp4 can",
                       mw_dtype_name(format));
    if (!values || !mw_dtype_is_float(values->dtype) || mw_min(values->rows, values->stride) < 0 ||
        (values->rows && (!values->data || !blocks)))
        return mw_fail(MW_ERROR_ARGUMENT, "quantising needs rows of floats, and memory");
    if (values->columns < 1 || values->columns % MW_QUANTIZED_BLOCK)
        return mw_fail(MW_ERROR_ARGUMENT, "rows of %" PRId64 " are not whole %s blocks of %d",
                       values->columns, mw_dtype_name(format), MW_QUANTIZED_BLOCK);
    MW_TRY(mw_kernels_get(&kernels));
    const int64_t stride = values->stride ? values->stride : values->columns;
    uint8_t *to = blocks;
    for (int64_t row = 0; row < values->rows; row++) {
        for (int64_t column = 0; column < values->columns; column += MW_QUANTIZED_BLOCK) {
            const char *from =
                (const char *)values->data + (row * stride + column) * mw_float_size(values->dtype);
            if (!pack_block(kernels, quantize, from, values->dtype, to))
                return mw_fail(MW_ERROR_ARGUMENT, "a value is not finite, or too large for %s",
                               mw_dtype_name(format));
            to += mw_format_find(format)->block_bytes;
        }
    }
    return MW_OK;
}
