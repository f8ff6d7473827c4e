/* Arithmetic on sizes, which are never negative. */
#ifndef MW_BASE_SIZES_H
#define MW_BASE_SIZES_H

#include <stdbool.h>
#include <stdint.h>

#include "base/shared.h"
#include "megaweave/dtype.h"

enum {
    MW_CACHE_LINE = 64
};

/* What a checked product or sum yields on overflow. It sticks, so one test at the end of a formula
 * is enough, and no allocation of it can succeed. */
#define MW_TOO_LARGE INT64_MAX

MW_SHARED int64_t mw_times(int64_t a, int64_t b)
{
#ifdef MW_DEVICE
    return a * b; /* The host has checked all sizes. */
#else
    int64_t product = 0;
    return __builtin_mul_overflow(a, b, &product) ? MW_TOO_LARGE : product;
#endif
}

MW_SHARED int64_t mw_plus(int64_t a, int64_t b)
{
#ifdef MW_DEVICE
    return a + b;
#else
    int64_t sum = 0;
    return __builtin_add_overflow(a, b, &sum) ? MW_TOO_LARGE : sum;
#endif
}

MW_SHARED int64_t mw_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

MW_SHARED int64_t mw_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

MW_SHARED int64_t mw_divide_up(int64_t a, int64_t b)
{
    return a / b + (a % b != 0);
}

MW_SHARED int64_t mw_round_up(int64_t a, int64_t multiple)
{
    return mw_times(mw_divide_up(a, multiple), multiple);
}

MW_SHARED bool mw_dtype_is_float(mw_dtype dtype)
{
    return dtype == MW_FLOAT32 || dtype == MW_BFLOAT16 || dtype == MW_FLOAT16;
}

/* Bytes of one element of a float dtype, and 0 for any other. */
MW_SHARED int64_t mw_float_size(mw_dtype dtype)
{
    return dtype == MW_FLOAT32 ? 4 : 2 * mw_dtype_is_float(dtype);
}

#endif
