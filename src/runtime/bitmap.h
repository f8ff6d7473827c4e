/* The scheduler's bitmaps. Any thread may call these at any time. Setting a bit releases, and
 * finding it acquires. */
#ifndef MW_RUNTIME_BITMAP_H
#define MW_RUNTIME_BITMAP_H

#include "runtime/scheduler_state.h"

enum {
    MW_LINE_WORDS = MW_CACHE_LINE / 8
};

MW_SHARED uint64_t mw_bit(int64_t position)
{
    return (uint64_t)1 << (position % 64);
}

MW_SHARED bool mw_bitmap_has_lines(const mw_bitmap *map)
{
#ifdef MW_DEVICE
    (void)map;
    return false;
#else
    return map->lines;
#endif
}

MW_SHARED void mw_bitmap_set(const mw_bitmap *map, int64_t word, uint64_t bits)
{
    mw_or_release(&map->words[word], bits);
    if (mw_bitmap_has_lines(map))
        mw_or_release(&map->lines[word / MW_LINE_WORDS / 64], mw_bit(word / MW_LINE_WORDS));
}

/* Returns whether it was set. */
MW_SHARED bool mw_bitmap_clear(const mw_bitmap *map, int64_t position)
{
    return mw_and_acq_rel(&map->words[position / 64], ~mw_bit(position)) & mw_bit(position);
}

MW_SHARED bool mw_line_has_bits(const mw_bitmap *map, int64_t line)
{
    uint64_t any = 0;
    for (int i = 0; i < MW_LINE_WORDS; i++)
        any |= mw_load_relaxed(&map->words[line * MW_LINE_WORDS + i]);
    return any;
}

/* The first line from `line` on that has bits, or one from `end` on. It takes down the flags of
 * empty lines. A bit that was set just before is then seen by the second look, which puts the flag
 * back. */
MW_SHARED int64_t mw_next_line(const mw_bitmap *map, int64_t line, int64_t end)
{
    while (line < end) {
        uint64_t *flags = &map->lines[line / 64];
        uint64_t later = mw_load_acquire(flags) >> (line % 64);
        line += later ? mw_lowest_bit(later) : 64 - line % 64;
        if (!later)
            continue;
        if (mw_line_has_bits(map, line))
            break;
        mw_and_acq_rel(flags, ~mw_bit(line));
        if (mw_line_has_bits(map, line)) {
            mw_or_release(flags, mw_bit(line));
            break;
        }
        line++;
    }
    return line;
}

/* Moves `*word` to the first word before `end` that has bits, and returns those. 0 if there is
 * none. */
MW_SHARED uint64_t mw_bitmap_next(const mw_bitmap *map, int64_t *word, int64_t end)
{
    for (; *word < end; ++*word) {
        if (mw_bitmap_has_lines(map) && *word % MW_LINE_WORDS == 0)
            *word = MW_LINE_WORDS *
                    mw_next_line(map, *word / MW_LINE_WORDS, mw_divide_up(end, MW_LINE_WORDS));
        uint64_t bits = *word < end ? mw_load_acquire(&map->words[*word]) : 0;
        if (bits)
            return bits;
    }
    return 0;
}

#endif
