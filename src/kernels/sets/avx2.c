/* AVX2 with FMA and F16C. */
#include <immintrin.h>

#define SET_NAME "avx2"
#define SET_TABLE mw_kernels_avx2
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

INLINE void pair_store_bf16(void *to, vbits first, vbits second)
{
    vec_store(to, (vec)_mm256_packus_epi32((__m256i)(first >> 16), (__m256i)(second >> 16)));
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

#include "kernels/sets/avx2_dot_tile.h"

#include "kernels/body/table.h"
