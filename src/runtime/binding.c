#include "runtime/binding.h"

#include <inttypes.h>
#include <string.h>

#include "base/hash.h"
#include "runtime/saved.h"

static bool is_callers(const mw_image_tensor *tensor)
{
    return tensor->role == MW_ROLE_INPUT || tensor->role == MW_ROLE_OUTPUT;
}

static mw_mark *mark_of(const mw_launch *launch, mw_tensor tensor)
{
    return (mw_mark *)launch->workspace->marks.data + launch->program->marks[tensor];
}

int64_t mw_binding_rows(const mw_launch *launch, mw_tensor number)
{
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    if (tensor->rows)
        return tensor->rows;
    if (tensor->capacity)
        return mark_of(launch, number)->rows;
    return tensor->like ? mw_times(launch->program->views[tensor->like].rows, tensor->factor) : -1;
}

static int64_t view_bytes(const mw_view *view)
{
    return mw_times(mw_times(view->rows, view->stride), (int64_t)mw_dtype_size(view->dtype));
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

static mw_status shape_argument(const mw_launch *launch, mw_tensor number, bool reserving)
{
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    mw_view *view = &launch->program->views[number];
    if (tensor->optional && !view->data) {
        *view = (mw_view){0};
        return MW_OK;
    }
    if (!mw_dtype_size(view->dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "is missing, or has an unknown dtype");
    if (tensor->dtype != MW_ANY_DTYPE && view->dtype != (mw_dtype)tensor->dtype)
        return mw_fail(MW_ERROR_ARGUMENT, "is %s, where %s is needed", mw_dtype_name(view->dtype),
                       mw_dtype_name((mw_dtype)tensor->dtype));
    MW_TRY(fit("rows", mw_binding_rows(launch, number), &view->rows));
    MW_TRY(fit("columns", tensor->columns ? tensor->columns : -1, &view->columns));
    if (!view->stride)
        view->stride = view->columns;
    if (view->stride < (tensor->role == MW_ROLE_OUTPUT && view->rows > 1 ? view->columns : 0))
        return mw_fail(MW_ERROR_ARGUMENT, "has a stride of %" PRId64 " for %" PRId64 " columns",
                       view->stride, view->columns);
    if (view_bytes(view) == MW_TOO_LARGE || mw_times(view->columns, 8) == MW_TOO_LARGE)
        return mw_fail(MW_ERROR_ARGUMENT, "has %" PRId64 " rows, and its size overflows 64 bits",
                       view->rows);
    if (!view->data && view->rows && view->columns && !reserving)
        return mw_fail(MW_ERROR_ARGUMENT, "has %" PRId64 " rows and a null pointer", view->rows);
    return MW_OK;
}

/* Only a view with a dtype was given. */
static mw_status read_arguments(const mw_launch *launch, const mw_call *call, bool reserving)
{
    int64_t tensors = launch->image.image->tensors.count;
    mw_view *views = launch->program->views;
    for (mw_tensor tensor = 1; tensor < tensors; tensor++)
        views[tensor] = (mw_view){.dtype = MW_ANY_DTYPE};
    if (call->argument_count < 0 || (call->argument_count && !call->arguments))
        return mw_fail(MW_ERROR_ARGUMENT, "the call's %d arguments are missing",
                       call->argument_count);
    for (int i = 0; i < call->argument_count; i++) {
        const mw_argument *argument = &call->arguments[i];
        if (argument->tensor < 0 || argument->tensor >= tensors)
            return mw_fail(MW_ERROR_ARGUMENT, "argument %d is for tensor %d, which does not exist",
                           i, argument->tensor);
        if (!argument->tensor)
            continue;
        const mw_image_tensor *tensor = &launch->image.tensors[argument->tensor];
        if (!is_callers(tensor) && argument->view.data)
            return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" lies in the workspace, and takes no memory",
                           launch->image.blob + tensor->name);
        views[argument->tensor] = argument->view;
        if (reserving && tensor->capacity) {
            mw_mark *mark = mark_of(launch, argument->tensor);
            mark->rows = mw_max(mark->rows, argument->view.rows);
        }
    }
    return MW_OK;
}

/* Which of the needs a tensor of the workspace counts towards. */
static int64_t *need_of(const mw_launch *launch, const mw_image_tensor *tensor, mw_needs *needs)
{
    if (tensor->role == MW_ROLE_SAVED)
        return &needs->saved_bytes;
    return tensor->symmetric && launch->workspace->group ? &needs->symmetric_bytes
                                                         : &needs->private_bytes;
}

static void add_need(int64_t *need, int64_t bytes)
{
    *need = mw_plus(*need, mw_round_up(bytes, MW_CACHE_LINE));
}

static void shape_own(mw_launch *launch, const mw_call *call, mw_tensor number, mw_needs *needs)
{
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    mw_view *view = &launch->program->views[number];
    bool is_saved = tensor->role == MW_ROLE_SAVED;
    if (tensor->capacity) {
        mw_mark *mark = mark_of(launch, number);
        mark->placed = mark->rows;
        launch->layout = mw_hash_number(launch->layout, mark->rows);
    }
    if ((is_saved && !call->saved) || (tensor->optional && view->dtype == MW_ANY_DTYPE)) {
        *view = (mw_view){0};
        return;
    }
    *view = (mw_view){.dtype = tensor->dtype == MW_ANY_DTYPE
                                   ? launch->program->views[tensor->like].dtype
                                   : (mw_dtype)tensor->dtype,
                      .rows = mw_binding_rows(launch, number),
                      .columns = tensor->columns,
                      .stride = tensor->columns};
    add_need(need_of(launch, tensor, needs), view_bytes(view));
    needs->saved_tensors += is_saved;
    if (tensor->symmetric) {
        launch->layout = mw_hash_number(launch->layout, view->dtype);
        launch->layout = mw_hash_number(launch->layout, view->rows);
        launch->layout = mw_hash_number(launch->layout, view->columns);
    }
}

/* The signals come first, wherever the symmetric tensors lie. */
static mw_needs first_needs(const mw_launch *launch)
{
    mw_needs needs = {0};
    add_need(need_of(launch, &(mw_image_tensor){.symmetric = true}, &needs),
             launch->workspace->ranks * launch->signal_stride * 8);
    return needs;
}

mw_status mw_binding_shape(mw_launch *launch, const mw_call *call, bool reserving, mw_needs *needs)
{
    MW_TRY(read_arguments(launch, call, reserving));
    for (int64_t i = 0; i < launch->workspace->marks.count; i++)
        ((mw_mark *)launch->workspace->marks.data)[i].asked = 0;
    launch->signal_stride = mw_round_up(launch->image.image->signals, MW_CACHE_LINE / 8);
    launch->layout = launch->workspace->symmetric_step;
    *needs = first_needs(launch);
    for (mw_tensor number = 1; number < launch->image.image->tensors.count; number++) {
        const mw_image_tensor *tensor = &launch->image.tensors[number];
        if (!is_callers(tensor))
            shape_own(launch, call, number, needs);
        else if (shape_argument(launch, number, reserving) != MW_OK)
            return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" %s", launch->image.blob + tensor->name,
                           mw_last_error());
    }
    return MW_OK;
}

static void place_tensors(mw_launch *launch, mw_saved *saved)
{
    const mw_workspace *workspace = launch->workspace;
    launch->signals = workspace->group ? workspace->symmetric.data : workspace->tensors.data;
    mw_needs used = first_needs(launch);
    for (mw_tensor number = 1; number < launch->image.image->tensors.count; number++) {
        const mw_image_tensor *tensor = &launch->image.tensors[number];
        mw_view *view = &launch->program->views[number];
        if (is_callers(tensor) || !view->rows)
            continue;
        int64_t *offset = need_of(launch, tensor, &used);
        bool is_saved = saved && tensor->role == MW_ROLE_SAVED;
        const mw_pages *own =
            offset == &used.private_bytes ? &workspace->tensors : &workspace->symmetric;
        view->data = (char *)(is_saved ? saved->pages.data : own->data) + *offset;
        add_need(offset, view_bytes(view));
        if (is_saved)
            saved->tensors[saved->count++] = (mw_argument){number, *view};
    }
}

mw_status mw_binding_place(mw_launch *launch, const mw_call *call, const mw_needs *needs,
                           mw_saved **saved)
{
    mw_workspace *workspace = launch->workspace;
    int64_t scratch = launch->image.image->scratch_bytes;
    launch->scratch_stride =
        mw_round_up(scratch, scratch < MW_HUGE_PAGE / 2 ? MW_CACHE_LINE : MW_HUGE_PAGE);
    MW_TRY(mw_workspace_grow(workspace, &workspace->tensors, needs->private_bytes,
                             "the workspace's tensors"));
    MW_TRY(mw_workspace_grow(workspace, &workspace->scratch,
                             mw_times(launch->scratch_stride, launch->options.workers),
                             "the workers' scratch"));
    if (call->saved)
        MW_TRY(mw_saved_acquire(workspace, needs->saved_bytes, needs->saved_tensors, saved));
    place_tensors(launch, *saved);
    return MW_OK;
}

int mw_binding_demands(const mw_launch *launch, int64_t *demands)
{
    int count = 0;
    for (mw_tensor number = 1; number < launch->image.image->tensors.count; number++) {
        const mw_image_tensor *tensor = &launch->image.tensors[number];
        if (tensor->capacity)
            demands[count++] = mw_times(launch->program->views[tensor->like].rows, tensor->factor);
    }
    return count;
}

bool mw_binding_has_room(const mw_launch *launch, const int64_t *totals)
{
    bool has_room = true;
    for (mw_tensor number = 1; number < launch->image.image->tensors.count; number++) {
        if (!launch->image.tensors[number].capacity)
            continue;
        mw_mark *mark = mark_of(launch, number);
        int64_t total = *totals++;
        has_room &= total <= mark->placed;
        /* The worst case is generous already, so only a size that rises slowly gets more. */
        if (total > mark->rows)
            mark->rows = mw_max(total, mw_plus(mark->placed, mark->placed / 4));
    }
    return has_room;
}

/* Else this rank could begin its next step while the ranks are still in this one. */
static bool follows_agreement(const mw_sections *image, const mw_image_stage *stage)
{
    const mw_image_stage *agree = image->stages;
    while (agree->wait != MW_WAIT_HEADERS)
        agree++;
    for (int32_t i = stage->first_access; i < stage->first_access + stage->accesses; i++)
        if (image->accesses[i].tensor == image->accesses[agree->first_access].tensor)
            return true;
    return false;
}

static int deny_room(const mw_worker *worker, mw_tensor tensor, int64_t rows, const char *why)
{
    mw_launch_end(worker->launch, MW_FAILED,
                  mw_fail(MW_ERROR_ARGUMENT,
                          "stage \"%s\" asks for %" PRId64 " rows of tensor %d, %s",
                          worker->launch->image.blob + worker->stage->name, rows, tensor, why));
    return 0;
}

static void raise_to(int64_t *value, int64_t wanted) // NOLINT(readability-non-const-parameter)
{
    int64_t seen = __atomic_load_n(value, __ATOMIC_RELAXED);
    while (seen < wanted && !__atomic_compare_exchange_n(value, &seen, wanted, true,
                                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

int mw_task_has_room(const mw_task *task, mw_tensor tensor, int64_t rows)
{
    mw_worker *worker = mw_worker_of(task);
    const mw_launch *launch = worker->launch;
    if (tensor < 1 || tensor >= launch->image.image->tensors.count)
        return deny_room(worker, tensor, rows, "which does not exist");
    if (!launch->image.tensors[tensor].capacity)
        return rows <= task->views[tensor].rows ||
               deny_room(worker, tensor, rows, "which has fewer and no capacity");
    mw_mark *mark = mark_of(launch, tensor);
    raise_to(&mark->asked, rows);
    if (rows <= mark->placed)
        return worker->verdict != MW_LACKS_ROOM;
    if (task->ranks > 1 && !follows_agreement(&launch->image, worker->stage))
        return deny_room(worker, tensor, rows, "and so must read the result of mw_graph_agree");
    /* Routing varies from call to call, and each growth costs a launch and fresh pages. */
    raise_to(&mark->rows, mw_plus(rows, rows / 4));
    worker->verdict = MW_LACKS_ROOM;
    return 0;
}
