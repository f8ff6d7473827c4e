/* An array on the heap that grows at its end. */
#ifndef MW_BASE_ARRAY_H
#define MW_BASE_ARRAY_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/status.h"

/* All zero when empty. Its owner frees `data`. */
typedef struct mw_array {
    void *data;
    int64_t count;
    int64_t room;
} mw_array;

/* Appends `count` items of `item_bytes` each: those at `items`, or zeros if that is null. The data
 * may move. A failure changes nothing. */
mw_status mw_array_append(mw_array *array, const void *items, int64_t count, size_t item_bytes);

#endif
