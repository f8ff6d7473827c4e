/* One call of a program, from its arguments to its result. It launches, and where room was lacking
 * it grows the workspace and launches again. Whatever fails, the ranks stay in step or the group
 * breaks, so that nobody is left waiting. */
#include <string.h>

#include "base/structs.h"
#include "runtime/binding.h"
#include "runtime/checker.h"
#include "runtime/cpu_scheduler.h"
#include "runtime/headers.h"
#include "runtime/hook.h"
#include "runtime/saved.h"
#include "runtime/shrink.h"
#include "shmem/heap/vacancy.h"

enum {
    /* Far above any machine's cores. A larger number is a mistake that would cost much memory. */
    MAX_WORKERS = 4096
};

typedef struct attempt {
    mw_launch launch;
    mw_program *program;
    const mw_call *call;
    bool reserving;
    bool agreed; /* An earlier attempt has shown that all ranks make the same call. */
    mw_needs needs;
    mw_saved *saved;
} attempt;

static mw_status read_options(mw_launch *launch, const mw_call *call)
{
    mw_launch_options *options = &launch->options;
    mw_failure refusal;
    if (call->refusal != MW_OK)
        mw_failure_keep(&refusal, call->refusal);
    MW_TRY(mw_struct_read("mw_launch_options", call->options, sizeof *options, options));
    if (call->refusal != MW_OK)
        return mw_failure_raise(&refusal);
    if (options->workers < 0 || options->workers > MAX_WORKERS)
        return mw_fail(MW_ERROR_ARGUMENT, "workers is %d; it must be from 0 to %d",
                       options->workers, MAX_WORKERS);
    if (!options->workers)
        options->workers = (int)mw_min(launch->workspace->default_workers, MAX_WORKERS);
    if (strlen(launch->terms) > MW_MAX_TERMS_BYTES)
        return mw_fail(MW_ERROR_ARGUMENT, "the call's terms have %zu bytes; the limit is %d",
                       strlen(launch->terms), MW_MAX_TERMS_BYTES);
    return MW_OK;
}

/* The caller hears of its own fault, unless it cancelled the wait for the others. */
static mw_status refuse(mw_launch *launch, mw_status status)
{
    mw_failure failure;
    mw_failure_keep(&failure, status);
    status = mw_headers_refuse(launch->workspace, failure.message, &launch->options.cancel);
    return status == MW_ERROR_CANCELLED ? status : mw_failure_raise(&failure);
}

static mw_status next_step(mw_launch *launch)
{
    mw_shmem *group = launch->workspace->group;
    launch->announced = false;
    if (group)
        MW_TRY(mw_step_next(group, &launch->step));
    launch->eventcount = group ? mw_group_eventcount(group) : &launch->workspace->eventcount;
    return MW_OK;
}

/* The ranks compare their calls first, so that a difference is reported as what it is. */
static mw_status fit_symmetric(attempt *a)
{
    mw_launch *launch = &a->launch;
    int64_t bytes = mw_shrink_symmetric_bytes(launch->workspace, a->needs.symmetric_bytes);
    if (bytes == launch->workspace->symmetric.bytes)
        return MW_OK;
    if (!a->agreed)
        MW_TRY(mw_headers_exchange(launch));
    if (launch->outcome == MW_LACKS_ROOM)
        return MW_OK;
    MW_TRY(mw_workspace_resize_symmetric(launch->workspace, bytes));
    return next_step(launch);
}

static mw_status reserve_private(attempt *a)
{
    mw_launch *launch = &a->launch;
    mw_workspace *workspace = launch->workspace;
    if (workspace->symmetric_is_vacant)
        MW_TRY(mw_heap_occupy(workspace->group, workspace->symmetric.data,
                              workspace->symmetric.bytes));
    workspace->symmetric_is_vacant = false;
    workspace->fresh_bytes = 0;
    MW_TRY(mw_cpu_scheduler_reserve(launch));
    MW_TRY(mw_binding_place(launch, a->call, &a->needs, &a->saved));
    if (!a->reserving && launch->workspace->device < 0 &&
        (launch->options.checked || launch->workspace->checked))
        MW_TRY(mw_checker_create(&launch->checker));
    return MW_OK;
}

static void attach_tool(mw_program *program, mw_launch *launch, const mw_hook *hook)
{
    const mw_backend *backend = launch->workspace->backend;
    mw_status status = backend->catch_up ? backend->catch_up(launch) : MW_OK;
    if (status == MW_OK)
        hook->prepare(program, launch);
    else
        mw_launch_end(launch, MW_FAILED, status);
}

static mw_status execute(mw_program *program, mw_launch *launch)
{
    const mw_hook *hook = atomic_load_explicit(&mw_hook_installed, memory_order_acquire);
    if (hook && hook->captures())
        attach_tool(program, launch, hook);
    if (launch->outcome == MW_RUNNING)
        launch->workspace->backend->execute(launch);
    /* The process may exit next, and other ranks still need what it has put. */
    mw_status status = launch->outcome == MW_DONE && launch->workspace->group
                           ? mw_group_drain(launch->workspace->group)
                           : MW_OK;
    if (status != MW_OK)
        mw_failure_keep(&launch->failure, status);
    if (launch->probe)
        launch->probe->finish(launch->probe, launch);
    status = mw_failure_raise(&launch->failure);
    if (launch->outcome != MW_FAILED || !launch->workspace->group)
        return status;
    if (!launch->announced && status != MW_ERROR_CANCELLED)
        return refuse(launch, status);
    mw_group_break(launch->workspace->group, launch->failure.message);
    return status;
}

static mw_status try_launch(attempt *a)
{
    mw_launch *launch = &a->launch;
    const mw_backend *backend = launch->workspace->backend;
    mw_status status = read_options(launch, a->call);
    if (status == MW_OK)
        status = mw_binding_shape(launch, a->call, a->reserving, &a->needs);
    if (status == MW_OK && backend->admit)
        status = backend->admit(launch, a->reserving);
    if (status != MW_OK)
        return refuse(launch, status);
    MW_TRY(next_step(launch));
    MW_TRY(fit_symmetric(a));
    if (launch->outcome == MW_LACKS_ROOM)
        return MW_OK;
    status = reserve_private(a);
    if (status != MW_OK)
        return refuse(launch, status);
    /* On the CPU, the launch's own tasks exchange the headers. */
    if (a->reserving || launch->workspace->device >= 0 ||
        (!launch->workspace->group && a->program->demand_count))
        MW_TRY(mw_headers_exchange(launch));
    return a->reserving || launch->outcome == MW_LACKS_ROOM ? MW_OK : execute(a->program, launch);
}

/* Earlier calls may have raised the marks further, so the reservation is shaped again by itself. */
static void keep_reservation(attempt *a)
{
    const mw_array *all = &a->launch.workspace->marks;
    mw_mark *marks = all->data;
    for (int64_t i = 0; i < all->count; i++) {
        marks[i].settled = marks[i].rows;
        marks[i].rows = mw_max(marks[i].demand.reserved, marks[i].asked);
    }
    if (mw_binding_shape(&a->launch, a->call, true, &a->needs) == MW_OK)
        mw_shrink_spare(&a->launch, &a->needs, a->saved);
    for (int64_t i = 0; i < all->count; i++) {
        marks[i].demand.reserved = marks[i].rows;
        marks[i].rows = marks[i].settled;
    }
}

/* Runs the wave that begins at row `*first`, and sets that to the next one's, or to -1. */
static mw_status run_wave(mw_program *program, const mw_call *call, bool reserving, int64_t *first)
{
    mw_workspace *workspace = program->workspace;
    const mw_sections *image = &program->sections;
    for (bool agreed = false;; agreed = true) {
        attempt a = {.launch = {.program = program,
                                .image = *image,
                                .tables = program->views,
                                .workspace = workspace,
                                .first_wave_row = *first,
                                .has_waves = call->wave_tensor != 0,
                                .call = reserving ? "reserve" : image->blob + image->image->name,
                                .terms = call->terms ? call->terms : ""},
                     .program = program,
                     .call = call,
                     .reserving = reserving,
                     .agreed = agreed};
        mw_status status = try_launch(&a);
        mw_checker_destroy(a.launch.checker);
        if (status != MW_OK || a.launch.outcome == MW_LACKS_ROOM) {
            mw_saved_release(a.saved);
            if (status != MW_OK)
                return mw_workspace_blame(workspace, status, &a.launch.options.cancel);
            continue;
        }
        workspace->successes += !reserving;
        if (reserving)
            keep_reservation(&a);
        else
            mw_shrink_after(&a.launch, &a.needs);
        if (a.saved) {
            a.saved->program = program->serial;
            a.saved->launch = workspace->successes;
            a.saved->tag = call->saved_tag;
            *call->saved = a.saved;
        }
        bool goes_on = !reserving && (a.launch.has_more || a.launch.anyone_has_more);
        *first = goes_on ? *first + a.launch.wave_rows : -1;
        return MW_OK;
    }
}

static mw_status call_program(mw_program *program, const mw_call *given, bool reserving)
{
    if (!program)
        return mw_fail(MW_ERROR_ARGUMENT, "the program is null");
    mw_call call;
    mw_status status = mw_struct_read("mw_call", given, sizeof call, &call);
    if (status != MW_OK)
        call.refusal = status;
    if (call.saved)
        *call.saved = NULL;
    mw_workspace *workspace = program->workspace;
    MW_TRY(mw_workspace_lock(workspace));
    status = MW_OK;
    for (int64_t first = 0; first >= 0 && status == MW_OK; call.saved = NULL) {
        status = run_wave(program, &call, reserving, &first);
        mw_mark *marks = workspace->marks.data;
        for (int64_t i = 0; i < workspace->marks.count; i++)
            marks[i].rows = marks[i].settled = status == MW_OK ? marks[i].rows : marks[i].settled;
    }
    mw_workspace_unlock(workspace);
    return status;
}

mw_status mw_program_run(mw_program *program, const mw_call *call)
{
    return call_program(program, call, false);
}

mw_status mw_program_reserve(mw_program *program, const mw_call *call)
{
    return call_program(program, call, true);
}
