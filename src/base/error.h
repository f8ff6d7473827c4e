/* Passing failures on. */
#ifndef MW_BASE_ERROR_H
#define MW_BASE_ERROR_H

#include <stddef.h>

#include "megaweave/status.h"

enum {
    MW_MESSAGE_BYTES = 768
};

/* Returns from the calling function if `call` fails. */
#define MW_TRY(call)                                                                               \
    do {                                                                                           \
        mw_status mw_try_status = (call);                                                          \
        if (mw_try_status != MW_OK)                                                                \
            return mw_try_status;                                                                  \
    } while (0)

/* A failure that outlives the thread's next call, or crosses to another thread. */
typedef struct mw_failure {
    mw_status status;
    char message[MW_MESSAGE_BYTES];
} mw_failure;

/* Keeps `status` with this thread's message. */
void mw_failure_keep(mw_failure *failure, mw_status status);

/* Makes a kept failure this thread's last error, and returns its status. */
mw_status mw_failure_raise(const mw_failure *failure);

/* Fails with "<what>: <errno's text>", as MW_ERROR_MEMORY for ENOMEM and else MW_ERROR_SYSTEM. */
mw_status mw_fail_errno(const char *what);

#endif
