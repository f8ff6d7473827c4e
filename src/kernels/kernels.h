/* Arithmetic on tiles: one constant table an instruction set, chosen once at run time.
 *
 * The contract of every kernel:
 * - It starts no thread, allocates nothing and cannot fail.
 * - Any positive sizes work. Nothing outside the given extents is read or written, and only packed
 *   rows and scratch need alignment, to 64 bytes. Outputs do not overlap inputs unless noted.
 * - Sums are kept in fp32, and narrowing rounds to nearest even.
 * - The bits of an output element depend only on the values that enter it and on the length of its
 *   sum. They never depend on how many rows or columns a call has, or on the element's place among
 *   them, so callers may cut tiles as they like. */
#ifndef MW_KERNELS_KERNELS_H
#define MW_KERNELS_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "megaweave/activation.h"
#include "megaweave/dtype.h"

/* Rows of float elements. Row i begins `first` elements after table[i], or, without a table, after
 * base + i * stride elements. */
typedef struct mw_rows {
    const void *const *table;
    const void *base;
    int64_t stride;
    int64_t first;
    mw_dtype dtype;
} mw_rows;

/* Which way a weight matrix is contiguous. */
typedef enum mw_form {
    MW_FORM_DOT,      /* weight(k, n) = weights[n * stride + k] */
    MW_FORM_BROADCAST /* weight(k, n) = weights[k * stride + n] */
} mw_form;

/* out[m][n] = sum over k of in[m][k] * weight(k, n), plus bias[n]. */
typedef struct mw_product {
    int64_t rows;    /* m */
    int64_t k_size;  /* k */
    int64_t columns; /* n */
    mw_form form;
    mw_dtype weight_dtype;
    const void *weights;
    int64_t weight_stride;
    const void *bias; /* May be null. */
    mw_dtype bias_dtype;
    float *out;
    int64_t out_stride;
} mw_product;

/* out[i][j] = sum over m of left[m][i] * right[m][j]. The sum is rounded once, after the old value
 * has been added if `accumulate`. Its error stays small over millions of terms. */
typedef struct mw_outer {
    int64_t terms;   /* m */
    int64_t rows;    /* i */
    int64_t columns; /* j */
    mw_rows left;
    mw_rows right;
    void *out;
    mw_dtype out_dtype;
    int64_t out_stride;
    bool accumulate;
} mw_outer;

/* `count` gate and up values: gate[i * step] and up[i * step]. With step 2, up is gate + 1. Without
 * a gate, step is 1 and `gate` is ignored. */
typedef struct mw_gated {
    float *gate;
    float *up;
    int64_t step;
    int64_t count;
} mw_gated;

typedef struct mw_row {
    void *data;
    mw_dtype dtype;
} mw_row;

enum {
    MW_BLEND_ROWS = 9
};

/* out[i][j] = sum over k, in order, of weights[i][k] * in[k][j]. An output may be one of the
 * inputs. With no terms it is zero. */
typedef struct mw_blend {
    int terms;   /* k */
    int outputs; /* i */
    mw_row in[MW_BLEND_ROWS];
    mw_row out[MW_BLEND_ROWS];
    float weights[MW_BLEND_ROWS][MW_BLEND_ROWS];
} mw_blend;

/* The product for one format and form of weights. */
typedef struct mw_microkernel {
    mw_dtype weights;
    mw_form form;

    /* A tile's columns are best a multiple of this. */
    int64_t column_grain;

    /* Gathers the input of a product, in the format that `multiply` wants. The result serves each
     * product of this microkernel with the same rows and k_size. */
    void (*pack)(const mw_product *product, const mw_rows *in, void *packed);

    /* Streams the weights from where they lie, once. */
    void (*multiply)(const mw_product *product, const void *packed, void *scratch);
} mw_microkernel;

typedef struct mw_kernels {
    const char *name;

    /* The registry. An entry without `multiply` ends it. */
    const mw_microkernel *microkernels;

    /* Room for any `pack` of up to so many rows. A multiple of 64. */
    size_t (*packed_bytes)(int64_t rows, int64_t k_size);

    /* Room that any `multiply` and `outer` need, whatever their sizes. A multiple of 64. */
    size_t scratch_bytes;

    void (*outer)(const mw_outer *outer, void *scratch);

    /* out[i] = act(g, u). The activation has its defaults filled in: `limit` is infinity where
     * there is no clamp. A NaN that enters comes out. */
    void (*activate)(const mw_activation *activation, const mw_gated *in, float *out);

    /* Takes d, the gradient of act(g, u) for a routing weight of 1. Writes the gradients of g and u
     * for `weight` to `gradient`, which may be `in`; replaces d by weight * act(g, u); and returns
     * the sum of d * act(g, u). */
    float (*activate_backward)(const mw_activation *activation, const mw_gated *in, float weight,
                               float *d, const mw_gated *gradient);

    /* out[j] = sum over i, in order, of weights[i] * rows[i][j]. With no terms it writes zeros. */
    void (*sum_rows)(const float *const *rows, const float *weights, int64_t terms, int64_t count,
                     void *out, mw_dtype out_dtype);

    float (*dot)(const void *a, mw_dtype a_dtype, const void *b, mw_dtype b_dtype, int64_t count);

    /* Between any two float dtypes. */
    void (*convert)(const void *in, mw_dtype in_dtype, int64_t count, void *out,
                    mw_dtype out_dtype);

    void (*blend)(const mw_blend *blend, int64_t count);

    /* out[i] = sum over j of one[j] * many[i][j] */
    void (*dots)(mw_row one, const mw_rows *many, int64_t rows, int64_t count, float *out);

    /* out[j] = a[j] * factor * b[j], plus its old value if `accumulate`. */
    void (*times)(mw_row a, mw_row b, float factor, bool accumulate, int64_t count, mw_row out);
} mw_kernels;

/* Null if the table has none. */
static inline const mw_microkernel *mw_microkernel_find(const mw_kernels *kernels, mw_dtype weights,
                                                        mw_form form)
{
    for (const mw_microkernel *at = kernels->microkernels; at->multiply; at++)
        if (at->weights == weights && at->form == form)
            return at;
    return NULL;
}

/* The best table for this CPU, or the one that MEGAWEAVE_ISA names. Thread-safe. */
mw_status mw_kernels_get(const mw_kernels **kernels);

#endif
