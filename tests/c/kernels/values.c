#include "values.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/sizes.h"
#include "cases.h"

static uint64_t state;

void seed(uint64_t value)
{
    state = value;
}

static uint32_t next(void)
{
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32);
}

int64_t draw(int64_t low, int64_t high)
{
    return low + next() % (high - low + 1);
}

double draw_real(void)
{
    return (next() + 0.5) * 0x1p-31 - 1;
}

mw_dtype draw_dtype(void)
{
    return (mw_dtype)draw(MW_FLOAT32, MW_FLOAT16);
}

int64_t draw_size(int64_t most)
{
    switch (draw(0, 2)) {
    case 0:
        return draw(1, mw_min(most, 9));
    case 1:
        return mw_min(mw_round_up(draw(1, most), 16) + draw(-1, 1), most);
    default:
        return draw(1, most);
    }
}

double unit_roundoff(mw_dtype dtype)
{
    static const double units[] = {0x1p-24, 0x1p-8, 0x1p-11};
    return units[dtype];
}

double rounded(double value, mw_dtype dtype)
{
    if (dtype == MW_FLOAT32)
        return (float)value;
    if (!isfinite(value) || value == 0)
        return value;
    const bool half = dtype == MW_FLOAT16;
    double last_place =
        ldexp(2 * unit_roundoff(dtype), (int)mw_max(ilogb(value), half ? -14 : -126));
    double near = nearbyint(value / last_place) * last_place;
    return fabs(near) >= (half ? 0x1p16 : 0x1p128) ? copysign(INFINITY, value) : near;
}

void *at(const void *array, mw_dtype dtype, int64_t index)
{
    return (char *)array + index * mw_float_size(dtype);
}

double get(const void *array, mw_dtype dtype, int64_t index)
{
    float single = 0;
    uint16_t bits = 0;
    if (dtype == MW_FLOAT32) {
        memcpy(&single, at(array, dtype, index), sizeof single);
        return single;
    }
    memcpy(&bits, at(array, dtype, index), sizeof bits);
    if (dtype == MW_BFLOAT16) {
        uint32_t wide = (uint32_t)bits << 16;
        memcpy(&single, &wide, sizeof single);
        return single;
    }
    int exponent = bits >> 10 & 31;
    int fraction = bits & 1023;
    double size = exponent ? (1024.0 + fraction) * (1U << exponent) * 0x1p-25 : fraction * 0x1p-24;
    if (exponent == 31)
        size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

void put(void *array, mw_dtype dtype, int64_t index, double value)
{
    float single = (float)rounded(value, dtype);
    if (dtype == MW_FLOAT32) {
        memcpy(at(array, dtype, index), &single, sizeof single);
        return;
    }
    uint32_t wide = 0;
    memcpy(&wide, &single, sizeof wide);
    uint16_t bits = (uint16_t)(wide >> 16);
    if (dtype == MW_FLOAT16) {
        CHECK(isfinite(single), "put takes finite fp16 values only");
        uint32_t normal = ((wide & 0x7fffffff) >> 13) - ((127 - 15) << 10);
        uint32_t size = fabsf(single) < 0x1p-14F ? (uint32_t)(fabsf(single) * 0x1p24F) : normal;
        bits = (uint16_t)((bits & 0x8000) | size);
    }
    memcpy(at(array, dtype, index), &bits, sizeof bits);
}

enum {
    MAX_MAPPINGS = 256
};

static struct mapping {
    unsigned char *open; /* The accessible pages. */
    size_t open_bytes;
    size_t offset;
    size_t bytes;
} mappings[MAX_MAPPINGS];
static int mapping_count;

static void *map_guarded(size_t bytes, bool odd)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t open_bytes = (bytes + 1 + page) / page * page;
    CHECK(mapping_count < MAX_MAPPINGS, "too many guarded buffers");
    unsigned char *all =
        mmap(NULL, open_bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(all != MAP_FAILED && mprotect(all + page, open_bytes, PROT_READ | PROT_WRITE) == 0,
          "cannot map %zu bytes", bytes);
    memset(all + page, 0xff, open_bytes);
    size_t offset = draw(0, 2) ? open_bytes - bytes - odd : odd;
    mappings[mapping_count++] = (struct mapping){all + page, open_bytes, offset, bytes};
    return all + page + offset;
}

void *guarded(int64_t elements, mw_dtype dtype)
{
    return map_guarded((size_t)(elements * mw_float_size(dtype)), draw(0, 3) == 0);
}

void *guarded_room(size_t bytes)
{
    CHECK(bytes % 64 == 0, "room of %zu bytes is not a multiple of 64", bytes);
    return map_guarded(bytes, false);
}

static bool untouched(const unsigned char *bytes, size_t count)
{
    return count == 0 || (bytes[0] == 0xff && memcmp(bytes, bytes + 1, count - 1) == 0);
}

void release_guarded(void)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    bool intact = true;
    while (mapping_count > 0) {
        struct mapping m = mappings[--mapping_count];
        size_t end = m.offset + m.bytes;
        intact &= untouched(m.open, m.offset) && untouched(m.open + end, m.open_bytes - end);
        munmap(m.open - page, m.open_bytes + 2 * page);
    }
    CHECK(intact, "a kernel wrote outside a buffer");
}

void *draw_matrix(int64_t rows, int64_t columns, int64_t stride, mw_dtype dtype)
{
    void *matrix = guarded((rows - 1) * stride + columns, dtype);
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            put(matrix, dtype, r * stride + c, draw_real());
    return matrix;
}

mw_rows draw_rows(int64_t rows, int64_t columns)
{
    mw_rows made = {.dtype = draw_dtype()};
    made.first = draw(0, 1) * 5;
    made.stride = made.first + columns + draw(0, 1) * 3;
    made.base = draw_matrix(rows, made.first + columns, made.stride, made.dtype);
    if (draw(0, 1))
        return made;
    const void **table = guarded_room((size_t)mw_round_up(rows * (int64_t)sizeof *table, 64));
    for (int64_t r = 0; r < rows; r++)
        table[r] = at(made.base, made.dtype, (rows - 1 - r) * made.stride);
    return (mw_rows){.table = table, .first = made.first, .dtype = made.dtype};
}

double rows_get(const mw_rows *rows, int64_t row, int64_t column)
{
    const void *start =
        rows->table ? rows->table[row] : at(rows->base, rows->dtype, row * rows->stride);
    return get(start, rows->dtype, rows->first + column);
}

mw_rows rows_from(mw_rows rows, int64_t row, int64_t column)
{
    if (rows.table)
        rows.table += row;
    else
        rows.base = at(rows.base, rows.dtype, row * rows.stride);
    rows.first += column;
    return rows;
}

void check_gaps(const void *matrix, int64_t rows, int64_t columns, int64_t stride, mw_dtype dtype)
{
    for (int64_t r = 0; r + 1 < rows; r++)
        CHECK(untouched(at(matrix, dtype, r * stride + columns),
                        (size_t)((stride - columns) * mw_float_size(dtype))),
              "a kernel wrote beyond row %ld", (long)r);
}
