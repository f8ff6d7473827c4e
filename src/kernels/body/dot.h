/* Products of MW_FORM_DOT. A tile holds DOT_ROWS inputs by DOT_COLUMNS weight rows, with its lanes
 * along the depth. A block of weights stays in L2 while every group of inputs passes over it, and
 * the next block arrives meanwhile.
 *
 * Memory serves a few long streams faster than one, and much faster than short runs. So the columns
 * are cut into DOT_COLUMNS parts, and tile t takes column t of each part.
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
    float tails[DOT_COLUMNS][DOT_BLOCK_MAX_TILES][DOT_STEP];
} dot_scratch;

/* One group of inputs against a block's tiles, over part of the depth. Distances are in bytes. */
typedef struct dot_pass {
    const vec *in;
    const char *weights;
    int64_t stride; /* From tile to tile. */
    int64_t far;    /* From part to part. */
    int64_t last;   /* To the last weight row, which stands in for those that a tile lacks. */
    int64_t tiles;
    int64_t depth;
    quad (*sums)[DOT_ROWS]; /* Added to. */
    uintptr_t ahead;        /* What to prefetch next in the first part, */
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

INLINE void dot_tile(const int rows, const mw_dtype dtype, dot_pass *pass, int64_t tile,
                     int64_t first)
{
    const char *weights[DOT_COLUMNS];
    vec sums[DOT_ROWS][DOT_COLUMNS];
    UNROLLED
    for (int c = 0; c < DOT_COLUMNS; c++) {
        weights[c] = pass->weights + mw_min(tile * pass->stride + c * pass->far, pass->last);
        UNROLLED
        for (int r = 0; r < DOT_ROWS; r++)
            sums[r][c] = vec_splat(0);
    }
    const vec *in = pass->in + first / LANES * rows;
    const int64_t end = mw_min(first + DOT_DEPTH, pass->depth);
    const uintptr_t far = (uintptr_t)pass->far;
    const uintptr_t pace = pass->pace;
    uintptr_t ahead = pass->ahead;
    int64_t k = first;
    do {
        UNROLLED
        for (uintptr_t c = 0; c < DOT_COLUMNS; c++) {
            prefetch(ahead + c * far);
            if (dtype == MW_FLOAT32)
                prefetch(ahead + c * far + pace / 2);
        }
        ahead += pace;
        dot_step(rows, dtype, in, weights, k, sums);
        in += DOT_STEP / LANES * rows;
        k += DOT_STEP;
    } while (k < end);
    pass->ahead = ahead;
    UNROLLED
    for (int r = 0; r < DOT_ROWS; r++)
        if (r < rows)
            pass->sums[tile][r] += vec_totals(sums[r][0], sums[r][1], sums[r][2 % DOT_COLUMNS],
                                              sums[r][DOT_COLUMNS - 1]);
}

INLINE void dot_tiles(const int rows, const mw_dtype dtype, dot_pass *pass)
{
    for (int64_t tile = 0; tile < pass->tiles; tile++)
        for (int64_t first = 0; first < pass->depth; first += DOT_DEPTH)
            dot_tile(rows, dtype, pass, tile, first);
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

/* A block: `tiles` tiles from `first` on, where a part has `part` columns. */
typedef struct dot_block {
    int64_t part;
    int64_t first;
    int64_t tiles;
} dot_block;

/* Copies what whole steps leave of each weight row, so that no load passes the row's end. */
static void dot_copy_tails(const mw_product *product, dot_block block, dot_scratch *scratch)
{
    const int64_t tail = product->depth % DOT_STEP;
    const mw_dtype dtype = product->weight_dtype;
    for (int64_t c = 0; c < DOT_COLUMNS; c++) {
        for (int64_t tile = 0; tile < block.tiles; tile++) {
            int64_t column = mw_min(c * block.part + block.first + tile, product->columns - 1);
            int64_t index = column * product->weight_stride + product->depth - tail;
            memset(scratch->tails[c][tile], 0, sizeof scratch->tails[c][tile]);
            memcpy(scratch->tails[c][tile], element_at(product->weights, dtype, index),
                   (size_t)(tail * mw_float_size(dtype)));
        }
    }
}

INLINE void dot_write_row(const mw_product *product, dot_block block, quad (*sums)[DOT_ROWS],
                          int64_t r, char *row)
{
    UNROLLED
    for (int c = 0; c < DOT_COLUMNS; c++) {
        const int64_t first = c * block.part + block.first;
        const int64_t count = mw_min(block.tiles, product->columns - first);
        int64_t t = 0;
        for (; t + 4 <= count; t += 4) {
            quad four = {sums[t][r][c], sums[t + 1][r][c], sums[t + 2][r][c], sums[t + 3][r][c]};
            memcpy(place_at(row, MW_FLOAT32, first + t), &four, sizeof four);
        }
        for (; t < count; t++)
            memcpy(place_at(row, MW_FLOAT32, first + t), &(float){sums[t][r][c]}, sizeof(float));
    }
}

static void dot_run_block(const mw_product *product, const vec *packed, groups all, dot_block block,
                          dot_scratch *scratch)
{
    const mw_dtype dtype = product->weight_dtype;
    const int64_t whole = product->depth / DOT_STEP * DOT_STEP;
    const int64_t stride = product->weight_stride * mw_float_size(dtype);
    const char *weights = (const char *)product->weights + block.first * stride;
    /* A single group reads each weight row to its end, so that it streams. */
    const int64_t depth = all.count == 1 ? whole : DOT_DEPTH;
    dot_pass pass = {.stride = stride,
                     .far = block.part * stride,
                     .last = (product->columns - 1 - block.first) * stride,
                     .tiles = block.tiles,
                     .sums = scratch->sums,
                     .ahead = (uintptr_t)weights};
    /* Prefetching runs straight through memory, which is of no use if rows lie far apart. */
    if (whole && product->weight_stride < whole + whole / 2) {
        pass.ahead += (uintptr_t)(all.count == 1 ? STREAM_AHEAD_BYTES : block.tiles * stride);
        pass.pace = (uintptr_t)mw_divide_up(stride, all.count * (whole / DOT_STEP));
    }
    if (whole < product->depth)
        dot_copy_tails(product, block, scratch);
    for (int64_t group = 0, row = 0; group < all.count; group++) {
        const int64_t rows = group_rows(all, group);
        void (*const run)(dot_pass *) = dot_functions[rows - 1][dtype];
        memset(scratch->sums, 0, (size_t)block.tiles * sizeof *scratch->sums);
        for (int64_t k = 0; k < whole; k += depth) {
            pass.in = packed;
            pass.weights = element_at(weights, dtype, k);
            pass.depth = mw_min(whole - k, depth);
            run(&pass);
            packed += pass.depth / LANES * rows;
        }
        if (whole < product->depth) {
            run(&(dot_pass){.in = packed,
                            .weights = (const char *)scratch->tails,
                            .stride = sizeof **scratch->tails,
                            .far = sizeof *scratch->tails,
                            .last = sizeof scratch->tails,
                            .tiles = block.tiles,
                            .depth = DOT_STEP,
                            .sums = scratch->sums,
                            .ahead = (uintptr_t)scratch->tails});
            packed += DOT_STEP / LANES * rows;
        }
        for (int64_t r = 0; r < rows; r++, row++)
            dot_write_row(product, block, scratch->sums, r,
                          place_at(product->out, MW_FLOAT32, row * product->out_stride));
    }
}

static void dot_multiply(const mw_product *product, const vec *packed, dot_scratch *scratch)
{
    const groups all = groups_of(product->rows, DOT_ROWS);
    const int64_t tile_bytes = DOT_COLUMNS * product->depth * mw_float_size(product->weight_dtype);
    int64_t tiles = mw_min(DOT_BLOCK_BYTES / tile_bytes / 4 * 4, DOT_BLOCK_MAX_TILES);
    tiles = mw_max(tiles, DOT_BLOCK_MIN_TILES);
    if (all.count > 1 && all.count <= DOT_FEW_GROUPS)
        tiles = DOT_FEW_TILES;
    dot_block block = {.part = mw_divide_up(product->columns, DOT_COLUMNS)};
    for (; block.first < block.part; block.first += tiles) {
        block.tiles = mw_min(tiles, block.part - block.first);
        dot_run_block(product, packed, all, block, scratch);
    }
}

#endif
