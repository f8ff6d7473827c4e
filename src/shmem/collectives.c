#include <inttypes.h>
#include <string.h>

#include "base/pages.h"
#include "shmem/transport/remote.h"

enum {
    /* The most of each rank's data that an all-gather into private memory stages at once. */
    STAGED_BYTES = 256 << 10,
    FORM_BYTES = 128
};

static mw_status enter(mw_shmem *group)
{
    MW_TRY(mw_group_check(group));
    if (atomic_exchange_explicit(&group->in_collective, true, memory_order_acquire))
        return mw_fail(MW_ERROR_STATE, "another thread is in a collective call on this group");
    return MW_OK;
}

static mw_status finish(mw_shmem *group, mw_status status)
{
    atomic_store_explicit(&group->in_collective, false, memory_order_release);
    return status;
}

static char *own_heap(const mw_shmem *group)
{
    return group->peers[group->rank].heap;
}

static int64_t offset_of(const mw_shmem *group, const void *address)
{
    return (int64_t)((uintptr_t)address - (uintptr_t)own_heap(group));
}

/* The lowest rank whose payload does not begin with these bytes, or -1. */
static int first_differing(const mw_shmem *group, const void *own, size_t bytes)
{
    for (int rank = 0; rank < group->ranks; rank++)
        if (memcmp(mw_step_payload(group, rank), own, bytes) != 0)
            return rank;
    return -1;
}

static mw_status plan_block(const mw_shmem *group, size_t bytes, size_t alignment, mw_extent *span)
{
    const mw_heap *heap = &group->heap;
    if (alignment > MW_HEAP_ALIGNMENT || (alignment & (alignment - 1)))
        return mw_fail(MW_ERROR_ARGUMENT, "the alignment %zu is not a power of two up to %d",
                       alignment, MW_HEAP_ALIGNMENT);
    span->bytes = bytes > INT64_MAX ? MW_TOO_LARGE : (int64_t)bytes;
    /* All ranks of a host look before any of them takes its part. */
    if (!group->vendor)
        MW_TRY(mw_memory_check(mw_times(span->bytes, heap->sharers),
                               "a symmetric block on all ranks of this host"));
    span->offset =
        mw_blocks_place(&heap->blocks, span->bytes, mw_max((int64_t)alignment, MW_CACHE_LINE));
    if (mw_plus(span->offset, mw_max(span->bytes, 1)) > heap->limit)
        return mw_fail(MW_ERROR_MEMORY,
                       "out of memory: no room for %zu more bytes in a symmetric heap that %s "
                       "keeps to %" PRId64,
                       bytes, heap->limited_by, heap->limit);
    return MW_OK;
}

static void drop_block(mw_shmem *group, mw_extent span)
{
    mw_blocks_remove(&group->heap.blocks, span.offset);
    mw_segment_discard(group, span);
}

static mw_status allocate(mw_shmem *group, mw_status status, size_t bytes, size_t alignment,
                          mw_extent *span)
{
    if (status == MW_OK)
        status = plan_block(group, bytes, alignment, span);
    const size_t asked[2] = {bytes, alignment < MW_CACHE_LINE ? MW_CACHE_LINE : alignment};
    MW_TRY(mw_step_run(group, "alloc", status, asked, sizeof asked));
    int rank = first_differing(group, asked, sizeof asked);
    if (rank >= 0) {
        const size_t *theirs = mw_step_payload(group, rank);
        return mw_fail(MW_ERROR_MISMATCH,
                       "rank %d allocates %zu bytes aligned to %zu, and rank %d %zu aligned to %zu",
                       rank, theirs[0], theirs[1], group->rank, asked[0], asked[1]);
    }
    /* The block is listed before the last step, since a peer may put to it right after that. */
    status = mw_blocks_insert(&group->heap.blocks, *span);
    bool listed = status == MW_OK;
    status =
        mw_step_run(group, "alloc", listed ? mw_segment_commit(group, *span) : status, NULL, 0);
    if (status != MW_OK && listed)
        drop_block(group, *span);
    return status;
}

mw_status mw_shmem_alloc(mw_shmem *group, size_t bytes, size_t alignment, void **block)
{
    if (block)
        *block = NULL;
    MW_TRY(enter(group));
    mw_status status =
        block ? MW_OK : mw_fail(MW_ERROR_ARGUMENT, "the pointer for the block is null");
    mw_extent span = {0};
    status = allocate(group, status, bytes, alignment, &span);
    if (status == MW_OK && block)
        *block = own_heap(group) + span.offset;
    return finish(group, status);
}

static mw_status release(mw_shmem *group, const void *block)
{
    mw_extent span = {.offset = -1};
    mw_status status = MW_OK;
    if (block) {
        int64_t offset = offset_of(group, block);
        span = mw_blocks_find(&group->heap.blocks, offset);
        if (offset < 0 || offset >= group->heap.limit)
            status = mw_fail(MW_ERROR_ARGUMENT, "%p is not in this group's heap", block);
        else if (span.offset != offset)
            status = mw_fail(MW_ERROR_ARGUMENT, "%p is %s", block,
                             mw_extent_holds(span, offset, 1) ? "inside a block, not its start"
                                                              : "not a live block: freed twice?");
    }
    MW_TRY(mw_step_run(group, "free", status, &span, sizeof span));
    int rank = first_differing(group, &span, sizeof span);
    if (rank >= 0) {
        const mw_extent *theirs = mw_step_payload(group, rank);
        return mw_fail(MW_ERROR_MISMATCH,
                       "rank %d frees %" PRId64 " bytes at offset %" PRId64 ", and rank %d %" PRId64
                       " at %" PRId64,
                       rank, theirs->bytes, theirs->offset, group->rank, span.bytes, span.offset);
    }
    /* Each peer's note came after its puts, so nothing is still on its way to the block. */
    if (block)
        drop_block(group, span);
    return MW_OK;
}

mw_status mw_shmem_free(mw_shmem *group, void *block)
{
    MW_TRY(enter(group));
    return finish(group, release(group, block));
}

mw_status mw_shmem_barrier(mw_shmem *group)
{
    MW_TRY(enter(group));
    /* A note follows the puts to its own reader, but not those to a third rank. */
    mw_status status = group->remote ? mw_remote_confirm(group) : MW_OK;
    return finish(group, status == MW_OK ? mw_step_run(group, "barrier", MW_OK, NULL, 0) : status);
}

mw_status mw_shmem_refuse(mw_shmem *group, const char *reason)
{
    MW_TRY(enter(group));
    mw_status status =
        mw_step_post(group, "the call", reason ? reason : "no reason given", NULL, 0);
    return finish(group, status == MW_OK ? mw_step_wait(group) : status);
}

typedef struct gather_note {
    size_t bytes;
    int64_t target;                           /* Its offset if it is symmetric, or -1. */
    char data[MW_STEP_PAYLOAD_BYTES(0) - 16]; /* The data if it fits, and then the form. */
} gather_note;

/* All ranks look at the same pair, so all fail or none. */
static mw_status compare_forms(const mw_shmem *group, size_t carried)
{
    const char *first = "";
    for (int rank = 0, first_rank = 0; rank < group->ranks; rank++) {
        const char *form = ((const gather_note *)mw_step_payload(group, rank))->data + carried;
        if (!*first) {
            first = form;
            first_rank = rank;
        } else if (*form && strncmp(form, first, FORM_BYTES) != 0) {
            return mw_fail(MW_ERROR_MISMATCH, "rank %d gathers %.*s, and rank %d %.*s", rank,
                           FORM_BYTES, form, first_rank, FORM_BYTES, first);
        }
    }
    return MW_OK;
}

/* Puts `bytes` at `offset` on every rank, and returns when all ranks' are here. */
static mw_status exchange(mw_shmem *group, int64_t offset, const void *source, size_t bytes)
{
    mw_put put = {.offset = offset, .source = source, .bytes = bytes, .signal = MW_NO_SIGNAL};
    for (int i = 1; i <= group->ranks; i++) {
        int rank = (group->rank + i) % group->ranks;
        MW_TRY(group->peers[rank].transport->put(group, rank, &put));
    }
    return mw_step_run(group, "all_gather", MW_OK, NULL, 0);
}

/* Two halves take turns, so that one step a round is enough. */
static mw_status gather_staged(mw_shmem *group, char *target, const char *source, size_t bytes)
{
    size_t piece = bytes < STAGED_BYTES ? bytes : STAGED_BYTES;
    size_t half = piece * (size_t)group->ranks;
    mw_extent stage = {0};
    MW_TRY(allocate(group, MW_OK, bytes > piece ? 2 * half : half, 0, &stage));
    mw_status status = MW_OK;
    for (size_t done = 0; done < bytes && status == MW_OK; done += piece) {
        size_t now = bytes - done < piece ? bytes - done : piece;
        size_t start = (size_t)stage.offset + done / piece % 2 * half;
        status =
            exchange(group, (int64_t)(start + (size_t)group->rank * piece), source + done, now);
        for (size_t rank = 0; rank < (size_t)group->ranks && status == MW_OK; rank++)
            memcpy(target + rank * bytes + done, own_heap(group) + start + rank * piece, now);
    }
    drop_block(group, stage);
    return status;
}

static mw_status gather(mw_shmem *group, char *target, const char *source, size_t bytes,
                        const char *form)
{
    gather_note own = {.bytes = bytes, .target = offset_of(group, target)};
    mw_extent span = mw_blocks_find(&group->heap.blocks, own.target);
    size_t total = 0;
    mw_status status = MW_OK;
    if (bytes && (!target || !source))
        status = mw_fail(MW_ERROR_ARGUMENT, "the %s is null", target ? "source" : "target");
    else if (__builtin_mul_overflow(bytes, (size_t)group->ranks, &total) || total > INT64_MAX)
        status = mw_fail(MW_ERROR_ARGUMENT, "%zu bytes of each rank overflow 64 bits", bytes);
    else if (own.target < 0 || own.target >= group->heap.limit)
        own.target = -1;
    else if (total && !mw_extent_holds(span, own.target, total))
        status =
            mw_fail(MW_ERROR_ARGUMENT, "the target's %zu bytes are not in one live block", total);
    size_t carried = source && target && bytes <= sizeof own.data - FORM_BYTES ? bytes : 0;
    if (carried)
        memcpy(own.data, source, carried);
    size_t length = strnlen(form, FORM_BYTES - 1);
    memcpy(own.data + carried, form, length);
    MW_TRY(mw_step_run(group, "all_gather", status, &own,
                       offsetof(gather_note, data) + carried + length + 1));
    int rank = first_differing(group, &own, sizeof own.bytes);
    if (rank >= 0)
        return mw_fail(MW_ERROR_MISMATCH, "rank %d gathers %zu bytes, and rank %d %zu", rank,
                       *(const size_t *)mw_step_payload(group, rank), group->rank, bytes);
    MW_TRY(compare_forms(group, carried));
    if (bytes == carried) {
        for (rank = 0; rank < group->ranks && bytes; rank++)
            memcpy(target + (size_t)rank * bytes,
                   ((const gather_note *)mw_step_payload(group, rank))->data, bytes);
        return MW_OK;
    }
    if (own.target < 0 || first_differing(group, &own, offsetof(gather_note, data)) >= 0)
        return gather_staged(group, target, source, bytes);
    return exchange(group, own.target + group->rank * (int64_t)bytes, source, bytes);
}

mw_status mw_shmem_all_gather_as(mw_shmem *group, void *target, const void *source, size_t bytes,
                                 const char *form)
{
    MW_TRY(enter(group));
    return finish(group, gather(group, target, source, bytes, form ? form : ""));
}

mw_status mw_shmem_all_gather(mw_shmem *group, void *target, const void *source, size_t bytes)
{
    return mw_shmem_all_gather_as(group, target, source, bytes, NULL);
}
