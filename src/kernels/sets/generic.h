/* Any little-endian CPU: the compiler maps vectors of four lanes to what its baseline has. */
#ifndef MW_KERNELS_SETS_GENERIC_H
#define MW_KERNELS_SETS_GENERIC_H

#define LANES 4
#define DOT_ROWS 4
#define DOT_COLUMNS 2
#define STRIP_ROWS 4

#include "kernels/body/vector.h"

#include "kernels/body/even_odd_bf16.h"

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

enum {
    REBIAS = (127 - 15) << 23
};

INLINE vec vec_fma(vec a, vec b, vec sum)
{
    return a * b + sum;
}

/* No step makes an fp32 denormal, so the denormal modes do not matter. */
INLINE vec vec_load_f16(const void *from)
{
    halves stored;
    memcpy(&stored, from, sizeof stored);
    vbits bits = __builtin_convertvector(stored, vbits);
    vmask size = (vmask)(bits & 0x7fff);
    vec normal = (vec)((size << 13) + REBIAS + ((size >= 0x7c00) & REBIAS));
    vec denormal = __builtin_convertvector(size, vec) * 0x1p-24F;
    return (vec)((vbits)vec_select(size < 0x400, denormal, normal) | (bits & 0x8000) << 16);
}

INLINE void vec_store_f16(void *to, vec v)
{
    vec size = vec_abs(v);
    vbits normal = ((vbits)size - REBIAS + 0xfff + ((vbits)size >> 13 & 1)) >> 13;
    /* The last place of 0.5 is fp16's smallest denormal, so the addition does the rounding. */
    vbits denormal = (vbits)(size + 0.5F) & 0x7ff;
    vec finite = vec_select(size < 0x1p-14F, (vec)denormal, (vec)normal);
    vbits beyond = 0x7c00 | (~(vbits)vec_is_number(v) & 0x200);
    vbits bits = (vbits)vec_select(size < 65520.0F, finite, (vec)beyond);
    halves stored = __builtin_convertvector(bits | ((vbits)v >> 16 & 0x8000), halves);
    memcpy(to, &stored, sizeof stored);
}

INLINE vec add_neighbours(vec a, vec b)
{
    pair p = pair_unzip((pair){{a, b}});
    return p.half[0] + p.half[1];
}

INLINE quad vec_totals(vec a, vec b, vec c, vec d)
{
    return add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
}

#endif
