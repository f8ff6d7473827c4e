#ifndef MW_OPS_NORM_NORM_H
#define MW_OPS_NORM_NORM_H

#include "kernels/kernels.h"

#define MW_DEFAULT_EPSILON 1e-6F

/* The factor of an RMS norm. Values whose squares leave the range of fp32 are normed in place, and
 * it is then 1. */
float mw_norm_scale(const mw_kernels *kernels, float *values, int64_t count, float epsilon);

#endif
