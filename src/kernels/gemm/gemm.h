/* The one way in which a task multiplies: it finds the microkernel for a weight, packs the rows for
 * it once, and runs it. */
#ifndef MW_KERNELS_GEMM_GEMM_H
#define MW_KERNELS_GEMM_GEMM_H

#include "kernels/kernels.h"
#include "megaweave/weight.h"

/* Some rows, and the memory in which to multiply them. The caller sets all but the last field. */
typedef struct mw_gemm_tile {
    const mw_kernels *kernels;
    mw_rows in;
    int64_t rows, k_size;
    bool transposed; /* The sums run over the weight's outputs, as for the gradient of an input. */
    void *room;      /* mw_gemm_room bytes, aligned to 64. */
    mw_precision precision;
    int64_t all_columns; /* Of the whole product, if it is transposed and the weight is packed. */
    int64_t first_term;  /* If it is transposed, the first output that the sums run over. */
    const mw_microkernel *packed_for;
} mw_gemm_tile;

/* Where some columns of a product go. */
typedef struct mw_gemm_output {
    float *data;
    int64_t stride;
    int64_t first, columns;
} mw_gemm_output;

/* For up to so many rows and any weight. A multiple of 64. */
int64_t mw_gemm_room(const mw_kernels *kernels, int64_t rows, int64_t k_size);

/* Fails if the instruction set has none for that resolved weight. */
mw_status mw_gemm_find(const mw_kernels *kernels, const mw_weight *weight, bool transposed,
                       mw_precision precision, const mw_microkernel **found);

/* Both are resolved, and begin at their matrix's first element. `bias`, one row, may be null. */
mw_status mw_gemm_multiply(mw_gemm_tile *tile, const mw_weight *weight, const mw_weight *bias,
                           mw_gemm_output out);

#endif
