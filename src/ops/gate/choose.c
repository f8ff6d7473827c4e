/* From a token's logits to its experts and their weights. */
#include <math.h>
#include <string.h>

#include "ops/gate/tasks.h"

/* A value and its index in one number. The larger value wins, and then the lower index. */
typedef uint64_t candidate;

/* A NaN wins, so that it comes out in the weights. */
static candidate candidate_of(float value, int64_t index)
{
    uint32_t bits = 0;
    value = value < INFINITY ? value + 0.0F : INFINITY;
    memcpy(&bits, &value, sizeof bits);
    bits ^= -(bits >> 31) | 0x80000000U;
    return (uint64_t)bits << 32 | (uint32_t)~index;
}

static int64_t index_of(candidate c)
{
    return (uint32_t)~c;
}

/* `best` is sorted, the winner first, and begins as zeros, which lose against all. */
static void offer(candidate *best, int64_t count, candidate c)
{
    if (c < best[count - 1])
        return;
    for (int64_t i = 0; i < count; i++) {
        candidate held = best[i];
        best[i] = c > held ? c : held;
        c = c > held ? held : c;
    }
}

static float key_of(const float *scores, const float *bias, int64_t expert)
{
    return bias ? scores[expert] + bias[expert] : scores[expert];
}

static void choose_groups(const mw_gate_shape *shape, const float *scores, const float *bias,
                          candidate *groups)
{
    int64_t size = shape->experts / shape->groups;
    memset(groups, 0, (size_t)shape->top_groups * sizeof *groups);
    for (int64_t group = 0; group < shape->groups; group++) {
        float first = -INFINITY;
        float second = -INFINITY;
        for (int64_t e = group * size; e < (group + 1) * size; e++) {
            float key = key_of(scores, bias, e);
            key = key < INFINITY ? key : INFINITY;
            float lower = key < first ? key : first;
            second = lower > second ? lower : second;
            first = key > first ? key : first;
        }
        float value = shape->group_score == MW_GROUP_MAX ? first : first + second;
        offer(groups, shape->top_groups, candidate_of(value, group));
    }
}

static void choose_experts(const mw_gate_shape *shape, const float *scores, const float *bias,
                           candidate *best)
{
    candidate *groups = best + shape->top_k;
    int64_t size = shape->experts / shape->groups;
    if (shape->groups > 1)
        choose_groups(shape, scores, bias, groups);
    else
        groups[0] = candidate_of(0, 0);
    memset(best, 0, (size_t)shape->top_k * sizeof *best);
    for (int64_t i = 0; i < shape->top_groups; i++)
        for (int64_t e = index_of(groups[i]) * size, end = e + size; e < end; e++)
            offer(best, shape->top_k, candidate_of(key_of(scores, bias, e), e));
}

int64_t mw_gate_choose_scratch(const mw_gate_shape *shape)
{
    return (shape->top_k + shape->top_groups) * (int64_t)sizeof(candidate) +
           shape->experts * (int64_t)sizeof(float);
}

static mw_status choose(const mw_task *task)
{
    const mw_gate_shape *shape = mw_dense_constants(task);
    mw_view logits = mw_task_operand(task, CHOOSE_LOGITS);
    float *weights = mw_task_operand(task, CHOOSE_WEIGHTS).data;
    int64_t *ids = mw_task_operand(task, CHOOSE_IDS).data;
    const float *bias = mw_task_operand(task, CHOOSE_BIAS).data;
    const uint8_t *mask = mw_task_operand(task, CHOOSE_MASK).data;
    const float *bias_vl = mask ? mw_task_operand(task, CHOOSE_BIAS_VL).data : NULL;
    candidate *best = task->scratch;
    float *scores = (float *)(best + shape->top_k + shape->top_groups);
    for (int64_t t = 0; t < logits.rows; t++, weights += shape->top_k, ids += shape->top_k) {
        mw_gate_score(shape, mw_dense_row(&logits, t), scores);
        choose_experts(shape, scores, mask && mask[t] ? bias_vl : bias, best);
        double sum = 0;
        for (int64_t k = 0; k < shape->top_k; k++) {
            ids[k] = index_of(best[k]);
            sum += scores[ids[k]];
        }
        double factor = shape->scaling / (shape->normalizes ? sum + GATE_EPSILON : 1);
        for (int64_t k = 0; k < shape->top_k; k++)
            weights[k] = (float)(scores[ids[k]] * factor);
    }
    return MW_OK;
}

const mw_task_type mw_gate_task_choose = {
    .size = sizeof(mw_task_type), .name = "gate.choose", .run = choose, .region = mw_dense_narrow};
