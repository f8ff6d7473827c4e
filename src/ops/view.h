#ifndef MW_OPS_VIEW_H
#define MW_OPS_VIEW_H

#include "base/sizes.h"
#include "megaweave/task.h"

/* Whether an optional tensor is there. One without rows can be, and still has null data. */
MW_SHARED bool mw_task_has(const mw_task *task, mw_tensor tensor)
{
    return task->views[tensor].columns != 0;
}

/* Row `row` of a view of floats. */
MW_SHARED void *mw_view_row(const mw_view *view, int64_t row)
{
    return (char *)view->data + row * view->stride * mw_float_size(view->dtype);
}

#endif
