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

INLINE void pair_store_bf16(void *to, vbits first, vbits second)
{
    vec_store(to, (vec)(first >> 16 | (second & 0xffff0000)));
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
