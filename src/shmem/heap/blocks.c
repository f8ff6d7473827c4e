#include "shmem/heap/blocks.h"

#include <sched.h>
#include <stdlib.h>

#include "base/sizes.h"

/* A table that was outgrown stays until the end, since a reader may still be in it. */
typedef struct mw_block_table {
    struct mw_block_table *outgrown;
    int64_t capacity;
    _Atomic int64_t count;
    struct {
        _Atomic int64_t offset;
        _Atomic int64_t bytes;
    } entries[];
} table;

static int64_t count_of(const table *t)
{
    return t ? t->count : 0;
}

static mw_extent span_at(const table *t, int64_t index)
{
    return (mw_extent){t->entries[index].offset, t->entries[index].bytes};
}

static void set_span(table *t, int64_t index, mw_extent span)
{
    atomic_store_explicit(&t->entries[index].offset, span.offset, memory_order_release);
    atomic_store_explicit(&t->entries[index].bytes, span.bytes, memory_order_release);
}

/* An empty block takes room too, so that its address is its own. */
static int64_t end_of(mw_extent span)
{
    return mw_plus(span.offset, mw_max(span.bytes, 1));
}

/* How many blocks start at or before `offset`. */
static int64_t count_up_to(const table *t, int64_t offset)
{
    int64_t low = 0;
    for (int64_t high = count_of(t); low < high;) {
        int64_t middle = (low + high) / 2;
        if (t->entries[middle].offset <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static uint64_t settled_version(const mw_blocks *blocks)
{
    uint64_t version = 0;
    while ((version = blocks->version) % 2)
        sched_yield();
    return version;
}

mw_extent mw_blocks_find(const mw_blocks *blocks, int64_t offset)
{
    for (;;) {
        uint64_t version = settled_version(blocks);
        const table *t = blocks->table;
        int64_t before = count_up_to(t, offset);
        mw_extent span = before ? span_at(t, before - 1) : (mw_extent){.offset = -1};
        if (blocks->version == version)
            return span;
    }
}

int64_t mw_blocks_list(const mw_blocks *blocks, void (*visit)(void *, int64_t index, mw_extent),
                       void *context)
{
    for (;;) {
        uint64_t version = settled_version(blocks);
        const table *t = blocks->table;
        int64_t count = count_of(t);
        for (int64_t i = 0; i < count; i++)
            visit(context, i, span_at(t, i));
        if (blocks->version == version)
            return count;
    }
}

int64_t mw_blocks_place(const mw_blocks *blocks, int64_t bytes, int64_t alignment)
{
    const table *t = blocks->table;
    mw_extent wanted = {.bytes = bytes};
    for (int64_t i = 0; i < count_of(t) && end_of(wanted) > t->entries[i].offset; i++)
        wanted.offset = mw_round_up(end_of(span_at(t, i)), alignment);
    return wanted.offset;
}

mw_extent mw_blocks_gap(const mw_blocks *blocks, int64_t offset, int64_t limit)
{
    const table *t = blocks->table;
    int64_t before = count_up_to(t, offset);
    int64_t start = before ? end_of(span_at(t, before - 1)) : 0;
    return (mw_extent){start, (before < count_of(t) ? t->entries[before].offset : limit) - start};
}

mw_status mw_blocks_insert(mw_blocks *blocks, mw_extent span)
{
    table *t = blocks->table;
    int64_t count = count_of(t);
    if (!t || count == t->capacity) {
        int64_t capacity = 2 * count + 16;
        table *larger = calloc(1, sizeof *larger + (size_t)capacity * sizeof *larger->entries);
        if (!larger)
            return mw_fail(MW_ERROR_MEMORY, "out of memory for the list of blocks");
        larger->outgrown = t;
        larger->capacity = capacity;
        larger->count = count;
        for (int64_t i = 0; i < count; i++)
            set_span(larger, i, span_at(t, i));
        blocks->table = t = larger;
    }
    int64_t place = count_up_to(t, span.offset);
    blocks->version++;
    for (int64_t i = count; i > place; i--)
        set_span(t, i, span_at(t, i - 1));
    set_span(t, place, span);
    t->count++;
    blocks->version++;
    return MW_OK;
}

void mw_blocks_remove(mw_blocks *blocks, int64_t offset)
{
    table *t = blocks->table;
    int64_t next = count_up_to(t, offset);
    blocks->version++;
    for (int64_t i = next; i < t->count; i++)
        set_span(t, i - 1, span_at(t, i));
    t->count--;
    blocks->version++;
}

void mw_blocks_release(mw_blocks *blocks)
{
    for (table *t = blocks->table, *next = NULL; t; t = next) {
        next = t->outgrown;
        free(t);
    }
    blocks->table = NULL;
}
