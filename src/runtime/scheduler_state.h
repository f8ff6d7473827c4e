/* The scheduler's data, which is the same on every back end. */
#ifndef MW_RUNTIME_SCHEDULER_STATE_H
#define MW_RUNTIME_SCHEDULER_STATE_H

#include "graph/format.h"
#include "megaweave/task.h"
#include "runtime/records.h"

typedef enum mw_outcome {
    MW_RUNNING,
    MW_DONE,
    MW_FAILED,
    MW_FAILED_TOGETHER, /* All ranks fail alike, and nothing is on its way. */
    MW_LACKS_ROOM
} mw_outcome;

/* Set when the run's event fires, so it needs no clearing between launches. */
typedef struct mw_run_state {
    alignas(MW_CACHE_LINE) int64_t claimed;
    int64_t unfinished;
    int64_t tiles;
    int32_t next; /* In a worker's stack of runs that have ended. */
    mw_cut cut;   /* If its stage is cut when it is ready. */
} mw_run_state;

typedef struct mw_event_state {
    alignas(MW_CACHE_LINE) int32_t signals;
} mw_event_state;

typedef struct mw_wait_counts {
    alignas(MW_CACHE_LINE) int64_t parked; /* Runs that wait for other ranks. */
    int64_t ended;                         /* It only rises, as a sign of progress. */
} mw_wait_counts;

/* A bit for each position in the queue. */
typedef struct mw_bitmap {
    uint64_t *words;
    /* For a long queue on the CPU, or else null: a bit for each cache line of `words`, which is set
     * while that line has any. So a search costs the same however many layers a graph has. */
    uint64_t *lines;
} mw_bitmap;

/* It does not change during a launch. */
typedef struct mw_scheduler {
    mw_sections image;
    const mw_view *views;
    int32_t rank, ranks;
    uint32_t shuffle;

    /* Rank r's header is here when headers[r * header_stride] reaches `step`. */
    int32_t header_stride;
    const uint64_t *headers;
    uint64_t step;
    uint64_t *signals; /* [ranks][signal_stride] */
    int64_t signal_stride;

    mw_run_state *runs;
    mw_event_state *events;
    mw_wait_counts *waits;
    mw_bitmap ready;
    mw_bitmap parked; /* The runs that still wait for other ranks. */
    int64_t words;
    mw_run_note *notes; /* Null unless the launch is profiled. */
} mw_scheduler;

/* A signal that a run lacks. */
typedef struct mw_shortfall {
    const char *stage;
    int64_t group;
    int rank;
    uint64_t wanted, seen;
} mw_shortfall;

/* The memory that the counters of `image` need. */
int64_t mw_scheduler_bytes(const mw_image *image);

/* Points the counters into `bytes` of `memory`, without touching it. Whatever the image, the first
 * half must be zero, and a launch that succeeds leaves it fit for the next. Returns how many of its
 * bytes this image uses. */
int64_t mw_scheduler_place(mw_scheduler *scheduler, const mw_image *image, void *memory,
                           int64_t bytes);

#endif
