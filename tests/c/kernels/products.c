#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "cases.h"
#include "values.h"

/* Rows, K and columns. Between them they cross every block size of both forms. */
static const int64_t large[][3] = {{1, 2081, 13}, {7, 1024, 29}, {3, 33, 601},
                                   {259, 9, 35},  {250, 3, 290}, {1, 2, 66000},
                                   {49, 97, 135}, {50, 160, 21}, {43, 1057, 5}};

enum {
    LARGE = sizeof large / sizeof *large * 2,
    ROUNDS = LARGE + 108
};

static mw_product draw_product(int round)
{
    mw_product p = {.form = (mw_form)(round % 2), .weight_dtype = (mw_dtype)(round / 2 % 3)};
    p.rows = round < LARGE ? large[round / 2][0] : 1 + (round - LARGE) / 6;
    p.k_size = round < LARGE ? large[round / 2][1] : draw_size(100);
    p.columns = round < LARGE ? large[round / 2][2] : draw_size(70);
    const int64_t along = p.form == MW_FORM_DOT ? p.k_size : p.columns;
    p.weight_stride = along + draw(0, 1) * draw(1, 40);
    p.weights = draw_matrix(p.k_size + p.columns - along, along, p.weight_stride, p.weight_dtype);
    p.bias_dtype = draw_dtype();
    p.bias = draw(0, 1) ? draw_matrix(1, p.columns, 0, p.bias_dtype) : NULL;
    p.out_stride = p.columns + draw(0, 1) * 3;
    p.out = guarded((p.rows - 1) * p.out_stride + p.columns, MW_FLOAT32);
    return p;
}

static int64_t weight_index(const mw_product *p, int64_t k, int64_t n)
{
    return p->form == MW_FORM_DOT ? n * p->weight_stride + k : k * p->weight_stride + n;
}

static void run(const mw_kernels *kernels, const mw_product *p, const mw_rows *in, void *scratch)
{
    void *packed = guarded_room(kernels->packed_bytes(p->rows, p->k_size));
    const mw_microkernel *kernel =
        mw_microkernel_find(kernels, p->weight_dtype, p->form, MW_PRECISION_FLOAT32);
    kernel->pack(p, in, packed);
    kernel->multiply(p, packed, scratch);
}

void products_match_float64(const mw_kernels *kernels)
{
    for (int round = 0; round < ROUNDS; round++) {
        const mw_product p = draw_product(round);
        const mw_rows in = draw_rows(p.rows, p.k_size);
        run(kernels, &p, &in, guarded_room(kernels->scratch_bytes));
        for (int64_t m = 0; m < p.rows; m++) {
            for (int64_t n = 0; n < p.columns; n++) {
                double sum = p.bias ? get(p.bias, p.bias_dtype, n) : 0;
                double size = fabs(sum);
                for (int64_t k = 0; k < p.k_size; k++) {
                    double term = rows_get(&in, m, k) *
                                  get(p.weights, p.weight_dtype, weight_index(&p, k, n));
                    sum += term;
                    size += fabs(term);
                }
                double got = get(p.out, MW_FLOAT32, m * p.out_stride + n);
                CHECK(fabs(got - sum) <= 1e-6 * size, "round %d, [%ld][%ld]: %g, not %g", round,
                      (long)m, (long)n, got, sum);
            }
        }
        check_gaps(p.out, p.rows, p.columns, p.out_stride, MW_FLOAT32);
        release_guarded();
    }
}

void products_keep_their_bits_under_any_cut(const mw_kernels *kernels)
{
    for (int round = 0; round < ROUNDS; round++) {
        const mw_product whole = draw_product(round);
        const mw_rows in = draw_rows(whole.rows, whole.k_size);
        void *scratch = guarded_room(kernels->scratch_bytes);
        run(kernels, &whole, &in, scratch);
        for (int cut = 0; cut < 4; cut++) {
            const int64_t m = draw(0, whole.rows - 1);
            const int64_t n = draw(0, whole.columns - 1);
            const mw_rows part_in = rows_from(in, m, 0);
            mw_product part = whole;
            part.rows = cut ? draw(1, whole.rows - m) : 1;
            part.columns = part.out_stride = draw(1, whole.columns - n);
            part.weights = at(whole.weights, whole.weight_dtype, weight_index(&whole, 0, n));
            part.bias = whole.bias ? at(whole.bias, whole.bias_dtype, n) : NULL;
            part.out = guarded(part.rows * part.columns, MW_FLOAT32);
            run(kernels, &part, &part_in, scratch);
            for (int64_t r = 0; r < part.rows; r++)
                CHECK(memcmp(at(part.out, MW_FLOAT32, r * part.columns),
                             at(whole.out, MW_FLOAT32, (m + r) * whole.out_stride + n),
                             (size_t)part.columns * sizeof(float)) == 0,
                      "round %d: row %ld differs", round, (long)(m + r));
        }
        release_guarded();
    }
}
