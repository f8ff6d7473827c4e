#include "cases.h"

#include <math.h>
#include <stdio.h>

#include "support/check.h"

int64_t route_by_slot(const moe_case *spec, int64_t token, int64_t slot)
{
    (void)token;
    return slot % spec->experts;
}

int64_t route_evenly(const moe_case *spec, int64_t token, int64_t slot)
{
    return (token * (spec->top_k + 1) + slot) % spec->experts;
}

int64_t route_with_gaps(const moe_case *spec, int64_t token, int64_t slot)
{
    return (token * spec->top_k + slot) % 8 < 3 ? 0 : 2;
}

static int64_t route_to_last(const moe_case *spec, int64_t token, int64_t slot)
{
    (void)token;
    (void)slot;
    return spec->experts - 1;
}

static int64_t route_nowhere(const moe_case *spec, int64_t token, int64_t slot)
{
    return route_to_last(spec, token, slot) - spec->experts;
}

/* [0, -1] and [-1, -1] in turn. */
static int64_t route_masked(const moe_case *spec, int64_t token, int64_t slot)
{
    return (token * spec->top_k + slot) % 4 ? -1 : 0;
}

// clang-format off
static const moe_case listed[] = {
    {"a rank without tokens", ON(2, 4, 0), .biased = true},
    {"only the last rank has tokens", ON(3, 0, 0, 4)},
    {"no tokens", ON(1, 0), .biased = true},
    {"no tokens on any rank", ON(2, 0, 0), .biased = true},
    {"uneven token counts", ON(2, 5, 130)},
    {"4095 tokens", SIZES(9, 5, 3, 2), ON(1, 4095)},
    {"4095 tokens to send", SIZES(9, 5, 3, 2), ON(2, 4095, 1)},
    {"all to rank 0", SIZES(37, 21, 6, 3), ON(2, 20, 31), .route = route_by_slot, .biased = true},
    {"all to one expert", SIZES(17, 9, 5, 2), ON(3, 300, 1, 280), .route = route_to_last},
    {"a long sum in bfloat16", SIZES(3, 2, 1, 2), ON(1, 9000), .biased = true, ALL_IN(MW_BFLOAT16)},
    {"experts without tokens", SIZES(37, 21, 4, 1), ON(1, 8), .route = route_with_gaps,
     .biased = true},
    {"experts without tokens, strided", SIZES(37, 21, 4, 1), ON(2, 2, 6), .route = route_with_gaps,
     .biased = true, .padding = 3, IN_OUT, ALL_IN(MW_FLOAT16)},
    {"masked slots", .top_k = 2, ON(2, 6, 5), .route = route_masked, .biased = true},
    {"every slot masked", ON(2, 6, 5), .route = route_nowhere, .biased = true},
    {"a repeated id", .experts = 3, .top_k = 2, .route = route_to_last},

    {"H = 2880", SIZES(2880, 9, 2, 2), ON(2, 6, 1), IN_OUT, .activation.kind = MW_GPT_OSS,
     .interleaved = true, .biased = true, ALL_IN(MW_BFLOAT16)},
    {"H = 3584", SIZES(3584, 7, 2, 1), ON(1, 9)},
    {"I = 1100", SIZES(11, 1100, 2, 2), ON(2, 8, 3), .biased = true},
    {"I = 1100, interleaved", SIZES(11, 1100, 2, 2), ON(1, 9), IN_OUT, .interleaved = true,
     .biased = true},
    {"several tiles each way", SIZES(273, 141, 1, 1), ON(2, 30, 41), .biased = true},
    {"H = I = 1", SIZES(1, 1, 3, 2), ON(2, 9, 8), .biased = true},
    {"H = I = 1, in-out", SIZES(1, 1, 3, 2), IN_OUT, .interleaved = true, .padding = 2},
    {"H = 1, strided", SIZES(1, 7, 3, 2), .padding = 2},
    {"I = 1, strided", SIZES(7, 1, 3, 2), .padding = 2, .activation.kind = MW_RELU2},
    {"all sizes 1", SIZES(1, 1, 1, 1), ON(1, 1), .route = route_evenly},
    {"K = E", SIZES(19, 7, 6, 6), ON(2, 9, 10), .route = route_evenly},
    {"K = 22", SIZES(19, 7, 64, 22), ON(2, 9, 10), .wide_ids = true},
    {"K = 300", SIZES(5, 3, 301, 300), ON(2, 3, 2)},
    {"7 experts on 3 ranks", .experts = 7, ON(3, 11, 12, 13), .biased = true},
    {"a rank without experts", .experts = 2, .top_k = 2, ON(3, 11, 12, 13), .biased = true},
    {"more ranks than cores", .experts = 11, ON(8, 3, 0, 9, 1, 4, 4, 20, 2)},

    {"tiny outputs", .scale = 5e-3},
    {"tiny outputs in bfloat16", .scale = 5e-3, ON(2, 9, 8), ALL_IN(MW_BFLOAT16)},
    {"saturated gates", .scale = 200},
    {"saturated GELU", .scale = 200, .activation.kind = MW_GEGLU},
    {"saturated exact GELU", .scale = 200, .activation.kind = MW_GEGLU_ERF},

    {"strided", ON(2, 9, 8), .padding = 5, .biased = true},
    {"strided, in-out", IN_OUT, .padding = 1, .biased = true, ALL_IN(MW_BFLOAT16)},
    {"transposed", .transposed = true, .biased = true, .interleaved = true},
    {"transposed, in-out", IN_OUT, .transposed = true, .padding = 3},
    {"unaligned", ON(2, 9, 8), .misalign = 1, .biased = true, .wide_ids = true},
    {"unaligned, one token", ON(1, 1), .misalign = 2, .biased = true, IN_OUT},
    {"unaligned, in-out", .misalign = 3, .biased = true, IN_OUT, ALL_IN(MW_BFLOAT16)},
    {"unaligned and strided", .misalign = 7, .padding = 1, .biased = true, ALL_IN(MW_FLOAT16)},
    {"experts and tokens beyond 2^31 elements", SIZES(37, 21, 3, 3), ON(1, 3), .biased = true,
     .route = route_evenly, .spread = 1 << 30, ALL_IN(MW_BFLOAT16)},
    {"rows beyond 2^31 elements", SIZES(37, 21, 2, 2), ON(2, 35, 2), .mapped = true,
     .padding = 1 << 26, ALL_IN(MW_BFLOAT16)},
    {"rows beyond 2^31 elements, in-out", SIZES(37, 35, 1, 1), ON(1, 9), .mapped = true,
     .padding = 1 << 26, IN_OUT, ALL_IN(MW_BFLOAT16)},
};

/* g and u have variance 1 unless they are scaled, so that many values pass each limit. */
static const moe_case forms[] = {
    {"SwiGLU", .activation.kind = MW_SWIGLU},
    {"SwiGLU with a limit", .activation = {MW_SWIGLU, .limit = 0.7F}},
    {"SwiGLU at its limit", .activation = {MW_SWIGLU, .limit = 2}, .on_grid = true},
    {"clamp after SiLU", .activation = {MW_SWIGLU_CLAMP_AFTER, .limit = 0.7F}},
    {"clamp after SiLU, at its limit", .activation = {MW_SWIGLU_CLAMP_AFTER, .limit = 2},
     .on_grid = true},
    {"gpt-oss", .activation.kind = MW_GPT_OSS, .scale = 6},
    {"gpt-oss at its limit", .activation = {MW_GPT_OSS, .limit = 2, .alpha = 0.8F},
     .on_grid = true},
    {"gpt-oss without a limit", .activation = {MW_GPT_OSS, .limit = INFINITY}, .scale = 6},
    {"GeGLU", .activation.kind = MW_GEGLU},
    {"exact GeGLU", .activation.kind = MW_GEGLU_ERF},
    {"squared ReLU", .activation.kind = MW_RELU2},
    {"soft cap", .activation = {MW_SWIGLU_SOFTCAP, .limit = 1.5F}},
    {"two soft caps", .activation = {MW_SWIGLU_SOFTCAP, .limit = 1.5F, .up_limit = 0.6F}},
};
// clang-format on

static moe_case all[MAX_CASES];
static char names[MAX_CASES][128];
static size_t count;

static void add_variant(moe_case spec)
{
    snprintf(names[count], sizeof *names, "%s: %s by %s, %s%s%s", spec.name,
             mw_dtype_name(spec.dtype), mw_dtype_name(spec.weight_dtype),
             spec.layout == MW_LAYOUT_IN_OUT ? "in-out" : "out-in",
             spec.interleaved ? ", interleaved" : "", spec.biased ? ", biased" : "");
    spec.name = names[count];
    spec.seed = count;
    all[count++] = spec;
}

/* Each form in each dtype with and without biases; layout and interleaving take turns. */
static void add_forms(void)
{
    for (size_t form = 0; form < COUNT_OF(forms); form++)
        for (int variant = 0; variant < 6; variant++) {
            moe_case spec = forms[form];
            spec.dtype = spec.weight_dtype = spec.bias_dtype = spec.gradient_dtype = variant / 2;
            spec.biased = variant % 2;
            spec.layout = (variant + variant / 2) % 2;
            spec.interleaved = (variant / 2 + form) % 2 && spec.activation.kind != MW_RELU2;
            add_variant(spec);
        }
}

/* Each pair of dtypes in each layout, for one token and for a batch on two ranks. */
static void add_dtypes(void)
{
    const moe_case batches[] = {{"a token", SIZES(75, 43, 4, 4), ON(1, 1), .route = route_evenly},
                                {"a batch", SIZES(75, 43, 3, 2), ON(2, 14, 19)}};
    for (int variant = 0; variant < 36; variant++) {
        moe_case spec = batches[variant / 18];
        spec.layout = variant / 9 % 2;
        spec.dtype = variant / 3 % 3;
        spec.weight_dtype = variant % 3;
        spec.bias_dtype = (variant + variant / 9) % 3;
        spec.routing_dtype = (variant + variant / 3) % 3;
        spec.gradient_dtype = (variant + variant / 3 + variant / 9) % 3;
        spec.biased = true;
        spec.wide_ids = variant % 2;
        add_variant(spec);
    }
}

size_t moe_cases(const moe_case **cases)
{
    count = 0;
    add_forms();
    add_dtypes();
    assert_true(count + COUNT_OF(listed) <= MAX_CASES);
    for (size_t i = 0; i < COUNT_OF(listed); i++)
        all[count++] = listed[i];
    *cases = all;
    return count;
}
