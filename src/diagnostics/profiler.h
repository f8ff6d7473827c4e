/* The profiler's session, and the windows that it keeps. */
#ifndef MW_DIAGNOSTICS_PROFILER_H
#define MW_DIAGNOSTICS_PROFILER_H

#include "diagnostics/session.h"

typedef struct mw_profiled_launch {
    mw_prepared *prepared;
    int64_t invocation; /* No other launch of the process has it. */
    int64_t step;
    int64_t began, ended;
    int64_t first_record, records, dropped;
    uint64_t identity; /* See mw_headers_identity. */
    int workers, outcome;
    int lane; /* Launches that overlap, from different threads, have different ones. */
} mw_profiled_launch;

typedef struct mw_window {
    mw_array launches; /* mw_profiled_launch */
    mw_array records;  /* mw_record: a launch's by worker and time, and then its landings. */
    mw_array lanes;    /* int64: when each lane's last launch ended. */
    int64_t dropped;
    bool is_full;
} mw_window;

typedef struct mw_profiler {
    mw_session session;
    mw_profiler_options options;
    mw_window open, closed;
    struct mw_profile *spare; /* The last launch's buffer, with its pages touched. */
    void (*on_full)(struct mw_profiler *profiler); /* Optional. Called under the lock. */
} mw_profiler;

/* A profiler that is not active. Unless it is null, it must be destroyed, also after a failure. */
mw_status mw_profiler_create(const mw_session_options *session_options,
                             const mw_profiler_options *given, mw_profiler **profiler);

/* Under the session's lock. */
mw_status mw_trace_write(const mw_profiler *profiler, const mw_window *window, const char *path);

#endif
