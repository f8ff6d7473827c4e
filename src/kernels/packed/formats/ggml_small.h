/* ggml's blocks of 32. Each function unpacks the four at `from`, which are whole words. */
#ifndef MW_KERNELS_PACKED_FORMATS_GGML_SMALL_H
#define MW_KERNELS_PACKED_FORMATS_GGML_SMALL_H

#include "kernels/packed/unpacked.h"

/* The values of E2M1, doubled, and those of IQ4. Both have their format's zero added. */
static const uint8_t e2m1_codes[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                       16, 15, 14, 13, 12, 10, 8,  4};
static const uint8_t iq4_codes[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                      129, 141, 153, 166, 181, 197, 217, 241};

/* Byte j holds elements j and j + 16. */
INLINE void split_nibbles(const vbits words[4], unpacked *block)
{
    UNROLLED
    for (int i = 0; i < BLOCK_WORDS; i++)
        block->codes[i] = bits_of(words[i % 4], i / 4 * 4, 4, 0);
}

INLINE void look_up(const uint8_t table[16], unpacked *block)
{
    UNROLLED
    for (int i = 0; i < BLOCK_WORDS; i++)
        block->codes[i] = pick_bytes(splat_table(table), block->codes[i]);
}

enum {
    SMALL_BLOCKS = MW_INT8_PADDING / MW_INT8_BLOCK,
    MAX_SMALL_WORDS = 40
};

/* Loads the words of a unit as its blocks need them, so that few are in registers at a time. A
 * last piece moves back so as to end with the unit. */
INLINE void load_for_block(lanes from, const sink *to, int block, vbits words[MAX_SMALL_WORDS])
{
    const int64_t bytes = to->format.block_bytes;
    UNROLLED
    for (int64_t at = 0; at < 4 * MAX_SMALL_WORDS; at += 16) {
        const int64_t line = at / MW_CACHE_LINE * MW_CACHE_LINE;
        const bool is_in_a_line = line + MW_CACHE_LINE <= SMALL_BLOCKS * bytes;
        if (at < block * bytes || at >= (block + 1) * bytes || (is_in_a_line && at > line))
            continue;
        const int64_t first = mw_min(at, SMALL_BLOCKS * bytes - 16);
        vbits piece[4];
        if (is_in_a_line)
            load_16_words(from, at, words + at / 4);
        else
            load_4_words(from, first, piece);
        UNROLLED
        for (int64_t i = 0; i < 4; i++)
            if (!is_in_a_line && first + 4 * i >= at)
                words[first / 4 + i] = piece[i];
    }
}

/* The four bytes from `offset` on. With `count` under four, the rest are anything. */
INLINE vbits bytes_at(const vbits *words, int64_t offset, int count)
{
    const int skipped = (int)(offset % 4);
    const vbits low = words[offset / 4] >> 8 * skipped;
    return skipped + count > 4 ? low | words[offset / 4 + 1] << (32 - 8 * skipped) : low;
}

INLINE void split_nibbles_at(const vbits *words, int64_t offset, unpacked *block)
{
    const vbits nibbles[] = {bytes_at(words, offset, 4), bytes_at(words, offset + 4, 4),
                             bytes_at(words, offset + 8, 4), bytes_at(words, offset + 12, 4)};
    split_nibbles(nibbles, block);
}

/* Defines unpack_<name> from a body that fills `block` from the `words` at byte `at`. */
#define SMALL_FORMAT(name)                                                                         \
    INLINE void unpack_one_##name(const vbits *words, int64_t at, unpacked *block);                \
    INLINE void unpack_##name(lanes from, sink *to)                                                \
    {                                                                                              \
        vbits words[MAX_SMALL_WORDS];                                                              \
        UNROLLED                                                                                   \
        for (int b = 0; b < SMALL_BLOCKS; b++) {                                                   \
            unpacked block;                                                                        \
            load_for_block(from, to, b, words);                                                    \
            unpack_one_##name(words, to->format.block_bytes *b, &block);                           \
            emit(to, &block);                                                                      \
        }                                                                                          \
    }                                                                                              \
    INLINE void unpack_one_##name(const vbits *words, int64_t at, unpacked *block)

/* The product moves each of four bits to its own byte. */
INLINE void add_fifth_bits(vbits bits, unpacked *block)
{
    UNROLLED
    for (int i = 0; i < BLOCK_WORDS; i++)
        block->codes[i] |= (bits >> 4 * i & 15) * 0x02040810 & 0x10101010;
}

SMALL_FORMAT(q8_0)
{
    block->scales[0] = from_f16(bytes_at(words, at, 2));
    UNROLLED
    for (int64_t i = 0; i < BLOCK_WORDS; i++)
        block->codes[i] = bytes_at(words, at + 2 + 4 * i, 4) ^ 0x80808080;
}

SMALL_FORMAT(q4_0)
{
    block->scales[0] = from_f16(bytes_at(words, at, 2));
    split_nibbles_at(words, at + 2, block);
}

SMALL_FORMAT(q5_0)
{
    block->scales[0] = from_f16(bytes_at(words, at, 2));
    split_nibbles_at(words, at + 6, block);
    add_fifth_bits(bytes_at(words, at + 2, 4), block);
}

SMALL_FORMAT(q5_1)
{
    block->scales[0] = from_f16(bytes_at(words, at, 2));
    block->minima[0] = -from_f16(bytes_at(words, at + 2, 2));
    split_nibbles_at(words, at + 8, block);
    add_fifth_bits(bytes_at(words, at + 4, 4), block);
}

SMALL_FORMAT(iq4_nl)
{
    unpack_one_q4_0(words, at, block);
    look_up(iq4_codes, block);
}

SMALL_FORMAT(mxfp4)
{
    block->scales[0] = from_e8m0(bytes_at(words, at, 1)) * 0.5F;
    split_nibbles_at(words, at + 1, block);
    look_up(e2m1_codes, block);
}

#endif
