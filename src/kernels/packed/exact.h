/* Packed weights at their exact values: decoding, and products with fp32 activations in both
 * directions. No more than a chunk is ever widened.
 *
 * Packed inputs are [chunk of EXACT_TERMS][row][term]. */
#ifndef MW_KERNELS_PACKED_EXACT_H
#define MW_KERNELS_PACKED_EXACT_H

#include "kernels/body/groups.h"
#include "kernels/body/strip.h"
#include "kernels/body/sums.h"
#include "kernels/packed/reader.h"
#include "kernels/packed/widen.h"

_Static_assert(MW_INT8_PADDING % EXACT_TERMS == 0, "packed_bytes has room for whole chunks");

/* Floats from row to row of a decoded chunk. A strip may begin at its last column. */
#define DECODED_PITCH (PACKED_CHUNK + PAIR + LANES)

typedef struct exact_scratch {
    reader readers[2];
    panel unpacked;
    pair widened[EXACT_TERMS];
    float decoded[EXACT_TERMS][DECODED_PITCH];
} exact_scratch;

INLINE void exact_pack_from(const mw_dtype dtype, const mw_product *product, const mw_rows *in,
                            float *packed)
{
    for (int64_t r = 0; r < product->rows; r++) {
        const char *row = row_at(in, r);
        for (int64_t k = 0; k < mw_round_up(product->k_size, MW_INT8_BLOCK); k += PAIR) {
            float *to = packed + (k / EXACT_TERMS * product->rows + r) * EXACT_TERMS;
            pair_store_own((char *)(to + k % EXACT_TERMS), MW_FLOAT32,
                           k < product->k_size
                               ? pair_load(row, dtype, k, product->k_size, MW_FLOAT32)
                               : (pair){0});
        }
    }
}

static void exact_pack(const mw_product *product, const mw_rows *in, void *packed)
{
    FOR_DTYPE(in->dtype, exact_pack_from, product, in, packed);
}

/* Some terms of a strip. */
typedef struct exact_pass {
    const float *weights;
    int64_t pitch, terms;
    fetcher ahead;
    pair sums[STRIP_ROWS];
} exact_pass;

enum {
    TERMS_A_FETCH = MW_INT8_BLOCK / 2
};

INLINE void exact_tile(const int rows, const float *in, exact_pass *pass)
{
    const float *weights = pass->weights;
    const int64_t pitch = pass->pitch;
    fetcher ahead = pass->ahead;
    pair sums[STRIP_ROWS];
    UNROLLED
    for (int r = 0; r < STRIP_ROWS; r++)
        sums[r].half[0] = sums[r].half[1] = vec_splat(0);
    const float *next = in + (int64_t)rows * EXACT_TERMS;
    for (const float *end = in + pass->terms; in < end;) {
        fetch_step(&ahead);
        UNROLLED
        for (int r = 0; r < STRIP_ROWS; r++, next += TERMS_A_FETCH)
            prefetch((uintptr_t)next);
        const float *pause = in + mw_min(TERMS_A_FETCH, end - in);
        do {
            strip_add_term(rows, in, EXACT_TERMS, pair_load_own((const char *)weights, MW_FLOAT32),
                           sums);
            weights += pitch;
            KEEP_POINTER(in);
        } while (++in < pause);
    }
    pass->ahead.at = ahead.at;
    strip_copy(rows, pass->sums, sums);
}

#define DEFINE_EXACT(rows)                                                                         \
    static void exact_##rows(const float *in, exact_pass *pass)                                    \
    {                                                                                              \
        exact_tile(rows, in, pass);                                                                \
    }
#define LIST_EXACT(rows) exact_##rows,

UP_TO(STRIP_ROWS, DEFINE_EXACT)

static void (*const exact_tiles[])(const float *, exact_pass *) = {UP_TO(STRIP_ROWS, LIST_EXACT)};

/* All rows against the terms from `k` on, for the strip from `column` to `end`. */
static void exact_rows(const mw_product *product, const float *packed, int64_t k, int64_t column,
                       int64_t end, exact_pass *pass)
{
    const groups all = groups_of(product->rows, STRIP_ROWS);
    for (int64_t group = 0, row = 0; group < all.count; group++) {
        const int64_t rows = group_rows(all, group);
        exact_tiles[rows - 1](packed + k * product->rows + row * EXACT_TERMS, pass);
        add_sums(product, pass->sums, row, rows, column, end, k == 0);
        row += rows;
    }
}

/* The only row multiplies the values as they are widened. Terms past the end are zero times zero.
 */
INLINE void exact_alone(const code_kind kind, const mw_format *given, const unpacked *first,
                        const float *in, exact_pass *pass)
{
    const mw_format format = *given;
    fetcher ahead = pass->ahead;
    vec sums[2] = {0};
    for (const float *end = in + pass->terms; in < end; first += 2) {
        fetch_step(&ahead);
        fetch_step(&ahead);
        UNROLLED
        for (int word = 0; word < BLOCK_WORDS; word++, in += 4) {
            vec values[2][4];
            widen_word(kind, format, first, word, values[0]);
            widen_word(kind, format, first + 1, word, values[1]);
            UNROLLED
            for (int i = 0; i < 8; i++)
                sums[i % 2] = vec_fma(values[i % 2][i / 2], vec_splat(in[i / 2]), sums[i % 2]);
        }
    }
    pass->ahead.at = ahead.at;
    pass->sums[0] = (pair){{sums[0], sums[1]}};
}

static void exact_strip(const mw_product *product, const float *packed, int64_t column,
                        exact_scratch *scratch)
{
    const mw_weight *matrix = product->matrix;
    const mw_format *format = &scratch->readers->unpacker->format;
    const int64_t first = product->first_column + column;
    exact_pass pass;
    pass.weights = (const float *)scratch->widened;
    pass.pitch = PAIR;
    pass.ahead = fetch_after(matrix->data, matrix->strides.output, first, PAIR);
    for (int64_t v = 0; v < 2; v++)
        reader_seek(&scratch->readers[v], NULL, first + v * LANES,
                    product->first_column + product->columns);
    for (int64_t k = 0; k < product->k_size; k += EXACT_TERMS) {
        const unpacked *weights = scratch->unpacked[k % PACKED_CHUNK / MW_INT8_BLOCK];
        if (k % PACKED_CHUNK == 0) {
            const int64_t bytes = reader_share(scratch->readers, k, PAIR);
            const int64_t early = bytes / (3 + product->rows);
            fill_panel(scratch->readers, k, scratch->unpacked, &pass.ahead, early);
            fetch_spread(&pass.ahead, bytes - early,
                         mw_divide_up(mw_min(PACKED_CHUNK, product->k_size - k), TERMS_A_FETCH) *
                             mw_divide_up(product->rows, STRIP_ROWS));
        }
        pass.terms = mw_min(EXACT_TERMS, product->k_size - k);
        if (product->rows == 1) {
            FOR_KIND(format, exact_alone, weights, packed + k, &pass);
            add_sums(product, pass.sums, 0, 1, column, product->columns, k == 0);
            continue;
        }
        for (int v = 0; v < 2; v++)
            widen(format, weights + v, pass.terms, (vec *)scratch->widened + v);
        exact_rows(product, packed, k, column, product->columns, &pass);
    }
}

static void exact_multiply(const mw_product *product, const void *packed, void *room)
{
    exact_scratch *scratch = room;
    for (int v = 0; v < 2; v++)
        reader_open(&scratch->readers[v], product->matrix, product->k_size);
    for (int64_t column = 0; column < product->columns; column += PAIR)
        exact_strip(product, packed, column, scratch);
    add_bias(product);
}

/* The first reader's chunk at `k`, as LANES rows of `decoded` from `row` on. */
static void decode_chunk(exact_scratch *scratch, int64_t k, int64_t row)
{
    reader *r = scratch->readers;
    const int64_t count = mw_min(PACKED_CHUNK, r->inputs - k);
    const chunk part = reader_chunk(r, k);
    r->unpacker->fill(&part, *scratch->unpacked, &(fetcher){(uintptr_t)scratch});
    for (int64_t done = 0; done < count; done += MW_INT8_BLOCK) {
        widen(&r->unpacker->format, scratch->unpacked[done / MW_INT8_BLOCK], MW_INT8_BLOCK,
              (vec *)scratch->widened);
        for (int64_t at = 0; at < MW_INT8_BLOCK; at += LANES) {
            for (int64_t lane = 0; lane < LANES; lane += 4) {
                vbits words[4];
                load_4_words(lanes_at(&scratch->widened[at], sizeof(pair)), 4 * lane, words);
                UNROLLED
                for (int i = 0; i < 4; i++)
                    vec_store(&scratch->decoded[row + lane + i][done + at], (vec)words[i]);
            }
        }
    }
}

static void decode(const mw_weight *matrix, int64_t inputs, const int64_t *rows, int64_t count,
                   float *out, void *room)
{
    exact_scratch *scratch = room;
    reader_open(scratch->readers, matrix, inputs);
    for (int64_t first = 0; first < count; first += LANES) {
        reader_seek(scratch->readers, rows, first, count);
        for (int64_t k = 0; k < inputs; k += PACKED_CHUNK) {
            decode_chunk(scratch, k, 0);
            for (int64_t r = 0; r < mw_min(LANES, count - first); r++)
                memcpy(place_at(out, MW_FLOAT32, (first + r) * inputs + k), scratch->decoded[r],
                       (size_t)mw_min(PACKED_CHUNK, inputs - k) * sizeof(float));
        }
    }
}

/* The sums run over the matrix's rows, and the columns are its inputs. */
static void exact_multiply_transposed(const mw_product *product, const void *packed, void *room)
{
    exact_scratch *scratch = room;
    const int64_t first = product->first_column;
    exact_pass pass = {.pitch = DECODED_PITCH, .ahead.at = (uintptr_t)scratch};
    reader_open(scratch->readers, product->matrix, product->matrix_inputs);
    for (int64_t k = 0; k < product->k_size; k += EXACT_TERMS) {
        pass.terms = mw_min(EXACT_TERMS, product->k_size - k);
        for (int64_t input = first / PACKED_CHUNK * PACKED_CHUNK; input < first + product->columns;
             input += PACKED_CHUNK) {
            for (int64_t row = 0; row < pass.terms; row += LANES) {
                reader_seek(scratch->readers, NULL, product->first_term + k + row,
                            product->first_term + product->k_size);
                decode_chunk(scratch, input, row);
            }
            const int64_t end = mw_min(product->columns, input + PACKED_CHUNK - first);
            for (int64_t column = mw_max(0, input - first); column < end; column += PAIR) {
                pass.weights = *scratch->decoded + (first + column - input);
                exact_rows(product, packed, k, column, end, &pass);
            }
        }
    }
    add_bias(product);
}

#endif
