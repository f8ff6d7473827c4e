/* The activations of megaweave/activation.h, a run at a time. Each is a function of the gate times
 * a function of the up value, so one definition serves both passes. A NaN that enters comes out. */
#ifndef MW_OPS_MOE_CUDA_ACTIVATION_CUH
#define MW_OPS_MOE_CUDA_ACTIVATION_CUH

#include <math.h>

#include "cuda/tiles/runs.cuh"
#include "megaweave/activation.h"

namespace mw_moe_cuda
{

using mw_tiles::RUN;
using mw_tiles::run;

/* A function's value and derivative. */
struct curve {
    float value, slope;
};

struct curves {
    run values, slopes;
};

struct gated {
    run gate, up;
};

MW_INLINE curve at_most(curve f, float limit)
{
    return f.value > limit ? curve{limit, 0} : f;
}

MW_INLINE curve within(float x, float limit)
{
    return x < -limit ? curve{-limit, 0} : at_most({x, 1}, limit);
}

MW_INLINE curve logistic(float x)
{
    constexpr float LOG2_E = 1.44269504F;
    float e = exp2f(-LOG2_E * fabsf(x));
    float larger = mw_reciprocal(1 + e);
    float smaller = e * larger;
    return {x < 0 ? smaller : larger, smaller * larger};
}

/* x s(alpha x), after x = min(x, limit) */
MW_INLINE curve swish(float x, float alpha, float limit)
{
    float bounded = x > limit ? limit : x;
    curve s = logistic(alpha * bounded);
    return {bounded * s.value, x > limit ? 0 : s.value + bounded * s.slope * alpha};
}

/* The tanh form, as (1 + tanh(z)) / 2 = s(2z). The clamp only keeps the cube finite. */
MW_INLINE curve gelu(float x)
{
    constexpr float LINEAR = 1.59576912F;
    constexpr float CUBIC = 0.0713548163F;
    float tame = within(x, 16).value;
    curve s = logistic(tame * (LINEAR + CUBIC * tame * tame));
    return {x * s.value, s.value + tame * s.slope * (LINEAR + 3 * CUBIC * tame * tame)};
}

/* erfc keeps its relative accuracy in the lower tail, where 1 + erf cancels. */
MW_INLINE curve gelu_erf(float x)
{
    float tame = within(x, 16).value;
    float below = 0.5F * erfcf(-0.707106781F * tame);
    float density = 0.398942280F * exp2f(-0.721347520F * tame * tame);
    return {x * below, below + tame * density};
}

/* limit tanh(x / limit). Under a huge limit the ratio may underflow. */
MW_INLINE curve soft_cap(float x, float limit)
{
    float ratio = x / limit;
    return {fabsf(ratio) < 0x1p-13F ? x : limit * tanhf(ratio), 4 * logistic(2 * ratio).slope};
}

template <typename Function> MW_INLINE curves each(const run &values, Function function)
{
    curves result = {};
    MW_UNROLL
    for (int i = 0; i < RUN; i++) {
        curve f = function(values.at[i]);
        result.values.at[i] = f.value;
        result.slopes.at[i] = f.slope;
    }
    return result;
}

MW_INLINE curves gate_factors(mw_activation activation, const run &gate)
{
    float limit = activation.limit;
    float alpha = activation.kind == MW_GPT_OSS ? activation.alpha : 1;
    switch (activation.kind) {
    case MW_SWIGLU:
    case MW_GPT_OSS:
        return each(gate, [=](float g) { return swish(g, alpha, limit); });
    case MW_SWIGLU_CLAMP_AFTER:
        return each(gate, [=](float g) { return at_most(swish(g, 1, INFINITY), limit); });
    case MW_GEGLU:
        return each(gate, [](float g) { return gelu(g); });
    case MW_GEGLU_ERF:
        return each(gate, [](float g) { return gelu_erf(g); });
    case MW_SWIGLU_SOFTCAP:
        return each(gate, [=](float g) {
            curve cap = soft_cap(g, limit);
            curve s = logistic(g);
            return curve{cap.value * s.value, cap.slope * s.value + cap.value * s.slope};
        });
    default:
        return each(gate, [](float) { return curve{1, 0}; });
    }
}

MW_INLINE curves up_factors(mw_activation activation, const run &up)
{
    float limit = activation.limit;
    switch (activation.kind) {
    case MW_RELU2:
        return each(up, [](float u) { return u < 0 ? curve{0, 0} : curve{u * u, u + u}; });
    case MW_SWIGLU_SOFTCAP:
        return each(up, [=](float u) { return soft_cap(u, activation.up_limit); });
    case MW_GPT_OSS:
        return each(up, [=](float u) {
            curve f = within(u, limit);
            return curve{f.value + 1, f.slope};
        });
    default: /* The limit of either GeGLU is infinite. */
        return each(up, [=](float u) { return within(u, limit); });
    }
}

MW_INLINE run activate(mw_activation activation, const gated &in)
{
    run gate = gate_factors(activation, in.gate).values;
    run result = up_factors(activation, in.up).values;
    MW_UNROLL
    for (int i = 0; i < RUN; i++)
        result.at[i] *= gate.at[i];
    return result;
}

/* From two runs of g0 u0 g1 u1, and back. */

MW_INLINE gated unzip(const run (&mixed)[2])
{
    gated apart = {};
    MW_UNROLL
    for (int i = 0; i < 2 * RUN; i += 2) {
        apart.gate.at[i / 2] = mixed[i / RUN].at[i % RUN];
        apart.up.at[i / 2] = mixed[i / RUN].at[i % RUN + 1];
    }
    return apart;
}

MW_INLINE run zip(const gated &apart, int half)
{
    run mixed = {};
    MW_UNROLL
    for (int i = 0; i < RUN; i++)
        mixed.at[i] = (i % 2 ? apart.up : apart.gate).at[(half * RUN + i) / 2];
    return mixed;
}

} // namespace mw_moe_cuda

#endif
