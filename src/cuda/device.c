/* The life of a workspace on a GPU. */
#include "cuda/device.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/environment.h"

enum {
    SPARE_PART = 8
};

static mw_status read_memory(mw_workspace *workspace, void *target, const void *source,
                             size_t bytes)
{
    return mw_device_copy(workspace->gpu, target, source, bytes, cudaMemcpyDeviceToHost);
}

static int64_t sent_bytes(const mw_workspace *workspace)
{
    const mw_device *device = workspace->gpu;
    /* A forked child lacks the board's pages. */
    return device->process == getpid() ? (int64_t)mw_board_read(&device->board->sent_bytes) : 0;
}

/* This rank's heap stays, since other ranks may still map it. */
static mw_status close_device(mw_device *device)
{
    MW_ENTER(device);
    if (device->launched)
        mw_device_wait(device, device->done, NULL);
    mw_device_unmap_peers(device);
    if (device->control)
        cudaFree(device->control);
    if (device->board)
        cudaFreeHost(device->board);
    if (device->reached)
        cudaEventDestroy(device->reached);
    if (device->done)
        cudaEventDestroy(device->done);
    if (device->copies)
        cudaStreamDestroy(device->copies);
    return MW_OK;
}

static void destroy(mw_workspace *workspace)
{
    mw_failure before;
    mw_failure_keep(&before, MW_ERROR_STATE);
    mw_watcher_end(workspace->gpu);
    if (workspace->gpu->context)
        close_device(workspace->gpu);
    pthread_mutex_destroy(&workspace->gpu->lock);
    free(workspace->gpu);
    mw_failure_raise(&before);
}

static const mw_backend backend = {.reserve = mw_device_reserve,
                                   .release = mw_device_release,
                                   .share = mw_device_share,
                                   .unshare = mw_device_unshare,
                                   .execute = mw_device_execute,
                                   .load = mw_device_load,
                                   .unload = mw_device_unload,
                                   .admit = mw_device_admit,
                                   .catch_up = mw_device_catch_up,
                                   .read = read_memory,
                                   .check = mw_device_check,
                                   .sent_bytes = sent_bytes,
                                   .destroy = destroy};

static mw_status check_group(const mw_workspace *workspace)
{
    if (workspace->ranks > MW_CUDA_MAX_RANKS)
        return mw_fail(MW_ERROR_UNSUPPORTED, "the group has %d ranks; on GPUs the limit is %d",
                       workspace->ranks, MW_CUDA_MAX_RANKS);
    for (int rank = 0; workspace->group && rank < workspace->ranks; rank++) {
        const char *transport = mw_shmem_transport(workspace->group, rank);
        if (!transport)
            return mw_fail(MW_ERROR_STATE, "the workspace's group is closed");
        if (strcmp(transport, "local") != 0)
            return mw_fail(MW_ERROR_UNSUPPORTED,
                           "ranks on GPUs must share a host and use the local transport, and rank "
                           "%d is reached by %s",
                           rank, transport);
    }
    return MW_OK;
}

static mw_status check_gpu(int number, int *sms)
{
    int count = 0;
    if (mw_cuda_status(cudaGetDeviceCount(&count), "use any GPU") != MW_OK)
        return mw_fail(MW_ERROR_UNSUPPORTED, "%s", mw_last_error());
    if (number < 0 || number >= count)
        return mw_fail(MW_ERROR_ARGUMENT, "there is no GPU %d; this process sees %d", number,
                       count);
    const char *what = "ask what the GPU can do";
    int major = 0;
    int minor = 0;
    MW_CUDA_TRY(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, number), what);
    MW_CUDA_TRY(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, number), what);
    MW_CUDA_TRY(cudaDeviceGetAttribute(sms, cudaDevAttrMultiProcessorCount, number), what);
    if (major < 8)
        return mw_fail(MW_ERROR_UNSUPPORTED, "GPU %d is sm_%d%d; the kernel needs sm_80 or newer",
                       number, major, minor);
    return MW_OK;
}

static mw_status open_device(mw_device *device)
{
    const char *what = "prepare the GPU";
    MW_ENTER(device);
    /* This also loads the kernel, which could otherwise wait for the caller's work at a launch. */
    MW_CUDA_TRY(cudaFuncSetAttribute(mw_cuda_kernel_get()->function,
                                     cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     MW_CUDA_SHARED_BYTES),
                "load the kernel");
    MW_CUDA_TRY(cudaStreamCreateWithFlags(&device->copies, cudaStreamNonBlocking), what);
    MW_CUDA_TRY(cudaEventCreateWithFlags(&device->done, cudaEventDisableTiming), what);
    MW_CUDA_TRY(cudaEventCreateWithFlags(&device->reached, cudaEventDisableTiming), what);

    /* With unified addressing, which all of sm_80 have, the device takes the same pointer. */
    void *memory = NULL;
    size_t bytes = sizeof(mw_cuda_board) + (size_t)device->sms * sizeof(mw_cuda_visit);
    MW_CUDA_TRY(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), what);
    device->board = memset(memory, 0, bytes);
    device->visits = (mw_cuda_visit *)(device->board + 1);
    MW_TRY(mw_device_allocate(device, sizeof *device->control, "a workspace", &memory));
    device->control = memory;
    return mw_device_clear(device, memory, sizeof *device->control);
}

static mw_status move_to_gpu(mw_workspace *workspace, int number)
{
    double timeout = workspace->group ? mw_group_timeout(workspace->group) : 0;
    if (!workspace->group)
        MW_TRY(mw_environment_timeout(&timeout));
    MW_TRY(check_group(workspace));
    int sms = 0;
    MW_TRY(check_gpu(number, &sms));
    /* A kernel that waits for other ranks leaves some SMs to their collectives on other streams. */
    workspace->default_workers = workspace->ranks > 1 ? sms - sms / SPARE_PART : sms;
    mw_device *device = calloc(1, sizeof *device);
    if (!device)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a workspace");
    device->workspace = workspace;
    device->process = getpid();
    device->sms = sms;
    device->timeout_ns = llround(fmin(timeout * 1e9, 0x1p62));
    pthread_mutex_init(&device->lock, NULL);
    workspace->backend = &backend;
    workspace->device = number;
    workspace->gpu = device;
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
    workspace->launches_block = blocking && strtol(blocking, NULL, 10);
    MW_TRY(mw_device_find_context(device));
    MW_TRY(open_device(device));
    return workspace->group ? mw_watcher_start(device) : MW_OK;
}

mw_status mw_workspace_create_cuda(mw_shmem *group, int device, mw_workspace **workspace)
{
    if (!workspace)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "mw_workspace_create_cuda needs a place for the workspace");
    *workspace = NULL;
    const char *allowed = mw_environment("MEGAWEAVE_EXPERIMENTAL_CUDA");
    if (!allowed || strcmp(allowed, "1") != 0)
        return mw_fail(MW_ERROR_UNSUPPORTED, "the CUDA back end has not run on a GPU yet; set "
                                             "MEGAWEAVE_EXPERIMENTAL_CUDA=1 to try it");
    mw_workspace *made = NULL;
    MW_TRY(mw_workspace_create(group, &made));
    mw_status status = move_to_gpu(made, device);
    if (status == MW_OK)
        *workspace = made;
    else
        mw_workspace_destroy(made);
    return status;
}
