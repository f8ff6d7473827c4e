/* Which task runs next: the one scheduler, which the CPU's workers and the GPU's both compile. Any
 * thread may call these at any time, and none of them blocks.
 *
 * A run's end releases what its tiles wrote, and a claim acquires all that precedes the run. */
#ifndef MW_RUNTIME_SCHEDULER_H
#define MW_RUNTIME_SCHEDULER_H

#ifndef MW_DEVICE
#include "base/clock.h"
#endif
#include "runtime/bitmap.h"
#include "runtime/shares.h"

enum {
    MW_NO_RUN = -1
};

/* What one thread has brought about, and has yet to act on. */
typedef struct mw_scheduler_update {
    int32_t ended;   /* A stack of runs whose events are still to be signalled. */
    int32_t bad_run; /* One that was given a negative count of tiles. */
    bool is_done;    /* The launch's last event has fired. */
    bool has_work;   /* A run has become ready or parked, which idle workers must hear of. */

    /* If the thread sets `may_keep`, the first run of one tile that it opens is kept from the
     * others, who would all rush at it. It must then take that run or share it, and soon. */
    bool may_keep;
    int32_t kept;
} mw_scheduler_update;

typedef struct mw_claim {
    int32_t run;
    int64_t tile, tiles;
} mw_claim;

MW_SHARED mw_scheduler_update mw_no_update(void)
{
    return (mw_scheduler_update){MW_NO_RUN, MW_NO_RUN, false, false, false, MW_NO_RUN};
}

MW_SHARED const mw_image_stage *mw_scheduler_stage(const mw_scheduler *s, int32_t run)
{
    return &s->image.stages[s->image.runs[run].stage];
}

MW_SHARED bool mw_scheduler_lacks(const mw_scheduler *s, int32_t run, int rank,
                                  mw_shortfall *shortfall)
{
    const mw_image_stage *stage = mw_scheduler_stage(s, run);
    int64_t group = run - stage->first_run;
    uint64_t wanted = s->step;
    const uint64_t *signal = NULL;
    if (stage->wait == MW_WAIT_ARRIVAL) {
        int32_t number = s->image.accesses[stage->first_access].tensor;
        const mw_image_tensor *tensor = &s->image.tensors[number];
        signal = s->signals + rank * s->signal_stride + tensor->first_signal;
        if (tensor->expected) {
            wanted = (uint64_t)mw_table_read(&s->views[tensor->expected], group, rank);
        } else {
            wanted = rank == s->rank ? 0 : (uint64_t)tensor->sends;
            signal += group;
        }
    } else if (wanted) {
        signal = s->headers + (int64_t)rank * s->header_stride;
    }
    uint64_t seen = wanted ? mw_signal_load(signal) : 0;
    *shortfall = (mw_shortfall){s->image.blob + stage->name, group, rank, wanted, seen};
    return seen < wanted;
}

MW_SHARED bool mw_scheduler_has_arrived(const mw_scheduler *s, int32_t run)
{
    mw_shortfall shortfall;
    for (int rank = 0; rank < s->ranks; rank++)
        if (mw_scheduler_lacks(s, run, rank, &shortfall))
            return false;
    return true;
}

#ifndef MW_DEVICE
/* Has the task type cut the run, and returns its tiles. */
int64_t mw_cpu_scheduler_cut(const mw_scheduler *scheduler, int32_t run);
#endif

MW_SHARED int64_t mw_scheduler_tiles(const mw_scheduler *s, int32_t run)
{
    const mw_image_stage *stage = mw_scheduler_stage(s, run);
    int64_t group = run - stage->first_run;
    if (stage->tile_table)
        return mw_table_read(&s->views[stage->tile_table], group, stage->tile_column);
    bool is_skipped =
        stage->lead && !mw_group_share(&s->image, s->views, stage, stage->lead, group).rows;
#ifndef MW_DEVICE
    if (stage->is_cut && !is_skipped)
        return mw_cpu_scheduler_cut(s, run);
#endif
    return is_skipped ? 0 : stage->tiles;
}

/* Nothing holds the run back any more. One without tiles ends at once. Returns whether its ready
 * bit is to be set. */
MW_SHARED bool mw_scheduler_open(const mw_scheduler *s, int32_t run, mw_scheduler_update *update)
{
    mw_run_state *state = &s->runs[run];
    if (s->notes && mw_scheduler_stage(s, run)->wait != MW_WAIT_NONE)
        s->notes[run].landed = mw_now();
    int64_t tiles = state->tiles = mw_scheduler_tiles(s, run);
    if (tiles > 0) {
        mw_store_relaxed(&state->claimed, 0);
        mw_store_relaxed(&state->unfinished, tiles);
        if (tiles > 1 || !update->may_keep || update->kept != MW_NO_RUN) {
            update->has_work = true;
            return true;
        }
        update->kept = run;
    } else if (tiles == 0) {
        state->next = update->ended;
        update->ended = run;
    } else {
        update->bad_run = run;
    }
    return false;
}

/* Deals with the runs of an event that has fired: with every `step`th, from `first` on, so that
 * several threads can share them. Their bits are set a word at a time, since all idle workers read
 * the line again after each write. */
MW_SHARED void mw_scheduler_fire(const mw_scheduler *s, int32_t number, int32_t cause,
                                 int32_t first, int32_t step, mw_scheduler_update *update)
{
    const mw_image_event *event = &s->image.events[number];
    int32_t word = 0;
    uint64_t bits = 0;
    update->is_done |= number == 0;
    for (int32_t run = event->first_run + first; run < event->first_run + event->runs;
         run += step) {
        int32_t position = s->image.runs[run].position;
        if (bits && position / 64 != word) {
            mw_bitmap_set(&s->ready, word, bits);
            bits = 0;
        }
        word = position / 64;
        if (s->notes)
            s->notes[run].cause = cause;
        if (mw_scheduler_stage(s, run)->wait == MW_WAIT_NONE || mw_scheduler_has_arrived(s, run)) {
            bits |= (uint64_t)mw_scheduler_open(s, run, update) << (position % 64);
        } else {
            if (s->notes)
                s->notes[run].parked = mw_now();
            mw_add_relaxed(&s->waits->parked, 1);
            mw_bitmap_set(&s->parked, position / 64, mw_bit(position));
            update->has_work = true;
        }
    }
    if (bits)
        mw_bitmap_set(&s->ready, word, bits);
}

/* Returns whether the event has reached its threshold. Then its counter is zero again. */
MW_SHARED bool mw_scheduler_signal(const mw_scheduler *s, int32_t number)
{
    int32_t threshold = s->image.events[number].threshold;
    int32_t *signals = &s->events[number].signals;
    if (threshold == 1)
        return true;
    if (mw_add_acq_rel(signals, 1) + 1 < threshold)
        return false;
    mw_store_relaxed(signals, 0);
    return true;
}

/* Signals for the runs that have ended, and for all that end because of them. */
MW_SHARED void mw_scheduler_propagate(const mw_scheduler *s, mw_scheduler_update *update)
{
    while (update->ended != MW_NO_RUN) {
        int32_t cause = update->ended;
        const mw_image_run *run = &s->image.runs[cause];
        update->ended = s->runs[cause].next;
        for (int32_t i = run->first_link; i < run->first_link + run->links; i++)
            if (mw_scheduler_signal(s, s->image.links[i]))
                mw_scheduler_fire(s, s->image.links[i], cause, 0, 1, update);
    }
}

/* Fires the events that wait for nothing: every `step`th, from `first` on. */
MW_SHARED void mw_scheduler_start(const mw_scheduler *s, int32_t first, int32_t step,
                                  mw_scheduler_update *update)
{
    for (int32_t event = first; event < s->image.image->events.count; event += step)
        if (!s->image.events[event].threshold)
            mw_scheduler_fire(s, event, MW_NO_RUN, 0, 1, update);
}

/* Whether a run that was kept comes before all that are ready. */
MW_SHARED bool mw_scheduler_is_first(const mw_scheduler *s, int32_t run)
{
    int32_t position = s->image.runs[run].position;
    int64_t word = 0;
    uint64_t bits = mw_bitmap_next(&s->ready, &word, position / 64 + 1);
    return !bits || (word == position / 64 && !(bits << (63 - position % 64)));
}

/* Makes an open run, such as one that was kept, ready for all. */
MW_SHARED void mw_scheduler_share(const mw_scheduler *s, int32_t run)
{
    int32_t position = s->image.runs[run].position;
    mw_bitmap_set(&s->ready, position / 64, mw_bit(position));
}

/* Draws a ticket of the run that was seen ready at `position`. It is a tile if it is below their
 * count. Only the last tile's taker clears the bit. */
MW_SHARED mw_claim mw_scheduler_draw(const mw_scheduler *s, int64_t position)
{
    mw_claim claim;
    claim.run = s->image.queue[position];
    claim.tile = mw_add_relaxed(&s->runs[claim.run].claimed, 1);
    claim.tiles = s->runs[claim.run].tiles;
    if (claim.tile == claim.tiles - 1)
        mw_bitmap_clear(&s->ready, position);
    return claim;
}

/* Goes through the ready runs in order, until one has a tile. Workers that come together all draw
 * at the first. A ticket tells a loser how many lost before it, and so how many of the next runs
 * those will use up. If `skipped` is not null, it leaves those runs out, and notes there that it
 * did. */
MW_SHARED bool mw_scheduler_search(const mw_scheduler *s, bool *skipped, mw_claim *claim)
{
    int64_t ahead = 0;
    uint64_t bits = 0;
    for (int64_t word = 0; (bits = mw_bitmap_next(&s->ready, &word, s->words)); word++) {
        for (; bits; bits &= bits - 1) {
            if (skipped && ahead > 0 && ahead >= claim->tiles) {
                ahead -= claim->tiles;
                *skipped = true;
                continue;
            }
            *claim = mw_scheduler_draw(s, word * 64 + mw_lowest_bit(bits));
            ahead = claim->tile - claim->tiles;
            if (ahead < 0)
                return true;
        }
    }
    return false;
}

/* Tries one ready run, at random. */
MW_SHARED bool mw_scheduler_gamble(const mw_scheduler *s, uint64_t *seed, mw_claim *claim)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    uint64_t random = *seed >> 33;
    int64_t word = (int64_t)(random / 64) % s->words;
    unsigned turn = random % 64;
    for (int64_t i = 0; i < s->words; i++, word = word + 1 < s->words ? word + 1 : 0) {
        uint64_t bits = mw_load_acquire(&s->ready.words[word]);
        if (!bits)
            continue;
        *claim = mw_scheduler_draw(
            s, word * 64 + mw_lowest_bit(bits >> turn ? bits >> turn << turn : bits));
        return claim->tile < claim->tiles;
    }
    return false;
}

/* Takes a tile of the first ready run, or of a later one if other workers are about to take all
 * before it. It fails only if no run had a tile. `seed` is the worker's own, and serves a shuffled
 * launch. */
MW_SHARED bool mw_scheduler_claim(const mw_scheduler *s, uint64_t *seed, mw_claim *claim)
{
    bool skipped = false;
    if (!(s->shuffle && mw_scheduler_gamble(s, seed, claim)) &&
        !mw_scheduler_search(s, &skipped, claim) &&
        !(skipped && mw_scheduler_search(s, NULL, claim)))
        return false;
    if (s->shuffle)
        claim->tile = (claim->tile + (int64_t)s->shuffle * claim->run) % claim->tiles;
    return true;
}

/* A tile is done. Returns whether it was the last of its run, whose events are then the caller's to
 * signal. */
MW_SHARED bool mw_scheduler_finish(const mw_scheduler *s, int32_t run, int64_t tiles)
{
    return tiles == 1 || mw_add_acq_rel(&s->runs[run].unfinished, -1) == 1;
}

/* The first parked position from `from` on, or -1. */
MW_SHARED int64_t mw_scheduler_next_parked(const mw_scheduler *s, int64_t from)
{
    uint64_t bits = 0;
    for (int64_t word = from / 64; (bits = mw_bitmap_next(&s->parked, &word, s->words)); word++) {
        if (word == from / 64)
            bits &= ~(uint64_t)0 << (from % 64);
        if (bits)
            return word * 64 + mw_lowest_bit(bits);
    }
    return -1;
}

/* Opens the run that was seen parked at `position`, if its signals have come. */
MW_SHARED bool mw_scheduler_unpark(const mw_scheduler *s, int64_t position,
                                   mw_scheduler_update *update)
{
    int32_t run = s->image.queue[position];
    if (!mw_scheduler_has_arrived(s, run) || !mw_bitmap_clear(&s->parked, position))
        return false;
    mw_add_relaxed(&s->waits->parked, -1);
    mw_add_relaxed(&s->waits->ended, 1);
    if (mw_scheduler_open(s, run, update))
        mw_scheduler_share(s, run);
    return true;
}

/* Finds a parked run that lacks a signal from `rank`. */
MW_SHARED bool mw_scheduler_awaits(const mw_scheduler *s, int rank, mw_shortfall *shortfall)
{
    for (int64_t at = 0; (at = mw_scheduler_next_parked(s, at)) >= 0; at++)
        if (mw_scheduler_lacks(s, s->image.queue[at], rank, shortfall))
            return true;
    return false;
}

#endif
