/* The mHC node, forward and backward. Tokens are cut into blocks, and a block's stages wait only
 * for that block.
 *
 *     forward     expand -> project -> mixes
 *                        -> collapse             (unshifted: after mixes)
 *
 *     backward    collapse -> expand             (unshifted: collapse -> mixes too)
 *                 mixes ---->
 *
 * Only the parameters' gradients wait for all blocks. */
#include <inttypes.h>

#include "ops/mhc/tasks.h"

typedef struct builder {
    mw_graph *graph;
    mw_mhc_boundary *boundary;
    bool is_node; /* The tensors that go in are there already, and so are some that come out. */
} builder;

/* A tensor without columns is one that this boundary lacks. */
typedef struct port_spec {
    const char *name;
    const char *gradient;
    int64_t rows; /* 0: one for each token. */
    int64_t columns;
    mw_dtype dtype;
    bool optional;
} port_spec;

/* The tasks take a tensor's memory as it is, and all blocks of tokens as the same. */
static mw_status adopt(const builder *b, mw_tensor tensor, port_spec wanted)
{
    const unsigned traits =
        MW_EXPECT_FLOAT | MW_EXPECT_DENSE | MW_EXPECT_ALIGNED | MW_EXPECT_ROW_MAJOR;
    mw_tensor_spec spec;
    MW_TRY(mw_node_operand(b->graph, wanted.name, tensor, wanted.columns, traits, &spec));
    MW_TRY(mw_node_required(b->graph, tensor));
    if (wanted.rows)
        return spec.rows == wanted.rows && !spec.experts
                   ? MW_OK
                   : mw_fail(MW_ERROR_ARGUMENT, "`%s` needs %" PRId64 " rows", wanted.name,
                             wanted.rows);
    MW_TRY(mw_node_rows(b->graph, wanted.name, tensor, b->boundary->tensors[MHC_Y], wanted.dtype,
                        wanted.columns));
    mw_graph_cut(b->graph, tensor, MHC_BLOCKS, MHC_GRAIN);
    return MW_OK;
}

static void add_tensor(const builder *b, mw_mhc_port port, const char *name, mw_role role,
                       port_spec given)
{
    mw_tensor *tensor = &b->boundary->tensors[port];
    if (b->is_node && role != MW_ROLE_SCRATCH) {
        if (!given.columns)
            *tensor = 0;
        else if (*tensor || (role == MW_ROLE_INPUT && !given.optional))
            mw_graph_require(b->graph, adopt(b, *tensor, given));
        if (*tensor || role == MW_ROLE_INPUT || given.optional)
            return;
        role = MW_ROLE_SCRATCH;
    }
    mw_tensor_spec spec = {.size = sizeof spec,
                           .name = name,
                           .role = role,
                           .dtype = given.dtype,
                           .rows = given.rows,
                           .columns = given.columns,
                           .optional = given.optional};
    if (!given.rows) {
        spec.like = b->boundary->tensors[MHC_Y];
        spec.parts = MHC_BLOCKS;
        spec.grain = MHC_GRAIN;
    } else if (role == MW_ROLE_SCRATCH) {
        spec.parts = given.rows;
    }
    if (given.columns)
        *tensor = mw_graph_tensor(b->graph, &spec);
}

static void add_callers(const builder *b, bool backward)
{
    const mw_mhc_shape *shape = &b->boundary->shape;
    const int64_t n = shape->streams;
    const int64_t h = shape->hidden;
    const int64_t logits = shape->logits;
    const int64_t mixes = !shape->last;
    const mw_dtype any = MW_ANY_DTYPE;
    const port_spec inputs[] = {
        {"block_output", "block_output gradient", 0, h, any, false},
        {"residual", "residual gradient", 0, n * h, any, true},
        {"pre", "pre gradient", 0, n, MW_FLOAT32, true},
        {"post", "post gradient", 0, n, MW_FLOAT32, true},
        {"mix", "mix gradient", 0, n * n, MW_FLOAT32, true},
        {"phi", "phi gradient", logits, logits ? n * h : 0, any, false},
        {"alpha", "alpha gradient", 1, logits ? 1 + 2 * mixes : 0, any, false},
        {"bias", "bias gradient", 1, logits, any, false},
        {"norm_weight", "norm_weight gradient", 1, h, any, true},
    };
    const port_spec outputs[] = {
        {"new residual", "new residual gradient", 0, n * h, any, false},
        {"new pre", "new pre gradient", 0, logits ? n : 0, MW_FLOAT32, false},
        {"new post", "new post gradient", 0, mixes * n, MW_FLOAT32, false},
        {"new mix", "new mix gradient", 0, mixes * n * n, MW_FLOAT32, false},
        {"block_input", "block_input gradient", 0, h, any, false},
    };
    for (int i = 0; i < MHC_D_Y - MHC_Y; i++) {
        port_spec spec = inputs[i];
        add_tensor(b, MHC_Y + i, spec.name, MW_ROLE_INPUT, spec);
        spec.optional = true;
        if (backward)
            add_tensor(b, MHC_D_Y + i, spec.gradient, MW_ROLE_OUTPUT, spec);
    }
    const mw_role role = backward ? MW_ROLE_INPUT : MW_ROLE_OUTPUT;
    for (int i = 0; i < MHC_D_R - MHC_R; i++) {
        port_spec spec = outputs[i];
        if (!backward || MHC_R + i == MHC_R || (MHC_R + i == MHC_NEW_PRE && shape->unshifted))
            add_tensor(b, MHC_R + i, spec.name, role, spec);
        spec.optional = true;
        if (backward)
            add_tensor(b, MHC_D_R + i, spec.gradient, MW_ROLE_INPUT, spec);
    }
    add_tensor(b, MHC_SAVED, "saved", role,
               (port_spec){.columns = logits ? logits + 1 : 0, .optional = !backward});
}

static void add_scratch(const builder *b, mw_mhc_port port, const char *name, port_spec spec)
{
    add_tensor(b, port, name, MW_ROLE_SCRATCH, spec);
}

enum {
    MAX_READS = 11,
    MAX_WRITES = 5
};

/* The first tensor that a stage reads has a row for each token. */
typedef struct stage {
    const char *name;
    mw_task_type type;
    mw_task_class task_class;
    bool takes_all_tokens;
    int64_t scratch_bytes;
    int64_t tile_columns[MHC_PORTS];
    mw_mhc_port reads[MAX_READS];
    mw_mhc_port writes[MAX_WRITES];
} stage;

static void add_stage(const builder *b, stage s)
{
    mw_access accesses[MAX_READS + MAX_WRITES];
    int count = 0;
    for (int i = 0; i < MAX_READS + MAX_WRITES; i++) {
        const mw_mhc_port port = i < MAX_READS ? s.reads[i] : s.writes[i - MAX_READS];
        const bool is_parameter =
            (port >= MHC_PHI && port <= MHC_GAMMA) || (port >= MHC_D_PHI && port <= MHC_D_GAMMA);
        if (b->boundary->tensors[port])
            accesses[count++] =
                (mw_access){.tensor = b->boundary->tensors[port],
                            .mode = i < MAX_READS ? MW_READ : MW_WRITE,
                            .span = is_parameter || s.takes_all_tokens ? MW_ALL : MW_OWN,
                            .tile_columns = s.tile_columns[port]};
    }
    s.type.size = sizeof s.type;
    mw_graph_require(b->graph, mw_task_register(&s.type));
    mw_graph_stage(b->graph, &(mw_stage_spec){.size = sizeof(mw_stage_spec),
                                              .name = s.name,
                                              .task = s.type.name,
                                              .task_class = s.task_class,
                                              .params = b->boundary,
                                              .params_bytes = sizeof *b->boundary,
                                              .accesses = accesses,
                                              .access_count = count,
                                              .scratch_bytes = s.scratch_bytes,
                                              .owner = s.takes_all_tokens ? NULL : "token block"});
}

static mw_mhc_port weights_port(const builder *b)
{
    return b->boundary->shape.unshifted ? MHC_NEW_PRE : MHC_PRE;
}

static void add_forward(const builder *b, const mw_kernels *kernels)
{
    const mw_mhc_shape *shape = &b->boundary->shape;
    const stage collapse = {.name = "collapse",
                            .type = {.name = "mhc.collapse", .run = mw_mhc_collapse},
                            .scratch_bytes = mw_mhc_collapse_scratch(shape, false),
                            .reads = {MHC_R, weights_port(b), MHC_GAMMA},
                            .writes = {MHC_BLOCK_INPUT}};
    add_stage(b, (stage){.name = "expand",
                         .type = {.name = "mhc.expand", .run = mw_mhc_expand},
                         .reads = {MHC_Y, MHC_X, MHC_POST, MHC_MIX},
                         .writes = {MHC_R}});
    if (!shape->unshifted)
        add_stage(b, collapse);
    if (!shape->logits)
        return;
    add_scratch(b, MHC_PARTIALS, "partial products",
                (port_spec){.columns = mw_mhc_slices(shape) * (shape->logits + 1)});
    add_stage(
        b,
        (stage){
            .name = "project",
            .type = {.name = "mhc.project", .run = mw_mhc_project, .flops = mw_mhc_project_flops},
            .task_class = MW_CLASS_MATRIX,
            .scratch_bytes = mw_mhc_project_scratch(kernels),
            .tile_columns =
                {[MHC_R] = MHC_SLICE, [MHC_PHI] = MHC_SLICE, [MHC_PARTIALS] = shape->logits + 1},
            .reads = {MHC_R, MHC_PHI},
            .writes = {MHC_PARTIALS}});
    add_stage(b, (stage){.name = "mixes",
                         .type = {.name = "mhc.mixes", .run = mw_mhc_mixes},
                         .scratch_bytes = mw_mhc_mixes_scratch(shape),
                         .reads = {MHC_PARTIALS, MHC_ALPHA, MHC_BIAS, MHC_R, MHC_PHI},
                         .writes = {MHC_NEW_PRE, MHC_NEW_POST, MHC_NEW_MIX, MHC_SAVED}});
    if (shape->unshifted)
        add_stage(b, collapse);
}

static void add_backward(const builder *b, const mw_kernels *kernels)
{
    const mw_mhc_shape *shape = &b->boundary->shape;
    const int64_t logits = shape->logits;
    add_scratch(b, MHC_D_W, "w gradient", (port_spec){.columns = shape->hidden, .optional = true});
    add_scratch(b, MHC_D_WEIGHTS, "weights gradient",
                (port_spec){.columns = shape->unshifted ? shape->streams : 0});
    add_scratch(b, MHC_D_LOGITS, "logits gradient", (port_spec){.columns = logits});
    add_scratch(b, MHC_D_PRODUCT, "product gradient",
                (port_spec){.columns = logits ? logits + 1 : 0});
    add_scratch(b, MHC_PENDING, "pending factor", (port_spec){.columns = logits > 0});
    add_scratch(b, MHC_GAMMA_SHARES, "norm_weight shares",
                (port_spec){.rows = MHC_BLOCKS, .columns = shape->hidden, .optional = true});
    add_scratch(b, MHC_BLOCK_OF, "token blocks", (port_spec){.columns = 1, .dtype = MW_INT64});
    const stage mixes = {.name = "mixes backward",
                         .type = {.name = "mhc.mixes_backward", .run = mw_mhc_mixes_backward},
                         .scratch_bytes = mw_mhc_mixes_scratch(shape),
                         .reads = {MHC_SAVED, MHC_ALPHA, MHC_BIAS, MHC_D_NEW_PRE, MHC_D_NEW_POST,
                                   MHC_D_NEW_MIX, MHC_D_WEIGHTS},
                         .writes = {MHC_D_LOGITS, MHC_D_PRODUCT, MHC_PENDING}};
    if (logits && !shape->unshifted)
        add_stage(b, mixes);
    add_stage(
        b, (stage){.name = "collapse backward",
                   .type = {.name = "mhc.collapse_backward", .run = mw_mhc_collapse_backward},
                   .scratch_bytes = mw_mhc_collapse_scratch(shape, true),
                   .reads = {MHC_R, weights_port(b), MHC_GAMMA, MHC_D_BLOCK_INPUT},
                   .writes = {MHC_D_W, MHC_D_PRE, MHC_D_WEIGHTS, MHC_GAMMA_SHARES, MHC_BLOCK_OF}});
    if (shape->unshifted)
        add_stage(b, mixes);
    add_stage(b, (stage){.name = "expand backward",
                         .type = {.name = "mhc.expand_backward", .run = mw_mhc_expand_backward},
                         .task_class = MW_CLASS_MATRIX,
                         .scratch_bytes = mw_mhc_expand_backward_scratch(kernels, shape),
                         .reads = {MHC_R, MHC_Y, MHC_X, weights_port(b), MHC_POST, MHC_MIX, MHC_PHI,
                                   MHC_D_R, MHC_D_W, MHC_D_PRODUCT, MHC_PENDING},
                         .writes = {MHC_D_Y, MHC_D_X, MHC_D_POST, MHC_D_MIX}});
    add_stage(
        b, (stage){.name = "norm_weight gradient",
                   .type = {.name = "mhc.norm_weight_gradient", .run = mw_mhc_norm_weight_gradient},
                   .takes_all_tokens = true,
                   .tile_columns = {[MHC_GAMMA_SHARES] = MHC_SLICE, [MHC_D_GAMMA] = MHC_SLICE},
                   .reads = {MHC_BLOCK_OF, MHC_GAMMA_SHARES},
                   .writes = {MHC_D_GAMMA}});
    if (!logits)
        return;
    add_stage(
        b, (stage){.name = "alpha and bias gradients",
                   .type = {.name = "mhc.alpha_bias_gradients", .run = mw_mhc_alpha_bias_gradients},
                   .takes_all_tokens = true,
                   .reads = {MHC_D_LOGITS, MHC_SAVED},
                   .writes = {MHC_D_ALPHA, MHC_D_BIAS}});
    add_stage(b, (stage){.name = "phi gradient",
                         .type = {.name = "mhc.phi_gradient",
                                  .run = mw_mhc_phi_gradient,
                                  .flops = mw_mhc_project_flops},
                         .task_class = MW_CLASS_MATRIX,
                         .takes_all_tokens = true,
                         .scratch_bytes = mw_max((int64_t)kernels->scratch_bytes,
                                                 mw_mhc_wide_phi_scratch(shape)),
                         .tile_columns = {[MHC_R] = MHC_PHI_TILE, [MHC_D_PHI] = MHC_PHI_TILE},
                         .reads = {MHC_R, MHC_D_PRODUCT, MHC_PENDING},
                         .writes = {MHC_D_PHI}});
}

static mw_status build(const builder *b, bool backward)
{
    const mw_kernels *kernels = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    add_callers(b, backward);
    (backward ? add_backward : add_forward)(b, kernels);
    return MW_OK;
}

mw_status mw_mhc_build(mw_graph *graph, bool backward, mw_mhc_boundary *boundary)
{
    return build(&(builder){graph, boundary}, backward);
}

static mw_status add_node(mw_graph *graph, const mw_mhc_spec *spec, mw_mhc_boundary *boundary)
{
    const mw_mhc_state *in = &spec->state;
    const mw_mhc_state *out = &spec->new_state;
    mw_mhc_options options;
    mw_tensor_spec y;
    MW_TRY(mw_struct_read("mw_mhc_options", spec->options, sizeof options, &options));
    MW_TRY(mw_node_operand(graph, "block_output", spec->block_output, options.hidden_size, 0, &y));
    options.hidden_size = y.columns;
    *boundary = (mw_mhc_boundary){.tensors = {[MHC_Y] = spec->block_output,
                                              in->residual,
                                              in->pre,
                                              in->post,
                                              in->mix,
                                              spec->phi,
                                              spec->alpha,
                                              spec->bias,
                                              spec->norm_weight,
                                              [MHC_R] = out->residual,
                                              out->pre,
                                              out->post,
                                              out->mix,
                                              spec->block_input}};
    MW_TRY(mw_mhc_read_shape(&options, &boundary->shape));
    if (in->residual ? !in->post || !in->mix || !(in->pre || options.unshifted)
                     : in->pre || in->post || in->mix)
        return mw_fail(MW_ERROR_ARGUMENT, "it needs a whole state, or none as the first boundary");
    return build(&(builder){graph, boundary, true}, false);
}

mw_mhc_node_outputs mw_graph_mhc(mw_graph *graph, const mw_mhc_spec *given)
{
    mw_mhc_spec spec;
    mw_mhc_boundary boundary = {0};
    mw_status status = mw_struct_read("mw_mhc_spec", given, sizeof spec, &spec);
    mw_graph_enter(graph, spec.name);
    mw_graph_require(graph, status == MW_OK ? add_node(graph, &spec, &boundary) : status);
    mw_graph_leave(graph);
    const mw_tensor *t = boundary.tensors;
    return (mw_mhc_node_outputs){{t[MHC_R], t[MHC_NEW_PRE], t[MHC_NEW_POST], t[MHC_NEW_MIX]},
                                 t[MHC_BLOCK_INPUT]};
}
