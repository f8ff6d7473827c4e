#include <math.h>

#include "cases.h"
#include "values.h"

static mw_row draw_row(int64_t count)
{
    const mw_dtype dtype = draw_dtype();
    return (mw_row){draw_matrix(1, count, 0, dtype), dtype};
}

static double element(mw_row row, int64_t j)
{
    return get(row.data, row.dtype, j);
}

static mw_row from(mw_row row, int64_t j)
{
    return (mw_row){at(row.data, row.dtype, j), row.dtype};
}

static bool is_near(mw_row row, int64_t j, double sum, double size)
{
    return element(row, j) >= rounded(sum - 5e-7 * size, row.dtype) &&
           element(row, j) <= rounded(sum + 5e-7 * size, row.dtype);
}

void blends_match_float64_and_keep_their_bits_in_tails(const mw_kernels *kernels)
{
    for (int round = 0; round < 40; round++) {
        const int64_t count = draw(1, 300);
        mw_blend blend = {.terms = round % (MW_BLEND_ROWS + 1),
                          .outputs = (int)draw(1, MW_BLEND_ROWS)};
        for (int k = 0; k < blend.terms; k++)
            blend.in[k] = draw_row(count);
        for (int i = 0; i < blend.outputs; i++) {
            blend.out[i] = draw_row(count);
            for (int k = 0; k < blend.terms; k++)
                blend.weights[i][k] = (float)draw_real();
        }
        mw_blend alone = blend;
        for (int i = 0; i < blend.outputs; i++)
            alone.out[i].data = guarded(1, blend.out[i].dtype);
        kernels->blend(&blend, count);
        for (int64_t j = 0; j < count; j++) {
            for (int k = 0; k < blend.terms; k++)
                alone.in[k] = from(blend.in[k], j);
            kernels->blend(&alone, 1);
            for (int i = 0; i < blend.outputs; i++) {
                double sum = 0;
                double size = 0;
                for (int k = 0; k < blend.terms; k++) {
                    sum += blend.weights[i][k] * element(blend.in[k], j);
                    size += fabs(blend.weights[i][k] * element(blend.in[k], j));
                }
                CHECK(is_near(blend.out[i], j, sum, size), "round %d, element %ld: %g, not %g",
                      round, (long)j, element(blend.out[i], j), sum);
                CHECK(element(alone.out[i], 0) == element(blend.out[i], j),
                      "round %d: element %ld differs alone", round, (long)j);
            }
        }
        release_guarded();
    }
}

void dots_with_several_rows_match_float64(const mw_kernels *kernels)
{
    for (int round = 0; round < 54; round++) {
        const int64_t count = draw_size(1000);
        const int64_t rows = 1 + round % 9;
        const mw_row one = draw_row(count);
        const mw_rows many = draw_rows(rows, count);
        void *out = guarded(rows, MW_FLOAT32);
        kernels->dots(one, &many, rows, count, out);
        for (int64_t i = 0; i < rows; i++) {
            const mw_rows rest = rows_from(many, i, 0);
            double sum = 0;
            double size = 0;
            float alone = 0;
            for (int64_t j = 0; j < count; j++) {
                sum += element(one, j) * rows_get(&many, i, j);
                size += fabs(element(one, j) * rows_get(&many, i, j));
            }
            kernels->dots(one, &rest, 1, count, &alone);
            CHECK(fabs(alone - sum) <= 5e-7 * size, "round %d: %g, not %g", round, alone, sum);
            CHECK(alone == get(out, MW_FLOAT32, i), "round %d: row %ld differs alone", round,
                  (long)i);
        }
        release_guarded();
    }
}

void elementwise_products_match_float64(const mw_kernels *kernels)
{
    for (int round = 0; round < 60; round++) {
        double before[300];
        const int64_t count = draw(1, 300);
        const bool accumulate = round % 2;
        const float factor = (float)draw_real();
        const mw_row a = draw_row(count);
        const mw_row b = draw_row(count);
        const mw_row out = draw_row(count);
        for (int64_t j = 0; j < count; j++)
            before[j] = accumulate ? element(out, j) : 0;
        kernels->times(a, b, factor, accumulate, count, out);
        for (int64_t j = 0; j < count; j++) {
            const double term = element(a, j) * factor * element(b, j);
            CHECK(is_near(out, j, before[j] + term, fabs(before[j]) + fabs(term)),
                  "round %d, element %ld: %g, not %g", round, (long)j, element(out, j),
                  before[j] + term);
        }
        release_guarded();
    }
}
