#include "runtime/cpu_scheduler.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/hook.h"
#include "runtime/scheduler.h"

enum {
    /* A longer bitmap gets a flag for each of its lines. */
    MAX_PLAIN_WORDS = 16
};

static int64_t flag_bytes(const mw_image *image)
{
    int64_t words = mw_divide_up(image->runs.count, 64);
    return words > MAX_PLAIN_WORDS ? mw_round_up(mw_divide_up(words, 64), MW_CACHE_LINE) : 0;
}

static int64_t bitmap_bytes(const mw_image *image)
{
    return mw_round_up(mw_divide_up(image->runs.count, 64) * 8, MW_CACHE_LINE);
}

static int64_t cleared_bytes(const mw_image *image)
{
    return 2 * bitmap_bytes(image) + (1 + image->events.count) * MW_CACHE_LINE;
}

int64_t mw_scheduler_bytes(const mw_image *image)
{
    return 2 * mw_max(cleared_bytes(image) + 2 * flag_bytes(image),
                      image->runs.count * (int64_t)sizeof(mw_run_state));
}

int64_t mw_scheduler_place(mw_scheduler *scheduler, const mw_image *image, void *memory,
                           int64_t bytes)
{
    char *bits = (char *)memory + MW_CACHE_LINE;
    scheduler->words = mw_divide_up(image->runs.count, 64);
    scheduler->waits = memory;
    scheduler->ready.words = (uint64_t *)bits;
    scheduler->parked.words = (uint64_t *)(bits + bitmap_bytes(image));
    scheduler->events = (mw_event_state *)(bits + 2 * bitmap_bytes(image));
    scheduler->runs = (mw_run_state *)((char *)memory + bytes / 2 / MW_CACHE_LINE * MW_CACHE_LINE);
    return cleared_bytes(image);
}

mw_status mw_cpu_scheduler_reserve(mw_launch *launch)
{
    mw_workspace *workspace = launch->workspace;
    mw_pages *pages = &workspace->schedule;
    MW_TRY(mw_workspace_grow(workspace, pages, mw_scheduler_bytes(launch->image.image),
                             "a launch's counters"));
    if (workspace->schedule_is_dirty)
        memset(pages->data, 0, (size_t)pages->bytes / 2);
    workspace->schedule_is_dirty = false;
    const mw_image *image = launch->image.image;
    char *flags = (char *)pages->data +
                  mw_scheduler_place(&launch->scheduler, image, pages->data, pages->bytes);
    if (flag_bytes(image)) {
        launch->scheduler.ready.lines = (uint64_t *)flags;
        launch->scheduler.parked.lines = (uint64_t *)(flags + flag_bytes(image));
    }
    return MW_OK;
}

void mw_cpu_scheduler_stop(const mw_launch *launch)
{
    if (launch->scheduler.ready.lines)
        memset(launch->scheduler.ready.lines, 0, 2 * (size_t)flag_bytes(launch->image.image));
}

int64_t mw_cpu_scheduler_cut(const mw_scheduler *scheduler, int32_t run)
{
    mw_launch *launch = (mw_launch *)((char *)scheduler - offsetof(mw_launch, scheduler));
    const mw_image_stage *stage = mw_scheduler_stage(scheduler, run);
    const mw_worker group = {.task = {.views = scheduler->views,
                                      .params = scheduler->image.blob + stage->params,
                                      .group = run - stage->first_run,
                                      .workers = launch->options.workers,
                                      .rank = scheduler->rank,
                                      .ranks = scheduler->ranks},
                             .launch = launch,
                             .stage = stage};
    mw_cut cut = launch->program->types[stage - scheduler->image.stages]->cut(&group.task);
    if (!cut.rows || !cut.columns)
        return 0;
    if (mw_min(mw_min(cut.rows, cut.columns), mw_min(cut.tile_rows, cut.tile_columns)) < 1)
        return -1;
    scheduler->runs[run].cut = cut;
    return mw_times(mw_divide_up(cut.rows, cut.tile_rows),
                    mw_divide_up(cut.columns, cut.tile_columns));
}

/* Workers take tiles in turn. In a single row of them each then gets neighbours, and so begins with
 * weights that it has prefetched. */
static mw_region piece_of(const mw_cut *cut, int64_t tile, int workers)
{
    int64_t across = mw_divide_up(cut->columns, cut->tile_columns);
    if (cut->rows <= cut->tile_rows && across % workers == 0)
        tile = tile % workers * (across / workers) + tile / workers;
    int64_t row = tile / across * cut->tile_rows;
    int64_t column = tile % across * cut->tile_columns;
    return (mw_region){row, mw_min(cut->tile_rows, cut->rows - row), column,
                       mw_min(cut->tile_columns, cut->columns - column)};
}

static void act_on(mw_launch *launch, mw_scheduler_update *update)
{
    const mw_scheduler *scheduler = &launch->scheduler;
    mw_scheduler_propagate(scheduler, update);
    if (update->bad_run != MW_NO_RUN) {
        const mw_image_stage *stage = mw_scheduler_stage(scheduler, update->bad_run);
        mw_launch_end(launch, MW_FAILED,
                      mw_fail(MW_ERROR_ARGUMENT,
                              "group %d of stage \"%s\" was given %" PRId64 " tiles",
                              update->bad_run - stage->first_run, launch->image.blob + stage->name,
                              scheduler->runs[update->bad_run].tiles));
    } else if (update->is_done) {
        mw_launch_end(launch, MW_DONE, MW_OK);
    } else if (update->has_work) {
        mw_eventcount_notify(launch->eventcount);
    }
}

void mw_cpu_scheduler_start(mw_launch *launch)
{
    mw_scheduler *scheduler = &launch->scheduler;
    scheduler->image = launch->image;
    scheduler->views = launch->program->views;
    scheduler->rank = launch->workspace->rank;
    scheduler->ranks = launch->workspace->ranks;
    scheduler->shuffle = launch->options.shuffle;
    scheduler->headers = launch->step.signals;
    scheduler->header_stride = (int32_t)launch->step.stride;
    scheduler->step = launch->step.number;
    scheduler->signals = launch->signals;
    scheduler->signal_stride = launch->signal_stride;
    scheduler->notes = mw_launch_is_profiled(launch) ? launch->probe->notes : NULL;
    mw_scheduler_update update = mw_no_update();
    mw_scheduler_start(scheduler, 0, 1, &update);
    act_on(launch, &update);
}

void mw_cpu_scheduler_share(mw_worker *worker)
{
    if (!worker->keeps)
        return;
    worker->keeps = false;
    mw_scheduler_share(&worker->launch->scheduler, worker->kept);
    mw_eventcount_notify(worker->launch->eventcount);
}

bool mw_cpu_scheduler_claim(mw_worker *worker)
{
    const mw_scheduler *scheduler = &worker->launch->scheduler;
    mw_claim claim = {worker->kept, 0, 1};
    if (worker->keeps && mw_scheduler_is_first(scheduler, worker->kept)) {
        worker->keeps = false;
    } else {
        mw_cpu_scheduler_share(worker);
        if (!mw_scheduler_claim(scheduler, &worker->random, &claim))
            return false;
    }
    worker->stage = mw_scheduler_stage(scheduler, claim.run);
    worker->task.params = scheduler->image.blob + worker->stage->params;
    worker->task.group = claim.run - worker->stage->first_run;
    worker->task.tile = claim.tile;
    worker->task.tiles = claim.tiles;
    if (worker->stage->is_cut)
        worker->task.piece =
            piece_of(&scheduler->runs[claim.run].cut, claim.tile, worker->task.workers);
    return true;
}

void mw_cpu_scheduler_finish(mw_worker *worker)
{
    const mw_scheduler *scheduler = &worker->launch->scheduler;
    mw_scheduler_update update = mw_no_update();
    update.ended = worker->stage->first_run + (int32_t)worker->task.group;
    if (!mw_scheduler_finish(scheduler, update.ended, worker->task.tiles))
        return;
    scheduler->runs[update.ended].next = MW_NO_RUN;
    update.may_keep = !scheduler->shuffle;
    act_on(worker->launch, &update);
    worker->keeps = update.kept != MW_NO_RUN;
    worker->kept = update.kept;
}

void mw_cpu_scheduler_poll(mw_launch *launch)
{
    const mw_scheduler *scheduler = &launch->scheduler;
    if (!mw_load_relaxed(&scheduler->waits->parked))
        return;
    for (int64_t at = 0; (at = mw_scheduler_next_parked(scheduler, at)) >= 0; at++) {
        mw_scheduler_update update = mw_no_update();
        if (mw_scheduler_unpark(scheduler, at, &update))
            act_on(launch, &update);
    }
}

int64_t mw_cpu_scheduler_wanted(const mw_launch *launch, int32_t run, int rank)
{
    mw_shortfall shortfall;
    mw_scheduler_lacks(&launch->scheduler, run, rank, &shortfall);
    return (int64_t)shortfall.wanted;
}

bool mw_cpu_scheduler_awaits(const mw_launch *launch, int rank, mw_shortfall *shortfall)
{
    return mw_scheduler_awaits(&launch->scheduler, rank, shortfall);
}
