/* An image read the other way round: who signals an event, who uses a tensor, and which stages are
 * over when another begins. It follows from the links alone, whoever derived them. */
#ifndef MW_GRAPH_INDEX_H
#define MW_GRAPH_INDEX_H

#include "base/array.h"
#include "graph/format.h"

enum {
    MW_NO_USE = -1
};

typedef struct mw_index {
    mw_sections image;
    int32_t *event_of;     /* For each run: the event that it waits for. */
    int32_t *first_source; /* For each event and the end: where its runs begin in `sources`. */
    int32_t *sources;      /* An event's are in rising order. */
    int32_t *stage_of;     /* For each access. */
    int32_t *previous_use; /* For each access: the one before it to the same tensor. */
    int32_t *last_use;     /* For each tensor. */
    uint64_t *before;      /* [stages][words] */
    int64_t words;
    mw_array numbers, bits; /* The memory of all these. */
} mw_index;

/* The caller releases it, also after a failure. */
mw_status mw_index_build(const mw_image *image, mw_index *index);
void mw_index_release(mw_index *index);

/* The range of the events that the groups of `stage` wait for. */
static inline mw_range mw_index_events(const mw_index *index, int64_t stage)
{
    const mw_image_stage *record = &index->image.stages[stage];
    return (mw_range){index->event_of[record->first_run],
                      index->event_of[record->first_run + record->groups - 1] + 1};
}

/* True only if all of `earlier` ends before any of `later` begins. It can miss such a pair, as
 * where a stage waits for one that was added after it. */
static inline bool mw_index_precedes(const mw_index *index, int64_t earlier, int64_t later)
{
    return index->before[later * index->words + earlier / 64] >> (earlier % 64) & 1;
}

#endif
