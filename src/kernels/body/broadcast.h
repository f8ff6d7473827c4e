/* Products of MW_FORM_BROADCAST. Memory serves a few long streams best, so K is split into
 * BROADCAST_STREAMS streams, and a step adds the next weight row of each. The remainder of K comes
 * last. A pass takes one K block across a wide panel of columns, and spills the accumulators to
 * scratch. Its first group of inputs reads a strip of weights in place, and leaves it widened in L1
 * for the others.
 *
 * Packed inputs are [block of steps][row][stream][step]. Parked sums are [strip][row]. */
#ifndef MW_KERNELS_BODY_BROADCAST_H
#define MW_KERNELS_BODY_BROADCAST_H

#include "kernels/body/groups.h"
#include "kernels/body/strip.h"
#include "kernels/body/tuning.h"

#define BROADCAST_K_BLOCK (BROADCAST_STREAMS * BROADCAST_STEPS)

typedef struct broadcast_scratch {
    pair widened[BROADCAST_STEPS][BROADCAST_STREAMS];
    pair edge[BROADCAST_STEPS][BROADCAST_STREAMS];
    pair sums[BROADCAST_SUMS_BYTES / sizeof(pair)];
} broadcast_scratch;

/* Some steps across some whole strips. Distances are in bytes. */
typedef struct broadcast_pass {
    const float *in;
    const char *weights;
    int64_t stride; /* From step to step. */
    int64_t far;    /* From stream to stream. */
    int64_t steps;
    int64_t strips;
    pair *sums;
    pair *widened;
    uintptr_t pace; /* How far prefetching moves with each step. */
    uintptr_t lead; /* How far ahead of its loads a single group prefetches. */
} broadcast_pass;

INLINE void broadcast_turn(const int rows, const mw_dtype dtype, const float *in,
                           const char *weights, int64_t far, const bool keep, pair *widened,
                           pair sums[STRIP_ROWS])
{
    UNROLLED
    for (int64_t s = 0; s < BROADCAST_STREAMS; s++) {
        pair term = pair_load_own(weights + s * far, dtype);
        if (keep)
            strip_copy(1, widened + s, &term);
        strip_add_term(rows, in + s * BROADCAST_STEPS, BROADCAST_K_BLOCK, term, sums);
    }
}

/* The only group, if it is short, takes one step a pass. */
INLINE void broadcast_alone(const int rows, const mw_dtype dtype, const broadcast_pass *given)
{
    const broadcast_pass pass = *given;
    for (int64_t strip = 0; strip < pass.strips; strip++) {
        const char *weights = element_at(pass.weights, dtype, strip * PAIR);
        pair sums[STRIP_ROWS];
        strip_copy(rows, sums, pass.sums + strip * rows);
        UNROLLED
        for (int64_t s = 0; s < BROADCAST_STREAMS; s++)
            prefetch((uintptr_t)(weights + s * pass.far) + pass.lead);
        broadcast_turn(rows, dtype, pass.in, weights, pass.far, false, NULL, sums);
        strip_copy(rows, pass.sums + strip * rows, sums);
    }
}

/* The only group, if it has so many rows that parking their sums after each step would take much
 * of its time. It prefetches the next pass, straight through memory if the rows have no gaps. */
INLINE void broadcast_tall(const int rows, const mw_dtype dtype, const broadcast_pass *given)
{
    const broadcast_pass pass = *given;
    const int64_t bytes = PAIR * mw_float_size(dtype);
    const bool dense = pass.stride - pass.strips * bytes < MW_CACHE_LINE;
    const uintptr_t pace = (uintptr_t)(dense ? bytes : pass.stride);
    const uintptr_t leap = (uintptr_t)(dense ? pass.steps * bytes : bytes);
    uintptr_t next = (uintptr_t)pass.weights + (uintptr_t)(pass.steps * pass.stride);
    for (int64_t strip = 0; strip < pass.strips; strip++, next += leap) {
        const char *weights = pass.weights + strip * bytes;
        uintptr_t ahead = next;
        pair sums[STRIP_ROWS];
        strip_copy(rows, sums, pass.sums + strip * rows);
        const float *in = pass.in;
        do {
            UNROLLED
            for (int64_t s = 0; s < BROADCAST_STREAMS; s++)
                for (int64_t line = 0; line < bytes; line += MW_CACHE_LINE)
                    prefetch_far(ahead + (uintptr_t)(s * pass.far + line));
            broadcast_turn(rows, dtype, in, weights, pass.far, false, NULL, sums);
            weights += pass.stride;
            ahead += pace;
            KEEP_POINTER(in);
        } while (++in < pass.in + pass.steps);
        strip_copy(rows, pass.sums + strip * rows, sums);
    }
}

/* What one of several groups does beside its sums. */
typedef enum broadcast_duty {
    BROADCAST_WIDEN, /* The first: reads the strip in place and keeps it. */
    BROADCAST_FETCH, /* Prefetches a stream of the next strip, whose rows no hardware foresees. */
    BROADCAST_PLAIN
} broadcast_duty;

/* One group on one strip. `weights` is where its duty lies. */
INLINE void broadcast_tile(const int rows, const mw_dtype dtype, const broadcast_duty duty,
                           const broadcast_pass *pass, const float *in, const char *weights,
                           pair *parked, uintptr_t ahead)
{
    const int64_t far = pass->far;
    const int64_t stride = pass->stride;
    const uintptr_t pace = pass->pace;
    const float *end = in + pass->steps;
    pair *widened = pass->widened;
    pair sums[STRIP_ROWS];
    int64_t offset = 0;
    /* NOLINTBEGIN(clang-analyzer-deadcode.DeadStores): only some instruction sets fetch these. */
    const int64_t in_pace = rows * BROADCAST_STREAMS * (int64_t)sizeof(float);
    uintptr_t next_in = (uintptr_t)(in + rows * BROADCAST_K_BLOCK);
    uintptr_t next_sums = (uintptr_t)(parked + rows);
    /* NOLINTEND(clang-analyzer-deadcode.DeadStores) */
    strip_copy(rows, sums, parked);
    do {
        prefetch_far(ahead);
        if (duty != BROADCAST_PLAIN && pace > MW_CACHE_LINE) {
            prefetch_far(ahead + MW_CACHE_LINE);
            if (sizeof(pair) > MW_CACHE_LINE && pace > 2 * MW_CACHE_LINE) {
                prefetch_far(ahead + 2 * MW_CACHE_LINE);
                prefetch_far(ahead + 3 * MW_CACHE_LINE);
            }
        }
        if (BROADCAST_FETCHES_NEXT) {
            UNROLLED
            for (int64_t byte = 0; byte < in_pace; byte += MW_CACHE_LINE)
                prefetch(next_in + (uintptr_t)byte);
            prefetch(next_sums);
            next_in += (uintptr_t)in_pace;
            next_sums += (uintptr_t)rows * sizeof(pair) / BROADCAST_STEPS;
        }
        if (duty == BROADCAST_FETCH)
            prefetch((uintptr_t)weights + (uintptr_t)(offset + MW_CACHE_LINE));
        if (duty == BROADCAST_WIDEN)
            broadcast_turn(rows, dtype, in, weights + offset, far, true, widened, sums);
        else
            broadcast_turn(rows, MW_FLOAT32, in, (const char *)widened, sizeof(pair), false, NULL,
                           sums);
        offset += stride;
        widened += BROADCAST_STREAMS;
        ahead += pace;
        KEEP_POINTER(in);
        KEEP_POINTER(widened);
    } while (++in < end);
    strip_copy(rows, parked, sums);
}

typedef void broadcast_function(const broadcast_pass *pass, const float *in, const char *weights,
                                pair *parked, uintptr_t ahead);

#define DEFINE_TILE(name, rows, dtype, duty)                                                       \
    static void name(const broadcast_pass *pass, const float *in, const char *weights,             \
                     pair *parked, uintptr_t ahead)                                                \
    {                                                                                              \
        broadcast_tile(rows, dtype, duty, pass, in, weights, parked, ahead);                       \
    }
#define DEFINE_READERS(rows, dtype)                                                                \
    DEFINE_TILE(widen_##rows##_##dtype, rows, dtype, BROADCAST_WIDEN)                              \
    static void alone_##rows##_##dtype(const broadcast_pass *pass)                                 \
    {                                                                                              \
        if ((rows) > BROADCAST_SHORT_ROWS)                                                         \
            broadcast_tall(rows, dtype, pass);                                                     \
        else                                                                                       \
            broadcast_alone(rows, dtype, pass);                                                    \
    }
#define DEFINE_BROADCASTS(rows)                                                                    \
    DEFINE_READERS(rows, MW_FLOAT32)                                                               \
    DEFINE_READERS(rows, MW_BFLOAT16)                                                              \
    DEFINE_READERS(rows, MW_FLOAT16)                                                               \
    DEFINE_TILE(fetch_##rows, rows, MW_FLOAT32, BROADCAST_FETCH)                                   \
    DEFINE_TILE(plain_##rows, rows, MW_FLOAT32, BROADCAST_PLAIN)
#define LIST_BROADCASTS(rows)                                                                      \
    {{alone_##rows##_MW_FLOAT32, alone_##rows##_MW_BFLOAT16, alone_##rows##_MW_FLOAT16},           \
     {widen_##rows##_MW_FLOAT32, widen_##rows##_MW_BFLOAT16, widen_##rows##_MW_FLOAT16},           \
     fetch_##rows,                                                                                 \
     plain_##rows},

UP_TO(STRIP_ROWS, DEFINE_BROADCASTS)

static const struct {
    void (*alone[FLOAT_DTYPES])(const broadcast_pass *pass);
    broadcast_function *widen[FLOAT_DTYPES];
    broadcast_function *fetch;
    broadcast_function *plain;
} broadcast_functions[STRIP_ROWS] = {UP_TO(STRIP_ROWS, LIST_BROADCASTS)};

/* Several groups. Their tiles share out the prefetching of the next pass: they take steps at the
 * streams, and go through those row after row. */
static void broadcast_shared(broadcast_pass pass, groups all, mw_dtype dtype)
{
    const int64_t row_bytes = pass.strips * PAIR * mw_float_size(dtype);
    const int64_t tiles = pass.strips * all.count / BROADCAST_STREAMS;
    /* Rows without gaps between them count as one. */
    const bool dense = pass.stride - row_bytes < MW_CACHE_LINE;
    const int64_t length = dense ? pass.steps * pass.stride : row_bytes;
    const int64_t tiles_a_row = mw_max(dense ? tiles : tiles / pass.steps, 1);
    uintptr_t row = (uintptr_t)pass.weights + (uintptr_t)(pass.steps * pass.stride);
    uintptr_t along = 0;
    int64_t stream = 0;
    pass.pace = (uintptr_t)mw_divide_up(length, tiles_a_row * pass.steps);
    pair *parked = pass.sums;
    for (int64_t strip = 0; strip < pass.strips; strip++) {
        const char *weights = element_at(pass.weights, dtype, strip * PAIR);
        const float *in = pass.in;
        for (int64_t group = 0; group < all.count; group++) {
            const int64_t rows = group_rows(all, group);
            const int64_t after = all.count - 1 - group;
            const uintptr_t ahead = row + along + (uintptr_t)(stream * pass.far);
            if (group == 0)
                broadcast_functions[rows - 1].widen[dtype](&pass, in, weights, parked, ahead);
            else if (after < BROADCAST_STREAMS)
                broadcast_functions[rows - 1].fetch(&pass, in, weights + after * pass.far, parked,
                                                    ahead);
            else
                broadcast_functions[rows - 1].plain(&pass, in, NULL, parked, ahead);
            in += rows * BROADCAST_K_BLOCK;
            parked += rows;
            if (++stream < BROADCAST_STREAMS)
                continue;
            stream = 0;
            along += (uintptr_t)pass.steps * pass.pace;
            if (along >= (uintptr_t)length) {
                along = 0;
                row += (uintptr_t)pass.stride;
            }
        }
    }
}

INLINE void broadcast_run(const broadcast_pass *pass, groups all, mw_dtype dtype)
{
    if (all.count == 1)
        broadcast_functions[all.small - 1].alone[dtype](pass);
    else
        broadcast_shared(*pass, all, dtype);
}

/* A strip that lacks columns or streams, from a zero-padded copy. */
static void broadcast_edge(broadcast_pass pass, groups all, mw_dtype dtype, int64_t strip,
                           int64_t columns, int64_t streams, broadcast_scratch *scratch)
{
    for (int64_t step = 0; step < pass.steps; step++) {
        memset(scratch->edge[step], 0, sizeof scratch->edge[step]);
        for (int64_t s = 0; s < streams; s++)
            memcpy(
                &scratch->edge[step][s],
                element_at(pass.weights + step * pass.stride + s * pass.far, dtype, strip * PAIR),
                (size_t)(mw_min(columns - strip * PAIR, PAIR) * mw_float_size(dtype)));
    }
    pass.sums += strip * (all.count * all.small + all.large);
    pass.weights = (const char *)scratch->edge;
    pass.stride = sizeof *scratch->edge;
    pass.far = sizeof **scratch->edge;
    pass.strips = 1;
    broadcast_run(&pass, all, dtype);
}

/* Where the inputs of a step begin. What is left over counts as one more step. */
INLINE int64_t broadcast_input_index(const mw_product *product, int64_t row, int64_t step)
{
    return (step / BROADCAST_STEPS * product->rows + row) * BROADCAST_K_BLOCK +
           step % BROADCAST_STEPS;
}

INLINE void broadcast_write(const mw_dtype order, const pair *sums, int64_t rows, int64_t columns,
                            char *out, int64_t stride)
{
    const int64_t whole = columns / PAIR * PAIR;
    for (int64_t first = 0; first < rows; first += REORDER_ROWS) {
        const int64_t end = mw_min(first + REORDER_ROWS, rows);
        const pair *strip = sums;
        for (int64_t c = 0; c < whole; c += PAIR, strip += rows) {
            for (int64_t r = first; r < end; r++) {
                char *to = place_at(out, MW_FLOAT32, r * stride + c);
                pair sum = pair_load_own((const char *)&strip[r], MW_FLOAT32);
                prefetch((uintptr_t)to + STREAM_AHEAD_BYTES);
                pair_store_own(to, MW_FLOAT32, pair_reorder(sum, order, MW_FLOAT32));
            }
        }
        for (int64_t r = first; whole < columns && r < end; r++)
            pair_store(place_at(out, MW_FLOAT32, r * stride), MW_FLOAT32, whole, columns, order,
                       strip[r]);
    }
}

static void broadcast_panel(const mw_product *product, const float *packed, int64_t first_row,
                            int64_t rows, int64_t first, int64_t columns,
                            broadcast_scratch *scratch)
{
    const mw_dtype dtype = product->weight_dtype;
    const groups all = groups_of(rows, STRIP_ROWS);
    const int64_t steps = product->k_size / BROADCAST_STREAMS;
    const int64_t left_over = product->k_size % BROADCAST_STREAMS;
    const int64_t stride = product->weight_stride * mw_float_size(dtype);
    const char *weights = element_at(product->weights, dtype, first);
    broadcast_pass pass = {.stride = stride,
                           .far = steps * stride,
                           .strips = columns / PAIR,
                           .sums = scratch->sums,
                           .widened = scratch->widened[0]};
    const int64_t max_steps = all.count == 1
                                  ? (rows > BROADCAST_SHORT_ROWS ? BROADCAST_TALL_TURNS : 1)
                              : all.count <= BROADCAST_FEW_GROUPS ? BROADCAST_FEW_TURNS
                                                                  : BROADCAST_STEPS;
    /* Where rows have gaps between them, what lies ahead is the same place some rows down. */
    const int64_t row_bytes = columns * mw_float_size(dtype);
    pass.lead = (uintptr_t)(stride - row_bytes < MW_CACHE_LINE
                                ? STREAM_AHEAD_BYTES
                                : mw_divide_up(STREAM_AHEAD_BYTES, row_bytes) * stride);
    memset(scratch->sums, 0, (size_t)(mw_divide_up(columns, PAIR) * rows) * sizeof(pair));
    for (int64_t step = 0; step < steps; step += pass.steps) {
        pass.in = packed + broadcast_input_index(product, first_row, step);
        pass.weights = weights + step * stride;
        pass.steps = mw_min(max_steps, steps - step);
        broadcast_run(&pass, all, dtype);
        if (columns % PAIR)
            broadcast_edge(pass, all, dtype, pass.strips, columns, BROADCAST_STREAMS, scratch);
    }
    if (left_over) {
        pass.in = packed + broadcast_input_index(product, first_row, steps);
        pass.weights = weights + steps * BROADCAST_STREAMS * stride;
        pass.far = stride;
        pass.steps = 1;
        for (int64_t strip = 0; strip * PAIR < columns; strip++)
            broadcast_edge(pass, all, dtype, strip, columns, left_over, scratch);
    }
    FOR_DTYPE(dtype, broadcast_write, scratch->sums, rows, columns,
              place_at(product->out, MW_FLOAT32, first_row * product->out_stride + first),
              product->out_stride);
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

/* Turns `step` on of each stream of a row: as many as a pair holds. */
INLINE void broadcast_pack_pair(const char *row, const mw_dtype dtype, int64_t step, int64_t steps,
                                float *to, int64_t block_floats)
{
    UNROLLED
    for (int64_t s = 0; s < BROADCAST_STREAMS; s++) {
        pair p = pair_load(element_at(row, dtype, s * steps), dtype, step, steps, MW_FLOAT32);
        vec_store(to + s * BROADCAST_STEPS, p.half[0]);
        if (step + LANES < steps)
            vec_store(to + s * BROADCAST_STEPS + (LANES < BROADCAST_STEPS ? LANES : block_floats),
                      p.half[1]);
    }
}

INLINE void broadcast_pack_from(const mw_dtype dtype, const mw_product product, const mw_rows *in,
                                float *packed)
{
    const int64_t steps = product.k_size / BROADCAST_STREAMS;
    const int64_t left_over = product.k_size % BROADCAST_STREAMS;
    for (int64_t first = 0; first < product.rows; first += REORDER_ROWS) {
        const int64_t rows = mw_min(REORDER_ROWS, product.rows - first);
        const char *from[REORDER_ROWS];
        for (int64_t r = 0; r < rows; r++)
            from[r] = row_at(in, first + r);
        for (int64_t step = 0; step < steps; step += PAIR) {
            float *to = packed + broadcast_input_index(&product, first, step);
            for (int64_t r = 0; r < rows; r++)
                broadcast_pack_pair(from[r], dtype, step, steps, to + r * BROADCAST_K_BLOCK,
                                    product.rows * BROADCAST_K_BLOCK);
        }
        for (int64_t r = 0; left_over && r < rows; r++) {
            pair rest =
                pair_load(from[r], dtype, product.k_size - left_over, product.k_size, MW_FLOAT32);
            float *to = packed + broadcast_input_index(&product, first + r, steps);
            for (int s = 0; s < BROADCAST_STREAMS; s++)
                to[s * BROADCAST_STEPS] = rest.half[0][s];
        }
    }
}

static void broadcast_pack(const mw_product *product, const mw_rows *in, float *packed)
{
    FOR_DTYPE(in->dtype, broadcast_pack_from, *product, in, packed);
}

#endif
