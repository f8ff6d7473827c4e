#include "runtime/schedule.h"

#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "runtime/hook.h"
#include "runtime/regions.h"

enum {
    NO_RUN = -1
};

mw_status mw_schedule_reserve(mw_launch *launch)
{
    mw_workspace *workspace = launch->workspace;
    const mw_image *image = launch->image.image;
    launch->words = mw_divide_up(image->runs.count, 64);
    int64_t bits = mw_round_up(launch->words * 8, MW_CACHE_LINE);
    int64_t cleared = 2 * bits + image->events.count * MW_CACHE_LINE;
    MW_TRY(mw_workspace_grow(workspace, &workspace->schedule,
                             2 * mw_max(cleared, image->runs.count * MW_CACHE_LINE),
                             "a launch's counters"));
    /* Whatever the image, the first half holds only what a finished launch leaves zero. */
    char *memory = workspace->schedule.data;
    int64_t half = workspace->schedule.bytes / 2;
    if (workspace->schedule_is_dirty)
        memset(memory, 0, (size_t)half);
    workspace->schedule_is_dirty = false;
    launch->ready = (_Atomic uint64_t *)memory;
    launch->parked = (_Atomic uint64_t *)(memory + bits);
    launch->events = (mw_event_state *)(memory + 2 * bits);
    launch->runs = (mw_run_state *)(memory + half);
    return MW_OK;
}

static const mw_image_stage *stage_of(const mw_launch *launch, int32_t run)
{
    return &launch->image.stages[launch->image.runs[run].stage];
}

static void set_bit(_Atomic uint64_t *bits, int32_t position)
{
    atomic_fetch_or_explicit(&bits[position / 64], (uint64_t)1 << (position % 64),
                             memory_order_release);
}

/* Returns whether it was set. */
static bool clear_bit(_Atomic uint64_t *bits, int64_t position)
{
    uint64_t bit = (uint64_t)1 << (position % 64);
    return atomic_fetch_and_explicit(&bits[position / 64], ~bit, memory_order_acq_rel) & bit;
}

static bool lacks_signal(const mw_launch *launch, int32_t run, int rank, mw_shortfall *shortfall)
{
    const mw_image_stage *stage = stage_of(launch, run);
    int64_t group = run - stage->first_run;
    uint64_t wanted = launch->step.number;
    const uint64_t *signal = NULL;
    if (stage->wait == MW_WAIT_ARRIVAL) {
        int32_t number = launch->image.accesses[stage->first_access].tensor;
        const mw_image_tensor *tensor = &launch->image.tensors[number];
        signal = launch->signals + rank * launch->signal_stride + tensor->first_signal;
        if (tensor->expected) {
            wanted =
                (uint64_t)mw_table_read(&launch->program->views[tensor->expected], group, rank);
        } else {
            wanted = rank == launch->workspace->rank ? 0 : (uint64_t)tensor->sends;
            signal += group;
        }
    } else if (wanted) {
        signal = launch->step.signals + rank * launch->step.stride;
    }
    uint64_t seen = wanted ? __atomic_load_n(signal, __ATOMIC_ACQUIRE) : 0;
    *shortfall = (mw_shortfall){launch->image.blob + stage->name, group, rank, wanted, seen};
    return seen < wanted;
}

int64_t mw_schedule_wanted(const mw_launch *launch, int32_t run, int rank)
{
    mw_shortfall shortfall;
    lacks_signal(launch, run, rank, &shortfall);
    return (int64_t)shortfall.wanted;
}

static bool has_arrived(const mw_launch *launch, int32_t run)
{
    mw_shortfall shortfall;
    for (int rank = 0; rank < launch->workspace->ranks; rank++)
        if (lacks_signal(launch, run, rank, &shortfall))
            return false;
    return true;
}

static int64_t count_tiles(mw_launch *launch, const mw_image_stage *stage, int64_t group)
{
    const mw_view *views = launch->program->views;
    if (!stage->tile_table)
        return stage->lead && !mw_share_rows(launch, stage, stage->lead, group).rows ? 0
                                                                                     : stage->tiles;
    int64_t tiles = mw_table_read(&views[stage->tile_table], group, stage->tile_column);
    if (tiles < 0)
        mw_launch_end(launch, MW_FAILED,
                      mw_fail(MW_ERROR_ARGUMENT,
                              "group %" PRId64 " of stage \"%s\" was given %" PRId64 " tiles",
                              group, launch->image.blob + stage->name, tiles));
    return mw_max(0, tiles);
}

/* Nothing holds the run back any more. One without tiles goes on the stack of those that ended. */
static void open_run(mw_launch *launch, int32_t run, int32_t *ended)
{
    const mw_image_stage *stage = stage_of(launch, run);
    mw_run_state *state = &launch->runs[run];
    if (mw_launch_is_profiled(launch) && stage->wait != MW_WAIT_NONE)
        launch->probe->notes[run].landed = mw_now();
    state->tiles = count_tiles(launch, stage, run - stage->first_run);
    if (state->tiles) {
        atomic_store_explicit(&state->claimed, 0, memory_order_relaxed);
        atomic_store_explicit(&state->unfinished, state->tiles, memory_order_relaxed);
        set_bit(launch->ready, launch->image.runs[run].position);
    } else {
        state->next = *ended;
        *ended = run;
    }
}

static void fire(mw_launch *launch, int32_t number, int32_t cause, int32_t *ended)
{
    const mw_image_event *event = &launch->image.events[number];
    if (number == 0)
        mw_launch_end(launch, MW_DONE, MW_OK);
    for (int32_t run = event->first_run; run < event->first_run + event->runs; run++) {
        if (mw_launch_is_profiled(launch))
            launch->probe->notes[run].cause = cause;
        if (stage_of(launch, run)->wait == MW_WAIT_NONE || has_arrived(launch, run)) {
            open_run(launch, run, ended);
        } else {
            if (mw_launch_is_profiled(launch))
                launch->probe->notes[run].parked = mw_now();
            atomic_fetch_add_explicit(&launch->parked_runs, 1, memory_order_relaxed);
            set_bit(launch->parked, launch->image.runs[run].position);
        }
    }
}

/* Returns whether the event has reached its threshold. Then its counter is zero again. */
static bool signal_event(mw_launch *launch, int32_t number)
{
    int32_t threshold = launch->image.events[number].threshold;
    _Atomic int32_t *signals = &launch->events[number].signals;
    if (threshold == 1)
        return true;
    if (atomic_fetch_add_explicit(signals, 1, memory_order_acq_rel) + 1 < threshold)
        return false;
    atomic_store_explicit(signals, 0, memory_order_relaxed);
    return true;
}

static void propagate(mw_launch *launch, int32_t ended)
{
    while (ended != NO_RUN) {
        int32_t cause = ended;
        const mw_image_run *run = &launch->image.runs[ended];
        ended = launch->runs[ended].next;
        for (int32_t i = run->first_link; i < run->first_link + run->links; i++)
            if (signal_event(launch, launch->image.links[i]))
                fire(launch, launch->image.links[i], cause, &ended);
    }
    mw_bell_ring(launch->bell);
}

void mw_schedule_start(mw_launch *launch)
{
    int32_t ended = NO_RUN;
    for (int32_t event = 0; event < launch->image.image->events.count; event++)
        if (!launch->image.events[event].threshold)
            fire(launch, event, NO_RUN, &ended);
    propagate(launch, ended);
}

static uint64_t next_random(mw_worker *worker)
{
    worker->random = worker->random * 6364136223846793005U + 1442695040888963407U;
    return worker->random >> 33;
}

/* The position of a ready run, or -1. */
static int64_t find_ready(mw_worker *worker)
{
    const mw_launch *launch = worker->launch;
    uint64_t random = launch->options.shuffle ? next_random(worker) : 0;
    int64_t word = random ? (int64_t)(random / 64) % launch->words : 0;
    unsigned turn = random % 64;
    for (int64_t i = 0; i < launch->words; i++, word = word + 1 < launch->words ? word + 1 : 0) {
        uint64_t bits = atomic_load_explicit(&launch->ready[word], memory_order_acquire);
        if (bits)
            return word * 64 + __builtin_ctzll(bits >> turn ? bits >> turn << turn : bits);
    }
    return -1;
}

bool mw_schedule_claim(mw_worker *worker)
{
    mw_launch *launch = worker->launch;
    for (int64_t position = 0; (position = find_ready(worker)) >= 0;) {
        int32_t run = launch->image.queue[position];
        mw_run_state *state = &launch->runs[run];
        int64_t tile = atomic_fetch_add_explicit(&state->claimed, 1, memory_order_relaxed);
        if (tile >= state->tiles - 1)
            clear_bit(launch->ready, position);
        if (tile >= state->tiles)
            continue;
        worker->stage = stage_of(launch, run);
        worker->task.params = launch->image.blob + worker->stage->params;
        worker->task.group = run - worker->stage->first_run;
        worker->task.tiles = state->tiles;
        worker->task.tile = launch->options.shuffle
                                ? (tile + (int64_t)launch->options.shuffle * run) % state->tiles
                                : tile;
        return true;
    }
    return false;
}

void mw_schedule_finish(mw_worker *worker)
{
    int32_t run = worker->stage->first_run + (int32_t)worker->task.group;
    mw_run_state *state = &worker->launch->runs[run];
    if (worker->task.tiles > 1 &&
        atomic_fetch_sub_explicit(&state->unfinished, 1, memory_order_acq_rel) > 1)
        return;
    state->next = NO_RUN;
    propagate(worker->launch, run);
}

/* The first parked position from `from` on, or -1. */
static int64_t next_parked(const mw_launch *launch, int64_t from)
{
    for (int64_t word = from / 64; word < launch->words; word++) {
        uint64_t bits = atomic_load_explicit(&launch->parked[word], memory_order_acquire);
        if (word == from / 64)
            bits &= ~(uint64_t)0 << (from % 64);
        if (bits)
            return word * 64 + __builtin_ctzll(bits);
    }
    return -1;
}

void mw_schedule_poll(mw_launch *launch)
{
    if (!atomic_load_explicit(&launch->parked_runs, memory_order_relaxed))
        return;
    for (int64_t at = next_parked(launch, 0); at >= 0; at = next_parked(launch, at + 1)) {
        int32_t run = launch->image.queue[at];
        if (!has_arrived(launch, run) || !clear_bit(launch->parked, at))
            continue;
        atomic_fetch_sub_explicit(&launch->parked_runs, 1, memory_order_relaxed);
        atomic_fetch_add_explicit(&launch->arrivals, 1, memory_order_relaxed);
        int32_t ended = NO_RUN;
        open_run(launch, run, &ended);
        propagate(launch, ended);
    }
}

bool mw_schedule_awaits(const mw_launch *launch, int rank, mw_shortfall *shortfall)
{
    for (int64_t at = next_parked(launch, 0); at >= 0; at = next_parked(launch, at + 1))
        if (lacks_signal(launch, launch->image.queue[at], rank, shortfall))
            return true;
    return false;
}
