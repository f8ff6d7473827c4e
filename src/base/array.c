#include "base/array.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

mw_status mw_array_append(mw_array *array, const void *items, int64_t count, size_t item_bytes)
{
    if (count == 0)
        return MW_OK;
    int64_t needed = mw_plus(array->count, count);
    if (needed > array->room) {
        int64_t room = mw_max(needed, mw_plus(mw_times(array->room, 2), 8));
        int64_t bytes = mw_times(room, (int64_t)item_bytes);
        void *data = bytes == MW_TOO_LARGE ? NULL : realloc(array->data, (size_t)bytes);
        if (!data)
            return mw_fail(MW_ERROR_MEMORY, "out of memory for %" PRId64 " items of %zu bytes",
                           needed, item_bytes);
        array->data = data;
        array->room = room;
    }
    char *end = (char *)array->data + (size_t)array->count * item_bytes;
    if (items)
        memcpy(end, items, (size_t)count * item_bytes);
    else
        memset(end, 0, (size_t)count * item_bytes);
    array->count = needed;
    return MW_OK;
}
