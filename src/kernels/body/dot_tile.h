/* The register tile of dot.h: up to DOT_ROWS inputs by DOT_COLUMNS weight rows, with its lanes
 * along K. A set that defines OWN_DOT_TILE brings its own. */
#ifndef MW_KERNELS_BODY_DOT_TILE_H
#define MW_KERNELS_BODY_DOT_TILE_H

#include "kernels/body/pair.h"
#include "kernels/body/tuning.h"

/* Terms of one iteration of the inner loop: a cache line of 16-bit weights. */
#define DOT_STEP ((int64_t)32)

/* A tile's results, row after row. */
typedef union dot_totals {
    quad quads[DOT_ROWS * DOT_COLUMNS / 4];
    float floats[DOT_ROWS][DOT_COLUMNS];
} dot_totals;

/* On a core that two threads share, the count of instructions limits the speed. So each case
 * prefetches in the way that costs it least. */
typedef enum dot_prefetch {
    DOT_JUST_AHEAD, /* The only group of inputs: a little ahead of each load. */
    DOT_ALL_PARTS,  /* A few groups: the next block, in every part. */
    DOT_ONE_PART    /* Many groups: one line a step of the next block, in one part at a time. */
} dot_prefetch;

typedef struct dot_cursor {
    uintptr_t ahead; /* What to prefetch next, */
    uintptr_t pace;  /* how far that moves with each step, */
    uintptr_t far;   /* and where the same place is in the next part. */
} dot_cursor;

/* Adds the products with `bytes` of each weight row, a positive number of steps, to `totals`. */
INLINE void dot_tile(int rows, mw_dtype dtype, dot_prefetch way, const vec *in,
                     const char *const weights[DOT_COLUMNS], int64_t bytes, dot_cursor *cursor,
                     dot_totals *totals);

INLINE void dot_fold(const int rows, const vec *sums, dot_totals *totals)
{
    UNROLLED
    for (int i = 0; i < DOT_ROWS * DOT_COLUMNS; i += 4)
        if (i < rows * DOT_COLUMNS)
            totals->quads[i / 4] += vec_totals(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
}

#ifndef OWN_DOT_TILE
INLINE void dot_step(const int rows, const mw_dtype dtype, const vec *in,
                     const char *const *weights, int64_t offset, vec *sums)
{
    UNROLLED
    for (int v = 0; v < DOT_STEP / LANES; v++) {
        vec w[DOT_COLUMNS];
        UNROLLED
        for (int c = 0; c < DOT_COLUMNS; c++)
            w[c] = pair_load_own(element_at(weights[c] + offset, dtype, v / 2 * PAIR), dtype)
                       .half[v % 2];
        UNROLLED
        for (int i = 0; i < DOT_ROWS * DOT_COLUMNS; i++)
            if (i < rows * DOT_COLUMNS)
                sums[i] = vec_fma(w[i % DOT_COLUMNS], in[v * rows + i / DOT_COLUMNS], sums[i]);
    }
}

INLINE void dot_tile(const int rows, const mw_dtype dtype, const dot_prefetch way, const vec *in,
                     const char *const weights[DOT_COLUMNS], int64_t bytes, dot_cursor *cursor,
                     dot_totals *totals)
{
    const int64_t step_bytes = DOT_STEP * mw_float_size(dtype);
    vec sums[DOT_ROWS * DOT_COLUMNS];
    UNROLLED
    for (int i = 0; i < DOT_ROWS * DOT_COLUMNS; i++)
        sums[i] = vec_splat(0);
    int64_t offset = 0;
    do {
        UNROLLED
        for (uintptr_t c = 0; c < DOT_COLUMNS; c++) {
            uintptr_t line = way == DOT_JUST_AHEAD
                                 ? (uintptr_t)(weights[c] + offset) + STREAM_AHEAD_BYTES
                                 : cursor->ahead + c * cursor->far;
            if (way != DOT_ONE_PART || c == 0)
                prefetch(line);
            if (way != DOT_ONE_PART && step_bytes > MW_CACHE_LINE)
                prefetch(line + MW_CACHE_LINE);
        }
        cursor->ahead += cursor->pace;
        dot_step(rows, dtype, in, weights, offset, sums);
        in += DOT_STEP / LANES * rows;
        offset += step_bytes;
    } while (offset < bytes);
    dot_fold(rows, sums, totals);
}
#endif

#endif
