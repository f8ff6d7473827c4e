/* When a norm may trust the mean of squares that it summed in fp32. */
#ifndef MW_OPS_SQUARES_H
#define MW_OPS_SQUARES_H

#include <math.h>
#include <stdbool.h>

/* `mean` includes the norm's epsilon. Beside 2^-100, squares that underflowed count for nothing. */
static inline bool mw_squares_fit(double mean)
{
    return isfinite(mean) && mean >= 0x1p-100;
}

#endif
