#include <complex.h>
#include <math.h>
#include <string.h>

#include "cases.h"
#include "values.h"

static const mw_activation activations[] = {
    {MW_SWIGLU, INFINITY, 0, 0},         {MW_SWIGLU, 1.5F, 0, 0},
    {MW_SWIGLU_CLAMP_AFTER, 1.5F, 0, 0}, {MW_GPT_OSS, 7, 1.702F, 0},
    {MW_GEGLU, INFINITY, 0, 0},          {MW_RELU2, INFINITY, 0, 0},
    {MW_SWIGLU_SOFTCAP, 4, 0, 25},       {MW_GEGLU_ERF, INFINITY, 0, 0}};

enum {
    ACTIVATIONS = sizeof activations / sizeof *activations
};

/* The reference is complex so that a tiny imaginary step yields its derivatives. */
static double complex logistic(double complex x)
{
    return creal(x) < 0 ? cexp(x) / (1 + cexp(x)) : 1 / (1 + cexp(-x));
}

/* C has no complex erfc, and the first order is all that a tiny step needs. */
static double complex normal(double complex x)
{
    const double at = creal(x);
    return erfc(-at / M_SQRT2) / 2 + cimag(x) * exp(-at * at / 2) / sqrt(2 * M_PI) * I;
}

static double complex clamp(double complex x, double low, double high)
{
    if (creal(x) < low)
        return low;
    return creal(x) > high ? high : x;
}

static double complex reference(const mw_activation *a, double complex g, double complex u)
{
    const double limit = a->limit;
    const double complex low_g = clamp(g, -INFINITY, limit);
    switch (a->kind) {
    case MW_SWIGLU:
        return low_g * logistic(low_g) * clamp(u, -limit, limit);
    case MW_SWIGLU_CLAMP_AFTER:
        return clamp(g * logistic(g), -INFINITY, limit) * clamp(u, -limit, limit);
    case MW_GPT_OSS:
        return low_g * logistic(a->alpha * low_g) * (clamp(u, -limit, limit) + 1);
    case MW_GEGLU:
        return g * logistic(2 * sqrt(2 / M_PI) * (g + 0.044715 * g * g * g)) * u;
    case MW_GEGLU_ERF:
        return g * normal(g) * u;
    case MW_RELU2:
        return creal(u) < 0 ? 0 : u * u;
    default:
        return limit * ctanh(g / limit) * logistic(g) * a->up_limit * ctanh(u / a->up_limit);
    }
}

static mw_gated make_gated(const mw_activation *a, int64_t step, int64_t count)
{
    if (a->kind == MW_RELU2)
        return (mw_gated){NULL, guarded(count, MW_FLOAT32), 1, count};
    void *gate = guarded(step * count, MW_FLOAT32);
    void *up = step == 2 ? at(gate, MW_FLOAT32, 1) : guarded(count, MW_FLOAT32);
    return (mw_gated){gate, up, step, count};
}

static double gate_of(mw_gated v, int64_t i)
{
    return v.gate ? get(v.gate, MW_FLOAT32, i * v.step) : 0;
}

static double up_of(mw_gated v, int64_t i)
{
    return get(v.up, MW_FLOAT32, i * v.step);
}

static void set(mw_gated v, int64_t i, double g, double u)
{
    if (v.gate)
        put(v.gate, MW_FLOAT32, i * v.step, g);
    put(v.up, MW_FLOAT32, i * v.step, u);
}

/* Both passes at one point, in place, with d and the weight 1. */
typedef struct point {
    float value;
    float gate;
    float up;
} point;

static point evaluate(const mw_kernels *kernels, const mw_activation *a, float g, float u)
{
    point p = {0, g, u};
    const mw_gated v = {&p.gate, &p.up, 1, 1};
    float d = 1;
    kernels->activate(a, &v, &p.value);
    kernels->activate_backward(a, &v, 1, &d, &v);
    CHECK(d == p.value || (isnan(d) && isnan(p.value)), "the passes disagree: %g, %g", d, p.value);
    return p;
}

static void check_point(const mw_kernels *kernels, const mw_activation *a, float g, float u)
{
    const double step = 1e-100;
    const point got = evaluate(kernels, a, g, u);
    const double value = creal(reference(a, g, u));
    const double by_gate = cimag(reference(a, g + step * I, u)) / step;
    const double by_up = cimag(reference(a, g, u + step * I)) / step;
    /* Far out in a tail, rounding the exponent alone costs more than the usual bound. */
    const double tolerance = g < -3 || fabsf(u) > 100 ? 2e-5 : 2e-6;
    const double underflow = 1e-30;
    CHECK(fabs(got.value - value) <= tolerance * fabs(value) + underflow,
          "kind %d at (%g, %g): %.9g, not %.9g", a->kind, g, u, got.value, value);
    CHECK(fabs(got.up - by_up) <= tolerance * fabs(by_up) + underflow,
          "kind %d at (%g, %g): up gradient %.9g, not %.9g", a->kind, g, u, got.up, by_up);
    /* The gate's derivative is a sum of two terms that cancel at the function's minimum. */
    CHECK(a->kind == MW_RELU2 ||
              fabs(got.gate - by_gate) <= tolerance * (fabs(by_gate) + fabs(value / g)) + underflow,
          "kind %d at (%g, %g): gate gradient %.9g, not %.9g", a->kind, g, u, got.gate, by_gate);
}

void activations_match_float64(const mw_kernels *kernels)
{
    static const double scales[] = {1e-10, 1e-4, 0.3, 3, 12, 120};
    for (const mw_activation *a = activations; a < activations + ACTIVATIONS; a++) {
        for (int round = 0; round < 1000; round++) {
            double g = draw_real() * scales[draw(0, 5)];
            check_point(kernels, a, (float)g, (float)(draw_real() * scales[draw(0, 5)]));
        }
        check_point(kernels, a, 3e37F, 0.5F);
        check_point(kernels, a, -3e37F, 0.5F);
        if (isfinite(a->limit)) {
            point huge = evaluate(kernels, a, 1e30F, -1e30F);
            float infinite = evaluate(kernels, a, INFINITY, -INFINITY).value;
            CHECK(infinite == huge.value, "kind %d at infinity: %g", a->kind, infinite);
        }
    }
}

void activations_keep_their_bits_in_tails(const mw_kernels *kernels)
{
    for (int round = 0; round < ACTIVATIONS * 16; round++) {
        const mw_activation *a = &activations[round % ACTIVATIONS];
        const int64_t count = draw_size(70);
        const mw_gated in = make_gated(a, 1 + round % 2, count);
        const mw_gated gradient = make_gated(a, draw(1, 2), count);
        void *out = guarded(count, MW_FLOAT32);
        void *d = guarded(count, MW_FLOAT32);
        for (int64_t i = 0; i < count; i++) {
            double g = 4 * draw_real();
            set(in, i, g, 9 * draw_real());
            put(d, MW_FLOAT32, i, i % 2 ? -2 : 4); /* Powers of two scale exactly. */
        }
        kernels->activate(a, &in, out);
        double total = kernels->activate_backward(a, &in, 0.5F, d, &gradient);
        double size = 0;
        for (int64_t i = 0; i < count; i++) {
            const point alone = evaluate(kernels, a, (float)gate_of(in, i), (float)up_of(in, i));
            const double given = i % 2 ? -2 : 4;
            CHECK(get(out, MW_FLOAT32, i) == alone.value &&
                      get(d, MW_FLOAT32, i) == 0.5 * alone.value &&
                      gate_of(gradient, i) == 0.5 * given * alone.gate &&
                      up_of(gradient, i) == 0.5 * given * alone.up,
                  "round %d: element %ld differs", round, (long)i);
            total -= given * alone.value;
            size += fabs(given * alone.value);
        }
        CHECK(fabs(total) <= 1e-6 * size, "round %d: the sum is off by %g", round, total);
        release_guarded();
    }
}

void clamps_pass_the_gradient_at_their_bound(const mw_kernels *kernels)
{
    /* At 32 the logistic function is exactly 1, so the clamp after it has the same bound. */
    const float bound = 32;
    const float beyond = nextafterf(bound, INFINITY);
    for (mw_activation_kind kind = MW_SWIGLU; kind <= MW_GPT_OSS; kind++) {
        const mw_activation a = {kind, bound, 1.702F, 0};
        for (int sign = -1; sign <= 1; sign += 2) {
            point on = evaluate(kernels, &a, bound, (float)sign * bound);
            point off = evaluate(kernels, &a, beyond, (float)sign * beyond);
            CHECK(on.gate != 0 && on.up != 0, "kind %d stops the gradient at its bound", kind);
            CHECK(off.gate == 0 && off.up == 0 && off.value == on.value,
                  "kind %d does not clamp just beyond its bound", kind);
        }
    }
}

void activations_pass_nan_on(const mw_kernels *kernels)
{
    for (const mw_activation *a = activations; a < activations + ACTIVATIONS; a++) {
        point up = evaluate(kernels, a, 1, NAN);
        point gate = evaluate(kernels, a, NAN, 1);
        CHECK(isnan(up.value), "kind %d drops a NaN up value", a->kind);
        CHECK(a->kind == MW_RELU2 ? isnan(up.up) : isnan(up.gate), "kind %d", a->kind);
        CHECK(a->kind == MW_RELU2 || (isnan(gate.value) && isnan(gate.gate) && isnan(gate.up)),
              "kind %d drops a NaN gate", a->kind);
    }
}
