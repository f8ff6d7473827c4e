/* The live blocks of a heap, by offset. Ranks that make the same calls get the same offsets.
 *
 * One thread at a time changes the list, while any number look into it without a lock. */
#ifndef MW_SHMEM_HEAP_BLOCKS_H
#define MW_SHMEM_HEAP_BLOCKS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "megaweave/status.h"

typedef struct mw_extent {
    int64_t offset;
    int64_t bytes;
} mw_extent;

/* All zero when empty. */
typedef struct mw_blocks {
    _Atomic uint64_t version; /* Odd during a change. */
    struct mw_block_table *_Atomic table;
} mw_blocks;

/* The last block that starts at or before `offset`. Its own offset is -1 if there is none. */
mw_extent mw_blocks_find(const mw_blocks *blocks, int64_t offset);

static inline bool mw_extent_holds(mw_extent span, int64_t offset, uint64_t bytes)
{
    return span.offset >= 0 && offset >= span.offset && offset - span.offset <= span.bytes &&
           bytes <= (uint64_t)(span.bytes - (offset - span.offset));
}

/* The lowest free offset for a block; MW_TOO_LARGE on overflow. */
int64_t mw_blocks_place(const mw_blocks *blocks, int64_t bytes, int64_t alignment);

/* The free range around `offset`, which ends at `limit` after the last block. */
mw_extent mw_blocks_gap(const mw_blocks *blocks, int64_t offset, int64_t limit);

mw_status mw_blocks_insert(mw_blocks *blocks, mw_extent span);
void mw_blocks_remove(mw_blocks *blocks, int64_t offset);

/* Calls `visit` for each block in order, and starts again at index 0 if the list changes. Returns
 * their number. */
int64_t mw_blocks_list(const mw_blocks *blocks, void (*visit)(void *, int64_t index, mw_extent),
                       void *context);

void mw_blocks_release(mw_blocks *blocks);

#endif
