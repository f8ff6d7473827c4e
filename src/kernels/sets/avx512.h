/* AVX-512F. The tests also build this file on an emulation of the intrinsics. */
#ifndef MW_KERNELS_SETS_AVX512_H
#define MW_KERNELS_SETS_AVX512_H

#ifndef MW_EMULATED_INTRINSICS
#include <immintrin.h>
#endif

#define LANES 16
#define DOT_ROWS 6
#define DOT_COLUMNS 4
#define STRIP_ROWS 8

#include "kernels/body/vector.h"

#include "kernels/body/even_odd_bf16.h"

INLINE vec vec_fma(vec a, vec b, vec sum)
{
    return _mm512_fmadd_ps(a, b, sum);
}

#ifndef MW_COMPACT_KERNELS
#define OWN_FMA_SPLAT
/* As assembly, since compilers load a scalar that two of these share into a register. */
INLINE vec vec_fma_splat(vec a, const float *scalar, vec sum)
{
    __asm__("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(a), "m"(*scalar));
    return sum;
}
#endif

INLINE vec vec_load_f16(const void *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE void vec_store_f16(void *to, vec v)
{
    _mm256_storeu_si256(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

/* Each quad of the result holds the sums of that quad of a, b, c and d. */
INLINE vec vec_quad_totals(vec a, vec b, vec c, vec d)
{
    vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    return _mm512_shuffle_ps(ab, cd, 0xe4) + _mm512_shuffle_ps(ab, cd, 0x4e);
}

INLINE quad vec_totals(vec a, vec b, vec c, vec d)
{
    vec all = vec_quad_totals(a, b, c, d);
    return (_mm512_extractf32x4_ps(all, 0) + _mm512_extractf32x4_ps(all, 1)) +
           (_mm512_extractf32x4_ps(all, 2) + _mm512_extractf32x4_ps(all, 3));
}

#endif
