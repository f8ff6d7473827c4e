/* The vector layer under the kernels for packed weights. In all of them a lane is a row of the
 * weight. So one function unpacks a format for every use, no sum crosses lanes, and one row of
 * activations gets the bits of a thousand.
 *
 * A file of sets/ includes its set's header, defines these, includes this header, defines the
 * functions that are only declared here, and includes table.h:
 *
 *     PACKED_TABLE         the table's symbol
 *     INT8_ROWS            the rows of the register tile of int8.h: 3, 4 or 6
 *     IS_SIGNED(bits)      whether dot_words takes codes of so many bits less their zero
 *     DOT_WORDS(bits)      how many words it takes at a time: 1, 2 or 8 */
#ifndef MW_KERNELS_PACKED_BYTES_H
#define MW_KERNELS_PACKED_BYTES_H

#include "kernels/body/pair.h"

typedef uint8_t vbytes __attribute__((vector_size(4 * LANES)));
typedef int8_t vchars __attribute__((vector_size(4 * LANES)));

/* LANES rows of a matrix. Distances are in bytes. With these in registers, each row's address is
 * one operand. */
typedef struct lanes {
    const char *quads[LANES / 4]; /* Every fourth row. */
    int64_t stride, three_strides;
} lanes;

INLINE lanes lanes_at(const void *data, int64_t stride)
{
    lanes all = {.stride = stride, .three_strides = 3 * stride};
    UNROLLED
    for (int64_t q = 0; q < LANES / 4; q++)
        all.quads[q] = (const char *)data + 4 * q * stride;
    KEEP_POINTER(all.three_strides);
    return all;
}

INLINE void lanes_advance(lanes *all, int64_t bytes)
{
    UNROLLED
    for (int q = 0; q < LANES / 4; q++) {
        all->quads[q] += bytes;
        KEEP_POINTER(all->quads[q]);
    }
}

/* Byte `offset` of row 4 `q` + `row`. */
INLINE const char *lane_at(const lanes *from, int q, int row, int64_t offset)
{
    return from->quads[q] + (row == 3 ? from->three_strides : row * from->stride) + offset;
}

/* Quad q has the 16 bytes at lane_at(from, q, row, offset). */
INLINE vbits load_quads(const lanes *from, int row, int64_t offset);

/* Each byte picks one of the 16 in its quad of `table`, or is 0xff and yields zero. */
INLINE vbits pick_bytes(vbits table, vbits indices);

INLINE vmask vec_max_signed(vmask a, vmask b);

/* Adds to each lane the products of its four codes in each of `count` words with as many
 * activations. It is exact, for activations from -127 to 127. `is_shared`: other codes meet them
 * too. */
INLINE vmask dot_words(int count, int bits, vmask sums, const vbits *codes, const int8_t *in,
                       bool is_shared);

/* What load_quads gives at four places, 16 bytes apart. A set may bring its own. */
#ifdef OWN_LOAD_LINES
INLINE void load_lines(const lanes *from, int row, int64_t offset, vbits quads[4]);
#else
INLINE void load_lines(const lanes *from, int row, int64_t offset, vbits quads[4])
{
    UNROLLED
    for (int64_t i = 0; i < 4; i++)
        quads[i] = load_quads(from, row, offset + 16 * i);
}
#endif

INLINE vmask splat_signed(int32_t value)
{
    return (vmask){0} + value;
}

INLINE vbits splat_word(const void *from)
{
    uint32_t word = 0;
    memcpy(&word, from, sizeof word);
    return (vbits){0} + word;
}

/* For pick_bytes. */
INLINE vbits splat_table(const uint8_t table[16])
{
    uint32_t words[4];
    memcpy(words, table, sizeof words);
#define LANE_WORD(i) words[(i) % 4]
    return (vbits){EACH_LANE(LANE_WORD)};
#undef LANE_WORD
}

#define QUAD_OF(i) ((i) / 4 * 4)
#define LANE_WORDS_LOW(i) (QUAD_OF(i) + (i) % 4 / 2 + (i) % 2 * LANES)
#define LANE_WORDS_HIGH(i) (LANE_WORDS_LOW(i) + 2)
#if LANES == 4
#define EACH_PAIR(f) f(0)
#elif LANES == 8
#define EACH_PAIR(f) f(0), f(2)
#else
#define EACH_PAIR(f) f(0), f(2), f(4), f(6)
#endif
#define PAIRS_LOW(i) (i), (i) + LANES / 2
#define PAIRS_HIGH(i) PAIRS_LOW((i) + 1)

INLINE void transpose_quads(vbits a, vbits b, vbits c, vbits d, vbits words[4])
{
    typedef uint64_t vpairs __attribute__((vector_size(4 * LANES)));
    const vbits front[] = {SHUFFLE(a, b, LANE_WORDS_LOW), SHUFFLE(c, d, LANE_WORDS_LOW)};
    const vbits back[] = {SHUFFLE(a, b, LANE_WORDS_HIGH), SHUFFLE(c, d, LANE_WORDS_HIGH)};
    words[0] = (vbits)PICK(vpairs, (vpairs)front[0], (vpairs)front[1], EACH_PAIR(PAIRS_LOW));
    words[1] = (vbits)PICK(vpairs, (vpairs)front[0], (vpairs)front[1], EACH_PAIR(PAIRS_HIGH));
    words[2] = (vbits)PICK(vpairs, (vpairs)back[0], (vpairs)back[1], EACH_PAIR(PAIRS_LOW));
    words[3] = (vbits)PICK(vpairs, (vpairs)back[0], (vpairs)back[1], EACH_PAIR(PAIRS_HIGH));
}

/* words[i] has in each lane the four bytes of its row from `offset` + 4 i on. */
INLINE void load_4_words(lanes from, int64_t offset, vbits words[4])
{
    transpose_quads(load_quads(&from, 0, offset), load_quads(&from, 1, offset),
                    load_quads(&from, 2, offset), load_quads(&from, 3, offset), words);
}

INLINE void load_8_words(lanes from, int64_t offset, vbits words[8])
{
    load_4_words(from, offset, words);
    load_4_words(from, offset + 16, words + 4);
}

INLINE void load_16_words(lanes from, int64_t offset, vbits words[16])
{
    vbits quads[4][4];
    UNROLLED
    for (int row = 0; row < 4; row++)
        load_lines(&from, row, offset, quads[row]);
    UNROLLED
    for (int64_t i = 0; i < 4; i++)
        transpose_quads(quads[0][i], quads[1][i], quads[2][i], quads[3][i], words + 4 * i);
}

/* `count` bits of each byte, from bit `first` on, moved to bit `to`. */
INLINE vbits bits_of(vbits word, int first, int count, int to)
{
    const uint32_t mask = 0x01010101U * (((1U << count) - 1) << to);
    return (first > to ? word >> (first - to) : word << (to - first)) & mask;
}

INLINE vec to_floats(vmask values)
{
    return __builtin_convertvector(values, vec);
}

INLINE vec unsigned_byte(vbits word, int byte)
{
    return to_floats((vmask)(word >> 8 * byte & 0xff));
}

INLINE vec signed_byte(vbits word, int byte)
{
    return to_floats((vmask)(word << (24 - 8 * byte)) >> 24);
}

/* From the low 16 bits. */
INLINE vec from_f16(vbits word)
{
    typedef uint16_t narrow __attribute__((vector_size(2 * LANES)));
    const narrow low = __builtin_convertvector(word, narrow);
    return vec_load_f16(&low);
}

/* From the low 8 bits. The bit after the exponent makes 2^-127 of 0, and a NaN of 255. */
INLINE vec from_e8m0(vbits word)
{
    const vmask is_at_an_end = ((word + 1) & 0xfe) == 0;
    return (vec)((word & 0xff) << 23 | ((vbits)is_at_an_end & 0x400000));
}

#endif
