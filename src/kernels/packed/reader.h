/* Reads LANES rows of a packed matrix, a chunk of K at a time. */
#ifndef MW_KERNELS_PACKED_READER_H
#define MW_KERNELS_PACKED_READER_H

#include "formats/table.h"
#include "kernels/packed/formats/ggml_large.h"
#include "kernels/packed/formats/scales_apart.h"

enum {
    CHUNK_BLOCKS = PACKED_CHUNK / MW_INT8_BLOCK,
    MIN_GROUP = 16,
    COPY_BYTES = PACKED_CHUNK + 2 * MW_CACHE_LINE
};

/* A chunk of a strip: two vectors of rows. */
typedef unpacked panel[CHUNK_BLOCKS][2];

typedef struct chunk {
    const char *data;
    int64_t stride;
    int64_t units;
    const vec *scales;
} chunk;

#define EACH_UNIT(name, to)                                                                        \
    lanes from = lanes_at(part->data, part->stride);                                               \
    (to).ahead = *fetching;                                                                        \
    for (int64_t left = part->units; left > 0; left--) {                                           \
        (to).emitted = 0;                                                                          \
        unpack_##name(from, &(to));                                                                \
        lanes_advance(&from, unit_bytes((to).format));                                             \
        if ((to).multiplies)                                                                       \
            (to).ahead.at += (uintptr_t)(unit_bytes((to).format) * LANES / PACKED_STREAMS);        \
        else                                                                                       \
            fetch_step(&(to).ahead);                                                               \
    }                                                                                              \
    fetching->at = (to).ahead.at;

#define DEFINE_FORMAT(dtype, name, ...)                                                            \
    static void fill_##name(const chunk *part, unpacked *first, fetcher *fetching)                 \
    {                                                                                              \
        sink to = {{#name, __VA_ARGS__}, .panel = first, .scales = part->scales};                  \
        EACH_UNIT(name, to)                                                                        \
    }                                                                                              \
    static void dot_##name(const chunk *part, const mw_int8_block *in, fetcher *fetching,          \
                           vec *sum)                                                               \
    {                                                                                              \
        sink to = {{#name, __VA_ARGS__}, .multiplies = true, .in = in, .scales = part->scales};    \
        if (to.format.is_e4m3)                                                                     \
            return;                                                                                \
        EACH_UNIT(name, to)                                                                        \
        *sum += to.total[0][0];                                                                    \
    }
#define LIST_FORMAT(dtype, name, ...) [dtype] = {{#name, __VA_ARGS__}, fill_##name, dot_##name},

MW_PACKED_FORMATS(DEFINE_FORMAT)

static const struct unpacker {
    mw_format format;
    void (*fill)(const chunk *part, unpacked *first, fetcher *fetching);
    void (*dot)(const chunk *part, const mw_int8_block *in, fetcher *fetching, vec *sum);
} unpackers[] = {MW_PACKED_FORMATS(LIST_FORMAT)};

typedef struct reader {
    vec scales[PACKED_CHUNK / MIN_GROUP];
    /* Of rows that are too few or not evenly spaced, or that end inside a unit. */
    char copies[LANES][COPY_BYTES];
    const mw_weight *matrix;
    const struct unpacker *unpacker;
    int64_t inputs;
    int64_t chunk_bytes, row_bytes, unit_bytes, chunk_units, last_units;
    int64_t scale_columns, groups_a_scale;
    const int64_t *listed;
    int64_t first, count;
} reader;

static void reader_open(reader *r, const mw_weight *matrix, int64_t inputs)
{
    const mw_format *format = &unpackers[matrix->dtype].format;
    r->matrix = matrix;
    r->unpacker = &unpackers[matrix->dtype];
    r->inputs = inputs;
    r->chunk_bytes = PACKED_CHUNK / format->block * format->block_bytes;
    r->row_bytes = inputs / format->block * format->block_bytes;
    r->unit_bytes = unit_bytes(*format);
    r->chunk_units = r->chunk_bytes / r->unit_bytes;
    r->last_units = mw_divide_up(r->row_bytes % r->chunk_bytes, r->unit_bytes);
    if (!format->has_scales)
        return;
    r->scale_columns = mw_divide_up(inputs, matrix->scales.block_inputs);
    r->groups_a_scale = mw_divide_up(mw_min(matrix->scales.block_inputs, inputs), format->group);
}

/* To the rows from `first` up to `end`, or those listed there. Spare lanes repeat the last. */
INLINE void reader_seek(reader *r, const int64_t *listed, int64_t first, int64_t end)
{
    const mw_scales *scales = &r->matrix->scales;
    r->listed = listed;
    r->first = mw_min(first, end - 1);
    r->count = mw_min(LANES, end - r->first);
    if (!scales->data || scales->block_outputs > 1 || listed)
        return;
    const int64_t bytes = scales->strides.output * mw_max(1, mw_float_size(scales->dtype));
    for (int64_t line = 0; line < LANES * bytes; line += MW_CACHE_LINE)
        prefetch_far((uintptr_t)scales->data + (uintptr_t)((first + PAIR) * bytes + line));
}

/* `bytes` of each row, and then zeros up to `room`. A stored row serves `height` of the matrix. */
static const char *reader_copy(reader *r, const char *data, int64_t stride, int64_t height,
                               int64_t bytes, int64_t room)
{
    for (int64_t lane = 0; lane < LANES; lane++) {
        const int64_t at = r->first + mw_min(lane, r->count - 1);
        const int64_t row = r->listed ? r->listed[at] : at;
        memcpy(r->copies[lane], data + (height > 1 ? row / height : row) * stride, (size_t)bytes);
        memset(r->copies[lane] + bytes, 0, (size_t)(room - bytes));
    }
    return *r->copies;
}

/* Scale number `index` among 16 bytes of them. */
INLINE vec scale_among(const mw_dtype dtype, const vbits words[4], int64_t index)
{
    if (dtype == MW_FLOAT32)
        return (vec)words[index];
    if (dtype == MW_E8M0)
        return from_e8m0(words[index / 4] >> (index % 4 * 8));
    const vbits low = words[index / 2] >> (index % 2 * 16);
    return dtype == MW_FLOAT16 ? from_f16(low) : (vec)(low << 16);
}

/* A scale for each group from `k` on, and zeros past the row. The last load of a row moves back so
 * as to end with it. */
INLINE void reader_scales(const mw_dtype dtype, reader *r, int64_t k)
{
    const mw_scales *scales = &r->matrix->scales;
    const int64_t size = mw_max(1, mw_float_size(dtype));
    const int64_t each = 16 / size;
    const int64_t height = scales->block_outputs;
    const int64_t stride = scales->strides.output * size;
    const int shift = __builtin_ctz((unsigned)r->unpacker->format.group);
    const int64_t count = ((mw_min(PACKED_CHUNK, r->inputs - k) - 1) >> shift) + 1;
    const int64_t repeats = r->groups_a_scale;
    const int64_t row = height > 1 ? r->first / height : r->first;
    const bool is_shared = !r->listed && r->first + r->count <= (row + 1) * height;
    const bool is_in_place = is_shared || (height == 1 && !r->listed && r->count == LANES);
    int64_t column = repeats > 1 ? (k >> shift) / repeats : k >> shift;
    int64_t left = (column + 1) * repeats - (k >> shift);
    int64_t group = 0;
    while (group < count) {
        const int64_t first = mw_max(0, mw_min(column, r->scale_columns - each));
        const char *data = (const char *)scales->data + first * size;
        vbits words[4];
        load_4_words(is_in_place && r->scale_columns >= each
                         ? lanes_at(data + row * stride, is_shared ? 0 : stride)
                         : lanes_at(reader_copy(r, data, stride, height,
                                                mw_min(each, r->scale_columns) * size, 16),
                                    COPY_BYTES),
                     0, words);
        if (repeats == 1 && first == column && group + each <= count) {
            UNROLLED
            for (int64_t i = 0; i < 16; i++)
                if (i < each)
                    r->scales[group + i] = scale_among(dtype, words, i);
            group += each;
            column += each;
            continue;
        }
        for (; column < first + each && group < count; column++, left = repeats) {
            const vec scale = scale_among(dtype, words, column - first);
            for (; left > 0 && group < count; left--)
                r->scales[group++] = scale;
        }
    }
    for (; (group << shift) % MW_INT8_PADDING; group++)
        r->scales[group] = vec_splat(0);
}

static void reader_load_scales(reader *r, int64_t k)
{
    if (r->matrix->scales.dtype == MW_E8M0)
        reader_scales(MW_E8M0, r, k);
    else
        FOR_DTYPE(r->matrix->scales.dtype, reader_scales, r, k);
}

/* The chunk that begins at `k`. */
INLINE chunk reader_chunk(reader *r, int64_t k)
{
    const int64_t first = k / PACKED_CHUNK * r->chunk_bytes;
    const int64_t left = r->row_bytes - first;
    const int64_t stride = r->matrix->strides.output;
    const char *data = (const char *)r->matrix->data + first;
    const int64_t units = left < r->chunk_bytes ? r->last_units : r->chunk_units;
    const int64_t room = units * r->unit_bytes;
    if (r->unpacker->format.has_scales)
        reader_load_scales(r, k);
    if (r->listed || r->count < LANES || left < room)
        return (chunk){reader_copy(r, data, stride, 1, mw_min(left, room), room), COPY_BYTES, units,
                       r->scales};
    return (chunk){data + r->first * stride, stride, units, r->scales};
}

/* Bytes that each stream prefetches during that chunk of so many rows. */
INLINE int64_t reader_share(const reader *r, int64_t k, int64_t rows)
{
    const int64_t left = r->row_bytes - k / PACKED_CHUNK * r->chunk_bytes;
    return mw_min(left, r->chunk_bytes) * rows / PACKED_STREAMS;
}

/* Unpacks a chunk of a strip, and prefetches `bytes` meanwhile. */
static void fill_panel(reader both[2], int64_t k, panel to, fetcher *ahead, int64_t bytes)
{
    for (int v = 0; v < 2; v++) {
        const chunk part = reader_chunk(&both[v], k);
        fetch_spread(ahead, bytes, 2 * part.units);
        both[v].unpacker->fill(&part, &to[0][v], ahead);
    }
}

#endif
