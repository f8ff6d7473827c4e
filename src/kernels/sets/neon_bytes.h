/* What packed/bytes.h needs, for NEON with the extensions that the compiler has been given. */
#ifndef MW_KERNELS_SETS_NEON_BYTES_H
#define MW_KERNELS_SETS_NEON_BYTES_H

#include "kernels/sets/neon.h"

#define INT8_ROWS 4
#define IS_SIGNED(bits) 1
#define DOT_WORDS(bits) 1
#ifdef __ARM_FEATURE_MATMUL_INT8
#define OWN_DOT_BLOCK
#endif
#include "kernels/packed/unpacked.h"

INLINE vbits load_quads(const lanes *from, int row, int64_t offset)
{
    return (vbits)vec_load(lane_at(from, 0, row, offset));
}

INLINE vbits pick_bytes(vbits table, vbits indices)
{
    return (vbits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

INLINE vmask vec_max_signed(vmask a, vmask b)
{
    return vmaxq_s32(a, b);
}

INLINE vmask dot_words(int count, int bits, vmask sums, const vbits *codes, const int8_t *in,
                       bool is_shared)
{
    (void)is_shared;
    (void)count;
    (void)bits;
    const int8x16_t weights = (int8x16_t)*codes;
    const int8x16_t values = (int8x16_t)splat_word(in);
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sums, weights, values);
#else
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(weights), vget_low_s8(values)),
                                        vmull_high_s8(weights, values)));
#endif
}

#ifdef OWN_DOT_BLOCK
/* An instruction multiplies two rows with two columns, over two words. A last row goes alone. */
INLINE void dot_block(const int rows, const int vectors, const int bits, const unpacked *weights,
                      const mw_int8_block *const *in, const int first, const int count,
                      vmask sums[][2])
{
    UNROLLED
    for (int i = 0; i < INT8_ROWS; i++) {
        const int r = i / 2 * 2;
        const int v = i % 2;
        if (r >= rows || v >= vectors)
            continue;
        int32x4_t left = {0};
        int32x4_t right = {0};
        UNROLLED
        for (int word = first; word < first + count; word += 2) {
            const vbits *codes = weights[v].codes + word;
            const int8_t *values = in[r]->values + 4 * word;
            if (r + 1 == rows) {
                sums[r][v] = dot_words(1, bits, sums[r][v], codes, values, false);
                sums[r][v] = dot_words(1, bits, sums[r][v], codes + 1, values + 4, false);
                continue;
            }
            const int8x16_t both =
                vcombine_s8(vld1_s8(values), vld1_s8(in[r + 1]->values + 4 * word));
            left = vmmlaq_s32(left, both, (int8x16_t)vzip1q_u32(codes[0], codes[1]));
            right = vmmlaq_s32(right, both, (int8x16_t)vzip2q_u32(codes[0], codes[1]));
        }
        sums[r][v] += vcombine_s32(vget_low_s32(left), vget_low_s32(right));
        sums[r + 1][v] += vcombine_s32(vget_high_s32(left), vget_high_s32(right));
    }
}
#endif

#endif
