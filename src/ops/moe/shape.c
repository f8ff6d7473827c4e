/* A layer's options: checking them, and spelling them out for other ranks. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "ops/moe/arguments.h"

enum {
    /* Sizes up to this can be multiplied in pairs without a check. */
    MOST_WIDTH = 1 << 28,
    /* An image has a descriptor for each local expert and stage. */
    MOST_EXPERTS = 1 << 18,
    NAME_BYTES_SHOWN = 120
};

static const char *const activation_names[] = {"swiglu", "swiglu_clamp_after", "gpt_oss", "geglu",
                                               "relu2",  "swiglu_softcap"};

static mw_status check_size(const char *name, int64_t value, int most)
{
    if (value < 1 || value > most)
        return mw_fail(MW_ERROR_ARGUMENT, "%s is %" PRId64 "; it must be from 1 to %d", name, value,
                       most);
    return MW_OK;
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

static mw_status read_activation(mw_activation *activation)
{
    mw_activation_kind kind = activation->kind;
    if ((unsigned)kind > MW_SWIGLU_SOFTCAP)
        return mw_fail(MW_ERROR_ARGUMENT, "activation kind %d is unknown", (int)kind);
    bool is_capped = kind == MW_SWIGLU_SOFTCAP;
    MW_TRY(read_constant("limit", kind, kind != MW_GEGLU && kind != MW_RELU2, !is_capped,
                         kind == MW_GPT_OSS ? 7 : INFINITY, &activation->limit));
    MW_TRY(read_constant("alpha", kind, kind == MW_GPT_OSS, false, 1.702F, &activation->alpha));
    return read_constant("up_limit", kind, is_capped, false, activation->limit,
                         &activation->up_limit);
}

mw_status mw_moe_read_shape(const mw_moe_options *options, int rank, int ranks, mw_moe_shape *shape)
{
    MW_TRY(check_size("hidden_size", options->hidden_size, MOST_WIDTH));
    MW_TRY(check_size("intermediate_size", options->intermediate_size, MOST_WIDTH));
    MW_TRY(check_size("experts", options->experts, MOST_EXPERTS));
    MW_TRY(check_size("top_k", options->top_k, MOST_WIDTH));
    bool has_gate = options->activation.kind != MW_RELU2;
    int64_t first = mw_moe_first_expert(options->experts, ranks, rank);
    *shape = (mw_moe_shape){
        .hidden = options->hidden_size,
        .intermediate = options->intermediate_size,
        .experts = options->experts,
        .top_k = options->top_k,
        .pre = options->intermediate_size * (has_gate ? 2 : 1),
        .first_expert = first,
        .local_experts = mw_moe_first_expert(options->experts, ranks, rank + 1) - first,
        .activation = options->activation,
        .interleaved = options->interleaved && has_gate,
        .rank = rank,
        .ranks = ranks,
    };
    return read_activation(&shape->activation);
}

void mw_moe_write_terms(const char *name, const mw_moe_shape *shape, char *terms, size_t bytes)
{
    name = name ? name : "";
    char hash[32] = "";
    if (strlen(name) > NAME_BYTES_SHOWN)
        snprintf(hash, sizeof hash, "... (hash %" PRIx64 ")",
                 mw_hash(MW_HASH_START, name, strlen(name)));
    const mw_activation *activation = &shape->activation;
    snprintf(terms, bytes,
             "layer \"%.*s\"%s\nhidden_size %" PRId64 "\nintermediate_size %" PRId64
             "\nexperts %" PRId64 "\ntop_k %" PRId64
             "\nactivation %s\nlimit %.9g\nalpha %.9g\nup_limit %.9g\ninterleaved %d\n",
             NAME_BYTES_SHOWN, name, hash, shape->hidden, shape->intermediate, shape->experts,
             shape->top_k, activation_names[activation->kind], activation->limit, activation->alpha,
             activation->up_limit, shape->interleaved);
}
