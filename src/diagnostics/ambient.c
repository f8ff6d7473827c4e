/* MEGAWEAVE_PROFILE: a profiler that starts with the process's first workspace, and writes its
 * trace when its memory is full and when the process exits. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/environment.h"
#include "diagnostics/files.h"
#include "diagnostics/profiler.h"

static _Atomic pid_t started_in;
static _Atomic(mw_profiler *) ambient;
static mw_path given_path;

/* With several ranks, trace.json becomes trace.rank1.json. */
static mw_status name_file(const mw_session *session, mw_path path)
{
    int ranks = 0;
    int rank = mw_session_rank(session, &ranks);
    if (ranks == 1)
        return mw_path_format(path, "%s", given_path);
    const char *name = strrchr(given_path, '/');
    name = name ? name + 1 : given_path;
    const char *suffix = strrchr(name, '.');
    suffix = suffix && suffix != name ? suffix : name + strlen(name);
    return mw_path_format(path, "%.*s.rank%d%s", (int)(suffix - given_path), given_path, rank,
                          suffix);
}

static void write_trace(mw_profiler *profiler)
{
    mw_path path;
    if (name_file(&profiler->session, path) != MW_OK ||
        mw_trace_write(profiler, &profiler->open, path) != MW_OK)
        mw_session_warn(&profiler->session, "MEGAWEAVE_PROFILE: %s", mw_last_error());
}

static void write_at_exit(void)
{
    mw_profiler *profiler = atomic_exchange(&ambient, NULL);
    if (!profiler || mw_session_lock(&profiler->session, MW_SESSION_PROFILER) != MW_OK)
        return;
    if (profiler->open.launches.count || profiler->open.dropped)
        write_trace(profiler);
    if (profiler->open.dropped)
        mw_session_warn(&profiler->session,
                        "MEGAWEAVE_PROFILE kept the first %" PRId64 " launches and dropped %" PRId64
                        " records",
                        profiler->open.launches.count, profiler->open.dropped);
    mw_session_unlock(&profiler->session);
}

static mw_status start(const char *path)
{
    mw_path named;
    struct stat found;
    size_t length = strlen(path);
    if (path[length - 1] == '/' || (stat(path, &found) == 0 && S_ISDIR(found.st_mode))) {
        MW_TRY(mw_path_format(named, "%s/trace.json", path));
        path = named;
    }
    MW_TRY(mw_path_absolute(given_path, path));
    mw_profiler *profiler = NULL;
    MW_TRY(mw_profiler_create(NULL, NULL, &profiler));
    profiler->on_full = write_trace;
    ambient = profiler;
    mw_session_set_ambient(&profiler->session);
    return atexit(write_at_exit) == 0 ? MW_OK : mw_fail_errno("atexit");
}

void mw_hook_welcome(const mw_workspace *workspace)
{
    mw_session_meet(workspace->rank, workspace->ranks);
    const char *path = mw_environment("MEGAWEAVE_PROFILE");
    if (path && atomic_exchange(&started_in, getpid()) != getpid() && start(path) != MW_OK)
        fprintf(stderr, "megaweave: warning: MEGAWEAVE_PROFILE: %s\n", mw_last_error());
}
