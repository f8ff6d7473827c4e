/* The AVX-512 table on SIMDe's portable intrinsics. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/extract.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>

#include "kernels/sets.h"

/* SIMDe 0.7 lacks the two fp16 conversions, so the portable kernels stand in for them. */
static simde__m512 widen_f16(simde__m256i halves)
{
    simde__m512 floats;
    mw_kernels_generic.convert(&halves, MW_FLOAT16, 16, &floats, MW_FLOAT32);
    return floats;
}

static simde__m256i narrow_f16(simde__m512 floats)
{
    simde__m256i halves;
    mw_kernels_generic.convert(&floats, MW_FLOAT32, 16, &halves, MW_FLOAT16);
    return halves;
}

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-suspicious-include)
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps(halves) widen_f16(halves)
#define _mm512_cvtps_ph(floats, rounding) narrow_f16(floats)
#define mw_kernels_avx512 mw_kernels_avx512_emulated
#include "kernels/sets/avx512.c"
// NOLINTEND(bugprone-reserved-identifier,bugprone-suspicious-include)
