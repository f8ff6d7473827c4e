/* The layer in float64, one slot at a time. */
#include <math.h>
#include <stdlib.h>

#include "support/check.h"
#include "support/moe_problem.h"

/* A value with its derivative, so that no derivative of an activation is written out. */
typedef struct dual {
    double value, slope;
} dual;

static dual times(dual a, dual b)
{
    return (dual){a.value * b.value, a.slope * b.value + a.value * b.slope};
}

static dual affine(dual a, double factor, double offset)
{
    return (dual){a.value * factor + offset, a.slope * factor};
}

static dual hyperbolic(dual a)
{
    double value = tanh(a.value);
    return (dual){value, a.slope * (1 - value * value)};
}

static dual error_function(dual a)
{
    return (dual){erf(a.value), a.slope * M_2_SQRTPI * exp(-a.value * a.value)};
}

static dual logistic(dual a)
{
    double value = 1 / (1 + exp(-a.value));
    return (dual){value, a.slope * value * (1 - value)};
}

static dual clamp(dual a, double least, double most)
{
    return a.value < least ? (dual){least, 0} : a.value > most ? (dual){most, 0} : a;
}

static dual soft_cap(dual a, double cap)
{
    return affine(hyperbolic(affine(a, 1 / cap, 0)), cap, 0);
}

static dual activate(const mw_activation *activation, dual g, dual u)
{
    double limit = activation->limit;
    if (limit == 0)
        limit = activation->kind == MW_GPT_OSS ? 7 : INFINITY;
    dual low_g = clamp(g, -INFINITY, limit);
    dual low_u = clamp(u, -limit, limit);
    switch (activation->kind) {
    case MW_SWIGLU:
        return times(times(low_g, logistic(low_g)), low_u);
    case MW_SWIGLU_CLAMP_AFTER:
        return times(clamp(times(g, logistic(g)), -INFINITY, limit), low_u);
    case MW_GPT_OSS: {
        double alpha = activation->alpha == 0 ? 1.702 : activation->alpha;
        return times(times(low_g, logistic(affine(low_g, alpha, 0))), affine(low_u, 1, 1));
    }
    case MW_GEGLU: {
        dual inner = affine(times(g, affine(times(g, g), 0.044715, 1)), sqrt(2 / M_PI), 0);
        return times(times(g, affine(hyperbolic(inner), 0.5, 0.5)), u);
    }
    case MW_GEGLU_ERF:
        return times(times(g, affine(error_function(affine(g, M_SQRT1_2, 0)), 0.5, 0.5)), u);
    case MW_RELU2:
        return times(clamp(u, 0, INFINITY), clamp(u, 0, INFINITY));
    default:
        return times(times(soft_cap(g, limit), logistic(g)),
                     soft_cap(u, activation->up_limit == 0 ? limit : activation->up_limit));
    }
}

/* One token's or one expert's part of a port. Null if the layer has no such port. */
static double *part(const moe_problem *problem, int port, int64_t index)
{
    const moe_values *values = &problem->ports[port];
    return values->shape[1] ? values->data + index * values->shape[1] * values->shape[2] : NULL;
}

/* out = W in + b, where `port` is MOE_GATE_UP or MOE_DOWN. */
static void linear(const moe_problem *problem, int port, int64_t expert, const double *in,
                   double *out)
{
    const int64_t *shape = problem->ports[port].shape;
    const double *weights = part(problem, port, expert);
    const double *bias = part(problem, port + MOE_GATE_UP_BIAS - MOE_GATE_UP, expert);
    for (int64_t row = 0; row < shape[1]; row++) {
        double sum = bias ? bias[row] : 0;
        for (int64_t i = 0; i < shape[2]; i++)
            sum += weights[row * shape[2] + i] * in[i];
        out[row] = sum;
    }
}

/* Adds to `d_in` and to the gradients of W and b. */
static void linear_backward(const moe_problem *problem, int port, int64_t expert, const double *in,
                            const double *d_out, double *d_in)
{
    const int64_t *shape = problem->ports[port].shape;
    const double *weights = part(problem, port, expert);
    double *d_weights = part(problem, MOE_D_X + port, expert);
    double *d_bias = part(problem, MOE_D_X + port + MOE_GATE_UP_BIAS - MOE_GATE_UP, expert);
    for (int64_t row = 0; row < shape[1]; row++) {
        if (d_bias)
            d_bias[row] += d_out[row];
        for (int64_t i = 0; i < shape[2]; i++) {
            d_weights[row * shape[2] + i] += d_out[row] * in[i];
            d_in[i] += d_out[row] * weights[row * shape[2] + i];
        }
    }
}

/* `room` holds H + 6 I values. */
static void add_slot(const moe_problem *problem, int64_t token, int64_t slot, double *room)
{
    const moe_case *spec = &problem->spec;
    int64_t expert = (int64_t)part(problem, MOE_IDS, token)[slot];
    if (expert < 0)
        return;
    int64_t inner = spec->intermediate;
    double *before = room;
    double *d_before = before + 2 * inner;
    double *after = d_before + 2 * inner;
    double *d_after = after + inner;
    double *out = d_after + inner;
    memset(room, 0, (size_t)(6 * inner) * sizeof *room);
    bool gated = spec->activation.kind != MW_RELU2;
    int64_t step = gated && spec->interleaved ? 2 : 1;
    int64_t up = !gated ? 0 : spec->interleaved ? 1 : inner;

    const double *x = part(problem, MOE_X, token);
    linear(problem, MOE_GATE_UP, expert, x, before);
    for (int64_t i = 0; i < inner; i++) {
        dual g = {before[i * step], 0};
        after[i] = activate(&spec->activation, g, (dual){before[i * step + up], 0}).value;
    }
    linear(problem, MOE_DOWN, expert, after, out);

    double weight = part(problem, MOE_ROUTING, token)[slot];
    const double *dy = part(problem, MOE_DY, token);
    for (int64_t i = 0; i < spec->hidden; i++) {
        part(problem, MOE_Y, token)[i] += weight * out[i];
        part(problem, MOE_D_ROUTING, token)[slot] += dy[i] * out[i];
        out[i] = weight * dy[i];
    }
    linear_backward(problem, MOE_DOWN, expert, after, out, d_after);
    for (int64_t i = 0; i < inner; i++) {
        double g = before[i * step];
        double u = before[i * step + up];
        d_before[i * step] +=
            activate(&spec->activation, (dual){g, d_after[i]}, (dual){u, 0}).slope;
        d_before[i * step + up] +=
            activate(&spec->activation, (dual){g, 0}, (dual){u, d_after[i]}).slope;
    }
    linear_backward(problem, MOE_GATE_UP, expert, x, d_before, part(problem, MOE_D_X, token));
}

void moe_reference(const moe_problem *problem)
{
    const moe_case *spec = &problem->spec;
    double *room = calloc((size_t)(spec->hidden + 6 * spec->intermediate), sizeof *room);
    assert_non_null(room);
    for (int64_t token = 0; token < problem->ports[MOE_X].shape[0]; token++)
        for (int64_t slot = 0; slot < spec->top_k; slot++)
            add_slot(problem, token, slot, room);
    free(room);
}
