/* The transport to ranks whose segments are not mapped here. */
#ifndef MW_SHMEM_REMOTE_H
#define MW_SHMEM_REMOTE_H

#include "shmem/group.h"
#include "shmem/star.h"

/* Collective over the star, whose connections it takes over. Reaches all peers that have no
 * transport yet. Messages that lack `key` are ignored. */
mw_status mw_remote_open(mw_shmem *group, mw_star *star, uint64_t key);

mw_status mw_remote_quiet(mw_shmem *group);

/* Delivers what is queued, tells the peers, and closes the connections. */
mw_status mw_remote_leave(mw_shmem *group, mw_presence how);

/* Takes a group that has no such peers. */
void mw_remote_destroy(mw_shmem *group);

#endif
