/* Giving launches their slots, and gathering those into windows. */
#include "diagnostics/profiler.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/structs.h"
#include "runtime/cpu_scheduler.h"
#include "runtime/headers.h"

enum {
    DEFAULT_SLOTS = 1 << 14,
    /* A record takes 72 bytes in memory, and ten times as many in a trace. */
    DEFAULT_RECORDS = 1 << 17
};

/* One launch's diagnostic buffer. The slots, the notes and the records follow it. */
typedef struct mw_profile {
    _Alignas(MW_CACHE_LINE) mw_capture capture;
    int64_t bytes;
    int64_t began;
} mw_profile;

static mw_status begin(mw_session *session, mw_prepared *prepared, mw_launch *launch,
                       mw_capture **capture)
{
    mw_profiler *profiler = (mw_profiler *)session;
    int64_t workers = launch->options.workers;
    int64_t room = profiler->options.slots;
    int64_t notes = mw_round_up(prepared->image.image->runs.count * (int64_t)sizeof(mw_run_note),
                                MW_CACHE_LINE);
    int64_t head = (int64_t)sizeof(mw_profile) + workers * (int64_t)sizeof(mw_slots) + notes;
    int64_t each = mw_round_up(mw_times(room, sizeof(mw_record)), MW_CACHE_LINE);
    int64_t bytes = mw_plus(head, mw_times(each, workers));
    mw_workspace *workspace = launch->workspace;
    if (workspace->device >= 0 && workspace->records.bytes < bytes)
        MW_TRY(workspace->backend->reserve(workspace, &workspace->records, bytes,
                                           "the profiler's records"));
    mw_profile *profile = profiler->spare;
    profiler->spare = NULL;
    if (profile && profile->bytes >= bytes) {
        bytes = profile->bytes;
    } else {
        free(profile);
        profile = bytes == MW_TOO_LARGE ? NULL : aligned_alloc(MW_CACHE_LINE, (size_t)bytes);
        if (!profile)
            return mw_fail(MW_ERROR_MEMORY, "out of memory for %" PRId64 " slots a worker", room);
    }
    memset(profile, 0, (size_t)head);
    profile->bytes = bytes;
    profile->began = mw_now();
    mw_slots *slots = (mw_slots *)(profile + 1);
    for (int64_t i = 0; i < workers; i++)
        slots[i] = (mw_slots){.records = (mw_record *)((char *)profile + head + i * each),
                              .room = room,
                              .idle_since = profile->began};
    profile->capture.probe = (mw_probe){.slots = slots, .notes = (mw_run_note *)(slots + workers)};
    *capture = &profile->capture;
    return MW_OK;
}

/* Runs without tiles take no time, so they pass the blame on, unless they had to wait for data. */
static int32_t find_after(const mw_launch *launch, int32_t run)
{
    const mw_run_note *notes = launch->probe->notes;
    int32_t cause = notes[run].cause;
    while (cause >= 0 && !launch->scheduler.runs[cause].tiles && !notes[cause].parked)
        cause = notes[cause].cause;
    return cause;
}

static mw_status add_landings(const mw_launch *launch, int32_t run, mw_array *records)
{
    const mw_run_note *note = &launch->probe->notes[run];
    const mw_image_stage *stage = &launch->image.stages[launch->image.runs[run].stage];
    mw_record record = {.kind = MW_RECORD_LANDING,
                        .run = run,
                        .began = note->parked ? note->parked : note->landed,
                        .ended = note->landed,
                        .transfer = {.count = 1}};
    mw_transfer *transfer = &record.transfer;
    if (stage->wait == MW_WAIT_ARRIVAL) {
        transfer->tensor = launch->image.accesses[stage->first_access].tensor;
        if (!launch->image.tensors[transfer->tensor].expected)
            transfer->signal = run - stage->first_run;
    }
    for (int peer = 0; peer < launch->workspace->ranks; peer++) {
        transfer->peer = peer;
        if (stage->wait == MW_WAIT_ARRIVAL)
            transfer->count = mw_cpu_scheduler_wanted(launch, run, peer);
        if (transfer->count > 0 && peer != launch->workspace->rank)
            MW_TRY(mw_array_append(records, &record, 1, sizeof record));
    }
    return MW_OK;
}

static mw_status add_records(const mw_launch *launch, mw_array *records)
{
    int64_t first = records->count;
    for (int i = 0; i < launch->options.workers; i++) {
        const mw_slots *slots = &launch->probe->slots[i];
        MW_TRY(mw_array_append(records, slots->records, slots->count, sizeof(mw_record)));
    }
    for (int32_t run = 0; run < launch->image.image->runs.count; run++)
        if (launch->probe->notes[run].landed)
            MW_TRY(add_landings(launch, run, records));
    for (int64_t i = first; i < records->count; i++) {
        mw_record *record = (mw_record *)records->data + i;
        record->after = find_after(launch, record->run);
    }
    return MW_OK;
}

static mw_status take_lane(mw_window *window, mw_profiled_launch *entry)
{
    while (entry->lane < window->lanes.count &&
           ((int64_t *)window->lanes.data)[entry->lane] > entry->began)
        entry->lane++;
    MW_TRY(mw_array_append(&window->lanes, NULL, entry->lane == window->lanes.count, 8));
    ((int64_t *)window->lanes.data)[entry->lane] = entry->ended;
    return MW_OK;
}

/* Whole launches fit or are dropped, and after the first that is dropped all are. */
static bool add_launch(mw_profiler *profiler, const mw_launch *launch, mw_profiled_launch *entry)
{
    mw_window *window = &profiler->open;
    if (window->is_full)
        return false;
    entry->first_record = window->records.count;
    if (add_records(launch, &window->records) == MW_OK &&
        window->records.count + window->launches.count < profiler->options.max_records &&
        take_lane(window, entry) == MW_OK) {
        entry->records = window->records.count - entry->first_record;
        if (mw_array_append(&window->launches, entry, 1, sizeof *entry) == MW_OK)
            return true;
    }
    window->records.count = entry->first_record;
    window->is_full = true;
    return false;
}

static void keep_launch(mw_profiler *profiler, const mw_profile *profile, const mw_launch *launch)
{
    static _Atomic int64_t invocations;
    mw_profiled_launch entry = {.prepared = profile->capture.prepared,
                                .invocation = invocations++,
                                .step = profile->capture.step,
                                .began = profile->began,
                                .ended = mw_now(),
                                .identity = mw_headers_identity(launch),
                                .workers = launch->options.workers,
                                .outcome = launch->outcome};
    int64_t made = 0;
    for (int i = 0; i < entry.workers; i++) {
        made += launch->probe->slots[i].count;
        entry.dropped += launch->probe->slots[i].dropped;
    }
    bool was_full = profiler->open.is_full;
    if (add_launch(profiler, launch, &entry)) {
        mw_prepared_retain(entry.prepared);
        profiler->session.stats.launches++;
    } else {
        entry.dropped += made;
    }
    profiler->open.dropped += entry.dropped;
    profiler->session.stats.dropped += entry.dropped;
    if (profiler->open.is_full && !was_full && profiler->on_full)
        profiler->on_full(profiler);
}

static void end(mw_capture *capture, mw_launch *launch, bool keep)
{
    mw_profiler *profiler = (mw_profiler *)capture->session;
    if (keep)
        keep_launch(profiler, (mw_profile *)capture, launch);
    free(profiler->spare);
    profiler->spare = (mw_profile *)capture;
}

static void free_window(mw_window *window)
{
    for (int64_t i = 0; i < window->launches.count; i++)
        mw_prepared_release(((mw_profiled_launch *)window->launches.data)[i].prepared);
    free(window->launches.data);
    free(window->records.data);
    free(window->lanes.data);
}

static void close_window(mw_session *session)
{
    mw_profiler *profiler = (mw_profiler *)session;
    if (profiler->open.dropped)
        mw_session_warn(session, "the profiler dropped %" PRId64 " records; raise %s",
                        profiler->open.dropped, profiler->open.is_full ? "max_records" : "slots");
    free_window(&profiler->closed);
    profiler->closed = profiler->open;
    profiler->open = (mw_window){0};
}

static void destroy(mw_session *session)
{
    mw_profiler *profiler = (mw_profiler *)session;
    free_window(&profiler->open);
    free_window(&profiler->closed);
    free(profiler->spare);
    free(profiler);
}

mw_status mw_profiler_create(const mw_session_options *session_options,
                             const mw_profiler_options *given, mw_profiler **profiler)
{
    static const mw_tool tool = {MW_SESSION_PROFILER, MW_MODE_PROFILE,   begin, end,
                                 close_window,        .destroy = destroy};
    *profiler = calloc(1, sizeof **profiler);
    if (!*profiler)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a profiler");
    mw_profiler_options *options = &(*profiler)->options;
    MW_TRY(mw_session_init(&(*profiler)->session, &tool, session_options));
    MW_TRY(mw_struct_read("mw_profiler_options", given, sizeof *options, options));
    if (options->slots < 0 || options->max_records < 0)
        return mw_fail(MW_ERROR_ARGUMENT, "slots and max_records cannot be negative");
    options->slots = options->slots ? options->slots : DEFAULT_SLOTS;
    options->max_records = options->max_records ? options->max_records : DEFAULT_RECORDS;
    return MW_OK;
}

mw_status mw_profiler_start(const mw_session_options *session_options,
                            const mw_profiler_options *options, mw_session **session)
{
    if (!session)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_profiler_start needs a place for the session");
    *session = NULL;
    mw_profiler *profiler = NULL;
    mw_status status = mw_profiler_create(session_options, options, &profiler);
    return profiler ? mw_session_activate(&profiler->session, status, session) : status;
}

mw_status mw_profiler_export(mw_session *session, const char *path)
{
    if (!path || !*path)
        return mw_fail(MW_ERROR_ARGUMENT, "the trace needs a path");
    MW_TRY(mw_session_lock(session, MW_SESSION_PROFILER));
    const mw_profiler *profiler = (const mw_profiler *)session;
    mw_status status = mw_trace_write(
        profiler, session->stats.windows ? &profiler->closed : &profiler->open, path);
    mw_session_unlock(session);
    return status;
}
