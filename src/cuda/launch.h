/* One launch on a GPU: all that passes between the host and the kernel. */
#ifndef MW_CUDA_LAUNCH_H
#define MW_CUDA_LAUNCH_H

#include "runtime/scheduler_state.h"

enum {
    MW_THREADS = 256,
    /* A worker's shared memory: the tasks', and then its own. All of sm_80 and newer have this. */
    MW_CUDA_TILE_BYTES = 96 << 10,
    MW_CUDA_SHARED_BYTES = 99 << 10,
    /* These keep a launch within the 4 KiB of a kernel's parameters. */
    MW_CUDA_MAX_TENSORS = 54,
    MW_CUDA_MAX_STAGES = 40,
    MW_CUDA_MAX_RANKS = 16,
    MW_CUDA_VALUE_BYTES = 384,
    MW_CUDA_MESSAGE_BYTES = 192
};

/* What a stage runs. From MW_CUDA_FIRST_TASK on, they are those of mw_cuda_kernel. */
enum {
    MW_CUDA_ANNOUNCE,
    MW_CUDA_AGREE,
    MW_CUDA_FIRST_TASK
};

/* The hosts have compared their calls, so on the device a header only has a note or a refusal. A
 * rank is at most one launch ahead, so each heap begins with two headers for each rank, used in
 * turn: those of launch n are from index n % 2 * ranks on. */
typedef struct mw_cuda_header {
    alignas(MW_CACHE_LINE) uint64_t number;
    int64_t is_refusal;
    char payload[16 * MW_CUDA_MAX_RANKS + 256];
} mw_cuda_header;

typedef enum mw_cuda_fault_kind {
    MW_CUDA_FAULT_TASK,    /* A task failed with `status` and the message `text`. */
    MW_CUDA_FAULT_REFUSED, /* `rank` refused, for the reason `text`. */
    MW_CUDA_FAULT_TIMEOUT, /* `group` of the stage `text` `wanted` more of `rank` than it had
                              `seen`. */
    MW_CUDA_FAULT_GONE,    /* It waited for `rank`, which the host has marked as gone. */
    MW_CUDA_FAULT_STOPPED  /* The host told it to stop, or never answered a visit. */
} mw_cuda_fault_kind;

typedef struct mw_cuda_fault {
    int32_t outcome; /* MW_FAILED or MW_FAILED_TOGETHER. */
    int32_t kind, status, rank;
    int64_t group;
    uint64_t wanted, seen;
    char text[MW_CUDA_MESSAGE_BYTES];
} mw_cuda_fault;

/* Host memory that the device maps, one for a workspace, all zero at first. Each field has one
 * writer, and the uint64s are signals. */
typedef struct mw_cuda_board {
    /* The device's. The host clears `failed` while no launch is under way. */
    uint64_t finished; /* The number of the last launch that has ended. */
    uint64_t failed;   /* The number of the launch that `fault` is from. The first one sticks. */
    uint64_t outcome;  /* The mw_outcome of launch `finished`. */
    uint64_t sent_bytes;
    mw_cuda_fault fault;

    /* The host's. Waiting workers look at them every millisecond. */
    alignas(MW_CACHE_LINE) uint64_t stop; /* Launches up to this number are to stop waiting. */
    uint64_t gone;                        /* A bit for each rank that will never signal again. */
} mw_cuda_board;

/* Device memory, one for a workspace, all zero at first. The last worker to leave a launch makes it
 * and the scheduler's counters ready for the next. */
typedef struct mw_cuda_control {
    alignas(MW_CACHE_LINE) int32_t outcome;
    alignas(MW_CACHE_LINE) int32_t left;
    int32_t joined;
    int32_t announced;
    int32_t
        is_broken; /* A launch on several ranks ended in MW_FAILED: all later ones do nothing. */
    uint64_t sent_bytes;
    mw_cuda_fault fault;
} mw_cuda_control;

/* In a dumped launch a worker stops before and after each task. It fills this in, raises `asked`,
 * and waits for the host to raise `answered` likewise. It is mapped host memory, zero at first. */
typedef struct mw_cuda_visit {
    alignas(MW_CACHE_LINE) uint64_t asked;
    uint64_t answered;
    int64_t tile, tiles;
    int32_t run, has_run;
} mw_cuda_visit;

/* The kernel's parameter. All pointers are the device's. */
typedef struct mw_cuda_launch {
    /* The workers set its `views`, `headers` and `header_stride`. On several ranks `step` is
     * `number`, and else 0. */
    mw_scheduler scheduler;
    int64_t cleared_bytes; /* See mw_scheduler_place. */
    uint64_t number;       /* From 1, one more for each launch, and the same on all ranks. */
    int64_t timeout_ns;
    mw_cuda_control *control;
    mw_cuda_board *board;
    char *scratch; /* The workers'. */
    int64_t scratch_stride;

    /* Where each rank's symmetric memory is mapped, this rank's too. Its headers come first. */
    char *heaps[MW_CUDA_MAX_RANKS];

    /* The diagnostic buffer, one of each for a worker, or null. Times are the device's, and a
     * record's flops are left to the host. */
    mw_slots *slots;
    mw_cuda_visit *visits;

    uint8_t tasks[MW_CUDA_MAX_STAGES];
    mw_view views[MW_CUDA_MAX_TENSORS];
    /* One small tensor may travel by value: the workers point its view at `value`. */
    int64_t value_tensor;
    uint64_t value[MW_CUDA_VALUE_BYTES / 8];
} mw_cuda_launch;

typedef struct mw_cuda_kernel {
    const void *function;     /* It takes an mw_cuda_launch. */
    const char *const *tasks; /* The task types that it has, by name. */
    int task_count;
} mw_cuda_kernel;

#ifdef __cplusplus
extern "C" {
#endif

/* The operators define it: that is where their tasks and the workers are joined. */
const mw_cuda_kernel *mw_cuda_kernel_get(void);

#ifdef __cplusplus
}
#endif

#endif
