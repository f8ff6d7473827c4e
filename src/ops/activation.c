#include "ops/activation.h"

#include <math.h>
#include <stdbool.h>

#include "base/error.h"

static const char *const activation_names[] = {"swiglu", "swiglu_clamp_after", "gpt_oss",  "geglu",
                                               "relu2",  "swiglu_softcap",     "geglu_erf"};

const char *mw_activation_name(mw_activation_kind kind)
{
    return activation_names[kind];
}

/* Fills in a default, or fails if the value is bad or means nothing to this activation. */
static mw_status read_constant(const char *name, mw_activation_kind kind, bool is_used,
                               bool may_be_infinite, float fallback, float *value)
{
    if (*value != 0 && !is_used && *value != fallback)
        return mw_fail(MW_ERROR_ARGUMENT, "activation %s takes no %s", activation_names[kind],
                       name);
    if (*value == 0)
        *value = fallback;
    if (is_used && (!(*value > 0) || (isinf(*value) && !may_be_infinite)))
        return mw_fail(MW_ERROR_ARGUMENT, "activation %s needs a positive%s %s, not %g",
                       activation_names[kind], may_be_infinite ? "" : ", finite", name, *value);
    return MW_OK;
}

mw_status mw_activation_read(mw_activation *activation)
{
    mw_activation_kind kind = activation->kind;
    if ((unsigned)kind > MW_GEGLU_ERF)
        return mw_fail(MW_ERROR_ARGUMENT, "activation kind %d is unknown", (int)kind);
    bool is_capped = kind == MW_SWIGLU_SOFTCAP;
    bool has_limit = kind != MW_GEGLU && kind != MW_GEGLU_ERF && kind != MW_RELU2;
    MW_TRY(read_constant("limit", kind, has_limit, !is_capped, kind == MW_GPT_OSS ? 7 : INFINITY,
                         &activation->limit));
    MW_TRY(read_constant("alpha", kind, kind == MW_GPT_OSS, false, 1.702F, &activation->alpha));
    return read_constant("up_limit", kind, is_capped, false, activation->limit,
                         &activation->up_limit);
}
