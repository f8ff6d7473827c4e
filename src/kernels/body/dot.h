/* Products of MW_FORM_DOT. A block of weights stays in L2 while every group of inputs passes over
 * it, and the next block arrives meanwhile.
 *
 * Memory serves a few long streams faster than one, and much faster than short runs. So the columns
 * are cut into DOT_COLUMNS parts, and tile t takes column t of each part.
 *
 * Packed inputs are [group][vector of K][row of the group], zero-padded to whole steps. */
#ifndef MW_KERNELS_BODY_DOT_H
#define MW_KERNELS_BODY_DOT_H

#include "kernels/body/dot_tile.h"
#include "kernels/body/groups.h"

typedef struct dot_scratch {
    dot_totals totals[DOT_BLOCK_MAX_TILES];
    float tails[DOT_COLUMNS][DOT_BLOCK_MAX_TILES][DOT_STEP];
} dot_scratch;

/* One group of inputs against a block's tiles, over part of K. Distances are in bytes. */
typedef struct dot_pass {
    const vec *in;
    const char *weights;
    int64_t stride; /* From tile to tile. */
    int64_t far;    /* From part to part. */
    int64_t last;   /* To the last weight row, which stands in for those that a tile lacks. */
    int64_t tiles;
    int64_t k_size;
    dot_totals *totals; /* Added to. */
    bool is_first;      /* The totals begin at zero. */
    dot_cursor cursor;
} dot_pass;

INLINE void dot_tiles(const int rows, const mw_dtype dtype, const dot_prefetch way, dot_pass *pass)
{
    const int64_t bytes = pass->k_size * mw_float_size(dtype);
    const int64_t fold = DOT_K_BLOCK * mw_float_size(dtype);
    dot_cursor cursor = pass->cursor;
    for (int64_t tile = 0, first = 0; tile < pass->tiles; tile++, first += pass->stride) {
        const char *weights[DOT_COLUMNS] = {pass->weights + first};
        UNROLLED
        for (int c = 1; c < DOT_COLUMNS; c++)
            weights[c] = pass->weights + mw_min(first + c * pass->far, pass->last);
        if (pass->is_first)
            pass->totals[tile] = (dot_totals){0};
        const vec *in = pass->in;
        int64_t left = bytes;
        for (; way == DOT_JUST_AHEAD && left > fold; left -= fold) {
            dot_tile(rows, dtype, way, in, weights, fold, &cursor, pass->totals + tile);
            in += DOT_K_BLOCK / LANES * rows;
            UNROLLED
            for (int c = 0; c < DOT_COLUMNS; c++)
                weights[c] += fold;
        }
        dot_tile(rows, dtype, way, in, weights, left, &cursor, pass->totals + tile);
    }
    pass->cursor = cursor;
}

/* Several groups never have fewer than half of DOT_ROWS rows each, so those cases are empty. */
#define DEFINE_DOT(rows, dtype, way)                                                               \
    static void dot_##rows##_##dtype##_##way(dot_pass *pass)                                       \
    {                                                                                              \
        if ((way) == DOT_JUST_AHEAD || (rows) >= DOT_ROWS / 2)                                     \
            dot_tiles(rows, dtype, way, pass);                                                     \
    }
#define LIST_DOT(rows, dtype, way) [(rows)-1][dtype][way] = dot_##rows##_##dtype##_##way,
#define EACH_WAY(f, rows, dtype)                                                                   \
    f(rows, dtype, DOT_JUST_AHEAD) f(rows, dtype, DOT_ALL_PARTS) f(rows, dtype, DOT_ONE_PART)
#define EACH_DOT(f, rows)                                                                          \
    EACH_WAY(f, rows, MW_FLOAT32) EACH_WAY(f, rows, MW_BFLOAT16) EACH_WAY(f, rows, MW_FLOAT16)
#define DEFINE_DOTS(rows) EACH_DOT(DEFINE_DOT, rows)
#define LIST_DOTS(rows) EACH_DOT(LIST_DOT, rows)

UP_TO(DOT_ROWS, DEFINE_DOTS)

static void (*const dot_functions[DOT_ROWS][FLOAT_DTYPES][DOT_ONE_PART + 1])(dot_pass *) = {
    UP_TO(DOT_ROWS, LIST_DOTS)};

INLINE void dot_pack_from(const mw_dtype dtype, const mw_product *product, const mw_rows *in,
                          vec *packed)
{
    const int64_t k_size = product->k_size;
    const int64_t padded = mw_round_up(k_size, DOT_STEP);
    const mw_dtype order = product->weight_dtype;
    const groups all = groups_of(product->rows, DOT_ROWS);
    for (int64_t group = 0, first = 0; group < all.count; group++) {
        const int64_t rows = group_rows(all, group);
        const char *from[DOT_ROWS];
        for (int64_t r = 0; r < rows; r++)
            from[r] = row_at(in, first + r);
        for (int64_t k = 0; k < padded; k += PAIR, packed += 2 * rows) {
            for (int64_t r = 0; r < rows; r++) {
                pair p = k < k_size ? pair_load(from[r], dtype, k, k_size, order) : (pair){0};
                packed[r] = p.half[0];
                packed[rows + r] = p.half[1];
            }
        }
        first += rows;
    }
}

static void dot_pack(const mw_product *product, const mw_rows *in, vec *packed)
{
    FOR_DTYPE(in->dtype, dot_pack_from, product, in, packed);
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
    const int64_t tail = product->k_size % DOT_STEP;
    const mw_dtype dtype = product->weight_dtype;
    for (int64_t c = 0; c < DOT_COLUMNS; c++) {
        for (int64_t tile = 0; tile < block.tiles; tile++) {
            int64_t column = mw_min(c * block.part + block.first + tile, product->columns - 1);
            int64_t index = column * product->weight_stride + product->k_size - tail;
            memset(scratch->tails[c][tile], 0, sizeof scratch->tails[c][tile]);
            memcpy(scratch->tails[c][tile], element_at(product->weights, dtype, index),
                   (size_t)(tail * mw_float_size(dtype)));
        }
    }
}

/* Four tiles hold four neighbours of each row and part. */
INLINE void dot_write_four(const dot_totals *totals, int64_t rows, char *out, int64_t row_bytes,
                           int64_t part_bytes)
{
    UNROLLED
    for (int q = 0; q < DOT_ROWS * DOT_COLUMNS / 4; q++) {
        quad four[] = {totals[0].quads[q], totals[1].quads[q], totals[2].quads[q],
                       totals[3].quads[q]};
        quad_transpose(four);
        UNROLLED
        for (int i = 4 * q; i < 4 * q + 4; i++)
            if (i / DOT_COLUMNS < rows)
                memcpy(out + i / DOT_COLUMNS * row_bytes + i % DOT_COLUMNS * part_bytes,
                       &four[i % 4], sizeof(quad));
    }
}

/* `out` is the block's first result in the group's first row. */
static void dot_write(const mw_product *product, dot_block block, const dot_totals *totals,
                      int64_t rows, char *out)
{
    const int64_t stride = product->out_stride;
    const int64_t left = product->columns - block.first;
    const int64_t whole = mw_min(block.tiles, left - (DOT_COLUMNS - 1) * block.part);
    int64_t t = 0;
    for (; t + 4 <= whole; t += 4)
        dot_write_four(totals + t, rows, place_at(out, MW_FLOAT32, t),
                       stride * (int64_t)sizeof(float), block.part * (int64_t)sizeof(float));
    for (; t < block.tiles; t++)
        for (int64_t r = 0; r < rows; r++)
            for (int64_t c = 0; c < DOT_COLUMNS && c * block.part + t < left; c++)
                memcpy(place_at(out, MW_FLOAT32, r * stride + c * block.part + t),
                       &totals[t].floats[r][c], sizeof(float));
}

INLINE void dot_prefetch_out(const mw_product *product, dot_block block, int64_t rows,
                             const char *out)
{
    const uintptr_t bytes = (uintptr_t)block.tiles * sizeof(float);
    for (int64_t r = 0; r < rows; r++) {
        UNROLLED
        for (int64_t c = 0; c < DOT_COLUMNS; c++) {
            uintptr_t first = (uintptr_t)out +
                              (uintptr_t)(r * product->out_stride + c * block.part) * sizeof(float);
            prefetch(first + bytes / 2);
            prefetch(first + bytes - 1);
        }
    }
}

typedef struct dot_plan {
    dot_prefetch way;
    uintptr_t pace;
    int64_t groups_a_part; /* With DOT_ONE_PART, so many groups prefetch each part. Else 0. */
} dot_plan;

static dot_plan dot_plan_for(const mw_product *product, groups all)
{
    const int64_t steps = product->k_size / DOT_STEP;
    const int64_t stride = product->weight_stride * mw_float_size(product->weight_dtype);
    const int64_t share = all.count / DOT_COLUMNS;
    if (all.count == 1)
        return (dot_plan){.way = DOT_JUST_AHEAD};
    /* Prefetching runs straight through memory, which is of no use if rows lie far apart. */
    if (steps == 0 || product->weight_stride > 2 * product->k_size)
        return (dot_plan){.way = DOT_ONE_PART};
    if (share && stride <= share * steps * MW_CACHE_LINE)
        return (dot_plan){DOT_ONE_PART, (uintptr_t)mw_divide_up(stride, share * steps), share};
    return (dot_plan){DOT_ALL_PARTS, (uintptr_t)mw_divide_up(stride, all.count * steps), 0};
}

static void dot_run_block(const mw_product *product, const vec *packed, groups all, dot_plan plan,
                          dot_block block, dot_scratch *scratch)
{
    const mw_dtype dtype = product->weight_dtype;
    const int64_t whole = product->k_size / DOT_STEP * DOT_STEP;
    const int64_t stride = product->weight_stride * mw_float_size(dtype);
    const char *weights = (const char *)product->weights + block.first * stride;
    dot_pass pass = {.stride = stride,
                     .far = block.part * stride,
                     .last = (product->columns - 1 - block.first) * stride,
                     .tiles = block.tiles,
                     .totals = scratch->totals};
    const uintptr_t next = (uintptr_t)weights + (uintptr_t)(block.tiles * stride);
    /* A single group reads each weight row to its end, so that it streams. */
    const int64_t k_size = plan.way == DOT_JUST_AHEAD ? whole : DOT_K_BLOCK;
    pass.cursor = (dot_cursor){next, plan.pace, (uintptr_t)pass.far};
    if (whole < product->k_size)
        dot_copy_tails(product, block, scratch);
    for (int64_t group = 0, row = 0; group < all.count; group++) {
        const int64_t rows = group_rows(all, group);
        void (*const run)(dot_pass *) = dot_functions[rows - 1][dtype][plan.way];
        for (int64_t c = 1; c < DOT_COLUMNS; c++)
            if (group == c * plan.groups_a_part && group > 0)
                pass.cursor.ahead = next + (uintptr_t)(c * pass.far);
        char *out = place_at(product->out, MW_FLOAT32, row * product->out_stride + block.first);
        dot_prefetch_out(product, block, rows, out);
        for (int64_t k = 0; k < whole; k += k_size) {
            pass.in = packed;
            pass.is_first = k == 0;
            pass.weights = element_at(weights, dtype, k);
            pass.k_size = mw_min(whole - k, k_size);
            run(&pass);
            packed += pass.k_size / LANES * rows;
        }
        if (whole < product->k_size) {
            run(&(dot_pass){.in = packed,
                            .weights = (const char *)scratch->tails,
                            .stride = sizeof **scratch->tails,
                            .far = sizeof *scratch->tails,
                            .last = sizeof scratch->tails,
                            .tiles = block.tiles,
                            .k_size = DOT_STEP,
                            .is_first = whole == 0,
                            .totals = scratch->totals,
                            .cursor.ahead = (uintptr_t)scratch->tails});
            packed += DOT_STEP / LANES * rows;
        }
        dot_write(product, block, scratch->totals, rows, out);
        row += rows;
    }
}

static void dot_multiply(const mw_product *product, const vec *packed, dot_scratch *scratch)
{
    const groups all = groups_of(product->rows, DOT_ROWS);
    const int64_t tile_bytes = DOT_COLUMNS * product->k_size * mw_float_size(product->weight_dtype);
    int64_t tiles = mw_min(DOT_BLOCK_BYTES / tile_bytes / 4 * 4, DOT_BLOCK_MAX_TILES);
    tiles = mw_max(tiles, DOT_BLOCK_MIN_TILES);
    const dot_plan plan = dot_plan_for(product, all);
    dot_block block = {.part = mw_divide_up(product->columns, DOT_COLUMNS)};
    for (; block.first < block.part; block.first += tiles) {
        block.tiles = mw_min(tiles, block.part - block.first);
        dot_run_block(product, packed, all, plan, block, scratch);
    }
}

#endif
