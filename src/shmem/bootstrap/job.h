/* The job that a launcher has made this process a rank of, and what tells it from other jobs. */
#ifndef MW_SHMEM_BOOTSTRAP_JOB_H
#define MW_SHMEM_BOOTSTRAP_JOB_H

#include <stdbool.h>

#include "megaweave/status.h"
#include "shmem/bootstrap/siphash.h"

typedef struct mw_job {
    const char *rank_variable; /* Null without a launcher: the job then has one rank. */
    int rank;
    int ranks;
    bool is_on_one_host; /* False where the launcher does not say. */
    bool is_mwrun;
    bool has_master; /* MASTER_ADDR is rank 0's host, and MASTER_PORT is taken. */
    bool is_named;   /* No other job has `name`. */
    mw_key name;     /* The same on all ranks. */
} mw_job;

mw_status mw_job_find(mw_job *job);

/* A variable's number from 0 to 65535. Leaves `number` as it is if the variable is unset. */
mw_status mw_job_number(const char *variable, int *number);

#endif
