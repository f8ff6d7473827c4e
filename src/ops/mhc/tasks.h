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

#endif
