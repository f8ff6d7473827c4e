/* The host's side of a workspace on a GPU. */
#ifndef MW_CUDA_DEVICE_H
#define MW_CUDA_DEVICE_H

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/types.h>

#include "cuda/launch.h"
#include "runtime/launch.h"

typedef struct mw_device mw_device;

/* The thread that looks after other ranks while launches are under way. */
typedef struct mw_watcher {
    pthread_t thread;
    mw_eventcount has_work, must_quit;
    _Atomic bool quits;
    _Atomic uint64_t ended; /* The launches up to this number need no more watching. */
    mw_device *next;        /* Among the process's devices whose watcher runs. */
} mw_watcher;

struct mw_device {
    mw_workspace *workspace;
    pid_t process;
    int sms;
    CUcontext
        context; /* The GPU's primary one, which PyTorch and all users of the runtime share. */
    CUresult (*get_context)(CUcontext *context);
    CUresult (*set_context)(CUcontext context);
    int64_t timeout_ns;
    cudaStream_t copies; /* It waits for no other stream, so it works beside a kernel. */
    cudaEvent_t done;    /* After the last launch. */
    cudaEvent_t reached; /* On a caller's stream, before a launch. */
    _Atomic uint64_t launched;
    _Atomic uint64_t
        begun; /* One more than `launched` while CUDA takes a launch, which may block. */

    mw_cuda_board *board;
    mw_cuda_visit *visits; /* One for each SM. */
    mw_cuda_control *control;
    char *heaps[MW_CUDA_MAX_RANKS];
    mw_watcher watcher;

    pthread_mutex_t lock; /* Of `failure`, and of clearing the board. */
    mw_failure failure;   /* The board's fault in words, once a thread has seen it. */
};

/* What a device keeps of a program. */
typedef struct mw_loaded {
    char *image; /* On the device. */
    uint8_t tasks[MW_CUDA_MAX_STAGES];
    mw_tensor value; /* The tensor that travels with the launch, or 0. */

    /* For the tools: room for what they read of a launch, and the views that lead there. */
    char *copies;
    mw_view tables[MW_CUDA_MAX_TENSORS];
} mw_loaded;

/* ---- calls.c ---- */

/* Fails with "cannot <what>", unless `error` is cudaSuccess. */
mw_status mw_cuda_status(cudaError_t error, const char *what);

#define MW_CUDA_TRY(call, what) MW_TRY(mw_cuda_status(call, what))

/* What a thread had before it entered. */
typedef struct mw_callers {
    const mw_device *entered; /* Null if that failed. */
    CUcontext context;
    enum cudaStreamCaptureMode mode;
} mw_callers;

/* Makes the device's context, and leaves the thread's current one as it is. */
mw_status mw_device_find_context(mw_device *device);

/* Until the function returns, the thread's calls go to the workspace's GPU, and spoil no graph that
 * is being captured. It returns at once in a forked child. */
#define MW_ENTER(device)                                                                           \
    mw_callers callers __attribute__((cleanup(mw_device_leave))) = {0};                            \
    MW_TRY(mw_device_enter(device, &callers))

mw_status mw_device_enter(const mw_device *device, mw_callers *callers);
void mw_device_leave(mw_callers *callers);

/* These are complete on return, and wait for no launch. */
mw_status mw_device_copy(const mw_device *device, void *target, const void *source, size_t bytes,
                         enum cudaMemcpyKind kind);
mw_status mw_device_clear(const mw_device *device, void *target, size_t bytes);

mw_status mw_device_poll(const mw_device *device, cudaEvent_t event, bool *has_happened);

/* Lets a little time pass in a wait that began `waited_ns` ago. */
void mw_device_rest(int64_t waited_ns);

/* `cancel` may be null. The stream may hold any work of the caller's, so there is no deadline. */
mw_status mw_device_wait(const mw_device *device, cudaEvent_t event, const mw_cancel *cancel);

static inline uint64_t mw_board_read(const uint64_t *signal)
{
    return __atomic_load_n(signal, __ATOMIC_ACQUIRE);
}

/* ---- memory.c ---- */

mw_status mw_device_allocate(const mw_device *device, int64_t bytes, const char *what, void **data);

/* Waits for the launches first. Takes null, and keeps the thread's last error. */
void mw_device_free(const mw_device *device, void *data);

mw_status mw_device_reserve(mw_workspace *workspace, mw_pages *pages, int64_t bytes,
                            const char *what);
void mw_device_release(mw_workspace *workspace, mw_pages *pages);
mw_status mw_device_share(mw_workspace *workspace, int64_t bytes, void **block);
mw_status mw_device_unshare(mw_workspace *workspace, void *block);

/* No launch may be under way. */
mw_status mw_device_unmap_peers(mw_device *device);

/* ---- program.c, launch.c ---- */

mw_status mw_device_load(mw_program *program);
void mw_device_unload(mw_program *program);
mw_status mw_device_admit(mw_launch *launch, bool reserving);
mw_status mw_device_catch_up(mw_launch *launch);
void mw_device_execute(mw_launch *launch);

/* ---- faults.c ---- */

/* Puts a new fault on the board into words, and breaks the group if the ranks are out of step. Any
 * thread may call it. */
void mw_device_note_fault(mw_device *device);

/* For a cancelled wait: tells the launches to stop, and gives them a moment to do so. */
mw_status mw_device_stop(mw_device *device);

mw_status mw_device_check(mw_workspace *workspace, const mw_cancel *cancel);

/* ---- watcher.c ---- */

mw_status mw_watcher_start(mw_device *device);

/* Does nothing unless it runs. */
void mw_watcher_end(mw_device *device);

/* ---- tools.c ---- */

/* The size of a loaded program's `copies`. */
int64_t mw_tools_bytes(const mw_sections *image);

/* Gives the kernel the diagnostic buffer of the launch's probe. */
mw_status mw_tools_prepare(mw_launch *launch, mw_cuda_launch *parameter);

/* Serves the probe until the kernel has ended, and leaves the launch as the CPU's workers would. */
mw_status mw_tools_attend(mw_launch *launch, const mw_cuda_launch *parameter);

#endif
