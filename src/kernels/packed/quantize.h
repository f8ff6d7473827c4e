/* Rounding activations to 8 bits. */
#ifndef MW_KERNELS_PACKED_QUANTIZE_H
#define MW_KERNELS_PACKED_QUANTIZE_H

#include "kernels/packed/bytes.h"

enum {
    BLOCK_VECTORS = MW_INT8_BLOCK / LANES
};

#define LANE_XOR_1(i) ((i) ^ 1)
#define LANE_XOR_2(i) ((i) ^ 2)
#define LANE_XOR_4(i) (((i) ^ 4) % LANES)
#define LANE_XOR_8(i) (((i) ^ 8) % LANES)

/* Leaves the largest or the sum in every lane. */
INLINE vmask across_lanes(vmask v, const bool is_max)
{
#define JOIN(source)                                                                               \
    v = is_max ? vec_max_signed(v, SHUFFLE(v, v, source)) : v + SHUFFLE(v, v, source)
    if (LANES > 8)
        JOIN(LANE_XOR_8);
    if (LANES > 4)
        JOIN(LANE_XOR_4);
    JOIN(LANE_XOR_2);
    JOIN(LANE_XOR_1);
#undef JOIN
    return v;
}

/* Magnitudes are compared as integers, among which a NaN is the largest. */
INLINE void quantize_block(const vec values[BLOCK_VECTORS], mw_int8_block *out)
{
    typedef int8_t narrow __attribute__((vector_size(LANES)));
    const vec rounder = vec_splat(0x1.8p23F);
    vmask largest = (vmask)vec_splat(0x1p-119F);
    UNROLLED
    for (int v = 0; v < BLOCK_VECTORS; v++)
        largest = vec_max_signed(largest, (vmask)vec_abs(values[v]));
    const float size = ((vec)across_lanes(largest, true))[0];
    const vec inverse = vec_splat(127 / size);
    /* The first half's sum in the high 16 bits, and the whole one in the low ones. */
    vmask sums = {0};
    UNROLLED
    for (int v = 0; v < BLOCK_VECTORS; v++) {
        const vmask codes = (vmask)((vbits)vec_fma(values[v], inverse, rounder) << 24) >> 24;
        const narrow bytes = __builtin_convertvector(codes, narrow);
        memcpy(out->values + (size_t)v * LANES, &bytes, sizeof bytes);
        sums -= 2 * v < BLOCK_VECTORS ? codes + (vmask)((vbits)codes << 16) : codes;
    }
    const int32_t both = across_lanes(sums, false)[0];
    out->minus_sum = (int16_t)both;
    out->minus_first = (both - out->minus_sum) >> 16;
    out->scale = size * (1.0F / 127);
    out->minus_total = out->scale * (float)out->minus_sum;
}

INLINE void quantize_from(const mw_dtype dtype, const void *in, int64_t count, mw_int8_block *out)
{
    for (int64_t k = 0; k < mw_int8_blocks(count) * MW_INT8_BLOCK; out++) {
        vec values[BLOCK_VECTORS];
        UNROLLED
        for (int v = 0; v < BLOCK_VECTORS; v += 2, k += PAIR) {
            const pair p = k < count ? pair_load(in, dtype, k, count, MW_FLOAT32) : (pair){0};
            values[v] = p.half[0];
            values[v + 1] = p.half[1];
        }
        quantize_block(values, out);
    }
}

static void quantize(const void *in, mw_dtype dtype, int64_t count, mw_int8_block *out)
{
    FOR_DTYPE(dtype, quantize_from, in, count, out);
}

/* A table of the rows' blocks, and then those that had to be made. */
static void int8_pack(const mw_product *product, const mw_rows *in, void *packed)
{
    const int64_t blocks = mw_int8_blocks(product->k_size);
    const mw_int8_block **table = packed;
    mw_int8_block *made = (mw_int8_block *)(table + product->rows);
    const uintptr_t stride =
        in->quantized ? (uintptr_t)(in->origin->stride * mw_float_size(in->dtype)) : 0;
    for (int64_t r = 0; r < product->rows; r++) {
        const char *row = row_at(in, r);
        const uintptr_t index =
            stride ? ((uintptr_t)row - (uintptr_t)in->origin->data) / stride : 0;
        if (stride && index < (uintptr_t)in->origin->rows) {
            table[r] = in->quantized + (int64_t)index * blocks;
        } else {
            quantize(row, in->dtype, product->k_size, made);
            table[r] = made;
            made += blocks;
        }
    }
}

#endif
