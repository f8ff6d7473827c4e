/* Element types and weight formats. The calls are thread-safe, and the library owns the names. */
#ifndef MEGAWEAVE_DTYPE_H
#define MEGAWEAVE_DTYPE_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum mw_dtype {
    MW_FLOAT32 = 0,
    MW_BFLOAT16 = 1,
    MW_FLOAT16 = 2,
    MW_INT32 = 3,
    MW_INT64 = 4,
    MW_BYTE = 5,
    MW_E8M0 = 6, /* A scale: the byte s is 2^(s - 127), and 255 is NaN. */

    /* Packed weights, in ggml's blocks, as a GGUF file has them. */
    MW_Q8_0 = 16,
    MW_Q4_0 = 17,
    MW_Q5_0 = 18,
    MW_Q5_1 = 19,
    MW_Q2_K = 20,
    MW_Q3_K = 21,
    MW_Q4_K = 22,
    MW_Q5_K = 23,
    MW_Q6_K = 24,
    MW_IQ4_NL = 25,
    MW_IQ4_XS = 26,
    MW_MXFP4 = 27,

    /* Packed weights whose scales lie apart. A byte's low nibble comes before its high one. */
    MW_FP4 = 48,  /* E2M1 */
    MW_INT4 = 49, /* The nibble less 8. */
    MW_FP8 = 50,  /* E4M3, without infinities. */

    MW_ANY_DTYPE = 255 /* For a graph's tensor whose dtype each launch gives. */
} mw_dtype;

/* A tensor in memory. `stride` counts elements from row to row. */
typedef struct mw_view {
    void *data;
    mw_dtype dtype;
    int64_t rows;
    int64_t columns;
    int64_t stride;
} mw_view;

/* Bytes of one element, or 0 if `dtype` is no element type. */
MW_API size_t mw_dtype_size(mw_dtype dtype);

/* A constant name, such as "bfloat16". */
MW_API const char *mw_dtype_name(mw_dtype dtype);

#ifdef __cplusplus
}
#endif
#endif
