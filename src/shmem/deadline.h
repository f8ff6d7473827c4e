/* What ends a wait: a time, or the cancel hook. */
#ifndef MW_SHMEM_DEADLINE_H
#define MW_SHMEM_DEADLINE_H

#include <stdint.h>

#include "megaweave/status.h"

typedef struct mw_deadline {
    double seconds;
    int64_t at;
    int64_t polled; /* When the hook was last asked. */
    mw_cancel cancel;
} mw_deadline;

mw_deadline mw_deadline_begin(double seconds, mw_cancel cancel);

/* MW_ERROR_CANCELLED or MW_ERROR_TIMEOUT, without a message, if it is time to give up. */
mw_status mw_deadline_check(mw_deadline *deadline);

#endif
