/* Products of MW_FORM_BROADCAST. A few weight rows at a time are read along a wide panel of
 * columns, so that memory streams, and the sums are parked in scratch in between. The first group
 * of inputs reads a strip of weights in place and leaves it widened in L1 for the others.
 *
 * Packed inputs are [block of the depth][row][BROADCAST_DEPTH]. Parked sums are [strip][row]. */
#ifndef MW_KERNELS_BODY_BROADCAST_H
#define MW_KERNELS_BODY_BROADCAST_H

#include "kernels/body/groups.h"
#include "kernels/body/strip.h"
#include "kernels/body/tuning.h"

typedef struct broadcast_scratch {
    pair widened[BROADCAST_DEPTH];
    pair edge[BROADCAST_DEPTH];
    pair sums[BROADCAST_SUMS_BYTES / sizeof(pair)];
} broadcast_scratch;

/* Some weight rows, across some whole strips. */
typedef struct broadcast_pass {
    const float *in;
    const char *weights;
    int64_t stride; /* In bytes. */
    int64_t depth;
    int64_t strips;
    pair *sums;
    pair *widened;
} broadcast_pass;

/* One tile. It prefetches at `ahead`, and then `pace` further with each term. */
INLINE void broadcast_tile(const int rows, const mw_dtype dtype, const bool keep, const float *in,
                           const char *weights, int64_t stride, int64_t depth, pair *parked,
                           pair *widened, uintptr_t ahead, uintptr_t pace)
{
    pair sums[STRIP_ROWS];
    strip_copy(rows, sums, parked);
    const float *end = in + depth;
    do {
        prefetch(ahead);
        ahead += pace;
        pair term = pair_load_own(weights, dtype);
        weights += stride;
        if (keep)
            strip_copy(1, widened++, &term);
        strip_add_term(rows, in, BROADCAST_DEPTH, term, sums);
    } while (++in < end);
    strip_copy(rows, parked, sums);
}

/* The only group: nothing is kept, and each load has its prefetch one pass further down. */
INLINE void broadcast_alone(const int rows, const mw_dtype dtype, const broadcast_pass *given)
{
    const broadcast_pass pass = *given;
    for (int64_t strip = 0; strip < pass.strips; strip++) {
        const char *weights = element_at(pass.weights, dtype, strip * PAIR);
        broadcast_tile(rows, dtype, false, pass.in, weights, pass.stride, pass.depth,
                       pass.sums + strip * rows, NULL,
                       (uintptr_t)weights + (uintptr_t)(BROADCAST_STREAMS * pass.stride),
                       (uintptr_t)pass.stride);
    }
}

typedef void broadcast_function(const broadcast_pass *pass, const float *in, const char *weights,
                                pair *parked, uintptr_t ahead, uintptr_t pace);

#define DEFINE_BROADCAST(rows, dtype)                                                              \
    static void alone_##rows##_##dtype(const broadcast_pass *pass)                                 \
    {                                                                                              \
        broadcast_alone(rows, dtype, pass);                                                        \
    }                                                                                              \
    static void first_##rows##_##dtype(const broadcast_pass *pass, const float *in,                \
                                       const char *weights, pair *parked, uintptr_t ahead,         \
                                       uintptr_t pace)                                             \
    {                                                                                              \
        broadcast_tile(rows, dtype, true, in, weights, pass->stride, pass->depth, parked,          \
                       pass->widened, ahead, pace);                                                \
    }
#define DEFINE_BROADCASTS(rows)                                                                    \
    DEFINE_BROADCAST(rows, MW_FLOAT32)                                                             \
    DEFINE_BROADCAST(rows, MW_BFLOAT16)                                                            \
    DEFINE_BROADCAST(rows, MW_FLOAT16)                                                             \
    static void later_##rows(const broadcast_pass *pass, const float *in, const char *weights,     \
                             pair *parked, uintptr_t ahead, uintptr_t pace)                        \
    {                                                                                              \
        broadcast_tile(rows, MW_FLOAT32, false, in, weights, sizeof(pair), pass->depth, parked,    \
                       NULL, ahead, pace);                                                         \
    }
#define LIST_BROADCASTS(rows)                                                                      \
    {{alone_##rows##_MW_FLOAT32, alone_##rows##_MW_BFLOAT16, alone_##rows##_MW_FLOAT16},           \
     {first_##rows##_MW_FLOAT32, first_##rows##_MW_BFLOAT16, first_##rows##_MW_FLOAT16},           \
     later_##rows},

UP_TO(STRIP_ROWS, DEFINE_BROADCASTS)

static const struct {
    void (*alone[FLOAT_DTYPES])(const broadcast_pass *pass);
    broadcast_function *first[FLOAT_DTYPES];
    broadcast_function *later;
} broadcast_functions[STRIP_ROWS] = {UP_TO(STRIP_ROWS, LIST_BROADCASTS)};

/* Several groups. Their tiles share out the prefetching of the next pass, row after row. */
static void broadcast_shared(const broadcast_pass *pass, groups all, mw_dtype dtype)
{
    const int64_t row_bytes = pass->strips * PAIR * mw_float_size(dtype);
    const int64_t tiles_a_row = mw_max(pass->strips * all.count / BROADCAST_DEPTH, 1);
    const int64_t pace = mw_divide_up(row_bytes, tiles_a_row * BROADCAST_DEPTH);
    uintptr_t next_row = (uintptr_t)pass->weights + (uintptr_t)(BROADCAST_DEPTH * pass->stride);
    int64_t tile = 0;
    pair *parked = pass->sums;
    for (int64_t strip = 0; strip < pass->strips; strip++) {
        const float *in = pass->in;
        for (int64_t group = 0; group < all.count; group++) {
            const int64_t rows = group_rows(all, group);
            const uintptr_t ahead = next_row + (uintptr_t)(tile * pace * BROADCAST_DEPTH);
            if (group == 0)
                broadcast_functions[rows - 1].first[dtype](
                    pass, in, element_at(pass->weights, dtype, strip * PAIR), parked, ahead,
                    (uintptr_t)pace);
            else
                broadcast_functions[rows - 1].later(pass, in, (const char *)pass->widened, parked,
                                                    ahead, (uintptr_t)pace);
            in += rows * BROADCAST_DEPTH;
            parked += rows;
            if (++tile == tiles_a_row) {
                tile = 0;
                next_row += (uintptr_t)pass->stride;
            }
        }
    }
}

static void broadcast_run(const broadcast_pass *pass, groups all, mw_dtype dtype)
{
    if (all.count == 1)
        broadcast_functions[all.small - 1].alone[dtype](pass);
    else
        broadcast_shared(pass, all, dtype);
}

/* The strip of `columns` that follows a pass's whole ones, from a zero-padded copy. */
static void broadcast_edge(broadcast_pass pass, groups all, mw_dtype dtype, int64_t rows,
                           int64_t columns, pair *copy)
{
    for (int64_t k = 0; k < pass.depth; k++) {
        const char *row = pass.weights + k * pass.stride;
        memset(&copy[k], 0, sizeof *copy);
        memcpy(&copy[k], element_at(row, dtype, pass.strips * PAIR),
               (size_t)(columns * mw_float_size(dtype)));
    }
    pass.sums += pass.strips * rows;
    pass.weights = (const char *)copy;
    pass.stride = sizeof *copy;
    pass.strips = 1;
    broadcast_run(&pass, all, dtype);
}

static void broadcast_panel(const mw_product *product, const float *packed, int64_t first_row,
                            int64_t rows, int64_t first, int64_t columns,
                            broadcast_scratch *scratch)
{
    const mw_dtype dtype = product->weight_dtype;
    const groups all = groups_of(rows, STRIP_ROWS);
    const int64_t depth = all.count == 1 ? BROADCAST_STREAMS : BROADCAST_DEPTH;
    broadcast_pass pass = {.stride = product->weight_stride * mw_float_size(dtype),
                           .strips = columns / PAIR,
                           .sums = scratch->sums,
                           .widened = scratch->widened};
    memset(scratch->sums, 0, (size_t)(mw_divide_up(columns, PAIR) * rows) * sizeof(pair));
    for (int64_t k = 0; k < product->depth; k += depth) {
        pass.in = packed + (k / BROADCAST_DEPTH * product->rows + first_row) * BROADCAST_DEPTH +
                  k % BROADCAST_DEPTH;
        pass.weights = element_at(product->weights, dtype, k * product->weight_stride + first);
        pass.depth = mw_min(depth, product->depth - k);
        broadcast_run(&pass, all, dtype);
        if (columns % PAIR)
            broadcast_edge(pass, all, dtype, rows, columns % PAIR, scratch->edge);
    }
    for (int64_t r = 0; r < rows; r++) {
        char *out =
            place_at(product->out, MW_FLOAT32, (first_row + r) * product->out_stride + first);
        for (int64_t c = 0; c < columns; c += PAIR)
            pair_store(out, MW_FLOAT32, c, columns, dtype, scratch->sums[c / PAIR * rows + r]);
    }
}

static void broadcast_multiply(const mw_product *product, const float *packed,
                               broadcast_scratch *scratch)
{
    const groups slabs = groups_of(product->rows, BROADCAST_MAX_ROWS);
    for (int64_t slab = 0, row = 0; slab < slabs.count; slab++) {
        const int64_t rows = group_rows(slabs, slab);
        const groups panels = groups_of(mw_divide_up(product->columns, PAIR),
                                        BROADCAST_SUMS_BYTES / (int64_t)sizeof(pair) / rows);
        for (int64_t panel = 0, first = 0; panel < panels.count; panel++) {
            int64_t columns = mw_min(group_rows(panels, panel) * PAIR, product->columns - first);
            broadcast_panel(product, packed, row, rows, first, columns, scratch);
            first += columns;
        }
        row += rows;
    }
}

static void broadcast_pack(const mw_product *product, const mw_rows *in, float *packed)
{
    const int64_t depth = product->depth;
    const int64_t rows = product->rows;
    const mw_dtype dtype = in->dtype;
    for (int64_t r = 0; r < rows; r++) {
        const char *from = row_at(in, r);
        for (int64_t k = 0; k < depth; k += PAIR) {
            float *to =
                packed + (k / BROADCAST_DEPTH * rows + r) * BROADCAST_DEPTH + k % BROADCAST_DEPTH;
            pair_store_own((char *)to, MW_FLOAT32, pair_load(from, dtype, k, depth, MW_FLOAT32));
        }
    }
}

#endif
