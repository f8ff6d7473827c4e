/* The activations of megaweave/activation.h. Each is a function of the gate times a function of
 * the up value, so one definition serves both passes. */
#ifndef MW_KERNELS_BODY_ACTIVATION_H
#define MW_KERNELS_BODY_ACTIVATION_H

#include "kernels/body/functions.h"
#include "kernels/body/pair.h"

INLINE curve at_most(curve f, float limit)
{
    vmask beyond = f.value > limit;
    return (curve){vec_select(beyond, vec_splat(limit), f.value),
                   vec_select(beyond, vec_splat(0), f.slope)};
}

INLINE curve within(vec x, float limit)
{
    curve f = at_most((curve){x, vec_splat(1)}, limit);
    vmask beyond = x < -limit;
    return (curve){vec_select(beyond, vec_splat(-limit), f.value),
                   vec_select(beyond, vec_splat(0), f.slope)};
}

/* x s(alpha x), after x = min(x, limit) */
INLINE curve swish(vec x, float alpha, float limit)
{
    vmask beyond = x > limit;
    x = vec_select(beyond, vec_splat(limit), x);
    curve s = logistic(alpha * x);
    return (curve){x * s.value, vec_select(beyond, vec_splat(0), s.value + x * s.slope * alpha)};
}

/* The tanh form, as (1 + tanh(z)) / 2 = s(2z). The clamp only keeps the cube finite. */
INLINE curve gelu(vec x)
{
    const float linear = 1.59576912F;
    const float cubic = 0.0713548163F;
    vec tame = within(x, 16).value;
    curve s = logistic(tame * (linear + cubic * tame * tame));
    return (curve){x * s.value, s.value + tame * s.slope * (linear + 3 * cubic * tame * tame)};
}

INLINE curve gelu_erf(vec x)
{
    vec tame = within(x, 16).value;
    curve p = normal(tame);
    return (curve){x * p.value, p.value + tame * p.slope};
}

INLINE curve gate_factor(mw_activation activation, vec g)
{
    switch (activation.kind) {
    case MW_SWIGLU:
        return swish(g, 1, activation.limit);
    case MW_SWIGLU_CLAMP_AFTER:
        return at_most(swish(g, 1, __builtin_inff()), activation.limit);
    case MW_GPT_OSS:
        return swish(g, activation.alpha, activation.limit);
    case MW_GEGLU:
        return gelu(g);
    case MW_GEGLU_ERF:
        return gelu_erf(g);
    case MW_SWIGLU_SOFTCAP: {
        curve cap = soft_cap(g, activation.limit);
        curve s = logistic(g);
        return (curve){cap.value * s.value, cap.slope * s.value + cap.value * s.slope};
    }
    default:
        return (curve){vec_splat(1), vec_splat(0)};
    }
}

INLINE curve up_factor(mw_activation activation, vec u)
{
    switch (activation.kind) {
    case MW_GEGLU:
    case MW_GEGLU_ERF:
        return (curve){u, vec_splat(1)};
    case MW_RELU2:
        u = vec_select(u < 0.0F, vec_splat(0), u);
        return (curve){u * u, u + u};
    case MW_SWIGLU_SOFTCAP:
        return soft_cap(u, activation.up_limit);
    case MW_GPT_OSS: {
        curve f = within(u, activation.limit);
        return (curve){f.value + 1.0F, f.slope};
    }
    default:
        return within(u, activation.limit);
    }
}

INLINE vec floats_load(const float *row, int64_t index, int64_t count)
{
    const char *from = element_at(row, MW_FLOAT32, index);
    if (__builtin_expect(count - index < LANES, 0))
        return pair_load(row, MW_FLOAT32, index, count, MW_FLOAT32).half[0];
    return vec_load(from);
}

INLINE void floats_store(float *row, int64_t index, int64_t count, vec v)
{
    char *to = place_at(row, MW_FLOAT32, index);
    if (__builtin_expect(count - index < LANES, 0))
        pair_store(row, MW_FLOAT32, index, count, MW_FLOAT32, (pair){{v, v}});
    else
        vec_store(to, v);
}

/* Gate values in the first half, up values in the second. */
INLINE pair gated_load(mw_gated in, bool has_gate, int64_t i)
{
    if (in.step == 2)
        return pair_unzip(pair_load(in.gate, MW_FLOAT32, 2 * i, 2 * in.count, MW_FLOAT32));
    vec up = floats_load(in.up, i, in.count);
    return (pair){{has_gate ? floats_load(in.gate, i, in.count) : up, up}};
}

INLINE void gated_store(mw_gated out, bool has_gate, int64_t i, pair values)
{
    if (out.step == 2) {
        pair_store(out.gate, MW_FLOAT32, 2 * i, 2 * out.count, MW_FLOAT32, pair_zip(values));
        return;
    }
    if (has_gate)
        floats_store(out.gate, i, out.count, values.half[0]);
    floats_store(out.up, i, out.count, values.half[1]);
}

static void activate(const mw_activation *given, const mw_gated *values, float *out)
{
    const mw_activation activation = *given;
    const mw_gated in = *values;
    int64_t i = 0;
    /* Most models' activation, without the tests that the general loop repeats. */
    if (activation.kind == MW_SWIGLU && activation.limit == __builtin_inff() && in.step == 1) {
        for (; i + LANES <= in.count; i += LANES) {
            vec g = vec_load(element_at(in.gate, MW_FLOAT32, i));
            vec u = vec_load(element_at(in.up, MW_FLOAT32, i));
            vec_store(place_at(out, MW_FLOAT32, i), g * logistic(g).value * u);
        }
    }
    for (; i < in.count; i += LANES) {
        pair p = gated_load(in, activation.kind != MW_RELU2, i);
        floats_store(out, i, in.count,
                     gate_factor(activation, p.half[0]).value *
                         up_factor(activation, p.half[1]).value);
    }
}

static float activate_backward(const mw_activation *given, const mw_gated *values, float weight,
                               float *d, const mw_gated *gradient)
{
    const mw_activation activation = *given;
    const mw_gated in = *values;
    const mw_gated out = *gradient;
    const bool has_gate = activation.kind != MW_RELU2;
    vec total = vec_splat(0);
    for (int64_t i = 0; i < in.count; i += LANES) {
        pair p = gated_load(in, has_gate, i);
        curve gate = gate_factor(activation, p.half[0]);
        curve up = up_factor(activation, p.half[1]);
        vec value = gate.value * up.value;
        vec unweighted = floats_load(d, i, in.count);
        vec weighted = weight * unweighted;
        total += unweighted * value;
        gated_store(
            out, has_gate, i,
            (pair){{weighted * (gate.slope * up.value), weighted * (gate.value * up.slope)}});
        floats_store(d, i, in.count, weight * value);
    }
    return vec_total(total);
}

#endif
