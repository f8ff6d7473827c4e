#include "replay/replay.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "replay/threads.h"
#include "runtime/launch.h"
#include "timing.h"

enum {
    MAX_IMAGE_STAGES = 2048,
    /* Long enough for all of the pool's threads to be woken. */
    MUSTER_NS = 2000000,
    /* Long enough for the pool's threads to be back at their wait, and too short for a sleep. */
    SETTLE_NS = 100000
};

const char *const replay_line_names[] = {"ready bits", "runs",   "events",
                                         "eventcount", "launch", "pool"};

/* A task's start or end. */
typedef struct change {
    int64_t time, workers;
} change;

static struct {
    replay_costs costs;
    replay_model *model;
    replay_report *report; /* Null while launches are real. */
    const mw_program *program;
    int64_t began;
    mw_array changes;
    replay_stage *stages[MAX_IMAGE_STAGES]; /* Where each is reported. */
    mw_pool pool;
} replay;

void replay_next(const replay_costs *costs, replay_model *model, replay_report *report)
{
    replay.costs = *costs;
    replay.model = model;
    replay.report = report;
}

static void record(replay_stage *stage, int64_t began, int64_t ended)
{
    stage->began = stage->tiles++ ? mw_min(stage->began, began) : began;
    stage->ended = mw_max(stage->ended, ended);
    stage->work += ended - began;
    stage->longest = mw_max(stage->longest, ended - began);
    replay.report->tiles++;
    replay.report->work += ended - began;
    const change both[] = {{began, 1}, {ended, -1}};
    require(mw_array_append(&replay.changes, both, 2, sizeof *both));
}

/* All workers use one scratch, because each would find its own in its core's cache. */
static mw_status run_task(const mw_task *task)
{
    mw_worker *worker = mw_worker_of(task);
    int64_t stage = worker->stage - worker->launch->image.stages;
    const mw_task_type *type = replay.program->types[stage];
    worker->task.scratch = worker->launch->workspace->scratch.data;
    int64_t began = replay_stop();
    int64_t modelled = 0;
    replay_continue(0);
    mw_status status = replay.model ? replay.model(task, type, &modelled) : type->run(task);
    int64_t ended = replay_stop() + modelled;
    record(replay.stages[stage], began - replay.began, ended - replay.began);
    replay_continue(modelled);
    return status;
}

static int compare_changes(const void *left, const void *right)
{
    const change *a = left;
    const change *b = right;
    return (a->time > b->time) - (a->time < b->time);
}

static int64_t time_with_several(void)
{
    change *changes = replay.changes.data;
    int64_t time = 0;
    if (!changes)
        return 0;
    qsort(changes, (size_t)replay.changes.count, sizeof *changes, compare_changes);
    for (int64_t i = 0, workers = 0; i < replay.changes.count; workers += changes[i++].workers)
        time += workers > 1 ? changes[i].time - changes[i - 1].time : 0;
    return time;
}

static bool lies_in(const replay_line *line, const void *start, int64_t bytes)
{
    return line->address + MW_CACHE_LINE > (uintptr_t)start &&
           line->address < (uintptr_t)start + (uintptr_t)bytes;
}

static replay_line_kind kind_of(const mw_launch *launch, const replay_line *line)
{
    const mw_image *image = launch->image.image;
    const mw_scheduler *s = &launch->scheduler;
    if (lies_in(line, s->runs, image->runs.count * (int64_t)sizeof *s->runs))
        return REPLAY_RUNS;
    if (lies_in(line, s->events, image->events.count * (int64_t)sizeof *s->events))
        return REPLAY_EVENTS;
    if (lies_in(line, launch->eventcount, sizeof *launch->eventcount))
        return REPLAY_EVENTCOUNT;
    if (lies_in(line, launch, sizeof *launch) || lies_in(line, s->waits, sizeof *s->waits))
        return REPLAY_LAUNCH;
    return lies_in(line, &replay.pool, sizeof replay.pool) ? REPLAY_POOL : REPLAY_READY;
}

/* Adds the transfers since the last call to `traffic`, unless that is null. */
static void take_traffic(const mw_launch *launch, replay_traffic *traffic)
{
    for (replay_line *line = NULL; (line = replay_next_line(line));) {
        if (traffic) {
            replay_traffic *sum = &traffic[kind_of(launch, line)];
            sum->reads += line->reads;
            sum->writes += line->writes;
            sum->most = mw_max(sum->most, line->reads + line->writes);
        }
        line->reads = line->writes = 0;
    }
}

static void stay_until(void *time)
{
    replay_continue(mw_max(0, *(const int64_t *)time - replay_stop()));
}

/* Leaves the pool's threads awake, as they would be soon after a launch. Some fall asleep while the
 * others are started, and only a slot brings them back. */
static void warm_up(int workers)
{
    mw_pool_run(&replay.pool, workers, replay_nothing, NULL);
    int64_t end = replay_stop() + MUSTER_NS;
    replay_continue(0);
    mw_pool_run(&replay.pool, workers, stay_until, &end);
    replay_stop();
    replay_continue(SETTLE_NS);
}

static void simulate(mw_launch *launch, replay_report *report)
{
    replay_cores_begin(&replay.costs);
    warm_up(launch->options.workers);
    replay.began = replay_stop();
    take_traffic(launch, NULL);
    replay_take_wakes();
    replay_continue(0);
    replay_execute(launch);
    report->span = replay_stop() - replay.began;
    report->wakes = replay_take_wakes();
    take_traffic(launch, report->traffic);
    replay_continue(0);
    mw_pool_close(&replay.pool);
    replay_cores_end();
}

static replay_stage *find_stage(replay_report *report, const char *name)
{
    replay_stage *stage = report->stages;
    name = strncmp(name, "layer ", 6) == 0 ? strchr(name, '/') + 1 : name;
    while (*stage->name && strncmp(stage->name, name, sizeof stage->name - 1) != 0)
        if (++stage == report->stages + REPLAY_MAX_STAGES)
            require(
                mw_fail(MW_ERROR_ARGUMENT, "a replay takes up to %d stages", REPLAY_MAX_STAGES));
    snprintf(stage->name, sizeof stage->name, "%s", name);
    return stage;
}

void mw_launch_execute(mw_launch *launch)
{
    replay_report *report = replay.report;
    if (!report) {
        replay_execute(launch);
        return;
    }
    int64_t began = mw_now();
    const size_t count = (size_t)launch->image.image->stages.count;
    static mw_task_type recorded[MAX_IMAGE_STAGES];
    static const mw_task_type *types[MAX_IMAGE_STAGES];
    if (launch->workspace->group || count > MAX_IMAGE_STAGES)
        require(mw_fail(MW_ERROR_ARGUMENT, "a replay takes one rank, and up to %d stages",
                        MAX_IMAGE_STAGES));
    *report = (replay_report){.workers = launch->options.workers};
    for (size_t i = 0; i < count; i++) {
        if (launch->program->types[i])
            recorded[i] = *launch->program->types[i];
        recorded[i].run = run_task;
        types[i] = &recorded[i];
        replay.stages[i] = find_stage(report, launch->image.blob + launch->image.stages[i].name);
    }
    mw_program program = *launch->program;
    program.types = types;
    replay.program = launch->program;
    launch->program = &program;
    launch->options.team = (mw_team){mw_pool_run, &replay.pool};
    simulate(launch, report);
    launch->program = replay.program;
    report->alone = report->span - time_with_several();
    replay.changes.count = 0;
    replay.report = NULL;
    report->real = mw_now() - began;
}
