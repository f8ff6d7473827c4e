/* The scheduler of scheduler.h, as the CPU's workers use it. Any worker may call these at any time,
 * and none of them blocks. */
#ifndef MW_RUNTIME_CPU_SCHEDULER_H
#define MW_RUNTIME_CPU_SCHEDULER_H

#include "runtime/launch.h"

/* Gives the launch its counters. Called before the workers start. */
mw_status mw_cpu_scheduler_reserve(mw_launch *launch);

/* Makes ready what waits for nothing. */
void mw_cpu_scheduler_start(mw_launch *launch);

/* Leaves the counters fit for the next launch, once the workers have left. */
void mw_cpu_scheduler_stop(const mw_launch *launch);

/* Takes a tile of the first ready run, and describes it in the worker's task. */
bool mw_cpu_scheduler_claim(mw_worker *worker);

/* The worker's tile is done. It may keep a run that this opens for its next claim. */
void mw_cpu_scheduler_finish(mw_worker *worker);

/* Hands that run to the others, for a worker that has something else to do first. */
void mw_cpu_scheduler_share(mw_worker *worker);

/* Makes ready the parked runs whose signals have come. */
void mw_cpu_scheduler_poll(mw_launch *launch);

/* The count that a run which waits for an arrival needs from `rank`. */
int64_t mw_cpu_scheduler_wanted(const mw_launch *launch, int32_t run, int rank);

/* Finds a parked run that lacks a signal from `rank`. */
bool mw_cpu_scheduler_awaits(const mw_launch *launch, int rank, mw_shortfall *shortfall);

#endif
