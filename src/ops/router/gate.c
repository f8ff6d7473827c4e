/* The gate's public calls. Each binds its arguments and runs one of two programs. */
#include <stdlib.h>

#include "base/structs.h"
#include "ops/router/layer.h"

typedef struct pass {
    mw_gate_layer layer;
    mw_dense dense;
    mw_program *program;
} pass;

struct mw_gate {
    pass forward, backward;
    int default_workers;
};

static mw_status compile(const mw_gate_options *options, bool is_backward, pass *p,
                         mw_image **image)
{
    mw_dense_builder builder;
    MW_TRY(mw_gate_read_shape(options, &p->layer.shape));
    MW_TRY(mw_dense_begin(is_backward ? "gate backward" : "gate forward", 1, &p->dense, &builder));
    mw_gate_add_tensors(&builder, is_backward, false, &p->layer);
    if (is_backward)
        mw_gate_add_backward(&builder, &p->layer, 0);
    else
        mw_gate_add_forward(&builder, &p->layer);
    return mw_compile_once(builder.graph, image);
}

mw_status mw_gate_plan(const mw_gate_options *given, int backward, mw_image **image)
{
    if (!given || !image)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "mw_gate_plan got null options or no place for the image");
    *image = NULL;
    mw_gate_options options;
    MW_TRY(mw_struct_read("mw_gate_options", given, sizeof options, &options));
    return compile(&options, backward, &(pass){0}, image);
}

static mw_status build(mw_workspace *workspace, const mw_gate_options *given, bool is_backward,
                       pass *p)
{
    mw_gate_options options;
    mw_image *image = NULL;
    MW_TRY(mw_struct_read("mw_gate_options", given, sizeof options, &options));
    MW_TRY(compile(&options, is_backward, p, &image));
    return mw_load_once(workspace, image, options.name, &p->program);
}

mw_status mw_gate_create(mw_workspace *workspace, const mw_gate_options *options, mw_gate **gate)
{
    if (!workspace || !options || !gate)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_gate_create got a null workspace, options or handle");
    *gate = NULL;
    if (mw_workspace_ranks(workspace) > 1)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "a gate needs a workspace without a group, and this one has %d ranks",
                       mw_workspace_ranks(workspace));
    mw_gate *made = calloc(1, sizeof *made);
    if (!made)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a gate");
    made->default_workers = mw_default_workers();
    mw_status status = build(workspace, options, false, &made->forward);
    if (status == MW_OK)
        status = build(workspace, options, true, &made->backward);
    if (status == MW_OK)
        *gate = made;
    else
        mw_gate_destroy(made);
    return status;
}

void mw_gate_destroy(mw_gate *gate)
{
    if (!gate)
        return;
    mw_program_destroy(gate->forward.program);
    mw_program_destroy(gate->backward.program);
    free(gate);
}

static mw_status run(const mw_gate *gate, const pass *p, mw_gate_arguments *arguments,
                     const mw_launch_options *given, unsigned flags)
{
    mw_launch_options options;
    mw_dense_cuts cuts;
    MW_TRY(mw_struct_read("mw_launch_options", given, sizeof options, &options));
    options.size = sizeof options;
    int workers = options.workers > 0 ? options.workers : gate->default_workers;
    int64_t tiles = mw_dense_cut_all(&p->dense, arguments->tokens, workers, flags,
                                     arguments->accumulating, &cuts);
    /* Waking other threads would take longer than such a launch. */
    if (tiles <= 1 && options.workers >= 0)
        options.workers = 1;
    arguments->by_port[GATE_PORTS] = mw_dense_bind_cuts(&p->dense, &cuts);
    return mw_program_run(p->program, &(mw_call){.size = sizeof(mw_call),
                                                 .arguments = arguments->by_port,
                                                 .argument_count = GATE_PORTS + 1,
                                                 .options = &options});
}

mw_status mw_gate_forward(mw_gate *gate, const mw_gate_inputs *inputs,
                          const mw_launch_options *options, const mw_gate_routing *routing)
{
    if (!gate)
        return mw_fail(MW_ERROR_ARGUMENT, "the gate is null");
    mw_gate_arguments arguments = {0};
    MW_TRY(mw_gate_bind_inputs(&gate->forward.layer, inputs, routing, &arguments));
    return run(gate, &gate->forward, &arguments, options, GATE_CHOOSES);
}

mw_status mw_gate_backward(mw_gate *gate, const mw_gate_inputs *inputs,
                           const mw_gate_routing *routing, const float *dlogits,
                           const float *dweights, const mw_launch_options *options,
                           const mw_gate_gradients *given)
{
    if (!gate || !given)
        return mw_fail(MW_ERROR_ARGUMENT, "%s is null", gate ? "gradients" : "the gate");
    const mw_gate_layer *layer = &gate->backward.layer;
    mw_gate_arguments arguments = {0};
    mw_gate_gradients gradients;
    MW_TRY(mw_struct_read("mw_gate_gradients", given, sizeof gradients, &gradients));
    MW_TRY(mw_gate_bind_inputs(layer, inputs, routing, &arguments));
    MW_TRY(mw_gate_bind_gradients(layer, &gradients, &arguments));
    mw_gate_bind_tokens(layer, GATE_DLOGITS, dlogits, MW_FLOAT32, &arguments);
    mw_gate_bind_tokens(layer, GATE_DWEIGHTS, dweights, MW_FLOAT32, &arguments);
    return run(gate, &gate->backward, &arguments, options, gradients.wanted);
}
