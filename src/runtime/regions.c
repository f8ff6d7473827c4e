#include "runtime/regions.h"

#include "formats/weight.h"
#include "runtime/arguments.h"

mw_region mw_share_rows(const mw_launch *launch, const mw_image_stage *stage, mw_tensor tensor,
                        int64_t group)
{
    return mw_group_share(&launch->image, launch->tables, stage, tensor, group);
}

mw_region mw_access_share(const mw_worker *worker, const mw_image_access *access)
{
    const mw_view *view = &worker->task.views[access->tensor];
    if (access->span == MW_OWN && view->data)
        return mw_share_rows(worker->launch, worker->stage, access->tensor, worker->task.group);
    return (mw_region){.rows = view->data ? view->rows : 0, .columns = view->columns};
}

static const mw_image_access *find_access(const mw_worker *worker, int index)
{
    static const mw_image_access none = {.span = MW_ALL};
    return index >= 0 && index < worker->stage->accesses
               ? &worker->launch->image.accesses[worker->stage->first_access + index]
               : &none;
}

/* Narrows a run of rows or columns to the tile's piece of it. */
static void follow(const mw_region *piece, mw_axis axis, int64_t *first, int64_t *count)
{
    int64_t skipped = mw_min(*count, axis == MW_AXIS_ROWS ? piece->row : piece->column);
    *first += skipped;
    *count = mw_min(*count - skipped, axis == MW_AXIS_ROWS ? piece->rows : piece->columns);
}

mw_region mw_task_region(const mw_task *task, int access)
{
    const mw_worker *worker = mw_worker_of(task);
    const mw_launch *launch = worker->launch;
    const mw_image_access *record = find_access(worker, access);
    mw_region region = mw_access_share(worker, record);
    if (!task->tiles)
        return region;
    if (record->row_axis && worker->stage->is_cut)
        follow(&task->piece, (mw_axis)record->row_axis, &region.row, &region.rows);
    if (record->column_axis && worker->stage->is_cut)
        follow(&task->piece, (mw_axis)record->column_axis, &region.column, &region.columns);
    if (record->tile_columns) {
        region.column = mw_min(region.columns, mw_times(task->tile, record->tile_columns));
        region.columns = mw_min(region.columns - region.column, record->tile_columns);
    }
    if (worker->stage->own_regions && !record->implied && task->views[record->tensor].data)
        launch->program->types[worker->stage - launch->image.stages]->region(
            task, access, record->tensor, &region);
    return region;
}

mw_view mw_task_operand(const mw_task *task, int access)
{
    mw_view view = task->views[find_access(mw_worker_of(task), access)->tensor];
    mw_region region = mw_task_region(task, access);
    if (view.data)
        view.data = (char *)view.data +
                    (region.row * view.stride + region.column) * (int64_t)mw_dtype_size(view.dtype);
    view.rows = region.rows;
    view.columns = region.columns;
    return view;
}

mw_weight mw_task_weight(const mw_task *task, int access)
{
    const mw_launch *launch = mw_worker_of(task)->launch;
    mw_tensor number = find_access(mw_worker_of(task), access)->tensor;
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    const mw_view *view = &task->views[number];
    if (!view->data || !mw_tensor_is_weight(tensor))
        return (mw_weight){view->data, view->dtype, {0, view->stride, 1}};
    const mw_weight *weight = &launch->program->ports[number].current->weight;
    return tensor->experts ? mw_weight_at(weight, mw_min(task->group, view->rows - 1), 0, 0)
                           : *weight;
}

int mw_task_accumulates(const mw_task *task, int access)
{
    const mw_launch *launch = mw_worker_of(task)->launch;
    mw_tensor number = find_access(mw_worker_of(task), access)->tensor;
    return launch->image.tensors[number].role == MW_ROLE_GRADIENT &&
           launch->program->ports[number].current->accumulate;
}
