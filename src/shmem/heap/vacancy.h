/* Giving back the pages of a symmetric block that stays allocated. Neither call is collective, and
 * no rank may use this rank's block from the first until after the second. */
#ifndef MW_SHMEM_HEAP_VACANCY_H
#define MW_SHMEM_HEAP_VACANCY_H

#include <stdbool.h>
#include <stdint.h>

#include "megaweave/shmem.h"

/* Frees the whole pages in a range, and says whether it did. It does nothing unless the group is
 * healthy and this process's. Another thread may be closing the group. */
bool mw_heap_vacate(mw_shmem *group, void *start, int64_t bytes);

/* Makes a range zero and backed by memory, as a new block is. */
mw_status mw_heap_occupy(mw_shmem *group, void *start, int64_t bytes);

#endif
