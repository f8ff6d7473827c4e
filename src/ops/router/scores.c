/* The scoring functions. Each keeps its relative accuracy for tiny scores, and passes a NaN on. */
#include <string.h>

#include "ops/router/tasks.h"

enum {
    /* A softmax sums so many vectors in float32 before it goes on in float64. */
    SUM_RUN = 64
};

/* For x <= 0, as 2^n e^r. Below -87, where denormals begin, it is zero. */
static inline mw_lanes decay(mw_lanes x)
{
    mw_lane_mask vanishes = x < -87.0F;
    x = mw_lanes_max(mw_lanes_of(-87), x);
    mw_lanes biased = x * 1.44269504F + (0x1.8p23F + 127);
    mw_lanes n = biased - (0x1.8p23F + 127);
    mw_lanes r = x - n * 0.693359375F + n * 2.12194440e-4F;
    mw_lanes square = r * r;
    mw_lanes high = (r * (1.0F / 5040) + 1.0F / 720) * square + (r * (1.0F / 120) + 1.0F / 24);
    mw_lanes series = (high * square + (r * (1.0F / 6) + 0.5F)) * square + r + 1;
    mw_lanes power = (mw_lanes)(((mw_lane_mask)biased & 0xff) << 23);
    return (mw_lanes)(~vanishes & (mw_lane_mask)(series * power));
}

static mw_lanes minus_abs(mw_lanes z)
{
    return (mw_lanes)((mw_lane_mask)z | INT32_MIN);
}

static mw_lanes sigmoid(mw_lanes z)
{
    mw_lanes e = decay(minus_abs(z));
    return mw_lanes_select(z < 0, e, mw_lanes_of(1)) / (1 + e);
}

/* log(1 + e) is 2 atanh(e / (2 + e)). Far below zero, the root is exp(z / 2). */
static mw_lanes sqrtsoftplus(mw_lanes z)
{
    mw_lanes root = decay(0.5F * minus_abs(z));
    mw_lanes bounded = mw_lanes_max(mw_lanes_of(0x1p-20F), root);
    mw_lanes u = bounded * bounded / (2 + bounded * bounded);
    mw_lanes v = u * u;
    mw_lanes w = v * v;
    mw_lanes high = (2.0F / 9 + v * (2.0F / 11)) + w * (2.0F / 13);
    mw_lanes series = (2 + v * (2.0F / 3)) + w * ((2.0F / 5 + v * (2.0F / 7)) + w * high);
    mw_lanes softplus = mw_lanes_max(mw_lanes_of(0), z) + u * series;
    return mw_lanes_select(z < -20, root, mw_lanes_sqrt(softplus));
}

static void softmax(mw_lanes *values, int64_t count)
{
    mw_lanes top = mw_lanes_of(-INFINITY);
    for (int64_t i = 0; i < count; i++)
        top = mw_lanes_max(values[i], top);
    float largest = mw_lanes_largest(top);
    double sum = 0;
    for (int64_t first = 0; first < count; first += SUM_RUN) {
        mw_lanes run = {0};
        for (int64_t i = first; i < mw_min(count, first + SUM_RUN); i++) {
            values[i] = decay(values[i] - largest);
            run += values[i];
        }
        sum += (run[0] + run[1]) + (run[2] + run[3]);
    }
    for (int64_t i = 0; i < count; i++)
        values[i] *= (float)(1 / sum);
}

void mw_gate_score(const mw_gate_shape *shape, const float *logits, float *scores)
{
    mw_lanes *values = (mw_lanes *)scores;
    int64_t count = mw_divide_up(shape->experts, GATE_LANES);
    values[count - 1] = mw_lanes_of(-INFINITY);
    memcpy(scores, logits, (size_t)shape->experts * sizeof *scores);
    if (shape->scoring == MW_SCORING_SOFTMAX)
        softmax(values, count);
    for (int64_t i = 0; i < count && shape->scoring == MW_SCORING_SIGMOID; i++)
        values[i] = sigmoid(values[i]);
    for (int64_t i = 0; i < count && shape->scoring == MW_SCORING_SQRTSOFTPLUS; i++)
        values[i] = sqrtsoftplus(values[i]);
}
