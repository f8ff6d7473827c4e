#include "graph/index.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"

/* How the stage at hand waits for another. */
typedef struct tally {
    int32_t for_stage; /* 1 more than the stage at hand, or the rest is stale. */
    int32_t events;    /* That wait for some of its runs. */
    int32_t full_events;
    int32_t runs; /* That some event waits for. */
} tally;

typedef struct analysis {
    mw_index *index;
    uint64_t *over; /* Like `before`: the stages that are over when a stage is. */
    tally *tallies;
    int32_t *seen; /* For each run, like `for_stage`. */
    int32_t *sources;
    int32_t source_count;
} analysis;

static void invert_links(mw_index *index)
{
    const mw_sections *image = &index->image;
    for (int32_t run = 0; run < image->image->runs.count; run++)
        for (int32_t i = 0; i < image->runs[run].links; i++)
            index->first_source[image->links[image->runs[run].first_link + i] + 2]++;
    for (int32_t event = 0; event < image->image->events.count; event++) {
        index->first_source[event + 2] += index->first_source[event + 1];
        for (int32_t i = 0; i < image->events[event].runs; i++)
            index->event_of[image->events[event].first_run + i] = event;
    }
    for (int32_t run = 0; run < image->image->runs.count; run++) {
        const int32_t *links = image->links + image->runs[run].first_link;
        for (int32_t i = 0; i < image->runs[run].links; i++)
            index->sources[index->first_source[links[i] + 1]++] = run;
    }
}

static void chain_uses(mw_index *index)
{
    const mw_sections *image = &index->image;
    for (int64_t tensor = 0; tensor < image->image->tensors.count; tensor++)
        index->last_use[tensor] = MW_NO_USE;
    for (int32_t s = 0; s < image->image->stages.count; s++) {
        const mw_image_stage *stage = &image->stages[s];
        for (int32_t i = stage->first_access; i < stage->first_access + stage->accesses; i++) {
            index->stage_of[i] = s;
            index->previous_use[i] = index->last_use[image->accesses[i].tensor];
            index->last_use[image->accesses[i].tensor] = i;
        }
    }
}

static void tally_event(analysis *a, int32_t stage, int64_t event)
{
    const mw_index *index = a->index;
    const int32_t *at = index->sources + index->first_source[event];
    const int32_t *end = index->sources + index->first_source[event + 1];
    while (at < end) {
        int32_t source = index->image.runs[*at].stage;
        tally *t = &a->tallies[source];
        if (t->for_stage != stage + 1) {
            *t = (tally){.for_stage = stage + 1};
            a->sources[a->source_count++] = source;
        }
        const int32_t *first = at;
        for (; at < end && index->image.runs[*at].stage == source; at++) {
            t->runs += a->seen[*at] != stage + 1;
            a->seen[*at] = stage + 1;
        }
        t->events++;
        t->full_events += at - first == index->image.stages[source].groups;
    }
}

static void analyse_stage(analysis *a, int32_t stage)
{
    const mw_index *index = a->index;
    mw_range events = mw_index_events(index, stage);
    a->source_count = 0;
    for (int64_t event = events.first; event < events.end; event++)
        tally_event(a, stage, event);

    uint64_t *before = index->before + stage * index->words;
    uint64_t *over = a->over + stage * index->words;
    for (int32_t i = 0; i < a->source_count; i++) {
        int32_t source = a->sources[i];
        const tally *t = &a->tallies[source];
        const uint64_t *begun = index->before + source * index->words;
        const uint64_t *ended = a->over + source * index->words;
        const uint64_t *for_all = t->full_events == events.end - events.first ? ended : begun;
        const uint64_t *for_some = t->runs == index->image.stages[source].groups ? ended : begun;
        for (int64_t word = 0; source < stage && word <= source / 64; word++) {
            before[word] |= t->events == events.end - events.first ? for_all[word] : 0;
            over[word] |= for_some[word];
        }
    }
    over[stage / 64] |= (uint64_t)1 << (stage % 64);
}

mw_status mw_index_build(const mw_image *image, mw_index *index)
{
    const int64_t stages = image->stages.count;
    *index = (mw_index){.image = mw_image_sections(image), .words = mw_divide_up(stages, 64)};
    analysis a = {.index = index};
    int32_t *tallies = NULL;
    const struct {
        int32_t **array;
        int64_t count;
    } arrays[] = {{&index->event_of, image->runs.count},
                  {&index->first_source, image->events.count + 2},
                  {&index->sources, image->links.count},
                  {&index->stage_of, image->accesses.count},
                  {&index->previous_use, image->accesses.count},
                  {&index->last_use, image->tensors.count},
                  {&tallies, stages * (int64_t)(sizeof(tally) / sizeof(int32_t))},
                  {&a.seen, image->runs.count},
                  {&a.sources, stages}};
    int64_t total = 0;
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        total += arrays[i].count;
    MW_TRY(mw_array_append(&index->numbers, NULL, total, sizeof(int32_t)));
    MW_TRY(mw_array_append(&index->bits, NULL, 2 * stages * index->words + 1, sizeof(uint64_t)));
    int32_t *next = index->numbers.data;
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; next += arrays[i++].count)
        *arrays[i].array = next;
    index->before = index->bits.data;
    a.over = index->before + stages * index->words;
    a.tallies = (tally *)tallies;

    invert_links(index);
    chain_uses(index);
    for (int32_t stage = 0; stage < stages; stage++)
        analyse_stage(&a, stage);
    return MW_OK;
}

void mw_index_release(mw_index *index)
{
    free(index->numbers.data);
    free(index->bits.data);
}
