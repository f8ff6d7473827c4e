/* The elementary functions under the activations. Each keeps its relative accuracy for tiny and
 * for huge arguments, and passes a NaN on. */
#ifndef MW_KERNELS_BODY_FUNCTIONS_H
#define MW_KERNELS_BODY_FUNCTIONS_H

#include "kernels/body/vector.h"

/* A function's value and derivative. */
typedef struct curve {
    vec value;
    vec slope;
} curve;

/* exp(x) = scale * (1 + excess). */
typedef struct exponential {
    vec scale;
    vec excess;
} exponential;

INLINE vec multiply_add(vec a, float b, vec sum)
{
    return vec_fma(a, vec_splat(b), sum);
}

/* For x <= 0. What would be a denormal is zero. */
INLINE exponential exp_of_negative(vec x)
{
    const float rounder = 0x1.8p23F + 127; /* Leaves the biased exponent in the low bits. */
    const float ln2_high = 0x1.62e4p-1F;   /* Short enough for exact products. */
    const float ln2_low = 0x1.7f7d1cp-20F;
    x = vec_select(x < -88.0F, vec_splat(-88.0F), x);
    vec shifted = multiply_add(x, 1.44269504F, vec_splat(rounder));
    vec n = shifted - rounder;
    vec r = multiply_add(n, -ln2_low, multiply_add(n, -ln2_high, x));
    /* Taylor's series, for |r| <= ln(2) / 2, in an order that keeps the chain short. */
    vec r2 = r * r;
    vec tail = vec_fma(r2, multiply_add(r, 1.0F / 5040, vec_splat(1.0F / 720)),
                       multiply_add(r, 1.0F / 120, vec_splat(1.0F / 24)));
    vec excess = vec_fma(r2, vec_fma(r2, tail, multiply_add(r, 1.0F / 6, vec_splat(0.5F))), r);
    return (exponential){(vec)((vbits)shifted << 23), excess};
}

INLINE curve logistic(vec x)
{
    exponential parts = exp_of_negative(-vec_abs(x));
    vec e = vec_fma(parts.scale, parts.excess, parts.scale);
    vec larger = 1.0F / (1.0F + e);
    vec smaller = e * larger;
    return (curve){vec_select(x < 0.0F, smaller, larger), smaller * larger};
}

/* The standard normal distribution function, for finite x * x. Its tail is exp(-x^2 / 2) t P(t),
 * where t = 3 / (3 + |x|) and P is a minimax fit for |x| <= 14, to a relative error of 5e-8. */
INLINE curve normal(vec x)
{
    exponential parts = exp_of_negative(-0.5F * x * x);
    vec e = vec_fma(parts.scale, parts.excess, parts.scale);
    vec t = 3.0F / (3.0F + vec_abs(x));
    vec p = multiply_add(t, -0.0227654818F, vec_splat(0.129601419F));
    p = vec_fma(p, t, vec_splat(-0.271290869F));
    p = vec_fma(p, t, vec_splat(0.218968272F));
    p = vec_fma(p, t, vec_splat(-0.0533801019F));
    p = vec_fma(p, t, vec_splat(0.119919494F));
    p = vec_fma(p, t, vec_splat(0.112417214F));
    p = vec_fma(p, t, vec_splat(0.133575216F));
    p = vec_fma(p, t, vec_splat(0.132954881F));
    vec tail = e * (t * p);
    return (curve){vec_select(x < 0.0F, tail, 1.0F - tail), 0.398942280F * e};
}

/* limit * tanh(x / limit) */
INLINE curve soft_cap(vec x, float limit)
{
    vec ratio = vec_abs(x) / limit;
    exponential parts = exp_of_negative(-2.0F * ratio);
    vec e = vec_fma(parts.scale, parts.excess, parts.scale);
    vec one_less_e = (1.0F - parts.scale) - parts.scale * parts.excess;
    vec inverse = 1.0F / (1.0F + e);
    vec value = (vec)((vbits)(limit * (one_less_e * inverse)) | ((vbits)x & 0x80000000));
    /* Under a huge limit the ratio may underflow. */
    return (curve){vec_select(ratio < 0x1p-13F, x, value), 4.0F * e * inverse * inverse};
}

#endif
