#include "ops/block/graph.h"

#include <stdio.h>
#include <string.h>

#include "ops/linear/feed_forward.h"

const char *const mw_shared_names[SHARED_PARTS] = {"shared_gate_proj", "shared_up_proj",
                                                   "shared_down_proj", "shared_gate"};

static mw_status read_options(const mw_block_options *options, mw_variant variant,
                              mw_block_pass *pass)
{
    mw_moe_options routed = {.name = options->name,
                             .hidden_size = options->hidden_size,
                             .intermediate_size = options->intermediate_size,
                             .experts = options->experts,
                             .top_k = options->top_k,
                             .activation = options->activation,
                             .interleaved = options->interleaved,
                             .wave_tokens = options->wave_tokens};
    int64_t size = options->shared_size;
    if (size < (options->shared_gate != 0) || size > MW_MAX_WIDTH)
        return mw_fail(MW_ERROR_ARGUMENT, "shared_size is %" PRId64 "; it must be from %s to %d",
                       size, options->shared_gate ? "1, with a shared gate," : "0", MW_MAX_WIDTH);
    int64_t floats = size ? mw_plus(size, mw_max(0, options->hidden_size)) : 0;
    MW_TRY(mw_moe_begin_pass(&routed, variant, mw_times(floats, sizeof(float)), &pass->routed));
    MW_TRY(mw_gate_read_options(options->gate,
                                (mw_gate_shape){routed.hidden_size, routed.experts, routed.top_k},
                                &pass->router.shape));

    char *terms = pass->routed.terms;
    mw_gate_write_terms(&pass->router.shape, terms + strlen(terms),
                        sizeof pass->routed.terms - strlen(terms));
    snprintf(terms + strlen(terms), sizeof pass->routed.terms - strlen(terms),
             "shared_size %" PRId64 "%s\n", size, options->shared_gate ? ", gated" : "");
    return MW_OK;
}

static void add_shared_weights(mw_graph *graph, const mw_block_options *options,
                               mw_block_pass *pass)
{
    const int64_t rows[] = {options->shared_size, options->shared_size, options->hidden_size, 1};
    for (int part = 0; part < SHARED_PARTS; part++) {
        if (part == SHARED_GATE ? !options->shared_gate
                                : part == SHARED_GATE_PROJ && options->activation.kind == MW_RELU2)
            continue;
        int64_t columns = part == SHARED_DOWN_PROJ ? options->shared_size : options->hidden_size;
        char name[MW_MESSAGE_BYTES];
        snprintf(name, sizeof name, "%s gradient", mw_shared_names[part]);
        pass->weights[part] = mw_node_tensor(graph, mw_shared_names[part],
                                             mw_matrix(MW_ROLE_WEIGHT, rows[part], columns));
        if (pass->routed.layer.is_backward)
            pass->gradients[part] = mw_node_tensor(
                graph, name, mw_optional(mw_matrix(MW_ROLE_GRADIENT, rows[part], columns)));
    }
}

static mw_ffn describe_shared(mw_graph *graph, const mw_block_options *options, mw_block_pass *pass)
{
    const mw_moe_layer *layer = &pass->routed.layer;
    const mw_tensor x = layer->tensors[MOE_X];
    const int first = pass->weights[SHARED_GATE_PROJ] ? SHARED_GATE_PROJ : SHARED_UP_PROJ;
    const int64_t pre = options->shared_size * (first == SHARED_GATE_PROJ ? 2 : 1);
    mw_tensor_spec values = mw_like(x, MW_ROLE_SCRATCH, MW_FLOAT32, options->shared_size);
    mw_ffn ffn = {
        .hidden_size = options->hidden_size,
        .intermediate_size = options->shared_size,
        .activation = layer->shape.activation,
        .background = true,
        .x = {x},
        .dy = {layer->tensors[MOE_DY]},
        .weights = {pass->weights[first], pass->weights[SHARED_DOWN_PROJ]},
        .gradients = {pass->gradients[first], pass->gradients[SHARED_DOWN_PROJ]},
        .wants_x = layer->tensors[MOE_SUM],
        .wants_scores = pass->gradients[SHARED_GATE],
        /* A launch that lacks room is repeated, so nothing may be added to before that is known. */
        .after = layer->tensors[layer->shape.ranks > 1 ? MOE_PEERS : MOE_BOUNDS],
        .hidden = mw_node_tensor(graph, "hidden", values)};
    if (first == SHARED_GATE_PROJ) {
        ffn.weights[FFN_UP] = pass->weights[SHARED_UP_PROJ];
        ffn.gradients[FFN_UP] = pass->gradients[SHARED_UP_PROJ];
    }
    values.columns = options->hidden_size;
    ffn.result = mw_node_tensor(graph, "result", values);
    values.columns = pre;
    if (layer->is_backward)
        ffn.pre_gradient = mw_node_tensor(graph, "pre-activation gradient", values);
    values.role = layer->is_backward ? MW_ROLE_INPUT : MW_ROLE_SAVED;
    ffn.saved = pass->saved = mw_node_tensor(graph, "pre-activation", mw_optional(values));
    if (layer->is_backward && options->shared_gate)
        ffn.scores =
            mw_node_tensor(graph, "logit gradient", mw_like(x, MW_ROLE_SCRATCH, MW_FLOAT32, 1));
    return ffn;
}

/* All of it is background work, which fills the time in which tokens travel. */
static mw_status add_shared(mw_graph *graph, const mw_block_options *options, mw_block_pass *pass)
{
    mw_ffn ffn = describe_shared(graph, options, pass);
    mw_linear_options of_gate = {.common = {.tiling.background = true, .sources = {ffn.x}},
                                 .after = ffn.after};
    mw_linear_spec gate = {.name = "logit", .weight = pass->weights[SHARED_GATE]};
    if (gate.weight)
        MW_TRY(mw_linear_add(graph, &gate, of_gate));
    ffn.row_logits = gate.out;
    pass->routed.layer.tensors[MOE_ADDEND] = ffn.result;
    if (!pass->routed.layer.is_backward)
        return mw_ffn_add_forward(graph, &ffn);

    MW_TRY(mw_ffn_add_backward(graph, &ffn));
    of_gate.common.sources[0] = (mw_source){ffn.scores};
    of_gate.common.sources[1] = ffn.x;
    of_gate.common.when = (mw_condition){{ffn.wants_x}};
    gate = (mw_linear_spec){.name = "back logit",
                            .weight = gate.weight,
                            .out = ffn.result,
                            .transposed = true,
                            .addend = ffn.result};
    if (gate.weight)
        MW_TRY(mw_linear_add(graph, &gate, of_gate));
    MW_TRY(mw_linear_add_gradient(graph, "gate gradient", pass->gradients[SHARED_GATE], of_gate));
    return mw_ffn_add_late_gradients(graph, &ffn);
}

/* Backward, the experts' sum stays in float32, for the router to add its own term. */
static void add_callers(mw_graph *graph, mw_block_pass *pass)
{
    mw_router *router = &pass->router;
    mw_moe_layer *layer = &pass->routed.layer;
    mw_gate_add_tensors(graph, layer->is_backward, true, router);
    layer->tensors[MOE_X] = router->ports.x;
    layer->tensors[MOE_IDS] = router->ports.ids;
    layer->tensors[MOE_ROUTING] = router->ports.weights;
    layer->tensors[MOE_ROUTING_GRADIENT] = router->dweights;
    if (layer->is_backward)
        router->addend = layer->tensors[MOE_SUM] =
            mw_node_tensor(graph, "experts' x gradient",
                           mw_optional(mw_like(router->ports.x, MW_ROLE_SCRATCH, MW_FLOAT32,
                                               layer->shape.hidden)));
    else
        router->is_given = mw_node_tensor(
            graph, "routing is given",
            (mw_tensor_spec){.dtype = MW_BYTE, .rows = 1, .columns = 1, .optional = true});
    mw_moe_add_callers(graph, layer);
}

mw_status mw_block_build(mw_graph *graph, const void *given, mw_variant variant, void *memory)
{
    const mw_block_options *options = given;
    mw_block_pass *pass = memory;
    mw_stage senders[MOE_SENDERS];
    /* The CPU's graph is refused by a GPU with the first stage that it lacks. */
    variant.is_on_gpu = false;
    MW_TRY(read_options(options, variant, pass));
    add_callers(graph, pass);

    if (!variant.is_backward)
        MW_TRY(mw_router_add(graph, &pass->router));
    mw_moe_add_routing(graph, &pass->routed.layer, senders);
    if (options->shared_size) {
        add_shared_weights(graph, options, pass);
        mw_graph_enter(graph, "shared");
        MW_TRY(add_shared(graph, options, pass));
        mw_graph_leave(graph);
    }
    MW_TRY(mw_moe_add_experts(graph, &pass->routed.layer, senders));
    return variant.is_backward ? mw_router_add_backward(graph, &pass->router) : MW_OK;
}
