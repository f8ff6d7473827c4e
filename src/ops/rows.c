#include "ops/rows.h"

#include "ops/linear/tiler.h"

mw_status mw_rows_add(mw_graph *graph, const char *name, const mw_task_type *type,
                      mw_rows_params *params, size_t params_bytes)
{
    mw_tensor *tensors = params->tensors;
    mw_tensor_spec in;
    MW_TRY(mw_node_operand(graph, "in", tensors[ROWS_IN], 0, MW_EXPECT_FLOAT, &in));
    params->columns = (int32_t)in.columns;
    MW_TRY(mw_node_output(graph, name, tensors[ROWS_IN], MW_ANY_DTYPE, in.columns,
                          &tensors[ROWS_OUT]));
    mw_access accesses[ROWS_OPERANDS];
    for (int i = 0; i < ROWS_OPERANDS; i++) {
        accesses[i] = i < params->by_row ? mw_by_rows(tensors[i], MW_READ) : mw_whole(tensors[i]);
        if (i < params->by_row)
            MW_TRY(mw_node_rows(graph, "an operand", tensors[i], tensors[ROWS_IN], MW_ANY_DTYPE,
                                in.columns));
    }
    /* In place, it must not begin before it is known that the launch will not start again. */
    accesses[ROWS_OUT].mode = MW_WRITE;
    for (int i = 0; i < params->by_row; i++)
        if (i != ROWS_OUT && tensors[i] == tensors[ROWS_OUT])
            accesses[i].mode = MW_UPDATE;
    mw_node_stage(graph, type,
                  (mw_stage_spec){.name = name,
                                  .params = params,
                                  .params_bytes = params_bytes,
                                  .accesses = accesses,
                                  .access_count = ROWS_OPERANDS,
                                  .groups = mw_max(1, in.parts),
                                  .scratch_bytes = 3 * in.columns * (int64_t)sizeof(float),
                                  .owner = "part",
                                  .cut = true});
    return MW_OK;
}

mw_cut mw_rows_cut(const mw_task *group)
{
    const mw_rows_params *params = group->params;
    if (!mw_task_has(group, params->tensors[ROWS_OUT]))
        return (mw_cut){0};
    return mw_cut_rows(group, mw_task_region(group, ROWS_IN).rows, params->columns);
}

mw_status mw_rows_operands(const mw_task *task, mw_view views[ROWS_OPERANDS],
                           const mw_kernels **kernels)
{
    const mw_rows_params *params = task->params;
    for (int i = 0; i < ROWS_OPERANDS; i++) {
        views[i] = task->views[params->tensors[i]];
        if (i >= params->by_row)
            continue;
        MW_TRY(mw_node_piece(task, i, params->tensors[i], task->piece.rows, &views[i]));
        if (!views[i].data)
            return mw_fail(MW_ERROR_ARGUMENT, "an operand of a row-wise stage is absent");
    }
    return mw_kernels_get(kernels);
}
