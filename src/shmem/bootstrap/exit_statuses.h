/* mwrun's list of the ranks that have ended. It tells of those that never made a connection.
 *
 * MEGAWEAVE_EXIT_STATUSES is the path of a file. That holds the text of MEGAWEAVE_JOB, and then a
 * byte for each rank, which becomes 1 when its process has ended. */
#ifndef MW_SHMEM_BOOTSTRAP_EXIT_STATUSES_H
#define MW_SHMEM_BOOTSTRAP_EXIT_STATUSES_H

#include "shmem/bootstrap/bootstrap.h"

enum {
    MW_JOB_NAME_BYTES = 32
};

/* Fails with MW_ERROR_PEER if a rank has ended to which the bootstrap has no connection. A list
 * that cannot be read, or is another job's, tells of none. */
mw_status mw_exit_statuses_check(const mw_bootstrap *bootstrap);

#endif
