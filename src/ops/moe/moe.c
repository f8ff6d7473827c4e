/* The layer's public calls: a graph of one experts node for each pass. */
#include "ops/moe/arguments.h"

struct mw_moe {
    mw_operator base;
};

static mw_status build(mw_graph *graph, const void *options, mw_variant variant, void *pass)
{
    mw_stage senders[MOE_SENDERS];
    MW_TRY(mw_moe_begin_pass(options, variant, 0, pass));
    mw_moe_add_callers(graph, pass);
    mw_moe_add_routing(graph, pass, senders);
    return mw_moe_add_experts(graph, pass, senders);
}

static const mw_operator_type type = {"moe",
                                      sizeof(mw_moe_options),
                                      offsetof(mw_moe_options, name),
                                      sizeof(mw_moe_pass),
                                      .is_collective = true,
                                      .build = build};

mw_status mw_moe_plan(const mw_moe_options *options, int rank, int ranks, int backward,
                      mw_image **image)
{
    return mw_operator_plan(&type, options, (mw_variant){rank, ranks, backward}, image);
}

mw_status mw_moe_create(mw_workspace *workspace, const mw_moe_options *options, mw_moe **moe)
{
    return mw_operator_create(&type, workspace, options, (void *)moe);
}

void mw_moe_destroy(mw_moe *moe)
{
    mw_operator_destroy(moe);
}

mw_status mw_moe_reserve(mw_moe *moe, int64_t tokens, int training)
{
    if (!moe)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE layer is null");
    return mw_moe_reserve_passes(&moe->base, tokens, training, NULL);
}

static mw_status bind_inputs(const mw_moe_layer *layer, const mw_moe_inputs *given,
                             mw_moe_call *call)
{
    const mw_moe_inputs *in = &call->inputs;
    mw_binder *binder = &call->binder;
    mw_moe_call_begin(call);
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "inputs is null");
    MW_TRY(mw_struct_read("mw_moe_inputs", given, sizeof *in, &call->inputs));
    MW_TRY(mw_check_count("tokens", in->tokens));
    MW_TRY(mw_check_count("x_stride", in->x_stride));
    if (in->tokens && in->ids_dtype != MW_INT32 && in->ids_dtype != MW_INT64)
        return mw_fail(MW_ERROR_ARGUMENT, "ids_dtype is %s; it must be int32 or int64",
                       mw_dtype_name(in->ids_dtype));
    MW_TRY(mw_check_float("dtype", in->dtype));
    MW_TRY(mw_check_float("routing_dtype", in->routing_dtype));
    binder->tokens = in->tokens;
    mw_bind_view(binder, layer->tensors[MOE_X],
                 (mw_view){(void *)in->x, in->dtype, in->tokens, .stride = in->x_stride});
    mw_bind_tokens(binder, layer->tensors[MOE_IDS], in->ids, in->ids_dtype);
    mw_bind_tokens(binder, layer->tensors[MOE_ROUTING], in->routing_weights, in->routing_dtype);
    return mw_moe_bind_weights(layer, call);
}

mw_status mw_moe_forward(mw_moe *moe, const mw_moe_inputs *inputs, const mw_launch_options *options,
                         void *y, mw_moe_saved **saved)
{
    if (!moe)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE layer is null");
    const mw_moe_pass *pass = moe->base.passes[MW_FORWARD];
    mw_moe_call call;
    mw_status refusal = bind_inputs(&pass->layer, inputs, &call);
    if (refusal == MW_OK && !saved && call.inputs.x && y)
        refusal = mw_moe_check_later_ids(pass, &call.inputs);
    mw_bind_tokens(&call.binder, pass->layer.tensors[MOE_SUM], y, call.inputs.dtype);
    return mw_moe_run(&moe->base, MW_FORWARD, &call,
                      (mw_call){.options = options, .saved = saved, .refusal = refusal});
}

static mw_status bind_token_gradient(mw_binder *binder, const char *name, mw_tensor tensor,
                                     void *data, mw_dtype dtype)
{
    if (!data && binder->tokens)
        return mw_fail(MW_ERROR_ARGUMENT, "the gradient of %s is wanted, and is null", name);
    mw_bind_tokens(binder, tensor, data, dtype);
    return MW_OK;
}

static mw_status bind_gradients(const mw_moe_layer *layer, const mw_moe_gradients *given,
                                mw_moe_call *call)
{
    mw_moe_gradients gradients;
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "gradients is null");
    MW_TRY(mw_struct_read("mw_moe_gradients", given, sizeof gradients, &gradients));
    MW_TRY(mw_moe_bind_gradients(layer, &gradients, call));
    if (gradients.wanted & MW_MOE_WANT_X)
        MW_TRY(bind_token_gradient(&call->binder, "x", layer->tensors[MOE_SUM], gradients.x,
                                   call->inputs.dtype));
    if (gradients.wanted & MW_MOE_WANT_ROUTING_WEIGHTS)
        MW_TRY(bind_token_gradient(&call->binder, "routing_weights",
                                   layer->tensors[MOE_ROUTING_GRADIENT], gradients.routing_weights,
                                   call->inputs.routing_dtype));
    return MW_OK;
}

mw_status mw_moe_backward(mw_moe *moe, const mw_moe_inputs *inputs, const mw_moe_saved *saved,
                          const void *dy, const mw_launch_options *options,
                          const mw_moe_gradients *gradients)
{
    if (!moe)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE layer is null");
    const mw_moe_layer *layer = moe->base.passes[MW_BACKWARD];
    mw_moe_call call;
    mw_status refusal = bind_inputs(layer, inputs, &call);
    mw_bind_tokens(&call.binder, layer->tensors[MOE_DY], dy, call.inputs.dtype);
    if (refusal == MW_OK)
        refusal = mw_moe_bind_saved(&moe->base, saved, &call);
    if (refusal == MW_OK)
        refusal = bind_gradients(layer, gradients, &call);
    return mw_moe_run(&moe->base, MW_BACKWARD, &call,
                      (mw_call){.options = options, .refusal = refusal});
}

void mw_moe_saved_release(mw_moe_saved *saved)
{
    mw_saved_release(saved);
}
