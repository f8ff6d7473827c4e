/* From the gate's public structs to tensors and arguments. Errors name the field at fault. */
#include "ops/router/layer.h"

static mw_tensor add_optional(mw_graph *graph, const char *name, mw_tensor_spec spec)
{
    return mw_node_tensor(graph, name, mw_optional(spec));
}

static void add_forward_tensors(mw_graph *graph, mw_router *router)
{
    mw_router_spec *ports = &router->ports;
    mw_tensor_spec vector = mw_matrix(MW_ROLE_INPUT, 1, router->shape.experts);
    ports->logit_bias = add_optional(graph, "logit_bias", vector);
    ports->bias = add_optional(graph, "bias", vector);
    ports->bias_vl = add_optional(graph, "bias_vl", vector);
    ports->image_mask =
        add_optional(graph, "image_mask", mw_like(ports->x, MW_ROLE_INPUT, MW_BYTE, 1));
}

static void add_backward_tensors(mw_graph *graph, bool is_inner, mw_router *router)
{
    const mw_gate_shape *shape = &router->shape;
    mw_tensor x = router->ports.x;
    router->dlogits =
        add_optional(graph, "dlogits", mw_like(x, MW_ROLE_INPUT, MW_FLOAT32, shape->experts));
    router->dweights = add_optional(
        graph, "dweights",
        mw_like(x, is_inner ? MW_ROLE_SCRATCH : MW_ROLE_INPUT, MW_FLOAT32, shape->top_k));
    if (is_inner)
        router->given_gradient = add_optional(graph, "given weights gradient",
                                              mw_like(x, MW_ROLE_OUTPUT, MW_FLOAT32, shape->top_k));
    router->x_gradient =
        add_optional(graph, "x gradient", mw_like(x, MW_ROLE_OUTPUT, MW_ANY_DTYPE, shape->hidden));
    router->weight_gradient = add_optional(
        graph, "gate weight gradient", mw_matrix(MW_ROLE_GRADIENT, shape->experts, shape->hidden));
    router->logit_bias_gradient =
        add_optional(graph, "logit_bias gradient", mw_matrix(MW_ROLE_GRADIENT, 1, shape->experts));
}

void mw_gate_add_tensors(mw_graph *graph, bool is_backward, bool is_inner, mw_router *router)
{
    const mw_gate_shape *shape = &router->shape;
    mw_router_spec *ports = &router->ports;
    mw_role role = is_backward ? MW_ROLE_INPUT : MW_ROLE_OUTPUT;
    mw_tensor x = ports->x = mw_node_tensor(graph, "x", mw_matrix(MW_ROLE_INPUT, 0, shape->hidden));
    ports->weight = mw_node_tensor(graph, "gate weight",
                                   mw_matrix(MW_ROLE_WEIGHT, shape->experts, shape->hidden));
    ports->logits = mw_node_tensor(graph, "logits", mw_like(x, role, MW_FLOAT32, shape->experts));
    ports->ids = mw_node_tensor(graph, "ids", mw_like(x, role, MW_INT64, shape->top_k));
    if (!is_backward || is_inner)
        ports->weights =
            mw_node_tensor(graph, "weights", mw_like(x, role, MW_FLOAT32, shape->top_k));
    if (is_backward)
        add_backward_tensors(graph, is_inner, router);
    else
        add_forward_tensors(graph, router);
}

void mw_bind_dense(mw_binder *binder, mw_tensor tensor, const mw_dense_parameter *given)
{
    if (given->data)
        mw_bind_view(binder, tensor,
                     (mw_view){(void *)given->data, given->dtype, .stride = given->stride});
}

mw_status mw_bind_dense_gradient(mw_binder *binder, const char *name, mw_tensor tensor,
                                 const mw_dense_gradient *given)
{
    if (!tensor || !given->data)
        return mw_fail(MW_ERROR_ARGUMENT, "the gradient of %s is wanted, and %s", name,
                       tensor ? "is null" : "there is no such parameter");
    mw_bind_weight(binder, tensor, &(mw_weight){given->data, given->dtype}, given->accumulate);
    return MW_OK;
}

mw_status mw_gate_bind_inputs(const mw_router *router, const mw_gate_inputs *given,
                              const mw_gate_routing *routing, mw_gate_inputs *in, mw_binder *binder)
{
    const mw_router_spec *ports = &router->ports;
    if (!given || !routing)
        return mw_fail(MW_ERROR_ARGUMENT, "%s is null", given ? "routing" : "inputs");
    MW_TRY(mw_struct_read("mw_gate_inputs", given, sizeof *in, in));
    MW_TRY(mw_check_count("tokens", in->tokens));
    MW_TRY(mw_check_float("x", in->dtype));
    if (in->image_mask && !in->bias_vl)
        return mw_fail(MW_ERROR_ARGUMENT, "there is an image_mask, and no bias_vl");
    binder->tokens = in->tokens;
    mw_bind_view(binder, ports->x,
                 (mw_view){(void *)in->x, in->dtype, in->tokens, .stride = in->x_stride});
    mw_bind_dense(binder, ports->weight, &in->weight);
    mw_bind_dense(binder, ports->logit_bias, &in->logit_bias);
    mw_bind_dense(binder, ports->bias, &(mw_dense_parameter){in->bias});
    mw_bind_dense(binder, ports->bias_vl, &(mw_dense_parameter){in->bias_vl});
    mw_bind_dense(binder, ports->image_mask, &(mw_dense_parameter){in->image_mask, MW_BYTE});
    mw_bind_tokens(binder, ports->logits, routing->logits, MW_FLOAT32);
    mw_bind_tokens(binder, ports->weights, routing->weights, MW_FLOAT32);
    mw_bind_tokens(binder, ports->ids, routing->ids, MW_INT64);
    return MW_OK;
}

mw_status mw_gate_bind_gradients(const mw_router *router, const mw_gate_gradients *gradients,
                                 mw_dtype dtype, mw_binder *binder)
{
    unsigned wanted = gradients->wanted;
    if (wanted >= 2 * MW_GATE_WANT_LOGIT_BIAS)
        return mw_fail(MW_ERROR_ARGUMENT, "wanted is %u, which has unknown bits", wanted);
    if (wanted & MW_GATE_WANT_X && !gradients->x && binder->tokens)
        return mw_fail(MW_ERROR_ARGUMENT, "the gradient of x is wanted, and is null");
    if (wanted & MW_GATE_WANT_X)
        mw_bind_tokens(binder, router->x_gradient, gradients->x, dtype);
    if (wanted & MW_GATE_WANT_WEIGHT)
        MW_TRY(mw_bind_dense_gradient(binder, "the gate's weight", router->weight_gradient,
                                      &gradients->weight));
    if (wanted & MW_GATE_WANT_LOGIT_BIAS)
        MW_TRY(mw_bind_dense_gradient(binder, "logit_bias", router->logit_bias_gradient,
                                      &gradients->logit_bias));
    return MW_OK;
}
