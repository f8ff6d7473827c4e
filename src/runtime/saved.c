#include "runtime/saved.h"

#include "base/error.h"

static void collect_released(mw_workspace *workspace)
{
    mw_saved *saved = atomic_exchange(&workspace->released, NULL);
    while (saved) {
        mw_saved *next = saved->next;
        saved->next = workspace->pooled;
        workspace->pooled = saved;
        saved = next;
    }
}

/* The smallest block that fits, or else the largest, which then grows in place of a new one. */
static mw_pages take_best(mw_workspace *workspace, int64_t bytes, bool is_bare)
{
    mw_saved **best = NULL;
    for (mw_saved **at = &workspace->pooled; *at; at = &(*at)->next) {
        if ((*at)->is_bare != is_bare)
            continue;
        int64_t size = (*at)->pages.bytes;
        int64_t held = best ? (*best)->pages.bytes : 0;
        if (held < bytes ? size > held : size >= bytes && size < held)
            best = at;
    }
    if (!best)
        return (mw_pages){0};
    mw_pages pages = (*best)->pages;
    *best = (*best)->next;
    return pages;
}

mw_status mw_saved_acquire(mw_workspace *workspace, int64_t bytes, bool is_bare, mw_saved **saved)
{
    collect_released(workspace);
    mw_pages pages = take_best(workspace, bytes, is_bare);
    workspace->stats.saved_bytes -= pages.bytes;
    MW_TRY(mw_workspace_grow(workspace, &pages, bytes, "the values saved for the backward pass"));
    workspace->stats.saved_bytes += pages.bytes;
    mw_workspace_retain(workspace);
    *saved = pages.data;
    **saved = (mw_saved){.pages = pages, .workspace = workspace, .is_bare = is_bare};
    return MW_OK;
}

void mw_saved_drain(mw_workspace *workspace)
{
    collect_released(workspace);
    while (workspace->pooled) {
        mw_pages pages = workspace->pooled->pages;
        workspace->pooled = workspace->pooled->next;
        workspace->stats.saved_bytes -= pages.bytes;
        mw_pages_release(&pages);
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
