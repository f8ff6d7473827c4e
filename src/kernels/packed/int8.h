/* Products of packed weights with activations in 8 bits. One row multiplies the blocks as they are
 * unpacked. More rows share a panel of them in L1. */
#ifndef MW_KERNELS_PACKED_INT8_H
#define MW_KERNELS_PACKED_INT8_H

#include "kernels/body/groups.h"
#include "kernels/body/sums.h"
#include "kernels/packed/reader.h"

typedef struct int8_scratch {
    reader readers[2];
    panel unpacked;
} int8_scratch;

/* Some rows against a panel. */
typedef struct int8_pass {
    const unpacked *weights;
    const mw_int8_block *const *in;
    int64_t first_block, blocks;
    int shift;
    fetcher ahead;
    pair sums[INT8_ROWS];
} int8_pass;

INLINE void int8_tile(const mw_format format, const int rows, int8_pass *pass)
{
    const mw_int8_block *in[INT8_ROWS];
    vec totals[INT8_ROWS][2];
    fetcher ahead = pass->ahead;
    UNROLLED
    for (int r = 0; r < INT8_ROWS; r++) {
        in[r] = pass->in[r < rows ? r : 0] + pass->first_block;
        totals[r][0] = totals[r][1] = vec_splat(0);
    }
    const unpacked *end = pass->weights + 2 * pass->blocks;
    for (const unpacked *weights = pass->weights; weights < end; weights += 2) {
        fetch_step(&ahead);
        add_block(format, pass->shift, rows, 2, weights, in, totals);
        UNROLLED
        for (int r = 0; r < INT8_ROWS; r++)
            in[r]++;
    }
    pass->ahead.at = ahead.at;
    UNROLLED
    for (int r = 0; r < INT8_ROWS; r++)
        if (r < rows)
            pass->sums[r] = (pair){{totals[r][0], totals[r][1]}};
}

/* Formats share a tile if they differ only in their zero, or in bits that this set treats alike. */
#define TILE_BITS(bits)                                                                            \
    (DOT_WORDS(bits) == DOT_WORDS(8) ? 8 : DOT_WORDS(bits) == DOT_WORDS(4) ? 4 : 6)
#define DEFINE_INT8(rows, size, has_zero, width)                                                   \
    static void int8_##rows##_##size##_##has_zero##_##width(int8_pass *pass)                       \
    {                                                                                              \
        if (TILE_BITS(width) == (width))                                                           \
            int8_tile((mw_format){.group = (size), .bits = (width), .zero = (has_zero)}, rows,     \
                      pass);                                                                       \
    }
#define LIST_INT8(rows, size, has_zero, width)                                                     \
    [(size) / 32][has_zero][(width) / 2 - 2][(rows)-1] =                                           \
        int8_##rows##_##size##_##has_zero##_##width,
#define EACH_WIDTH(f, rows, size, has_zero)                                                        \
    f(rows, size, has_zero, 4) f(rows, size, has_zero, 6) f(rows, size, has_zero, 8)
#define EACH_INT8(f, rows)                                                                         \
    EACH_WIDTH(f, rows, 16, 0)                                                                     \
    EACH_WIDTH(f, rows, 16, 1) EACH_WIDTH(f, rows, 32, 0) EACH_WIDTH(f, rows, 32, 1)
#define DEFINE_INT8S(rows) EACH_INT8(DEFINE_INT8, rows)
#define LIST_INT8S(rows) EACH_INT8(LIST_INT8, rows)

UP_TO(INT8_ROWS, DEFINE_INT8S)

typedef void int8_function(int8_pass *pass);
static int8_function *const int8_tiles[2][2][3][INT8_ROWS] = {UP_TO(INT8_ROWS, LIST_INT8S)};

static void int8_stream(const mw_product *product, const mw_int8_block *in, reader *r)
{
    const mw_weight *matrix = product->matrix;
    const int64_t end = product->first_column + product->columns;
    for (int64_t row = product->first_column; row < end; row += LANES) {
        fetcher ahead = fetch_after(matrix->data, matrix->strides.output, row, LANES);
        vec sum = vec_splat(0);
        reader_seek(r, NULL, row, end);
        for (int64_t k = 0; k < product->k_size; k += PACKED_CHUNK) {
            const chunk part = reader_chunk(r, k);
            r->unpacker->dot(&part, in + k / MW_INT8_BLOCK, &ahead, &sum);
        }
        char *out = place_at(product->out, MW_FLOAT32, row - product->first_column);
        if (end - row >= LANES)
            vec_store(out, sum);
        else
            memcpy(out, &sum, (size_t)(end - row) * sizeof(float));
    }
}

static void int8_strip(const mw_product *product, const mw_int8_block *const *in, int64_t column,
                       int8_scratch *scratch)
{
    const mw_weight *matrix = product->matrix;
    const mw_format *format = &scratch->readers->unpacker->format;
    int8_function *const *tiles =
        int8_tiles[format->group / 32][format->zero != 0][TILE_BITS(format->bits) / 2 - 2];
    const groups all = groups_of(product->rows, INT8_ROWS);
    const int64_t first = product->first_column + column;
    int8_pass pass;
    pass.weights = *scratch->unpacked;
    pass.shift = shift_of(*format);
    pass.ahead = fetch_after(matrix->data, matrix->strides.output, first, PAIR);
    for (int64_t v = 0; v < 2; v++)
        reader_seek(&scratch->readers[v], NULL, first + v * LANES,
                    product->first_column + product->columns);
    for (int64_t k = 0; k < product->k_size; k += PACKED_CHUNK) {
        const int64_t bytes = reader_share(scratch->readers, k, PAIR);
        const int64_t early = bytes * UNPACKING_ROWS / (UNPACKING_ROWS + product->rows);
        fill_panel(scratch->readers, k, scratch->unpacked, &pass.ahead, early);
        pass.first_block = k / MW_INT8_BLOCK;
        pass.blocks = mw_divide_up(mw_min(PACKED_CHUNK, product->k_size - k), MW_INT8_BLOCK);
        fetch_spread(&pass.ahead, bytes - early, pass.blocks * all.count);
        for (int64_t group = 0, row = 0; group < all.count; group++) {
            const int64_t rows = group_rows(all, group);
            pass.in = in + row;
            tiles[rows - 1](&pass);
            add_sums(product, pass.sums, row, rows, column, product->columns, k == 0);
            row += rows;
        }
    }
}

static void int8_multiply(const mw_product *product, const void *packed, void *room)
{
    const mw_int8_block *const *in = packed;
    int8_scratch *scratch = room;
    reader_open(&scratch->readers[0], product->matrix, product->k_size);
    if (product->rows == 1) {
        int8_stream(product, in[0], scratch->readers);
    } else {
        reader_open(&scratch->readers[1], product->matrix, product->k_size);
        for (int64_t column = 0; column < product->columns; column += PAIR)
            int8_strip(product, in, column, scratch);
    }
    add_bias(product);
}

#endif
