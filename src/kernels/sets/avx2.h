/* AVX2 with FMA and F16C. */
#ifndef MW_KERNELS_SETS_AVX2_H
#define MW_KERNELS_SETS_AVX2_H

#include <immintrin.h>

#define LANES 8
#define DOT_ROWS 4
#define DOT_COLUMNS 3
#define STRIP_ROWS 6

#include "kernels/body/vector.h"

/* A strip's tile fills 15 of the 16 registers. Left to themselves, compilers hoist loads and
 * constants and then spill sums. Volatile statements keep the order written. */
INLINE vec vec_fma(vec a, vec b, vec sum)
{
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

/* Interleaving with zero loads and widens in one instruction. It works within 128 bits, so the own
 * order is elements 0-3, 8-11, 4-7, 12-15. */
INLINE pair pair_load_bf16(const void *from)
{
    vec low;
    vec high;
    __asm__ volatile("vpxor %x1, %x1, %x1\n\tvpunpcklwd %2, %1, %0\n\tvpunpckhwd %2, %1, %1"
                     : "=x"(low), "=x"(high)
                     : "m"(*(const loose_vec *)from));
    return (pair){{low, high}};
}

/* Splits the floats into their high and low words, and rounds all 16 at once: up if the low word,
 * with the high one's last bit put in, exceeds a half. The saturation and the maximum keep a NaN of
 * all ones from wrapping. As assembly it holds no constant in a register that a tile needs. */
INLINE void pair_store_bf16(void *to, pair p)
{
    static const vbits split = {0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a,
                                0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a};
    static const vbits ones = {0x10001, 0x10001, 0x10001, 0x10001,
                               0x10001, 0x10001, 0x10001, 0x10001};
    vec high;
    __asm__ volatile("vpshufb %[split], %[a], %[a]\n\t"
                     "vpshufb %[split], %[b], %[b]\n\t"
                     "vpunpckhqdq %[b], %[a], %[high]\n\t"
                     "vpunpcklqdq %[b], %[a], %[a]\n\t"
                     "vpand %[ones], %[high], %[b]\n\t"
                     "vpor %[b], %[a], %[a]\n\t"
                     "vpsubusw %[ones], %[a], %[a]\n\t"
                     "vpsrlw $15, %[a], %[a]\n\t"
                     "vpaddsw %[a], %[high], %[a]\n\t"
                     "vpmaxuw %[high], %[a], %[a]"
                     : [a] "+&x"(p.half[0]), [b] "+&x"(p.half[1]), [high] "=&x"(high)
                     : [split] "m"(split), [ones] "m"(ones));
    vec_store(to, p.half[0]);
}

INLINE pair pair_to_bf16_order(pair p)
{
    return (pair){{_mm256_permute2f128_ps(p.half[0], p.half[1], 0x20),
                   _mm256_permute2f128_ps(p.half[0], p.half[1], 0x31)}};
}

INLINE pair pair_from_bf16_order(pair p)
{
    return pair_to_bf16_order(p);
}

INLINE vec vec_load_f16(const void *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE void vec_store_f16(void *to, vec v)
{
    _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE quad vec_totals(vec a, vec b, vec c, vec d)
{
    vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    vec all = _mm256_shuffle_ps(ab, cd, 0xe4) + _mm256_shuffle_ps(ab, cd, 0x4e);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

#endif
