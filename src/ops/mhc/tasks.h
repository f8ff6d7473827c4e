/* The tasks of both directions, each with the scratch that it needs. */
#ifndef MW_OPS_MHC_TASKS_H
#define MW_OPS_MHC_TASKS_H

#include "ops/mhc/boundary.h"

/* expand.c: from the block's output and the residual to R. */
mw_status mw_mhc_expand(const mw_task *task);
mw_status mw_mhc_expand_backward(const mw_task *task);
int64_t mw_mhc_expand_backward_scratch(const mw_kernels *kernels, const mw_mhc_shape *shape);

/* project.c: from R to phi v. */
mw_status mw_mhc_project(const mw_task *task);
double mw_mhc_project_flops(const mw_task *task);
int64_t mw_mhc_project_scratch(const mw_kernels *kernels);
mw_status mw_mhc_phi_gradient(const mw_task *task);

/* mixes.c: from phi v to the next mixes. */
mw_status mw_mhc_mixes(const mw_task *task);
mw_status mw_mhc_mixes_backward(const mw_task *task);
int64_t mw_mhc_mixes_scratch(const mw_mhc_shape *shape);
mw_status mw_mhc_alpha_bias_gradients(const mw_task *task);

/* collapse.c: from R to the block's input. */
mw_status mw_mhc_collapse(const mw_task *task);
mw_status mw_mhc_collapse_backward(const mw_task *task);
int64_t mw_mhc_collapse_scratch(const mw_mhc_shape *shape, bool backward);
mw_status mw_mhc_norm_weight_gradient(const mw_task *task);

/* wide.c: the same in fp64, for a token that fp32 has no range for. */

/* phi v, and then the sum of v^2. */
void mw_mhc_wide_project(const mw_mhc_tile *tile, int64_t token, double *sums);

/* Writes w over its root mean square, and returns the factor that did so. */
double mw_mhc_wide_normalise(const mw_mhc_tile *tile, int64_t token, float *out);

/* Writes `normalised` and `d_w`, and adds to `d_weights` what the streams' weights get. */
void mw_mhc_wide_norm_backward(const mw_mhc_tile *tile, int64_t token, const float *d_normalised,
                               float *normalised, float *d_w, double *d_weights);

/* `sum` holds MHC_D_PRODUCT times phi from `place` on, and becomes all that v gets through z. */
void mw_mhc_wide_project_backward(const mw_mhc_tile *tile, int64_t token, int64_t place,
                                  int64_t columns, float *sum);

void mw_mhc_wide_phi_gradient(const mw_mhc_tile *tile, int64_t column, int64_t columns);
int64_t mw_mhc_wide_phi_scratch(const mw_mhc_shape *shape);

#endif
