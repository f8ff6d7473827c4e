/* What the programs of a workspace share. All of it is under the workspace's lock, unless atomic.
 */
#ifndef MW_RUNTIME_WORKSPACE_H
#define MW_RUNTIME_WORKSPACE_H

#include <pthread.h>

#include "runtime/backend.h"
#include "runtime/demand.h"
#include "runtime/pool.h"

/* The rows that tensors of one capacity get. It is the same on all ranks. */
typedef struct mw_mark {
    char *name;
    int64_t rows;    /* Tasks raise it, atomically. */
    int64_t placed;  /* What it was when the current launch's tensors got their memory. */
    int64_t settled; /* What `rows` falls back to if the call that raised it fails. */
    int64_t asked;   /* The most that the current launch's tasks have asked for, atomically. */
    mw_demand demand;
    mw_keeping keeping;
} mw_mark;

typedef enum mw_buffer {
    MW_SCHEDULE,
    MW_TENSORS,
    MW_SCRATCH,
    MW_SYMMETRIC,
    MW_BUFFERS
} mw_buffer;

struct mw_workspace {
    mw_pool pool;
    mw_eventcount eventcount; /* Idle workers sleep on it, unless there is a group. */
    pthread_mutex_t lock;
    _Atomic unsigned forks; /* The process's count when `lock` and `pool` were made. */
    _Atomic int users;      /* The creator, the programs and the saved values. */
    bool destroyed;

    const mw_backend *backend;
    int device;            /* -1 for the CPU. */
    struct mw_device *gpu; /* The back end's own. */
    bool launches_block;   /* CUDA has been told to return only when a kernel has ended. */

    mw_shmem *group; /* Null for one rank. */
    int rank, ranks;
    uint64_t tag; /* Tells it from all other workspaces, of any process. */
    int default_workers;
    bool checked;

    mw_array marks;
    mw_pages schedule; /* The counters of a launch, which leaves them all zero if it succeeds. */
    bool schedule_is_dirty;
    mw_pages tensors;    /* Each launch lays its scratch tensors out anew. */
    mw_pages scratch;    /* The workers'. */
    int64_t fresh_bytes; /* Grown for this launch. The system counts them only once touched. */
    mw_pages records;    /* The profiler's, on a device. */
    mw_pages symmetric;
    uint64_t symmetric_step;  /* The group's step that allocated it, which no other block shares. */
    bool symmetric_is_vacant; /* This rank has given the block's pages back. */
    void *header;             /* Room for the header that this rank sends. */

    mw_demand demands[MW_BUFFERS];
    mw_keeping keepings[MW_BUFFERS];

    _Atomic(mw_saved *) released; /* A stack that any thread pushes to. */
    mw_saved *pooled;
    mw_keeping pool_keeping;
    int64_t successes;
    mw_workspace_stats stats;
};

/* Fails if the workspace is destroyed, or if this thread is inside one of its calls. */
mw_status mw_workspace_lock(mw_workspace *workspace);
/* Whether it got the lock of a live workspace at once. It keeps the thread's last error. */
bool mw_workspace_try_lock(mw_workspace *workspace);
void mw_workspace_unlock(mw_workspace *workspace);

void mw_workspace_retain(mw_workspace *workspace);
void mw_workspace_release(mw_workspace *workspace);

/* For a call that ends with `status`. A device's earlier launches may be the cause, on any rank, so
 * this waits for them and returns their failure in its place, if they have one. */
mw_status mw_workspace_blame(mw_workspace *workspace, mw_status status, const mw_cancel *cancel);

/* The index of the mark called `name`, which is made if it is new. */
mw_status mw_workspace_mark(mw_workspace *workspace, const char *name, int32_t *index);

/* Makes room in one of the workspace's private buffers, with some to spare. */
mw_status mw_workspace_grow(mw_workspace *workspace, mw_pages *pages, int64_t bytes,
                            const char *what);

/* Collective. Replaces the symmetric block by one of another size. */
mw_status mw_workspace_resize_symmetric(mw_workspace *workspace, int64_t bytes);

#endif
