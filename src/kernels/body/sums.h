/* Adding to a product's output: a strip's sums over one chunk of K, and the bias. */
#ifndef MW_KERNELS_BODY_SUMS_H
#define MW_KERNELS_BODY_SUMS_H

#include "kernels/body/pair.h"

INLINE void add_sums(const mw_product *product, const pair *sums, int64_t row, int64_t rows,
                     int64_t column, int64_t end, bool is_first)
{
    char *out = place_at(product->out, MW_FLOAT32, row * product->out_stride);
    const int64_t stride = product->out_stride * (int64_t)sizeof(float);
    for (int64_t r = 0; r < rows; r++, out += stride) {
        pair sum = {0};
        if (!is_first)
            sum = pair_load(out, MW_FLOAT32, column, end, MW_FLOAT32);
        pair_store(out, MW_FLOAT32, column, end, MW_FLOAT32, pair_add(sum, sums[r]));
        prefetch_far((uintptr_t)place_at(out, MW_FLOAT32, column + PAIR));
        prefetch_far((uintptr_t)place_at(out, MW_FLOAT32, column + PAIR + LANES));
    }
}

static void add_bias(const mw_product *product)
{
    const int64_t columns = product->columns;
    for (int64_t r = 0; r < product->rows && product->bias; r++) {
        char *out = place_at(product->out, MW_FLOAT32, r * product->out_stride);
        for (int64_t c = 0; c < columns; c += PAIR) {
            pair bias = pair_load(product->bias, product->bias_dtype, c, columns, MW_FLOAT32);
            pair sum = pair_add(pair_load(out, MW_FLOAT32, c, columns, MW_FLOAT32), bias);
            pair_store(out, MW_FLOAT32, c, columns, MW_FLOAT32, sum);
        }
    }
}

#endif
