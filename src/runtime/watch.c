#include "runtime/watch.h"

#include <inttypes.h>

#include "base/environment.h"

mw_status mw_watch_cancelled(void)
{
    return mw_fail(MW_ERROR_CANCELLED, "the call was cancelled");
}

mw_status mw_watch_cancel(const mw_cancel *cancel)
{
    return cancel && cancel->poll && cancel->poll(cancel->context) ? mw_watch_cancelled() : MW_OK;
}

mw_status mw_watch_timed_out(double timeout, const mw_shortfall *shortfall)
{
    return mw_fail(MW_ERROR_TIMEOUT,
                   "timed out after %g s: task %" PRId64 " of stage \"%s\" waited for rank %d, "
                   "wanted a count of %" PRIu64 " and saw %" PRIu64
                   " (MEGAWEAVE_TIMEOUT sets the limit)",
                   timeout, shortfall->group, shortfall->stage, shortfall->rank, shortfall->wanted,
                   shortfall->seen);
}

mw_status mw_watch_deadline(mw_shmem *group, const mw_shortfall *shortfall, int64_t idle_ns,
                            mw_needs_rank *needs, void *context)
{
    double timeout = group ? mw_group_timeout(group) : 0;
    if (!group)
        MW_TRY(mw_environment_timeout(&timeout));
    else if (idle_ns)
        mw_group_show_wait(group, needs, context);
    if ((double)idle_ns * 1e-9 < timeout)
        return MW_OK;
    mw_status status = mw_watch_timed_out(timeout, shortfall);
    return group ? mw_group_blame(group, needs, context, shortfall->rank) : status;
}

static bool is_awaited(void *launch, int rank)
{
    mw_shortfall shortfall;
    return mw_cpu_scheduler_awaits(launch, rank, &shortfall);
}

mw_status mw_watch_launch(mw_launch *launch, int64_t idle_ns)
{
    MW_TRY(mw_watch_cancel(&launch->options.cancel));
    mw_shmem *group = launch->workspace->group;
    mw_shortfall first = {0};
    for (int rank = 0; rank < launch->workspace->ranks; rank++) {
        mw_shortfall shortfall;
        if (!mw_cpu_scheduler_awaits(launch, rank, &shortfall))
            continue;
        mw_status status = group ? mw_group_check_rank(group, rank) : MW_OK;
        /* A rank may have left just after its last signal. */
        if (status != MW_OK && mw_cpu_scheduler_awaits(launch, rank, &shortfall))
            return status;
        if (!first.stage)
            first = shortfall;
    }
    return first.stage ? mw_watch_deadline(group, &first, idle_ns, is_awaited, launch) : MW_OK;
}
