#include "shmem/heap/vacancy.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/pages.h"
#include "base/sizes.h"
#include "shmem/group.h"

bool mw_heap_vacate(mw_shmem *group, void *start, int64_t bytes)
{
    /* A group is left before its heap is unmapped, and that takes this lock. */
    if (group->vendor || group->epoch != mw_process_epoch ||
        pthread_mutex_trylock(&group->leave_lock))
        return false;
    int64_t page = sysconf(_SC_PAGESIZE);
    int64_t head = (int64_t)(-(uintptr_t)start % (uintptr_t)page);
    int64_t whole = (bytes - head) / page * page;
    bool vacated = group->phase == MW_PHASE_OPEN && !group->control->broken_by && whole > 0 &&
                   madvise((char *)start + head, (size_t)whole, MADV_REMOVE) == 0;
    pthread_mutex_unlock(&group->leave_lock);
    return vacated;
}

mw_status mw_heap_occupy(mw_shmem *group, void *start, int64_t bytes)
{
    MW_TRY(mw_memory_check(bytes, "a symmetric block"));
    return mw_segment_commit(group,
                             (mw_extent){(char *)start - group->peers[group->rank].heap, bytes});
}
