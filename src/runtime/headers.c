#include "runtime/headers.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "runtime/capacity.h"
#include "runtime/hook.h"
#include "runtime/watch.h"

/* The terms follow, then the demands, and then the note. */
typedef struct header {
    uint64_t protocol;
    uint64_t layout;
    uint64_t tag;
    int16_t demands_offset, note_offset;
    bool is_on_device, has_more;
    char terms[];
} header;

static const header *header_of(const mw_workspace *workspace, int rank)
{
    return workspace->group ? mw_step_payload(workspace->group, rank) : workspace->header;
}

static const void *note_of(const mw_workspace *workspace, int rank)
{
    const header *theirs = header_of(workspace, rank);
    return (const char *)theirs + theirs->note_offset;
}

static mw_status post(mw_launch *launch, const mw_view *note)
{
    mw_workspace *workspace = launch->workspace;
    header *ours = workspace->header;
    size_t terms_bytes = strlen(launch->terms) + 1;
    size_t note_bytes = (size_t)(note->rows * note->columns) * mw_dtype_size(note->dtype);
    int64_t demands = mw_round_up((int64_t)(sizeof *ours + terms_bytes), 8);
    *ours = (header){.protocol = launch->image.image->protocol + launch->has_waves,
                     .layout = launch->layout,
                     .tag = workspace->tag,
                     .demands_offset = (int16_t)demands,
                     .note_offset = (int16_t)(demands + 8L * launch->program->demand_count),
                     .is_on_device = workspace->device >= 0,
                     .has_more = launch->has_more};
    strncpy(ours->terms, launch->terms, (size_t)demands - offsetof(header, terms));
    mw_capacity_tell(launch, (int64_t *)((char *)ours + demands));
    if (note_bytes)
        memcpy((char *)ours + ours->note_offset, note->data, note_bytes);
    launch->announced = true;
    if (!workspace->group)
        return MW_OK;
    char call[24];
    snprintf(call, sizeof call, "%s", launch->call);
    return mw_step_post(workspace->group, call, NULL, ours, (size_t)ours->note_offset + note_bytes);
}

static mw_status compare_terms(const char *ours, int our_rank, const char *theirs, int their_rank)
{
    size_t line = 0;
    for (size_t i = 0; ours[i] == theirs[i]; i++) {
        if (!ours[i])
            return MW_OK;
        if (ours[i] == '\n')
            line = i + 1;
    }
    return mw_fail(MW_ERROR_MISMATCH,
                   "the ranks' calls differ: rank %d has %.*s, and rank %d has %.*s", their_rank,
                   (int)strcspn(theirs + line, "\n"), theirs + line, our_rank,
                   (int)strcspn(ours + line, "\n"), ours + line);
}

/* If any two ranks differ, each rank differs from one of them, so all fail. */
static mw_status compare(const mw_workspace *workspace)
{
    if (!workspace->group)
        return MW_OK;
    MW_TRY(mw_step_check(workspace->group));
    const header *ours = workspace->header;
    for (int rank = 0; rank < workspace->ranks; rank++) {
        const header *theirs = header_of(workspace, rank);
        if (theirs->is_on_device != ours->is_on_device)
            return mw_fail(MW_ERROR_MISMATCH,
                           "the workspace of rank %d is on a GPU, and that of rank %d on the CPU",
                           ours->is_on_device ? workspace->rank : rank,
                           ours->is_on_device ? rank : workspace->rank);
        MW_TRY(compare_terms(ours->terms, workspace->rank, theirs->terms, rank));
        if (theirs->protocol != ours->protocol)
            return mw_fail(
                MW_ERROR_MISMATCH,
                "the graph of rank %d has other nodes than that of rank %d, or sends other "
                "tensors or in other tiles, so their thresholds cannot be reached",
                rank, workspace->rank);
        if (theirs->layout != ours->layout)
            return mw_fail(
                MW_ERROR_MISMATCH,
                "the symmetric tensors of rank %d have other shapes than those of rank "
                "%d or lie in another workspace, or the ranks asked for different capacities",
                rank, workspace->rank);
    }
    return MW_OK;
}

/* Takes in what headers that agree tell. Returns whether the launch has room. */
static bool add_up(mw_launch *launch)
{
    const mw_program *program = launch->program;
    int64_t totals[MW_MAX_DEMANDS] = {0};
    for (int rank = 0; rank < launch->workspace->ranks; rank++) {
        const header *theirs = header_of(launch->workspace, rank);
        const int64_t *rows = (const int64_t *)((const char *)theirs + theirs->demands_offset);
        launch->anyone_has_more |= theirs->has_more;
        for (int i = 0; i < program->demand_count; i++)
            totals[i] = program->demands[i].across == MW_ACROSS_SUM ? mw_plus(totals[i], rows[i])
                                                                    : mw_max(totals[i], rows[i]);
    }
    return mw_capacity_fits(launch, totals);
}

/* No rank signals before it has this header, so now is the time to clear the signals. */
static mw_status announce(const mw_task *task)
{
    mw_launch *launch = mw_worker_of(task)->launch;
    for (int64_t i = 0; i < task->ranks * launch->signal_stride; i++)
        __atomic_store_n(&launch->signals[i], 0, __ATOMIC_RELAXED);
    int64_t began = mw_launch_is_profiled(launch) ? mw_now() : 0;
    MW_TRY(post(launch, &task->views[launch->image.image->note]));
    for (int step = 1; began && step < task->ranks; step++)
        mw_probe_put(mw_worker_of(task), began,
                     (mw_transfer){.count = 1, .peer = (task->rank + step) % task->ranks});
    return MW_OK;
}

static mw_status agree(const mw_task *task)
{
    mw_worker *worker = mw_worker_of(task);
    mw_status status = compare(worker->launch->workspace);
    if (status != MW_OK)
        worker->verdict = MW_FAILED_TOGETHER;
    else if (!add_up(worker->launch))
        worker->verdict = MW_LACKS_ROOM;
    return status;
}

static mw_status do_nothing(const mw_task *task)
{
    (void)task;
    return MW_OK;
}

const mw_task_type *mw_headers_task(const char *name)
{
    static const mw_task_type types[] = {{.name = MW_TASK_ANNOUNCE, .run = announce},
                                         {.name = MW_TASK_AGREE, .run = agree},
                                         {.name = MW_TASK_SIGNAL, .run = do_nothing}};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (strcmp(types[i].name, name) == 0)
            return &types[i];
    return NULL;
}

const void *mw_task_note(const mw_task *task, int rank)
{
    if (rank < 0 || rank >= task->ranks)
        return NULL;
    return note_of(mw_worker_of(task)->launch->workspace, rank);
}

uint64_t mw_headers_identity(const mw_launch *launch)
{
    if (!launch->workspace->group ||
        (launch->outcome != MW_DONE && launch->outcome != MW_LACKS_ROOM))
        return 0;
    return mw_hash(header_of(launch->workspace, 0)->tag, &launch->step.number,
                   sizeof launch->step.number);
}

static bool lacks_header(const mw_step *step, int rank, mw_shortfall *shortfall)
{
    uint64_t seen = __atomic_load_n(step->signals + rank * step->stride, __ATOMIC_ACQUIRE);
    *shortfall = (mw_shortfall){"agree", 0, rank, step->number, seen};
    return seen < step->number;
}

static bool is_awaited(void *step, int rank)
{
    mw_shortfall shortfall;
    return lacks_header(step, rank, &shortfall);
}

static mw_status watch_headers(const mw_workspace *workspace, const mw_step *step,
                               const mw_shortfall *first, int64_t idle_ns)
{
    for (int rank = first->rank; rank < workspace->ranks; rank++) {
        mw_shortfall shortfall;
        mw_status status = mw_group_check_rank(workspace->group, rank);
        if (status != MW_OK && lacks_header(step, rank, &shortfall))
            return status;
    }
    return mw_watch_deadline(workspace->group, first, idle_ns, is_awaited, (void *)step);
}

/* Unlike mw_step_wait, it polls the call's own cancel hook. */
static mw_status await_headers(const mw_workspace *workspace, const mw_step *step,
                               const mw_cancel *cancel)
{
    mw_status status = MW_OK;
    mw_waiter waiter = mw_waiter_begin(mw_group_eventcount(workspace->group));
    for (int rank = 0; rank < workspace->ranks && status == MW_OK;) {
        mw_shortfall shortfall;
        if (!lacks_header(step, rank, &shortfall))
            rank++;
        else if (mw_waiter_pause(&waiter) && (status = mw_watch_cancel(cancel)) == MW_OK)
            status = watch_headers(workspace, step, &shortfall, mw_now() - waiter.began);
    }
    mw_waiter_end(&waiter);
    if (status != MW_OK)
        mw_group_break(workspace->group, mw_last_error());
    return status;
}

mw_status mw_headers_exchange(mw_launch *launch)
{
    const mw_workspace *workspace = launch->workspace;
    MW_TRY(post(launch, &(mw_view){0}));
    if (workspace->group) {
        MW_TRY(await_headers(workspace, &launch->step, &launch->options.cancel));
        MW_TRY(compare(workspace));
    }
    if (!add_up(launch))
        launch->outcome = MW_LACKS_ROOM;
    return MW_OK;
}

mw_status mw_headers_refuse(mw_workspace *workspace, const char *reason, const mw_cancel *cancel)
{
    if (!workspace->group)
        return MW_OK;
    mw_failure before;
    mw_failure_keep(&before, MW_ERROR_ARGUMENT);
    mw_step step;
    MW_TRY(mw_step_next(workspace->group, &step));
    MW_TRY(mw_step_post(workspace->group, MW_REFUSED_CALL, reason, NULL, 0));
    /* Without a hook for this call, the group's own is the way to cancel. */
    MW_TRY(cancel && cancel->poll ? await_headers(workspace, &step, cancel)
                                  : mw_step_wait(workspace->group));
    mw_step_check(workspace->group);
    mw_failure_raise(&before);
    return MW_OK;
}
