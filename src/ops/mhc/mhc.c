/* The boundary's public calls. Each binds its arguments and runs one of two programs. */
#include "ops/mhc/boundary.h"
#include "ops/operator.h"

struct mw_mhc {
    mw_operator base;
};

static mw_status build(mw_graph *graph, const void *options, mw_variant variant, void *pass)
{
    mw_mhc_boundary *boundary = pass;
    MW_TRY(mw_mhc_read_shape(options, &boundary->shape));
    return mw_mhc_build(graph, variant.is_backward, boundary);
}

static const mw_operator_type type = {"mhc", sizeof(mw_mhc_options), offsetof(mw_mhc_options, name),
                                      sizeof(mw_mhc_boundary), .build = build};

mw_status mw_mhc_plan(const mw_mhc_options *options, int backward, mw_image **image)
{
    return mw_operator_plan(&type, options, (mw_variant){0, 1, backward}, image);
}

mw_status mw_mhc_create(mw_workspace *workspace, const mw_mhc_options *options, mw_mhc **mhc)
{
    return mw_operator_create(&type, workspace, options, (void *)mhc);
}

void mw_mhc_destroy(mw_mhc *mhc)
{
    mw_operator_destroy(mhc);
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
    binding b = {.boundary = mhc->base.passes[MW_FORWARD]};
    MW_TRY(bind_inputs(&b, inputs));
    MW_TRY(bind_outputs(&b, "outputs", outputs, MHC_R));
    return run(mhc->base.programs[MW_FORWARD], &b, options);
}

mw_status mw_mhc_backward(mw_mhc *mhc, const mw_mhc_inputs *inputs, const mw_mhc_outputs *outputs,
                          const mw_mhc_outputs *output_gradients, const mw_launch_options *options,
                          const mw_mhc_gradients *gradients)
{
    if (!mhc)
        return mw_fail(MW_ERROR_ARGUMENT, "the mHC boundary is null");
    binding b = {.boundary = mhc->base.passes[MW_BACKWARD]};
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
    return run(mhc->base.programs[MW_BACKWARD], &b, options);
}
