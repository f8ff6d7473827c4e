#include "runtime/binding.h"

#include "base/hash.h"
#include "runtime/arguments.h"
#include "runtime/saved.h"

int64_t mw_binding_rows(const mw_launch *launch, mw_tensor number)
{
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    if (tensor->rows)
        return tensor->rows;
    if (tensor->capacity)
        return mw_mark_of(launch, number)->rows;
    return tensor->like ? mw_times(launch->program->views[tensor->like].rows, tensor->factor) : -1;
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

static void shape_own(mw_launch *launch, const mw_call *call, mw_tensor number)
{
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    mw_view *view = &launch->program->views[number];
    if (tensor->capacity) {
        mw_mark *mark = mw_mark_of(launch, number);
        mark->placed = mark->rows;
        launch->layout = mw_hash_number(launch->layout, mark->rows);
    }
    if ((tensor->role == MW_ROLE_SAVED && !call->saved) ||
        (tensor->optional && view->dtype == MW_ANY_DTYPE)) {
        *view = (mw_view){0};
        return;
    }
    *view = (mw_view){.dtype = tensor->dtype == MW_ANY_DTYPE
                                   ? launch->program->views[tensor->like].dtype
                                   : (mw_dtype)tensor->dtype,
                      .rows = mw_binding_rows(launch, number),
                      .columns = tensor->columns,
                      .stride = tensor->columns};
}

/* Narrows all that follows the wave's tensor to this wave. The waves are about equal. */
static mw_status cut_wave(mw_launch *launch, const mw_call *call)
{
    mw_view *views = launch->program->views;
    mw_tensor origin = call->wave_tensor;
    if (origin < 1 || origin >= launch->image.image->tensors.count || call->wave_rows < 1 ||
        launch->image.tensors[origin].role != MW_ROLE_INPUT || mw_binding_rows(launch, origin) >= 0)
        return mw_fail(MW_ERROR_ARGUMENT, "waves need rows, and an input that may have any rows");
    int64_t total = views[origin].rows;
    int64_t first = launch->first_wave_row;
    if (!first && (total <= call->wave_rows || call->saved || launch->workspace->device >= 0)) {
        launch->wave_rows = total;
        return MW_OK;
    }
    int64_t rows = total - first;
    rows = launch->wave_rows = rows ? mw_divide_up(rows, mw_divide_up(rows, call->wave_rows)) : 0;
    launch->has_more = first + rows < total;
    for (mw_tensor number = origin; number < launch->image.image->tensors.count; number++) {
        const mw_image_tensor *tensor = &launch->image.tensors[number];
        mw_view *view = &views[number];
        if (tensor->origin != origin || !view->rows)
            continue;
        view->rows = first * tensor->origin_factor;
        if (view->data)
            view->data = (char *)view->data + mw_view_bytes(view);
        view->rows = rows * tensor->origin_factor;
    }
    return MW_OK;
}

/* A device's tools read its tensors when the launch is over, so none shares its memory there. */
static mw_port *slot_of(const mw_launch *launch, mw_tensor number)
{
    bool shares = launch->workspace->device < 0;
    return &launch->program->ports[shares ? launch->image.tensors[number].slot : number];
}

static void lay_out(mw_launch *launch, mw_needs *needs)
{
    const int64_t count = launch->image.image->tensors.count;
    for (mw_tensor number = 1; number < count; number++) {
        const mw_image_tensor *tensor = &launch->image.tensors[number];
        const mw_view *view = &launch->program->views[number];
        if (mw_tensor_is_callers(tensor) || !view->columns)
            continue;
        mw_port *slot = slot_of(launch, number);
        slot->bytes = mw_max(slot->bytes, mw_view_bytes(view));
        needs->saved_tensors += tensor->role == MW_ROLE_SAVED;
    }
    for (mw_tensor number = 1; number < count; number++) {
        mw_port *slot = &launch->program->ports[number];
        int64_t *need = need_of(launch, &launch->image.tensors[number], needs);
        slot->offset = *need;
        if (slot->bytes)
            add_need(need, slot->bytes);
    }
    for (mw_tensor number = 1; number < count && launch->workspace->group; number++) {
        const mw_view *view = &launch->program->views[number];
        if (!launch->image.tensors[number].symmetric)
            continue;
        const int64_t traits[] = {view->dtype, view->rows, view->columns,
                                  slot_of(launch, number)->offset};
        for (size_t i = 0; i < sizeof traits / sizeof *traits; i++)
            launch->layout = mw_hash_number(launch->layout, traits[i]);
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
    MW_TRY(mw_arguments_read(launch, call, reserving));
    for (int64_t i = 0; i < launch->workspace->marks.count; i++)
        ((mw_mark *)launch->workspace->marks.data)[i].asked = 0;
    launch->signal_stride = mw_round_up(launch->image.image->signals, MW_CACHE_LINE / 8);
    launch->layout = launch->workspace->symmetric_step;
    *needs = first_needs(launch);
    for (mw_tensor number = 1; number < launch->image.image->tensors.count; number++) {
        const mw_image_tensor *tensor = &launch->image.tensors[number];
        if (mw_tensor_is_callers(tensor))
            MW_TRY(mw_argument_shape(launch, number, mw_binding_rows(launch, number), reserving));
        else
            shape_own(launch, call, number);
    }
    if (call->wave_tensor)
        MW_TRY(cut_wave(launch, call));
    if (!reserving)
        MW_TRY(mw_arguments_check(launch));
    lay_out(launch, needs);
    return MW_OK;
}

static void place_tensors(mw_launch *launch, mw_saved *saved)
{
    const mw_workspace *workspace = launch->workspace;
    launch->signals = workspace->group ? workspace->symmetric.data : workspace->tensors.data;
    for (mw_tensor number = 1; number < launch->image.image->tensors.count; number++) {
        const mw_image_tensor *tensor = &launch->image.tensors[number];
        mw_view *view = &launch->program->views[number];
        if (mw_tensor_is_callers(tensor) || !view->rows)
            continue;
        bool is_saved = saved && tensor->role == MW_ROLE_SAVED;
        const mw_pages *own =
            tensor->symmetric && workspace->group ? &workspace->symmetric : &workspace->tensors;
        view->data =
            (char *)(is_saved ? saved->pages.data : own->data) + slot_of(launch, number)->offset;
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
