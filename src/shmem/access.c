/* The one-sided calls: they check their arguments, and the peer's transport does the rest. */
#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "shmem/transport/local.h"
#include "shmem/transport/remote.h"

static mw_status check_peer(const mw_shmem *group, int rank)
{
    MW_TRY(mw_group_check(group));
    if (rank < 0 || rank >= group->ranks)
        return mw_fail(MW_ERROR_ARGUMENT, "there is no rank %d in a group of %d", rank,
                       group->ranks);
    return MW_OK;
}

static mw_status locate(const mw_shmem *group, const char *what, const void *address, size_t bytes,
                        int64_t *offset)
{
    *offset = (int64_t)((uintptr_t)address - (uintptr_t)group->peers[group->rank].heap);
    mw_extent span = mw_blocks_find(&group->heap.blocks, *offset);
    if (mw_extent_holds(span, *offset, bytes))
        return MW_OK;
    if (*offset < 0 || *offset >= group->heap.limit)
        return mw_fail(MW_ERROR_ARGUMENT, "the %s %p is not in this group's heap", what, address);
    if (!mw_extent_holds(span, *offset, 0))
        return mw_fail(MW_ERROR_ARGUMENT, "the %s %p is not in a live block", what, address);
    return mw_fail(MW_ERROR_ARGUMENT,
                   "the %s's %zu bytes, from byte %" PRId64 " of a block of %" PRId64
                   ", run past its end",
                   what, bytes, *offset - span.offset, span.bytes);
}

static mw_status locate_signal(const mw_shmem *group, const uint64_t *signal, int64_t *offset)
{
    if ((uintptr_t)signal % sizeof *signal)
        return mw_fail(MW_ERROR_ARGUMENT, "the signal %p is not aligned to 8 bytes",
                       (const void *)signal);
    return locate(group, "signal", signal, sizeof *signal, offset);
}

static mw_status send_put(mw_shmem *group, void *target, mw_put *put, int rank)
{
    if (put->bytes && !put->source)
        return mw_fail(MW_ERROR_ARGUMENT, "the source is null");
    if (put->bytes)
        MW_TRY(locate(group, "target", target, put->bytes, &put->offset));
    return group->peers[rank].transport->put(group, rank, put);
}

mw_status mw_group_queue_put(mw_shmem *group, void *target, const void *source, size_t bytes,
                             uint64_t *signal, uint64_t count, int rank)
{
    MW_TRY(check_peer(group, rank));
    mw_put put = {0, source, bytes, MW_NO_SIGNAL, count, MW_SIGNAL_ADD};
    if (signal)
        MW_TRY(locate_signal(group, signal, &put.signal));
    return send_put(group, target, &put, rank);
}

/* A look at a mapped rank is a system call, so it serves for a tick. */
static mw_status check_alive(mw_shmem *group, int rank)
{
    mw_peer *peer = &group->peers[rank];
    int64_t now = mw_now_coarse();
    if (now < peer->trusted_until)
        return MW_OK;
    if (peer->transport->presence(group, rank) >= MW_DIED)
        return mw_group_check_rank(group, rank);
    if (peer->heap)
        peer->trusted_until = now + MW_TICK_NS;
    return MW_OK;
}

/* The caller's process may end right after it. */
static mw_status commit_put(mw_shmem *group, void *target, mw_put *put, int rank)
{
    MW_TRY(check_alive(group, rank));
    MW_TRY(send_put(group, target, put, rank));
    return mw_is_remote(group, rank) ? mw_remote_commit(group, rank) : MW_OK;
}

mw_status mw_shmem_put(mw_shmem *group, void *target, const void *source, size_t bytes, int rank)
{
    MW_TRY(check_peer(group, rank));
    mw_put put = {.source = source, .bytes = bytes, .signal = MW_NO_SIGNAL};
    return commit_put(group, target, &put, rank);
}

mw_status mw_shmem_put_signal(mw_shmem *group, void *target, const void *source, size_t bytes,
                              uint64_t *signal, uint64_t value, mw_signal_op op, int rank)
{
    MW_TRY(check_peer(group, rank));
    if (op != MW_SIGNAL_SET && op != MW_SIGNAL_ADD)
        return mw_fail(MW_ERROR_ARGUMENT, "%d is not an mw_signal_op", (int)op);
    mw_put put = {.source = source, .bytes = bytes, .value = value, .op = op};
    MW_TRY(locate_signal(group, signal, &put.signal));
    return commit_put(group, target, &put, rank);
}

mw_status mw_shmem_signal(mw_shmem *group, uint64_t *signal, uint64_t value, mw_signal_op op,
                          int rank)
{
    return mw_shmem_put_signal(group, NULL, NULL, 0, signal, value, op, rank);
}

mw_status mw_shmem_get(mw_shmem *group, void *target, const void *source, size_t bytes, int rank)
{
    MW_TRY(check_peer(group, rank));
    if (!bytes)
        return MW_OK;
    if (!target)
        return mw_fail(MW_ERROR_ARGUMENT, "the target is null");
    int64_t offset = 0;
    MW_TRY(locate(group, "source", source, bytes, &offset));
    return group->peers[rank].transport->get(group, rank, offset, target, bytes);
}

mw_status mw_shmem_pointer(mw_shmem *group, const void *address, int rank, void **pointer)
{
    if (!pointer)
        return mw_fail(MW_ERROR_ARGUMENT, "the pointer for the result is null");
    *pointer = NULL;
    MW_TRY(check_peer(group, rank));
    int64_t offset = 0;
    MW_TRY(locate(group, "address", address, 0, &offset));
    if (group->peers[rank].heap)
        *pointer = group->peers[rank].heap + offset;
    return MW_OK;
}

mw_status mw_shmem_quiet(mw_shmem *group)
{
    MW_TRY(mw_group_check(group));
    atomic_thread_fence(memory_order_seq_cst);
    return group->remote ? mw_remote_quiet(group) : MW_OK;
}

mw_status mw_shmem_check(mw_shmem *group, int rank)
{
    MW_TRY(check_peer(group, rank == MW_ANY_RANK ? 0 : rank));
    if (rank != MW_ANY_RANK)
        return mw_group_check_rank(group, rank);
    for (rank = 0; rank < group->ranks; rank++)
        if (group->peers[rank].transport->presence(group, rank) >= MW_DIED)
            return mw_group_check_rank(group, rank);
    return MW_OK;
}

typedef struct condition {
    const uint64_t *signal;
    mw_comparison comparison;
    uint64_t value;
    int from;
    uint64_t seen;
} condition;

static bool holds(void *context)
{
    condition *c = context;
    c->seen = mw_signal_read(c->signal);
    switch (c->comparison) {
    case MW_COMPARE_EQ:
        return c->seen == c->value;
    case MW_COMPARE_NE:
        return c->seen != c->value;
    case MW_COMPARE_GT:
        return c->seen > c->value;
    case MW_COMPARE_GE:
        return c->seen >= c->value;
    case MW_COMPARE_LT:
        return c->seen < c->value;
    default:
        return c->seen <= c->value;
    }
}

static bool is_sender(void *context, int rank)
{
    return rank == ((condition *)context)->from;
}

static void describe(void *context, char *text, size_t capacity)
{
    static const char *const symbols[] = {"==", "!=", ">", ">=", "<", "<="};
    const condition *c = context;
    snprintf(text, capacity, "at a signal: wanted %s %" PRIu64 ", saw %" PRIu64,
             symbols[c->comparison], c->value, c->seen);
}

mw_status mw_shmem_wait(mw_shmem *group, const uint64_t *signal, mw_comparison comparison,
                        uint64_t value, int from, uint64_t *seen)
{
    MW_TRY(check_peer(group, from == MW_ANY_RANK ? 0 : from));
    if ((unsigned)comparison > MW_COMPARE_LE)
        return mw_fail(MW_ERROR_ARGUMENT, "%d is not an mw_comparison", (int)comparison);
    int64_t offset = 0;
    MW_TRY(locate_signal(group, signal, &offset));
    condition c = {.signal = signal, .comparison = comparison, .value = value, .from = from};
    mw_awaited awaited = {holds, from == MW_ANY_RANK ? NULL : is_sender, describe, &c};
    mw_status status = mw_group_await(group, &awaited);
    if (seen)
        *seen = c.seen;
    return status;
}
