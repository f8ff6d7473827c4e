#include "formats/quantize.h"

#include <math.h>

#include "base/sizes.h"

enum {
    BLOCK = MW_QUANTIZED_BLOCK,
    HALF = BLOCK / 2
};

/* The first of the largest magnitude. */
static float extreme_of(const float *values)
{
    float extreme = 0;
    for (int i = 0; i < BLOCK; i++)
        extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
    return extreme;
}

/* A smaller scale is zero as a float16, and its inverse could overflow. */
static float inverse_of(float scale)
{
    return fabsf(scale) > 0x1p-100F ? 1 / scale : 0;
}

static float quantize_q8_0(const float *restrict values, uint8_t *restrict block)
{
    const float scale = fabsf(extreme_of(values)) / 127;
    const float inverse = inverse_of(scale);
    for (int i = 0; i < BLOCK; i++) {
        float code = values[i] * inverse;
        block[2 + i] = (uint8_t)(int)(code + copysignf(0x1.fffffep-2F, code));
    }
    return scale;
}

static float quantize_q4_0(const float *restrict values, uint8_t *restrict block)
{
    const float scale = extreme_of(values) / -8;
    const float inverse = inverse_of(scale);
    for (int i = 0; i < HALF; i++) {
        int low = (int)(values[i] * inverse + 8.5F);
        int high = (int)(values[HALF + i] * inverse + 8.5F);
        block[2 + i] = (uint8_t)((low < 15 ? low : 15) | (high < 15 ? high : 15) << 4);
    }
    return scale;
}

/* The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the smaller in a tie. */
static int to_e2m1(float value)
{
    float size = fabsf(value);
    int code = (size > 0.25F) + (size > 0.75F) + (size > 1.25F) + (size > 1.75F) + (size > 2.5F) +
               (size > 3.5F) + (size > 5);
    return code | (code && value < 0) << 3;
}

static float quantize_mxfp4(const float *restrict values, uint8_t *restrict block)
{
    const float extreme = extreme_of(values);
    const int exponent = extreme != 0 ? (int)mw_max(ilogbf(extreme) - 2, -127) : -127;
    const float inverse = ldexpf(1, -exponent);
    block[0] = (uint8_t)(exponent + 127);
    for (int i = 0; i < HALF; i++)
        block[1 + i] =
            (uint8_t)(to_e2m1(values[i] * inverse) | to_e2m1(values[HALF + i] * inverse) << 4);
    return NAN;
}

mw_quantizer *mw_quantizer_find(mw_dtype format)
{
    return format == MW_Q8_0    ? quantize_q8_0
           : format == MW_Q4_0  ? quantize_q4_0
           : format == MW_MXFP4 ? quantize_mxfp4
                                : NULL;
}
