/* From unpacked codes to their exact values. */
#ifndef MW_KERNELS_PACKED_WIDEN_H
#define MW_KERNELS_PACKED_WIDEN_H

#include "kernels/packed/unpacked.h"

/* Through bfloat16, whose two bytes are made for all codes at once. Tables mend what the shifts get
 * wrong: the NaN, and then zero and the denormals. */
INLINE void from_e4m3(vbits codes, vec values[4])
{
    static const uint8_t high_mends[16] = {0x3c, 0xc4, 0xff, 0xff, 0xff};
    static const uint8_t low_mends[16] = {0, 0, 0x10, 0xa0, 0xf0, 0x40, 0x70, 0x20, 0x10};
    const vchars next = (vchars)((vbits)((vbytes)codes + 1) & 0x7f7f7f7f);
    const vbits special = (vbits)(next | (next > 8));
    const vbytes size = (vbytes)bits_of(codes, 4, 3, 0) + 0x3c +
                        (vbytes)pick_bytes(splat_table(high_mends), special);
    const vbits high = (vbits)size | (codes & 0x80808080);
    const vbits low = bits_of(codes, 0, 4, 4) ^ pick_bytes(splat_table(low_mends), special);
    const vbits even = (high << 8 & 0xff00ff00) | (low & 0x00ff00ff);
    const vbits odd = (high & 0xff00ff00) | (low >> 8 & 0x00ff00ff);
    values[0] = (vec)(even << 16);
    values[1] = (vec)(odd << 16);
    values[2] = (vec)(even & 0xffff0000);
    values[3] = (vec)(odd & 0xffff0000);
}

typedef enum code_kind {
    CODES_SYMMETRIC,
    CODES_WITH_MINIMA,
    CODES_E4M3
} code_kind;

/* Calls a copy of an INLINE function that is specialised for the format's kind. */
#define FOR_KIND(format, function, ...)                                                            \
    ((format)->is_e4m3 ? function(CODES_E4M3, format, __VA_ARGS__)                                 \
     : (format)->zero  ? function(CODES_SYMMETRIC, format, __VA_ARGS__)                            \
                       : function(CODES_WITH_MINIMA, format, __VA_ARGS__))

INLINE void widen_word(const code_kind kind, const mw_format format, const unpacked *block,
                       const int word, vec values[4])
{
    const int part = word >= BLOCK_WORDS / 2 && format.group < MW_INT8_BLOCK;
    vbits codes = block->codes[word];
    if (kind == CODES_E4M3)
        from_e4m3(codes, values);
    if (kind == CODES_SYMMETRIC && !IS_SIGNED(format.bits))
        codes = (vbits)((vbytes)codes - (uint8_t)format.zero);
    UNROLLED
    for (int i = 0; i < 4; i++) {
        if (kind != CODES_E4M3)
            values[i] = signed_byte(codes, i);
        values[i] = kind == CODES_WITH_MINIMA
                        ? vec_fma(values[i], block->scales[part], -block->minima[part])
                        : values[i] * block->scales[part];
    }
}

INLINE void widen_kind(const code_kind kind, const mw_format *given, const unpacked *first,
                       int64_t count, vec *to)
{
    const mw_format format = *given;
    for (int64_t k = 0; k < count; k += MW_INT8_BLOCK, first += 2) {
        UNROLLED
        for (int word = 0; word < BLOCK_WORDS; word++) {
            vec values[4];
            widen_word(kind, format, first, word, values);
            UNROLLED
            for (int i = 0; i < 4; i++, to += 2)
                *to = values[i];
        }
    }
}

/* `count` elements of one vector of a panel, to every other vector from `to` on. */
static void widen(const mw_format *format, const unpacked *first, int64_t count, vec *to)
{
    FOR_KIND(format, widen_kind, first, count, to);
}

#endif
