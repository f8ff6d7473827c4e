/* AVX2's dot tile. It needs all 16 registers, and both GCC and Clang then spill sums at the least
 * change around it, which halves the speed. So its loop is assembly.
 *
 * Weights are in ymm12-14, and ymm15 holds an input or zero. */
#ifndef MW_KERNELS_SETS_AVX2_DOT_TILE_H
#define MW_KERNELS_SETS_AVX2_DOT_TILE_H

#define OWN_DOT_TILE
#include "kernels/body/dot_tile.h"

/* The pieces below stand inside a loop of the assembler over v, the vector of the step. `at` counts
 * up to zero, from the ends of the weight rows. */
/* clang-format off */
#define LOAD_WEIGHTS(row, into)                                                                    \
    ".if %c[is_bf16] && (\\v & 1)\n"                                                               \
    "vpunpckhwd \\v/2*32(%[" row "],%[at]), %%ymm15, %%ymm" into "\n"                              \
    ".elseif %c[is_bf16]\n"                                                                        \
    "vpunpcklwd \\v/2*32(%[" row "],%[at]), %%ymm15, %%ymm" into "\n"                              \
    ".elseif %c[size] == 2\n"                                                                      \
    "vcvtph2ps \\v*16(%[" row "],%[at]), %%ymm" into "\n"                                          \
    ".else\n"                                                                                      \
    "vmovups \\v*32(%[" row "],%[at]), %%ymm" into "\n"                                            \
    ".endif\n"

#define ADD_ROW(r, first, second, third)                                                           \
    ".if " r " < %c[rows]\n"                                                                       \
    "vmovaps (\\v*%c[rows]+" r ")*32(%[in]), %%ymm15\n"                                            \
    "vfmadd231ps %%ymm15, %%ymm12, %" first "\n"                                                   \
    "vfmadd231ps %%ymm15, %%ymm13, %" second "\n"                                                  \
    "vfmadd231ps %%ymm15, %%ymm14, %" third "\n"                                                   \
    ".endif\n"

/* One step's worth of lines. */
#define PREFETCH_STEP(offset, address)                                                             \
    "prefetcht0 " offset address "\n"                                                              \
    ".if %c[size] == 4\n"                                                                          \
    "prefetcht0 64+" offset address "\n"                                                           \
    ".endif\n"

INLINE void dot_tile(const int rows, const mw_dtype dtype, const dot_prefetch way, const vec *in,
                     const char *const weights[DOT_COLUMNS], int64_t bytes, dot_cursor *cursor,
                     dot_totals *totals)
{
    int64_t at = -bytes;
    vec sums[DOT_ROWS * DOT_COLUMNS];
    __asm__(
        ".irp sum,%x0,%x1,%x2,%x3,%x4,%x5,%x6,%x7,%x8,%x9,%x10,%x11\n"
        "vpxor \\sum, \\sum, \\sum\n"
        ".endr\n"
        ".p2align 4\n"
        "1:\n"
        ".if %c[way] == 0\n"
        PREFETCH_STEP("%c[lead]", "(%[w0],%[at])")
        PREFETCH_STEP("%c[lead]", "(%[w1],%[at])")
        PREFETCH_STEP("%c[lead]", "(%[w2],%[at])")
        ".elseif %c[way] == 1\n"
        PREFETCH_STEP("0", "(%[ahead])")
        PREFETCH_STEP("0", "(%[ahead],%[far])")
        PREFETCH_STEP("0", "(%[ahead],%[far],2)")
        "add %[pace], %[ahead]\n"
        ".else\n"
        "prefetcht0 (%[ahead])\n"
        "add %[pace], %[ahead]\n"
        ".endif\n"
        ".irp v,0,1,2,3\n"
        ".if %c[is_bf16]\n"
        "vpxor %%xmm15, %%xmm15, %%xmm15\n"
        ".endif\n"
        LOAD_WEIGHTS("w0", "12")
        LOAD_WEIGHTS("w1", "13")
        LOAD_WEIGHTS("w2", "14")
        ADD_ROW("0", "0", "1", "2")
        ADD_ROW("1", "3", "4", "5")
        ADD_ROW("2", "6", "7", "8")
        /* The last row reads its input three times, which the load ports have room for. */
        ".if %c[rows] == 4\n"
        "vfmadd231ps (\\v*4+3)*32(%[in]), %%ymm12, %9\n"
        "vfmadd231ps (\\v*4+3)*32(%[in]), %%ymm13, %10\n"
        "vfmadd231ps (\\v*4+3)*32(%[in]), %%ymm14, %11\n"
        ".endif\n"
        ".endr\n"
        "add $128*%c[rows], %[in]\n"
        "add $32*%c[size], %[at]\n"
        "jnz 1b"
        : "=x"(sums[0]), "=x"(sums[1]), "=x"(sums[2]), "=x"(sums[3]), "=x"(sums[4]), "=x"(sums[5]),
          "=x"(sums[6]), "=x"(sums[7]), "=x"(sums[8]), "=x"(sums[9]), "=x"(sums[10]),
          "=x"(sums[11]), [in] "+&r"(in), [at] "+&r"(at), [ahead] "+&r"(cursor->ahead)
        : [w0] "r"(weights[0] + bytes), [w1] "r"(weights[1] + bytes), [w2] "r"(weights[2] + bytes),
          [pace] "r"(cursor->pace), [far] "r"(cursor->far), [rows] "i"(rows), [way] "i"(way),
          [size] "i"(dtype == MW_FLOAT32 ? 4 : 2), [is_bf16] "i"(dtype == MW_BFLOAT16 ? 1 : 0),
          [lead] "i"(STREAM_AHEAD_BYTES)
        : "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
    dot_fold(rows, sums, totals);
}
/* clang-format on */

#endif
