#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/sizes.h"
#include "graph/planner.h"
#include "graph/verify.h"

/* Room to walk an image's links backwards. All arrays lie in `memory`. */
typedef struct walker {
    const mw_sections *image;
    const mw_index *index;
    int32_t *run_mark, *event_mark, *stack;
    int32_t *last_write; /* For each tensor: its last access so far that writes, plus 1. */
    int32_t *tenant;     /* For each slot: its last tensor so far. */
    int32_t mark;
    mw_array memory;
} walker;

static const char *stage_name(const mw_sections *image, int64_t stage)
{
    return image->blob + image->stages[stage].name;
}

static mw_status make_room(walker *w)
{
    const mw_image *image = w->image->image;
    int64_t count = image->runs.count + 2 * (image->events.count + image->tensors.count);
    MW_TRY(mw_array_append(&w->memory, NULL, count, sizeof(int32_t)));
    w->run_mark = w->memory.data;
    w->event_mark = w->run_mark + image->runs.count;
    w->stack = w->event_mark + image->events.count;
    w->last_write = w->stack + image->events.count;
    w->tenant = w->last_write + image->tensors.count;
    return MW_OK;
}

static mw_status check_thresholds(const walker *w)
{
    const mw_sections *image = w->image;
    for (int32_t e = 0; e < image->image->events.count; e++) {
        const mw_image_event *event = &image->events[e];
        int32_t signals = w->index->first_source[e + 1] - w->index->first_source[e];
        if (event->threshold != signals)
            return mw_fail(MW_ERROR_ARGUMENT, "stage \"%s\" waits for %d signals, and gets %d",
                           e ? stage_name(image, image->runs[event->first_run].stage) : "(the end)",
                           event->threshold, signals);
    }
    return MW_OK;
}

/* Other ranks run the same sending stages, so what this rank sends is what it gets. */
static mw_status check_arrival(const mw_index *index, int64_t waiting)
{
    const mw_sections *image = &index->image;
    int32_t number = image->accesses[image->stages[waiting].first_access].tensor;
    const mw_image_tensor *tensor = &image->tensors[number];
    int64_t signals = 0;
    for (int32_t use = index->last_use[number]; use != MW_NO_USE; use = index->previous_use[use]) {
        const mw_image_stage *stage = &image->stages[index->stage_of[use]];
        const mw_image_access *access = &image->accesses[use];
        int64_t senders =
            access->span == MW_ALL ? stage->groups : mw_max(1, stage->groups / tensor->parts);
        if (tensor->gathered ? mw_access_signals(access, tensor) : access->mode == MW_SEND)
            signals = mw_plus(signals, mw_times(senders, stage->tiles));
    }
    if (tensor->expected ? signals == 0 : signals != tensor->sends)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "stage \"%s\" waits for %d signals from each rank, and gets %" PRId64,
                       stage_name(image, waiting), tensor->expected ? 1 : tensor->sends, signals);
    return MW_OK;
}

/* A stage that `stage` waits for, here or on another rank, and that has not ended; or -1. */
static int32_t find_blocker(const walker *w, int32_t stage, const int32_t *ended)
{
    const mw_sections *image = w->image;
    const mw_image_stage *record = &image->stages[stage];
    int32_t first = w->index->event_of[record->first_run];
    int32_t last = w->index->event_of[record->first_run + record->groups - 1];
    for (int32_t i = w->index->first_source[first]; i < w->index->first_source[last + 1]; i++)
        if (!ended[image->runs[w->index->sources[i]].stage])
            return image->runs[w->index->sources[i]].stage;
    if (record->wait != MW_WAIT_ARRIVAL)
        return -1;
    for (int32_t use = w->index->last_use[image->accesses[record->first_access].tensor];
         use != MW_NO_USE; use = w->index->previous_use[use])
        if (image->accesses[use].mode == MW_SEND && !ended[w->index->stage_of[use]])
            return w->index->stage_of[use];
    return -1;
}

static mw_status name_cycle(const walker *w, int32_t stage, const int32_t *ended)
{
    /* Any walk of this length has entered the cycle. */
    for (int64_t i = 0; i < w->image->image->stages.count; i++)
        stage = find_blocker(w, stage, ended);
    char text[MW_MESSAGE_BYTES] = "";
    int32_t at = stage;
    do {
        at = find_blocker(w, at, ended);
        size_t used = strlen(text);
        snprintf(text + used, sizeof text - used, "%s waits for \"%s\"", used ? ", which" : "",
                 stage_name(w->image, at));
    } while (at != stage);
    return mw_fail(MW_ERROR_ARGUMENT, "there is a cycle: stage \"%s\"%s",
                   stage_name(w->image, stage), text);
}

static mw_status check_cycles(const walker *w)
{
    int64_t stages = w->image->image->stages.count;
    int32_t *ended = w->run_mark;
    int32_t stuck = -1;
    for (bool moved = true; moved;) {
        moved = false;
        stuck = -1;
        for (int32_t stage = 0; stage < stages; stage++) {
            if (ended[stage])
                continue;
            ended[stage] = find_blocker(w, stage, ended) < 0;
            moved |= ended[stage];
            stuck = ended[stage] ? stuck : stage;
        }
    }
    if (stuck >= 0)
        return name_cycle(w, stuck, ended);
    memset(ended, 0, (size_t)stages * sizeof *ended);
    return MW_OK;
}

/* Gives a new mark to the runs that end before `event` fires, by way of runs from `floor` on. */
static void mark_ancestors(walker *w, int32_t event, int32_t floor)
{
    const mw_index *index = w->index;
    int64_t height = 0;
    w->stack[height++] = event;
    w->event_mark[event] = ++w->mark;
    while (height) {
        int32_t at = w->stack[--height];
        for (int32_t i = index->first_source[at + 1];
             i-- > index->first_source[at] && index->sources[i] >= floor;) {
            int32_t before = index->event_of[index->sources[i]];
            w->run_mark[index->sources[i]] = w->mark;
            if (w->event_mark[before] != w->mark)
                w->stack[height++] = before;
            w->event_mark[before] = w->mark;
        }
    }
}

/* The first of those groups of `stage` that is not marked, or -1. */
static int64_t find_unmarked(const walker *w, const mw_image_stage *stage, mw_range groups)
{
    for (int64_t group = groups.first; group < groups.end; group++)
        if (w->run_mark[stage->first_run + group] != w->mark)
            return group;
    return -1;
}

static bool conflict(const mw_image_tensor *tensor, const mw_image_access *a,
                     const mw_image_access *b)
{
    return (mw_access_writes(a, tensor) && (mw_access_writes(b, tensor) || mw_access_reads(b))) ||
           (mw_access_reads(a) && mw_access_writes(b, tensor));
}

/* Whether the runs that `event` makes ready come after what an earlier access does to their parts.
 */
static mw_status check_pair(walker *w, int32_t event, int32_t use, int32_t earlier_use)
{
    const mw_sections *image = w->image;
    const mw_image_access *ours = &image->accesses[use];
    const mw_image_access *theirs = &image->accesses[earlier_use];
    const mw_image_stage *stage = &image->stages[w->index->stage_of[use]];
    const mw_image_stage *earlier = &image->stages[w->index->stage_of[earlier_use]];
    const mw_image_tensor *tensor = &image->tensors[ours->tensor];
    int32_t first = image->events[event].first_run - stage->first_run;
    int32_t last = first + image->events[event].runs - 1;
    mw_range parts = {mw_access_parts(ours, tensor, first, stage->groups).first,
                      mw_access_parts(ours, tensor, last, stage->groups).end};
    mw_range others = mw_access_groups(theirs, tensor, parts, earlier->groups);

    /* A path leads through earlier stages only where an order points backwards. */
    mark_ancestors(w, event, earlier->first_run);
    if (find_unmarked(w, earlier, others) >= 0)
        mark_ancestors(w, event, 0);
    int64_t group = find_unmarked(w, earlier, others);
    if (group < 0)
        return MW_OK;
    return mw_fail(MW_ERROR_ARGUMENT,
                   "group %d of stage \"%s\" %s \"%s\", and is not ordered after group %" PRId64
                   " of stage \"%s\", which %s it",
                   first, image->blob + stage->name, ours->mode == MW_READ ? "reads" : "writes",
                   image->blob + tensor->name, group, image->blob + earlier->name,
                   theirs->mode == MW_READ ? "reads" : "writes");
}

/* It looks back to the last stage that wrote the tensor, which was checked against those before. */
static mw_status check_access(walker *w, int32_t use)
{
    const mw_index *index = w->index;
    const mw_image_access *ours = &w->image->accesses[use];
    const mw_image_tensor *tensor = &w->image->tensors[ours->tensor];
    int32_t stage = index->stage_of[use];
    int32_t write = w->last_write[ours->tensor] - 1;
    int32_t writer = write == MW_NO_USE ? 0 : index->stage_of[write];
    mw_range events = mw_index_events(index, stage);
    for (int32_t at = mw_access_writes(ours, tensor) ? use : write;
         at != MW_NO_USE && index->stage_of[at] >= writer; at = index->previous_use[at]) {
        if (index->stage_of[at] == stage || !conflict(tensor, ours, &w->image->accesses[at]) ||
            mw_index_precedes(index, index->stage_of[at], stage))
            continue;
        for (int64_t event = events.first; event < events.end; event++)
            MW_TRY(check_pair(w, (int32_t)event, use, at));
    }
    return MW_OK;
}

static mw_status check_hazards(walker *w)
{
    const mw_sections *image = w->image;
    mark_ancestors(w, 0, 0);
    for (int64_t s = 0; s < image->image->stages.count; s++)
        if (find_unmarked(w, &image->stages[s], (mw_range){0, image->stages[s].groups}) >= 0)
            return mw_fail(MW_ERROR_ARGUMENT, "the launch can end before stage \"%s\" has",
                           stage_name(image, s));
    for (int64_t s = 0; s < image->image->stages.count; s++) {
        int32_t first = image->stages[s].first_access;
        int32_t end = first + image->stages[s].accesses;
        for (int32_t use = first; use < end; use++)
            if (image->accesses[use].tensor)
                MW_TRY(check_access(w, use));
        for (int32_t use = first; use < end; use++) {
            const mw_image_access *access = &image->accesses[use];
            if (mw_access_writes(access, &image->tensors[access->tensor]))
                w->last_write[access->tensor] = use + 1;
        }
    }
    return MW_OK;
}

static mw_status check_slots(const walker *w)
{
    const mw_sections *image = w->image;
    for (int64_t use = 0; use < image->image->accesses.count; use++) {
        mw_tensor number = image->accesses[use].tensor;
        int32_t *tenant = &w->tenant[image->tensors[number].slot];
        if (w->index->previous_use[use] != MW_NO_USE)
            continue;
        if (*tenant && !mw_may_follow(w->index, *tenant, number))
            return mw_fail(MW_ERROR_ARGUMENT,
                           "stage \"%s\" may use \"%s\" while \"%s\" still lies in its memory",
                           stage_name(image, w->index->stage_of[use]),
                           image->blob + image->tensors[number].name,
                           image->blob + image->tensors[*tenant].name);
        *tenant = number;
    }
    return MW_OK;
}

static mw_status verify(walker *w)
{
    MW_TRY(make_room(w));
    MW_TRY(check_thresholds(w));
    for (int64_t stage = 0; stage < w->image->image->stages.count; stage++)
        if (w->image->stages[stage].wait == MW_WAIT_ARRIVAL)
            MW_TRY(check_arrival(w->index, stage));
    MW_TRY(check_cycles(w));
    MW_TRY(check_hazards(w));
    return check_slots(w);
}

mw_status mw_verify_order(const mw_index *index)
{
    walker w = {.image = &index->image, .index = index};
    mw_status status = verify(&w);
    free(w.memory.data);
    return status;
}
