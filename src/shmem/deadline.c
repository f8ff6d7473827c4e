#include "shmem/deadline.h"

#include "base/clock.h"
#include "base/eventcount.h"

mw_deadline mw_deadline_begin(double seconds, mw_cancel cancel)
{
    int64_t now = mw_now();
    int64_t at = seconds < 1e9 ? now + (int64_t)(seconds * 1e9) : INT64_MAX;
    return (mw_deadline){.seconds = seconds, .at = at, .polled = now, .cancel = cancel};
}

mw_status mw_deadline_check(mw_deadline *deadline)
{
    int64_t now = mw_now();
    if (deadline->cancel.poll && now - deadline->polled >= MW_TICK_NS / 2) {
        deadline->polled = now;
        if (deadline->cancel.poll(deadline->cancel.context))
            return MW_ERROR_CANCELLED;
    }
    return now >= deadline->at ? MW_ERROR_TIMEOUT : MW_OK;
}
