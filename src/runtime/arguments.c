#include "runtime/arguments.h"

#include <inttypes.h>

#include "formats/weight.h"

static mw_status blame(const mw_sections *image, mw_tensor tensor)
{
    return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" %s", image->blob + image->tensors[tensor].name,
                   mw_last_error());
}

static mw_status fit(const char *what, int64_t wanted, int64_t *given)
{
    if (*given < 0)
        return mw_fail(MW_ERROR_ARGUMENT, "has %" PRId64 " %s", *given, what);
    if (wanted >= 0 && *given && *given != wanted)
        return mw_fail(MW_ERROR_ARGUMENT, "has %" PRId64 " %s, where %" PRId64 " are needed",
                       *given, what, wanted);
    *given = mw_max(*given, wanted);
    return MW_OK;
}

static mw_status weight_from_view(const mw_image_tensor *tensor, mw_view view, mw_weight *weight)
{
    if (tensor->experts && view.data)
        return mw_fail(MW_ERROR_ARGUMENT, "has experts, and so needs an mw_weight");
    MW_TRY(fit("rows", tensor->rows, &view.rows));
    MW_TRY(fit("columns", tensor->columns, &view.columns));
    *weight = (mw_weight){view.data, view.dtype, {0, view.stride, view.stride != 0}};
    return MW_OK;
}

static mw_status hold_weight(const mw_image *image, const mw_image_tensor *tensor,
                             const mw_argument *argument, mw_held *held)
{
    mw_weight_shape shape = {mw_tensor_matrices(image, tensor), tensor->rows, tensor->columns};
    held->accumulate = argument->accumulate;
    if (argument->weight)
        held->weight = *argument->weight;
    else
        MW_TRY(weight_from_view(tensor, argument->view, &held->weight));
    /* A rank without experts has nothing to pass, yet its weight counts as being there. */
    if (!shape.experts)
        held->weight = (mw_weight){0};
    held->view = (mw_view){.dtype = MW_ANY_DTYPE};
    if (!held->weight.data && shape.experts)
        return MW_OK;
    MW_TRY(mw_weight_resolve(&held->weight, shape, tensor->role == MW_ROLE_GRADIENT));
    held->view = mw_weight_view(&held->weight, shape, tensor->experts);
    return MW_OK;
}

static mw_status hold(const mw_sections *image, const mw_argument *argument, mw_held *held)
{
    const mw_image_tensor *tensor = &image->tensors[argument->tensor];
    mw_status status = MW_OK;
    held->view = argument->view;
    if (mw_tensor_is_weight(tensor))
        status = hold_weight(image->image, tensor, argument, held);
    else if (argument->weight)
        status = mw_fail(MW_ERROR_ARGUMENT, "is no weight, and takes a view");
    else if (!mw_tensor_is_callers(tensor) && argument->view.data)
        status = mw_fail(MW_ERROR_ARGUMENT, "lies in the workspace, and takes no memory");
    return status == MW_OK ? MW_OK : blame(image, argument->tensor);
}

static mw_status check_numbers(const mw_image *image, const mw_argument *arguments, int count)
{
    if (count < 0 || (count && !arguments))
        return mw_fail(MW_ERROR_ARGUMENT, "the call's %d arguments are missing", count);
    for (int i = 0; i < count; i++)
        if (arguments[i].tensor < 0 || arguments[i].tensor >= image->tensors.count)
            return mw_fail(MW_ERROR_ARGUMENT, "argument %d is for tensor %d, which does not exist",
                           i, arguments[i].tensor);
    return MW_OK;
}

static mw_status bind(mw_program *program, const mw_argument *arguments, int count)
{
    MW_TRY(check_numbers(program->image, arguments, count));
    for (int i = 0; i < count; i++)
        if (arguments[i].tensor)
            MW_TRY(hold(&program->sections, &arguments[i], &(mw_held){0}));
    for (int i = 0; i < count; i++) {
        mw_held *bound = &program->ports[arguments[i].tensor].bound;
        if (arguments[i].tensor)
            hold(&program->sections, &arguments[i], bound);
        if (!bound->view.data && !arguments[i].weight)
            bound->view = (mw_view){.dtype = MW_ANY_DTYPE};
    }
    return MW_OK;
}

mw_status mw_program_bind(mw_program *program, const mw_argument *arguments, int count)
{
    if (!program)
        return mw_fail(MW_ERROR_ARGUMENT, "the program is null");
    MW_TRY(mw_workspace_lock(program->workspace));
    mw_status status = bind(program, arguments, count);
    mw_workspace_unlock(program->workspace);
    return status;
}

mw_status mw_arguments_read(const mw_launch *launch, const mw_call *call, bool reserving)
{
    const mw_program *program = launch->program;
    for (mw_tensor tensor = 1; tensor < program->image->tensors.count; tensor++) {
        mw_port *port = &program->ports[tensor];
        port->current = &port->bound;
        port->bytes = 0;
        program->views[tensor] = port->bound.view;
    }
    MW_TRY(check_numbers(program->image, call->arguments, call->argument_count));
    for (int i = 0; i < call->argument_count; i++) {
        const mw_argument *argument = &call->arguments[i];
        if (!argument->tensor)
            continue;
        mw_port *port = &program->ports[argument->tensor];
        MW_TRY(hold(&launch->image, argument, &port->given));
        port->current = &port->given;
        program->views[argument->tensor] = port->given.view;
        if (reserving && launch->image.tensors[argument->tensor].capacity) {
            mw_mark *mark = mw_mark_of(launch, argument->tensor);
            mark->rows = mw_max(mark->rows, argument->view.rows);
        }
    }
    return MW_OK;
}

static mw_status shape_view(const mw_image_tensor *tensor, int64_t rows, bool reserving,
                            mw_view *view)
{
    if (!mw_dtype_size(view->dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "is missing, or has an unknown dtype");
    if (tensor->dtype != MW_ANY_DTYPE && view->dtype != (mw_dtype)tensor->dtype)
        return mw_fail(MW_ERROR_ARGUMENT, "is %s, where %s is needed", mw_dtype_name(view->dtype),
                       mw_dtype_name((mw_dtype)tensor->dtype));
    MW_TRY(fit("rows", rows, &view->rows));
    MW_TRY(fit("columns", tensor->columns ? tensor->columns : -1, &view->columns));
    if (!view->stride)
        view->stride = view->columns;
    if (view->stride < (tensor->role == MW_ROLE_OUTPUT && view->rows > 1 ? view->columns : 0))
        return mw_fail(MW_ERROR_ARGUMENT, "has a stride of %" PRId64 " for %" PRId64 " columns",
                       view->stride, view->columns);
    if (mw_view_bytes(view) == MW_TOO_LARGE || mw_times(view->columns, 8) == MW_TOO_LARGE)
        return mw_fail(MW_ERROR_ARGUMENT, "has %" PRId64 " rows, and its size overflows 64 bits",
                       view->rows);
    if (!view->data && view->rows && view->columns && !reserving)
        return mw_fail(MW_ERROR_ARGUMENT, "has %" PRId64 " rows and a null pointer", view->rows);
    return MW_OK;
}

mw_status mw_argument_shape(const mw_launch *launch, mw_tensor number, int64_t rows, bool reserving)
{
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    mw_view *view = &launch->program->views[number];
    bool is_given = view->dtype != MW_ANY_DTYPE;
    mw_status status = MW_OK;
    if (mw_tensor_is_weight(tensor)) {
        if (!is_given)
            *view = (mw_view){0};
        if (!is_given && !tensor->optional && !reserving)
            status = mw_fail(MW_ERROR_ARGUMENT, "is missing, or a null pointer");
    } else if (tensor->optional && !view->data) {
        *view = (mw_view){.columns = is_given && !rows ? tensor->columns : 0};
    } else {
        status = shape_view(tensor, rows, reserving, view);
    }
    return status == MW_OK ? MW_OK : blame(&launch->image, number);
}

static mw_status check(const mw_launch *launch, const mw_image_expectation *wanted)
{
    const mw_view *view = &launch->program->views[wanted->tensor];
    const mw_view *other = &launch->program->views[wanted->rows_of];
    if (!view->columns)
        return MW_OK;
    if (wanted->rows_of && view->rows != other->rows)
        return mw_fail(MW_ERROR_ARGUMENT, "has %" PRId64 " rows, and \"%s\" has %" PRId64,
                       view->rows, launch->image.blob + launch->image.tensors[wanted->rows_of].name,
                       other->rows);
    if (!view->rows)
        return MW_OK;
    MW_TRY(mw_expect_dtype(view->dtype, wanted->traits));
    if (wanted->traits & MW_EXPECT_ROW_MAJOR &&
        launch->program->ports[wanted->tensor].current->weight.layout != MW_LAYOUT_OUT_IN)
        return mw_fail(MW_ERROR_ARGUMENT, "must have contiguous rows");
    if (wanted->traits & MW_EXPECT_DENSE && view->rows > 1 && view->stride != view->columns)
        return mw_fail(MW_ERROR_ARGUMENT, "must have no gaps between its rows");
    if (wanted->traits & MW_EXPECT_ALIGNED &&
        (uintptr_t)view->data % mw_max(1, (int64_t)mw_dtype_size(view->dtype)))
        return mw_fail(MW_ERROR_ARGUMENT, "must be aligned to its elements");
    return MW_OK;
}

mw_status mw_arguments_check(const mw_launch *launch)
{
    const mw_image_expectation *all = mw_image_expectations(launch->image.image);
    for (int64_t i = 0; i < launch->image.image->expectations.count; i++)
        if (check(launch, &all[i]) != MW_OK)
            return blame(&launch->image, all[i].tensor);
    return MW_OK;
}
