/* The dumper's session: which launches it takes, and what it says when it cannot. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/structs.h"
#include "diagnostics/archive.h"
#include "diagnostics/collect.h"

enum {
    DEFAULT_BUDGET = 1 << 30,
    DEFAULT_TENSOR_BYTES = 16 << 20
};

typedef struct dumper {
    mw_session session;
    mw_dumper_options options; /* Its pointers are no longer valid. */
    mw_filters filters;
    mw_archive archive;
    mw_path manifest;
    int64_t skipped; /* In this window. */
    bool has_seen, has_taken, has_warned;
} dumper;

static mw_status begin(mw_session *session, mw_prepared *prepared, mw_launch *launch,
                       mw_capture **capture)
{
    dumper *d = (dumper *)session;
    int ranks = 0;
    if (session->action == MW_ACTION_WARMUP)
        return MW_OK;
    d->has_seen = true;
    d->archive.rank = mw_session_rank(session, &ranks);
    if (!mw_filters_survey(&d->filters, prepared, d->archive.rank, ranks))
        return MW_OK;
    if (launch->workspace->launches_block)
        return mw_fail(MW_ERROR_UNSUPPORTED,
                       "it reads while the kernel runs, which CUDA_LAUNCH_BLOCKING rules out");
    return mw_collection_begin(&d->options, &d->filters, prepared, launch,
                               (mw_collection **)capture);
}

static void keep_launch(dumper *d, mw_collection *collection, const mw_launch *launch)
{
    mw_dumped_launch entry = {.prepared = collection->capture.prepared,
                              .step = collection->capture.step,
                              .outcome = mw_outcome_name(launch->outcome)};
    mw_failure failure;
    mw_failure_keep(&failure, mw_collection_complete(collection, launch));
    d->has_taken |= collection->pieces.count || failure.status != MW_OK;
    if (failure.status == MW_OK) {
        mw_failure_keep(&failure, mw_archive_add(&d->archive, entry, &collection->pieces));
    } else {
        entry.outcome = "skipped";
        mw_archive_add(&d->archive, entry, &(mw_array){0});
    }
    if (failure.status == MW_OK) {
        d->session.stats.launches++;
        return;
    }
    d->session.stats.dropped++;
    if (!d->skipped++)
        mw_session_warn(&d->session, "the dump skips \"%s\" in step %" PRId64 ": %s", launch->call,
                        entry.step, failure.message);
}

static void end(mw_capture *capture, mw_launch *launch, bool keep)
{
    if (keep && launch->outcome != MW_LACKS_ROOM)
        keep_launch((dumper *)capture->session, (mw_collection *)capture, launch);
    mw_collection_destroy((mw_collection *)capture);
}

static void report_filters(dumper *d)
{
    char rank[16];
    snprintf(rank, sizeof rank, "%d", d->archive.rank);
    d->has_warned |= mw_filters_report(&d->filters, &d->session);
    if (d->has_warned || d->has_taken || !mw_filters_pass(&d->filters, MW_BY_RANK, rank))
        return;
    d->has_warned = true;
    mw_session_warn(&d->session,
                    "no tensor on this rank matches all of the dump's filters at once");
}

static void close_window(mw_session *session)
{
    dumper *d = (dumper *)session;
    if (d->has_seen)
        report_filters(d);
    if (d->skipped > 1)
        mw_session_warn(session, "the dump skipped %" PRId64 " launches of this window",
                        d->skipped);
    d->skipped = 0;
    if (d->archive.launches.count && mw_archive_publish(&d->archive, d->manifest) != MW_OK) {
        *d->manifest = '\0';
        mw_session_warn(session, "the dump skips a window: %s", mw_last_error());
    }
}

static void stop(mw_session *session)
{
    if (!((dumper *)session)->has_seen && !*session->last_fault)
        mw_session_warn(session, "the dump is empty, since no launch ran in an active step");
}

static void destroy(mw_session *session)
{
    mw_filters_free(&((dumper *)session)->filters);
    free(session);
}

static mw_status set_up(dumper *d, const mw_session_options *session_options,
                        const mw_dumper_options *given)
{
    static const mw_tool tool = {MW_SESSION_DUMPER, MW_MODE_DUMP, begin,  end,
                                 close_window,      stop,         destroy};
    mw_dumper_options *options = &d->options;
    MW_TRY(mw_session_init(&d->session, &tool, session_options));
    MW_TRY(mw_struct_read("mw_dumper_options", given, sizeof *options, options));
    if (!options->folder || !*options->folder)
        return mw_fail(MW_ERROR_ARGUMENT, "a dump needs a folder");
    if ((unsigned)options->level > MW_DUMP_TASK)
        return mw_fail(MW_ERROR_ARGUMENT, "dump level %d is unknown", (int)options->level);
    if (options->memory_budget < 0 || options->max_tensor_bytes < 0)
        return mw_fail(MW_ERROR_ARGUMENT, "memory_budget and max_tensor_bytes cannot be negative");
    if (!options->memory_budget)
        options->memory_budget = DEFAULT_BUDGET;
    if (!options->max_tensor_bytes)
        options->max_tensor_bytes = DEFAULT_TENSOR_BYTES;
    d->archive.level = options->level == MW_DUMP_TASK ? "task" : "kernel";
    d->archive.session = d->session.wall_began;
    MW_TRY(mw_path_absolute(d->archive.folder, options->folder));
    return mw_filters_read(options, &d->filters);
}

mw_status mw_dumper_start(const mw_session_options *session_options,
                          const mw_dumper_options *options, mw_session **session)
{
    if (!session)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_dumper_start needs a place for the session");
    *session = NULL;
    dumper *d = calloc(1, sizeof *d);
    if (!d)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a dumper");
    return mw_session_activate(&d->session, set_up(d, session_options, options), session);
}

const char *mw_dumper_manifest(const mw_session *session)
{
    if (!session || session->tool->kind != MW_SESSION_DUMPER)
        return NULL;
    const dumper *d = (const dumper *)session;
    return *d->manifest ? d->manifest : NULL;
}
