/* From the gate's public structs to a launch's arguments. Errors name the field at fault. */
#include "ops/router/layer.h"

#include "base/structs.h"

void mw_gate_bind_tokens(const mw_gate_layer *layer, mw_gate_port port, const void *data,
                         mw_dtype dtype, mw_gate_arguments *arguments)
{
    arguments->by_port[port] = (mw_argument){
        layer->tensors[port], {.data = (void *)data, .dtype = dtype, .rows = arguments->tokens}};
}

static mw_status bind_parameter(const mw_gate_layer *layer, mw_gate_port port, const char *name,
                                mw_dense_parameter given, mw_gate_arguments *arguments)
{
    return mw_dense_bind_parameter(name, layer->tensors[port], &given, &arguments->by_port[port]);
}

mw_status mw_gate_bind_inputs(const mw_gate_layer *layer, const mw_gate_inputs *given,
                              const mw_gate_routing *routing, mw_gate_arguments *arguments)
{
    if (!given || !routing)
        return mw_fail(MW_ERROR_ARGUMENT, "%s is null", given ? "routing" : "inputs");
    mw_gate_inputs in;
    MW_TRY(mw_struct_read("mw_gate_inputs", given, sizeof in, &in));
    MW_TRY(mw_check_count("tokens", in.tokens));
    if (in.image_mask && !in.bias_vl)
        return mw_fail(MW_ERROR_ARGUMENT, "there is an image_mask, and no bias_vl");
    arguments->tokens = in.tokens;
    arguments->dtype = in.dtype;
    MW_TRY(bind_parameter(layer, GATE_X, "x", (mw_dense_parameter){in.x, in.dtype, in.x_stride},
                          arguments));
    arguments->by_port[GATE_X].view.rows = in.tokens;
    MW_TRY(bind_parameter(layer, GATE_WEIGHT, "weight", in.weight, arguments));
    MW_TRY(bind_parameter(layer, GATE_LOGIT_BIAS, "logit_bias", in.logit_bias, arguments));
    MW_TRY(
        bind_parameter(layer, GATE_BIAS, "bias", (mw_dense_parameter){.data = in.bias}, arguments));
    MW_TRY(bind_parameter(layer, GATE_BIAS_VL, "bias_vl", (mw_dense_parameter){.data = in.bias_vl},
                          arguments));
    mw_gate_bind_tokens(layer, GATE_MASK, in.image_mask, MW_BYTE, arguments);
    mw_gate_bind_tokens(layer, GATE_LOGITS, routing->logits, MW_FLOAT32, arguments);
    mw_gate_bind_tokens(layer, GATE_WEIGHTS, routing->weights, MW_FLOAT32, arguments);
    mw_gate_bind_tokens(layer, GATE_IDS, routing->ids, MW_INT64, arguments);
    return MW_OK;
}

static mw_status bind_gradient(const mw_gate_layer *layer, mw_gate_port port, const char *name,
                               const mw_dense_gradient *given, unsigned flag,
                               mw_gate_arguments *arguments)
{
    return mw_dense_bind_gradient(name, layer->tensors[port], given, flag, &arguments->accumulating,
                                  &arguments->by_port[port]);
}

mw_status mw_gate_bind_gradients(const mw_gate_layer *layer, const mw_gate_gradients *gradients,
                                 mw_gate_arguments *arguments)
{
    unsigned wanted = gradients->wanted;
    if (wanted >= 2 * MW_GATE_WANT_LOGIT_BIAS)
        return mw_fail(MW_ERROR_ARGUMENT, "wanted is %u, which has unknown bits", wanted);
    if (wanted & MW_GATE_WANT_X && !gradients->x && arguments->tokens)
        return mw_fail(MW_ERROR_ARGUMENT, "the gradient of x is wanted, and is null");
    if (wanted & MW_GATE_WANT_X)
        mw_gate_bind_tokens(layer, GATE_X_GRADIENT, gradients->x, arguments->dtype, arguments);
    if (wanted & MW_GATE_WANT_WEIGHT)
        MW_TRY(bind_gradient(layer, GATE_WEIGHT_GRADIENT, "the gate's weight", &gradients->weight,
                             MW_GATE_WANT_WEIGHT, arguments));
    if (wanted & MW_GATE_WANT_LOGIT_BIAS)
        MW_TRY(bind_gradient(layer, GATE_LOGIT_BIAS_GRADIENT, "logit_bias", &gradients->logit_bias,
                             MW_GATE_WANT_LOGIT_BIAS, arguments));
    return MW_OK;
}
