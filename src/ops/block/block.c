/* The block's public calls. Each binds its three nodes' arguments and runs one of two programs. */
#include "ops/block/graph.h"

enum {
    GATE_BITS = MW_BLOCK_WANT_X | MW_BLOCK_WANT_GATE_WEIGHT | MW_BLOCK_WANT_LOGIT_BIAS,
    EXPERT_BITS = MW_BLOCK_WANT_SHARED_GATE_PROJ - MW_BLOCK_WANT_GATE_UP
};

_Static_assert(GATE_BITS == (MW_GATE_WANT_X | MW_GATE_WANT_WEIGHT | MW_GATE_WANT_LOGIT_BIAS),
               "the gate takes the block's bits as they are");

struct mw_block {
    mw_operator base;
};

static const mw_operator_type type = {"block",
                                      sizeof(mw_block_options),
                                      offsetof(mw_block_options, name),
                                      sizeof(mw_block_pass),
                                      .is_collective = true,
                                      .build = mw_block_build};

mw_status mw_block_plan(const mw_block_options *options, int rank, int ranks, int backward,
                        mw_image **image)
{
    return mw_operator_plan(&type, options, (mw_variant){rank, ranks, backward}, image);
}

mw_status mw_block_create(mw_workspace *workspace, const mw_block_options *options,
                          mw_block **block)
{
    return mw_operator_create(&type, workspace, options, (void *)block);
}

void mw_block_destroy(mw_block *block)
{
    mw_operator_destroy(block);
}

static void bind_shapes(const void *memory, bool keeps, mw_binder *binder)
{
    const mw_block_pass *pass = memory;
    mw_bind_view(binder, keeps ? pass->saved : 0, (mw_view){0});
    mw_bind_tokens(binder, pass->router.ports.logits, NULL, MW_FLOAT32);
    mw_bind_tokens(binder, pass->router.dweights, NULL, MW_FLOAT32);
}

mw_status mw_block_reserve(mw_block *block, int64_t tokens, int training)
{
    if (!block)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE block is null");
    return mw_moe_reserve_passes(&block->base, tokens, training, bind_shapes);
}

static mw_status bind_inputs(const mw_block_pass *pass, const mw_gate_inputs *given_inputs,
                             const mw_block_experts *given, const mw_gate_routing *routing,
                             mw_moe_call *call)
{
    mw_gate_inputs inputs = {0};
    mw_block_experts experts;
    mw_moe_call_begin(call);
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "experts is null");
    MW_TRY(mw_struct_read("mw_block_experts", given, sizeof experts, &experts));
    MW_TRY(mw_gate_bind_inputs(&pass->router, given_inputs, routing, &inputs, &call->binder));
    call->inputs = (mw_moe_inputs){.tokens = inputs.tokens,
                                   .ids = experts.routing_given ? routing->ids : NULL,
                                   .dtype = inputs.dtype,
                                   .ids_dtype = MW_INT64,
                                   .layout = experts.layout,
                                   .gate_up = experts.gate_up,
                                   .down = experts.down,
                                   .gate_up_bias = experts.gate_up_bias,
                                   .down_bias = experts.down_bias,
                                   .recompute = experts.recompute};
    MW_TRY(mw_moe_bind_weights(&pass->routed.layer, call));
    if (experts.routing_given)
        mw_bind_view(&call->binder, pass->router.is_given, (mw_view){0});
    if (!pass->routed.layer.is_backward && !experts.recompute)
        mw_bind_view(&call->binder, pass->saved, (mw_view){0});

    const mw_dense_parameter *shared[] = {&experts.shared_gate_proj, &experts.shared_up_proj,
                                          &experts.shared_down_proj, &experts.shared_gate};
    for (int part = 0; part < SHARED_PARTS; part++) {
        if (shared[part]->data && !pass->weights[part])
            return mw_fail(MW_ERROR_ARGUMENT, "%s is given, but the block's options have none",
                           mw_shared_names[part]);
        mw_bind_dense(&call->binder, pass->weights[part], shared[part]);
    }
    return MW_OK;
}

static mw_status bind_gate_gradients(const mw_block_pass *pass, const mw_block_gradients *g,
                                     bool is_routing_given, mw_moe_call *call)
{
    mw_gate_gradients gate = {0, g->wanted & GATE_BITS, g->x, g->gate_weight, g->logit_bias};
    MW_TRY(mw_gate_bind_gradients(&pass->router, &gate, call->inputs.dtype, &call->binder));
    if (g->routing_weights && !is_routing_given)
        return mw_fail(MW_ERROR_ARGUMENT, "routing_weights has a gradient only with routing_given");
    if (!g->routing_weights && is_routing_given && gate.wanted && call->binder.tokens)
        return mw_fail(MW_ERROR_ARGUMENT, "with routing_given, the gradients of x and of the gate "
                                          "need that of routing_weights, which is null");
    if (g->routing_weights)
        mw_bind_tokens(&call->binder, pass->router.given_gradient, g->routing_weights, MW_FLOAT32);
    /* These two go from the experts to the router, through the workspace. */
    if (g->wanted & MW_BLOCK_WANT_X) {
        call->wanted |= MW_MOE_WANT_X;
        mw_bind_tokens(&call->binder, pass->router.addend, NULL, MW_FLOAT32);
    }
    if (gate.wanted || g->routing_weights) {
        call->wanted |= MW_MOE_WANT_ROUTING_WEIGHTS;
        mw_bind_tokens(&call->binder, pass->router.dweights, NULL, MW_FLOAT32);
    }
    return MW_OK;
}

static mw_status bind_gradients(const mw_block_pass *pass, const mw_block_gradients *given,
                                bool is_routing_given, mw_moe_call *call)
{
    mw_block_gradients g;
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "gradients is null");
    MW_TRY(mw_struct_read("mw_block_gradients", given, sizeof g, &g));
    if (g.wanted >= 2 * MW_BLOCK_WANT_SHARED_GATE)
        return mw_fail(MW_ERROR_ARGUMENT, "wanted is %u, which has unknown bits", g.wanted);
    mw_moe_gradients routed = {.wanted = (g.wanted & EXPERT_BITS) / MW_BLOCK_WANT_GATE_UP *
                                         MW_MOE_WANT_GATE_UP,
                               .gate_up = g.gate_up,
                               .down = g.down,
                               .gate_up_bias = g.gate_up_bias,
                               .down_bias = g.down_bias};
    MW_TRY(mw_moe_bind_gradients(&pass->routed.layer, &routed, call));
    MW_TRY(bind_gate_gradients(pass, &g, is_routing_given, call));

    const mw_dense_gradient *shared[] = {&g.shared_gate_proj, &g.shared_up_proj,
                                         &g.shared_down_proj, &g.shared_gate};
    for (int part = 0; part < SHARED_PARTS; part++)
        if (g.wanted & (unsigned)MW_BLOCK_WANT_SHARED_GATE_PROJ << part)
            MW_TRY(mw_bind_dense_gradient(&call->binder, mw_shared_names[part],
                                          pass->gradients[part], shared[part]));
    return MW_OK;
}

mw_status mw_block_forward(mw_block *block, const mw_gate_inputs *inputs,
                           const mw_block_experts *experts, const mw_launch_options *options,
                           void *y, const mw_gate_routing *routing, mw_saved **saved)
{
    if (!block)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE block is null");
    const mw_block_pass *pass = block->base.passes[MW_FORWARD];
    mw_moe_call call;
    mw_status refusal = bind_inputs(pass, inputs, experts, routing, &call);
    if (refusal == MW_OK && !saved)
        refusal = mw_moe_check_later_ids(&pass->routed, &call.inputs);
    mw_bind_tokens(&call.binder, pass->routed.layer.tensors[MOE_SUM], y, call.inputs.dtype);
    return mw_moe_run(&block->base, MW_FORWARD, &call,
                      (mw_call){.options = options, .saved = saved, .refusal = refusal});
}

mw_status mw_block_backward(mw_block *block, const mw_gate_inputs *inputs,
                            const mw_block_experts *experts, const mw_gate_routing *routing,
                            const mw_saved *saved, const void *dy, const float *dlogits,
                            const mw_launch_options *options, const mw_block_gradients *gradients)
{
    if (!block)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE block is null");
    const mw_block_pass *forward = block->base.passes[MW_FORWARD];
    const mw_block_pass *pass = block->base.passes[MW_BACKWARD];
    mw_moe_call call;
    mw_status refusal = bind_inputs(pass, inputs, experts, routing, &call);
    mw_bind_tokens(&call.binder, pass->routed.layer.tensors[MOE_DY], dy, call.inputs.dtype);
    mw_bind_tokens(&call.binder, pass->router.dlogits, dlogits, MW_FLOAT32);
    if (refusal == MW_OK)
        refusal = mw_moe_bind_saved(&block->base, saved, &call);
    if (refusal == MW_OK) {
        mw_bind_view(&call.binder, pass->saved, mw_saved_view(saved, forward->saved));
        refusal = bind_gradients(pass, gradients, experts->routing_given, &call);
    }
    return mw_moe_run(&block->base, MW_BACKWARD, &call,
                      (mw_call){.options = options, .refusal = refusal});
}
