/* Adding a product to a graph. */
#include <inttypes.h>

#include "megaweave/stages.h"
#include "ops/activation.h"
#include "ops/collective/slices.h"
#include "ops/linear/product.h"

static mw_status read_weight(mw_graph *graph, const char *use, mw_tensor tensor,
                             mw_tensor_spec *weight)
{
    MW_TRY(mw_node_operand(graph, use, tensor, 0, 0, weight));
    if (weight->role != MW_ROLE_WEIGHT)
        MW_TRY(mw_node_operand(graph, use, tensor, 0, MW_EXPECT_FLOAT, weight));
    return mw_check_range("the weight's fixed rows", weight->rows, 1, MW_MAX_COLUMNS);
}

static mw_status read_activation(mw_graph *graph, const mw_linear_spec *spec,
                                 const mw_tensor_spec *weight, mw_product_params *p)
{
    p->is_activated = spec->activation;
    if (!spec->activation) {
        return spec->up_weight || spec->up_bias || spec->pre_activation || spec->interleaved
                   ? mw_fail(MW_ERROR_ARGUMENT, "it has no activation, and so no gate and up")
                   : MW_OK;
    }
    p->activation = *spec->activation;
    MW_TRY(mw_activation_read(&p->activation));
    p->shape.halves = p->activation.kind == MW_RELU2 ? 1 : 2;
    p->interleaved = spec->interleaved && p->shape.halves == 2 && !spec->up_weight;
    p->joins_terms = spec->interleaved && spec->up_weight;
    if (!spec->up_weight) {
        if (p->shape.columns % p->shape.halves || spec->up_bias)
            return mw_fail(MW_ERROR_ARGUMENT,
                           "it needs an `up_weight`, or a weight with as many up "
                           "outputs as gate ones and no `up_bias`");
        p->shape.columns /= p->shape.halves;
        return MW_OK;
    }
    mw_tensor_spec up;
    MW_TRY(read_weight(graph, "up_weight", spec->up_weight, &up));
    if (p->shape.halves == 1 || (spec->interleaved && spec->up_bias) || up.rows != weight->rows ||
        up.columns != weight->columns || up.experts != weight->experts ||
        (up.experts && up.sharded != weight->sharded))
        return mw_fail(MW_ERROR_ARGUMENT,
                       "an `up_weight` has the shape of the weight, and needs an "
                       "activation with a gate. An interleaved bias leaves none for `up_bias`");
    return mw_node_vector(graph, "up_bias", spec->up_bias, up.experts, p->shape.columns);
}

/* All that has a row for each of the input's. */
static mw_status check_rows(mw_graph *graph, mw_linear_spec *spec, const mw_linear_options *options,
                            const mw_product_params *p)
{
    mw_tensor in = mw_source_index(p->common.sources[0]);
    int64_t columns = p->shape.columns;
    if (spec->out == in)
        return mw_fail(MW_ERROR_ARGUMENT, "a product cannot overwrite its input");
    if (p->grains)
        MW_TRY(mw_slice_output(graph, options->is_wider ? "hidden" : spec->name, in,
                               spec->sliced_columns, &spec->out));
    else if (!options->only_pre_activation)
        MW_TRY(mw_node_output(graph, spec->name, in, MW_ANY_DTYPE,
                              options->is_wider && spec->out ? 0 : columns, &spec->out));
    MW_TRY(mw_node_rows(graph, "pre_activation", spec->pre_activation, in, MW_FLOAT32,
                        columns * p->shape.halves));
    MW_TRY(mw_node_rows(graph, "the adapter's output", options->update, in, MW_FLOAT32,
                        columns * p->shape.halves));
    MW_TRY(mw_node_rows(graph, "row_logits", spec->row_logits, in, MW_FLOAT32, 1));
    return mw_node_rows(graph, "addend", spec->addend, in, MW_ANY_DTYPE,
                        options->is_wider ? 0 : mw_max(columns, spec->sliced_columns));
}

static mw_access by_tiles(mw_tensor tensor, mw_access_mode mode)
{
    return (mw_access){tensor, mode, .row_axis = MW_AXIS_ROWS, .column_axis = MW_AXIS_COLUMNS};
}

static mw_status add_stage(mw_graph *graph, const mw_linear_spec *spec,
                           const mw_linear_options *options, mw_product_params *p)
{
    const mw_kernels *kernels = NULL;
    mw_tensor_spec in;
    mw_tensor_spec out = {0};
    mw_span span = p->common.tiling.bounds ? MW_OWN : MW_ALL;
    bool accumulates = spec->addend && spec->addend == spec->out;
    mw_access_mode writing = p->grains ? MW_SEND : MW_WRITE;
    mw_access accesses[PRODUCT_ACCESSES] = {
        [PRODUCT_OUT] = by_tiles(spec->out, accumulates ? MW_UPDATE : writing),
        [PRODUCT_GATES] = mw_by_rows(spec->pre_activation, MW_WRITE),
        [PRODUCT_UPS] = mw_by_rows(spec->pre_activation, MW_WRITE),
        [PRODUCT_WEIGHT] = {spec->weight, MW_READ, span},
        [PRODUCT_BIAS] = {spec->bias, MW_READ, span},
        [PRODUCT_UP_WEIGHT] = {spec->up_weight, MW_READ, span},
        [PRODUCT_UP_BIAS] = {spec->up_bias, MW_READ, span},
        [PRODUCT_ADDEND] = by_tiles(spec->addend, accumulates ? MW_UPDATE : MW_READ),
        [PRODUCT_LOGITS] = mw_by_rows(spec->row_logits, MW_READ),
        [PRODUCT_QUANTIZED] = mw_whole(p->common.quantized),
        [PRODUCT_UPDATE] = mw_by_rows(p->update, MW_READ)};
    MW_TRY(mw_source_declare(graph, p->common.sources[0], p->shape.k_size, options->is_wider,
                             MW_AXIS_ROWS, accesses + PRODUCT_IN));
    MW_TRY(mw_node_operand(graph, "in", accesses[PRODUCT_IN].tensor, 0, 0, &in));
    if (spec->out)
        MW_TRY(mw_node_operand(graph, "out", spec->out, 0, 0, &out));
    bool needs_sums =
        p->is_activated || spec->addend || out.dtype != MW_FLOAT32 || out.role != MW_ROLE_SCRATCH;
    mw_limit_tiles(&p->shape, needs_sums);
    MW_TRY(mw_kernels_get(&kernels));

    /* A grouped stage takes its groups from its output, and so skips the experts without rows. */
    int64_t groups = options->keeps_cut ? mw_max(1, in.parts) : 1;
    mw_linear_stage(
        graph, &mw_product_task, options->first_expert,
        (mw_stage_spec){.name = spec->name,
                        .task_class = MW_CLASS_MATRIX,
                        .params = p,
                        .params_bytes = sizeof *p,
                        .accesses = accesses,
                        .access_count = PRODUCT_ACCESSES,
                        .groups = p->common.tiling.bounds ? 0 : groups,
                        .owner = options->keeps_cut ? "part" : NULL,
                        .scratch_bytes = mw_product_scratch(kernels, &p->shape, needs_sums)});
    return MW_OK;
}

mw_status mw_linear_add(mw_graph *graph, mw_linear_spec *spec, mw_linear_options options)
{
    mw_tensor_spec weight;
    MW_TRY(read_weight(graph, "weight", spec->weight, &weight));
    mw_product_params p = {.common = options.common,
                           .shape = {.k_size = spec->transposed ? weight.rows : weight.columns,
                                     .columns = spec->transposed ? weight.columns : weight.rows,
                                     .halves = 1,
                                     .max_columns = options.max_columns},
                           .scale = spec->scale != 0 ? spec->scale : 1,
                           .precision = spec->precision,
                           .transposed = spec->transposed};
    MW_TRY(mw_check_range("precision", spec->precision, 0, MW_PRECISION_BFLOAT16));
    mw_tiling *tiling = &p.common.tiling;
    MW_TRY(mw_node_vector(graph, "bias", spec->bias, weight.experts,
                          p.shape.columns * (spec->interleaved && spec->up_weight ? 2 : 1)));
    MW_TRY(read_activation(graph, spec, &weight, &p));
    if (spec->sliced_columns) {
        MW_TRY(mw_slice_read(graph, spec->sliced_columns, MW_SLICE_GRAIN, p.shape.columns,
                             &p.first_column));
        p.grains = mw_slice_grains(spec->sliced_columns, MW_SLICE_GRAIN);
    }
    MW_TRY(mw_linear_bounds(graph, mw_source_index(p.common.sources[0]), &weight, &tiling->bounds));
    MW_TRY(check_rows(graph, spec, &options, &p));
    if (tiling->bounds && spec->out)
        MW_TRY(mw_linear_bounds(graph, spec->out, &weight, &(mw_tensor){0}));
    if (!tiling->bounds || tiling->row_work == 0)
        tiling->row_work = (double)p.shape.k_size * (double)(p.shape.columns * p.shape.halves);
    tiling->background |= spec->background;
    p.common.lent = spec->out ? spec->pre_activation : 0;
    p.out = spec->out;
    p.pre_activation = spec->pre_activation;
    p.weight = spec->weight;
    p.up_weight = spec->up_weight;
    p.update = options.update;
    p.addend = spec->addend;
    p.row_logits = spec->row_logits;
    mw_tensor_spec in;
    MW_TRY(mw_node_operand(graph, "in", p.common.sources[0].tensor, 0, 0, &in));
    if (options.rounds_once && spec->precision >= MW_PRECISION_INT8 && !spec->transposed &&
        !in.bounds)
        p.common.quantized = mw_linear_add_quantize(graph, spec->name, p.common.sources[0].tensor,
                                                    p.shape.k_size, spec->weight);
    return add_stage(graph, spec, &options, &p);
}

static mw_tensor add(mw_graph *graph, mw_status status, mw_linear_spec *spec,
                     mw_linear_options options)
{
    options.common.sources[0].tensor = spec->in;
    if (status == MW_OK && !spec->in)
        status = mw_fail(MW_ERROR_ARGUMENT, "`in` is no tensor of the graph");
    if (status == MW_OK)
        status = mw_linear_add(graph, spec, options);
    return mw_node_finish(graph, spec->name, status, spec->out);
}

mw_tensor mw_graph_linear(mw_graph *graph, const mw_linear_spec *given)
{
    mw_linear_spec spec;
    mw_status status = mw_struct_read("mw_linear_spec", given, sizeof spec, &spec);
    return add(graph, status, &spec, (mw_linear_options){.rounds_once = true});
}

mw_tensor mw_graph_matmul(mw_graph *graph, const mw_matmul_spec *given)
{
    mw_matmul_spec spec;
    mw_status status = mw_struct_read("mw_matmul_spec", given, sizeof spec, &spec);
    if (status == MW_OK)
        status = mw_check_count("tile_columns", spec.tile_columns);
    mw_linear_spec linear = {.name = spec.name,
                             .in = spec.in,
                             .weight = spec.weight,
                             .bias = spec.bias,
                             .out = spec.out,
                             .transposed = spec.in_out};
    return add(graph, status, &linear,
               (mw_linear_options){.keeps_cut = true, .max_columns = spec.tile_columns});
}
