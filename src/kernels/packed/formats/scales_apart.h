/* The formats whose scales lie apart. Each function unpacks the 64 bytes at `from`. */
#ifndef MW_KERNELS_PACKED_FORMATS_SCALES_APART_H
#define MW_KERNELS_PACKED_FORMATS_SCALES_APART_H

#include "kernels/packed/formats/ggml_small.h"

/* Byte j holds elements 2 j and 2 j + 1. `table` may be null. */
INLINE void unpack_adjacent(lanes from, const uint8_t *table, float factor, sink *to)
{
    static const uint8_t doubled[2][16] = {
        {0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13},
        {2, 2, 3, 3, 6, 6, 7, 7, 10, 10, 11, 11, 14, 14, 15, 15}};
    vbits words[16];
    load_16_words(from, 0, words);
    UNROLLED
    for (int b = 0; b < 4; b++) {
        unpacked block;
        UNROLLED
        for (int i = 0; i < BLOCK_WORDS; i++) {
            const vbits twice = pick_bytes(words[4 * b + i / 2], splat_table(doubled[i % 2]));
            block.codes[i] = (twice & 0x000f000f) | (twice >> 4 & 0x0f000f00);
        }
        if (table)
            look_up(table, &block);
        block.scales[0] = *to->scales++ * factor;
        emit(to, &block);
    }
}

INLINE void unpack_fp4(lanes from, sink *to)
{
    unpack_adjacent(from, e2m1_codes, 0.5F, to);
}

INLINE void unpack_int4(lanes from, sink *to)
{
    unpack_adjacent(from, NULL, 1, to);
}

INLINE void unpack_fp8(lanes from, sink *to)
{
    vbits words[16];
    load_16_words(from, 0, words);
    UNROLLED
    for (int b = 0; b < 2; b++) {
        unpacked block;
        UNROLLED
        for (int i = 0; i < BLOCK_WORDS; i++)
            block.codes[i] = words[8 * b + i];
        block.scales[0] = *to->scales++;
        block.scales[1] = *to->scales++;
        emit(to, &block);
    }
}

#endif
