/* The loop that every worker runs: claim a ready task, run it, signal. */
#include "base/clock.h"
#include "runtime/checker.h"
#include "runtime/cpu_scheduler.h"
#include "runtime/floats.h"
#include "runtime/hook.h"
#include "runtime/sending.h"
#include "runtime/watch.h"

/* What the calling thread keeps between its looks at the watch. */
typedef struct lookout {
    int64_t looked;   /* On the coarse clock. */
    int64_t progress; /* When something last happened, or 0 if it has since the last look. */
    int64_t arrivals;
} lookout;

void mw_launch_end(mw_launch *launch, mw_outcome outcome, mw_status status)
{
    int running = MW_RUNNING;
    if (atomic_compare_exchange_strong(&launch->outcome, &running, (int)outcome) && status != MW_OK)
        mw_failure_keep(&launch->failure, status);
    mw_eventcount_notify(launch->eventcount);
}

static bool is_running(const mw_launch *launch)
{
    return atomic_load_explicit(&launch->outcome, memory_order_relaxed) == MW_RUNNING;
}

static const mw_task_type *type_of(const mw_worker *worker)
{
    return worker->launch->program->types[worker->stage - worker->launch->image.stages];
}

static void signal_end(mw_worker *worker, mw_status status)
{
    if (status == MW_OK && worker->stage->signals && worker->verdict == MW_RUNNING)
        status = mw_sending_signal_all(worker);
    if (worker->verdict == MW_LACKS_ROOM && status != MW_OK)
        worker->verdict = MW_FAILED;
    if (worker->verdict != MW_RUNNING)
        mw_launch_end(worker->launch, worker->verdict, status);
    else if (status != MW_OK)
        mw_launch_end(worker->launch, MW_FAILED, status);
    else
        mw_cpu_scheduler_finish(worker);
}

static void run_profiled(mw_worker *worker)
{
    const mw_task_type *type = type_of(worker);
    mw_slots *slots = &worker->launch->probe->slots[worker->index];
    mw_record lost;
    mw_record *record = mw_probe_record(worker, MW_RECORD_TASK);
    record = record ? record : &lost;
    record->flops = type->flops ? type->flops(&worker->task) : 0;
    record->bytes = type->bytes ? type->bytes(&worker->task) : 0;
    record->waited = slots->idle_since;
    record->began = mw_now();
    mw_status status = type->run(&worker->task);
    record->ended = mw_now();
    signal_end(worker, status);
    record->signalled = slots->idle_since = mw_now();
}

static void run_dumped(mw_worker *worker)
{
    mw_probe *probe = worker->launch->probe;
    probe->tile(probe, worker, false);
    mw_status status = type_of(worker)->run(&worker->task);
    if (status == MW_OK && worker->verdict == MW_RUNNING)
        probe->tile(probe, worker, true);
    signal_end(worker, status);
}

static void run_task(mw_worker *worker)
{
    const mw_launch *launch = worker->launch;
    mw_status status = launch->checker ? mw_checker_admit(worker) : MW_OK;
    if (status != MW_OK)
        signal_end(worker, status);
    else if (launch->mode == MW_MODE_NORMAL)
        signal_end(worker, type_of(worker)->run(&worker->task));
    else
        (mw_launch_is_profiled(launch) ? run_profiled : run_dumped)(worker);
}

/* The hook is the host program's code, so it runs in that program's floating-point modes. */
static void look(mw_launch *launch, lookout *out, mw_float_modes *modes)
{
    int64_t now = mw_now();
    int64_t arrivals = mw_load_relaxed(&launch->scheduler.waits->ended);
    if (!out->progress || arrivals != out->arrivals)
        out->progress = now;
    out->arrivals = arrivals;
    out->looked = mw_now_coarse();
    mw_floats_restore(modes);
    mw_status status = mw_watch_launch(launch, now - out->progress);
    *modes = mw_floats_set();
    if (status != MW_OK)
        mw_launch_end(launch, MW_FAILED, status);
}

static void work_until_end(mw_worker *worker)
{
    mw_launch *launch = worker->launch;
    bool is_caller = pthread_equal(pthread_self(), launch->caller);
    bool looks_when_busy = is_caller && (launch->options.cancel.poll || launch->workspace->group);
    lookout out = {.looked = looks_when_busy ? mw_now_coarse() : 0};
    mw_float_modes modes = mw_floats_set();
    mw_waiter waiter = mw_waiter_begin(launch->eventcount);
    while (is_running(launch)) {
        bool is_due = false;
        mw_cpu_scheduler_poll(launch);
        if (mw_cpu_scheduler_claim(worker)) {
            mw_waiter_end(&waiter);
            run_task(worker);
            waiter = mw_waiter_begin(launch->eventcount);
            out.progress = 0;
            is_due = looks_when_busy && mw_now_coarse() - out.looked >= MW_TICK_NS;
        } else if (is_running(launch)) {
            is_due = mw_waiter_pause(&waiter) && is_caller;
        }
        if (is_due) {
            mw_cpu_scheduler_share(worker);
            look(launch, &out, &modes);
        }
    }
    mw_waiter_end(&waiter);
    mw_floats_restore(&modes);
}

static void work(void *argument)
{
    mw_launch *launch = argument;
    const mw_workspace *workspace = launch->workspace;
    int index = pthread_equal(pthread_self(), launch->caller)
                    ? 0
                    : 1 + atomic_fetch_add_explicit(&launch->joined, 1, memory_order_relaxed);
    if (index >= launch->options.workers)
        return;
    mw_worker worker = {
        .task = {.views = launch->program->views,
                 .workers = launch->options.workers,
                 .rank = workspace->rank,
                 .ranks = workspace->ranks},
        .launch = launch,
        .index = index,
        .random = (uint64_t)launch->options.shuffle << 20 | (uint64_t)index,
    };
    if (launch->scratch_stride)
        worker.task.scratch = (char *)workspace->scratch.data + index * launch->scratch_stride;
    work_until_end(&worker);
    if (worker.sent_bytes)
        atomic_fetch_add_explicit(&launch->sent_bytes, worker.sent_bytes, memory_order_relaxed);
}

void mw_launch_execute(mw_launch *launch)
{
    mw_workspace *workspace = launch->workspace;
    mw_team team = launch->options.team;
    if (!team.run)
        team = (mw_team){.run = mw_pool_run, .context = &workspace->pool};
    launch->caller = pthread_self();
    workspace->schedule_is_dirty = true;
    mw_cpu_scheduler_start(launch);
    if (launch->options.workers > 1)
        team.run(team.context, launch->options.workers, work, launch);
    /* Also for a team that never called. */
    if (is_running(launch))
        work(launch);
    mw_cpu_scheduler_stop(launch);
    workspace->schedule_is_dirty = launch->outcome != MW_DONE;
    workspace->stats.launches++;
    workspace->stats.sent_bytes += launch->sent_bytes;
}
