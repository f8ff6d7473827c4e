/* Products of MW_FORM_DOT with many rows, for 16 lanes. The dot tile then waits for L2 and spends
 * much of its time on widening and folding. So a block of weights is transposed into scratch once,
 * and the tile of strip.h passes over that.
 *
 * The bits are those of dot.h. What a lane sums there is a chain here, and a chunk's chains are
 * added in the order of vec_totals.
 *
 * Packed inputs are [chunk][group][chain][turn][STRIP_ROWS]. A turn is a vector of dot.h. */
#ifndef MW_KERNELS_BODY_TRANSPOSED_H
#define MW_KERNELS_BODY_TRANSPOSED_H

#include "kernels/body/dot_tile.h"
#include "kernels/body/groups.h"
#include "kernels/body/strip.h"

_Static_assert(LANES == 2 * STRIP_ROWS && DOT_STEP == PAIR, "a group's step must be a square");

/* Levels of the tree that adds the chains. */
#define CHAIN_LEVELS 4

/* Pairs from chain to chain. The extra one spreads the chains over the cache's sets. */
#define CHAIN_PITCH (DOT_K_BLOCK / LANES + 1)

typedef struct transposed_scratch {
    pair weights[TRANSPOSED_STRIPS][LANES][CHAIN_PITCH]; /* [strip][chain][turn] */
    pair tree[CHAIN_LEVELS + 1][STRIP_ROWS];             /* Sums of 1, 2, 4... chains. */
    pair tails[LANES];
} transposed_scratch;

/* vec_totals adds lanes 0 and 2 of a quad first, and then 1 and 3. */
INLINE int64_t chain_of(int64_t lane)
{
    return (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1;
}

/* The steps of the chunk that begins at `k`. What whole steps leave is a chunk of its own. */
INLINE int64_t chunk_steps(int64_t k_size, int64_t k)
{
    return mw_max(mw_min(k_size - k, DOT_K_BLOCK) / DOT_STEP, 1);
}

INLINE void transposed_pack_group(const mw_dtype dtype, const mw_product *product,
                                  const char *const *from, int64_t k, int64_t steps, vec *packed)
{
    const int64_t k_size = product->k_size;
    const mw_dtype order = product->weight_dtype;
    for (int64_t step = 0; step < steps; step++, k += DOT_STEP) {
        vec square[LANES];
        for (int r = 0; r < STRIP_ROWS; r++) {
            pair p = pair_load(from[r], dtype, k, k_size, order);
            square[r] = p.half[0];
            square[STRIP_ROWS + r] = p.half[1];
        }
        square_transpose(square);
        UNROLLED
        for (int lane = 0; lane < LANES; lane++)
            packed[chain_of(lane) * steps + step] = square[lane];
    }
}

static void transposed_pack(const mw_product *product, const mw_rows *in, vec *packed)
{
    const groups all = groups_of(product->rows, STRIP_ROWS);
    for (int64_t group = 0, first = 0; group < all.count; group++) {
        const int64_t rows = group_rows(all, group);
        const char *from[STRIP_ROWS];
        for (int64_t r = 0; r < STRIP_ROWS; r++)
            from[r] = row_at(in, first + mw_min(r, rows - 1));
        for (int64_t k = 0, steps = 0; k < product->k_size; k += steps * DOT_STEP) {
            steps = chunk_steps(product->k_size, k);
            FOR_DTYPE(in->dtype, transposed_pack_group, product, from, k, steps,
                      packed + (k / DOT_STEP * all.count + group * steps) * LANES);
        }
        first += rows;
    }
}

/* Fills one half of each pair of a strip from LANES weight rows. bfloat16 is transposed before it
 * is widened, which takes half as many shuffles. */
INLINE void transposed_half(const mw_dtype dtype, const char *const *from, int64_t steps, vec *to)
{
    const int64_t turns_a_load = dtype == MW_BFLOAT16 ? 2 : 1;
    for (int64_t turn = 0; turn < 2 * steps; turn += turns_a_load, to += 2 * turns_a_load) {
        vec square[LANES];
        UNROLLED
        for (int c = 0; c < LANES; c++) {
            const char *at = element_at(from[c], dtype, turn * LANES);
            square[c] = dtype == MW_FLOAT16 ? vec_load_f16(at) : vec_load(at);
        }
        square_transpose(square);
        UNROLLED
        for (int lane = 0; lane < LANES; lane++) {
            vec *chain = to + 2 * CHAIN_PITCH * chain_of(lane);
            if (dtype == MW_BFLOAT16) {
                const pair both = pair_load_bf16(&square[lane]);
                chain[0] = both.half[0];
                chain[2] = both.half[1];
            } else {
                chain[0] = square[lane];
            }
        }
    }
}

/* A block of columns, and a chunk of K. */
typedef struct transposed_block {
    int64_t first;
    int64_t strips;
    int64_t k;
    int64_t steps;
} transposed_block;

static void transposed_fill(const mw_product *product, transposed_block block,
                            transposed_scratch *scratch)
{
    const mw_dtype dtype = product->weight_dtype;
    const int64_t left = product->k_size - block.k;
    for (int64_t half = 0; half < 2 * block.strips; half++) {
        const char *from[LANES];
        for (int64_t c = 0; c < LANES; c++) {
            /* The last weight row stands in for those that a strip lacks. */
            const int64_t column = mw_min(block.first + half * LANES + c, product->columns - 1);
            from[c] =
                element_at(product->weights, dtype, column * product->weight_stride + block.k);
            if (left < DOT_STEP) {
                copy_padded(&scratch->tails[c], from[c], left * mw_float_size(dtype));
                from[c] = (const char *)&scratch->tails[c];
            }
        }
        FOR_DTYPE(dtype, transposed_half, from, block.steps,
                  (vec *)scratch->weights[half / 2] + half % 2);
    }
}

/* Goes through the next block's weight rows, a few chains to each. Distances are in bytes. */
typedef struct transposed_cursor {
    uintptr_t row;
    uintptr_t stride;
    uintptr_t pace; /* How far prefetching moves with each step. */
    int64_t chains; /* That a row takes, */
    int64_t done;   /* and that this one has had. */
} transposed_cursor;

/* One group on one strip. The result is the top of `tree`. */
INLINE void transposed_tile(const int rows, const float *in, const pair *strip, int64_t steps,
                            transposed_cursor *cursor, pair (*tree)[STRIP_ROWS])
{
    const uintptr_t pace = cursor->pace;
    for (int chain = 0; chain < LANES; chain++, strip += CHAIN_PITCH) {
        uintptr_t ahead = cursor->row + (uintptr_t)(cursor->done * steps) * pace;
        pair sums[STRIP_ROWS];
        UNROLLED
        for (int r = 0; r < STRIP_ROWS; r++)
            sums[r].half[0] = sums[r].half[1] = vec_splat(0);
        const pair *weights = strip;
        do {
            prefetch_far(ahead);
            prefetch_far((uintptr_t)in + TRANSPOSED_AHEAD_BYTES);
            UNROLLED
            for (int turn = 0; turn < 2; turn++, in += STRIP_ROWS, weights++)
                strip_add_term(rows, in, 1, pair_load_own((const char *)weights, MW_FLOAT32), sums);
            ahead += pace;
            KEEP_POINTER(in);
        } while (weights < strip + 2 * steps);
        int level = 0;
        for (; chain >> level & 1; level++) {
            UNROLLED
            for (int r = 0; r < STRIP_ROWS; r++)
                if (r < rows)
                    sums[r] = pair_add(tree[level][r], sums[r]);
        }
        strip_copy(rows, tree[level], sums);
        if (++cursor->done == cursor->chains) {
            cursor->done = 0;
            cursor->row += cursor->stride;
        }
    }
}

typedef void transposed_function(const float *in, const pair *strip, int64_t steps,
                                 transposed_cursor *cursor, pair (*tree)[STRIP_ROWS]);

#define DEFINE_TRANSPOSED(rows)                                                                    \
    static void transposed_##rows(const float *in, const pair *strip, int64_t steps,               \
                                  transposed_cursor *cursor, pair(*tree)[STRIP_ROWS])              \
    {                                                                                              \
        transposed_tile(rows, in, strip, steps, cursor, tree);                                     \
    }
DEFINE_TRANSPOSED(7)
DEFINE_TRANSPOSED(8)
_Static_assert(TRANSPOSED_ROWS >= 42, "fewer rows make groups that have no tile");

static void transposed_run_block(const mw_product *product, const float *in, transposed_block block,
                                 transposed_cursor cursor, transposed_scratch *scratch)
{
    const groups all = groups_of(product->rows, STRIP_ROWS);
    const int64_t stride = product->out_stride;
    const int64_t columns = product->columns;
    for (int64_t group = 0, row = 0; group < all.count; group++) {
        const int64_t rows = group_rows(all, group);
        transposed_function *const tile = rows == 8 ? transposed_8 : transposed_7;
        char *out = place_at(product->out, MW_FLOAT32, row * stride);
        for (int64_t strip = 0, c = block.first; strip < block.strips; strip++, c += PAIR) {
            for (int64_t r = 0; r < rows; r++) {
                prefetch_far((uintptr_t)place_at(out, MW_FLOAT32, r * stride + c));
                prefetch_far((uintptr_t)place_at(out, MW_FLOAT32, r * stride + c) + sizeof(vec));
            }
            tile(in, *scratch->weights[strip], block.steps, &cursor, scratch->tree);
            for (int64_t r = 0; r < rows; r++) {
                char *to = place_at(out, MW_FLOAT32, r * stride);
                pair sum = {0};
                if (block.k)
                    sum = pair_load(to, MW_FLOAT32, c, columns, MW_FLOAT32);
                pair_store(to, MW_FLOAT32, c, columns, MW_FLOAT32,
                           pair_add(sum, scratch->tree[CHAIN_LEVELS][r]));
            }
        }
        in += block.steps * DOT_STEP * STRIP_ROWS;
        row += rows;
    }
}

static void transposed_multiply(const mw_product *product, const float *packed,
                                transposed_scratch *scratch)
{
    const int64_t group_count = mw_divide_up(product->rows, STRIP_ROWS);
    const int64_t size = mw_float_size(product->weight_dtype);
    const int64_t width = TRANSPOSED_STRIPS * PAIR;
    transposed_cursor cursor = {.stride = (uintptr_t)(product->weight_stride * size),
                                .chains = group_count * LANES / PAIR};
    cursor.pace = (uintptr_t)mw_divide_up(DOT_STEP * size, cursor.chains);
    for (transposed_block block = {0}; block.k < product->k_size;
         block.k += block.steps * DOT_STEP) {
        block.steps = chunk_steps(product->k_size, block.k);
        for (block.first = 0; block.first < product->columns; block.first += width) {
            const int64_t left = product->columns - block.first;
            const int64_t next = left > width ? (block.first + width) * product->weight_stride
                                              : block.steps * DOT_STEP;
            cursor.row = (uintptr_t)product->weights + (uintptr_t)((next + block.k) * size);
            block.strips = mw_divide_up(mw_min(left, width), PAIR);
            transposed_fill(product, block, scratch);
            transposed_run_block(product, packed + block.k * group_count * STRIP_ROWS, block,
                                 cursor, scratch);
        }
    }
}

#endif
