/* The gate's public calls: a graph of one router node for each pass. */
#include "ops/linear/tiler.h"
#include "ops/router/layer.h"

struct mw_gate {
    mw_operator base;
};

static mw_status build(mw_graph *graph, const void *options, mw_variant variant, void *pass)
{
    mw_router *router = pass;
    MW_TRY(mw_gate_read_options(options, (mw_gate_shape){0}, &router->shape));
    mw_gate_add_tensors(graph, variant.is_backward, false, router);
    return variant.is_backward ? mw_router_add_backward(graph, router)
                               : mw_router_add(graph, router);
}

static const mw_operator_type type = {"gate", sizeof(mw_gate_options),
                                      offsetof(mw_gate_options, name), sizeof(mw_router),
                                      .build = build};

mw_status mw_gate_plan(const mw_gate_options *options, int backward, mw_image **image)
{
    return mw_operator_plan(&type, options, (mw_variant){0, 1, backward}, image);
}

mw_status mw_gate_create(mw_workspace *workspace, const mw_gate_options *options, mw_gate **gate)
{
    return mw_operator_create(&type, workspace, options, (void *)gate);
}

void mw_gate_destroy(mw_gate *gate)
{
    mw_operator_destroy(gate);
}

static mw_status run(const mw_gate *gate, int direction, const mw_binder *binder,
                     const mw_launch_options *given)
{
    const mw_gate_shape *shape = gate->base.passes[direction];
    mw_launch_options options;
    MW_TRY(mw_struct_read("mw_launch_options", given, sizeof options, &options));
    options.size = sizeof options;
    /* Waking other threads would take longer than such a launch. */
    if (options.workers >= 0 &&
        mw_is_one_tile(binder->tokens,
                       shape->experts * mw_max(shape->hidden, 16L * GATE_EXPERT_WORK)))
        options.workers = 1;
    return mw_program_run(gate->base.programs[direction],
                          mw_call_with(binder, &(mw_call){.options = &options}));
}

mw_status mw_gate_forward(mw_gate *gate, const mw_gate_inputs *given,
                          const mw_launch_options *options, const mw_gate_routing *routing)
{
    if (!gate)
        return mw_fail(MW_ERROR_ARGUMENT, "the gate is null");
    mw_gate_inputs inputs;
    mw_binder binder;
    mw_binder_begin(&binder);
    MW_TRY(mw_gate_bind_inputs(gate->base.passes[MW_FORWARD], given, routing, &inputs, &binder));
    return run(gate, MW_FORWARD, &binder, options);
}

mw_status mw_gate_backward(mw_gate *gate, const mw_gate_inputs *given,
                           const mw_gate_routing *routing, const float *dlogits,
                           const float *dweights, const mw_launch_options *options,
                           const mw_gate_gradients *wanted)
{
    if (!gate || !wanted)
        return mw_fail(MW_ERROR_ARGUMENT, "%s is null", gate ? "gradients" : "the gate");
    const mw_router *router = gate->base.passes[MW_BACKWARD];
    mw_gate_inputs inputs = {0};
    mw_gate_gradients gradients;
    mw_binder binder;
    mw_binder_begin(&binder);
    MW_TRY(mw_struct_read("mw_gate_gradients", wanted, sizeof gradients, &gradients));
    MW_TRY(mw_gate_bind_inputs(router, given, routing, &inputs, &binder));
    MW_TRY(mw_gate_bind_gradients(router, &gradients, inputs.dtype, &binder));
    mw_bind_tokens(&binder, router->dlogits, dlogits, MW_FLOAT32);
    mw_bind_tokens(&binder, router->dweights, dweights, MW_FLOAT32);
    return run(gate, MW_BACKWARD, &binder, options);
}
