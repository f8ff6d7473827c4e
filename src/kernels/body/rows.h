/* Kernels that run along single rows. */
#ifndef MW_KERNELS_BODY_ROWS_H
#define MW_KERNELS_BODY_ROWS_H

#include "kernels/body/pair.h"

static void sum_rows(const float *const *rows, const float *weights, int64_t terms, int64_t count,
                     void *out, mw_dtype out_dtype)
{
    for (int64_t j = 0; j < count; j += PAIR) {
        vec low = vec_splat(0);
        vec high = vec_splat(0);
        for (int64_t i = 0; i < terms; i++) {
            float weight = 0;
            memcpy(&weight, element_at(weights, MW_FLOAT32, i), sizeof weight);
            pair term = pair_load(rows[i], MW_FLOAT32, j, count, MW_FLOAT32);
            low = vec_fma(term.half[0], vec_splat(weight), low);
            high = vec_fma(term.half[1], vec_splat(weight), high);
        }
        pair_store(out, out_dtype, j, count, MW_FLOAT32, (pair){{low, high}});
    }
}

static float dot_rows(const void *a, mw_dtype a_dtype, const void *b, mw_dtype b_dtype,
                      int64_t count)
{
    vec low = vec_splat(0);
    vec high = vec_splat(0);
    for (int64_t j = 0; j < count; j += PAIR) {
        pair x = pair_load(a, a_dtype, j, count, MW_FLOAT32);
        pair y = pair_load(b, b_dtype, j, count, MW_FLOAT32);
        low = vec_fma(x.half[0], y.half[0], low);
        high = vec_fma(x.half[1], y.half[1], high);
    }
    return vec_total(low + high);
}

INLINE vec quieten(vec v)
{
    return (vec)((vmask)v | (~vec_is_number(v) & 0x400000));
}

static void convert(const void *in, mw_dtype in_dtype, int64_t count, void *out, mw_dtype out_dtype)
{
    if (in_dtype == out_dtype) {
        memcpy(out, in, (size_t)(count * mw_float_size(in_dtype)));
        return;
    }
    for (int64_t j = 0; j < count; j += PAIR) {
        pair p = pair_load(in, in_dtype, j, count, out_dtype);
        if (out_dtype == MW_BFLOAT16)
            p = (pair){{quieten(p.half[0]), quieten(p.half[1])}};
        pair_store(out, out_dtype, j, count, out_dtype, p);
    }
}

#endif
