/* The layer's public calls. Each binds its arguments and runs one of two programs. */
#include <stdlib.h>

#include "base/structs.h"
#include "ops/common.h"
#include "ops/moe/arguments.h"
#include "ops/moe/graph.h"

enum {
    FORWARD,
    BACKWARD,
    LAYER_TERMS_BYTES = 400,
    CALL_TERMS_BYTES = LAYER_TERMS_BYTES + MOE_CALL_TERMS_BYTES
};

struct mw_moe {
    mw_moe_layer layers[2];
    mw_program *programs[2];
    char terms[LAYER_TERMS_BYTES];
};

static mw_status compile(mw_moe_layer *layer, mw_image **image)
{
    const mw_kernels *kernels = NULL;
    mw_graph *graph = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    MW_TRY(mw_graph_create(layer->is_backward ? "moe backward" : "moe forward", layer->shape.ranks,
                           &graph));
    mw_moe_add_tensors(graph, layer);
    mw_moe_add_stages(graph, kernels, layer);
    return mw_compile_once(graph, image);
}

mw_status mw_moe_plan(const mw_moe_options *given, int rank, int ranks, int backward,
                      mw_image **image)
{
    if (!given || !image)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_moe_plan got null options or no place for the image");
    *image = NULL;
    mw_moe_options options;
    mw_moe_layer layer = {.is_backward = backward != 0};
    MW_TRY(mw_struct_read("mw_moe_options", given, sizeof options, &options));
    MW_TRY(mw_moe_read_shape(&options, rank, ranks, &layer.shape));
    return compile(&layer, image);
}

static mw_status build(mw_workspace *workspace, mw_moe_layer *layer, const char *name,
                       mw_program **program)
{
    mw_image *image = NULL;
    MW_TRY(compile(layer, &image));
    return mw_load_once(workspace, image, name, program);
}

mw_status mw_moe_create(mw_workspace *workspace, const mw_moe_options *given, mw_moe **moe)
{
    if (!workspace || !given || !moe)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_moe_create got a null workspace, options or handle");
    *moe = NULL;
    mw_moe_options options;
    mw_moe_shape shape;
    MW_TRY(mw_struct_read("mw_moe_options", given, sizeof options, &options));
    MW_TRY(mw_moe_read_shape(&options, mw_workspace_rank(workspace), mw_workspace_ranks(workspace),
                             &shape));
    mw_moe *made = calloc(1, sizeof *made);
    if (!made)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for an MoE layer");
    mw_moe_write_terms(options.name, &shape, made->terms, sizeof made->terms);
    mw_status status = MW_OK;
    for (int direction = FORWARD; direction <= BACKWARD && status == MW_OK; direction++) {
        made->layers[direction].shape = shape;
        made->layers[direction].is_backward = direction;
        made->layers[direction].is_on_gpu = mw_workspace_device(workspace) >= 0;
        status =
            build(workspace, &made->layers[direction], options.name, &made->programs[direction]);
    }
    if (status == MW_OK)
        *moe = made;
    else
        mw_moe_destroy(made);
    return status;
}

void mw_moe_destroy(mw_moe *moe)
{
    if (!moe)
        return;
    mw_program_destroy(moe->programs[FORWARD]);
    mw_program_destroy(moe->programs[BACKWARD]);
    free(moe);
}

static mw_status reserve(mw_moe *moe, int direction, int64_t tokens, bool keeps)
{
    return mw_moe_reserve_program(&moe->layers[direction], moe->programs[direction], moe->terms,
                                  tokens, keeps, NULL);
}

mw_status mw_moe_reserve(mw_moe *moe, int64_t tokens, int training)
{
    if (!moe)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE layer is null");
    MW_TRY(reserve(moe, FORWARD, tokens, training != 0));
    return training ? reserve(moe, BACKWARD, tokens, false) : MW_OK;
}

static mw_status bind_inputs(const mw_moe_layer *layer, const mw_moe_inputs *given,
                             mw_moe_inputs *inputs, mw_moe_arguments *arguments)
{
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "inputs is null");
    MW_TRY(mw_struct_read("mw_moe_inputs", given, sizeof *inputs, inputs));
    return mw_moe_bind_inputs(layer, inputs, arguments);
}

/* `call` has the options, the place for saved values and any refusal. */
static mw_status run(mw_moe *moe, int direction, const mw_moe_arguments *arguments,
                     const mw_moe_saved *saved, mw_call call)
{
    char terms[CALL_TERMS_BYTES];
    if (moe->layers[direction].shape.ranks > 1) {
        mw_moe_write_call_terms(&moe->layers[direction], moe->terms, arguments, saved, terms);
        call.terms = terms;
    }
    call.size = sizeof call;
    call.arguments = arguments->by_port;
    call.argument_count = sizeof arguments->by_port / sizeof *arguments->by_port;
    return mw_program_run(moe->programs[direction], &call);
}

mw_status mw_moe_forward(mw_moe *moe, const mw_moe_inputs *given, const mw_launch_options *options,
                         void *y, mw_moe_saved **saved)
{
    if (!moe)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE layer is null");
    const mw_moe_layer *layer = &moe->layers[FORWARD];
    mw_moe_inputs inputs = {0};
    mw_moe_arguments arguments = {0};
    mw_status refusal = bind_inputs(layer, given, &inputs, &arguments);
    mw_moe_bind_tokens(layer, MOE_SUM, y, arguments.dtype, &arguments);
    if (!inputs.recompute)
        arguments.by_port[MOE_SAVED].tensor = layer->tensors[MOE_SAVED];
    mw_call call = {
        .options = options, .saved = saved, .saved_tag = arguments.tokens, .refusal = refusal};
    return run(moe, FORWARD, &arguments, NULL, call);
}

static mw_status bind_backward(const mw_moe *moe, const mw_moe_saved *saved,
                               const mw_moe_gradients *given, mw_moe_arguments *arguments)
{
    const mw_moe_layer *layer = &moe->layers[BACKWARD];
    MW_TRY(
        mw_moe_bind_saved(layer, &moe->layers[FORWARD], moe->programs[FORWARD], saved, arguments));
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "gradients is null");
    mw_moe_gradients gradients;
    MW_TRY(mw_struct_read("mw_moe_gradients", given, sizeof gradients, &gradients));
    return mw_moe_bind_gradients(layer, &gradients, arguments);
}

mw_status mw_moe_backward(mw_moe *moe, const mw_moe_inputs *given, const mw_moe_saved *saved,
                          const void *dy, const mw_launch_options *options,
                          const mw_moe_gradients *gradients)
{
    if (!moe)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE layer is null");
    const mw_moe_layer *layer = &moe->layers[BACKWARD];
    mw_moe_inputs inputs;
    mw_moe_arguments arguments = {0};
    mw_status refusal = bind_inputs(layer, given, &inputs, &arguments);
    mw_moe_bind_tokens(layer, MOE_DY, dy, arguments.dtype, &arguments);
    if (refusal == MW_OK)
        refusal = bind_backward(moe, saved, gradients, &arguments);
    return run(moe, BACKWARD, &arguments, saved, (mw_call){.options = options, .refusal = refusal});
}

void mw_moe_saved_release(mw_moe_saved *saved)
{
    mw_saved_release(saved);
}
