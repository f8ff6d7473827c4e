/* The experts' stages: routing and its exchange, a grouped feed-forward, and the way back. All
 * dependencies follow from what each reads and writes. */
#include "ops/moe/node.h"

#include "ops/collective/slices.h"
#include "ops/linear/feed_forward.h"
#include "ops/moe/cuda/jobs.h"
#include "ops/moe/cuda/scratch.h"
#include "ops/moe/tasks.h"
#include "ops/moe/traffic.h"

enum {
    MAX_ACCESSES = 24
};

typedef mw_moe_stage stage;

static bool is_cut_by_expert(mw_moe_port port)
{
    return (port >= MOE_W1 && port <= MOE_LAST_PART) ||
           (port >= MOE_W1_GRADIENT && port <= MOE_SAVED) || port == MOE_X_IN ||
           port == MOE_DY_IN || port >= MOE_X_ROWS;
}

static mw_stage add(mw_graph *graph, mw_moe_layer *layer, const stage *s, int job, bool by_expert,
                    mw_stage_spec spec)
{
    const mw_moe_port implied[] = {MOE_SETTINGS, by_expert ? MOE_BLOCKS : MOE_NONE, MOE_NONE};
    const mw_moe_port *lists[] = {s->writes, s->updates, s->sends, s->reads, implied};
    const mw_access_mode modes[] = {MW_WRITE, MW_UPDATE, MW_SEND, MW_READ, MW_READ};
    mw_access accesses[MAX_ACCESSES];
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        for (const mw_moe_port *port = lists[i]; *port; port++)
            if (layer->tensors[*port])
                accesses[spec.access_count++] =
                    (mw_access){layer->tensors[*port], modes[i],
                                by_expert && is_cut_by_expert(*port) ? MW_OWN : MW_ALL};

    layer->job = job;
    spec.name = s->name;
    spec.task_class = s->task_class;
    spec.params = layer;
    spec.params_bytes = sizeof *layer;
    spec.accesses = accesses;
    spec.own_regions = s->type->region != NULL;
    spec.cut = s->type->cut && !layer->is_on_gpu;
    spec.scratch_bytes = layer->is_on_gpu ? s->gpu_scratch_bytes : s->scratch_bytes;
    spec.background = s->background;
    return mw_node_stage(graph, s->type, spec);
}

mw_stage mw_moe_add_spread(mw_graph *graph, mw_moe_layer *layer, int job, int64_t groups,
                           mw_moe_port table, stage s)
{
    return add(
        graph, layer, &s, job, false,
        (mw_stage_spec){.groups = groups, .tile_table = layer->tensors[table], .tile_column = job});
}

static mw_stage add_single(mw_graph *graph, mw_moe_layer *layer, stage s)
{
    return add(graph, layer, &s, 0, false, (mw_stage_spec){.groups = 1});
}

static mw_stage add_by_peer(mw_graph *graph, mw_moe_layer *layer, mw_moe_port sent, stage s)
{
    s.task_class = MW_CLASS_COMMUNICATION;
    return add(
        graph, layer, &s, (int)sent, false,
        (mw_stage_spec){.groups = layer->shape.ranks - 1,
                        .tile_table = sent == MOE_RECORDS ? 0 : layer->tensors[MOE_SEND_TILES],
                        .owner = "peer +",
                        .first_owner = 1});
}

mw_stage mw_moe_add_by_expert(mw_graph *graph, mw_moe_layer *layer, int job, stage s)
{
    return add(graph, layer, &s, job, true,
               (mw_stage_spec){.groups = layer->is_on_gpu ? mw_moe_groups(&layer->shape) : 0,
                               .tile_table = layer->tensors[MOE_TILES],
                               .tile_column = layer->is_on_gpu ? job : 0,
                               .owner = "expert",
                               .first_owner = layer->shape.first_expert});
}

static void add_dispatch(mw_graph *graph, mw_moe_layer *layer, mw_stage *senders)
{
    int64_t staging = mw_max(MOE_SEND_BYTES, layer->shape.hidden * (int64_t)sizeof(float));
    if (layer->has_header)
        layer->tensors[MOE_HEADERS] = mw_graph_agree(graph, layer->tensors[MOE_NOTE]);
    else
        *senders++ =
            add_single(graph, layer,
                       (stage){"send counts", &mw_moe_task_send_note, MW_CLASS_COMMUNICATION,
                               .sends = {MOE_NOTES}, .reads = {MOE_NOTE}});
    add_single(graph, layer,
               (stage){"match", &mw_moe_task_match, MW_CLASS_COMMUNICATION,
                       .writes = {MOE_PEERS, MOE_RECORDS_DUE, MOE_RESULTS_DUE, MOE_SCORES_DUE,
                                  MOE_SEND_TILES},
                       .reads = {MOE_HEADERS, MOE_NOTES}});
    *senders++ =
        add_by_peer(graph, layer, MOE_RECORDS,
                    (stage){"send records", &mw_moe_task_send_records, .sends = {MOE_RECORDS_IN},
                            .reads = {MOE_RECORDS, MOE_STARTS, MOE_PEERS}});
    if (layer->is_backward)
        add_by_peer(graph, layer, MOE_DY,
                    (stage){"send dy", &mw_moe_task_send_tokens, .sends = {MOE_DY_IN},
                            .reads = {MOE_DY, MOE_SENT_TOKENS, MOE_STARTS, MOE_PEERS, MOE_NOTES},
                            .scratch_bytes = staging});
    *senders =
        add_by_peer(graph, layer, MOE_X,
                    (stage){"send x", &mw_moe_task_send_tokens, .sends = {MOE_X_IN},
                            .reads = {MOE_X, MOE_SENT_TOKENS, MOE_STARTS, MOE_PEERS, MOE_NOTES},
                            .scratch_bytes = staging});
}

void mw_moe_add_routing(mw_graph *graph, mw_moe_layer *layer, mw_stage *senders)
{
    const mw_moe_shape *shape = &layer->shape;
    mw_graph_require(graph, mw_moe_register_adapter());
    mw_moe_add_tensors(graph, layer);
    add_single(graph, layer,
               (stage){"route", &mw_moe_task_route,
                       .writes = {MOE_POSITIONS, MOE_RECORDS, MOE_STARTS, MOE_SENT_TOKENS,
                                  MOE_LAST_SENT, MOE_NOTE, MOE_SORT_TILES},
                       .reads = {MOE_IDS, MOE_ROUTING},
                       .scratch_bytes = (shape->experts + 1 + MOE_ROUTE_BATCH) * 8,
                       .gpu_scratch_bytes = mw_moe_gpu_route_bytes(shape)});
    if (layer->is_on_gpu)
        mw_moe_add_gpu_sorting(graph, layer);
    if (shape->ranks > 1)
        add_dispatch(graph, layer, senders);
    add_single(
        graph, layer,
        (stage){"plan", &mw_moe_task_plan,
                .writes = {MOE_BOUNDS, MOE_SEGMENTS, MOE_TILES, MOE_BLOCKS, MOE_COMBINE, MOE_X_ROWS,
                           MOE_DY_ROWS, MOE_ROW_WEIGHTS, MOE_OWN_ROWS, MOE_X_DUE, MOE_DY_DUE},
                .reads = {MOE_RECORDS, MOE_RECORDS_IN, MOE_STARTS, MOE_PEERS, MOE_HEADERS},
                .scratch_bytes = (int64_t)shape->ranks * MOE_PLAN_BYTES,
                .gpu_scratch_bytes = mw_moe_gpu_plan_bytes(shape)});
    if (layer->is_on_gpu)
        mw_moe_add_gpu_listing(graph, layer);
}

static mw_ffn ffn_of(const mw_moe_layer *layer)
{
    const mw_tensor *t = layer->tensors;
    mw_ffn ffn = {
        .hidden_size = layer->shape.hidden,
        .intermediate_size = layer->shape.intermediate,
        .activation = layer->shape.activation,
        .interleaved = layer->shape.interleaved,
        .slices = layer->shape.slices,
        .precision = layer->shape.precision,
        .first_expert = layer->shape.first_expert,
        .adapter_scales = {layer->shape.adapter_scales[0], layer->shape.adapter_scales[1]},
        .x = {t[MOE_X], t[MOE_X_ROWS], t[MOE_X_IN]},
        .dy = {t[MOE_DY], t[MOE_DY_ROWS], t[MOE_DY_IN]},
        .wants_x = t[MOE_SUM],
        .wants_scores = t[MOE_ROUTING_GRADIENT],
        .saved = t[MOE_SAVED],
        .hidden = t[MOE_HIDDEN],
        .pre_gradient = t[MOE_PRE_GRADIENT],
        .result = t[MOE_RESULTS],
        .row_weights = t[MOE_ROW_WEIGHTS],
        .scores = t[MOE_SCORES]};
    for (int part = 0; part < FFN_PARTS; part++) {
        ffn.weights[part] = t[MOE_W1 + part];
        ffn.gradients[part] = t[MOE_W1_GRADIENT + part];
    }
    return ffn;
}

mw_status mw_moe_add_experts(mw_graph *graph, mw_moe_layer *layer, const mw_stage *senders)
{
    const mw_ffn ffn = ffn_of(layer);
    if (layer->is_on_gpu)
        mw_moe_add_gpu_products(graph, layer);
    else
        MW_TRY((layer->is_backward ? mw_ffn_add_backward : mw_ffn_add_forward)(graph, &ffn));

    mw_stage returning = 0;
    if (layer->shape.ranks > 1)
        returning =
            mw_moe_add_by_expert(graph, layer, MOE_JOB_RETURN,
                                 (stage){"return", &mw_moe_task_return, MW_CLASS_COMMUNICATION,
                                         .sends = {MOE_RESULTS_IN, MOE_SCORES_IN},
                                         .reads = {MOE_RESULTS, MOE_SCORES, MOE_SEGMENTS}});
    stage s = {"combine",
               &mw_moe_task_combine,
               .writes = {MOE_SUM, MOE_ROUTING_GRADIENT},
               .reads = {MOE_POSITIONS, MOE_RECORDS, MOE_STARTS, MOE_OWN_ROWS, MOE_RESULTS,
                         MOE_RESULTS_IN, MOE_SCORES, MOE_SCORES_IN, MOE_ADDEND},
               .scratch_bytes = (layer->shape.top_k + 1) * 16,
               .gpu_scratch_bytes = layer->shape.top_k * MOE_GPU_TERM_BYTES};
    if (layer->tensors[MOE_ADDEND] == layer->tensors[MOE_SUM]) {
        s.writes[0] = s.reads[8] = MOE_NONE;
        s.updates[0] = MOE_SUM;
    } else if (layer->shape.slices) {
        s.writes[0] = MOE_NONE;
        s.sends[0] = MOE_SUM;
    }
    mw_stage combine = add(graph, layer, &s, 0, false,
                           (mw_stage_spec){.groups = 1, .tile_table = layer->tensors[MOE_COMBINE]});

    /* Only the other ranks wait for what is sent. Later layers take its memory if this one does. */
    for (int i = 0; returning && !layer->has_header && i <= MOE_SENDERS; i++)
        mw_graph_order(graph, i < MOE_SENDERS ? senders[i] : returning, combine);

    /* No other rank waits for these, so they fill the time in which results travel. */
    if (layer->is_backward && layer->is_on_gpu)
        mw_moe_add_gpu_late_gradients(graph, layer);
    return layer->is_backward && !layer->is_on_gpu ? mw_ffn_add_late_gradients(graph, &ffn) : MW_OK;
}

static mw_status read_weights(mw_graph *graph, const mw_experts_spec *spec, mw_moe_options *options)
{
    const mw_low_rank *adapters = spec->adapters;
    const mw_tensor weights[] = {spec->down,    spec->gate_up,   spec->up,      spec->gate_up_bias,
                                 spec->up_bias, spec->down_bias, adapters[0].a, adapters[0].b,
                                 adapters[1].a, adapters[1].b};
    mw_tensor_spec down;
    mw_tensor_spec first;
    MW_TRY(mw_node_operand(graph, "down", spec->down, 0, 0, &down));
    MW_TRY(
        mw_node_operand(graph, "gate_up", spec->gate_up, spec->sliced ? 0 : down.rows, 0, &first));
    int64_t halves = spec->up || spec->activation.kind == MW_RELU2 ? 1 : 2;
    if (!spec->sliced)
        MW_TRY(mw_check_range("the outputs of gate_up", first.rows, halves * down.columns,
                              halves * down.columns));
    for (size_t i = 0; i < sizeof weights / sizeof *weights; i++) {
        mw_tensor_spec each = down;
        if (weights[i])
            MW_TRY(mw_node_operand(graph, "a weight", weights[i], 0, 0, &each));
        if (!each.experts || each.experts != down.experts ||
            (mw_graph_ranks(graph) > 1 && !each.sharded == !spec->sliced))
            return mw_fail(MW_ERROR_ARGUMENT, "all its weights need the same `experts`, and on "
                                              "several ranks they must be `sharded` or `sliced`");
    }
    for (int i = 0; i < 2; i++) {
        mw_tensor_spec a;
        mw_tensor_spec b;
        if (!adapters[i].a && !adapters[i].b)
            continue;
        MW_TRY(mw_node_operand(graph, "an adapter's a", adapters[i].a,
                               i ? down.columns : first.columns, 0, &a));
        MW_TRY(mw_node_operand(graph, "an adapter's b", adapters[i].b, a.rows, 0, &b));
        const int64_t outputs = i ? down.rows : first.rows * (spec->up ? 2 : 1);
        MW_TRY(mw_check_range("the outputs of an adapter", b.rows, outputs, outputs));
        options->adapter_ranks[i] = a.rows;
    }
    options->hidden_size = first.columns;
    options->intermediate_size = down.columns;
    options->experts = down.experts;
    return MW_OK;
}

static mw_status add_output(mw_graph *graph, mw_experts_spec *spec, mw_moe_shape *shape)
{
    mw_tensor_spec down;
    if (!spec->sliced)
        return mw_node_output(graph, "y", spec->x, MW_ANY_DTYPE, shape->hidden, &spec->out);
    MW_TRY(mw_node_operand(graph, "down", spec->down, 0, 0, &down));
    shape->slices = mw_graph_ranks(graph);
    shape->columns = down.rows;
    MW_TRY(mw_slice_read(graph, shape->hidden, MW_SLICE_GRAIN, down.rows, &shape->first_column));
    return mw_slice_output(graph, "y", spec->x, shape->hidden, &spec->out);
}

static mw_status add_node(mw_graph *graph, mw_experts_spec *spec)
{
    mw_moe_options options = {.activation = spec->activation,
                              .interleaved = spec->interleaved,
                              .precision = spec->precision};
    mw_tensor_spec ids;
    mw_tensor_spec other;
    MW_TRY(read_weights(graph, spec, &options));
    MW_TRY(mw_node_operand(graph, "x", spec->x, options.hidden_size, MW_EXPECT_FLOAT, &other));
    MW_TRY(mw_node_operand(graph, "ids", spec->ids, 0, MW_EXPECT_INDEX | MW_EXPECT_DENSE, &ids));
    MW_TRY(mw_node_operand(graph, "weights", spec->weights, ids.columns,
                           MW_EXPECT_FLOAT | MW_EXPECT_DENSE, &(mw_tensor_spec){0}));
    mw_graph_expect(graph, spec->ids, 0, spec->x);
    mw_graph_expect(graph, spec->weights, 0, spec->x);
    MW_TRY(mw_node_rows(graph, "addend", spec->addend, spec->x, MW_FLOAT32, options.hidden_size));
    options.top_k = ids.columns;
    mw_moe_shape shape;
    MW_TRY(mw_moe_read_shape(&options, spec->sliced ? 0 : mw_graph_rank(graph),
                             spec->sliced ? 1 : mw_graph_ranks(graph), &shape));
    MW_TRY(add_output(graph, spec, &shape));
    const mw_tensor required[] = {spec->x, spec->ids, spec->weights, spec->out};
    for (size_t i = 0; i < sizeof required / sizeof *required; i++)
        MW_TRY(mw_node_required(graph, required[i]));

    mw_moe_layer layer = {.shape = shape,
                          .tensors = {[MOE_X] = spec->x,
                                      [MOE_IDS] = spec->ids,
                                      [MOE_ROUTING] = spec->weights,
                                      [MOE_W1] = spec->gate_up,
                                      [MOE_W2] = spec->down,
                                      [MOE_B1] = spec->gate_up_bias,
                                      [MOE_B2] = spec->down_bias,
                                      [MOE_UP] = spec->up,
                                      [MOE_UP_BIAS] = spec->up_bias,
                                      [MOE_SUM] = spec->out,
                                      [MOE_ADDEND] = spec->addend}};
    char terms[MW_MESSAGE_BYTES];
    mw_stage senders[MOE_SENDERS] = {0};
    for (int i = 0; i < 2; i++) {
        layer.tensors[MOE_A1 + 2 * i] = spec->adapters[i].a;
        layer.tensors[MOE_A1 + 2 * i + 1] = spec->adapters[i].b;
        layer.shape.adapter_scales[i] = spec->adapters[i].scale;
    }
    mw_moe_write_terms(spec->name, &layer.shape, terms, sizeof terms);
    mw_graph_term(graph, terms);
    mw_moe_add_routing(graph, &layer, senders);
    return mw_moe_add_experts(graph, &layer, senders);
}

mw_tensor mw_graph_experts(mw_graph *graph, const mw_experts_spec *given)
{
    mw_experts_spec spec;
    mw_status status = mw_struct_read("mw_experts_spec", given, sizeof spec, &spec);
    mw_graph_enter(graph, spec.name);
    status = status == MW_OK ? add_node(graph, &spec) : status;
    mw_tensor out = mw_node_finish(graph, NULL, status, spec.out);
    mw_graph_leave(graph);
    return out;
}
