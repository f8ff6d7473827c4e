/* Outer products. Both operands are packed, and tiles sweep along the output's rows while the next
 * rows arrive, so that with few terms the output streams at the speed of memory. */
#ifndef MW_KERNELS_BODY_OUTER_H
#define MW_KERNELS_BODY_OUTER_H

#include "kernels/body/strip.h"
#include "kernels/body/tuning.h"

/* The left operand is packed in bands of so many output rows: whole tiles, and whole pairs. */
#define BAND (STRIP_ROWS == 6 ? 3 * PAIR : PAIR)
#define OUTER_BANDS (OUTER_ROWS / BAND)
#define OUTER_PANEL_PAIRS (OUTER_PANEL_BYTES / (int64_t)sizeof(pair))
#define OUTER_LONG_STRIPS (OUTER_PANEL_PAIRS / OUTER_TERMS)

typedef struct outer_scratch {
    pair right[OUTER_PANEL_PAIRS];                               /* [strip][term] */
    float left[OUTER_BANDS * OUTER_TERMS * BAND];                /* [band][term][BAND] */
    double totals[OUTER_BANDS * BAND][OUTER_LONG_STRIPS * PAIR]; /* With several chunks only. */
} outer_scratch;

/* A block of the output, and a chunk of the terms. */
typedef struct outer_block {
    int64_t first_row;
    int64_t rows;
    int64_t first_column;
    int64_t columns;
    int64_t first_term;
    int64_t terms;
} outer_block;

static void outer_pack_left(const mw_outer *outer, outer_block block, float *packed)
{
    const mw_dtype dtype = outer->left.dtype;
    const int64_t padded = mw_round_up(block.rows, STRIP_ROWS);
    for (int64_t m = 0; m < block.terms; m++) {
        const char *from =
            element_at(row_at(&outer->left, block.first_term + m), dtype, block.first_row);
        for (int64_t i = 0; i < padded; i += PAIR) {
            pair p = i < block.rows ? pair_load(from, dtype, i, block.rows, MW_FLOAT32) : (pair){0};
            float *to = packed + (i / BAND * block.terms + m) * BAND + i % BAND;
            pair_store_own((char *)to, MW_FLOAT32, p);
        }
    }
}

static void outer_pack_right(const mw_outer *outer, outer_block block, pair *packed)
{
    const mw_dtype dtype = outer->right.dtype;
    const mw_dtype order = outer->out_dtype;
    for (int64_t m = 0; m < block.terms; m++) {
        const char *from =
            element_at(row_at(&outer->right, block.first_term + m), dtype, block.first_column);
        for (int64_t j = 0; j < block.columns; j += PAIR)
            pair_store_own((char *)&packed[j / PAIR * block.terms + m], MW_FLOAT32,
                           pair_load(from, dtype, j, block.columns, order));
    }
}

INLINE const float *outer_left_at(const outer_scratch *scratch, int64_t terms, int64_t row)
{
    return scratch->left + row / BAND * terms * BAND + row % BAND;
}

INLINE char *outer_out_at(const mw_outer *outer, outer_block block, int64_t row)
{
    return place_at(outer->out, outer->out_dtype,
                    (block.first_row + row) * outer->out_stride + block.first_column);
}

/* Adds to `sums`. */
INLINE void outer_tile(const float *left, const pair *right, int64_t terms, pair sums[STRIP_ROWS])
{
    for (; terms >= 4; terms -= 4, left += 4 * BAND, right += 4) {
        UNROLLED
        for (int m = 0; m < 4; m++)
            strip_add_term(STRIP_ROWS, left + m * BAND, 1,
                           pair_load_own((const char *)(right + m), MW_FLOAT32), sums);
    }
    for (; terms > 0; terms--, left += BAND, right++)
        strip_add_term(STRIP_ROWS, left, 1, pair_load_own((const char *)right, MW_FLOAT32), sums);
}

static __attribute__((noinline)) void outer_tile_in_memory(const float *left, const pair *right,
                                                           int64_t terms, pair *parked)
{
    pair sums[STRIP_ROWS];
    strip_copy(STRIP_ROWS, sums, parked);
    outer_tile(left, right, terms, sums);
    strip_copy(STRIP_ROWS, parked, sums);
}

/* A sum for a 16-bit output begins at the old value, which saves an addition. For fp32 the old
 * value comes last, since each term would otherwise be rounded at its magnitude. */
INLINE bool old_comes_first(mw_dtype dtype)
{
    return dtype != MW_FLOAT32;
}

/* Whole tiles along STRIP_ROWS rows of the output. `stride` is in bytes. All of a tile's loads come
 * before its stores: a load waits for an earlier store that lies a multiple of 4 KiB away. */
INLINE void outer_sweep(const mw_dtype dtype, const bool accumulate, const float *left,
                        const pair *right, int64_t terms, int64_t strips, char *out, int64_t stride)
{
    const int64_t bytes = PAIR * mw_float_size(dtype);
    for (int64_t strip = 0; strip < strips; strip++, right += terms, out += bytes) {
        pair sums[STRIP_ROWS];
        UNROLLED
        for (int r = 0; r < STRIP_ROWS; r++) {
            for (int64_t line = 0; line < bytes; line += MW_CACHE_LINE)
                prefetch((uintptr_t)out + (uintptr_t)((STRIP_ROWS + r) * stride + line));
            if (accumulate && old_comes_first(dtype))
                sums[r] = pair_load_own(out + r * stride, dtype);
            else
                sums[r].half[0] = sums[r].half[1] = vec_splat(0);
        }
        outer_tile(left, right, terms, sums);
        UNROLLED
        for (int r = 0; r < STRIP_ROWS; r++)
            if (accumulate && !old_comes_first(dtype))
                sums[r] = pair_add(sums[r], pair_load_own(out + r * stride, dtype));
        UNROLLED
        for (int r = 0; r < STRIP_ROWS; r++)
            pair_store_own(out + r * stride, dtype, sums[r]);
    }
}

/* Each is a function of its own, so that it has all the registers. */
#define DEFINE_SWEEP(dtype, accumulate)                                                            \
    static void sweep_##dtype##_##accumulate(const float *left, const pair *right, int64_t terms,  \
                                             int64_t strips, char *out, int64_t stride)            \
    {                                                                                              \
        outer_sweep(dtype, accumulate, left, right, terms, strips, out, stride);                   \
    }
#define LIST_SWEEP(dtype, accumulate) [dtype][accumulate] = sweep_##dtype##_##accumulate,
#define EACH_SWEEP(f)                                                                              \
    f(MW_FLOAT32, 0) f(MW_FLOAT32, 1) f(MW_BFLOAT16, 0) f(MW_BFLOAT16, 1) f(MW_FLOAT16, 0)         \
        f(MW_FLOAT16, 1)

EACH_SWEEP(DEFINE_SWEEP)

static void (*const outer_sweeps[FLOAT_DTYPES][2])(const float *, const pair *, int64_t, int64_t,
                                                   char *, int64_t) = {EACH_SWEEP(LIST_SWEEP)};

static void outer_write(mw_dtype dtype, bool add_old, char *row, int64_t j, int64_t columns,
                        pair sum)
{
    if (add_old)
        sum = pair_add(sum, pair_load(row, dtype, j, columns, dtype));
    pair_store(row, dtype, j, columns, dtype, sum);
}

/* A packed block whose terms are one chunk. */
static void outer_short(const mw_outer *outer, outer_block block, const outer_scratch *scratch)
{
    const mw_dtype dtype = outer->out_dtype;
    const int64_t stride = outer->out_stride * mw_float_size(dtype);
    const int64_t terms = block.terms;
    const pair *right = scratch->right;
    for (int64_t i = 0; i < block.rows; i += STRIP_ROWS) {
        const int64_t rows = mw_min(STRIP_ROWS, block.rows - i);
        const int64_t whole = rows == STRIP_ROWS ? block.columns / PAIR : 0;
        const float *left = outer_left_at(scratch, terms, i);
        char *out = outer_out_at(outer, block, i);
        outer_sweeps[dtype][outer->accumulate](left, right, terms, whole, out, stride);
        for (int64_t j = whole * PAIR; j < block.columns; j += PAIR) {
            pair sums[STRIP_ROWS] = {0};
            for (int64_t r = 0; outer->accumulate && old_comes_first(dtype) && r < rows; r++)
                sums[r] = pair_load(out + r * stride, dtype, j, block.columns, dtype);
            outer_tile_in_memory(left, right + j / PAIR * terms, terms, sums);
            for (int64_t r = 0; r < rows; r++)
                outer_write(dtype, outer->accumulate && !old_comes_first(dtype), out + r * stride,
                            j, block.columns, sums[r]);
        }
    }
}

static void outer_add_chunk(outer_block block, outer_scratch *scratch)
{
    for (int64_t i = 0; i < block.rows; i += STRIP_ROWS) {
        for (int64_t j = 0; j < block.columns; j += PAIR) {
            union {
                pair pairs[STRIP_ROWS];
                float floats[STRIP_ROWS][PAIR];
            } sums = {0};
            outer_tile_in_memory(outer_left_at(scratch, block.terms, i),
                                 scratch->right + j / PAIR * block.terms, block.terms, sums.pairs);
            for (int r = 0; r < STRIP_ROWS; r++)
                for (int lane = 0; lane < PAIR; lane++)
                    scratch->totals[i + r][j + lane] += sums.floats[r][lane];
        }
    }
}

/* A block with several chunks of terms. */
static void outer_long(const mw_outer *outer, outer_block block, outer_scratch *scratch)
{
    memset(scratch->totals, 0,
           (size_t)mw_round_up(block.rows, STRIP_ROWS) * sizeof *scratch->totals);
    for (block.first_term = 0; block.first_term < outer->terms; block.first_term += OUTER_TERMS) {
        block.terms = mw_min(OUTER_TERMS, outer->terms - block.first_term);
        outer_pack_left(outer, block, scratch->left);
        outer_pack_right(outer, block, scratch->right);
        outer_add_chunk(block, scratch);
    }
    for (int64_t i = 0; i < block.rows; i++) {
        for (int64_t j = 0; j < block.columns; j += PAIR) {
            float sum[PAIR];
            for (int lane = 0; lane < PAIR; lane++)
                sum[lane] = (float)scratch->totals[i][j + lane];
            outer_write(outer->out_dtype, outer->accumulate, outer_out_at(outer, block, i), j,
                        block.columns, pair_load_own((const char *)sum, MW_FLOAT32));
        }
    }
}

static void outer_product(const mw_outer *outer, void *room)
{
    outer_scratch *scratch = room;
    const bool one_chunk = outer->terms <= OUTER_TERMS;
    outer_block block = {.terms = mw_min(outer->terms, OUTER_TERMS)};
    const int64_t strips = mw_divide_up(outer->columns, PAIR);
    const int64_t panels = mw_divide_up(strips, OUTER_PANEL_PAIRS / block.terms);
    const int64_t width = mw_divide_up(strips, panels) * PAIR;
    for (; block.first_row < outer->rows; block.first_row += block.rows) {
        block.rows = mw_min(OUTER_BANDS * BAND, outer->rows - block.first_row);
        if (one_chunk)
            outer_pack_left(outer, block, scratch->left);
        for (int64_t first = 0; first < outer->columns; first += width) {
            block.first_column = first;
            block.columns = mw_min(width, outer->columns - first);
            if (one_chunk) {
                outer_pack_right(outer, block, scratch->right);
                outer_short(outer, block, scratch);
            } else {
                outer_long(outer, block, scratch);
            }
        }
    }
}

#endif
