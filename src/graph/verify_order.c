#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/sizes.h"
#include "graph/verify.h"

/* The image's links the other way round, and room to walk them. All arrays lie in `memory`. */
typedef struct walker {
    const mw_sections *image;
    int32_t *event_of;     /* For each run: the event that it waits for. */
    int32_t *first_source; /* For each event and the end: where its runs begin in `sources`. */
    int32_t *sources;
    int32_t *run_mark, *event_mark, *stack;
    mw_array memory;
} walker;

static const char *stage_name(const mw_sections *image, int64_t stage)
{
    return image->blob + image->stages[stage].name;
}

static mw_status invert_links(walker *w)
{
    const mw_sections *image = w->image;
    int64_t runs = image->image->runs.count;
    int64_t events = image->image->events.count;
    int64_t links = image->image->links.count;
    MW_TRY(mw_array_append(&w->memory, NULL, 2 * runs + 3 * events + links + 2, sizeof(int32_t)));
    w->event_of = w->memory.data;
    w->run_mark = w->event_of + runs;
    w->event_mark = w->run_mark + runs;
    w->stack = w->event_mark + events;
    w->first_source = w->stack + events;
    w->sources = w->first_source + events + 2;
    for (int32_t run = 0; run < runs; run++)
        for (int32_t i = 0; i < image->runs[run].links; i++)
            w->first_source[image->links[image->runs[run].first_link + i] + 2]++;
    for (int32_t event = 0; event < events; event++) {
        w->first_source[event + 2] += w->first_source[event + 1];
        for (int32_t i = 0; i < image->events[event].runs; i++)
            w->event_of[image->events[event].first_run + i] = event;
    }
    for (int32_t run = 0; run < runs; run++)
        for (int32_t i = 0; i < image->runs[run].links; i++)
            w->sources[w->first_source[image->links[image->runs[run].first_link + i] + 1]++] = run;
    return MW_OK;
}

static mw_status check_thresholds(const walker *w)
{
    const mw_sections *image = w->image;
    for (int32_t e = 0; e < image->image->events.count; e++) {
        const mw_image_event *event = &image->events[e];
        int32_t signals = w->first_source[e + 1] - w->first_source[e];
        if (event->threshold != signals)
            return mw_fail(MW_ERROR_ARGUMENT, "stage \"%s\" waits for %d signals, and gets %d",
                           e ? stage_name(image, image->runs[event->first_run].stage) : "(the end)",
                           event->threshold, signals);
    }
    return MW_OK;
}

/* Other ranks run the same sending stages, so what this rank sends is what it gets. */
static mw_status check_arrival(const mw_sections *image, int64_t waiting)
{
    int32_t number = image->accesses[image->stages[waiting].first_access].tensor;
    const mw_image_tensor *tensor = &image->tensors[number];
    int64_t signals = 0;
    for (int64_t s = 0; s < image->image->stages.count; s++) {
        const mw_image_stage *stage = &image->stages[s];
        const mw_image_access *access = image->accesses + stage->first_access;
        for (int32_t i = 0; i < stage->accesses; i++, access++) {
            if (access->tensor != number || access->mode != MW_SEND)
                continue;
            int64_t senders =
                access->span == MW_ALL ? stage->groups : mw_max(1, stage->groups / tensor->parts);
            signals = mw_plus(signals, mw_times(senders, stage->tiles));
        }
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
    int32_t first = w->event_of[record->first_run];
    int32_t last = w->event_of[record->first_run + record->groups - 1];
    for (int32_t i = w->first_source[first]; i < w->first_source[last + 1]; i++)
        if (!ended[image->runs[w->sources[i]].stage])
            return image->runs[w->sources[i]].stage;
    if (record->wait == MW_WAIT_ARRIVAL)
        for (int32_t other = 0; other < image->image->stages.count; other++)
            if (!ended[other] && mw_stage_sends(image, &image->stages[other],
                                                image->accesses[record->first_access].tensor))
                return other;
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

/* Gives every run that ends before `event` fires the mark event + 1. */
static void mark_ancestors(const walker *w, int32_t event)
{
    int32_t mark = event + 1;
    int64_t depth = 0;
    w->stack[depth++] = event;
    w->event_mark[event] = mark;
    while (depth) {
        int32_t at = w->stack[--depth];
        for (int32_t i = w->first_source[at]; i < w->first_source[at + 1]; i++) {
            int32_t before = w->event_of[w->sources[i]];
            w->run_mark[w->sources[i]] = mark;
            if (w->event_mark[before] != mark)
                w->stack[depth++] = before;
            w->event_mark[before] = mark;
        }
    }
}

static bool conflict(const mw_image_tensor *tensor, const mw_image_access *a,
                     const mw_image_access *b)
{
    return (mw_access_writes(a, tensor) && (mw_access_writes(b, tensor) || mw_access_reads(b))) ||
           (mw_access_reads(a) && mw_access_writes(b, tensor));
}

/* `ours` is an access of the runs that `event` makes ready, and its ancestors are marked. */
static mw_status check_access(const walker *w, int32_t event, const mw_image_access *ours)
{
    const mw_sections *image = w->image;
    const mw_image_event *record = &image->events[event];
    int32_t stage = image->runs[record->first_run].stage;
    int32_t first = record->first_run - image->stages[stage].first_run;
    const mw_image_tensor *tensor = &image->tensors[ours->tensor];
    int64_t groups = image->stages[stage].groups;
    mw_range parts = {mw_access_parts(ours, tensor, first, groups).first,
                      mw_access_parts(ours, tensor, first + record->runs - 1, groups).end};
    for (int32_t s = 0; s < stage; s++) {
        const mw_image_stage *earlier = &image->stages[s];
        const mw_image_access *theirs = image->accesses + earlier->first_access;
        for (int32_t i = 0; i < earlier->accesses; i++, theirs++) {
            if (theirs->tensor != ours->tensor || !conflict(tensor, ours, theirs))
                continue;
            mw_range others = mw_access_groups(theirs, tensor, parts, earlier->groups);
            for (int64_t g = others.first; g < others.end; g++)
                if (w->run_mark[earlier->first_run + g] != event + 1)
                    return mw_fail(MW_ERROR_ARGUMENT,
                                   "group %d of stage \"%s\" %s \"%s\", and is not ordered after "
                                   "group %" PRId64 " of stage \"%s\", which %s it",
                                   first, stage_name(image, stage),
                                   ours->mode == MW_READ ? "reads" : "writes",
                                   image->blob + tensor->name, g, stage_name(image, s),
                                   theirs->mode == MW_READ ? "reads" : "writes");
        }
    }
    return MW_OK;
}

static mw_status check_hazards(const walker *w)
{
    const mw_sections *image = w->image;
    mark_ancestors(w, 0);
    for (int32_t run = 0; run < image->image->runs.count; run++)
        if (w->run_mark[run] != 1)
            return mw_fail(MW_ERROR_ARGUMENT, "the launch can end before stage \"%s\" has",
                           stage_name(image, image->runs[run].stage));
    for (int32_t event = 1; event < image->image->events.count; event++) {
        mark_ancestors(w, event);
        const mw_image_stage *stage =
            &image->stages[image->runs[image->events[event].first_run].stage];
        const mw_image_access *access = image->accesses + stage->first_access;
        for (int32_t i = 0; i < stage->accesses; i++, access++)
            if (access->tensor)
                MW_TRY(check_access(w, event, access));
    }
    return MW_OK;
}

static mw_status verify(walker *w)
{
    MW_TRY(invert_links(w));
    MW_TRY(check_thresholds(w));
    for (int64_t stage = 0; stage < w->image->image->stages.count; stage++)
        if (w->image->stages[stage].wait == MW_WAIT_ARRIVAL)
            MW_TRY(check_arrival(w->image, stage));
    MW_TRY(check_cycles(w));
    return check_hazards(w);
}

mw_status mw_verify_order(const mw_sections *image)
{
    walker w = {.image = image};
    mw_status status = verify(&w);
    free(w.memory.data);
    return status;
}
