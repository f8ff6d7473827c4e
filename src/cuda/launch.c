/* Putting a launch on the caller's stream. What can be refused is refused before the ranks exchange
 * their headers, because from then on the other ranks' kernels count on this one's. */
#include <string.h>

#include "cuda/device.h"

static mw_status check_stream(const mw_device *device, cudaStream_t stream)
{
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaError_t error = cudaStreamIsCapturing(stream, &capture);
    if (capture != cudaStreamCaptureStatusNone || error == cudaErrorStreamCaptureImplicit)
        return mw_fail(MW_ERROR_UNSUPPORTED, "a launch cannot be captured into a CUDA graph");
    /* An event takes only a stream of its own GPU. */
    if (error == cudaSuccess)
        error = cudaEventRecord(device->reached, stream);
    if (error == cudaErrorInvalidResourceHandle)
        return mw_fail(MW_ERROR_ARGUMENT, "the stream is not one of the workspace's GPU, %d",
                       device->workspace->device);
    return mw_cuda_status(error, "use the stream");
}

/* A bad pointer in a kernel would end all use of CUDA in the process. */
static mw_status check_pointer(const mw_workspace *workspace, const char *name, const mw_view *view)
{
    struct cudaPointerAttributes found;
    MW_CUDA_TRY(cudaPointerGetAttributes(&found, view->data), "look up a pointer");
    if (found.type != cudaMemoryTypeDevice && found.type != cudaMemoryTypeManaged)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" is host memory, and the workspace is on GPU %d",
                       name, workspace->device);
    if (found.type == cudaMemoryTypeDevice && found.device != workspace->device)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" is on GPU %d, and the workspace is on GPU %d",
                       name, found.device, workspace->device);
    return MW_OK;
}

mw_status mw_device_admit(mw_launch *launch, bool reserving)
{
    mw_workspace *workspace = launch->workspace;
    const mw_device *device = workspace->gpu;
    const mw_program *program = launch->program;
    MW_ENTER(device);
    if (mw_board_read(&device->board->failed))
        MW_TRY(mw_device_check(workspace, &launch->options.cancel));
    /* A block takes a whole SM. */
    launch->options.workers = (int)mw_min(launch->options.workers, device->sms);
    if (reserving)
        return MW_OK;
    MW_TRY(check_stream(device, launch->options.stream));
    /* Only the caller's tensors have their memory by now. */
    for (mw_tensor number = 1; number < launch->image.image->tensors.count; number++) {
        const mw_view *view = &program->views[number];
        if (view->data && view->rows && view->columns && number != program->loaded->value)
            MW_TRY(check_pointer(workspace, launch->image.blob + launch->image.tensors[number].name,
                                 view));
    }
    return MW_OK;
}

mw_status mw_device_catch_up(mw_launch *launch)
{
    const mw_device *device = launch->workspace->gpu;
    MW_TRY(mw_device_wait(device, device->done, &launch->options.cancel));
    return mw_device_wait(device, device->reached, &launch->options.cancel);
}

static void describe(const mw_launch *launch, mw_cuda_launch *parameter)
{
    const mw_workspace *workspace = launch->workspace;
    const mw_device *device = workspace->gpu;
    const mw_program *program = launch->program;
    const mw_loaded *loaded = program->loaded;
    uint64_t number = device->launched + 1;
    mw_sections image = mw_image_sections_at(program->image, loaded->image);
    *parameter = (mw_cuda_launch){.scheduler = {.image = image,
                                                .rank = workspace->rank,
                                                .ranks = workspace->ranks,
                                                .shuffle = launch->options.shuffle,
                                                .step = workspace->group ? number : 0,
                                                .signals = launch->signals,
                                                .signal_stride = launch->signal_stride},
                                  .number = number,
                                  .timeout_ns = device->timeout_ns,
                                  .control = device->control,
                                  .board = device->board,
                                  .scratch = workspace->scratch.data,
                                  .scratch_stride = launch->scratch_stride,
                                  .value_tensor = loaded->value};
    parameter->cleared_bytes = mw_scheduler_place(
        &parameter->scheduler, program->image, workspace->schedule.data, workspace->schedule.bytes);
    memcpy(parameter->heaps, device->heaps, sizeof device->heaps);
    memcpy(parameter->tasks, loaded->tasks, sizeof loaded->tasks);
    memcpy(parameter->views, program->views,
           (size_t)program->image->tensors.count * sizeof(mw_view));
    const mw_view *value = &program->views[loaded->value];
    if (value->data)
        memcpy(parameter->value, value->data, (size_t)value->columns);
    else
        parameter->value_tensor = 0;
}

static mw_status enqueue(const mw_launch *launch, mw_cuda_launch *parameter)
{
    mw_device *device = launch->workspace->gpu;
    cudaStream_t stream = launch->options.stream;
    MW_ENTER(device);
    /* Launches share the workspace's memory. A handle does not tell whether the stream is the last
     * one's: it may have been reused, or stand for a stream of each thread. */
    MW_CUDA_TRY(cudaStreamWaitEvent(stream, device->done, 0), "order two launches");
    device->begun = parameter->number;
    mw_eventcount_notify(&device->watcher.has_work);
    /* No block waits for another to begin, so it can run beside a kernel that waits for a peer. */
    cudaError_t error = cudaLaunchKernel(
        mw_cuda_kernel_get()->function, (dim3){(unsigned)launch->options.workers, 1, 1},
        (dim3){MW_THREADS, 1, 1}, (void *[]){parameter}, MW_CUDA_SHARED_BYTES, stream);
    if (error != cudaSuccess) {
        device->begun = device->launched;
        return mw_cuda_status(error, "launch the kernel");
    }
    /* Without the event, nothing later could wait for this kernel. */
    if (cudaEventRecord(device->done, stream) != cudaSuccess)
        error = cudaStreamSynchronize(stream);
    device->launched = parameter->number;
    launch->workspace->stats.launches++;
    return mw_cuda_status(error, "finish the work on the GPU");
}

static mw_status run(mw_launch *launch)
{
    mw_cuda_launch parameter;
    describe(launch, &parameter);
    if (launch->probe)
        MW_TRY(mw_tools_prepare(launch, &parameter));
    MW_TRY(enqueue(launch, &parameter));
    return launch->probe ? mw_tools_attend(launch, &parameter) : MW_OK;
}

void mw_device_execute(mw_launch *launch)
{
    const mw_cuda_board *board = launch->workspace->gpu->board;
    mw_status status = run(launch);
    if (status != MW_OK) {
        mw_failure_keep(&launch->failure, status);
        launch->outcome = MW_FAILED;
        return;
    }
    /* A tool learns of the kernel's failure. The call succeeds all the same, as it does on a rank
     * without a tool, and leaves the fault on the board. */
    bool has_failed = launch->probe && mw_board_read(&board->outcome) != MW_DONE;
    launch->outcome = has_failed ? MW_FAILED_TOGETHER : MW_DONE;
}
