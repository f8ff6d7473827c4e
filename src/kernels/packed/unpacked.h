/* What every format is unpacked to, and its product with activations in 8 bits. */
#ifndef MW_KERNELS_PACKED_UNPACKED_H
#define MW_KERNELS_PACKED_UNPACKED_H

#include "formats/format.h"
#include "kernels/packed/bytes.h"
#include "kernels/packed/fetch.h"

enum {
    BLOCK_WORDS = MW_INT8_BLOCK / 4
};

/* MW_INT8_BLOCK elements of LANES rows, a byte each. With groups of 32, only the first scale and
 * minimum count. */
typedef struct unpacked {
    vbits codes[BLOCK_WORDS];
    vec scales[2];
    vec minima[2];
} unpacked;

INLINE bool has_minima(const mw_format format)
{
    return !format.zero && !format.is_e4m3;
}

INLINE int32_t minus_sum_of(const mw_int8_block *in, int parts, int part)
{
    return parts == 1 ? in->minus_sum : part ? in->minus_sum - in->minus_first : in->minus_first;
}

/* Adds the products of `count` words, from `first` on. A set may bring its own. */
#ifdef OWN_DOT_BLOCK
INLINE void dot_block(int rows, int vectors, int bits, const unpacked *weights,
                      const mw_int8_block *const *in, int first, int count, vmask sums[][2]);
#else
INLINE void dot_block(const int rows, const int vectors, const int bits, const unpacked *weights,
                      const mw_int8_block *const *in, const int first, const int count,
                      vmask sums[][2])
{
    const int run = DOT_WORDS(bits) < count ? DOT_WORDS(bits) : count;
    UNROLLED
    for (int word = 0; word < BLOCK_WORDS; word++) {
        if (word >= count || word % run)
            continue;
        UNROLLED
        for (int i = 0; i < 2 * INT8_ROWS; i++)
            if (i / 2 < rows && i % 2 < vectors)
                sums[i / 2][i % 2] = dot_words(
                    run, bits, sums[i / 2][i % 2], weights[i % 2].codes + first + word,
                    in[i / 2]->values + sizeof(uint32_t) * (size_t)(first + word), vectors > 1);
    }
}
#endif

/* One block of `rows` inputs against `vectors` of weights. The integer sums are exact, and all that
 * rounds is here. `shift` is the logarithm of the format's zero. */
INLINE void add_block(const mw_format format, int shift, const int rows, const int vectors,
                      const unpacked *weights, const mw_int8_block *const *in, vec totals[][2])
{
    const int parts = MW_INT8_BLOCK / format.group;
    const bool is_biased = format.zero && !IS_SIGNED(format.bits);
    UNROLLED
    for (int part = 0; part < 2; part++) {
        if (part >= parts)
            continue;
        vmask sums[INT8_ROWS][2];
        UNROLLED
        for (int r = 0; r < INT8_ROWS; r++) {
            const int32_t bias = is_biased && r < rows ? minus_sum_of(in[r], parts, part) : 0;
            sums[r][0] = sums[r][1] = (vmask)((vbits)splat_signed(bias) << shift);
        }
        dot_block(rows, vectors, format.bits, weights, in, part * BLOCK_WORDS / 2,
                  BLOCK_WORDS / parts, sums);
        UNROLLED
        for (int i = 0; i < 2 * INT8_ROWS; i++) {
            if (i / 2 >= rows || i % 2 >= vectors)
                continue;
            const mw_int8_block *block = in[i / 2];
            vec *total = &totals[i / 2][i % 2];
            *total = vec_fma(to_floats(sums[i / 2][i % 2]),
                             weights[i % 2].scales[part] * block->scale, *total);
            if (!has_minima(format))
                continue;
            const float minus_total = parts == 1
                                          ? block->minus_total
                                          : block->scale * (float)minus_sum_of(block, parts, part);
            *total = vec_fma(weights[i % 2].minima[part], vec_splat(minus_total), *total);
        }
    }
}

INLINE int shift_of(const mw_format format)
{
    return format.zero ? __builtin_ctz((unsigned)format.zero) : 0;
}

/* Where a format's function leaves its blocks, in order: in a panel, or multiplied with the only
 * row of activations while they are in registers. */
typedef struct sink {
    mw_format format;
    bool multiplies;
    unpacked *panel; /* Every other one, since two vectors of rows lie side by side. */
    const mw_int8_block *in;
    vec total[1][2];
    const vec *scales; /* Those that lie apart, one for each group. */
    fetcher ahead;
    int64_t emitted; /* Blocks of this unit. */
} sink;

/* A unit is what a format's function takes at a time. */
INLINE int64_t unit_elements(const mw_format format)
{
    return format.is_e4m3 ? MW_CACHE_LINE : mw_max(format.block, MW_INT8_PADDING);
}

INLINE int64_t unit_bytes(const mw_format format)
{
    return unit_elements(format) / format.block * format.block_bytes;
}

/* One row of activations keeps pace with memory, so each block prefetches as much as it takes. */
INLINE void fetch_for_block(sink *to)
{
    const int64_t blocks = unit_elements(to->format) / MW_INT8_BLOCK;
    const int64_t lines =
        mw_divide_up(unit_bytes(to->format) * LANES / PACKED_STREAMS, MW_CACHE_LINE);
    UNROLLED
    for (int64_t i = 0; i < 12 / PACKED_STREAMS; i++) {
        const int64_t line = to->emitted * lines / blocks + i;
        if (line < (to->emitted + 1) * lines / blocks)
            fetch_line(&to->ahead, (uintptr_t)line * MW_CACHE_LINE, true);
    }
    to->emitted++;
}

INLINE void emit(sink *to, unpacked *block)
{
    const mw_format format = to->format;
    UNROLLED
    for (int i = 0; i < BLOCK_WORDS; i++) {
        if (IS_SIGNED(format.bits) && format.zero == 128)
            block->codes[i] ^= 0x80808080;
        else if (IS_SIGNED(format.bits))
            block->codes[i] = (vbits)((vbytes)block->codes[i] - (uint8_t)format.zero);
    }
    if (to->multiplies) {
        const mw_int8_block *in = to->in++;
        fetch_for_block(to);
        add_block(format, shift_of(format), 1, 1, block, &in, to->total);
        return;
    }
    UNROLLED
    for (int i = 0; i < BLOCK_WORDS; i++)
        to->panel->codes[i] = block->codes[i];
    UNROLLED
    for (int part = 0; part < 2; part++) {
        if (part * format.group < MW_INT8_BLOCK)
            to->panel->scales[part] = block->scales[part];
        if (part * format.group < MW_INT8_BLOCK && has_minima(format))
            to->panel->minima[part] = block->minima[part];
    }
    to->panel += 2;
}

#endif
