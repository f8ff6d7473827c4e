/* Widening of bfloat16 for the sets that can leave it to the compiler. */
#ifndef MW_KERNELS_BODY_PLAIN_BF16_H
#define MW_KERNELS_BODY_PLAIN_BF16_H

#include "kernels/body/vector.h"

INLINE vec vec_load_even_bf16(const void *from)
{
    return (vec)((vbits)vec_load(from) << 16);
}

INLINE vec vec_load_odd_bf16(const void *from)
{
    return (vec)((vbits)vec_load(from) & 0xffff0000);
}

#endif
