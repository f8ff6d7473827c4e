#include "runtime/registry.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/structs.h"

typedef struct entry {
    struct entry *next;
    mw_task_type type;
    char name[];
} entry;

/* A list without a lock, so that a fork at any moment leaves it usable. */
static _Atomic(entry *) entries;

static const mw_task_type *find_from(const entry *at, const char *name)
{
    while (at && strcmp(at->name, name) != 0)
        at = at->next;
    return at ? &at->type : NULL;
}

const mw_task_type *mw_registry_find(const char *name)
{
    return find_from(atomic_load(&entries), name);
}

mw_status mw_task_register(const mw_task_type *given)
{
    mw_task_type type;
    MW_TRY(mw_struct_read("mw_task_type", given, sizeof type, &type));
    if (!type.name || !*type.name || !type.run)
        return mw_fail(MW_ERROR_ARGUMENT, "a task type needs a name and a function to run");
    entry *head = atomic_load(&entries);
    const mw_task_type *known = find_from(head, type.name);
    if (!known) {
        size_t bytes = strlen(type.name) + 1;
        entry *added = malloc(sizeof *added + bytes);
        if (!added)
            return mw_fail(MW_ERROR_MEMORY, "out of memory for task type \"%s\"", type.name);
        memcpy(added->name, type.name, bytes);
        added->type = type;
        added->type.name = added->name;
        do {
            added->next = head;
            if (atomic_compare_exchange_strong(&entries, &head, added))
                return MW_OK;
        } while (!(known = find_from(head, type.name)));
        free(added);
    }
    if (known->run != type.run || (known->region && type.region && known->region != type.region) ||
        (known->flops && type.flops && known->flops != type.flops) ||
        (known->cut && type.cut && known->cut != type.cut))
        return mw_fail(MW_ERROR_ARGUMENT, "another function is registered as task type \"%s\"",
                       type.name);
    return MW_OK;
}
