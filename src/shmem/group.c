/* A group's state, and the end of its life. */
#include "shmem/group.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/structs.h"
#include "shmem/cann/vendor.h"
#include "shmem/transport/remote.h"
#include "shmem/transport/ucx.h"

#define HOPELESS_SECONDS 2.0

/* Every group that this process has had, newest first. Entries are never removed. */
static mw_shmem *_Atomic newest;

void mw_group_before_leaving(mw_shmem *group, void (*finish)(mw_shmem *group))
{
    group->before_leaving = finish;
}

static mw_status leave(mw_shmem *group, mw_presence how)
{
    void (*finish)(mw_shmem *) = group->before_leaving;
    if (finish)
        finish(group);
    mw_status status = MW_OK;
    pthread_mutex_lock(&group->leave_lock);
    if (group->phase == MW_PHASE_OPEN) {
        /* Nobody should learn that this rank has left before they learn why. */
        mw_group_spread_verdict(group);
        group->phase = MW_PHASE_LEFT;
        group->control->presence = how;
        mw_eventcount_notify(&group->control->eventcount);
        if (group->remote)
            status = mw_remote_leave(group, how);
    }
    pthread_mutex_unlock(&group->leave_lock);
    return status;
}

/* Other threads may still run, so nothing is unmapped. */
static void leave_all(void)
{
    for (mw_shmem *group = newest; group; group = group->older)
        if (group->epoch == mw_process_epoch)
            leave(group, MW_EXITED);
}

void mw_group_register(mw_shmem *group)
{
    /* Handlers run in reverse order, so one that is added after UCX was loaded runs before UCX's.
     */
    static bool added[2];
    mw_process_lock();
    group->older = newest;
    newest = group;
    bool add = !added[group->remote != NULL];
    added[group->remote != NULL] = true;
    mw_process_unlock();
    if (add)
        atexit(leave_all);
}

/* Healthy peers may be late to close, but one that has died or given up may never do so. */
static double closing_seconds(mw_shmem *group)
{
    bool is_hopeless = group->control->broken_by;
    for (int rank = 0; rank < group->ranks && !is_hopeless; rank++)
        is_hopeless = group->peers[rank].transport->presence(group, rank) >= MW_EXITED;
    return is_hopeless && group->timeout > HOPELESS_SECONDS ? HOPELESS_SECONDS : group->timeout;
}

mw_status mw_group_release(mw_shmem *group)
{
    mw_remote_destroy(group);
    mw_status status = group->vendor ? mw_vendor_close(closing_seconds(group)) : MW_OK;
    for (int rank = 0; group->peers && rank < group->ranks; rank++)
        mw_descriptor_close(&group->peers[rank].lifeline);
    mw_descriptor_close(&group->lifeline_held);
    mw_segment_release(group);
    free(group->peers);
    free(group->draft);
    group->peers = NULL;
    group->draft = NULL;
    return status;
}

mw_status mw_shmem_leave(mw_shmem *group)
{
    if (!group)
        return mw_fail(MW_ERROR_ARGUMENT, "the group is null");
    return group->epoch == mw_process_epoch ? leave(group, MW_CLOSED) : MW_OK;
}

mw_status mw_shmem_close(mw_shmem *group)
{
    if (!group)
        return MW_OK;
    mw_status status = mw_shmem_leave(group);
    if (atomic_exchange(&group->phase, MW_PHASE_CLOSED) == MW_PHASE_CLOSED)
        return mw_fail(MW_ERROR_STATE, "the group is closed already");
    /* A forked child has neither the mappings nor the descriptors. */
    if (group->epoch == mw_process_epoch)
        MW_TRY(mw_group_release(group));
    return status;
}

int mw_shmem_rank(const mw_shmem *group)
{
    return group ? group->rank : 0;
}

int mw_shmem_ranks(const mw_shmem *group)
{
    return group ? group->ranks : 1;
}

const char *mw_shmem_transport(const mw_shmem *group, int rank)
{
    if (!group || !group->peers || rank < 0 || rank >= group->ranks)
        return NULL;
    return group->vendor ? "vendor" : group->peers[rank].transport->name;
}

static void add_bytes(void *context, int64_t index, mw_extent span)
{
    int64_t *sum = context;
    *sum = (index ? *sum : 0) + span.bytes;
}

mw_status mw_shmem_query(mw_shmem *group, mw_shmem_state *state)
{
    MW_TRY(mw_group_check_open(group));
    mw_shmem_state ours = {.timeout = group->timeout,
                           .heap_limit = group->heap.limit,
                           .broken = group->control->broken_by != 0};
    int64_t sum = 0;
    ours.blocks = mw_blocks_list(&group->heap.blocks, add_bytes, &sum);
    ours.heap_bytes = ours.blocks ? sum : 0;
    return mw_struct_write("mw_shmem_state", &ours, sizeof ours, state);
}

typedef struct listing {
    char *heap;
    mw_shmem_block *blocks;
    size_t capacity;
} listing;

static void list_block(void *context, int64_t index, mw_extent span)
{
    listing *l = context;
    if ((size_t)index < l->capacity)
        l->blocks[index] = (mw_shmem_block){l->heap + span.offset, (size_t)span.bytes};
}

mw_status mw_shmem_blocks(mw_shmem *group, mw_shmem_block *blocks, size_t capacity, size_t *count)
{
    MW_TRY(mw_group_check_open(group));
    if (!count || (capacity && !blocks))
        return mw_fail(MW_ERROR_ARGUMENT, "the pointer for the %s is null",
                       count ? "blocks" : "count");
    listing l = {group->peers[group->rank].heap, blocks, capacity};
    *count = (size_t)mw_blocks_list(&group->heap.blocks, list_block, &l);
    return MW_OK;
}

mw_status mw_shmem_probe(const char *transport, char *detail, size_t capacity)
{
    if (!transport || (capacity && !detail))
        return mw_fail(MW_ERROR_ARGUMENT, "the %s is null", transport ? "detail" : "transport");
    if (strcmp(transport, "ucx") == 0)
        return mw_ucx_describe(detail, capacity);
    if (strcmp(transport, "vendor") == 0)
        return mw_vendor_describe(detail, capacity);
    if (strcmp(transport, "local") != 0)
        return mw_fail(MW_ERROR_ARGUMENT, "the transport \"%s\" is not local, ucx or vendor",
                       transport);
    snprintf(detail, capacity, "shared memory between the ranks of one host");
    return MW_OK;
}
