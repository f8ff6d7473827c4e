/* Seeded values, and memory that faults when a kernel strays. Nothing here uses the kernels. */
#ifndef MW_TESTS_KERNELS_VALUES_H
#define MW_TESTS_KERNELS_VALUES_H

#include "kernels/kernels.h"

void seed(uint64_t value);
int64_t draw(int64_t low, int64_t high); /* Both included. */
double draw_real(void);                  /* In (-1, 1). */
mw_dtype draw_dtype(void);

/* A size up to `most` that is often small, and often next to a multiple of a block size. */
int64_t draw_size(int64_t most);

/* The nearest value of the dtype, with ties to even. */
double rounded(double value, mw_dtype dtype);

/* Half the distance from 1 to the dtype's next value. */
double unit_roundoff(mw_dtype dtype);

double get(const void *array, mw_dtype dtype, int64_t index);
void put(void *array, mw_dtype dtype, int64_t index, double value);
void *at(const void *array, mw_dtype dtype, int64_t index);

/* Memory whose bytes are all 0xff, a NaN in each dtype. At random it begins at an inaccessible
 * page, ends at one, or lies at an odd address. */
void *guarded(int64_t elements, mw_dtype dtype);

/* The same for a multiple of 64 bytes, aligned to that. */
void *guarded_room(size_t bytes);

/* Frees all of both kinds, and checks that the bytes around them are intact. */
void release_guarded(void);

/* Guarded random rows with NaN between them. */
void *draw_matrix(int64_t rows, int64_t columns, int64_t stride, mw_dtype dtype);

/* The same, in a random dtype and either way of addressing. */
mw_rows draw_rows(int64_t rows, int64_t columns);
double rows_get(const mw_rows *rows, int64_t row, int64_t column);

/* What is left without the first rows and columns. */
mw_rows rows_from(mw_rows rows, int64_t row, int64_t column);

/* Checks that nothing was written between the rows of a guarded matrix. */
void check_gaps(const void *matrix, int64_t rows, int64_t columns, int64_t stride, mw_dtype dtype);

#endif
