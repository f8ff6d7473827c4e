#include "runtime/sending.h"

#include <string.h>

#include "base/clock.h"
#include "runtime/hook.h"

/* Where other ranks count what this one has sent them of `tensor`. */
static uint64_t *our_signals(const mw_launch *launch, mw_tensor tensor)
{
    return launch->signals + launch->workspace->rank * launch->signal_stride +
           launch->image.tensors[tensor].first_signal;
}

static mw_status check_put(const mw_worker *worker, mw_tensor tensor, const void *target,
                           size_t bytes, int rank)
{
    const mw_sections *image = &worker->launch->image;
    if (!mw_stage_sends(image, worker->stage, tensor))
        return mw_fail(MW_ERROR_ARGUMENT, "stage \"%s\" does not declare a send to tensor %d",
                       image->blob + worker->stage->name, tensor);
    if (rank < 0 || rank >= worker->task.ranks)
        return mw_fail(MW_ERROR_ARGUMENT, "stage \"%s\" puts to rank %d of %d",
                       image->blob + worker->stage->name, rank, worker->task.ranks);
    const mw_view *view = &worker->task.views[tensor];
    size_t size = (size_t)(view->rows * view->stride) * mw_dtype_size(view->dtype);
    size_t offset = (uintptr_t)target - (uintptr_t)view->data;
    if (bytes && (offset > size || bytes > size - offset))
        return mw_fail(MW_ERROR_ARGUMENT, "stage \"%s\" puts %zu bytes outside \"%s\"",
                       image->blob + worker->stage->name, bytes,
                       image->blob + image->tensors[tensor].name);
    return MW_OK;
}

mw_status mw_task_put(const mw_task *task, mw_tensor tensor, void *target, const void *source,
                      size_t bytes, int rank, int64_t count)
{
    mw_worker *worker = mw_worker_of(task);
    const mw_launch *launch = worker->launch;
    MW_TRY(check_put(worker, tensor, target, bytes, rank));
    uint64_t *signal =
        count > 0 && launch->image.tensors[tensor].expected ? our_signals(launch, tensor) : NULL;
    if (rank == task->rank) {
        if (bytes)
            memmove(target, source, bytes);
        if (signal) {
            __atomic_fetch_add(signal, (uint64_t)count, __ATOMIC_RELEASE);
            mw_eventcount_notify(launch->eventcount);
        }
        return MW_OK;
    }
    mw_shmem *group = launch->workspace->group;
    worker->sent_bytes += (int64_t)bytes;
    int64_t began = mw_launch_is_profiled(launch) ? mw_now() : 0;
    mw_status status = MW_OK;
    if (signal || bytes)
        status = mw_group_queue_put(group, target, source, bytes, signal, (uint64_t)count, rank);
    if (began)
        mw_probe_put(worker, began,
                     (mw_transfer){(int64_t)bytes, signal ? count : 0, tensor, 0, rank});
    return status;
}

static mw_status signal_part(const mw_worker *worker, mw_tensor tensor, int64_t part, int rank)
{
    const mw_launch *launch = worker->launch;
    int64_t began = mw_launch_is_profiled(launch) ? mw_now() : 0;
    MW_TRY(mw_group_queue_put(launch->workspace->group, NULL, NULL, 0,
                              our_signals(launch, tensor) + part, 1, rank));
    if (began)
        mw_probe_put(worker, began, (mw_transfer){0, 1, tensor, (int32_t)part, rank});
    return MW_OK;
}

mw_status mw_sending_signal_all(const mw_worker *worker)
{
    const mw_launch *launch = worker->launch;
    const mw_task *task = &worker->task;
    const mw_image_access *access = launch->image.accesses + worker->stage->first_access;
    for (int32_t i = 0; i < worker->stage->accesses; i++, access++) {
        const mw_image_tensor *tensor = &launch->image.tensors[access->tensor];
        if (!access->tensor || !mw_access_signals(access, tensor))
            continue;
        mw_range parts = mw_access_parts(access, tensor, task->group, worker->stage->groups);
        parts.end = mw_min(parts.end, mw_tensor_signals(tensor));
        for (int step = 1; step < task->ranks; step++)
            for (int64_t part = parts.first; part < parts.end; part++)
                MW_TRY(
                    signal_part(worker, access->tensor, part, (task->rank + step) % task->ranks));
    }
    return MW_OK;
}
