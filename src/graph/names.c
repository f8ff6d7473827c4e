#include "graph/names.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

mw_status mw_names_enter(mw_names *names, const char *scope)
{
    MW_TRY(mw_array_append(&names->lengths, &names->prefix.count, 1, sizeof(int64_t)));
    if (!scope || !*scope)
        return MW_OK;
    MW_TRY(mw_array_append(&names->prefix, scope, (int64_t)strlen(scope), 1));
    return mw_array_append(&names->prefix, "/", 1, 1);
}

mw_status mw_names_leave(mw_names *names)
{
    if (!names->lengths.count)
        return mw_fail(MW_ERROR_STATE, "there is no scope to leave");
    names->prefix.count = ((int64_t *)names->lengths.data)[--names->lengths.count];
    return MW_OK;
}

static int compare(const void *a, const void *b)
{
    return strcmp(a, b);
}

mw_status mw_names_take(mw_names *names, mw_name_kind kind, const char *name, const char **whole)
{
    const char *prefix = names->prefix.count ? names->prefix.data : "";
    char *ours = NULL;
    if (asprintf(&ours, "%.*s%s", (int)names->prefix.count, prefix, name) < 0)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a name");
    char **found = (char **)tsearch(ours, &names->taken[kind], compare);
    if (found && *found == ours) {
        *whole = ours;
        return MW_OK;
    }
    free(ours);
    return found ? mw_fail(MW_ERROR_ARGUMENT, "another %s has that name",
                           kind == MW_NAME_OF_STAGE ? "stage" : "tensor")
                 : mw_fail(MW_ERROR_MEMORY, "out of memory for a name");
}

void mw_names_release(mw_names *names)
{
    free(names->prefix.data);
    free(names->lengths.data);
    tdestroy(names->taken[MW_NAME_OF_TENSOR], free);
    tdestroy(names->taken[MW_NAME_OF_STAGE], free);
}
