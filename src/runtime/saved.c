#include "runtime/saved.h"

#include <stdlib.h>

#include "base/error.h"

static void collect_released(mw_workspace *workspace)
{
    mw_saved *saved = atomic_exchange(&workspace->released, NULL);
    while (saved) {
        mw_saved *next = saved->next;
        /* Values are in use until they are released, however long ago their launch was. */
        mw_demand_note(&saved->demand, &workspace->pool_keeping, saved->bytes, saved->pages.bytes,
                       workspace->successes, saved->program);
        saved->next = workspace->pooled;
        workspace->pooled = saved;
        saved = next;
    }
}

/* The smallest block that fits, or else the largest, which then grows in place of a new one. A
 * handle that is to hold no values wastes no block. */
static mw_saved *take_best(mw_workspace *workspace, int64_t bytes, int tensors)
{
    mw_saved **best = NULL;
    for (mw_saved **at = &workspace->pooled; *at; at = &(*at)->next) {
        int64_t size = (*at)->pages.bytes;
        int64_t held = best ? (*best)->pages.bytes : -1;
        if (!size == !bytes && (*at)->room >= tensors &&
            (held < bytes ? size > held : size >= bytes && size < held))
            best = at;
    }
    mw_saved *saved = best ? *best : NULL;
    if (saved)
        *best = saved->next;
    return saved;
}

mw_status mw_saved_acquire(mw_workspace *workspace, int64_t bytes, int tensors, mw_saved **saved)
{
    collect_released(workspace);
    /* A training loop's blocks may be in the pool at no other time. */
    if (workspace->device < 0)
        mw_saved_shrink(workspace, 0);
    mw_saved *handle = take_best(workspace, bytes, tensors);
    if (!handle && !(handle = calloc(1, sizeof *handle + (size_t)tensors * sizeof(mw_argument))))
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a handle of saved values");
    *handle = (mw_saved){.pages = handle->pages,
                         .workspace = workspace,
                         .demand = handle->demand,
                         .bytes = bytes,
                         .room = (int)mw_max(handle->room, tensors)};
    workspace->stats.saved_bytes -= handle->pages.bytes;
    mw_status status = mw_workspace_grow(workspace, &handle->pages, bytes,
                                         "the values saved for the backward pass");
    if (status != MW_OK) {
        free(handle);
        return status;
    }
    workspace->stats.saved_bytes += handle->pages.bytes;
    mw_workspace_retain(workspace);
    *saved = handle;
    return MW_OK;
}

void mw_saved_shrink(mw_workspace *workspace, uint64_t gone)
{
    mw_keeping *keeping = &workspace->pool_keeping;
    const int64_t now = workspace->successes;
    collect_released(workspace);
    for (mw_saved **at = &workspace->pooled; *at;) {
        mw_saved *saved = *at;
        mw_demand *demand = &saved->demand;
        const int64_t room = saved->pages.bytes;
        int64_t bytes = mw_demand_room(demand, keeping, room, now);
        if (gone)
            bytes = mw_demand_without(demand, room, gone);
        else if (bytes && room <= MW_LITTLE_BYTES)
            bytes = room;
        else if (bytes < room)
            mw_demand_return(demand, keeping, room, now);
        mw_pages_cut(&saved->pages, bytes);
        workspace->stats.saved_bytes -= room - saved->pages.bytes;
        if (room && !bytes) {
            *at = saved->next;
            free(saved);
        } else {
            at = &saved->next;
        }
    }
}

void mw_saved_drain(mw_workspace *workspace)
{
    collect_released(workspace);
    while (workspace->pooled) {
        mw_saved *saved = workspace->pooled;
        workspace->pooled = saved->next;
        workspace->stats.saved_bytes -= saved->pages.bytes;
        workspace->backend->release(workspace, &saved->pages);
        free(saved);
    }
}

void mw_saved_release(mw_saved *saved)
{
    if (!saved)
        return;
    mw_workspace *workspace = saved->workspace;
    saved->next = atomic_load(&workspace->released);
    while (!atomic_compare_exchange_weak(&workspace->released, &saved->next, saved))
        continue;
    mw_workspace_release(workspace);
}

mw_view mw_saved_view(const mw_saved *saved, mw_tensor tensor)
{
    for (int i = 0; saved && i < saved->count; i++)
        if (saved->tensors[i].tensor == tensor)
            return saved->tensors[i].view;
    return (mw_view){0};
}

int64_t mw_saved_launch(const mw_saved *saved)
{
    return saved ? saved->launch : 0;
}

int64_t mw_saved_tag(const mw_saved *saved)
{
    return saved ? saved->tag : 0;
}
