/* bfloat16 in portable operations: its own order is the even elements and then the odd ones, which
 * one shift and one mask yield. */
#ifndef MW_KERNELS_BODY_EVEN_ODD_BF16_H
#define MW_KERNELS_BODY_EVEN_ODD_BF16_H

#include "kernels/body/vector.h"

INLINE pair pair_load_bf16(const void *from)
{
    vbits both = (vbits)vec_load(from);
    return (pair){{(vec)(both << 16), (vec)(both & 0xffff0000)}};
}

/* Leaves the nearest bfloat16 in the high half of each lane. A NaN is only cut short. */
INLINE vbits round_to_bf16(vec v)
{
    return (vbits)v + ((0x7fff + ((vbits)v >> 16 & 1)) & (vbits)vec_is_number(v));
}

INLINE void pair_store_bf16(void *to, pair p)
{
    vec_store(to, (vec)(round_to_bf16(p.half[0]) >> 16 | (round_to_bf16(p.half[1]) & 0xffff0000)));
}

INLINE pair pair_to_bf16_order(pair p)
{
    return pair_unzip(p);
}

INLINE pair pair_from_bf16_order(pair p)
{
    return pair_zip(p);
}

#endif
