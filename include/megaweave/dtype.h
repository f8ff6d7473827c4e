/* Element types. The calls are thread-safe, and the library owns the names. */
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
