/* The scoring functions. Each keeps its relative accuracy for tiny scores, and passes a NaN on. */
#include <math.h>

#include "ops/gate/tasks.h"

/* Beyond it, log(1 + exp(z)) is z or exp(z) in float32. */
#define SOFTPLUS_TAIL 20

static void softmax(const float *logits, int64_t count, float *scores)
{
    float largest = -INFINITY;
    for (int64_t e = 0; e < count; e++)
        largest = logits[e] > largest ? logits[e] : largest;
    double sum = 0;
    for (int64_t e = 0; e < count; e++) {
        scores[e] = expf(logits[e] - largest);
        sum += scores[e];
    }
    float factor = (float)(1 / sum);
    for (int64_t e = 0; e < count; e++)
        scores[e] *= factor;
}

static float sqrtsoftplus(float z)
{
    if (z < -SOFTPLUS_TAIL)
        return expf(z / 2);
    return sqrtf(z > SOFTPLUS_TAIL ? z : log1pf(expf(z)));
}

void mw_gate_score(const mw_gate_shape *shape, const float *logits, float *scores)
{
    if (shape->scoring == MW_SCORING_SOFTMAX) {
        softmax(logits, shape->experts, scores);
        return;
    }
    for (int64_t e = 0; e < shape->experts; e++)
        scores[e] = shape->scoring == MW_SCORING_SIGMOID ? 1 / (1 + expf(-logits[e]))
                                                         : sqrtsoftplus(logits[e]);
}
