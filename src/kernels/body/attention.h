/* Attention over one chunk of keys. Both of its products are the tile of strip.h, whose lanes are
 * keys in the first and a value's elements in the second. So no sum depends on the other rows. */
#ifndef MW_KERNELS_BODY_ATTENTION_H
#define MW_KERNELS_BODY_ATTENTION_H

#include <math.h>

#include "kernels/body/functions.h"
#include "kernels/body/groups.h"
#include "kernels/body/strip.h"

/* A chunk may begin anywhere in a page, and is read in whole vectors. */
#define SCORE_PITCH ((int64_t)MW_CHUNK_KEYS + 2 * (int64_t)MW_PAGE_KEYS + LANES)

/* out[r] = the sum over t of scalars[r][t] * term t. Terms come in runs, a page's each. Distances
 * between terms are in bytes. */
typedef struct attention_pass {
    const float *scalars;
    int64_t scalar_pitch;
    const char *terms;
    int64_t count, step;
    int64_t first_run, leap; /* The terms of the first run, and what lies between two runs. */
    uintptr_t ahead;
    float *out;
    int64_t out_pitch;
} attention_pass;

INLINE void attention_tile(const int rows, const mw_dtype dtype, const attention_pass *given)
{
    const attention_pass pass = *given;
    const float *scalars = pass.scalars;
    const char *term = pass.terms;
    pair sums[STRIP_ROWS];
    UNROLLED
    for (int r = 0; r < STRIP_ROWS; r++)
        sums[r].half[0] = sums[r].half[1] = vec_splat(0);
    for (int64_t done = 0, run = pass.first_run; done < pass.count;
         done += run, run = MW_PAGE_KEYS) {
        for (const float *end = scalars + mw_min(run, pass.count - done); scalars < end;
             scalars++) {
            prefetch((uintptr_t)term + pass.ahead);
            if (PAIR * mw_float_size(dtype) > MW_CACHE_LINE)
                prefetch((uintptr_t)term + pass.ahead + MW_CACHE_LINE);
            strip_add_term(rows, scalars, pass.scalar_pitch, pair_load_own(term, dtype), sums);
            term += pass.step;
        }
        term += done + run < pass.count ? pass.leap : 0;
    }
    UNROLLED
    for (int r = 0; r < STRIP_ROWS; r++)
        if (r < rows)
            pair_store_own((char *)(pass.out + r * pass.out_pitch), MW_FLOAT32,
                           pair_reorder(sums[r], dtype, MW_FLOAT32));
}

#define DEFINE_ATTENTION(rows)                                                                     \
    static void attention_##rows(mw_dtype dtype, const attention_pass *pass)                       \
    {                                                                                              \
        if (dtype == MW_FLOAT32)                                                                   \
            attention_tile(rows, MW_FLOAT32, pass);                                                \
        else if (dtype == MW_BFLOAT16)                                                             \
            attention_tile(rows, MW_BFLOAT16, pass);                                               \
        else                                                                                       \
            attention_tile(rows, MW_FLOAT16, pass);                                                \
    }
#define LIST_ATTENTION(rows) attention_##rows,

UP_TO(STRIP_ROWS, DEFINE_ATTENTION)

static void (*const attention_tiles[])(mw_dtype, const attention_pass *) = {
    UP_TO(STRIP_ROWS, LIST_ATTENTION)};

typedef struct slots {
    int64_t first, end;
} slots;

/* What any of those rows sees of the chunk. Empty if `first` is not before `end`. */
INLINE slots slots_seen(const mw_attention *a, int64_t row, int64_t rows)
{
    slots all = {INT64_MAX, 0};
    for (int64_t r = row; r < row + rows; r++) {
        const slots own = {mw_max(a->first[r], a->chunk),
                           mw_min(a->end[r], a->chunk + MW_CHUNK_KEYS)};
        if (own.first < own.end)
            all = (slots){mw_min(all.first, own.first), mw_max(all.end, own.end)};
    }
    return all;
}

INLINE const char *page_of(const mw_attention *a, int64_t slot)
{
    return element_at(a->pages, a->dtype, slot / MW_PAGE_KEYS * mw_page_elements(a));
}

/* Turns a row's scores, which begin with the chunk, into weights for all of `span`, and writes its
 * state's tail. */
INLINE void weigh(const mw_attention *a, slots own, slots span, float *scores, float *tail)
{
#define LANE_NUMBER(i) (i)
    const vmask lanes = {EACH_LANE(LANE_NUMBER)};
#undef LANE_NUMBER
    const int32_t first = own.first < own.end ? (int32_t)(own.first - a->chunk) : 0;
    const int32_t end = own.first < own.end ? (int32_t)(own.end - a->chunk) : 0;
    const int32_t from = (int32_t)((span.first - a->chunk) / LANES * LANES);
    vec top = vec_splat(-INFINITY);
    for (int32_t at = from; at < span.end - a->chunk; at += LANES) {
        const vmask is_seen = (lanes + at >= first) & (lanes + at < end);
        const vec score =
            vec_select(is_seen, vec_load(scores + at) * a->scale, vec_splat(-INFINITY));
        top = vec_select(score > top, score, top);
        vec_store(scores + at, score);
    }
    float largest = -INFINITY;
    for (int lane = 0; lane < LANES; lane++)
        largest = top[lane] > largest ? top[lane] : largest;
    vec sum = vec_splat(0);
    for (int32_t at = from; at < span.end - a->chunk; at += LANES) {
        const exponential parts = exp_of_negative(vec_load(scores + at) - (end ? largest : 0));
        const vec weight = vec_fma(parts.scale, parts.excess, parts.scale);
        sum += weight;
        vec_store(scores + at, weight);
    }
    tail[0] = largest;
    tail[1] = vec_total(sum);
}

static void merge(float *state, const float *other, int64_t value_pitch)
{
    float *tail = state + value_pitch;
    const float *other_tail = other + value_pitch;
    if (other_tail[1] == 0)
        return;
    const bool is_larger = other_tail[0] > tail[0];
    const float ours = is_larger ? expf(tail[0] - other_tail[0]) : 1;
    const float theirs = is_larger ? 1 : expf(other_tail[0] - tail[0]);
    for (int64_t i = 0; i < value_pitch; i += LANES)
        vec_store(state + i, multiply_add(vec_load(other + i), theirs, vec_load(state + i) * ours));
    tail[0] = is_larger ? other_tail[0] : tail[0];
    tail[1] = tail[1] * ours + other_tail[1] * theirs;
}

/* The keys' first elements as [key][value_pitch], from the page of `span.first` on. */
static void transpose_keys(const mw_attention *a, slots span, float *values)
{
    for (int64_t slot = span.first / MW_PAGE_KEYS * MW_PAGE_KEYS; slot < span.end; slot += PAIR) {
        const char *keys = element_at(page_of(a, slot), a->dtype, slot % MW_PAGE_KEYS);
        for (int64_t first = 0; first < a->value_pitch; first += LANES) {
            vec squares[2][LANES];
            for (int64_t i = 0; i < LANES; i++) {
                const int64_t element = mw_min(first + i, a->key_size - 1);
                const pair p =
                    pair_load(keys, a->dtype, element * MW_PAGE_KEYS, INT64_MAX, MW_FLOAT32);
                squares[0][i] = p.half[0];
                squares[1][i] = p.half[1];
            }
            for (int64_t half = 0; half < 2; half++) {
                square_transpose(squares[half]);
                for (int64_t i = 0; i < LANES; i++)
                    vec_store(values + (half * LANES + i) * a->value_pitch + first,
                              squares[half][i]);
            }
        }
        values += PAIR * a->value_pitch;
    }
}

/* Scores of a group of rows, from the page of the chunk's first slot on. */
static void score(const mw_attention *a, int64_t row, int64_t rows, slots span, float *scores)
{
    const int64_t size = mw_float_size(a->dtype);
    const int64_t origin = a->chunk / MW_PAGE_KEYS * MW_PAGE_KEYS;
    attention_pass pass = {.scalars = a->queries + row * a->key_size,
                           .scalar_pitch = a->key_size,
                           .count = a->key_size,
                           .step = MW_PAGE_KEYS * size,
                           .first_run = a->key_size,
                           .ahead = (uintptr_t)(mw_page_elements(a) * size),
                           .out_pitch = SCORE_PITCH};
    for (int64_t slot = span.first / PAIR * PAIR; slot < span.end; slot += PAIR) {
        pass.terms = page_of(a, slot) + slot % MW_PAGE_KEYS * size;
        pass.out = scores + (slot - origin);
        /* The last page fetches the first values. */
        if (slot + PAIR >= span.end && !a->values_in_keys)
            pass.ahead = (uintptr_t)(page_of(a, span.first) + a->key_size * pass.step - pass.terms);
        attention_tiles[rows - 1](a->dtype, &pass);
    }
}

/* `pass` has the weights and the output. `transposed` begins with the slot `origin`. */
static void sum_values(const mw_attention *a, int64_t rows, slots span, const float *transposed,
                       int64_t origin, attention_pass pass)
{
    const mw_dtype dtype = a->values_in_keys ? MW_FLOAT32 : a->dtype;
    const int64_t size = mw_float_size(dtype);
    pass.count = pass.first_run = span.end - span.first;
    pass.step = a->value_pitch * size;
    if (a->values_in_keys) {
        pass.terms = (const char *)transposed + (span.first - origin) * pass.step;
    } else {
        pass.leap = a->key_size * MW_PAGE_KEYS * size;
        pass.terms = page_of(a, span.first) + pass.leap + span.first % MW_PAGE_KEYS * pass.step;
        pass.first_run = MW_PAGE_KEYS - span.first % MW_PAGE_KEYS;
        pass.ahead = (uintptr_t)(mw_page_elements(a) * size);
    }
    for (int64_t column = 0; column < a->value_pitch; column += PAIR) {
        attention_tiles[rows - 1](dtype, &pass);
        pass.terms += PAIR * size;
        pass.out += PAIR;
    }
}

static bool is_finite(const float *values, int64_t count)
{
    vec zeros = vec_splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        zeros += vec_load(values + i) * 0;
    return vec_total(zeros) == 0;
}

static void attend(const mw_attention *a, float *room)
{
    const int64_t pitch = a->value_pitch + MW_STATE_TAIL;
    const groups all = groups_of(a->rows, STRIP_ROWS);
    const slots whole = slots_seen(a, 0, a->rows);
    const int64_t origin = whole.first / MW_PAGE_KEYS * MW_PAGE_KEYS;
    float *transposed = room + a->rows * pitch;
    _Alignas(MW_CACHE_LINE) float scores[STRIP_ROWS * SCORE_PITCH];
    float *weights = scores + a->chunk % MW_PAGE_KEYS;
    if (a->values_in_keys && whole.first < whole.end)
        transpose_keys(a, whole, transposed);
    for (int64_t group = 0, row = 0; group < all.count; row += group_rows(all, group++)) {
        const int64_t rows = group_rows(all, group);
        const slots span = slots_seen(a, row, rows);
        if (span.first >= span.end)
            continue;
        score(a, row, rows, span, scores);
        for (int64_t r = 0; r < rows; r++)
            weigh(a, slots_seen(a, row + r, 1), span, weights + r * SCORE_PITCH,
                  room + r * pitch + a->value_pitch);
        attention_pass pass = {.scalars = weights + (span.first - a->chunk),
                               .scalar_pitch = SCORE_PITCH,
                               .out = room,
                               .out_pitch = pitch};
        sum_values(a, rows, span, transposed, origin, pass);
        for (int64_t r = 0; r < rows; r++) {
            const slots own = slots_seen(a, row + r, 1);
            if (own.first >= own.end)
                continue;
            /* A weight of zero does not hide a NaN among the values that only other rows see. */
            pass.scalars = weights + r * SCORE_PITCH + (own.first - a->chunk);
            pass.out = room + r * pitch;
            if (own.end - own.first < span.end - span.first && !is_finite(pass.out, a->value_pitch))
                sum_values(a, 1, own, transposed, origin, pass);
            merge(a->states + (row + r) * pitch, pass.out, a->value_pitch);
        }
    }
}

#endif
