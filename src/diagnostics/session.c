#include "diagnostics/session.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/structs.h"

/* Guards the two sessions. It is never held together with a session's lock. */
static pthread_mutex_t place_lock = PTHREAD_MUTEX_INITIALIZER;
static mw_session *active;
static mw_session *ambient;

/* The latest group's size, and in the low half this process's rank there. */
static _Atomic int64_t group_place = (int64_t)1 << 32;

static const char *kind_name(mw_session_kind kind)
{
    return kind == MW_SESSION_PROFILER ? "profiler" : "dumper";
}

static bool is_recording(int action)
{
    return action >= MW_ACTION_RECORD;
}

static void release(mw_session *session)
{
    if (--session->users)
        return;
    pthread_mutex_destroy(&session->lock);
    session->tool->destroy(session);
}

/* The session that captures this step, if any. The caller releases it. */
static mw_session *find_capturing(void)
{
    pthread_mutex_lock(&place_lock);
    mw_session *session = active ? active : ambient;
    if (session && session->action != MW_ACTION_NONE)
        session->users++;
    else
        session = NULL;
    pthread_mutex_unlock(&place_lock);
    return session;
}

static bool captures(void)
{
    mw_session *session = find_capturing();
    if (session)
        release(session);
    return session != NULL;
}

static void finish(mw_probe *probe, mw_launch *launch)
{
    mw_capture *capture = (mw_capture *)probe;
    mw_session *session = capture->session;
    pthread_mutex_lock(&session->lock);
    session->tool->end(capture, launch,
                       !capture->is_warmup && capture->window == session->stats.windows);
    pthread_mutex_unlock(&session->lock);
    release(session);
}

/* A fault that every launch meets again is reported once. */
static void report_fault(mw_session *session, const mw_launch *launch)
{
    if (strcmp(session->last_fault, mw_last_error()) == 0)
        return;
    snprintf(session->last_fault, sizeof session->last_fault, "%s", mw_last_error());
    mw_session_warn(session, "the %s skips \"%s\": %s", kind_name(session->tool->kind),
                    launch->call, session->last_fault);
}

static void prepare(mw_program *program, mw_launch *launch)
{
    mw_session *session = find_capturing();
    if (!session)
        return;
    mw_capture *capture = NULL;
    mw_status status = mw_prepare(program, session->tool->mode);
    pthread_mutex_lock(&session->lock);
    if (session->action != MW_ACTION_NONE) {
        if (status == MW_OK)
            status = session->tool->begin(session, program->prepared, launch, &capture);
        if (status != MW_OK)
            report_fault(session, launch);
    }
    if (capture) {
        capture->probe.finish = finish;
        capture->session = session;
        capture->prepared = program->prepared;
        capture->step = session->stats.step;
        capture->window = session->stats.windows;
        capture->is_warmup = !is_recording(session->action);
        launch->probe = &capture->probe;
        mw_launch_place_image(launch, program->prepared->images[session->tool->mode]);
    }
    pthread_mutex_unlock(&session->lock);
    if (!capture)
        release(session);
}

/* Under the place's lock. */
static void install_hook(void)
{
    static const mw_hook hook = {captures, prepare};
    atomic_store(&mw_hook_installed, active || ambient ? &hook : NULL);
}

/* The parent's sessions stay behind, since another thread may have been changing them. */
static void forget_sessions(void)
{
    pthread_mutex_init(&place_lock, NULL);
    active = ambient = NULL;
    install_hook();
}

static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, forget_sessions);
}

static void watch_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
}

static mw_action choose_action(const mw_session_options *options, int64_t step)
{
    if (options->schedule) {
        mw_action action = options->schedule(options->context, step);
        return (unsigned)action <= MW_ACTION_RECORD_AND_SAVE ? action : MW_ACTION_NONE;
    }
    if (!options->active)
        return MW_ACTION_RECORD;
    int64_t cycle = mw_plus(mw_plus(options->wait, options->warmup), options->active);
    step -= options->skip_first;
    if (step < 0 || (options->repeat && step / cycle >= options->repeat) ||
        step % cycle < options->wait)
        return MW_ACTION_NONE;
    if (step % cycle - options->wait < options->warmup)
        return MW_ACTION_WARMUP;
    return step % cycle == cycle - 1 ? MW_ACTION_RECORD_AND_SAVE : MW_ACTION_RECORD;
}

mw_status mw_session_init(mw_session *session, const mw_tool *tool, const mw_session_options *given)
{
    watch_forks();
    session->tool = tool;
    session->process = getpid();
    session->users = 1;
    pthread_mutex_init(&session->lock, NULL);
    session->began = mw_now();
    session->wall_began = mw_clock_read(CLOCK_REALTIME);
    session->began += (mw_now() - session->began) / 2;
    const mw_session_options *o = &session->options;
    MW_TRY(mw_struct_read("mw_session_options", given, sizeof *o, &session->options));
    int64_t others = o->wait | o->warmup | o->repeat | o->skip_first;
    if ((others | o->active) < 0 || (others && !o->active))
        return mw_fail(MW_ERROR_ARGUMENT,
                       "a schedule needs at least 1 active step, and no negative number");
    if (o->schedule && o->active)
        return mw_fail(MW_ERROR_ARGUMENT, "give a schedule as numbers or as a function, not both");
    if (o->rank < 0 || (o->rank && !o->has_rank))
        return mw_fail(MW_ERROR_ARGUMENT, "rank is %d; it needs has_rank and cannot be negative",
                       o->rank);
    session->action = choose_action(o, 0);
    return MW_OK;
}

mw_status mw_session_activate(mw_session *session, mw_status status, mw_session **handle)
{
    pthread_mutex_lock(&place_lock);
    if (status == MW_OK && active)
        status = mw_fail(MW_ERROR_STATE, "cannot start a %s session while a %s session is active",
                         kind_name(session->tool->kind), kind_name(active->tool->kind));
    if (status == MW_OK)
        active = session;
    install_hook();
    pthread_mutex_unlock(&place_lock);
    *handle = status == MW_OK ? session : NULL;
    if (status != MW_OK)
        release(session);
    return status;
}

void mw_session_set_ambient(mw_session *session)
{
    pthread_mutex_lock(&place_lock);
    ambient = session;
    install_hook();
    pthread_mutex_unlock(&place_lock);
}

const mw_session *mw_session_active(mw_session_kind kind)
{
    watch_forks();
    pthread_mutex_lock(&place_lock);
    const mw_session *found = active && (!kind || active->tool->kind == kind) ? active : NULL;
    pthread_mutex_unlock(&place_lock);
    return found;
}

/* Ends the step at hand. The owner's callback runs without the lock, so that it can export. */
static void move_on(mw_session *session, mw_action next, bool stops)
{
    pthread_mutex_lock(&session->lock);
    bool closes = session->action == MW_ACTION_RECORD_AND_SAVE ||
                  (is_recording(session->action) && !is_recording(next));
    if (closes) {
        session->tool->close_window(session);
        session->stats.windows++;
    }
    if (stops && session->tool->stop)
        session->tool->stop(session);
    session->stats.step += !stops;
    session->action = next;
    pthread_mutex_unlock(&session->lock);
    if (closes && session->options.on_trace_ready)
        session->options.on_trace_ready(session->options.context, session);
}

mw_status mw_session_step(mw_session *session)
{
    if (!session || session != mw_session_active(MW_SESSION_ANY))
        return mw_fail(MW_ERROR_STATE, "the session is not active");
    move_on(session, choose_action(&session->options, session->stats.step + 1), false);
    return MW_OK;
}

void mw_session_stop(mw_session *session)
{
    pthread_mutex_lock(&place_lock);
    bool owns = session && session == active;
    if (owns)
        active = NULL;
    install_hook();
    pthread_mutex_unlock(&place_lock);
    if (owns)
        move_on(session, MW_ACTION_NONE, true);
}

void mw_session_destroy(mw_session *session)
{
    if (!session || session->process != getpid())
        return;
    mw_session_stop(session);
    release(session);
}

mw_status mw_session_lock(mw_session *session, mw_session_kind kind)
{
    if (!session || (kind && session->tool->kind != kind))
        return mw_fail(MW_ERROR_ARGUMENT, "the session is null, or of another kind");
    if (session->process != getpid())
        return mw_fail(MW_ERROR_STATE, "the session is that of the process that forked this one");
    pthread_mutex_lock(&session->lock);
    return MW_OK;
}

void mw_session_unlock(mw_session *session)
{
    pthread_mutex_unlock(&session->lock);
}

mw_status mw_session_query(mw_session *session, mw_session_stats *stats)
{
    MW_TRY(mw_session_lock(session, MW_SESSION_ANY));
    mw_session_stats ours = session->stats;
    mw_session_unlock(session);
    return mw_struct_write("mw_session_stats", &ours, sizeof ours, stats);
}

void mw_session_warn(const mw_session *session, const char *format, ...)
{
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (session->options.on_warning)
        session->options.on_warning(session->options.context, message);
    else
        fprintf(stderr, "megaweave: warning: %s\n", message);
}

void mw_session_meet(int rank, int ranks)
{
    if (ranks > 1)
        group_place = (int64_t)ranks << 32 | rank;
}

/* A launcher that started fewer processes than the group has did not start these ranks. */
int mw_session_rank(const mw_session *session, int *ranks)
{
    int64_t place = group_place;
    int rank = 0;
    if (!mw_launcher_rank(&rank, ranks) || *ranks < place >> 32) {
        rank = (int)(place & INT32_MAX);
        *ranks = (int)(place >> 32);
    }
    rank = session->options.has_rank ? session->options.rank : rank;
    *ranks = (int)mw_max(*ranks, mw_min((int64_t)rank + 1, INT32_MAX));
    return rank;
}

const char *mw_outcome_name(int outcome)
{
    if (outcome == MW_LACKS_ROOM)
        return "grew";
    return outcome == MW_DONE ? "done" : "failed";
}
