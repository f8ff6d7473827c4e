/* Allocations, copies, and mappings between processes. */
#include <fcntl.h>
#include <map>
#include <mutex>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <vector>
#include <wchar.h>

#include "runtime.h"

namespace fake
{

constexpr size_t ALIGNMENT = 256;
constexpr size_t DEVICE_BYTES = (size_t)8 << 30;

/* Managed memory that is larger is taken to be sparse, and is zero at first. */
constexpr size_t MAX_FILLED_BYTES = 16 << 20;

/* It ends less than ALIGNMENT before a page that faults. Device memory is a file without a name. */
struct allocation {
    cudaMemoryType type;
    int device;
    size_t bytes;
    int file;
    bool is_peer;
    char *pages, *begin;
    size_t page_bytes;
};

struct ipc_handle {
    pid_t owner;
    int file, device;
    ino_t identity;
    size_t bytes;
};

static std::mutex table_lock;
static auto &table = *new std::map<const char *, allocation, std::greater<>>;

static int protection_key()
{
    static const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    return key;
}

void allow_device_memory(bool is_allowed)
{
    if (protection_key() >= 0)
        pkey_set(protection_key(), is_allowed ? 0 : PKEY_DISABLE_ACCESS);
}

static allocation find(const void *address)
{
    std::lock_guard held(table_lock);
    auto before = table.lower_bound((const char *)address);
    if (before != table.end() && address < before->first + before->second.bytes)
        return before->second;
    return {cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
}

static bool takes_any_pointer()
{
    return setting("FAKE_CUDA_ANY_POINTER", 0);
}

host::region find_region(const void *address)
{
    allocation found = find(address);
    if (!found.begin && takes_any_pointer())
        return {(const char *)4096, SIZE_MAX / 2};
    return {found.begin, found.bytes, found.type == cudaMemoryTypeHost, found.is_peer};
}

static size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

static cudaError_t map(allocation made, void **pointer)
{
    size_t page = getpagesize();
    size_t used = round_up(made.bytes, page);
    made.page_bytes = used + page;
    made.pages = (char *)mmap(
        nullptr, made.page_bytes, PROT_READ | PROT_WRITE,
        made.file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED, made.file, 0);
    if (made.pages == MAP_FAILED || (made.file >= 0 && ftruncate(made.file, (off_t)used) != 0))
        host::report("cannot map %zu bytes: %m", made.bytes);
    madvise(made.pages, used, MADV_NOHUGEPAGE);
    madvise(made.pages, made.page_bytes, MADV_DONTFORK);
    mprotect(made.pages + used, page, PROT_NONE);
    made.begin = made.pages + used - round_up(made.bytes, ALIGNMENT);
    if (!made.is_peer && (made.type != cudaMemoryTypeManaged || used <= MAX_FILLED_BYTES))
        wmemset((wchar_t *)made.pages, host::GARBAGE, used / sizeof(wchar_t));
    ASAN_POISON_MEMORY_REGION(made.pages, made.begin - made.pages);
    ASAN_POISON_MEMORY_REGION(made.begin + made.bytes, -made.bytes % ALIGNMENT);
    if (made.type == cudaMemoryTypeDevice && protection_key() >= 0)
        pkey_mprotect(made.pages, used, PROT_READ | PROT_WRITE, protection_key());
    std::lock_guard held(table_lock);
    table[made.begin] = made;
    live_objects++;
    *pointer = made.begin;
    return cudaSuccess;
}

static cudaError_t allocate(cudaMemoryType type, size_t bytes, void **pointer)
{
    if (!bytes) {
        *pointer = nullptr;
        return type == cudaMemoryTypeManaged ? cudaErrorInvalidValue : cudaSuccess;
    }
    if (type != cudaMemoryTypeManaged && bytes > DEVICE_BYTES)
        return cudaErrorMemoryAllocation;
    int file = type == cudaMemoryTypeDevice ? memfd_create("device", MFD_CLOEXEC) : -1;
    if (type == cudaMemoryTypeDevice && file < 0)
        host::report("cannot make device memory: %m");
    return map({type, device, bytes, file}, pointer);
}

static cudaError_t release(void *pointer, bool is_host, bool is_peer)
{
    if (!pointer && !is_peer)
        return cudaSuccess;
    allocation found = find(pointer);
    if (!pointer || found.begin != pointer || (found.type == cudaMemoryTypeHost) != is_host ||
        found.is_peer != is_peer)
        return cudaErrorInvalidValue;
    if (!is_peer)
        synchronize_device();
    if (!is_peer && found.file >= 0 && flock(found.file, LOCK_EX | LOCK_NB) != 0)
        host::report("%p is freed while another process maps it", pointer);
    std::lock_guard held(table_lock);
    table.erase(found.begin);
    live_objects--;
    ASAN_UNPOISON_MEMORY_REGION(found.pages, found.begin - found.pages);
    ASAN_UNPOISON_MEMORY_REGION(found.begin + found.bytes, -found.bytes % ALIGNMENT);
    munmap(found.pages, found.page_bytes);
    if (found.file >= 0)
        close(found.file);
    return cudaSuccess;
}

static bool can_hold(const void *address, size_t bytes, bool is_device)
{
    allocation found = find(address);
    if (!found.begin)
        return address && (!is_device || takes_any_pointer());
    return bytes <= found.bytes - ((const char *)address - found.begin) &&
           (is_device || found.type != cudaMemoryTypeDevice);
}

/* A copy from pageable memory is staged, and one to it is waited for. The rest return at once. */
static cudaError_t copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                        cudaStream_t stream, bool waits)
{
    if (!bytes)
        return cudaSuccess;
    bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    if (kind == cudaMemcpyDefault) {
        from_device = find(from).type == cudaMemoryTypeDevice;
        to_device = find(to).type == cudaMemoryTypeDevice;
    }
    if (!can_hold(to, bytes, to_device) || !can_hold(from, bytes, from_device))
        return cudaErrorInvalidValue;
    if (to_device && !from_device && !find(from).begin) {
        std::vector<char> staged((const char *)from, (const char *)from + bytes);
        return enqueue(stream, [=] { memcpy(to, staged.data(), bytes); });
    }
    return enqueue(
        stream, [=] { memcpy(to, from, bytes); },
        to_device ? waits && !from_device : waits || !find(to).begin);
}

static ino_t identity_of(int file)
{
    struct stat status = {};
    return fstat(file, &status) == 0 ? status.st_ino : 0;
}

} // namespace fake

using namespace fake;

cudaError_t cudaMalloc(void **pointer, size_t bytes)
{
    FAKE_ENTER(unsafe);
    return allocate(cudaMemoryTypeDevice, bytes, pointer);
}

cudaError_t cudaMallocManaged(void **pointer, size_t bytes, unsigned)
{
    FAKE_ENTER(unsafe);
    return allocate(cudaMemoryTypeManaged, bytes, pointer);
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned)
{
    FAKE_ENTER(unsafe);
    return allocate(cudaMemoryTypeHost, bytes, pointer);
}

cudaError_t cudaFree(void *pointer)
{
    FAKE_ENTER(unsafe);
    return release(pointer, false, false);
}

cudaError_t cudaFreeHost(void *pointer)
{
    FAKE_ENTER(unsafe);
    return release(pointer, true, false);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer)
{
    FAKE_ENTER(harmless);
    allocation found = find(pointer);
    if (!found.begin && takes_any_pointer())
        found = {cudaMemoryTypeDevice, device};
    void *address = const_cast<void *>(pointer);
    *attributes = {found.type, found.device,
                   found.type == cudaMemoryTypeUnregistered ? nullptr : address,
                   found.type == cudaMemoryTypeDevice ? nullptr : address};
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    FAKE_ENTER(harmless);
    return copy(to, from, bytes, kind, stream, false);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind)
{
    FAKE_ENTER(unsafe);
    return copy(to, from, bytes, kind, nullptr, true);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream)
{
    FAKE_ENTER(harmless);
    if (!bytes)
        return cudaSuccess;
    if (!can_hold(to, bytes, true))
        return cudaErrorInvalidValue;
    /* A real one may be a kernel. */
    return enqueue(stream, [=, on = device] {
        await_free_processor(on);
        memset(to, value, bytes);
    });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *pointer)
{
    FAKE_ENTER(harmless);
    allocation found = find(pointer);
    if (found.type != cudaMemoryTypeDevice || found.is_peer || found.begin != pointer)
        return cudaErrorInvalidValue;
    ipc_handle own = {getpid(), found.file, found.device, identity_of(found.file), found.bytes};
    *handle = {};
    memcpy(handle, &own, sizeof own);
    return cudaSuccess;
}

/* A process that maps the memory holds a shared lock on its file. */
cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned flags)
{
    FAKE_ENTER(unsafe);
    ipc_handle given;
    memcpy(&given, &handle, sizeof given);
    if (given.owner == getpid() || !given.bytes || flags != cudaIpcMemLazyEnablePeerAccess)
        return cudaErrorInvalidValue;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", given.owner, given.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return cudaErrorInvalidResourceHandle;
    if (identity_of(file) != given.identity || flock(file, LOCK_SH | LOCK_NB) != 0) {
        close(file);
        return cudaErrorInvalidResourceHandle;
    }
    return map({cudaMemoryTypeDevice, given.device, given.bytes, file, true}, pointer);
}

cudaError_t cudaIpcCloseMemHandle(void *pointer)
{
    FAKE_ENTER(unsafe);
    return release(pointer, false, true);
}
