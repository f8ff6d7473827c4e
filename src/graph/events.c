#include "graph/events.h"

#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

/* Why a stage waits for another: two accesses to one tensor, or, where both are null, an order. */
typedef struct hazard {
    int32_t stage;
    const mw_image_access *theirs, *ours;
} hazard;

/* The groups of a stage that a run waits for. */
typedef struct source {
    int64_t stage;
    mw_range groups;
} source;

typedef struct edge {
    int32_t run, event;
} edge;

/* An access in its tensor's chain, which leads backwards. Links are 1 more than an access's index.
 */
typedef struct use {
    int32_t stage, previous;
} use;

/* Where a chain ends: at the latest stage of all, and at the latest that writes. */
typedef struct last {
    int32_t any, writing;
} last;

typedef struct deriver {
    const mw_graph *graph;
    const mw_image_stage *stages;
    const mw_image_access *accesses;
    mw_wiring *wiring;
    mw_array hazards; /* Of the current stage. */
    mw_array sources; /* Of the current run. */
    mw_array earlier; /* The sources of the run before it. */
    mw_array edges;
    mw_array after; /* uint64 [stage][words]: the stages that end before any group of it begins. */
    int64_t words;
    mw_array uses;  /* For each access, a use. */
    mw_array lasts; /* For each tensor, its last. */
    int64_t next_order;
} deriver;

static uint64_t *after_of(const deriver *d, int64_t stage)
{
    return (uint64_t *)d->after.data + stage * d->words;
}

static bool follows(const deriver *d, int64_t stage, int64_t other)
{
    return after_of(d, stage)[other / 64] >> (other % 64) & 1;
}

/* Looks back to the last stage that wrote the tensor. It waited for those before it. */
static mw_status find_hazards_of(deriver *d, const mw_image_access *ours)
{
    const mw_image_tensor *tensor = mw_builder_tensor(d->graph, ours->tensor);
    bool writes = mw_access_writes(ours, tensor);
    if (!ours->tensor || !(writes || mw_access_reads(ours)))
        return MW_OK;
    const last *ends = (const last *)d->lasts.data + ours->tensor;
    const use *uses = d->uses.data;
    int32_t writer = ends->writing ? uses[ends->writing - 1].stage : 0;
    for (int32_t at = writes ? ends->any : ends->writing; at && uses[at - 1].stage >= writer;
         at = uses[at - 1].previous) {
        const mw_image_access *theirs = &d->accesses[at - 1];
        if (mw_access_writes(theirs, tensor) || (writes && mw_access_reads(theirs)))
            MW_TRY(mw_array_append(&d->hazards, &(hazard){uses[at - 1].stage, theirs, ours}, 1,
                                   sizeof(hazard)));
    }
    return MW_OK;
}

static void chain_uses(deriver *d, int32_t stage)
{
    const mw_image_stage *record = &d->stages[stage];
    for (int32_t i = record->first_access; i < record->first_access + record->accesses; i++) {
        const mw_image_access *access = &d->accesses[i];
        last *ends = (last *)d->lasts.data + access->tensor;
        ((use *)d->uses.data)[i] = (use){stage, ends->any};
        ends->any = i + 1;
        if (mw_access_writes(access, mw_builder_tensor(d->graph, access->tensor)))
            ends->writing = i + 1;
    }
}

static bool waits_for_all(const deriver *d, int32_t stage, const hazard *h)
{
    return !h->ours || h->ours->span == MW_ALL || h->theirs->span == MW_ALL ||
           d->stages[stage].groups == 1 || d->stages[h->stage].groups == 1 ||
           mw_builder_tensor(d->graph, h->ours->tensor)->parts == 1;
}

/* Finds the stage's hazards, and drops those that others imply. */
static mw_status find_hazards(deriver *d, int32_t stage)
{
    d->hazards.count = 0;
    for (int32_t i = 0; i < d->stages[stage].accesses; i++)
        MW_TRY(find_hazards_of(d, d->accesses + d->stages[stage].first_access + i));
    const mw_order *orders = d->graph->orders.data;
    for (; d->next_order < d->graph->orders.count && orders[d->next_order].after == stage;
         d->next_order++)
        MW_TRY(mw_array_append(&d->hazards, &(hazard){.stage = orders[d->next_order].before}, 1,
                               sizeof(hazard)));
    chain_uses(d, stage);

    hazard *hazards = d->hazards.data;
    uint64_t *after = after_of(d, stage);
    for (int64_t i = 0; i < d->hazards.count; i++)
        for (int64_t word = 0; word < d->words; word++)
            after[word] |= after_of(d, hazards[i].stage)[word];
    int64_t kept = 0;
    for (int64_t i = 0; i < d->hazards.count; i++)
        if (!follows(d, stage, hazards[i].stage))
            hazards[kept++] = hazards[i];
    d->hazards.count = kept;
    for (int64_t i = 0; i < kept; i++)
        if (waits_for_all(d, stage, &hazards[i]))
            after[hazards[i].stage / 64] |= (uint64_t)1 << (hazards[i].stage % 64);
    return MW_OK;
}

static mw_status add_source(deriver *d, source added)
{
    source *sources = d->sources.data;
    for (int64_t i = 0; i < d->sources.count; i++) {
        if (sources[i].stage != added.stage)
            continue;
        sources[i].groups.first = mw_min(sources[i].groups.first, added.groups.first);
        sources[i].groups.end = mw_max(sources[i].groups.end, added.groups.end);
        return MW_OK;
    }
    return mw_array_append(&d->sources, &added, 1, sizeof added);
}

static mw_status find_sources(deriver *d, int32_t stage, int32_t group)
{
    mw_array spare = d->earlier;
    d->earlier = d->sources;
    d->sources = spare;
    d->sources.count = 0;
    for (int64_t i = 0; i < d->hazards.count; i++) {
        const hazard *h = (const hazard *)d->hazards.data + i;
        mw_range groups = {0, d->stages[h->stage].groups};
        if (h->ours) {
            const mw_image_tensor *tensor = mw_builder_tensor(d->graph, h->ours->tensor);
            mw_range parts = mw_access_parts(h->ours, tensor, group, d->stages[stage].groups);
            groups = mw_access_groups(h->theirs, tensor, parts, groups.end);
        }
        MW_TRY(add_source(d, (source){h->stage, groups}));
    }
    return MW_OK;
}

static mw_status add_edge(deriver *d, int32_t run, int32_t event)
{
    if (d->edges.count == INT32_MAX)
        return mw_fail(MW_ERROR_ARGUMENT, "the graph has more than 2^31 dependencies");
    ((mw_image_event *)d->wiring->events.data)[event].threshold++;
    ((mw_image_run *)d->wiring->runs.data)[run].links++;
    return mw_array_append(&d->edges, &(edge){run, event}, 1, sizeof(edge));
}

/* Neighbouring groups that wait for the same share one event. */
static mw_status wire_run(deriver *d, int32_t stage, int32_t group)
{
    mw_array *events = &d->wiring->events;
    int32_t run = d->stages[stage].first_run + group;
    ((mw_image_run *)d->wiring->runs.data)[run].stage = stage;
    MW_TRY(find_sources(d, stage, group));
    size_t bytes = (size_t)d->sources.count * sizeof(source);
    if (group > 0 && (bytes == 0 || memcmp(d->sources.data, d->earlier.data, bytes) == 0)) {
        ((mw_image_event *)events->data)[events->count - 1].runs++;
        return MW_OK;
    }
    mw_image_event event = {.first_run = run, .runs = 1};
    MW_TRY(mw_array_append(events, &event, 1, sizeof event));
    for (int64_t i = 0; i < d->sources.count; i++) {
        const source *s = (const source *)d->sources.data + i;
        for (int64_t g = s->groups.first; g < s->groups.end; g++)
            MW_TRY(add_edge(d, d->stages[s->stage].first_run + (int32_t)g,
                            (int32_t)events->count - 1));
    }
    return MW_OK;
}

/* Runs that nothing waits for end the launch. Then the edges are sorted into links by run. */
static mw_status write_links(deriver *d)
{
    mw_image_run *runs = d->wiring->runs.data;
    int32_t total = 0;
    for (int32_t run = 0; run < d->wiring->runs.count; run++) {
        if (!runs[run].links)
            MW_TRY(add_edge(d, run, 0));
        runs[run].first_link = total;
        total += runs[run].links;
        runs[run].links = 0;
    }
    MW_TRY(mw_array_append(&d->wiring->links, NULL, total, sizeof(int32_t)));
    for (int64_t i = 0; i < d->edges.count; i++) {
        edge e = ((const edge *)d->edges.data)[i];
        ((int32_t *)d->wiring->links.data)[runs[e.run].first_link + runs[e.run].links++] = e.event;
    }
    return MW_OK;
}

static mw_status derive(deriver *d)
{
    int64_t stages = d->graph->stages.count;
    MW_TRY(mw_array_append(&d->after, NULL, stages * d->words, sizeof(uint64_t)));
    MW_TRY(mw_array_append(&d->uses, NULL, d->graph->accesses.count, sizeof(use)));
    MW_TRY(mw_array_append(&d->lasts, NULL, d->graph->tensors.count, sizeof(last)));
    MW_TRY(mw_array_append(&d->wiring->runs, NULL, d->graph->runs, sizeof(mw_image_run)));
    MW_TRY(mw_array_append(&d->wiring->events, NULL, 1, sizeof(mw_image_event)));
    for (int32_t stage = 0; stage < stages; stage++) {
        MW_TRY(find_hazards(d, stage));
        for (int32_t group = 0; group < d->stages[stage].groups; group++)
            MW_TRY(wire_run(d, stage, group));
    }
    return write_links(d);
}

mw_status mw_events_derive(const mw_graph *graph, mw_wiring *wiring)
{
    deriver d = {.graph = graph,
                 .stages = graph->stages.data,
                 .accesses = graph->accesses.data,
                 .wiring = wiring,
                 .words = mw_divide_up(graph->stages.count, 64)};
    mw_status status = derive(&d);
    free(d.hazards.data);
    free(d.sources.data);
    free(d.earlier.data);
    free(d.edges.data);
    free(d.after.data);
    free(d.uses.data);
    free(d.lasts.data);
    return status;
}
