/* Tensors as a caller might hold them, filled from and read as float64. The conversions share no
 * code with the library's. */
#ifndef TESTS_SUPPORT_TENSOR_H
#define TESTS_SUPPORT_TENSOR_H

#include <stdbool.h>
#include <stdint.h>

#include "megaweave/dtype.h"

typedef struct tensor {
    mw_dtype dtype;
    int64_t shape[3];
    int64_t strides[3]; /* In elements. */
    int64_t offset;     /* Bytes from the start of the allocation, to misalign it. */
    bool mapped;        /* On pages of its own, of which only those with elements are touched. */

    unsigned char *data; /* Null without elements. */
    int64_t bytes;       /* From the first element to the end of the last. */
} tensor;

/* The nearest value that a float dtype holds. */
double dtype_round(mw_dtype dtype, double value);

/* Sets `data` and `bytes` from the fields before them, and poisons the tensor. The allocation ends
 * with the last element, so that ASan sees a read beyond it. */
void tensor_allocate(tensor *self);
void tensor_free(tensor *self);

int64_t tensor_count(const tensor *self);

/* Elements are numbered in row-major order of the shape, whatever the strides. */
double tensor_get(const tensor *self, int64_t index);
void tensor_set(const tensor *self, int64_t index, double value);

/* Poison is all bits set, which is a NaN. It also fills the gaps of a tensor that is not mapped. */
void tensor_poison(const tensor *self);
void tensor_poison_element(const tensor *self, int64_t index);
bool tensor_is_poison(const tensor *self);

#endif
