#include "runtime/workspace.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/structs.h"
#include "runtime/headers.h"
#include "runtime/hook.h"
#include "runtime/saved.h"
#include "shmem/step.h"

static _Atomic unsigned forks;
static pthread_mutex_t renewal = PTHREAD_MUTEX_INITIALIZER;

static void count_fork(void)
{
    forks++;
    pthread_mutex_init(&renewal, NULL);
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

static void make_lock(mw_workspace *workspace)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&workspace->lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
    workspace->forks = forks;
}

/* The call that a fork interrupted may have been moving any of these, so they are left behind. */
static void abandon_buffers(mw_workspace *workspace)
{
    workspace->pool.threads = (mw_array){0};
    workspace->schedule = workspace->tensors = workspace->scratch = (mw_pages){0};
    workspace->pooled = NULL;
}

/* A forked child has neither the pool's threads nor the one that may have held the lock. */
static void renew_after_fork(mw_workspace *workspace)
{
    if (workspace->forks == forks)
        return;
    pthread_mutex_lock(&renewal);
    if (workspace->forks != forks) {
        if (pthread_mutex_trylock(&workspace->lock))
            abandon_buffers(workspace);
        else
            pthread_mutex_unlock(&workspace->lock);
        mw_pool_forget(&workspace->pool);
        workspace->eventcount.sleepers = 0;
        if (workspace->device < 0)
            workspace->default_workers = mw_default_workers();
        make_lock(workspace);
    }
    pthread_mutex_unlock(&renewal);
}

mw_status mw_workspace_create(mw_shmem *group, mw_workspace **workspace)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (!workspace)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_workspace_create needs a place for the workspace");
    *workspace = NULL;
    int ranks = group ? mw_shmem_ranks(group) : 1;
    if (ranks < 1)
        return mw_fail(MW_ERROR_STATE, "the workspace's group is closed");
    mw_workspace *made = aligned_alloc(MW_CACHE_LINE, sizeof *made);
    void *header = malloc(MW_STEP_PAYLOAD_BYTES(ranks));
    if (!made || !header) {
        free(made);
        free(header);
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a workspace");
    }
    const char *check = mw_environment("MEGAWEAVE_CHECK");
    memset(made, 0, sizeof *made);
    made->users = 1;
    made->group = ranks > 1 ? group : NULL;
    made->rank = group ? mw_shmem_rank(group) : 0;
    made->ranks = ranks;
    made->backend = &mw_cpu_backend;
    made->device = -1;
    made->default_workers = mw_default_workers();
    made->checked = check && strcmp(check, "0") != 0;
    made->header = header;
    made->tag = mw_hash_number(MW_HASH_START + (uintptr_t)made, getpid());
    made->tag = mw_hash_number(made->tag, mw_clock_read(CLOCK_REALTIME));
    make_lock(made);
    mw_hook_welcome(made);
    *workspace = made;
    return MW_OK;
}

static mw_status take_turn(mw_workspace *workspace)
{
    renew_after_fork(workspace);
    if (pthread_mutex_lock(&workspace->lock) == EDEADLK)
        return mw_fail(MW_ERROR_STATE, "the workspace was called from inside one of its calls");
    return MW_OK;
}

mw_status mw_workspace_lock(mw_workspace *workspace)
{
    if (!workspace)
        return mw_fail(MW_ERROR_ARGUMENT, "the workspace is null");
    MW_TRY(take_turn(workspace));
    if (workspace->destroyed) {
        mw_workspace_unlock(workspace);
        return mw_fail(MW_ERROR_STATE, "the workspace is destroyed or closed");
    }
    return MW_OK;
}

bool mw_workspace_try_lock(mw_workspace *workspace)
{
    renew_after_fork(workspace);
    if (pthread_mutex_trylock(&workspace->lock))
        return false;
    bool is_live = !workspace->destroyed;
    if (!is_live)
        mw_workspace_unlock(workspace);
    return is_live;
}

void mw_workspace_unlock(mw_workspace *workspace)
{
    pthread_mutex_unlock(&workspace->lock);
}

static void release_private(mw_workspace *workspace)
{
    mw_saved_drain(workspace);
    workspace->backend->release(workspace, &workspace->schedule);
    workspace->backend->release(workspace, &workspace->tensors);
    workspace->backend->release(workspace, &workspace->scratch);
    workspace->backend->release(workspace, &workspace->records);
}

void mw_workspace_retain(mw_workspace *workspace)
{
    workspace->users++;
}

void mw_workspace_release(mw_workspace *workspace)
{
    if (--workspace->users)
        return;
    release_private(workspace);
    if (workspace->backend->destroy)
        workspace->backend->destroy(workspace);
    for (int64_t i = 0; i < workspace->marks.count; i++)
        free(((mw_mark *)workspace->marks.data)[i].name);
    free(workspace->marks.data);
    free(workspace->header);
    free(workspace);
}

mw_status mw_workspace_close(mw_workspace *workspace)
{
    if (!workspace)
        return MW_OK;
    MW_TRY(take_turn(workspace));
    if (!workspace->destroyed) {
        workspace->destroyed = true;
        mw_pool_close(&workspace->pool);
        release_private(workspace);
    }
    mw_workspace_unlock(workspace);
    return MW_OK;
}

void mw_workspace_destroy(mw_workspace *workspace)
{
    if (workspace && mw_workspace_close(workspace) == MW_OK)
        mw_workspace_release(workspace);
}

int mw_workspace_rank(const mw_workspace *workspace)
{
    return workspace ? workspace->rank : -1;
}

int mw_workspace_ranks(const mw_workspace *workspace)
{
    return workspace ? workspace->ranks : -1;
}

int mw_workspace_device(const mw_workspace *workspace)
{
    return workspace ? workspace->device : -1;
}

mw_status mw_workspace_check(mw_workspace *workspace, const mw_cancel *cancel)
{
    MW_TRY(mw_workspace_lock(workspace));
    const mw_backend *backend = workspace->backend;
    mw_status status = backend->check ? backend->check(workspace, cancel) : MW_OK;
    mw_workspace_unlock(workspace);
    return status;
}

mw_status mw_workspace_blame(mw_workspace *workspace, mw_status status, const mw_cancel *cancel)
{
    if (!workspace->backend->check || status == MW_ERROR_CANCELLED)
        return status;
    mw_failure own;
    mw_failure_keep(&own, status);
    MW_TRY(workspace->backend->check(workspace, cancel));
    return mw_failure_raise(&own);
}

mw_status mw_workspace_mark(mw_workspace *workspace, const char *name, int32_t *index)
{
    for (*index = 0; *index < workspace->marks.count; ++*index)
        if (strcmp(((mw_mark *)workspace->marks.data)[*index].name, name) == 0)
            return MW_OK;
    mw_mark mark = {.name = strdup(name)};
    if (mark.name && mw_array_append(&workspace->marks, &mark, 1, sizeof mark) == MW_OK)
        return MW_OK;
    free(mark.name);
    return mw_fail(MW_ERROR_MEMORY, "out of memory for capacity \"%s\"", name);
}

mw_status mw_workspace_grow(mw_workspace *workspace, mw_pages *pages, int64_t bytes,
                            const char *what)
{
    if (bytes <= pages->bytes)
        return MW_OK;
    workspace->stats.growths++;
    mw_status status = workspace->backend->reserve(workspace, pages, bytes, what);
    if (workspace->device >= 0)
        return status;
    workspace->fresh_bytes = mw_plus(workspace->fresh_bytes, bytes);
    if (status == MW_OK && workspace->fresh_bytes > bytes)
        status = mw_memory_check(workspace->fresh_bytes, "a launch's buffers");
    if (status == MW_OK)
        return MW_OK;
    /* Otherwise the next call would take for granted those that did fit. */
    mw_pages_release(pages);
    mw_pages_release(&workspace->tensors);
    mw_pages_release(&workspace->scratch);
    return status;
}

static mw_status release_symmetric(mw_workspace *workspace)
{
    if (workspace->symmetric.data)
        MW_TRY(workspace->backend->unshare(workspace, workspace->symmetric.data));
    workspace->symmetric = (mw_pages){0};
    workspace->symmetric_step = 0;
    workspace->symmetric_is_vacant = false;
    return MW_OK;
}

mw_status mw_workspace_resize_symmetric(mw_workspace *workspace, int64_t bytes)
{
    if (bytes < workspace->symmetric.bytes)
        mw_demand_return(&workspace->demands[MW_SYMMETRIC], &workspace->keepings[MW_SYMMETRIC],
                         workspace->symmetric.bytes, workspace->successes);
    workspace->stats.growths++;
    MW_TRY(release_symmetric(workspace));
    void *block = NULL;
    mw_step step;
    MW_TRY(mw_step_next(workspace->group, &step));
    MW_TRY(workspace->backend->share(workspace, bytes, &block));
    workspace->symmetric = (mw_pages){.data = block, .bytes = bytes};
    workspace->symmetric_step = step.number;
    return MW_OK;
}

mw_status mw_workspace_trim(mw_workspace *workspace)
{
    MW_TRY(mw_workspace_lock(workspace));
    mw_status status = workspace->group ? mw_shmem_barrier(workspace->group) : MW_OK;
    if (status == MW_OK)
        status = release_symmetric(workspace);
    if (status == MW_OK) {
        release_private(workspace);
        mw_mark *marks = workspace->marks.data;
        for (int64_t i = 0; i < workspace->marks.count; i++)
            marks[i] = (mw_mark){.name = marks[i].name};
        memset(workspace->demands, 0, sizeof workspace->demands);
        memset(workspace->keepings, 0, sizeof workspace->keepings);
        workspace->pool_keeping = (mw_keeping){0};
    } else {
        status = mw_workspace_blame(workspace, status, NULL);
    }
    mw_workspace_unlock(workspace);
    return status;
}

mw_status mw_workspace_refuse(mw_workspace *workspace, const char *reason)
{
    char copy[MW_MESSAGE_BYTES];
    strncpy(copy, reason && *reason ? reason : "no reason was given", sizeof copy - 1);
    copy[sizeof copy - 1] = '\0';
    MW_TRY(mw_workspace_lock(workspace));
    mw_status status =
        mw_workspace_blame(workspace, mw_headers_refuse(workspace, copy, NULL), NULL);
    mw_workspace_unlock(workspace);
    return status;
}

mw_status mw_workspace_query(mw_workspace *workspace, mw_workspace_stats *stats)
{
    MW_TRY(mw_workspace_lock(workspace));
    mw_workspace_stats ours = workspace->stats;
    ours.private_bytes =
        workspace->schedule.bytes + workspace->tensors.bytes + workspace->scratch.bytes;
    ours.symmetric_bytes = workspace->symmetric.bytes;
    if (workspace->backend->sent_bytes)
        ours.sent_bytes = workspace->backend->sent_bytes(workspace);
    mw_workspace_unlock(workspace);
    return mw_struct_write("mw_workspace_stats", &ours, sizeof ours, stats);
}
