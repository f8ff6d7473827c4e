/* Runs a call's launch on simulated cores: the runtime's own pool, workers and scheduler, and the
 * operator's own tasks. A program that links this gets it in place of mw_launch_execute. */
#ifndef BENCH_REPLAY_REPLAY_H
#define BENCH_REPLAY_REPLAY_H

#include "megaweave/task.h"
#include "replay/cores.h"

enum {
    REPLAY_MAX_STAGES = 48 /* The stages of a model's layers count as those of one. */
};

typedef enum replay_line_kind {
    REPLAY_READY,
    REPLAY_RUNS,
    REPLAY_EVENTS,
    REPLAY_EVENTCOUNT,
    REPLAY_LAUNCH,
    REPLAY_POOL,
    REPLAY_LINE_KINDS
} replay_line_kind;

extern const char *const replay_line_names[REPLAY_LINE_KINDS];

/* Transfers of all lines of a kind, and of the one that had most. */
typedef struct replay_traffic {
    int64_t reads, writes, most;
} replay_traffic;

typedef struct replay_stage {
    char name[32];
    int64_t tiles, work, longest;
    int64_t began, ended;
} replay_stage;

/* Times are virtual nanoseconds since the launch began. */
typedef struct replay_report {
    int64_t span;
    int64_t work;  /* In tasks, on all workers together. */
    int64_t alone; /* With at most one worker in a task. */
    int64_t tiles, wakes;
    int64_t real; /* What the simulation took. */
    int workers;
    replay_traffic traffic[REPLAY_LINE_KINDS];
    replay_stage stages[REPLAY_MAX_STAGES];
} replay_report;

/* Runs the task if it must, and says how long it takes. */
typedef mw_status replay_model(const mw_task *task, const mw_task_type *type, int64_t *nanoseconds);

/* Simulates the next launch, and fills in `report`. Without a model, each task runs and is timed.
 */
void replay_next(const replay_costs *costs, replay_model *model, replay_report *report);

/* Work for a pool, which makes it start its threads. */
static inline void replay_nothing(void *argument)
{
    (void)argument;
}

#endif
