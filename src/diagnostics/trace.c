/* A window as Chrome trace JSON. A rank is a process, with a track for its launches and for what
 * lands in them, and one for each worker. docs/diagnostics.md describes the events. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "diagnostics/files.h"
#include "diagnostics/profiler.h"
#include "diagnostics/text.h"

enum {
    TRACE_VERSION = 1,
    TRACKS_A_LANE = 10000 /* More than a launch has workers. */
};

typedef struct writer {
    FILE *file;
    const mw_session *session;
    const mw_window *window;
    int rank;
    const mw_profiled_launch *launch;
} writer;

/* Viewers take process and thread 0 for the idle task, so both are counted from 1. */
static void open_event(const writer *w, char phase, const char *name, int lane, int worker)
{
    fprintf(w->file, ",\n{\"ph\":\"%c\",\"pid\":%" PRId64 ",\"tid\":%d", phase,
            (int64_t)w->rank + 1, lane * TRACKS_A_LANE + worker + 2);
    mw_json_field(w->file, "name", name);
}

static void write_time(const writer *w, const char *key, int64_t nanoseconds)
{
    fprintf(w->file, ",\"%s\":%" PRId64 ".%03d", key, nanoseconds / 1000,
            (int)(nanoseconds % 1000));
}

/* Leaves its arguments open. Worker -1 is the track of the launches. */
static void open_slice(const writer *w, const char *category, const char *name, int worker,
                       int64_t began, int64_t ended)
{
    open_event(w, 'X', name, w->launch->lane, worker);
    write_time(w, "ts", began - w->session->began);
    write_time(w, "dur", ended - began);
    fprintf(w->file,
            ",\"cat\":\"%s\",\"args\":{\"invocation\":%" PRId64 ",\"step\":%" PRId64
            ",\"direction\":\"%s\"",
            category, w->launch->invocation, w->launch->step, w->launch->prepared->direction);
}

static const char *stage_name(const writer *w, const mw_record *record)
{
    const mw_prepared *prepared = w->launch->prepared;
    return mw_prepared_text(prepared, mw_prepared_stage(prepared, record->run)->name);
}

static void close_slice(const writer *w, const mw_record *record)
{
    char text[MW_OWNER_BYTES];
    const char *owner = mw_prepared_owner(w->launch->prepared, record->run, text);
    mw_json_field(w->file, "stage", stage_name(w, record));
    if (owner)
        mw_json_field(w->file, "owner", owner);
    fprintf(w->file, ",\"task\":%d,\"tile\":%" PRId64 "}}", record->run, record->tile);
}

static void write_task(const writer *w, const mw_record *task)
{
    static const char *const classes[] = {"vector", "matrix", "communication"};
    open_slice(w, "wait", "wait", task->worker, task->waited, task->began);
    close_slice(w, task);
    open_slice(w, "compute", stage_name(w, task), task->worker, task->began, task->ended);
    fprintf(w->file, ",\"class\":\"%s\",\"flops\":%.17g,\"after\":%d",
            classes[mw_prepared_stage(w->launch->prepared, task->run)->task_class],
            isfinite(task->flops) ? task->flops : 0, task->after);
    mw_json_field(w->file, "type",
                  mw_prepared_text(w->launch->prepared,
                                   mw_prepared_stage(w->launch->prepared, task->run)->task));
    if (task->bytes > 0 && isfinite(task->bytes))
        fprintf(w->file, ",\"bytes\":%.17g", task->bytes);
    close_slice(w, task);
    open_slice(w, "signal", "signal", task->worker, task->ended, task->signalled);
    close_slice(w, task);
}

static const char *tensor_name(const writer *w, const mw_transfer *transfer)
{
    const mw_prepared *prepared = w->launch->prepared;
    return transfer->tensor
               ? mw_prepared_text(prepared, prepared->image.tensors[transfer->tensor].name)
               : "headers";
}

/* A landing is a moment, so that its track nests. It has a length only for arrows to bind to. */
static void write_transfer(const writer *w, const mw_record *record)
{
    const mw_transfer *transfer = &record->transfer;
    if (record->kind == MW_RECORD_PUT) {
        open_slice(w, "put", "put", record->worker, record->began, record->ended);
        fprintf(w->file, ",\"bytes\":%" PRId64, transfer->bytes);
    } else {
        open_slice(w, "landing", "landing", -1, record->ended, record->ended + 1);
        write_time(w, "waited", record->ended - record->began);
        fprintf(w->file, ",\"after\":%d", record->after);
    }
    mw_json_field(w->file, "tensor", tensor_name(w, transfer));
    fprintf(w->file, ",\"signal\":%d,\"peer\":%d,\"count\":%" PRId64, transfer->signal,
            transfer->peer, transfer->count);
    close_slice(w, record);
}

/* One end of an arrow. Both ranks derive its id from what they know alike. */
typedef struct arrow_end {
    uint64_t id;
    const mw_record *record;
} arrow_end;

static uint64_t arrow_id(const writer *w, const mw_record *record)
{
    const mw_transfer *transfer = &record->transfer;
    int us = w->launch->prepared->rank;
    bool sends = record->kind == MW_RECORD_PUT;
    int32_t route[] = {
        transfer->tensor ? w->launch->prepared->image.tensors[transfer->tensor].first_signal : -1,
        transfer->signal, sends ? us : transfer->peer, sends ? transfer->peer : us};
    uint64_t id = w->launch->identity;
    for (size_t i = 0; i < sizeof route / sizeof *route; i++)
        id = mw_hash_number(id, route[i]);
    /* JSON's numbers are exact up to 53 bits. */
    return id >> 11;
}

/* Of the ends with one id, the one that completes the transfer comes first. */
static int compare_ends(const void *left, const void *right)
{
    const arrow_end *a = left;
    const arrow_end *b = right;
    if (a->id != b->id)
        return a->id < b->id ? -1 : 1;
    int64_t lead = a->record->kind == MW_RECORD_PUT
                       ? a->record->began - b->record->began
                       : a->record->transfer.count - b->record->transfer.count;
    return (lead < 0) - (lead > 0);
}

/* An arrow for each signal and pair of ranks: from the last put, to the landing that needs it. */
static void write_arrows(const writer *w, const mw_record *records)
{
    arrow_end *ends = calloc((size_t)w->launch->records, sizeof *ends);
    size_t count = 0;
    if (!ends)
        return;
    for (const mw_record *record = records; record < records + w->launch->records; record++)
        if (record->kind != MW_RECORD_TASK && record->transfer.count)
            ends[count++] = (arrow_end){arrow_id(w, record), record};
    qsort(ends, count, sizeof *ends, compare_ends);
    for (size_t i = 0; i < count; i++) {
        const mw_record *record = ends[i].record;
        bool sends = record->kind == MW_RECORD_PUT;
        if (i && ends[i].id == ends[i - 1].id)
            continue;
        open_event(w, sends ? 's' : 'f', tensor_name(w, &record->transfer), w->launch->lane,
                   sends ? record->worker : -1);
        write_time(w, "ts", (sends ? record->began : record->ended) - w->session->began);
        fprintf(w->file, ",\"cat\":\"transfer\",\"id\":%" PRIu64 "%s}", ends[i].id,
                sends ? "" : ",\"bp\":\"e\"");
    }
    free(ends);
}

static void write_launch(const writer *w)
{
    const mw_profiled_launch *launch = w->launch;
    const mw_prepared *prepared = launch->prepared;
    open_slice(w, "launch", mw_prepared_text(prepared, prepared->image.image->name), -1,
               launch->began, launch->ended);
    mw_json_field(w->file, "kernel", prepared->kernel);
    mw_json_field(w->file, "label", prepared->label);
    mw_json_field(w->file, "device", prepared->device);
    fprintf(w->file,
            ",\"outcome\":\"%s\",\"workers\":%d,\"rank\":%d,\"ranks\":%d,\"identity\":\"%" PRIx64
            "\",\"dropped\":%" PRId64 "}}",
            mw_outcome_name(launch->outcome), launch->workers, prepared->rank,
            prepared->image.image->ranks, launch->identity, launch->dropped);
    if (!launch->records)
        return;
    const mw_record *records = (const mw_record *)w->window->records.data + launch->first_record;
    for (const mw_record *record = records; record < records + launch->records; record++)
        (record->kind == MW_RECORD_TASK ? write_task : write_transfer)(w, record);
    if (launch->identity)
        write_arrows(w, records);
}

static void name_tracks(const writer *w, int lane)
{
    const mw_profiled_launch *launches = w->window->launches.data;
    int64_t workers = 0;
    for (int64_t i = 0; i < w->window->launches.count; i++)
        workers = mw_max(workers, launches[i].lane == lane ? launches[i].workers : 0);
    for (int worker = -1; worker < workers; worker++) {
        open_event(w, 'M', "thread_name", lane, worker);
        fputs(",\"args\":{\"name\":\"", w->file);
        if (worker < 0)
            fputs("launches", w->file);
        else
            fprintf(w->file, "worker %d", worker);
        if (lane)
            fprintf(w->file, " (lane %d)", lane);
        fputs("\"}}", w->file);
    }
}

static void write_trace(FILE *file, const void *subject)
{
    writer w = *(const writer *)subject;
    int64_t pid = (int64_t)w.rank + 1;
    const mw_profiled_launch *launches = w.window->launches.data;
    const char *device = MW_CPU_NAME;
    for (int64_t i = 0; i < w.window->launches.count; i++)
        device = mw_prepared_device(launches[i].prepared, device);
    w.file = file;
    fprintf(file,
            "{\"megaweave\":{\"version\":%d,\"ranks\":[{\"rank\":%d,\"pid\":%" PRId64
            ",\"device\":\"%s\",\"dropped\":%" PRId64 "}]},\n"
            "\"displayTimeUnit\":\"ns\",\"baseTimeNanoseconds\":%" PRId64 ",\n\"traceEvents\":[\n"
            "{\"ph\":\"M\",\"pid\":%" PRId64
            ",\"name\":\"process_name\",\"args\":{\"name\":\"megaweave rank %d\"}}",
            TRACE_VERSION, w.rank, pid, device, w.window->dropped, w.session->wall_began, pid,
            w.rank);
    for (int lane = 0; lane < w.window->lanes.count; lane++)
        name_tracks(&w, lane);
    for (int64_t i = 0; i < w.window->launches.count && !ferror(file); i++) {
        w.launch = &launches[i];
        write_launch(&w);
    }
    fputs("\n]}\n", file);
}

mw_status mw_trace_write(const mw_profiler *profiler, const mw_window *window, const char *path)
{
    int ranks = 0;
    writer w = {.session = &profiler->session,
                .window = window,
                .rank = mw_session_rank(&profiler->session, &ranks)};
    return mw_file_replace(path, write_trace, &w);
}
