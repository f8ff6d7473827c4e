/* Memory on the GPU: private buffers, and the heaps that the ranks map from each other. Nothing is
 * freed while a kernel of any rank may use it. */
#include <inttypes.h>
#include <string.h>

#include "cuda/device.h"

enum {
    /* CUDA packs smaller allocations into blocks of this size, and a handle maps the whole. */
    HEAP_GRAIN = 2 << 20
};

mw_status mw_device_allocate(const mw_device *device, int64_t bytes, const char *what, void **data)
{
    *data = NULL;
    if (bytes == MW_TOO_LARGE)
        return mw_memory_check(bytes, what);
    MW_ENTER(device);
    cudaError_t error = cudaMalloc(data, (size_t)bytes);
    if (error == cudaErrorMemoryAllocation)
        return mw_fail(MW_ERROR_MEMORY,
                       "out of memory on GPU %d: %" PRId64 " bytes are needed for %s",
                       device->workspace->device, bytes, what);
    return mw_cuda_status(error, "allocate memory on the GPU");
}

static mw_status wait_and_free(const mw_device *device, void *data)
{
    MW_ENTER(device);
    mw_device_wait(device, device->done, NULL);
    return mw_cuda_status(cudaFree(data), "free memory on the GPU");
}

/* This fails only where the GPU is lost to the process, and its memory with it. */
void mw_device_free(const mw_device *device, void *data)
{
    if (!data)
        return;
    mw_failure before;
    mw_failure_keep(&before, MW_ERROR_STATE);
    wait_and_free(device, data);
    mw_failure_raise(&before);
}

void mw_device_release(mw_workspace *workspace, mw_pages *pages)
{
    mw_device_free(workspace->gpu, pages->data);
    *pages = (mw_pages){0};
}

mw_status mw_device_reserve(mw_workspace *workspace, mw_pages *pages, int64_t bytes,
                            const char *what)
{
    const mw_device *device = workspace->gpu;
    /* Spare memory is not free here, so only a size that rises slowly gets any. */
    mw_pages made = {.bytes = mw_max(bytes, pages->bytes + pages->bytes / 4)};
    mw_device_release(workspace, pages);
    mw_status status = mw_device_allocate(device, made.bytes, what, &made.data);
    if (status != MW_OK && made.bytes > bytes)
        status = mw_device_allocate(device, made.bytes = bytes, what, &made.data);
    if (status == MW_OK && pages == &workspace->schedule)
        status = mw_device_clear(device, made.data, (size_t)made.bytes);
    if (status == MW_OK)
        *pages = made;
    else
        mw_device_free(device, made.data);
    return status;
}

static int64_t header_bytes(const mw_workspace *workspace)
{
    return 2 * (int64_t)sizeof(mw_cuda_header) * workspace->ranks;
}

/* What a rank tells the others of its heap. Processes number their GPUs differently. */
typedef struct offer {
    cudaIpcMemHandle_t handle;
    char bus_id[24];
} offer;

static mw_status make_heap(mw_device *device, int64_t bytes, offer *ours)
{
    const mw_workspace *workspace = device->workspace;
    void *heap = NULL;
    MW_ENTER(device);
    MW_TRY(mw_device_allocate(device,
                              mw_round_up(mw_plus(bytes, header_bytes(workspace)), HEAP_GRAIN),
                              "the tensors that other ranks send to", &heap));
    device->heaps[workspace->rank] = heap;
    MW_TRY(mw_device_clear(device, heap, (size_t)header_bytes(workspace)));
    MW_CUDA_TRY(cudaDeviceGetPCIBusId(ours->bus_id, sizeof ours->bus_id, workspace->device),
                "identify the GPU");
    return mw_cuda_status(cudaIpcGetMemHandle(&ours->handle, heap), "share memory on the GPU");
}

/* A signal is an atomic addition to the peer's memory. */
static mw_status check_atomics(const mw_workspace *workspace, int rank, const char *bus_id)
{
    int peer = 0;
    int has_atomics = 1;
    if (mw_cuda_status(cudaDeviceGetByPCIBusId(&peer, bus_id), "find it") != MW_OK)
        return mw_fail(MW_ERROR_UNSUPPORTED,
                       "rank %d must see the GPU of rank %d, as in CUDA_VISIBLE_DEVICES: %s",
                       workspace->rank, rank, mw_last_error());
    if (peer != workspace->device)
        MW_CUDA_TRY(cudaDeviceGetP2PAttribute(&has_atomics, cudaDevP2PAttrNativeAtomicSupported,
                                              workspace->device, peer),
                    "ask how two GPUs are linked");
    if (!has_atomics)
        return mw_fail(MW_ERROR_UNSUPPORTED,
                       "the link between the GPUs of ranks %d and %d lacks native atomics, which "
                       "NVLink has",
                       workspace->rank, rank);
    return MW_OK;
}

static mw_status map_peers(mw_device *device)
{
    const mw_workspace *workspace = device->workspace;
    MW_ENTER(device);
    for (int rank = 0; rank < workspace->ranks; rank++) {
        if (rank == workspace->rank)
            continue;
        offer theirs;
        memcpy(&theirs, mw_step_payload(workspace->group, rank), sizeof theirs);
        MW_TRY(check_atomics(workspace, rank, theirs.bus_id));
        void *heap = NULL;
        mw_status status = mw_cuda_status(
            cudaIpcOpenMemHandle(&heap, theirs.handle, cudaIpcMemLazyEnablePeerAccess),
            "map its memory");
        if (status != MW_OK)
            return mw_fail(status,
                           "the GPU of rank %d does not reach that of rank %d: %s. Each rank must "
                           "be a process, and their GPUs must have peer access",
                           workspace->rank, rank, mw_last_error());
        device->heaps[rank] = heap;
    }
    return MW_OK;
}

mw_status mw_device_unmap_peers(mw_device *device)
{
    MW_ENTER(device);
    cudaError_t first = cudaSuccess;
    for (int rank = 0; rank < device->workspace->ranks; rank++) {
        char *heap = device->heaps[rank];
        if (rank == device->workspace->rank || !heap)
            continue;
        device->heaps[rank] = NULL;
        cudaError_t error = cudaIpcCloseMemHandle(heap);
        first = first == cudaSuccess ? error : first;
    }
    return mw_cuda_status(first, "unmap the memory of another rank");
}

/* Collective. CUDA forbids freeing what another process maps. So if that cannot be ruled out, the
 * heap is left to the end of the process. */
static mw_status drop_heap(mw_device *device)
{
    const mw_workspace *workspace = device->workspace;
    mw_status status =
        mw_step_run(workspace->group, "free", mw_device_unmap_peers(device), NULL, 0);
    if (status == MW_OK)
        mw_device_free(device, device->heaps[workspace->rank]);
    else
        mw_group_break(workspace->group, mw_last_error());
    device->heaps[workspace->rank] = NULL;
    return status;
}

mw_status mw_device_share(mw_workspace *workspace, int64_t bytes, void **block)
{
    mw_device *device = workspace->gpu;
    char **heap = &device->heaps[workspace->rank];
    offer ours = {0};
    mw_status status = make_heap(device, bytes, &ours);
    status = mw_step_run(workspace->group, "alloc", status, &ours, sizeof ours);
    bool may_be_mapped = status == MW_OK;
    if (may_be_mapped)
        status = mw_step_run(workspace->group, "alloc", map_peers(device), NULL, 0);
    if (status == MW_OK) {
        *block = *heap + header_bytes(workspace);
        return MW_OK;
    }
    mw_failure failure;
    mw_failure_keep(&failure, status);
    mw_step step;
    if (may_be_mapped)
        drop_heap(device);
    else if (mw_step_next(workspace->group, &step) == MW_OK)
        mw_device_free(device, *heap); /* All ranks have failed in the first step. */
    *heap = NULL;
    return mw_failure_raise(&failure);
}

mw_status mw_device_unshare(mw_workspace *workspace, void *block)
{
    (void)block;
    mw_device *device = workspace->gpu;
    /* A rank may still refuse the call that needs this, so the first step changes nothing. */
    MW_TRY(
        mw_step_run(workspace->group, "free", mw_device_wait(device, device->done, NULL), NULL, 0));
    return drop_heap(device);
}
