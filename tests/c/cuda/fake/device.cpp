/* Devices, errors and launches. */
#include <condition_variable>
#include <cuda.h>
#include <mutex>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vector>

#include "runtime.h"

namespace fake
{

/* The least that any device from sm_80 on offers. */
enum {
    SHARED_BYTES_BY_DEFAULT = 48 << 10,
    MAX_SHARED_BYTES = 99 << 10,
    MAX_PARAMETER_BYTES = 4096
};

thread_local int device;
std::atomic<int> live_objects;
static thread_local bool has_context;
static std::atomic<unsigned> contexts;

static struct {
    std::atomic<cudaError_t> error;
    std::mutex lock;
    const char *function, *failed;
    int skipped;
    bool lasts;
} planned;

static struct processors {
    std::mutex lock;
    std::condition_variable freed;
    long busy;
    const void *raised; /* The kernel that may have more shared memory. */
    size_t shared_bytes;
} *const devices = new processors[DEVICES]();

static bool only_releases(const char *function)
{
    return strstr(function, "Free") || strstr(function, "Destroy") || strstr(function, "Close") ||
           strstr(function, "Exchange");
}

static cudaError_t planned_error(const char *function)
{
    if (planned.error.load(std::memory_order_relaxed) == cudaSuccess)
        return cudaSuccess;
    std::lock_guard held(planned.lock);
    if (planned.failed)
        return planned.lasts ? planned.error.load() : cudaSuccess;
    bool is_spared = planned.function ? strcmp(planned.function, function) != 0
                                      : !planned.lasts && only_releases(function);
    if (is_spared || planned.skipped-- > 0)
        return cudaSuccess;
    planned.failed = function;
    return planned.error;
}

static void make_current(int number)
{
    device = number;
    has_context = true;
    contexts |= 1U << number;
}

/* A context's handle is the address of its device. */
static CUresult get_context(CUcontext *context)
{
    *context = has_context ? (CUcontext)&devices[device] : nullptr;
    return CUDA_SUCCESS;
}

static CUresult set_context(CUcontext context)
{
    has_context = context;
    device = context ? (int)((processors *)context - devices) : 0;
    return CUDA_SUCCESS;
}

cudaError_t enter(const char *function, risk taken)
{
    static const pid_t first_user = getpid();
    if (getpid() != first_user)
        return cudaErrorInitializationError;
    if (taken != contextless && !has_context)
        make_current(device);
    if (taken == unsafe && breaks_capture())
        return cudaErrorStreamCaptureUnsupported;
    return planned_error(function);
}

long setting(const char *variable, long otherwise)
{
    const char *text = getenv(variable);
    return text ? strtol(text, nullptr, 10) : otherwise;
}

static long processor_count()
{
    return setting("FAKE_CUDA_PROCESSORS", 4);
}

void await_free_processor(int number)
{
    processors &own = devices[number];
    std::unique_lock held(own.lock);
    own.freed.wait(held, [&] { return own.busy < processor_count(); });
}

/* Here a grid begins when there is room for all of it. */
static void run_grid(processors *on, long count, const host::grid &launch)
{
    std::unique_lock held(on->lock);
    on->freed.wait(held, [&] { return on->busy + launch.blocks <= count; });
    on->busy += launch.blocks;
    held.unlock();
    host::run(launch);
    held.lock();
    on->busy -= launch.blocks;
    on->freed.notify_all();
}

static size_t allowed_shared_bytes(const void *function)
{
    processors &own = devices[device];
    std::lock_guard held(own.lock);
    return own.raised == function ? own.shared_bytes : (size_t)SHARED_BYTES_BY_DEFAULT;
}

} // namespace fake

using namespace fake;

void fake_cuda_fail(const char *function, int skipped, cudaError_t error, bool lasts)
{
    std::lock_guard held(planned.lock);
    planned.function = function;
    planned.skipped = skipped;
    planned.lasts = lasts;
    planned.failed = nullptr;
    planned.error = error;
}

const char *fake_cuda_failed(void)
{
    std::lock_guard held(planned.lock);
    return planned.failed;
}

int fake_cuda_live_objects(void)
{
    return live_objects;
}

unsigned fake_cuda_contexts(void)
{
    return contexts;
}

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorInvalidValue:
        return "invalid argument";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
        return "invalid resource handle";
    case cudaErrorInitializationError:
        return "initialization error";
    default:
        return "an error of the fake runtime";
    }
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult *)
#else
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long,
                                    cudaDriverEntryPointQueryResult *)
#endif
{
    FAKE_ENTER(contextless);
    *function = strcmp(name, "cuCtxGetCurrent") == 0   ? (void *)get_context
                : strcmp(name, "cuCtxSetCurrent") == 0 ? (void *)set_context
                                                       : nullptr;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    FAKE_ENTER(contextless);
    *count = DEVICES;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *number)
{
    FAKE_ENTER(contextless);
    *number = device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int number)
{
    FAKE_ENTER(contextless);
    if (number < 0 || number >= DEVICES)
        return cudaErrorInvalidDevice;
    make_current(number);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int number)
{
    FAKE_ENTER(contextless);
    if (number < 0 || number >= DEVICES)
        return cudaErrorInvalidDevice;
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
        *value = (int)setting("FAKE_CUDA_MAJOR", 8);
        return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
        *value = 6;
        return cudaSuccess;
    case cudaDevAttrMultiProcessorCount:
        *value = (int)processor_count();
        return cudaSuccess;
    default:
        host::report("the fake runtime lacks the device attribute %d", attribute);
    }
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int number)
{
    FAKE_ENTER(contextless);
    snprintf(text, (size_t)length, "0000:%02d:00.0", number);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetByPCIBusId(int *number, const char *text)
{
    FAKE_ENTER(contextless);
    *number = (int)strtol(text + strlen("0000:"), nullptr, 10);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetP2PAttribute(int *value, cudaDeviceP2PAttr attribute, int from, int to)
{
    FAKE_ENTER(contextless);
    if (attribute != cudaDevP2PAttrNativeAtomicSupported || from == to)
        return cudaErrorInvalidValue;
    *value = (int)setting("FAKE_CUDA_ATOMICS", 1);
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, cudaFuncAttribute attribute, int value)
{
    FAKE_ENTER(harmless);
    if (!host::kernel::find(function))
        return cudaErrorInvalidDeviceFunction;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > MAX_SHARED_BYTES)
        return cudaErrorInvalidValue;
    processors &own = devices[device];
    std::lock_guard held(own.lock);
    own.raised = function;
    own.shared_bytes = value;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 blocks, dim3 threads, void **arguments,
                             size_t shared_bytes, cudaStream_t stream)
{
    FAKE_ENTER(harmless);
    const host::kernel *code = host::kernel::find(function);
    if (!code)
        return cudaErrorInvalidDeviceFunction;
    if (!is_on_this_device(stream))
        return cudaErrorInvalidResourceHandle;
    if (threads.x != host::THREADS || threads.y * threads.z * blocks.y * blocks.z != 1 || !blocks.x)
        return cudaErrorInvalidConfiguration;
    if (shared_bytes > allowed_shared_bytes(function) ||
        code->parameter_bytes > MAX_PARAMETER_BYTES)
        return cudaErrorInvalidValue;
    long count = processor_count();
    if (blocks.x > count)
        host::report("a launch has more blocks than there are SMs");

    static std::atomic<uint64_t> launches;
    uint64_t seed = (setting("FAKE_CUDA_SEED", 0) << 32) + launches++;
    host::grid launch = {code, nullptr, (int)blocks.x, shared_bytes, seed, find_region};
    launch.takes_turns = setting("FAKE_CUDA_ONE_FREE_SM", 0);
    const char *given = (const char *)arguments[0];
    std::vector<char> parameter(given, given + code->parameter_bytes);
    auto work = [launch, parameter, count, on = &devices[device]]() mutable {
        launch.parameter = parameter.data();
        run_grid(on, count, launch);
    };
    return enqueue(stream, work, setting("CUDA_LAUNCH_BLOCKING", 0));
}
