/* The function between an expert's two products: act(g, u) of a gate and an up value. These are
 * plain values, which each call copies, so any threads may share them. */
#ifndef MEGAWEAVE_ACTIVATION_H
#define MEGAWEAVE_ACTIVATION_H

/* s is the logistic function. A clamp passes the gradient at its bound, and none beyond it. */
typedef enum mw_activation_kind {
    /* g s(g) u, after g = min(g, limit) and u = clamp(u, -limit, limit). */
    MW_SWIGLU = 0,
    /* min(g s(g), limit) clamp(u, -limit, limit). */
    MW_SWIGLU_CLAMP_AFTER = 1,
    /* g s(alpha g) (u + 1), after the clamps of MW_SWIGLU. */
    MW_GPT_OSS = 2,
    /* GELU(g) u, with the tanh form of GELU. */
    MW_GEGLU = 3,
    /* max(u, 0) squared. There is no gate, so the first product has half the outputs. */
    MW_RELU2 = 4,
    /* cap(g, limit) s(g) cap(u, up_limit), where cap(v, c) = c tanh(v / c). */
    MW_SWIGLU_SOFTCAP = 5,
    /* GELU(g) u, with the exact GELU: g (1 + erf(g / sqrt 2)) / 2. */
    MW_GEGLU_ERF = 6
} mw_activation_kind;

typedef struct mw_activation {
    mw_activation_kind kind;
    /* 0: 7 for MW_GPT_OSS, and else infinity, which is no clamp. MW_SWIGLU_SOFTCAP needs a finite
     * one; MW_GEGLU, MW_GEGLU_ERF and MW_RELU2 take none. */
    float limit;
    float alpha;    /* MW_GPT_OSS only. 0: 1.702. */
    float up_limit; /* MW_SWIGLU_SOFTCAP only. 0: the same as `limit`. */
} mw_activation;

#endif
