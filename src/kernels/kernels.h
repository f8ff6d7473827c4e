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
#include "megaweave/weight.h"

enum {
    MW_INT8_BLOCK = 32,
    /* A row of them is filled up with blocks of zeros, to a multiple of so many elements. */
    MW_INT8_PADDING = 128
};

/* Activations in 8 bits. The sums are negated, since kernels subtract them. */
typedef struct mw_int8_block {
    int8_t values[MW_INT8_BLOCK];
    float scale;
    float minus_total; /* scale * minus_sum */
    int32_t minus_sum;
    int32_t minus_first; /* Of the first half. */
} mw_int8_block;

static inline int64_t mw_int8_blocks(int64_t elements)
{
    return (elements + MW_INT8_PADDING - 1) / MW_INT8_PADDING * (MW_INT8_PADDING / MW_INT8_BLOCK);
}

/* Rows of float elements. Row i begins `first` elements after table[i], or, without a table, after
 * base + i * stride elements. */
typedef struct mw_rows {
    const void *const *table;
    const void *base;
    int64_t stride;
    int64_t first;
    mw_dtype dtype;
    /* Optional: a row that is one of `origin` is in `quantized` already. */
    const mw_view *origin;
    const mw_int8_block *quantized;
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
    /* A packed matrix cannot be cut anywhere, so it is given whole, in place of `weights`. */
    const mw_weight *matrix;
    int64_t matrix_inputs;
    int64_t first_column;
    int64_t first_term; /* Of a sum over the matrix's rows. */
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

enum {
    MW_PAGE_KEYS = 32,
    /* Bits. Keys whose softmax is taken together, before it is merged with that of the others. */
    MW_CHUNK_KEYS = 256,
    /* Floats after a row's weighted values in its state: the largest score, and the weights' sum.
     */
    MW_STATE_TAIL = 16
};

/* Queries against one chunk of a head's cache. A page has its keys as [element][key], and then,
 * unless they are the keys' first elements, its values as [key][value_pitch]. */
typedef struct mw_attention {
    int64_t rows;
    const float *queries;       /* [rows][key_size] */
    const int64_t *first, *end; /* The slots that each row sees. */
    int64_t chunk;              /* Its first slot. */
    const void *pages;
    mw_dtype dtype;
    int64_t key_size;
    int64_t value_pitch; /* A multiple of MW_PAGE_KEYS. */
    bool values_in_keys;
    float scale;
    float *states; /* [rows][value_pitch + MW_STATE_TAIL], aligned to 64. */
} mw_attention;

static inline int64_t mw_page_elements(const mw_attention *a)
{
    return MW_PAGE_KEYS * (a->key_size + (a->values_in_keys ? 0 : a->value_pitch));
}

/* The product for one format and form of weights, and one precision of activations. */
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

    mw_precision precision; /* To which `pack` rounds. 0 if it does not. */
} mw_microkernel;

/* An instruction set's kernels for packed weights. */
typedef struct mw_packed_kernels {
    const mw_microkernel *microkernels;
    size_t scratch_bytes;

    /* Writes mw_int8_blocks(count) blocks. A value that is not finite spoils its block's scale. */
    void (*quantize)(const void *in, mw_dtype dtype, int64_t count, mw_int8_block *out);

    /* The exact values of `count` rows of a resolved matrix: those listed, or else the first. */
    void (*decode)(const mw_weight *matrix, int64_t inputs, const int64_t *rows, int64_t count,
                   float *out, void *scratch);
} mw_packed_kernels;

typedef struct mw_kernels {
    const char *name;

    /* The registry. An entry without `multiply` ends it. */
    const mw_microkernel *microkernels;
    const mw_packed_kernels *packed;
    const mw_microkernel *bfloat16; /* For MW_PRECISION_BFLOAT16, by form, or null. */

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

    /* Merges the chunk into the rows' states. `room` has a state for each row, and with
     * `values_in_keys` then (MW_CHUNK_KEYS + MW_PAGE_KEYS) * value_pitch floats. */
    void (*attend)(const mw_attention *attention, float *room);

    /* Adds the keys of the state `other`. A state without any has a sum of zero. */
    void (*merge)(float *state, const float *other, int64_t value_pitch);
} mw_kernels;

/* The one that rounds the most that `precision` allows, or null if the table has none. */
const mw_microkernel *mw_microkernel_find(const mw_kernels *kernels, mw_dtype weights, mw_form form,
                                          mw_precision precision);

/* The best table for this CPU, or the one that MEGAWEAVE_ISA names. Thread-safe. */
mw_status mw_kernels_get(const mw_kernels **kernels);

#endif
