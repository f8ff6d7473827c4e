#include "ops/stages/common.h"

#include <inttypes.h>

enum {
    /* Scratch for rows of this width can be sized without a check. */
    MAX_COLUMNS = 1 << 30
};

mw_status mw_stages_operand(const mw_graph *graph, const char *use, mw_tensor tensor,
                            int64_t columns, mw_tensor_spec *spec)
{
    *spec = (mw_tensor_spec){.size = sizeof *spec};
    if (mw_graph_tensor_spec(graph, tensor, spec) != MW_OK)
        return mw_fail(MW_ERROR_ARGUMENT, "`%s` is no tensor of the graph", use);
    if (spec->dtype != MW_ANY_DTYPE && !mw_dtype_is_float(spec->dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" is %s, and must be a float dtype", spec->name,
                       mw_dtype_name(spec->dtype));
    if (!spec->columns || spec->columns > MAX_COLUMNS)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" needs fixed columns, at most %d", spec->name,
                       MAX_COLUMNS);
    if (columns && spec->columns != columns)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" has %" PRId64 " columns, and needs %" PRId64,
                       spec->name, spec->columns, columns);
    return MW_OK;
}

mw_status mw_stages_vector(const mw_graph *graph, const char *use, mw_tensor tensor,
                           int64_t columns)
{
    mw_tensor_spec spec = {.rows = 1};
    if (tensor)
        MW_TRY(mw_stages_operand(graph, use, tensor, columns, &spec));
    return spec.rows == 1 ? MW_OK : mw_fail(MW_ERROR_ARGUMENT, "\"%s\" needs one row", spec.name);
}

mw_status mw_stages_output(mw_graph *graph, const char *name, mw_tensor like, int64_t columns,
                           mw_tensor *out)
{
    mw_tensor_spec spec;
    if (*out)
        return mw_stages_operand(graph, "out", *out, columns, &spec);
    MW_TRY(mw_stages_operand(graph, "in", like, 0, &spec));
    *out = mw_graph_tensor(graph, &(mw_tensor_spec){.size = sizeof spec,
                                                    .name = name,
                                                    .rows = spec.rows,
                                                    .columns = columns,
                                                    .like = like,
                                                    .parts = spec.scattered ? 0 : spec.parts,
                                                    .grain = spec.grain,
                                                    .bounds = spec.bounds});
    return MW_OK;
}

mw_status mw_stages_add(mw_graph *graph, const mw_task_type *type, mw_stage_spec stage)
{
    MW_TRY(mw_task_register(type));
    /* With the groups given, none is skipped, so an output with more rows is noticed. */
    mw_tensor_spec first = {.size = sizeof first};
    MW_TRY(mw_graph_tensor_spec(graph, stage.accesses[0].tensor, &first));
    stage.groups = stage.groups ? stage.groups : first.parts;
    stage.size = sizeof stage;
    stage.task = type->name;
    stage.owner = "part";
    mw_graph_stage(graph, &stage);
    return MW_OK;
}

mw_tensor mw_stages_finish(mw_graph *graph, const char *name, mw_status status, mw_tensor out)
{
    if (status == MW_OK)
        return out;
    mw_fail(status, "stage \"%s\": %s", name ? name : "", mw_last_error());
    mw_graph_require(graph, status);
    return 0;
}

mw_status mw_stages_operands(const mw_task *task, int count, int by_row, mw_view *views,
                             const mw_kernels **kernels)
{
    for (int i = 0; i < count; i++) {
        views[i] = mw_task_operand(task, i);
        if (!mw_dtype_is_float(views[i].dtype))
            return mw_fail(MW_ERROR_ARGUMENT, "an operand of a ready-made stage is %s",
                           mw_dtype_name(views[i].dtype));
        if (i < by_row && views[i].rows != views[0].rows)
            return mw_fail(MW_ERROR_ARGUMENT,
                           "part %" PRId64 " has %" PRId64 " rows in one operand of a ready-made "
                           "stage, and %" PRId64 " in another",
                           task->group, views[0].rows, views[i].rows);
    }
    return mw_kernels_get(kernels);
}
