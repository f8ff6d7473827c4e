/* The Advanced SIMD that every 64-bit Arm CPU has. */
#ifndef MW_KERNELS_SETS_NEON_H
#define MW_KERNELS_SETS_NEON_H

#include <arm_neon.h>

#define LANES 4
#define DOT_ROWS 6
#define DOT_COLUMNS 4
#define STRIP_ROWS 8

#include "kernels/body/vector.h"

#include "kernels/body/even_odd_bf16.h"

INLINE vec vec_fma(vec a, vec b, vec sum)
{
    return vfmaq_f32(sum, a, b);
}

INLINE vec vec_load_f16(const void *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE void vec_store_f16(void *to, vec v)
{
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(v)));
}

INLINE quad vec_totals(vec a, vec b, vec c, vec d)
{
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

#endif
