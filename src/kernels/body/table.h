/* The whole body, and the table of the set that includes it, with its SET_NAME and SET_TABLE. */
#ifndef MW_KERNELS_BODY_TABLE_H
#define MW_KERNELS_BODY_TABLE_H

#include "kernels/body/activation.h"
#include "kernels/body/attention.h"
#include "kernels/body/blend.h"
#include "kernels/body/broadcast.h"
#include "kernels/body/dot.h"
#include "kernels/body/outer.h"
#include "kernels/body/rows.h"
#include "kernels/body/sums.h"
#include "kernels/sets.h"

#if LANES == 16
#include "kernels/body/transposed.h"
#endif

typedef union any_scratch {
    _Alignas(MW_CACHE_LINE) dot_scratch dot;
#if LANES == 16
    transposed_scratch transposed;
#endif
    broadcast_scratch broadcast;
    outer_scratch outer;
} any_scratch;

static size_t packed_bytes(int64_t rows, int64_t k_size)
{
    _Static_assert(MW_INT8_PADDING % DOT_STEP + MW_INT8_PADDING % BROADCAST_K_BLOCK == 0, "pads");
    int64_t padded = mw_round_up(k_size, MW_INT8_PADDING);
    /* The transposed form packs whole groups. */
    rows = rows < TRANSPOSED_ROWS ? rows : mw_round_up(rows, STRIP_ROWS);
    return (size_t)mw_times(mw_times(rows, padded), sizeof(float));
}

static void pack_for_dot(const mw_product *product, const mw_rows *in, void *packed)
{
    if (product->rows < TRANSPOSED_ROWS)
        dot_pack(product, in, packed);
#if LANES == 16
    else
        transposed_pack(product, in, packed);
#endif
}

static void multiply_dot(const mw_product *product, const void *packed, void *scratch)
{
    if (product->rows < TRANSPOSED_ROWS)
        dot_multiply(product, packed, scratch);
#if LANES == 16
    else
        transposed_multiply(product, packed, scratch);
#endif
    add_bias(product);
}

static void pack_for_broadcast(const mw_product *product, const mw_rows *in, void *packed)
{
    broadcast_pack(product, in, packed);
}

static void multiply_broadcast(const mw_product *product, const void *packed, void *scratch)
{
    broadcast_multiply(product, packed, scratch);
    add_bias(product);
}

static const mw_microkernel microkernels[] = {
    {MW_FLOAT32, MW_FORM_DOT, 32, pack_for_dot, multiply_dot},
    {MW_BFLOAT16, MW_FORM_DOT, 32, pack_for_dot, multiply_dot},
    {MW_FLOAT16, MW_FORM_DOT, 32, pack_for_dot, multiply_dot},
    {MW_FLOAT32, MW_FORM_BROADCAST, 32, pack_for_broadcast, multiply_broadcast},
    {MW_BFLOAT16, MW_FORM_BROADCAST, 32, pack_for_broadcast, multiply_broadcast},
    {MW_FLOAT16, MW_FORM_BROADCAST, 32, pack_for_broadcast, multiply_broadcast},
    {0},
};

const mw_kernels SET_TABLE = {
    .name = SET_NAME,
    .microkernels = microkernels,
    .packed_bytes = packed_bytes,
    .scratch_bytes = sizeof(any_scratch),
    .outer = outer_product,
    .activate = activate,
    .activate_backward = activate_backward,
    .sum_rows = sum_rows,
    .dot = dot_rows,
    .convert = convert,
    .blend = blend,
    .dots = dots,
    .times = times,
    .attend = attend,
    .merge = merge,
};

#endif
