/* Segments are anonymous memory files: nothing is left of them after a kill, and the size of
 * /dev/shm does not matter. A file is as long as the heap may grow, and has pages only in blocks.
 */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/pages.h"
#include "shmem/group.h"

enum {
    /* Under a limit on address space, a group takes one part in this many of what is left. */
    ADDRESS_SHARE = 4,
    /* Pages are committed in pieces, since a signal undoes a whole piece. */
    COMMIT_BYTES = 4 << 20
};

/* The control block and the mailbox end where the heap begins. */
static int64_t front_used(const mw_shmem *group)
{
    return (int64_t)sizeof(mw_control) + mw_mailbox_bytes(group);
}

static int64_t front_bytes(const mw_shmem *group)
{
    return mw_round_up(front_used(group), MW_HEAP_ALIGNMENT);
}

static int64_t resource_limit(int resource)
{
    struct rlimit limit;
    return getrlimit(resource, &limit) || limit.rlim_cur > INT64_MAX ? INT64_MAX
                                                                     : (int64_t)limit.rlim_cur;
}

static int64_t address_space_left(void)
{
    char text[32] = "";
    FILE *file = fopen("/proc/self/statm", "re");
    if (file) {
        if (!fgets(text, sizeof text, file))
            *text = '\0';
        fclose(file);
    }
    return resource_limit(RLIMIT_AS) - strtoll(text, NULL, 10) * sysconf(_SC_PAGESIZE);
}

static void lower_limit(mw_heap *heap, int64_t limit, const char *cause)
{
    if (limit < heap->limit) {
        heap->limit = mw_max(0, limit / MW_HEAP_ALIGNMENT * MW_HEAP_ALIGNMENT);
        heap->limited_by = cause;
    }
}

static void choose_limit(mw_shmem *group, int mapped, int64_t wanted)
{
    mw_heap *heap = &group->heap;
    struct sysinfo machine = {0};
    sysinfo(&machine);
    int64_t memory = mw_times((int64_t)(machine.totalram + machine.totalswap), machine.mem_unit);
    /* Twice this rank's share of memory leaves room for the holes between blocks. */
    heap->limit = INT64_MAX;
    lower_limit(heap, memory / heap->sharers * 2, "the host's memory");
    if (wanted && wanted < heap->limit) {
        heap->limit = wanted;
        heap->limited_by = "heap_limit or MEGAWEAVE_HEAP_LIMIT";
    }
    lower_limit(heap, address_space_left() / ADDRESS_SHARE / mapped - front_bytes(group),
                "the limit on address space (ulimit -v)");
    lower_limit(heap, resource_limit(RLIMIT_FSIZE) - front_bytes(group) - MW_HEAP_ALIGNMENT,
                "the limit on file size (ulimit -f)");
}

static mw_status allocate_pages(const mw_shmem *group, int64_t start, int64_t bytes)
{
    mw_deadline deadline = mw_deadline_begin(group->timeout, group->cancel);
    for (int64_t done = 0; done < bytes;) {
        int64_t piece = mw_min(bytes - done, COMMIT_BYTES);
        if (fallocate(group->heap.fd, 0, start + done, piece) == 0)
            done += piece;
        else if (errno != EINTR)
            return mw_fail(MW_ERROR_MEMORY,
                           "out of memory: cannot commit %" PRId64 " bytes of symmetric heap: %m",
                           bytes);
        if (mw_deadline_check(&deadline) == MW_ERROR_CANCELLED)
            return mw_fail(MW_ERROR_CANCELLED, "cancelled while the symmetric heap grew");
    }
    return MW_OK;
}

mw_status mw_segment_create(mw_shmem *group, int mapped, int64_t wanted_limit)
{
    mw_heap *heap = &group->heap;
    MW_TRY(
        mw_memory_check(front_used(group) * heap->sharers, "the mailboxes of this host's ranks"));
    choose_limit(group, mapped, wanted_limit);
    while (!heap->region) {
        if (heap->limit == 0)
            return mw_fail(MW_ERROR_MEMORY,
                           "out of memory: %s leaves no room for the heaps of %d ranks",
                           heap->limited_by, mapped);
        heap->stride = front_bytes(group) + mw_round_up(heap->limit, MW_HEAP_ALIGNMENT);
        heap->region_bytes = heap->stride * mapped + MW_HEAP_ALIGNMENT;
        void *region = mmap(NULL, (size_t)heap->region_bytes, PROT_NONE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (region == MAP_FAILED)
            lower_limit(heap, heap->limit / 2, "the free address space");
        else
            heap->region = region;
    }
    madvise(heap->region, (size_t)heap->region_bytes, MADV_DONTFORK);
    heap->fd = mw_descriptor_keep(memfd_create("megaweave", MFD_CLOEXEC));
    if (heap->fd < 0 || ftruncate(heap->fd, heap->stride))
        return mw_fail_errno("cannot make a memory file for the symmetric heap");
    return allocate_pages(group, front_bytes(group) - front_used(group), front_used(group));
}

mw_status mw_segment_map(mw_shmem *group, int rank, int place, int fd)
{
    mw_heap *heap = &group->heap;
    size_t bytes = (size_t)heap->stride;
    char *start =
        heap->region + -(uintptr_t)heap->region % MW_HEAP_ALIGNMENT + place * heap->stride;
    if (mmap(start, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED ||
        mprotect(start, (size_t)front_bytes(group), PROT_READ | PROT_WRITE))
        return mw_fail_errno("cannot map a rank's symmetric heap");
    madvise(start, bytes, MADV_DONTFORK);
    madvise(start, bytes, MADV_DONTDUMP);
    mw_peer *peer = &group->peers[rank];
    peer->heap = start + front_bytes(group);
    peer->control = (mw_control *)(peer->heap - front_used(group));
    return MW_OK;
}

/* Zeroes a span, and frees the pages that lie wholly in it. */
static void punch(const mw_shmem *group, mw_extent span)
{
    if (span.bytes > 0 && fallocate(group->heap.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                    front_bytes(group) + span.offset, span.bytes))
        memset(group->peers[group->rank].heap + span.offset, 0, (size_t)span.bytes);
}

mw_status mw_segment_commit(mw_shmem *group, mw_extent span)
{
    mw_heap *heap = &group->heap;
    if (group->vendor) {
        memset(group->peers[group->rank].heap + span.offset, 0, (size_t)span.bytes);
        return MW_OK;
    }
    int64_t end = mw_round_up(span.offset + mw_max(span.bytes, 1), MW_HEAP_ALIGNMENT);
    for (int rank = 0; rank < group->ranks && end > heap->accessible; rank++) {
        char *start = group->peers[rank].heap;
        if (start && mprotect(start, (size_t)end, PROT_READ | PROT_WRITE))
            return mw_fail_errno("cannot grow the symmetric heap");
    }
    heap->accessible = mw_max(heap->accessible, end);
    punch(group, span);
    return allocate_pages(group, front_bytes(group) + span.offset, span.bytes);
}

void mw_segment_discard(mw_shmem *group, mw_extent span)
{
    if (group->vendor)
        return;
    /* The pages at either end go too, unless a neighbour lies in them. */
    int64_t page = sysconf(_SC_PAGESIZE);
    mw_extent gap = mw_blocks_gap(&group->heap.blocks, span.offset, group->heap.accessible);
    int64_t start = mw_max(gap.offset, span.offset / page * page);
    int64_t end =
        mw_min(gap.offset + gap.bytes, mw_round_up(span.offset + mw_max(span.bytes, 1), page));
    punch(group, (mw_extent){start, mw_min(end, group->heap.accessible) - start});
}

void mw_segment_release(mw_shmem *group)
{
    mw_heap *heap = &group->heap;
    if (heap->region)
        munmap(heap->region, (size_t)heap->region_bytes);
    mw_descriptor_close(&heap->fd);
    mw_blocks_release(&heap->blocks);
}
