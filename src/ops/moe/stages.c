/* The layer's stages, with what each reads and writes. All dependencies follow from these lists.
 * Ports that a graph lacks drop out, so one rank and several share them. */
#include "ops/moe/cuda/scratch.h"
#include "ops/moe/graph.h"
#include "ops/moe/tasks.h"
#include "ops/moe/traffic.h"

enum {
    MAX_ACCESSES = 24
};

/* Each list of ports ends at its first MOE_NONE. An expert's stage has its own share of all that is
 * cut by expert, and the whole of the rest. */
typedef struct stage {
    const char *name;
    const mw_task_type *type;
    mw_task_class task_class;
    mw_moe_port writes[12], updates[3], sends[3], reads[10];
    int64_t scratch_bytes, gpu_scratch_bytes;
    bool background;
} stage;

typedef struct builder {
    mw_graph *graph;
    const mw_kernels *kernels;
    mw_moe_layer *layer;
} builder;

static bool is_cut_by_expert(mw_moe_port port)
{
    return (port >= MOE_W1 && port <= MOE_B2) || (port >= MOE_W1_GRADIENT && port <= MOE_SAVED) ||
           port == MOE_X_IN || port == MOE_DY_IN || port >= MOE_X_ROWS;
}

static void list_accesses(const builder *b, const mw_moe_port *ports, mw_access_mode mode,
                          bool by_expert, mw_access *accesses, int *count)
{
    for (; *ports; ports++)
        if (b->layer->tensors[*ports])
            accesses[(*count)++] =
                (mw_access){.tensor = b->layer->tensors[*ports],
                            .mode = mode,
                            .span = by_expert && is_cut_by_expert(*ports) ? MW_OWN : MW_ALL};
}

static void add(const builder *b, const stage *s, int job, mw_stage_spec spec)
{
    static const mw_moe_port of_all[] = {MOE_SETTINGS, MOE_NONE};
    static const mw_moe_port of_experts[] = {MOE_SETTINGS, MOE_BLOCKS, MOE_NONE};
    bool by_expert = spec.tile_table && spec.tile_table == b->layer->tensors[MOE_TILES];
    mw_access accesses[MAX_ACCESSES];
    int count = 0;
    list_accesses(b, s->writes, MW_WRITE, by_expert, accesses, &count);
    list_accesses(b, s->updates, MW_UPDATE, by_expert, accesses, &count);
    list_accesses(b, s->sends, MW_SEND, by_expert, accesses, &count);
    list_accesses(b, s->reads, MW_READ, by_expert, accesses, &count);
    list_accesses(b, by_expert ? of_experts : of_all, MW_READ, by_expert, accesses, &count);
    mw_graph_require(b->graph, mw_task_register(s->type));
    b->layer->job = job;
    spec.size = sizeof spec;
    spec.name = s->name;
    spec.task = s->type->name;
    spec.task_class = s->task_class;
    spec.params = b->layer;
    spec.params_bytes = sizeof *b->layer;
    spec.accesses = accesses;
    spec.access_count = count;
    spec.groups = mw_max(1, spec.groups);
    spec.own_regions = s->type->region != NULL;
    spec.scratch_bytes = b->layer->is_on_gpu ? s->gpu_scratch_bytes : s->scratch_bytes;
    spec.background = s->background;
    mw_graph_stage(b->graph, &spec);
}

static void add_single(const builder *b, stage s)
{
    add(b, &s, 0, (mw_stage_spec){0});
}

static void add_by_peer(const builder *b, mw_moe_port sent, stage s)
{
    s.task_class = MW_CLASS_COMMUNICATION;
    add(b, &s, (int)sent,
        (mw_stage_spec){.groups = b->layer->shape.ranks - 1, .owner = "peer +", .first_owner = 1});
}

static void add_by_expert(const builder *b, mw_moe_job job, stage s)
{
    add(b, &s, (int)job,
        (mw_stage_spec){.groups = mw_moe_groups(&b->layer->shape),
                        .tile_table = b->layer->tensors[MOE_TILES],
                        .tile_column = job,
                        .owner = "expert",
                        .first_owner = b->layer->shape.first_expert});
}

static void add_product(const builder *b, mw_moe_job job, stage s)
{
    s.type = job == MOE_JOB_GATE_UP ? &mw_moe_task_gate_up : &mw_moe_task_product;
    s.task_class = MW_CLASS_MATRIX;
    s.scratch_bytes = mw_moe_product_scratch(&b->layer->shape, b->kernels, job);
    add_by_expert(b, job, s);
}

static void add_gradient(const builder *b, mw_moe_part part, stage s)
{
    s.type = &mw_moe_task_parameter_gradient;
    s.task_class = part < MOE_PART_B1 ? MW_CLASS_MATRIX : MW_CLASS_VECTOR;
    s.scratch_bytes = (int64_t)b->kernels->scratch_bytes;
    s.updates[0] = MOE_W1_GRADIENT + part;
    add_by_expert(b, MOE_JOB_W1_GRADIENT + part, s);
}

static void add_dispatch(const builder *b)
{
    mw_moe_layer *layer = b->layer;
    int64_t staging = mw_max(MOE_SEND_BYTES, layer->shape.hidden * (int64_t)sizeof(float));
    layer->tensors[MOE_HEADERS] = mw_graph_agree(b->graph, layer->tensors[MOE_NOTE]);
    add_single(b, (stage){"match", &mw_moe_task_match, MW_CLASS_COMMUNICATION,
                          .writes = {MOE_PEERS, MOE_RECORDS_DUE, MOE_RESULTS_DUE, MOE_SCORES_DUE},
                          .reads = {MOE_HEADERS}});
    add_by_peer(b, MOE_RECORDS,
                (stage){"send records", &mw_moe_task_send_records, .sends = {MOE_RECORDS_IN},
                        .reads = {MOE_RECORDS, MOE_STARTS, MOE_PEERS}});
    if (layer->is_backward)
        add_by_peer(b, MOE_DY,
                    (stage){"send dy", &mw_moe_task_send_tokens, .sends = {MOE_DY_IN},
                            .reads = {MOE_DY, MOE_SENT_TOKENS, MOE_STARTS, MOE_PEERS},
                            .scratch_bytes = staging});
    add_by_peer(b, MOE_X,
                (stage){"send x", &mw_moe_task_send_tokens, .sends = {MOE_X_IN},
                        .reads = {MOE_X, MOE_SENT_TOKENS, MOE_STARTS, MOE_PEERS},
                        .scratch_bytes = staging});
}

static void add_routing(const builder *b)
{
    const mw_moe_shape *shape = &b->layer->shape;
    add_single(b, (stage){"route", &mw_moe_task_route,
                          .writes = {MOE_POSITIONS, MOE_RECORDS, MOE_STARTS, MOE_SENT_TOKENS,
                                     MOE_LAST_SENT, MOE_NOTE},
                          .reads = {MOE_IDS, MOE_ROUTING},
                          .scratch_bytes = (shape->experts + 1 + MOE_ROUTE_BATCH) * 8,
                          .gpu_scratch_bytes = mw_moe_gpu_route_bytes(shape)});
    if (shape->ranks > 1)
        add_dispatch(b);
    add_single(b, (stage){"plan", &mw_moe_task_plan,
                          .writes = {MOE_BOUNDS, MOE_SEGMENTS, MOE_TILES, MOE_BLOCKS, MOE_COMBINE,
                                     MOE_X_ROWS, MOE_DY_ROWS, MOE_ROW_WEIGHTS, MOE_OWN_ROWS,
                                     MOE_X_DUE, MOE_DY_DUE},
                          .reads = {MOE_RECORDS, MOE_RECORDS_IN, MOE_STARTS, MOE_PEERS},
                          .scratch_bytes = (int64_t)shape->ranks * MOE_PLAN_BYTES,
                          .gpu_scratch_bytes = mw_moe_gpu_plan_bytes(shape)});
}

static void add_forward(const builder *b)
{
    add_product(b, MOE_JOB_GATE_UP,
                (stage){"gate_up", .writes = {MOE_SAVED, MOE_SAVED, MOE_HIDDEN},
                        .reads = {MOE_X_ROWS, MOE_X, MOE_X_IN, MOE_W1, MOE_B1}});
    add_product(b, MOE_JOB_DOWN,
                (stage){"down", .writes = {MOE_RESULTS}, .reads = {MOE_HIDDEN, MOE_W2, MOE_B2}});
}

/* On a CPU it works in place. */
static void add_back_activation(const builder *b)
{
    stage s = {"back activation", &mw_moe_task_back_activation, .writes = {MOE_SCORES},
               .reads = {MOE_SAVED, MOE_ROW_WEIGHTS, MOE_DY_ROWS, MOE_DY, MOE_DY_IN, MOE_B2}};
    mw_moe_port *outputs = b->layer->is_on_gpu ? s.writes + 1 : s.updates;
    outputs[0] = MOE_HIDDEN;
    outputs[1] = MOE_PRE_GRADIENT;
    if (b->layer->is_on_gpu) {
        s.reads[6] = MOE_HIDDEN_GRADIENT;
        s.reads[7] = MOE_RECOMPUTED;
    }
    add_by_expert(b, MOE_JOB_BACK_ACTIVATION, s);
}

static void add_backward(const builder *b)
{
    add_product(b, MOE_JOB_GATE_UP,
                (stage){"recompute gate_up", .writes = {MOE_RECOMPUTED, MOE_RECOMPUTED},
                        .reads = {MOE_X_ROWS, MOE_X, MOE_X_IN, MOE_W1, MOE_B1}});
    add_product(b, MOE_JOB_BACK_DOWN,
                (stage){"back down", .writes = {MOE_HIDDEN_GRADIENT},
                        .reads = {MOE_DY_ROWS, MOE_DY, MOE_DY_IN, MOE_W2}});
    add_back_activation(b);
    add_gradient(b, MOE_PART_W2,
                 (stage){"down gradient", .reads = {MOE_HIDDEN, MOE_DY_ROWS, MOE_DY, MOE_DY_IN}});
    add_product(
        b, MOE_JOB_BACK_GATE_UP,
        (stage){"back gate_up", .writes = {MOE_RESULTS}, .reads = {MOE_PRE_GRADIENT, MOE_W1}});
}

/* No other rank waits for these, so they fill the time in which results travel. */
static void add_late_gradients(const builder *b)
{
    add_gradient(b, MOE_PART_B1,
                 (stage){"gate_up bias gradient", .reads = {MOE_PRE_GRADIENT}, .background = true});
    add_gradient(b, MOE_PART_B2,
                 (stage){"down bias gradient",
                         .reads = {MOE_ROW_WEIGHTS, MOE_DY_ROWS, MOE_DY, MOE_DY_IN},
                         .background = true});
    add_gradient(b, MOE_PART_W1,
                 (stage){"gate_up gradient",
                         .reads = {MOE_PRE_GRADIENT, MOE_X_ROWS, MOE_X, MOE_X_IN},
                         .background = true});
}

void mw_moe_add_stages(mw_graph *graph, const mw_kernels *kernels, mw_moe_layer *layer)
{
    const builder b = {graph, kernels, layer};
    mw_graph_require(graph, mw_moe_register_adapter());
    add_routing(&b);
    (layer->is_backward ? add_backward : add_forward)(&b);
    if (layer->shape.ranks > 1)
        add_by_expert(&b, MOE_JOB_RETURN,
                      (stage){"return", &mw_moe_task_return, MW_CLASS_COMMUNICATION,
                              .sends = {MOE_RESULTS_IN, MOE_SCORES_IN},
                              .reads = {MOE_RESULTS, MOE_SCORES, MOE_SEGMENTS}});
    stage combine = {"combine",
                     &mw_moe_task_combine,
                     .writes = {MOE_SUM, MOE_ROUTING_GRADIENT},
                     .reads = {MOE_POSITIONS, MOE_RECORDS, MOE_STARTS, MOE_OWN_ROWS, MOE_RESULTS,
                               MOE_RESULTS_IN, MOE_SCORES, MOE_SCORES_IN, MOE_ADDEND},
                     .scratch_bytes = (layer->shape.top_k + 1) * 16,
                     .gpu_scratch_bytes = layer->shape.top_k * MOE_GPU_TERM_BYTES};
    add(&b, &combine, 0, (mw_stage_spec){.tile_table = layer->tensors[MOE_COMBINE]});
    if (layer->is_backward)
        add_late_gradients(&b);
}
