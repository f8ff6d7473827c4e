/* Products of MW_FORM_DOT. A tile holds DOT_ROWS inputs by DOT_COLUMNS weight rows, with its lanes
 * along the depth. A block of weights stays in L2 while every group of inputs passes over it, and
 * the next block arrives meanwhile.
 *
 * Packed inputs are [group][vector of the depth][row of the group], zero-padded to whole steps. */
#ifndef MW_KERNELS_BODY_DOT_H
#define MW_KERNELS_BODY_DOT_H

#include "kernels/body/groups.h"
#include "kernels/body/pair.h"
#include "kernels/body/tuning.h"

/* Depth of one turn of the inner loop: a cache line of 16-bit weights. */
#define DOT_STEP ((int64_t)32)

typedef struct dot_scratch {
    quad sums[DOT_BLOCK_MAX_TILES][DOT_ROWS];
    float tails[DOT_BLOCK_MAX_TILES * DOT_COLUMNS][DOT_STEP];
} dot_scratch;

/* One group of inputs against a block's weight rows, over part of the depth. */
typedef struct dot_pass {
    const vec *in;
    const char *weights;
    int64_t stride; /* In bytes. */
    int64_t columns;
    int64_t steps;
    quad (*sums)[DOT_ROWS]; /* Added to. */
    uintptr_t ahead;        /* What to prefetch next, */
    uintptr_t pace;         /* and how far that moves with each step. */
} dot_pass;

INLINE void dot_step(const int rows, const mw_dtype dtype, const vec *in,
                     const char *const *weights, int64_t k, vec sums[DOT_ROWS][DOT_COLUMNS])
{
    UNROLLED
    for (int v = 0; v < DOT_STEP / LANES; v++) {
        vec w[DOT_COLUMNS];
        UNROLLED
        for (int c = 0; c < DOT_COLUMNS; c++)
            w[c] = half_load_own(element_at(weights[c], dtype, k + v / 2 * PAIR), dtype, v % 2);
        UNROLLED
        for (int r = 0; r < DOT_ROWS; r++) {
            if (r >= rows)
                continue;
            vec x = in[v * rows + r];
            UNROLLED
            for (int c = 0; c < DOT_COLUMNS; c++)
                sums[r][c] = vec_fma(w[c], x, sums[r][c]);
        }
    }
}

INLINE void dot_tiles(const int rows, const mw_dtype dtype, dot_pass *pass)
{
    const uintptr_t lines = DOT_COLUMNS * DOT_STEP * mw_float_size(dtype) / MW_CACHE_LINE;
    const uintptr_t pace = pass->pace;
    const int64_t depth = pass->steps * DOT_STEP;
    uintptr_t ahead = pass->ahead;
    for (int64_t first = 0, tile = 0; first < pass->columns; first += DOT_COLUMNS, tile++) {
        /* A last tile that lacks columns repeats one. */
        const char *weights[DOT_COLUMNS];
        UNROLLED
        for (int c = 0; c < DOT_COLUMNS; c++)
            weights[c] = pass->weights + mw_min(first + c, pass->columns - 1) * pass->stride;
        vec sums[DOT_ROWS][DOT_COLUMNS];
        UNROLLED
        for (int i = 0; i < DOT_ROWS; i++) {
            UNROLLED
            for (int c = 0; c < DOT_COLUMNS; c++)
                sums[i][c] = vec_splat(0);
        }
        const vec *in = pass->in;
        int64_t k = 0;
        do {
            prefetch(ahead);
            if (pace > MW_CACHE_LINE) {
                UNROLLED
                for (uintptr_t line = 1; line < 2 * (uintptr_t)DOT_COLUMNS; line++)
                    if (line < lines)
                        prefetch(ahead + line * MW_CACHE_LINE);
            }
            ahead += pace;
            dot_step(rows, dtype, in, weights, k, sums);
            in += DOT_STEP / LANES * rows;
            k += DOT_STEP;
        } while (k < depth);
        UNROLLED
        for (int r = 0; r < DOT_ROWS; r++)
            if (r < rows)
                pass->sums[tile][r] += vec_totals(sums[r][0], sums[r][1], sums[r][2 % DOT_COLUMNS],
                                                  sums[r][DOT_COLUMNS - 1]);
    }
    pass->ahead = ahead;
}

#define DEFINE_DOT(rows, dtype)                                                                    \
    static void dot_##rows##_##dtype(dot_pass *pass)                                               \
    {                                                                                              \
        dot_tiles(rows, dtype, pass);                                                              \
    }
#define DEFINE_DOTS(rows)                                                                          \
    DEFINE_DOT(rows, MW_FLOAT32) DEFINE_DOT(rows, MW_BFLOAT16) DEFINE_DOT(rows, MW_FLOAT16)
#define LIST_DOTS(rows)                                                                            \
    {dot_##rows##_MW_FLOAT32, dot_##rows##_MW_BFLOAT16, dot_##rows##_MW_FLOAT16},

UP_TO(DOT_ROWS, DEFINE_DOTS)

static void (*const dot_functions[DOT_ROWS][FLOAT_DTYPES])(dot_pass *) = {
    UP_TO(DOT_ROWS, LIST_DOTS)};

static void dot_pack(const mw_product *product, const mw_rows *in, vec *packed)
{
    const int64_t depth = product->depth;
    const int64_t padded = mw_round_up(depth, DOT_STEP);
    const mw_dtype dtype = in->dtype;
    const mw_dtype order = product->weight_dtype;
    const groups all = groups_of(product->rows, DOT_ROWS);
    for (int64_t group = 0, first = 0; group < all.count; group++) {
        const int64_t rows = group_rows(all, group);
        const char *from[DOT_ROWS];
        for (int64_t r = 0; r < rows; r++)
            from[r] = row_at(in, first + r);
        for (int64_t k = 0; k < padded; k += PAIR, packed += 2 * rows) {
            for (int64_t r = 0; r < rows; r++) {
                pair p = k < depth ? pair_load(from[r], dtype, k, depth, order) : (pair){0};
                packed[r] = p.half[0];
                packed[rows + r] = p.half[1];
            }
        }
        first += rows;
    }
}

/* Copies what whole steps leave of each weight row, so that no load passes the row's end. */
static void dot_copy_tails(const mw_product *product, int64_t first, int64_t columns,
                           dot_scratch *scratch)
{
    const int64_t tail = product->depth % DOT_STEP;
    const mw_dtype dtype = product->weight_dtype;
    for (int64_t c = 0; tail && c < columns; c++) {
        int64_t index = (first + c) * product->weight_stride + product->depth - tail;
        memset(scratch->tails[c], 0, sizeof scratch->tails[c]);
        memcpy(scratch->tails[c], element_at(product->weights, dtype, index),
               (size_t)(tail * mw_float_size(dtype)));
    }
}

/* A tile's quad may be wider than the tile. The next tile then overwrites the excess. */
INLINE void dot_write_row(const dot_scratch *scratch, int64_t row, int64_t columns, char *out)
{
    int64_t tile = 0;
    int64_t c = 0;
    for (; c + 4 <= columns; c += DOT_COLUMNS, tile++)
        memcpy(place_at(out, MW_FLOAT32, c), &scratch->sums[tile][row], sizeof(quad));
    for (; c < columns; c += DOT_COLUMNS, tile++)
        for (int lane = 0; lane < DOT_COLUMNS; lane++)
            if (c + lane < columns)
                memcpy(place_at(out, MW_FLOAT32, c + lane),
                       element_at(&scratch->sums[tile][row], MW_FLOAT32, lane), sizeof(float));
}

static void dot_block(const mw_product *product, const vec *packed, int64_t first, int64_t columns,
                      dot_scratch *scratch)
{
    const mw_dtype dtype = product->weight_dtype;
    const groups all = groups_of(product->rows, DOT_ROWS);
    const int64_t whole = product->depth / DOT_STEP * DOT_STEP;
    const int64_t stride = product->weight_stride * mw_float_size(dtype);
    const int64_t tiles = mw_divide_up(columns, DOT_COLUMNS);
    const char *weights = (const char *)product->weights + first * stride;
    dot_pass pass = {.stride = stride, .columns = columns, .sums = scratch->sums};
    /* Prefetching runs straight through memory, which is of no use if rows lie far apart. */
    pass.ahead = (uintptr_t)weights;
    if (whole && product->weight_stride < whole + whole / 2) {
        int64_t lead = all.count == 1 ? DOT_COLUMNS * stride + DOT_STREAM_BYTES : columns * stride;
        pass.ahead += (uintptr_t)lead;
        pass.pace = (uintptr_t)mw_divide_up(DOT_COLUMNS * stride, all.count * (whole / DOT_STEP));
    }
    dot_copy_tails(product, first, columns, scratch);
    for (int64_t group = 0, row = 0; group < all.count; group++) {
        const int64_t rows = group_rows(all, group);
        void (*const run)(dot_pass *) = dot_functions[rows - 1][dtype];
        memset(scratch->sums, 0, (size_t)tiles * sizeof *scratch->sums);
        for (int64_t k = 0; k < whole; k += DOT_DEPTH) {
            pass.in = packed;
            pass.weights = element_at(weights, dtype, k);
            pass.steps = mw_min(whole - k, DOT_DEPTH) / DOT_STEP;
            run(&pass);
            packed += pass.steps * (DOT_STEP / LANES) * rows;
        }
        if (whole < product->depth) {
            run(&(dot_pass){.in = packed,
                            .weights = (const char *)scratch->tails,
                            .stride = sizeof *scratch->tails,
                            .columns = columns,
                            .steps = 1,
                            .sums = scratch->sums,
                            .ahead = pass.ahead});
            packed += DOT_STEP / LANES * rows;
        }
        for (int64_t r = 0; r < rows; r++, row++)
            dot_write_row(scratch, r, columns,
                          place_at(product->out, MW_FLOAT32, row * product->out_stride + first));
    }
}

static void dot_multiply(const mw_product *product, const vec *packed, dot_scratch *scratch)
{
    const int64_t tile_bytes = DOT_COLUMNS * product->depth * mw_float_size(product->weight_dtype);
    int64_t tiles = mw_max(DOT_BLOCK_BYTES / tile_bytes, DOT_BLOCK_MIN_TILES);
    tiles = mw_min(tiles, DOT_BLOCK_MAX_TILES);
    if (product->rows <= DOT_ROWS && product->depth > DOT_DEPTH)
        tiles = 1;
    const int64_t block = tiles * DOT_COLUMNS;
    for (int64_t first = 0; first < product->columns; first += block)
        dot_block(product, packed, first, mw_min(block, product->columns - first), scratch);
}

#endif
