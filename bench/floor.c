#include "floor.h"

#include <math.h>
#include <string.h>

#include "base/clock.h"

enum {
    CHAINS = 12, /* Enough to cover the latency of two FMA units, or with 24, of four. */
    TURNS = 4096,
    LINE = 64,
    PIECE = 1 << 19 /* Bytes that a thread claims at a time. */
};

/* Each returns the flops that it did. Assembly keeps the compiler from changing the work. */
#if defined(__x86_64__)
#define CHAIN_NUMBERS "0,1,2,3,4,5,6,7,8,9,10,11"
#define X86_BURST(width)                                                                           \
    __asm__ volatile("vzeroall\n1:\n.irp i," CHAIN_NUMBERS "\n"                                    \
                     "vfmadd231ps %%" width "14, %%" width "15, %%" width "\\i\n.endr\n"           \
                     "dec %0\njnz 1b\nvzeroupper"                                                  \
                     : "+r"(turns)                                                                 \
                     :                                                                             \
                     : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",       \
                       "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")

static double burst(void)
{
    int64_t turns = TURNS;
    if (__builtin_cpu_supports("avx512f")) {
        X86_BURST("zmm");
        return 2.0 * 16 * CHAINS * TURNS;
    }
    if (!__builtin_cpu_supports("fma"))
        return NAN;
    X86_BURST("ymm");
    return 2.0 * 8 * CHAINS * TURNS;
}
#elif defined(__aarch64__)
#define CHAIN_NUMBERS "0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"

static double burst(void)
{
    int64_t turns = TURNS;
    __asm__ volatile("movi v8.4s, 0\n.irp i," CHAIN_NUMBERS "\nmovi v\\i\\().4s, 0\n.endr\n"
                     "1:\n.irp i," CHAIN_NUMBERS "\nfmla v\\i\\().4s, v8.4s, v8.4s\n.endr\n"
                     "subs %0, %0, 1\nb.ne 1b"
                     : "+r"(turns)
                     :
                     : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v16", "v17",
                       "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28",
                       "v29", "v30", "v31");
    return 2.0 * 4 * 2 * CHAINS * TURNS;
}
#else
static double burst(void)
{
    return NAN;
}
#endif

double bench_flop_rate(int threads, double flops)
{
    const double each = burst();
    if (isnan(each))
        return NAN;
    const int64_t bursts = (int64_t)(flops / each) + threads;
    const int64_t start = mw_now();
#pragma omp parallel for num_threads(threads) schedule(guided)
    for (int64_t i = 0; i < bursts; i++)
        burst();
    return each * (double)bursts * 1e9 / (double)(mw_now() - start);
}

static const struct pattern {
    int64_t streams;
    int64_t ahead; /* Bytes; 0 leaves prefetching to the hardware. */
} patterns[] = {{1, 0}, {2, 0}, {4, 0}, {4, 384}, {8, 0}, {8, 384}, {16, 0}};

int bench_read_patterns(void)
{
    return sizeof patterns / sizeof *patterns;
}

/* One load a line moves all of the bytes with the least work for the core. */
static void read_piece(const char *piece, struct pattern pattern)
{
    const int64_t length = PIECE / pattern.streams;
    for (const char *column = piece; column < piece + length; column += LINE) {
        for (const char *line = column; line < piece + PIECE; line += length) {
            if (pattern.ahead)
                __builtin_prefetch((const void *)((uintptr_t)line + (uintptr_t)pattern.ahead), 0,
                                   3);
            (void)*(const volatile char *)line;
        }
    }
}

double bench_read_rate(int threads, int pattern, const void *memory, int64_t bytes)
{
    const int64_t pieces = bytes / PIECE;
    const int64_t start = mw_now();
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t i = 0; i < pieces; i++)
        read_piece((const char *)memory + i * PIECE, patterns[pattern]);
    return (double)(pieces * PIECE) * 1e9 / (double)(mw_now() - start);
}
