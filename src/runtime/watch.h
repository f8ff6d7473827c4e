/* What keeps a wait from lasting forever: the cancel hook, other ranks' failures, and a deadline.
 * The calling thread looks at them once a tick. */
#ifndef MW_RUNTIME_WATCH_H
#define MW_RUNTIME_WATCH_H

#include "runtime/cpu_scheduler.h"

/* `cancel` may be null. */
mw_status mw_watch_cancel(const mw_cancel *cancel);

/* Fails if the wait for `shortfall`, which has seen no progress for `idle_ns`, is over time.
 * `needs` tells all ranks that are awaited. */
mw_status mw_watch_deadline(mw_shmem *group, const mw_shortfall *shortfall, int64_t idle_ns,
                            mw_needs_rank *needs, void *context);

/* The failures of those two. */
mw_status mw_watch_cancelled(void);
mw_status mw_watch_timed_out(double timeout, const mw_shortfall *shortfall);

/* All three, for everything that the launch waits for. */
mw_status mw_watch_launch(mw_launch *launch, int64_t idle_ns);

#endif
