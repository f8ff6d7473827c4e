#include "runtime/shrink.h"

#include "runtime/saved.h"
#include "shmem/heap/vacancy.h"

enum {
    /* The pool is a list, which calls that save nothing walk once in so many. */
    POOL_PERIOD = 32
};

static mw_pages *buffer_of(mw_workspace *workspace, mw_buffer buffer)
{
    mw_pages *const all[MW_BUFFERS] = {&workspace->schedule, &workspace->tensors,
                                       &workspace->scratch, &workspace->symmetric};
    return all[buffer];
}

static int64_t need_of(const mw_launch *launch, const mw_needs *needs, mw_buffer buffer)
{
    const int64_t all[MW_BUFFERS] = {mw_scheduler_bytes(launch->image.image), needs->private_bytes,
                                     launch->scratch_stride * launch->options.workers,
                                     needs->symmetric_bytes};
    return all[buffer];
}

static void lower_marks(mw_workspace *workspace)
{
    const int64_t now = workspace->successes;
    mw_mark *marks = workspace->marks.data;
    for (mw_mark *mark = marks; mark < marks + workspace->marks.count; mark++) {
        mw_demand_note(&mark->demand, &mark->keeping, mark->asked, mark->rows, now, 0);
        int64_t rows = mw_demand_room(&mark->demand, &mark->keeping, mark->rows, now);
        if (rows < mark->rows && mark->rows > MW_LITTLE_ROWS) {
            mw_demand_return(&mark->demand, &mark->keeping, mark->rows, now);
            mark->rows = rows;
        }
    }
}

void mw_shrink_after(const mw_launch *launch, const mw_needs *needs)
{
    mw_workspace *workspace = launch->workspace;
    const int64_t now = workspace->successes;
    if (workspace->device >= 0)
        return;
    for (mw_buffer b = 0; b < MW_BUFFERS; b++) {
        mw_pages *pages = buffer_of(workspace, b);
        mw_demand *demand = &workspace->demands[b];
        mw_keeping *keeping = &workspace->keepings[b];
        mw_demand_note(demand, keeping, need_of(launch, needs, b), pages->bytes, now,
                       launch->program->serial);
        int64_t bytes = mw_demand_room(demand, keeping, pages->bytes, now);
        if (b != MW_SYMMETRIC && bytes < pages->bytes && pages->bytes > MW_LITTLE_BYTES) {
            mw_demand_return(demand, keeping, pages->bytes, now);
            mw_pages_cut(pages, bytes);
        }
    }
    if (workspace->marks.count)
        lower_marks(workspace);
    if (now % POOL_PERIOD == 0)
        mw_saved_shrink(workspace, 0);
}

void mw_shrink_spare(const mw_launch *launch, const mw_needs *needs, mw_saved *saved)
{
    for (mw_buffer b = 0; b < MW_BUFFERS; b++) {
        mw_demand *demand = &launch->workspace->demands[b];
        demand->reserved = mw_max(demand->reserved, need_of(launch, needs, b));
    }
    if (saved)
        saved->demand.reserved = mw_max(saved->demand.reserved, needs->saved_bytes);
}

int64_t mw_shrink_symmetric_bytes(const mw_workspace *workspace, int64_t bytes)
{
    const int64_t room = workspace->symmetric.bytes;
    if (workspace->device >= 0 || room <= MW_LITTLE_BYTES || bytes > room / MW_USED_PART)
        return mw_max(bytes, room);
    return mw_max(bytes,
                  mw_demand_room(&workspace->demands[MW_SYMMETRIC],
                                 &workspace->keepings[MW_SYMMETRIC], room, workspace->successes));
}

void mw_shrink_without(const mw_program *program)
{
    mw_workspace *workspace = program->workspace;
    if (workspace->device >= 0 || !program->serial || !mw_workspace_try_lock(workspace))
        return;
    for (mw_buffer b = 0; b < MW_BUFFERS; b++) {
        mw_pages *pages = buffer_of(workspace, b);
        int64_t kept = mw_demand_without(&workspace->demands[b], pages->bytes, program->serial);
        if (pages->bytes <= MW_LITTLE_BYTES || kept > pages->bytes / 2)
            continue;
        /* The other ranks do not know of this, so the block stays and only its pages go. */
        if (b == MW_SYMMETRIC)
            workspace->symmetric_is_vacant |=
                mw_heap_vacate(workspace->group, (char *)pages->data + kept, pages->bytes - kept);
        else
            mw_pages_cut(pages, kept);
    }
    mw_saved_shrink(workspace, program->serial);
    mw_workspace_unlock(workspace);
}
