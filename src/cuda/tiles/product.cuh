/* A product that one worker computes: sums[row][column] = the sum over terms of
 * left(row, term) * right(column, term). Every way to compute it keeps this contract:
 * - All threads call it with the same arguments. It takes the task's shared memory.
 * - Any positive sizes, strides and alignments work, and nothing outside the extents is read.
 * - Sums are kept in fp32. Their bits depend on the two dtypes, the values that enter and the
 *   k_size alone: not on the shape of the tile, the place in it, or how the operands lie in memory.
 * - The sums leave in patches. For each, a whole warp calls `output.write(patch)`. What a patch
 *   holds outside the extents is garbage. */
#ifndef MW_CUDA_TILES_PRODUCT_CUH
#define MW_CUDA_TILES_PRODUCT_CUH

#include "cuda/tiles/runs.cuh"
#include "cuda/worker_state.cuh"
#include "kernels/kernels.h"

namespace mw_tiles
{

constexpr int PATCH_ROWS = 8;
constexpr int PATCH_COLUMNS = 64;
constexpr int HALF_PATCH = PATCH_COLUMNS / 2;

/* Where an operand's rows, or its columns, are. With a `second`, there are two ranges of
 * `count`, from 0 and from `second` on, and every patch has half of its columns from each. */
struct extent {
    int count, second;
};

/* A line is a row or a column with all its terms, or else, `is_across`, one term of them all.
 * Elements within a line are numbered below 2^30. */
struct operand {
    mw_rows lines;
    extent size;
    bool is_across;
    bool is_aligned; /* Each line begins at a multiple of CHUNK_BYTES, and so does its `second`. */
};

struct product {
    operand left, right;
    int64_t k_size;
};

/* An index, and how many exist from there on. If none does, the index is 0, which is safe. */
struct spot {
    int64_t index;
    int count;
};

/* The places in a tile that `size` takes. */
MW_INLINE int span_of(extent size)
{
    return size.second ? (size.count + HALF_PATCH - 1) / HALF_PATCH * PATCH_COLUMNS : size.count;
}

MW_INLINE spot locate(extent size, unsigned place)
{
    int position =
        (int)(size.second ? place / PATCH_COLUMNS * HALF_PATCH + place % HALF_PATCH : place);
    int index = position + (place & HALF_PATCH ? size.second : 0);
    return position < size.count ? spot{index, size.count - position} : spot{};
}

MW_INLINE spot locate_term(int64_t k_size, int64_t term)
{
    return term < k_size ? spot{term, (int)mw_min(k_size - term, RUN)} : spot{};
}

/* Without its `first`. */
MW_INLINE const char *line_at(const mw_rows &lines, int64_t index)
{
    return lines.table
               ? (const char *)lines.table[index]
               : (const char *)lines.base + index * lines.stride * mw_float_size(lines.dtype);
}

/* The elements of `line` from `index` on, of which `count` exist. */
struct stretch {
    const char *line;
    int64_t index;
    int count;
};

/* What lies in memory from (place, term) on, up to a run. */
MW_INLINE stretch find_run(const operand &source, int64_t k_size, int place, int64_t term)
{
    spot by_place = locate(source.size, place);
    spot by_term = locate_term(k_size, term);
    spot line = source.is_across ? by_term : by_place;
    spot within = source.is_across ? by_place : by_term;
    if (!line.count)
        return {};
    return {line_at(source.lines, line.index), source.lines.first + within.index, within.count};
}

MW_INLINE int lane()
{
    return (int)((unsigned)mw_thread() % MW_WARP);
}

MW_INLINE int warp()
{
    return (int)((unsigned)mw_thread() / MW_WARP);
}

/* Sums in shared memory, from place (row, column) of the tile on. The padding and the swap in odd
 * rows keep both the pairs that go in and the runs that come out in separate banks. */
struct patch {
    static constexpr int PITCH = PATCH_COLUMNS + RUN;
    static constexpr int BYTES = PATCH_ROWS * PITCH * (int)sizeof(float);

    char *memory;
    int row, column;

    MW_DEVICE float *at(int own_row, int own_column) const
    {
        return (float *)memory + (own_row * PITCH + (own_column ^ (own_row & 1) * (RUN / 2)));
    }

    MW_DEVICE void put(int own_row, int own_column, float first, float second) const
    {
        *(float2 *)at(own_row, own_column) = {first, second};
    }

    MW_DEVICE run get(int own_row, int own_column) const
    {
        return join(*(const float4 *)at(own_row, own_column),
                    *(const float4 *)at(own_row, own_column + RUN / 2));
    }
};

} // namespace mw_tiles

#endif
