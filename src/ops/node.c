#include "ops/node.h"

#include <inttypes.h>

mw_tensor mw_node_tensor(mw_graph *graph, const char *name, mw_tensor_spec spec)
{
    spec.size = sizeof spec;
    spec.name = name;
    return mw_graph_tensor(graph, &spec);
}

mw_status mw_node_operand(mw_graph *graph, const char *use, mw_tensor tensor, int64_t columns,
                          unsigned traits, mw_tensor_spec *spec)
{
    *spec = (mw_tensor_spec){.size = sizeof *spec};
    if (mw_graph_tensor_spec(graph, tensor, spec) != MW_OK)
        return mw_fail(MW_ERROR_ARGUMENT, "`%s` is no tensor of the graph", use);
    if (traits & MW_EXPECT_FLOAT && spec->dtype != MW_ANY_DTYPE && !mw_dtype_is_float(spec->dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" is %s, and must be a float dtype", spec->name,
                       mw_dtype_name(spec->dtype));
    if (!spec->columns || spec->columns > MW_MAX_COLUMNS)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" needs fixed columns, at most %d", spec->name,
                       MW_MAX_COLUMNS);
    if (columns && spec->columns != columns)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" has %" PRId64 " columns, and needs %" PRId64,
                       spec->name, spec->columns, columns);
    mw_graph_expect(graph, tensor, traits, 0);
    return MW_OK;
}

mw_status mw_node_rows(mw_graph *graph, const char *use, mw_tensor tensor, mw_tensor like,
                       mw_dtype dtype, int64_t columns)
{
    mw_tensor_spec spec;
    if (!tensor)
        return MW_OK;
    MW_TRY(mw_node_operand(
        graph, use, tensor, columns,
        dtype == MW_ANY_DTYPE ? MW_EXPECT_FLOAT : MW_EXPECT_DENSE | MW_EXPECT_ALIGNED, &spec));
    if (dtype != MW_ANY_DTYPE && spec.dtype != dtype)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" must be declared %s", spec.name,
                       mw_dtype_name(dtype));
    if (spec.role == MW_ROLE_WEIGHT || spec.role == MW_ROLE_GRADIENT)
        return mw_fail(MW_ERROR_ARGUMENT, "`%s` cannot be the weight \"%s\"", use, spec.name);
    mw_graph_expect(graph, tensor, 0, like);
    return MW_OK;
}

mw_status mw_node_vector(mw_graph *graph, const char *use, mw_tensor tensor, int64_t experts,
                         int64_t columns)
{
    mw_tensor_spec spec;
    if (!tensor)
        return MW_OK;
    MW_TRY(
        mw_node_operand(graph, use, tensor, columns, MW_EXPECT_FLOAT | MW_EXPECT_ROW_MAJOR, &spec));
    if (spec.rows != 1 || spec.experts != experts)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" needs one row, and %" PRId64 " experts",
                       spec.name, experts);
    return MW_OK;
}

mw_status mw_node_required(mw_graph *graph, mw_tensor tensor)
{
    mw_tensor_spec spec = {.size = sizeof spec};
    MW_TRY(mw_graph_tensor_spec(graph, tensor, &spec));
    return spec.optional || spec.role == MW_ROLE_SAVED
               ? mw_fail(MW_ERROR_ARGUMENT, "\"%s\" must always be there", spec.name)
               : MW_OK;
}

mw_status mw_node_output(mw_graph *graph, const char *name, mw_tensor like, mw_dtype dtype,
                         int64_t columns, mw_tensor *out)
{
    mw_tensor_spec spec;
    if (*out)
        return mw_node_rows(graph, "out", *out, like, dtype, columns);
    MW_TRY(mw_node_operand(graph, "in", like, 0, 0, &spec));
    *out = mw_node_tensor(graph, name,
                          (mw_tensor_spec){.dtype = dtype == MW_ANY_DTYPE ? MW_FLOAT32 : dtype,
                                           .rows = spec.rows,
                                           .columns = columns,
                                           .like = like,
                                           .parts = spec.scattered ? 0 : spec.parts,
                                           .grain = spec.grain,
                                           .bounds = spec.bounds});
    return MW_OK;
}

mw_stage mw_node_stage(mw_graph *graph, const mw_task_type *type, mw_stage_spec stage)
{
    mw_graph_require(graph, mw_task_register(type));
    stage.size = sizeof stage;
    stage.task = type->name;
    return mw_graph_stage(graph, &stage);
}

mw_tensor mw_node_finish(mw_graph *graph, const char *name, mw_status status, mw_tensor out)
{
    if (status == MW_OK)
        return out;
    if (name)
        mw_fail(status, "stage \"%s\": %s", name, mw_last_error());
    mw_graph_require(graph, status);
    return 0;
}

bool mw_condition_holds(const mw_task *task, const mw_condition *condition)
{
    bool has_any = false;
    if (task->views[condition->unless].data)
        return false;
    for (int i = 0; i < MW_MAX_CONDITIONS; i++) {
        if (mw_task_has(task, condition->any[i]))
            return true;
        has_any |= condition->any[i] != 0;
    }
    return !has_any;
}

mw_status mw_node_piece(const mw_task *task, int access, mw_tensor tensor, int64_t rows,
                        mw_view *piece)
{
    *piece = task->views[tensor];
    if (!piece->columns)
        return MW_OK;
    mw_region region = mw_task_region(task, access);
    if (region.rows != rows || region.row < 0 || rows > piece->rows - region.row)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "part %" PRId64 " needs %" PRId64
                       " rows in one operand of a node, and has %" PRId64 " from row %" PRId64
                       " of %" PRId64 " in another",
                       task->group, rows, region.rows, region.row, piece->rows);
    if (piece->data)
        piece->data = (char *)piece->data + (region.row * piece->stride + region.column) *
                                                (int64_t)mw_dtype_size(piece->dtype);
    piece->rows = rows;
    piece->columns = region.columns;
    return MW_OK;
}
