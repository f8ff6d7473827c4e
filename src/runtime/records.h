/* What the workers of a profiled launch write, on any back end. */
#ifndef MW_RUNTIME_RECORDS_H
#define MW_RUNTIME_RECORDS_H

#include "base/sizes.h"

typedef enum mw_record_kind {
    MW_RECORD_TASK,
    MW_RECORD_PUT,    /* A put or a signal to `peer`, from inside a task. */
    MW_RECORD_LANDING /* A run's wait for `peer`. It is written after the launch. */
} mw_record_kind;

/* What a transfer is counted on: a signal of a tensor, or with tensor 0 the headers. */
typedef struct mw_transfer {
    int64_t bytes;
    int64_t count; /* What a put adds to the signal, or what a landing needs there in all. */
    int32_t tensor, signal, peer;
} mw_transfer;

/* Times are those of mw_now. */
typedef struct mw_record {
    int32_t kind, worker;
    int32_t run;
    int32_t after; /* The run that held this one back longest, or -1. Written after the launch. */
    int64_t tile;
    int64_t began, ended;
    union {
        struct {
            int64_t waited, signalled; /* When the wait began, and when the signalling ended. */
            double flops, bytes;
        };
        mw_transfer transfer;
    };
} mw_record;

/* One worker's. */
typedef struct mw_slots {
    alignas(MW_CACHE_LINE) mw_record *records;
    int64_t count, room, dropped;
    int64_t idle_since;
} mw_slots;

/* The next slot, filled in so far, or null if they are used up. */
MW_SHARED mw_record *mw_slots_take(mw_slots *slots, mw_record_kind kind, int32_t worker,
                                   int32_t run, int64_t tile)
{
    if (slots->count == slots->room) {
        slots->dropped++;
        return NULL;
    }
    mw_record *record = &slots->records[slots->count++];
    *record = (mw_record){.kind = kind, .worker = worker, .run = run, .tile = tile};
    return record;
}

typedef struct mw_run_note {
    int32_t cause;  /* The run whose end fired this one's event, or -1. */
    int64_t parked; /* When it began to wait for other ranks, if it had to. */
    int64_t landed; /* When it saw that all it needs of them is there. */
} mw_run_note;

#endif
