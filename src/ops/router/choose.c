/* From a token's logits to its experts and their weights. */
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"
#include "ops/router/tasks.h"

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
    for (int64_t i = 0; i < count; i++) {
        candidate held = best[i];
        best[i] = c > held ? c : held;
        c = c > held ? held : c;
    }
}

/* A task's scratch. Keys are the biased scores, with infinity for a NaN. */
typedef struct arrays {
    float *scores, *keys;
    mw_lanes *tops;
    candidate *best, *groups;
    int32_t *passed;
} arrays;

/* Vectors of keys are dealt to so many piles, which have at least 2 K lanes together. */
static int64_t count_piles(const mw_gate_shape *shape)
{
    return mw_divide_up(2 * shape->top_k, GATE_LANES);
}

int64_t mw_gate_choose_scratch(const mw_gate_shape *shape)
{
    return (3 * mw_gate_padded(shape) + count_piles(shape) * GATE_LANES) * (int64_t)sizeof(float) +
           (shape->top_k + shape->top_groups) * (int64_t)sizeof(candidate);
}

static arrays lay_out(const mw_gate_shape *shape, void *scratch)
{
    arrays a = {.scores = scratch};
    a.keys = a.scores + mw_gate_padded(shape);
    a.tops = (mw_lanes *)(a.keys + mw_gate_padded(shape));
    a.best = (candidate *)(a.tops + count_piles(shape));
    a.groups = a.best + shape->top_k;
    a.passed = (int32_t *)(a.groups + shape->top_groups);
    return a;
}

static void make_keys(const mw_gate_shape *shape, const mw_kernels *kernels, const mw_view *bias,
                      const arrays *a)
{
    mw_lanes *keys = (mw_lanes *)a->keys;
    int64_t count = mw_gate_padded(shape) / GATE_LANES;
    keys[count - 1] = mw_lanes_of(0);
    if (bias->data)
        kernels->convert(bias->data, bias->dtype, shape->experts, keys, MW_FLOAT32);
    else
        memset(keys, 0, (size_t)count * sizeof *keys);
    for (int64_t i = 0; i < count; i++) {
        mw_lanes key = keys[i] + ((const mw_lanes *)a->scores)[i];
        keys[i] = mw_lanes_select(key < INFINITY, key, mw_lanes_of(INFINITY));
    }
    for (int64_t e = shape->experts; e < count * GATE_LANES; e++)
        a->keys[e] = -INFINITY;
}

static candidate rank_group(const mw_gate_shape *shape, const float *keys, int64_t group)
{
    int64_t size = shape->experts / shape->groups;
    float first = -INFINITY;
    float second = -INFINITY;
    for (int64_t e = group * size; e < (group + 1) * size; e++) {
        float lower = keys[e] < first ? keys[e] : first;
        second = lower > second ? lower : second;
        first = keys[e] > first ? keys[e] : first;
    }
    return candidate_of(shape->group_score == MW_GROUP_MAX ? first : first + second, group);
}

/* The other groups' keys become minus infinity. */
static void choose_groups(const mw_gate_shape *shape, const arrays *a)
{
    int64_t size = shape->experts / shape->groups;
    memset(a->groups, 0, (size_t)shape->top_groups * sizeof *a->groups);
    for (int64_t group = 0; group < shape->groups; group++) {
        offer(a->groups, shape->top_groups, rank_group(shape, a->keys, group));
        a->passed[group] = false;
    }
    for (int64_t i = 0; i < shape->top_groups; i++)
        a->passed[index_of(a->groups[i])] = true;
    for (int64_t group = 0; group < shape->groups; group++)
        for (int64_t e = group * size; e < (group + 1) * size && !a->passed[group]; e++)
            a->keys[e] = -INFINITY;
}

/* The K-th largest of the piles' largest keys. At least K keys reach it, and seldom many more. */
static float find_threshold(const mw_gate_shape *shape, const arrays *a)
{
    const mw_lanes *keys = (const mw_lanes *)a->keys;
    int64_t count = mw_gate_padded(shape) / GATE_LANES;
    int64_t piles = mw_min(count, count_piles(shape));
    for (int64_t pile = 0; pile < piles; pile++) {
        mw_lanes top = keys[pile];
        for (int64_t i = pile + piles; i < count; i += piles)
            top = mw_lanes_max(keys[i], top);
        a->tops[pile] = top;
    }
    mw_lanes threshold = mw_lanes_of(-INFINITY);
    for (int64_t pile = 0; pile < piles; pile++) {
        mw_lane_mask reaching = {0};
        for (int64_t i = 0; i < piles * GATE_LANES; i++)
            reaching -= a->tops[pile] <= ((const float *)a->tops)[i];
        threshold = mw_lanes_select(reaching >= (int32_t)shape->top_k,
                                    mw_lanes_max(a->tops[pile], threshold), threshold);
    }
    return mw_lanes_largest(threshold);
}

static bool has_ties(const mw_gate_shape *shape, const arrays *a, int64_t count)
{
    float last = a->keys[index_of(a->best[shape->top_k - 1])];
    int64_t ties = -1;
    for (int64_t i = 0; i < count; i++)
        ties += a->keys[a->passed[i]] == last;
    for (int64_t k = 1; k < shape->top_k; k++)
        ties += a->best[k] >> 32 == a->best[k - 1] >> 32;
    return ties > 0;
}

/* Scores that saturate, underflow or vanish beside a bias are equal where their logits are not. So
 * each run of equal keys among the best is filled anew, by logit. */
static void break_ties(const mw_gate_shape *shape, const arrays *a, int64_t count,
                       const float *logits)
{
    for (int64_t first = 0, end = 0; first < shape->top_k; first = end) {
        float key = a->keys[index_of(a->best[first])];
        while (end < shape->top_k && a->keys[index_of(a->best[end])] == key)
            a->best[end++] = 0;
        for (int64_t i = 0; i < count; i++)
            if (a->keys[a->passed[i]] == key)
                offer(a->best + first, end - first,
                      candidate_of(logits[a->passed[i]], a->passed[i]));
    }
}

/* Sifting first has no branch that depends on the keys, which ranking them all would mispredict. */
static void choose_experts(const mw_gate_shape *shape, const arrays *a, const float *logits)
{
    int64_t size = shape->experts / shape->groups;
    if (shape->groups > 1)
        choose_groups(shape, a);
    else
        a->groups[0] = candidate_of(0, 0);
    float threshold = find_threshold(shape, a);
    int64_t count = 0;
    for (int64_t i = 0; i < shape->top_groups; i++) {
        for (int64_t e = index_of(a->groups[i]) * size, end = e + size; e < end; e++) {
            a->passed[count] = (int32_t)e;
            count += a->keys[e] >= threshold;
        }
    }
    memset(a->best, 0, (size_t)shape->top_k * sizeof *a->best);
    for (int64_t i = 0; i < count; i++)
        offer(a->best, shape->top_k, candidate_of(a->keys[a->passed[i]], a->passed[i]));
    if (has_ties(shape, a, count))
        break_ties(shape, a, count, logits);
}

static mw_status choose(const mw_task *task)
{
    const mw_gate_shape *shape = task->params;
    mw_view logits = mw_task_operand(task, CHOOSE_LOGITS);
    float *weights = mw_task_operand(task, CHOOSE_WEIGHTS).data;
    int64_t *ids = mw_task_operand(task, CHOOSE_IDS).data;
    mw_view bias = mw_task_operand(task, CHOOSE_BIAS);
    const uint8_t *mask = mw_task_operand(task, CHOOSE_MASK).data;
    mw_view bias_vl = mask ? mw_task_operand(task, CHOOSE_BIAS_VL) : bias;
    const mw_kernels *kernels = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    const arrays a = lay_out(shape, task->scratch);
    float *scores = a.scores;
    for (int64_t t = 0; t < logits.rows; t++, weights += shape->top_k, ids += shape->top_k) {
        mw_gate_score(shape, mw_view_row(&logits, t), scores);
        make_keys(shape, kernels, mask && mask[t] ? &bias_vl : &bias, &a);
        choose_experts(shape, &a, mw_view_row(&logits, t));
        double sum = 0;
        for (int64_t k = 0; k < shape->top_k; k++) {
            ids[k] = index_of(a.best[k]);
            sum += scores[ids[k]];
        }
        double factor = shape->scaling / (shape->normalizes ? sum + shape->epsilon : 1);
        for (int64_t k = 0; k < shape->top_k; k++)
            weights[k] = (float)(scores[ids[k]] * factor);
    }
    return MW_OK;
}

const mw_task_type mw_gate_task_choose = {
    .size = sizeof(mw_task_type), .name = "gate.choose", .run = choose, .cut = mw_router_cut};
