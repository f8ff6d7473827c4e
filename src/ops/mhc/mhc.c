/* The boundary's public calls. Each binds its arguments and runs one of two programs. */
#include "megaweave/mhc.h"

#include <math.h>
#include <stdlib.h>

#include "base/structs.h"
#include "ops/common.h"
#include "ops/mhc/boundary.h"

enum {
    FORWARD,
    BACKWARD,
    /* No product of the sizes in a shape can overflow. */
    MAX_HIDDEN = 1 << 28,
    /* Each round takes scratch. */
    MAX_ROUNDS = 1 << 16
};

struct mw_mhc {
    mw_mhc_boundary boundaries[2];
    mw_program *programs[2];
};

static mw_status read_count(const char *name, int64_t value, int64_t fallback, int most,
                            int64_t *to)
{
    *to = value ? value : fallback;
    return mw_check_range(name, *to, 1, most);
}

static mw_status read_epsilon(const char *name, float value, float *to)
{
    *to = value == 0 ? 1e-6F : value;
    if (!(*to > 0) || isinf(*to))
        return mw_fail(MW_ERROR_ARGUMENT, "%s is %g; it must be positive and finite", name, value);
    return MW_OK;
}

static mw_status read_shape(const mw_mhc_options *options, mw_mhc_shape *shape)
{
    *shape = (mw_mhc_shape){.unshifted = options->unshifted != 0, .last = options->last != 0};
    MW_TRY(read_count("hidden_size", options->hidden_size, 0, MAX_HIDDEN, &shape->hidden));
    MW_TRY(read_count("streams", options->streams, 4, MHC_MAX_STREAMS, &shape->streams));
    MW_TRY(read_count("sinkhorn_rounds", options->sinkhorn_rounds, 20, MAX_ROUNDS, &shape->rounds));
    MW_TRY(read_epsilon("epsilon", options->epsilon, &shape->epsilon));
    MW_TRY(read_epsilon("norm_epsilon", options->norm_epsilon, &shape->norm_epsilon));
    shape->logits = shape->streams * (shape->last ? shape->unshifted : 2 + shape->streams);
    return MW_OK;
}

static mw_status compile(const mw_mhc_options *options, bool backward, mw_mhc_boundary *boundary,
                         mw_image **image)
{
    const mw_kernels *kernels = NULL;
    mw_graph *graph = NULL;
    MW_TRY(read_shape(options, &boundary->shape));
    MW_TRY(mw_kernels_get(&kernels));
    MW_TRY(mw_graph_create(backward ? "mhc backward" : "mhc forward", 1, &graph));
    mw_mhc_build(graph, kernels, backward, boundary);
    return mw_compile_once(graph, image);
}

mw_status mw_mhc_plan(const mw_mhc_options *given, int backward, mw_image **image)
{
    if (!given || !image)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_mhc_plan got null options or no place for the image");
    *image = NULL;
    mw_mhc_options options;
    MW_TRY(mw_struct_read("mw_mhc_options", given, sizeof options, &options));
    return compile(&options, backward != 0, &(mw_mhc_boundary){0}, image);
}

static mw_status build(mw_workspace *workspace, const mw_mhc_options *given, mw_mhc *mhc)
{
    mw_mhc_options options;
    MW_TRY(mw_struct_read("mw_mhc_options", given, sizeof options, &options));
    for (int direction = FORWARD; direction <= BACKWARD; direction++) {
        mw_image *image = NULL;
        MW_TRY(compile(&options, direction, &mhc->boundaries[direction], &image));
        MW_TRY(mw_load_once(workspace, image, options.name, &mhc->programs[direction]));
    }
    return MW_OK;
}

mw_status mw_mhc_create(mw_workspace *workspace, const mw_mhc_options *options, mw_mhc **mhc)
{
    if (!workspace || !options || !mhc)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_mhc_create got a null workspace, options or handle");
    *mhc = NULL;
    if (mw_workspace_ranks(workspace) > 1)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "the workspace is for %d ranks; mHC needs one that was made without a group",
                       mw_workspace_ranks(workspace));
    mw_mhc *made = calloc(1, sizeof *made);
    if (!made)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for an mHC boundary");
    mw_status status = build(workspace, options, made);
    if (status == MW_OK)
        *mhc = made;
    else
        mw_mhc_destroy(made);
    return status;
}

void mw_mhc_destroy(mw_mhc *mhc)
{
    if (!mhc)
        return;
    for (int direction = FORWARD; direction <= BACKWARD; direction++)
        mw_program_destroy(mhc->programs[direction]);
    free(mhc);
}

/* One call's arguments. Those for ports that the graph lacks are skipped. */
typedef struct binding {
    const mw_mhc_boundary *boundary;
    mw_mhc_inputs inputs;
    mw_argument by_port[MHC_PORTS];
} binding;

static void bind(binding *b, mw_mhc_port port, const void *data, mw_dtype dtype)
{
    b->by_port[port] =
        (mw_argument){b->boundary->tensors[port], {.data = (void *)data, .dtype = dtype}};
}

static mw_status bind_state(binding *b)
{
    static const char *const names[] = {"residual", "pre", "post", "mix"};
    const mw_mhc_inputs *inputs = &b->inputs;
    const void *state[] = {inputs->residual, inputs->pre, inputs->post, inputs->mix};
    for (mw_mhc_port port = MHC_X; port <= MHC_MIX; port++) {
        const bool is_read = port != MHC_PRE || !b->boundary->shape.unshifted;
        if (is_read && inputs->tokens && !state[port - MHC_X])
            return mw_fail(MW_ERROR_ARGUMENT, "%s is null, and `first` is not set",
                           names[port - MHC_X]);
        bind(b, port, state[port - MHC_X], port == MHC_X ? inputs->dtype : MW_FLOAT32);
    }
    return MW_OK;
}

static mw_status bind_inputs(binding *b, const mw_mhc_inputs *given)
{
    static const char *const names[] = {"phi's dtype", "alpha's dtype", "bias's dtype",
                                        "norm_weight's dtype"};
    mw_mhc_inputs *inputs = &b->inputs;
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "inputs is null");
    MW_TRY(mw_struct_read("mw_mhc_inputs", given, sizeof *inputs, inputs));
    MW_TRY(mw_check_count("tokens", inputs->tokens));
    MW_TRY(mw_check_float("dtype", inputs->dtype));
    bind(b, MHC_Y, inputs->block_output, inputs->dtype);
    b->by_port[MHC_Y].view.rows = inputs->tokens;
    const mw_mhc_parameter parameters[] = {inputs->phi, inputs->alpha, inputs->bias,
                                           inputs->norm_weight};
    for (int i = 0; i <= MHC_GAMMA - MHC_PHI; i++) {
        if (parameters[i].data && b->boundary->tensors[MHC_PHI + i])
            MW_TRY(mw_check_float(names[i], parameters[i].dtype));
        bind(b, MHC_PHI + i, parameters[i].data, parameters[i].dtype);
    }
    return inputs->first ? MW_OK : bind_state(b);
}

/* The outputs from port MHC_R on, or their gradients from MHC_D_R on. */
static mw_status bind_outputs(binding *b, const char *name, const mw_mhc_outputs *given,
                              mw_mhc_port first)
{
    mw_mhc_outputs outputs;
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "%s is null", name);
    MW_TRY(mw_struct_read("mw_mhc_outputs", given, sizeof outputs, &outputs));
    bind(b, first, outputs.residual, b->inputs.dtype);
    bind(b, first + 1, outputs.pre, MW_FLOAT32);
    bind(b, first + 2, outputs.post, MW_FLOAT32);
    bind(b, first + 3, outputs.mix, MW_FLOAT32);
    bind(b, first + 4, outputs.block_input, b->inputs.dtype);
    if (first == MHC_R)
        bind(b, MHC_SAVED, outputs.saved, MW_FLOAT32);
    return MW_OK;
}

static mw_status bind_gradients(binding *b, const mw_mhc_gradients *given)
{
    mw_mhc_gradients g;
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "gradients is null");
    MW_TRY(mw_struct_read("mw_mhc_gradients", given, sizeof g, &g));
    if (g.norm_weight && !b->inputs.norm_weight.data)
        return mw_fail(MW_ERROR_ARGUMENT, "the gradient of norm_weight is wanted, and it is null");
    const void *places[] = {g.block_output, g.residual, g.pre,  g.post,       g.mix,
                            g.phi,          g.alpha,    g.bias, g.norm_weight};
    for (int i = 0; i < MHC_D_Y - MHC_Y; i++)
        if (b->by_port[MHC_Y + i].tensor)
            bind(b, MHC_D_Y + i, places[i], b->by_port[MHC_Y + i].view.dtype);
    return MW_OK;
}

static mw_status run(mw_program *program, const binding *b, const mw_launch_options *options)
{
    return mw_program_run(program, &(mw_call){.size = sizeof(mw_call),
                                              .arguments = b->by_port,
                                              .argument_count = MHC_PORTS,
                                              .options = options});
}

mw_status mw_mhc_forward(mw_mhc *mhc, const mw_mhc_inputs *inputs, const mw_launch_options *options,
                         const mw_mhc_outputs *outputs)
{
    if (!mhc)
        return mw_fail(MW_ERROR_ARGUMENT, "the mHC boundary is null");
    binding b = {.boundary = &mhc->boundaries[FORWARD]};
    MW_TRY(bind_inputs(&b, inputs));
    MW_TRY(bind_outputs(&b, "outputs", outputs, MHC_R));
    return run(mhc->programs[FORWARD], &b, options);
}

mw_status mw_mhc_backward(mw_mhc *mhc, const mw_mhc_inputs *inputs, const mw_mhc_outputs *outputs,
                          const mw_mhc_outputs *output_gradients, const mw_launch_options *options,
                          const mw_mhc_gradients *gradients)
{
    if (!mhc)
        return mw_fail(MW_ERROR_ARGUMENT, "the mHC boundary is null");
    binding b = {.boundary = &mhc->boundaries[BACKWARD]};
    MW_TRY(bind_inputs(&b, inputs));
    MW_TRY(bind_outputs(&b, "outputs", outputs, MHC_R));
    MW_TRY(bind_outputs(&b, "output_gradients", output_gradients, MHC_D_R));
    MW_TRY(bind_gradients(&b, gradients));
    /* Scratch that this call would leave unwritten is absent, or a dump would show stale values. */
    if (b.by_port[MHC_D_BLOCK_INPUT].view.data) {
        bind(&b, MHC_D_W, NULL, MW_FLOAT32);
        if (b.by_port[MHC_D_GAMMA].view.data)
            bind(&b, MHC_GAMMA_SHARES, NULL, MW_FLOAT32);
    }
    return run(mhc->programs[BACKWARD], &b, options);
}
