/* The gate's tasks beside its products. Their parameters are an mw_router_params. */
#ifndef MW_OPS_ROUTER_TASKS_H
#define MW_OPS_ROUTER_TASKS_H

#include "ops/linear/tiler.h"
#include "ops/router/lanes.h"
#include "ops/router/layer.h"

typedef struct mw_router_params {
    mw_gate_shape shape;
    mw_condition when;
} mw_router_params;

/* Their first access has a row for each token. */
static inline mw_cut mw_router_cut(const mw_task *group)
{
    const mw_router_params *params = group->params;
    int64_t tokens = mw_condition_holds(group, &params->when) ? mw_task_region(group, 0).rows : 0;
    return mw_cut_rows(group, tokens, params->shape.experts * GATE_EXPERT_WORK);
}

/* Floats in a row of scratch that has one for each expert. */
static inline int64_t mw_gate_padded(const mw_gate_shape *shape)
{
    return mw_round_up(shape->experts, GATE_LANES);
}

/* scores.c: the scores of one token's logits, into such a row. */
void mw_gate_score(const mw_gate_shape *shape, const float *logits, float *scores);

/* choose.c: from logits to ids and weights. */
enum {
    CHOOSE_WEIGHTS,
    CHOOSE_IDS,
    CHOOSE_LOGITS,
    CHOOSE_BIAS,
    CHOOSE_BIAS_VL,
    CHOOSE_MASK
};
extern const mw_task_type mw_gate_task_choose;
int64_t mw_gate_choose_scratch(const mw_gate_shape *shape);

/* gradient.c: the whole gradient of the logits. Scratch holds a padded row. */
enum {
    BACK_TOTAL,
    BACK_LOGITS,
    BACK_IDS,
    BACK_DLOGITS,
    BACK_DWEIGHTS,
    BACK_GIVEN
};
extern const mw_task_type mw_gate_task_back_choose;

#endif
