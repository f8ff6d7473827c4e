/* From a kernel's fault to the failure that the CPU would have given. */
#include "base/clock.h"
#include "cuda/device.h"
#include "runtime/headers.h"
#include "runtime/watch.h"

enum {
    /* A running kernel stops within this. One that the caller's other work holds up stops later,
     * and then a later call reports that. */
    STOP_NS = 1000000000
};

/* Never MW_OK. */
static mw_status translate(const mw_device *device, const mw_cuda_fault *fault)
{
    mw_shmem *group = device->workspace->group;
    switch (fault->kind) {
    case MW_CUDA_FAULT_TASK:
        return mw_fail((mw_status)fault->status, "%s", fault->text);
    case MW_CUDA_FAULT_REFUSED:
        return mw_step_refused(fault->rank, MW_REFUSED_CALL, fault->text);
    case MW_CUDA_FAULT_TIMEOUT:
        return mw_watch_timed_out(
            (double)device->timeout_ns * 1e-9,
            &(mw_shortfall){fault->text, fault->group, fault->rank, fault->wanted, fault->seen});
    case MW_CUDA_FAULT_GONE:
        MW_TRY(mw_group_check_rank(group, fault->rank));
        return mw_fail(MW_ERROR_PEER, "rank %d is gone", fault->rank);
    default:
        if (mw_board_read(&device->board->stop) >= mw_board_read(&device->board->failed))
            return mw_watch_cancelled();
        return mw_fail(MW_ERROR_TIMEOUT, "timed out: a worker on the GPU waited for the dumper");
    }
}

/* The board has only the first fault. The one that broke the ranks' step stays on the device. */
static void break_for_later_fault(const mw_device *device)
{
    mw_shmem *group = device->workspace->group;
    mw_cuda_fault fault;
    if (mw_group_check_rank(group, device->workspace->rank) != MW_OK)
        return;
    if (mw_device_copy(device, &fault, &device->control->fault, sizeof fault,
                       cudaMemcpyDeviceToHost) == MW_OK)
        translate(device, &fault);
    mw_group_break(group, mw_last_error());
}

void mw_device_note_fault(mw_device *device)
{
    const mw_cuda_board *board = device->board;
    mw_shmem *group = device->workspace->group;
    pthread_mutex_lock(&device->lock);
    /* The kernel writes this after `failed`, so it is read first. */
    bool is_broken = group && mw_board_read(&board->outcome) == MW_FAILED;
    if (mw_board_read(&board->failed) && device->failure.status == MW_OK) {
        mw_failure_keep(&device->failure, translate(device, &board->fault));
        if (board->fault.outcome == MW_FAILED)
            mw_group_break(group, device->failure.message);
    }
    if (is_broken)
        break_for_later_fault(device);
    pthread_mutex_unlock(&device->lock);
}

/* No launch may be under way. */
static mw_status take_fault(mw_device *device)
{
    if (!mw_board_read(&device->board->failed))
        return MW_OK;
    mw_device_note_fault(device);
    pthread_mutex_lock(&device->lock);
    mw_status status = mw_failure_raise(&device->failure);
    device->failure.status = MW_OK;
    __atomic_store_n(&device->board->failed, 0, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&device->lock);
    return status;
}

mw_status mw_device_stop(mw_device *device)
{
    mw_cuda_board *board = device->board;
    __atomic_store_n(&board->stop, device->launched, __ATOMIC_RELEASE);
    bool has_ended = false;
    for (int64_t began = mw_now(); !has_ended && mw_now() - began < STOP_NS;) {
        mw_device_rest(mw_now() - began);
        MW_TRY(mw_device_poll(device, device->done, &has_ended));
    }
    /* Any other fault has yet to be reported. */
    if (has_ended && board->fault.kind == MW_CUDA_FAULT_STOPPED)
        take_fault(device);
    return mw_watch_cancelled();
}

mw_status mw_device_check(mw_workspace *workspace, const mw_cancel *cancel)
{
    mw_device *device = workspace->gpu;
    mw_status status = mw_device_wait(device, device->done, cancel);
    if (status == MW_ERROR_CANCELLED)
        return mw_device_stop(device);
    if (status == MW_OK)
        return take_fault(device);
    mw_group_break(workspace->group, mw_last_error());
    return status;
}
