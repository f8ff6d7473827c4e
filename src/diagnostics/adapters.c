#include "diagnostics/adapters.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/structs.h"

typedef struct entry {
    const struct entry *older;
    mw_adapter adapter;
    char prefix[];
} entry;

/* Without a lock, for the sake of forks. Threads that race may add one adapter twice. */
static _Atomic(const entry *) newest;

const mw_adapter *mw_adapter_find(const char *task)
{
    const mw_adapter *best = NULL;
    for (const entry *at = atomic_load(&newest); at; at = at->older) {
        size_t length = strlen(at->prefix);
        if (strncmp(task, at->prefix, length) == 0 && (!best || length > strlen(best->prefix)))
            best = &at->adapter;
    }
    return best;
}

mw_status mw_adapter_register(const mw_adapter *given)
{
    mw_adapter adapter;
    MW_TRY(mw_struct_read("mw_adapter", given, sizeof adapter, &adapter));
    if (!adapter.prefix || !*adapter.prefix || !adapter.bind)
        return mw_fail(MW_ERROR_ARGUMENT, "an adapter needs a prefix and a function");
    const mw_adapter *known = mw_adapter_find(adapter.prefix);
    if (known && strcmp(known->prefix, adapter.prefix) == 0)
        return known->bind == adapter.bind
                   ? MW_OK
                   : mw_fail(MW_ERROR_ARGUMENT, "another adapter is registered for \"%s\"",
                             adapter.prefix);
    size_t bytes = strlen(adapter.prefix) + 1;
    entry *added = malloc(sizeof *added + bytes);
    if (!added)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for an adapter");
    adapter.prefix = memcpy(added->prefix, adapter.prefix, bytes);
    added->adapter = adapter;
    added->older = atomic_load(&newest);
    while (!atomic_compare_exchange_weak(&newest, &added->older, added))
        continue;
    return MW_OK;
}
