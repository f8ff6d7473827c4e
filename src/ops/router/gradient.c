/* From the gradients of a token's weights to those of its logits. The few chosen terms are kept in
 * float64, where they neither cancel nor overflow beside a tiny sum. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "ops/router/tasks.h"

static double logistic(double z)
{
    return 1 / (1 + exp(-z));
}

/* The derivative of a score by its own logit. For softmax, its share of the sum comes apart. */
static double slope(mw_scoring scoring, double logit, double score)
{
    if (scoring == MW_SCORING_SQRTSOFTPLUS)
        return score == 0 ? 0 : logistic(logit) / (2 * score);
    return scoring == MW_SCORING_SIGMOID ? score * logistic(-logit) : score;
}

static void add_chain(const mw_gate_shape *shape, const float *logits, const int64_t *ids,
                      const float *dweights, float *scores, float *total)
{
    mw_gate_score(shape, logits, scores);
    double sum = 0;
    double weighted = 0;
    for (int64_t k = 0; k < shape->top_k; k++) {
        sum += scores[ids[k]];
        weighted += (double)dweights[k] * scores[ids[k]];
    }
    double divisor = shape->normalizes ? sum + shape->epsilon : 1;
    double mean = shape->normalizes ? weighted / divisor : 0;
    double factor = shape->scaling / divisor;
    for (int64_t k = 0; k < shape->top_k; k++)
        total[ids[k]] += (float)(factor * (dweights[k] - mean) *
                                 slope(shape->scoring, logits[ids[k]], scores[ids[k]]));
    if (shape->scoring != MW_SCORING_SOFTMAX)
        return;
    float share = (float)(factor * (shape->normalizes ? mean * shape->epsilon : weighted));
    for (int64_t e = 0; e < shape->experts; e++)
        total[e] -= share * scores[e];
}

static mw_status check_ids(const mw_gate_shape *shape, const int64_t *ids, int64_t token)
{
    for (int64_t k = 0; k < shape->top_k; k++)
        if (ids[k] < 0 || ids[k] >= shape->experts)
            return mw_fail(MW_ERROR_ARGUMENT,
                           "token %" PRId64 ", slot %" PRId64 " has id %" PRId64
                           ", which the forward pass cannot have chosen",
                           token, k, ids[k]);
    return MW_OK;
}

static mw_status back_choose(const mw_task *task)
{
    const mw_gate_shape *shape = task->params;
    mw_view total = mw_task_operand(task, BACK_TOTAL);
    mw_view logits = mw_task_operand(task, BACK_LOGITS);
    const int64_t *ids = mw_task_operand(task, BACK_IDS).data;
    mw_view dlogits = mw_task_operand(task, BACK_DLOGITS);
    mw_view dweights = mw_task_operand(task, BACK_DWEIGHTS);
    int64_t first = mw_task_region(task, BACK_IDS).row;
    size_t bytes = (size_t)(total.rows * total.columns) * sizeof(float);
    if (dlogits.data)
        memcpy(total.data, dlogits.data, bytes);
    else
        memset(total.data, 0, bytes);
    void *given = mw_task_operand(task, BACK_GIVEN).data;
    if (given) {
        memcpy(given, dweights.data, (size_t)(total.rows * shape->top_k) * sizeof(float));
        return MW_OK;
    }
    for (int64_t t = 0; t < total.rows && dweights.data; t++) {
        const int64_t *chosen = ids + t * shape->top_k;
        MW_TRY(check_ids(shape, chosen, first + t));
        add_chain(shape, mw_view_row(&logits, t), chosen, mw_view_row(&dweights, t), task->scratch,
                  mw_view_row(&total, t));
    }
    return MW_OK;
}

const mw_task_type mw_gate_task_back_choose = {.size = sizeof(mw_task_type),
                                               .name = "gate.back_choose",
                                               .run = back_choose,
                                               .cut = mw_router_cut};
