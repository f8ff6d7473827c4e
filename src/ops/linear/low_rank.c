/* Low-rank adapters beside a feed-forward network's products. Each factor is a thin product over
 * the routed rows, so no merged weight is ever formed, nor its gradient. */
#include <stdio.h>

#include "ops/linear/feed_forward.h"

typedef struct name {
    char text[48];
} name;

static name name_of(mw_ffn_part a, const char *what)
{
    name made;
    snprintf(made.text, sizeof made.text, "%s adapter %s", a == FFN_DOWN_A ? "down" : "gate_up",
             what);
    return made;
}

static mw_status add_product(mw_graph *graph, const mw_ffn *ffn, name title, mw_source in,
                             mw_condition when, mw_linear_spec spec, mw_tensor *out)
{
    mw_linear_options options = mw_ffn_options(ffn, in, (mw_source){0});
    options.common.when = when;
    spec.name = title.text;
    spec.out = *out;
    spec.precision = MW_PRECISION_FLOAT32;
    MW_TRY(mw_linear_add(graph, &spec, options));
    *out = spec.out;
    return MW_OK;
}

static mw_status add_low(mw_graph *graph, const mw_ffn *ffn, mw_ffn_part a, mw_source in,
                         mw_tensor *low)
{
    const mw_linear_spec spec = {.weight = ffn->weights[a],
                                 .scale = ffn->adapter_scales[a == FFN_DOWN_A]};
    return add_product(graph, ffn, name_of(a, "A"), in, (mw_condition){0}, spec, low);
}

mw_status mw_ffn_add_adapter(mw_graph *graph, const mw_ffn *ffn, mw_ffn_part a, mw_source in,
                             mw_tensor *low, mw_tensor *out)
{
    if (!ffn->weights[a])
        return MW_OK;
    MW_TRY(add_low(graph, ffn, a, in, low));
    /* A backward pass needs it only if it computes the pre-activation values again. */
    const mw_condition when = {.unless = ffn->pre_gradient ? ffn->saved : 0};
    return add_product(graph, ffn, name_of(a, "B"), (mw_source){*low}, when,
                       (mw_linear_spec){.weight = ffn->weights[a + 1]}, out);
}

mw_status mw_ffn_add_adapter_backward(mw_graph *graph, const mw_ffn *ffn, mw_ffn_part a,
                                      mw_source dy, mw_tensor dx, mw_condition when,
                                      mw_tensor *low_gradient)
{
    if (!ffn->weights[a])
        return MW_OK;
    mw_linear_spec spec = {.weight = ffn->weights[a + 1], .transposed = true};
    MW_TRY(
        add_product(graph, ffn, name_of(a, "back B"), dy, (mw_condition){0}, spec, low_gradient));
    spec = (mw_linear_spec){.weight = ffn->weights[a], .transposed = true, .addend = dx};
    return add_product(graph, ffn, name_of(a, "back A"), (mw_source){*low_gradient}, when, spec,
                       &dx);
}

mw_status mw_ffn_add_adapter_gradients(mw_graph *graph, const mw_ffn *ffn, mw_ffn_part a,
                                       mw_source in, mw_source dy, mw_tensor low,
                                       mw_tensor low_gradient)
{
    if (!ffn->weights[a])
        return MW_OK;
    if (!low)
        MW_TRY(add_low(graph, ffn, a, in, &low));
    MW_TRY(mw_linear_add_gradient(graph, name_of(a, "gradient of A").text, ffn->gradients[a],
                                  mw_ffn_options(ffn, (mw_source){low_gradient}, in)));
    return mw_linear_add_gradient(graph, name_of(a, "gradient of B").text, ffn->gradients[a + 1],
                                  mw_ffn_options(ffn, dy, (mw_source){low}));
}
