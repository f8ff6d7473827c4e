/* What packed/bytes.h needs, for AVX2 and AVX-512, with VNNI if HAS_VNNI is defined. */
#ifndef MW_KERNELS_SETS_X86_BYTES_H
#define MW_KERNELS_SETS_X86_BYTES_H

#if LANES == 16
#define INT8_ROWS 6
#define OWN_LOAD_LINES
#define X86(name) _mm512_##name
typedef __m512i x86_vector;
#else
#define INT8_ROWS 3
#define X86(name) _mm256_##name
typedef __m256i x86_vector;
#endif

/* Without VNNI, products are summed in 16 bits for as long as they fit. With 8 bits two would
 * saturate, unless the codes are signed and hand their signs to the activations. */
#ifdef HAS_VNNI
#define IS_SIGNED(bits) 0
#define DOT_WORDS(bits) 1
#else
#define IS_SIGNED(bits) ((bits) == 8)
#define DOT_WORDS(bits) ((bits) <= 4 ? 8 : (bits) <= 6 ? 2 : 1)
#endif

#include "kernels/packed/bytes.h"

INLINE __m128i load_quad(const char *from)
{
    return _mm_loadu_si128((const __m128i_u *)from);
}

#if LANES == 16
INLINE vbits load_quads(const lanes *from, int row, int64_t offset)
{
    __m512i all = _mm512_castsi128_si512(load_quad(lane_at(from, 0, row, offset)));
    all = _mm512_inserti32x4(all, load_quad(lane_at(from, 1, row, offset)), 1);
    all = _mm512_inserti32x4(all, load_quad(lane_at(from, 2, row, offset)), 2);
    return (vbits)_mm512_inserti32x4(all, load_quad(lane_at(from, 3, row, offset)), 3);
}

INLINE __m512i load_halves(const char *low, const char *high)
{
    return _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const __m256i_u *)low)),
                              _mm256_loadu_si256((const __m256i_u *)high), 1);
}

INLINE void load_lines(const lanes *from, int row, int64_t offset, vbits quads[4])
{
    UNROLLED
    for (int64_t i = 0; i < 4; i += 2) {
        const __m512i front = load_halves(lane_at(from, 0, row, offset + 16 * i),
                                          lane_at(from, 1, row, offset + 16 * i));
        const __m512i back = load_halves(lane_at(from, 2, row, offset + 16 * i),
                                         lane_at(from, 3, row, offset + 16 * i));
        quads[i] = (vbits)_mm512_shuffle_i32x4(front, back, 0x88);
        quads[i + 1] = (vbits)_mm512_shuffle_i32x4(front, back, 0xdd);
    }
}

INLINE x86_vector with_signs_of(x86_vector values, x86_vector signs)
{
    return _mm512_mask_sub_epi8(values, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), values);
}
#else
INLINE vbits load_quads(const lanes *from, int row, int64_t offset)
{
    return (vbits)_mm256_set_m128i(load_quad(lane_at(from, 1, row, offset)),
                                   load_quad(lane_at(from, 0, row, offset)));
}

INLINE x86_vector with_signs_of(x86_vector values, x86_vector signs)
{
    return _mm256_sign_epi8(values, signs);
}
#endif

INLINE vbits pick_bytes(vbits table, vbits indices)
{
    return (vbits)X86(shuffle_epi8)((x86_vector)table, (x86_vector)indices);
}

INLINE vmask vec_max_signed(vmask a, vmask b)
{
    return (vmask)X86(max_epi32)((x86_vector)a, (x86_vector)b);
}

/* The assembly keeps the order written. Left to themselves, compilers gather the terms of a whole
 * tile and spill them. */
INLINE vmask dot_words(const int count, const int bits, vmask sums, const vbits *codes,
                       const int8_t *in, const bool is_shared)
{
    (void)is_shared;
#ifdef HAS_VNNI
    (void)count;
    (void)bits;
#if LANES == 16
    if (is_shared)
        __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(*codes), "v"(splat_word(in)));
    else
        __asm__ volatile("vpdpbusd %2%{1to16%}, %1, %0"
                         : "+v"(sums)
                         : "v"(*codes), "m"(*(const int8_t(*)[4])in));
#else
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(*codes), "x"(splat_word(in)));
#endif
#else
    x86_vector pairs = {0};
    UNROLLED
    for (int64_t i = 0; i < 8; i++) {
        if (i >= count)
            continue;
        const x86_vector weights = (x86_vector)codes[i];
        const x86_vector values = (x86_vector)splat_word(in + 4 * i);
        const x86_vector terms =
            IS_SIGNED(bits)
                ? X86(maddubs_epi16)(X86(abs_epi8)(weights), with_signs_of(values, weights))
                : X86(maddubs_epi16)(weights, values);
        pairs = i ? X86(add_epi16)(pairs, terms) : terms;
        __asm__ volatile("" : "+v"(pairs));
    }
    sums += (vmask)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
    __asm__ volatile("" : "+v"(sums));
#endif
    return sums;
}

#endif
