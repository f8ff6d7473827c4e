/* AVX2 with FMA and F16C. */
#include <immintrin.h>

#define SET_NAME "avx2"
#define SET_TABLE mw_kernels_avx2
#define LANES 8
#define DOT_ROWS 4
#define DOT_COLUMNS 3
#define STRIP_ROWS 6

#include "kernels/body/vector.h"

/* A tile fills all 16 registers. Left to themselves, compilers hoist loads and constants and then
 * spill accumulators, which halves the speed. Volatile statements keep the order written. */
INLINE vec vec_fma(vec a, vec b, vec sum)
{
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE vec vec_load_even_bf16(const void *from)
{
    vec even;
    __asm__ volatile("vmovdqu %1, %0\n\tvpslld $16, %0, %0"
                     : "=x"(even)
                     : "m"(*(const loose_vec *)from));
    return even;
}

INLINE vec vec_load_odd_bf16(const void *from)
{
    static const vbits high = {0xffff0000, 0xffff0000, 0xffff0000, 0xffff0000,
                               0xffff0000, 0xffff0000, 0xffff0000, 0xffff0000};
    vec odd;
    __asm__ volatile("vmovdqu %1, %0\n\tvpand %2, %0, %0"
                     : "=&x"(odd)
                     : "m"(*(const loose_vec *)from), "m"(high));
    return odd;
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

#include "kernels/body/table.h"
