/* What the linear node's stages share: their inputs, their groups, and their names in a dump. */
#include <inttypes.h>

#include "megaweave/adapter.h"
#include "ops/linear/linear.h"

mw_status mw_source_declare(mw_graph *graph, mw_source source, int64_t columns, bool is_wider,
                            mw_axis row_axis, mw_access *accesses)
{
    mw_tensor_spec spec;
    accesses[0] = (mw_access){.tensor = mw_source_index(source), .row_axis = row_axis};
    accesses[1] = mw_whole(source.addresses ? source.tensor : 0);
    accesses[2] = (mw_access){.tensor = source.others};
    if (!source.tensor)
        return MW_OK;
    MW_TRY(mw_node_rows(graph, "in", source.tensor, 0, MW_ANY_DTYPE, is_wider ? 0 : columns));
    MW_TRY(mw_node_operand(graph, "in", source.tensor, 0, 0, &spec));
    return mw_check_range("the input's columns", spec.columns, source.first_column + columns,
                          INT32_MAX);
}

mw_status mw_source_rows(const mw_task *task, mw_source source, int access, int64_t count,
                         mw_rows *rows)
{
    static const float one = 1;
    mw_view view;
    *rows = (mw_rows){.base = &one};
    if (!source.tensor)
        return MW_OK;
    MW_TRY(mw_node_piece(task, access, mw_source_index(source), count, &view));
    if (!view.columns)
        return mw_fail(MW_ERROR_ARGUMENT, "a matrix product lacks its input");
    *rows = (mw_rows){.first = source.first_column, .dtype = task->views[source.tensor].dtype};
    if (source.addresses) {
        rows->table = (const void *const *)view.data;
    } else {
        rows->base = view.data;
        rows->stride = view.stride;
    }
    return MW_OK;
}

static mw_status bind(mw_operand *operand)
{
    const mw_linear_common *common = operand->params;
    const mw_alias *alias = operand->is_output ? &common->output : &common->input;
    for (const mw_source *source = common->sources; source < common->sources + 2; source++) {
        if (operand->tensor == source->addresses) {
            operand->use = MW_OPERAND_VALUES;
            operand->points_to = source->tensor;
        } else if (source->addresses && operand->tensor == source->tensor) {
            operand->use = MW_OPERAND_HIDDEN;
        }
    }
    if (operand->tensor == common->quantized)
        operand->use = MW_OPERAND_HIDDEN;
    if (operand->tensor == alias->tensor) {
        operand->name = alias->name;
        operand->columns = alias->columns;
    }
    operand->materialize = operand->is_output && operand->tensor == common->lent;
    return MW_OK;
}

void mw_linear_stage(mw_graph *graph, const mw_task_type *type, int64_t first_expert,
                     mw_stage_spec stage)
{
    const mw_linear_common *common = stage.params;
    mw_graph_require(graph,
                     mw_adapter_register(&(mw_adapter){sizeof(mw_adapter), "linear.", bind}));
    stage.cut = true;
    stage.own_regions = type->region != NULL;
    stage.background = common->tiling.background;
    if (common->tiling.bounds) {
        stage.owner = "expert";
        stage.first_owner = first_expert;
    }
    mw_node_stage(graph, type, stage);
}

mw_status mw_linear_bounds(mw_graph *graph, mw_tensor tensor, const mw_tensor_spec *weight,
                           mw_tensor *bounds)
{
    mw_tensor_spec spec;
    mw_tensor_spec table;
    *bounds = 0;
    if (!weight->experts)
        return MW_OK;
    MW_TRY(mw_node_operand(graph, "in", tensor, 0, 0, &spec));
    if (!spec.bounds || spec.parts != weight->parts ||
        mw_node_operand(graph, "bounds", spec.bounds, 0, 0, &table) != MW_OK ||
        table.rows != spec.parts + 1)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "\"%s\" needs a part for each of %" PRId64 " experts, and `bounds` with one "
                       "row more",
                       spec.name, weight->parts);
    *bounds = spec.bounds;
    return MW_OK;
}
