/* Kernels on a few long rows at once, each in its own dtype. */
#ifndef MW_KERNELS_BODY_BLEND_H
#define MW_KERNELS_BODY_BLEND_H

#include "kernels/body/pair.h"

/* A row's dtype is tested once for so many pairs, whose sums keep the FMA units busy. */
#define SPAN_PAIRS 4
#define SPAN (SPAN_PAIRS * PAIR)

/* Rows that `dots` takes side by side. */
#define DOTS_ROWS 4

typedef struct span {
    pair pairs[SPAN_PAIRS];
} span;

INLINE void span_load_as(const mw_dtype dtype, const char *from, const mw_dtype order, span *to)
{
    UNROLLED
    for (int p = 0; p < SPAN_PAIRS; p++) {
        pair loaded =
            pair_reorder(pair_load_own(element_at(from, dtype, p * PAIR), dtype), dtype, order);
        to->pairs[p].half[0] = loaded.half[0];
        to->pairs[p].half[1] = loaded.half[1];
    }
}

INLINE void span_store_as(const mw_dtype dtype, char *to, const mw_dtype order, const span *from)
{
    UNROLLED
    for (int p = 0; p < SPAN_PAIRS; p++)
        pair_store_own(place_at(to, dtype, p * PAIR), dtype,
                       pair_reorder(from->pairs[p], order, dtype));
}

INLINE void span_load(mw_row row, int64_t index, const mw_dtype order, span *to)
{
    FOR_DTYPE(row.dtype, span_load_as, element_at(row.data, row.dtype, index), order, to);
}

INLINE void span_store(mw_row row, int64_t index, const mw_dtype order, const span *from)
{
    FOR_DTYPE(row.dtype, span_store_as, place_at(row.data, row.dtype, index), order, from);
}

INLINE void blend_spans(const mw_blend *given, int64_t count, const mw_dtype order)
{
    const int terms = given->terms;
    const int outputs = given->outputs;
    for (int64_t j = 0; j < count; j += SPAN) {
        span in[MW_BLEND_ROWS];
        for (int k = 0; k < terms; k++)
            span_load(given->in[k], j, order, &in[k]);
        for (int i = 0; i < outputs; i++) {
            span sum;
            UNROLLED
            for (int v = 0; v < 2 * SPAN_PAIRS; v++)
                sum.pairs[v / 2].half[v % 2] = vec_splat(0);
            for (int k = 0; k < terms; k++) {
                vec weight = vec_splat(given->weights[i][k]);
                UNROLLED
                for (int v = 0; v < 2 * SPAN_PAIRS; v++)
                    sum.pairs[v / 2].half[v % 2] = vec_fma(in[k].pairs[v / 2].half[v % 2], weight,
                                                           sum.pairs[v / 2].half[v % 2]);
            }
            span_store(given->out[i], j, order, &sum);
        }
    }
}

static void blend(const mw_blend *given, int64_t count)
{
    const int64_t whole = count / SPAN * SPAN;
    int bfloat16_rows = 0;
    for (int k = 0; k < given->terms; k++)
        bfloat16_rows += given->in[k].dtype == MW_BFLOAT16;
    for (int i = 0; i < given->outputs; i++)
        bfloat16_rows += given->out[i].dtype == MW_BFLOAT16;
    if (2 * bfloat16_rows > given->terms + given->outputs)
        blend_spans(given, whole, MW_BFLOAT16);
    else
        blend_spans(given, whole, MW_FLOAT32);
    for (int64_t j = whole; j < count; j += PAIR) {
        pair in[MW_BLEND_ROWS];
        for (int k = 0; k < given->terms; k++)
            in[k] = pair_load(given->in[k].data, given->in[k].dtype, j, count, MW_FLOAT32);
        for (int i = 0; i < given->outputs; i++) {
            vec low = vec_splat(0);
            vec high = vec_splat(0);
            for (int k = 0; k < given->terms; k++) {
                low = vec_fma(in[k].half[0], vec_splat(given->weights[i][k]), low);
                high = vec_fma(in[k].half[1], vec_splat(given->weights[i][k]), high);
            }
            pair_store(given->out[i].data, given->out[i].dtype, j, count, MW_FLOAT32,
                       (pair){{low, high}});
        }
    }
}

INLINE quad dots_tile(const mw_dtype one_dtype, const void *one, const char *const *rows,
                      const mw_dtype dtype, int64_t count)
{
    vec sums[DOTS_ROWS][2];
    UNROLLED
    for (int r = 0; r < DOTS_ROWS; r++)
        sums[r][0] = sums[r][1] = vec_splat(0);
    const int64_t whole = count / PAIR * PAIR;
    for (int64_t j = 0; j < whole; j += PAIR) {
        pair x =
            pair_reorder(pair_load_own(element_at(one, one_dtype, j), one_dtype), one_dtype, dtype);
        UNROLLED
        for (int r = 0; r < DOTS_ROWS; r++) {
            pair y = pair_load_own(element_at(rows[r], dtype, j), dtype);
            sums[r][0] = vec_fma(y.half[0], x.half[0], sums[r][0]);
            sums[r][1] = vec_fma(y.half[1], x.half[1], sums[r][1]);
        }
    }
    return vec_totals(sums[0][0] + sums[0][1], sums[1][0] + sums[1][1], sums[2][0] + sums[2][1],
                      sums[3][0] + sums[3][1]);
}

INLINE quad dots_with(const mw_dtype dtype, mw_row one, const char *const *rows, int64_t count)
{
    return FOR_DTYPE(one.dtype, dots_tile, one.data, rows, dtype, count);
}

static void dots(mw_row one, const mw_rows *many, int64_t rows, int64_t count, float *out)
{
    const mw_dtype dtype = many->dtype;
    const int64_t whole = count / PAIR * PAIR;
    for (int64_t first = 0; first < rows; first += DOTS_ROWS) {
        /* A last tile that lacks rows repeats one. */
        const char *from[DOTS_ROWS];
        for (int r = 0; r < DOTS_ROWS; r++)
            from[r] = row_at(many, mw_min(first + r, rows - 1));
        quad sums = FOR_DTYPE(dtype, dots_with, one, from, count);
        for (int r = 0; r < DOTS_ROWS && first + r < rows; r++) {
            float sum = sums[r];
            if (whole < count) {
                pair x = pair_load(one.data, one.dtype, whole, count, MW_FLOAT32);
                pair y = pair_load(from[r], dtype, whole, count, MW_FLOAT32);
                sum += vec_total(x.half[0] * y.half[0] + x.half[1] * y.half[1]);
            }
            memcpy(place_at(out, MW_FLOAT32, first + r), &sum, sizeof sum);
        }
    }
}

static void times(mw_row a, mw_row b, float factor, bool accumulate, int64_t count, mw_row out)
{
    int64_t j = 0;
    for (; j + SPAN <= count; j += SPAN) {
        span x;
        span y;
        span_load(a, j, MW_FLOAT32, &x);
        span_load(b, j, MW_FLOAT32, &y);
        UNROLLED
        for (int v = 0; v < 2 * SPAN_PAIRS; v++)
            x.pairs[v / 2].half[v % 2] =
                x.pairs[v / 2].half[v % 2] * factor * y.pairs[v / 2].half[v % 2];
        if (accumulate) {
            span_load(out, j, MW_FLOAT32, &y);
            UNROLLED
            for (int p = 0; p < SPAN_PAIRS; p++)
                x.pairs[p] = pair_add(x.pairs[p], y.pairs[p]);
        }
        span_store(out, j, MW_FLOAT32, &x);
    }
    for (; j < count; j += PAIR) {
        pair x = pair_load(a.data, a.dtype, j, count, MW_FLOAT32);
        pair y = pair_load(b.data, b.dtype, j, count, MW_FLOAT32);
        x = (pair){{x.half[0] * factor * y.half[0], x.half[1] * factor * y.half[1]}};
        if (accumulate)
            x = pair_add(x, pair_load(out.data, out.dtype, j, count, MW_FLOAT32));
        pair_store(out.data, out.dtype, j, count, MW_FLOAT32, x);
    }
}

#endif
