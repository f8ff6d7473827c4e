/* What the profiler and the dumper share: the process's one place for a session, and its steps. */
#ifndef MW_DIAGNOSTICS_SESSION_H
#define MW_DIAGNOSTICS_SESSION_H

#include <sys/types.h>

#include "diagnostics/prepared.h"
#include "megaweave/diagnostics.h"
#include "runtime/hook.h"

/* The first member of a tool's probe. */
typedef struct mw_capture {
    mw_probe probe;
    mw_session *session;
    mw_prepared *prepared;
    int64_t step, window;
    bool is_warmup;
} mw_capture;

/* All but `destroy` run under the session's lock. */
typedef struct mw_tool {
    mw_session_kind kind;
    mw_image_mode mode;
    /* Makes a capture with the tool's own part filled in, or leaves null to let the launch pass. */
    mw_status (*begin)(mw_session *session, mw_prepared *prepared, mw_launch *launch,
                       mw_capture **capture);
    /* Frees the capture, after adding it to the window if `keep` is set. */
    void (*end)(mw_capture *capture, mw_launch *launch, bool keep);
    void (*close_window)(mw_session *session);
    void (*stop)(mw_session *session); /* Optional. */
    void (*destroy)(mw_session *session);
} mw_tool;

/* The first member of a tool's session. */
struct mw_session {
    const mw_tool *tool;
    mw_session_options options;
    pid_t process;
    _Atomic int users; /* The owner, and the launches under way. */
    pthread_mutex_t lock;
    _Atomic int action; /* mw_action. It is MW_ACTION_NONE once the session has stopped. */
    mw_session_stats stats;
    int64_t began;      /* mw_now() */
    int64_t wall_began; /* The same moment, in nanoseconds since 1970. */
    char last_fault[MW_MESSAGE_BYTES];
};

/* Fills in a zeroed session. Whatever it returns, mw_session_destroy frees that. */
mw_status mw_session_init(mw_session *session, const mw_tool *tool,
                          const mw_session_options *given);

/* Makes it the active session and hands it to `handle`, if `status` is MW_OK and the place is free.
 * Otherwise it destroys it. */
mw_status mw_session_activate(mw_session *session, mw_status status, mw_session **handle);

/* The session that captures while there is no active one. */
void mw_session_set_ambient(mw_session *session);

/* Fails unless `session` is of that kind and of this process, and else locks it. */
mw_status mw_session_lock(mw_session *session, mw_session_kind kind);
void mw_session_unlock(mw_session *session);

/* Under the session's lock. */
void mw_session_warn(const mw_session *session, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The process's rank, and in `ranks` how many are known to exist. */
int mw_session_rank(const mw_session *session, int *ranks);

/* Notes a group that this process has joined. */
void mw_session_meet(int rank, int ranks);

/* "done", "failed", or "grew" for a launch that lacked room and is made again. */
const char *mw_outcome_name(int outcome);

#endif
