/* ggml's blocks of 256. Each function unpacks the one at `from`. */
#ifndef MW_KERNELS_PACKED_FORMATS_GGML_LARGE_H
#define MW_KERNELS_PACKED_FORMATS_GGML_LARGE_H

#include "kernels/packed/formats/ggml_small.h"

/* Q4_K, and with `fifths` Q5_K. Twelve bytes hold eight scales and minima of six bits. */
INLINE void unpack_with_minima(lanes from, const vbits *fifths, int nibbles, sink *to)
{
    vbits head[4];
    load_4_words(from, 0, head);
    const vec scale = from_f16(head[0]);
    const vec minimum = from_f16(head[0] >> 16);
    UNROLLED
    for (int half = 0; half < 2; half++) {
        const vbits scales = half ? bits_of(head[3], 0, 4, 0) | bits_of(head[1], 6, 2, 4)
                                  : bits_of(head[1], 0, 6, 0);
        const vbits minima = half ? bits_of(head[3], 4, 4, 0) | bits_of(head[2], 6, 2, 4)
                                  : bits_of(head[2], 0, 6, 0);
        vbits words[16];
        load_16_words(from, nibbles + 64 * half, words);
        UNROLLED
        for (int b = 0; b < 4; b++) {
            unpacked block;
            UNROLLED
            for (int i = 0; i < BLOCK_WORDS; i++) {
                block.codes[i] = bits_of(words[b / 2 * 8 + i], b % 2 * 4, 4, 0);
                if (fifths)
                    block.codes[i] |= bits_of(fifths[i], 4 * half + b, 1, 4);
            }
            block.scales[0] = scale * unsigned_byte(scales, b);
            block.minima[0] = minimum * unsigned_byte(minima, b);
            emit(to, &block);
        }
    }
}

INLINE void unpack_q4_k(lanes from, sink *to)
{
    unpack_with_minima(from, NULL, 16, to);
}

INLINE void unpack_q5_k(lanes from, sink *to)
{
    vbits fifths[8];
    load_8_words(from, 16, fifths);
    unpack_with_minima(from, fifths, 48, to);
}

INLINE void unpack_q6_k(lanes from, sink *to)
{
    vbits scales[4];
    load_4_words(from, 194, scales);
    const vec scale = from_f16(scales[3] >> 16);
    load_4_words(from, 192, scales);
    vbits high[16];
    load_16_words(from, 128, high);
    UNROLLED
    for (int half = 0; half < 2; half++) {
        vbits low[16];
        load_16_words(from, (int64_t)64 * half, low);
        UNROLLED
        for (int b = 0; b < 4; b++) {
            unpacked block;
            UNROLLED
            for (int i = 0; i < BLOCK_WORDS; i++)
                block.codes[i] = bits_of(low[b % 2 * 8 + i], b / 2 * 4, 4, 0) |
                                 bits_of(high[8 * half + i], 2 * b, 2, 4);
            block.scales[0] = scale * signed_byte(scales[2 * half + b / 2], b % 2 * 2);
            block.scales[1] = scale * signed_byte(scales[2 * half + b / 2], b % 2 * 2 + 1);
            emit(to, &block);
        }
    }
}

INLINE void unpack_q2_k(lanes from, sink *to)
{
    vbits scales[4];
    vbits words[16];
    load_4_words(from, 68, scales);
    const vec scale = from_f16(scales[3]);
    const vec minimum = from_f16(scales[3] >> 16);
    load_4_words(from, 0, scales);
    load_16_words(from, 16, words);
    UNROLLED
    for (int b = 0; b < 8; b++) {
        unpacked block;
        UNROLLED
        for (int i = 0; i < BLOCK_WORDS; i++)
            block.codes[i] = bits_of(words[b / 4 * 8 + i], b % 4 * 2, 2, 0);
        UNROLLED
        for (int part = 0; part < 2; part++) {
            const vbits both = scales[b / 2] >> (b % 2 * 16 + part * 8);
            block.scales[part] = scale * to_floats((vmask)(both & 15));
            block.minima[part] = minimum * to_floats((vmask)(both >> 4 & 15));
        }
        emit(to, &block);
    }
}

INLINE void unpack_q3_k(lanes from, sink *to)
{
    vbits tail[4];
    vbits thirds[8];
    vbits words[16];
    load_4_words(from, 94, tail);
    const vec scale = from_f16(tail[3] >> 16);
    load_4_words(from, 92, tail);
    load_8_words(from, 0, thirds);
    load_16_words(from, 32, words);
    UNROLLED
    for (int b = 0; b < 8; b++) {
        const vbits scales =
            bits_of(tail[1 + b / 2 % 2], b / 4 * 4, 4, 0) | bits_of(tail[3], b / 2 * 2, 2, 0) << 4;
        unpacked block;
        UNROLLED
        for (int i = 0; i < BLOCK_WORDS; i++)
            block.codes[i] =
                bits_of(words[b / 4 * 8 + i], b % 4 * 2, 2, 0) | bits_of(thirds[i], b, 1, 0) << 2;
        block.scales[0] = scale * (unsigned_byte(scales, b % 2 * 2) - 32);
        block.scales[1] = scale * (unsigned_byte(scales, b % 2 * 2 + 1) - 32);
        emit(to, &block);
    }
}

INLINE void unpack_iq4_xs(lanes from, sink *to)
{
    vbits head[4];
    load_4_words(from, 0, head);
    const vec scale = from_f16(head[0]);
    UNROLLED
    for (int half = 0; half < 2; half++) {
        vbits words[4][4];
        load_16_words(from, 8 + 64 * half, (vbits *)words);
        UNROLLED
        for (int b = 0; b < 4; b++) {
            const int at = 4 * half + b;
            const vbits factor = (head[1] >> 4 * at & 15) | (head[0] >> (16 + 2 * at) & 3) << 4;
            unpacked block;
            split_nibbles(words[b], &block);
            look_up(iq4_codes, &block);
            block.scales[0] = scale * (to_floats((vmask)factor) - 32);
            emit(to, &block);
        }
    }
}

#endif
