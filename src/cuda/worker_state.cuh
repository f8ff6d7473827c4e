/* What the threads of one worker share, and how they end a launch. */
#ifndef MW_CUDA_WORKER_STATE_CUH
#define MW_CUDA_WORKER_STATE_CUH

#include "cuda/launch.h"

enum {
    MW_WARP = 32,
    MW_WARPS = MW_THREADS / MW_WARP
};

/* Thread 0 writes it, unless noted. */
struct mw_gpu_worker {
    mw_task task;
    const mw_cuda_launch *launch;
    mw_scheduler scheduler;
    mw_view views[MW_CUDA_MAX_TENSORS];

    int32_t run;
    int32_t answer; /* See mw_ask_first_thread. */
    uint64_t seed;
    int64_t sums[MW_WARPS]; /* Each warp's, in a scan. */
    mw_record *record;      /* Of the task at hand, if it is profiled. */

    mw_status
        status; /* Of the task at hand. Any one of its threads may set it, with the message. */
    char message[MW_CUDA_MESSAGE_BYTES];
};

static_assert(sizeof(mw_gpu_worker) <= MW_CUDA_SHARED_BYTES - MW_CUDA_TILE_BYTES);
static_assert(sizeof(mw_cuda_launch) <= 4096);

MW_INLINE mw_gpu_worker *mw_this_worker()
{
    return (mw_gpu_worker *)(mw_shared_memory() + MW_CUDA_TILE_BYTES);
}

/* Gives all threads what `question` returns on thread 0. They see what it has written, and it sees
 * what they wrote before the call. */
template <typename Question> MW_INLINE int32_t mw_ask_first_thread(Question question)
{
    mw_barrier();
    if (mw_thread() == 0)
        mw_this_worker()->answer = question();
    mw_barrier();
    return mw_this_worker()->answer;
}

/* The header that rank `from` sends to rank `to` in this launch. */
MW_INLINE mw_cuda_header *mw_header_at(int to, int from)
{
    const mw_cuda_launch *launch = mw_this_worker()->launch;
    return (mw_cuda_header *)launch->heaps[to] + launch->number % 2 * launch->scheduler.ranks +
           from;
}

MW_INLINE void mw_copy_text(char *to, const char *text)
{
    int length = 0;
    for (; length < MW_CUDA_MESSAGE_BYTES - 1 && text[length]; length++)
        to[length] = text[length];
    to[length] = '\0';
}

/* Ends the launch, unless it has ended. Returns the fault for the caller to fill in further, or
 * null if another came first. */
MW_INLINE mw_cuda_fault *mw_end_in_fault(mw_outcome outcome, mw_cuda_fault_kind kind, int rank,
                                         const char *text)
{
    mw_cuda_control *control = mw_this_worker()->launch->control;
    if (!mw_set_if_zero(&control->outcome, outcome))
        return NULL;
    control->fault.outcome = outcome;
    control->fault.kind = kind;
    control->fault.status = mw_this_worker()->status;
    control->fault.rank = rank;
    mw_copy_text(control->fault.text, text);
    return &control->fault;
}

#endif
