/* The router's stages: a linear node for the logits, and the choice. */
#include "ops/linear/linear.h"
#include "ops/router/tasks.h"

static void add_stage(mw_graph *graph, const mw_router *router, const mw_task_type *type,
                      mw_condition when, mw_stage_spec stage)
{
    mw_router_params params = {router->shape, when};
    stage.params = &params;
    stage.params_bytes = sizeof params;
    stage.groups = 1;
    stage.cut = true;
    mw_node_stage(graph, type, stage);
}

static mw_linear_options reading(mw_tensor first, mw_tensor second)
{
    return (mw_linear_options){.common.sources = {{first}, {second}}};
}

static mw_status add_output(mw_graph *graph, const char *name, mw_tensor x, mw_dtype dtype,
                            int64_t columns, mw_tensor *out)
{
    MW_TRY(mw_node_output(graph, name, x, dtype, columns, out));
    return mw_node_required(graph, *out);
}

mw_status mw_router_add(mw_graph *graph, mw_router *router)
{
    const mw_gate_shape *shape = &router->shape;
    mw_router_spec *ports = &router->ports;
    MW_TRY(mw_node_vector(graph, "bias", ports->bias, 0, shape->experts));
    MW_TRY(mw_node_vector(graph, "bias_vl", ports->bias_vl, 0, shape->experts));
    MW_TRY(mw_node_rows(graph, "image_mask", ports->image_mask, ports->x, MW_BYTE, 1));
    if (ports->image_mask && !ports->bias_vl)
        return mw_fail(MW_ERROR_ARGUMENT, "there is an image_mask, and no bias_vl");
    MW_TRY(add_output(graph, "logits", ports->x, MW_FLOAT32, shape->experts, &ports->logits));
    MW_TRY(add_output(graph, "weights", ports->x, MW_FLOAT32, shape->top_k, &ports->weights));
    MW_TRY(add_output(graph, "ids", ports->x, MW_INT64, shape->top_k, &ports->ids));

    mw_linear_spec logits = {.name = "logits",
                             .weight = ports->weight,
                             .bias = ports->logit_bias,
                             .out = ports->logits,
                             .addend = ports->logit_addend,
                             .precision = MW_PRECISION_FLOAT32};
    MW_TRY(mw_linear_add(graph, &logits, reading(ports->x, 0)));
    const mw_access accesses[] = {[CHOOSE_WEIGHTS] = mw_by_rows(ports->weights, MW_WRITE),
                                  [CHOOSE_IDS] = mw_by_rows(ports->ids, MW_WRITE),
                                  [CHOOSE_LOGITS] = mw_by_rows(ports->logits, MW_READ),
                                  [CHOOSE_BIAS] = mw_whole(ports->bias),
                                  [CHOOSE_BIAS_VL] = mw_whole(ports->bias_vl),
                                  [CHOOSE_MASK] = mw_by_rows(ports->image_mask, MW_READ)};
    add_stage(graph, router, &mw_gate_task_choose, (mw_condition){.unless = router->is_given},
              (mw_stage_spec){.name = "choose",
                              .accesses = accesses,
                              .access_count = CHOOSE_MASK + 1,
                              .scratch_bytes = mw_gate_choose_scratch(shape)});
    return MW_OK;
}

mw_status mw_router_add_backward(mw_graph *graph, const mw_router *router)
{
    const mw_router_spec *ports = &router->ports;
    mw_tensor total =
        mw_node_tensor(graph, "logits gradient",
                       mw_like(ports->x, MW_ROLE_SCRATCH, MW_FLOAT32, router->shape.experts));
    const mw_access accesses[] = {[BACK_TOTAL] = mw_by_rows(total, MW_WRITE),
                                  [BACK_LOGITS] = mw_by_rows(ports->logits, MW_READ),
                                  [BACK_IDS] = mw_by_rows(ports->ids, MW_READ),
                                  [BACK_DLOGITS] = mw_by_rows(router->dlogits, MW_READ),
                                  [BACK_DWEIGHTS] = mw_by_rows(router->dweights, MW_READ),
                                  [BACK_GIVEN] = mw_by_rows(router->given_gradient, MW_WRITE)};
    add_stage(
        graph, router, &mw_gate_task_back_choose,
        (mw_condition){{router->x_gradient, router->weight_gradient, router->logit_bias_gradient,
                        router->given_gradient}},
        (mw_stage_spec){.name = "back choose",
                        .accesses = accesses,
                        .access_count = BACK_GIVEN + 1,
                        .scratch_bytes = mw_gate_padded(&router->shape) * (int64_t)sizeof(float)});

    mw_linear_spec back = {.name = "back logits",
                           .weight = ports->weight,
                           .out = router->x_gradient,
                           .transposed = true,
                           .addend = router->addend};
    MW_TRY(mw_linear_add(graph, &back, reading(total, 0)));
    MW_TRY(mw_linear_add_gradient(graph, "gate weight gradient", router->weight_gradient,
                                  reading(total, ports->x)));
    return mw_linear_add_gradient(graph, "logit_bias gradient", router->logit_bias_gradient,
                                  reading(0, total));
}

static mw_status add(mw_graph *graph, mw_router *router)
{
    mw_tensor_spec weight;
    char terms[MW_MESSAGE_BYTES];
    MW_TRY(mw_node_operand(graph, "x", router->ports.x, 0, MW_EXPECT_FLOAT, &weight));
    MW_TRY(mw_node_operand(graph, "weight", router->ports.weight, weight.columns, 0, &weight));
    MW_TRY(mw_gate_read_options(router->ports.options, (mw_gate_shape){weight.columns, weight.rows},
                                &router->shape));
    mw_gate_write_terms(&router->shape, terms, sizeof terms);
    mw_graph_term(graph, terms);
    return mw_router_add(graph, router);
}

mw_router_outputs mw_graph_router(mw_graph *graph, const mw_router_spec *given)
{
    mw_router router = {0};
    const mw_router_spec *ports = &router.ports;
    mw_status status = mw_struct_read("mw_router_spec", given, sizeof *ports, &router.ports);
    mw_graph_enter(graph, ports->name);
    status = status == MW_OK ? add(graph, &router) : status;
    mw_graph_require(graph, status);
    mw_graph_leave(graph);
    return status == MW_OK ? (mw_router_outputs){ports->logits, ports->weights, ports->ids}
                           : (mw_router_outputs){0};
}
