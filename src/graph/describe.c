/* An image's plan, as text and as a drawing. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "graph/index.h"

typedef struct writer {
    FILE *out;
    mw_sections image;
    const mw_index *index;
    mw_plan_format format;
} writer;

static const char *const class_names[] = {"vector", "matrix", "communication"};

/* A user's name stays text: it cannot end a label or steer a terminal. */
static void write_name(const writer *w, int32_t offset)
{
    bool is_label = w->format == MW_PLAN_GRAPHVIZ;
    for (const unsigned char *at = (const unsigned char *)w->image.blob + offset; *at; at++) {
        if (*at < ' ' || *at == 0x7f)
            fprintf(w->out, "%s\\x%02x", is_label ? "\\" : "", *at);
        else if (is_label && strchr("\"\\&", *at))
            fprintf(w->out, *at == '&' ? "%camp;" : "\\%c", *at);
        else
            fputc(*at, w->out);
    }
}

static void write_rows(const writer *w, const mw_image_tensor *tensor)
{
    if (tensor->rows) {
        fprintf(w->out, "%" PRId64, tensor->rows);
    } else if (tensor->capacity) {
        fputs("capacity of ", w->out);
        write_name(w, tensor->capacity);
    } else if (tensor->like) {
        if (tensor->factor > 1)
            fprintf(w->out, "%" PRId64 " * ", tensor->factor);
        fputs("rows of ", w->out);
        write_name(w, w->image.tensors[tensor->like].name);
    } else {
        fputs("any", w->out);
    }
}

static void write_tensor(const writer *w, const mw_image_tensor *tensor)
{
    static const char *const roles[] = {"scratch", "input",  "output",
                                        "saved",   "weight", "gradient"};
    fputs("  ", w->out);
    write_name(w, tensor->name);
    fprintf(w->out, ": %s%s%s, %s [", tensor->optional ? "optional " : "",
            tensor->symmetric ? "symmetric " : "", roles[tensor->role],
            tensor->dtype == MW_ANY_DTYPE ? "any dtype" : mw_dtype_name((mw_dtype)tensor->dtype));
    if (tensor->experts)
        fprintf(w->out, "%" PRId64 ", ", mw_tensor_matrices(w->image.image, tensor));
    write_rows(w, tensor);
    if (tensor->columns)
        fprintf(w->out, ", %" PRId64 "]", tensor->columns);
    else
        fputs(", any]", w->out);
    if (tensor->parts > 1)
        fprintf(w->out, " in %" PRId64 " parts", tensor->parts);
    if (tensor->bounds) {
        fputs(" cut at ", w->out);
        write_name(w, w->image.tensors[tensor->bounds].name);
    }
    if (tensor != &w->image.tensors[tensor->slot]) {
        fputs(", in the memory of ", w->out);
        write_name(w, w->image.tensors[tensor->slot].name);
    }
    fputc('\n', w->out);
}

static void write_tasks(const writer *w, const mw_image_stage *stage)
{
    fprintf(w->out, "%d group%s", stage->groups, stage->groups == 1 ? "" : "s");
    if (stage->tile_table) {
        fputs(", tiles from ", w->out);
        write_name(w, w->image.tensors[stage->tile_table].name);
    } else if (stage->is_cut) {
        fputs(", cut when ready", w->out);
    } else if (stage->tiles) {
        fprintf(w->out, " of %" PRId64 " tile%s", stage->tiles, stage->tiles == 1 ? "" : "s");
    }
}

static void write_accesses(const writer *w, const mw_image_stage *stage, mw_access_mode mode)
{
    static const char *const verbs[] = {"reads", "writes", "updates", "sends"};
    const mw_image_access *access = w->image.accesses + stage->first_access;
    int32_t last = 0;
    for (int32_t i = 0; i < stage->accesses; i++, access++) {
        if (access->mode != (int32_t)mode || !access->tensor || access->implied ||
            access->tensor == last)
            continue;
        if (last)
            fputs(", ", w->out);
        else
            fprintf(w->out, "    %s ", verbs[mode]);
        last = access->tensor;
        write_name(w, w->image.tensors[last].name);
        if (access->span == MW_OWN && stage->groups > 1)
            fputs(" (own)", w->out);
    }
    if (last)
        fputc('\n', w->out);
}

/* Finds the first stage after `*from` that `to` waits for. Returns the pairs of a group of each of
 * which one waits for the other, or 0 if there is no such stage. */
static int64_t next_source(const writer *w, int64_t to, int64_t *from)
{
    const mw_index *index = w->index;
    mw_range events = mw_index_events(index, to);
    int64_t found = INT64_MAX;
    int64_t pairs = 0;
    for (int64_t event = events.first; event < events.end; event++) {
        for (int32_t i = index->first_source[event]; i < index->first_source[event + 1]; i++) {
            int32_t stage = w->image.runs[index->sources[i]].stage;
            if (stage <= *from || stage > found)
                continue;
            pairs = (stage == found ? pairs : 0) + w->image.events[event].runs;
            found = stage;
        }
    }
    *from = found;
    return pairs;
}

static void write_dependencies(const writer *w, int64_t stage)
{
    const mw_image_stage *to = &w->image.stages[stage];
    for (int64_t s = -1, pairs = 0; (pairs = next_source(w, stage, &s));) {
        const mw_image_stage *from = &w->image.stages[s];
        if (w->format == MW_PLAN_GRAPHVIZ) {
            fprintf(w->out, "  s%" PRId64 " -> s%" PRId64 " [label=\" ", s, stage);
        } else {
            fputs("    after ", w->out);
            write_name(w, from->name);
            fputs(", ", w->out);
        }
        fprintf(w->out, "%" PRId64 ":%" PRId64 "%s\n", pairs / to->groups, pairs / from->groups,
                w->format == MW_PLAN_GRAPHVIZ ? "\"];" : "");
    }
}

static void write_events(const writer *w, int32_t stage)
{
    mw_range range = mw_index_events(w->index, stage);
    int64_t events = range.end - range.first;
    int32_t threshold = w->image.events[range.end - 1].threshold;
    if (threshold)
        fprintf(w->out, "    waits on %" PRId64 " event%s with threshold %d%s\n", events,
                events == 1 ? "" : "s", threshold,
                w->image.stages[stage].wait ? ", and for other ranks' signals" : "");
    else
        fputs("    is ready at the start\n", w->out);
}

static void write_text(const writer *w)
{
    const mw_image *image = w->image.image;
    write_name(w, image->name);
    fprintf(w->out,
            ": %d rank%s, %" PRId64 " stages, %" PRId64 " groups, %" PRId64 " events, %" PRId64
            " bytes\n\ntensors\n",
            image->ranks, image->ranks == 1 ? "" : "s", image->stages.count, image->runs.count,
            image->events.count, image->bytes);
    for (int64_t t = 1; t < image->tensors.count; t++)
        write_tensor(w, &w->image.tensors[t]);
    fputs("\nstages\n", w->out);
    for (int32_t s = 0; s < image->stages.count; s++) {
        const mw_image_stage *stage = &w->image.stages[s];
        fputs("  ", w->out);
        write_name(w, stage->name);
        fprintf(w->out, ": %s%s%s", stage->background ? "background " : "",
                class_names[stage->task_class], stage->task ? " task " : "");
        write_name(w, stage->task);
        fputs(", ", w->out);
        write_tasks(w, stage);
        fputc('\n', w->out);
        for (int mode = MW_READ; mode <= MW_SEND; mode++)
            write_accesses(w, stage, (mw_access_mode)mode);
        write_events(w, s);
        write_dependencies(w, s);
    }
}

/* A dashed arrow is what the same stage of other ranks sends to this one. */
static void draw_transfers(const writer *w, int64_t stage)
{
    static const char arrow[] = "  s%" PRId64 " -> s%" PRId64 " [style=dashed];\n";
    const mw_image_stage *to = &w->image.stages[stage];
    if (to->wait == MW_WAIT_HEADERS)
        fprintf(w->out, arrow, stage - 1, stage);
    for (int32_t use = to->first_access; to->wait == MW_WAIT_ARRIVAL && use != MW_NO_USE;
         use = w->index->previous_use[use])
        if (w->image.accesses[use].mode == MW_SEND)
            fprintf(w->out, arrow, (int64_t)w->index->stage_of[use], stage);
}

static void write_graphviz(const writer *w)
{
    static const char *const colours[] = {"#d9ead3", "#cfe2f3", "#fce5cd"};
    fputs("digraph {\n  labelloc=t;\n  label=\"", w->out);
    write_name(w, w->image.image->name);
    fputs("\";\n  node [shape=box, style=\"rounded,filled\"];\n", w->out);
    for (int64_t s = 0; s < w->image.image->stages.count; s++) {
        const mw_image_stage *stage = &w->image.stages[s];
        fprintf(w->out, "  s%" PRId64 " [fillcolor=\"%s\", label=\"", s,
                colours[stage->task_class]);
        write_name(w, stage->name);
        fputs("\\n", w->out);
        write_tasks(w, stage);
        fputs("\"];\n", w->out);
        write_dependencies(w, s);
        draw_transfers(w, s);
    }
    fputs("}\n", w->out);
}

static mw_status describe(const mw_index *index, mw_plan_format format, char *text, size_t room,
                          size_t *needed)
{
    char *whole = NULL;
    size_t length = 0;
    writer w = {open_memstream(&whole, &length), index->image, index, format};
    if (!w.out)
        return mw_fail_errno("cannot describe an image");
    (format == MW_PLAN_TEXT ? write_text : write_graphviz)(&w);
    bool failed = ferror(w.out);
    failed |= fclose(w.out) != 0 || !whole;
    if (!failed && room)
        snprintf(text, room, "%s", whole);
    if (needed)
        *needed = length + 1;
    free(whole);
    return failed ? mw_fail(MW_ERROR_MEMORY, "out of memory for an image's description") : MW_OK;
}

mw_status mw_image_describe(const mw_image *image, mw_plan_format format, char *text, size_t room,
                            size_t *needed)
{
    if (!image || (room && !text) || (unsigned)format > MW_PLAN_GRAPHVIZ)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "mw_image_describe needs an image, a known format and a place for the text");
    mw_index index;
    mw_status status = mw_index_build(image, &index);
    if (status == MW_OK)
        status = describe(&index, format, text, room, needed);
    mw_index_release(&index);
    return status;
}
