#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "cases.h"
#include "values.h"

void row_sums_match_float64(const mw_kernels *kernels)
{
    for (int round = 0; round < 90; round++) {
        const int64_t terms = round % 10;
        const int64_t count = draw_size(100);
        const mw_dtype dtype = draw_dtype();
        const void *weights = terms ? draw_matrix(1, terms, 0, MW_FLOAT32) : NULL;
        const float *rows[10] = {0};
        for (int64_t i = 0; i < terms; i++)
            rows[i] = draw_matrix(1, count, 0, MW_FLOAT32);
        void *out = guarded(count, dtype);
        void *alone = guarded(1, dtype);
        kernels->sum_rows(rows, weights, terms, count, out, dtype);
        for (int64_t j = 0; j < count; j++) {
            const float *column[10] = {0};
            double sum = 0;
            double size = 0;
            for (int64_t i = 0; i < terms; i++) {
                double term = get(weights, MW_FLOAT32, i) * get(rows[i], MW_FLOAT32, j);
                sum += term;
                size += fabs(term);
                column[i] = at(rows[i], MW_FLOAT32, j);
            }
            const double got = get(out, dtype, j);
            CHECK(got >= rounded(sum - 5e-7 * size, dtype) &&
                      got <= rounded(sum + 5e-7 * size, dtype),
                  "round %d, element %ld: %g, not %g", round, (long)j, got, sum);
            kernels->sum_rows(column, weights, terms, 1, alone, dtype);
            CHECK(get(alone, dtype, 0) == got, "round %d: element %ld differs alone", round,
                  (long)j);
        }
        release_guarded();
    }
}

void dots_match_float64(const mw_kernels *kernels)
{
    for (int round = 0; round < 54; round++) {
        const mw_dtype a_dtype = (mw_dtype)(round % 3);
        const mw_dtype b_dtype = (mw_dtype)(round / 3 % 3);
        const int64_t count = draw_size(3000);
        const void *a = draw_matrix(1, count, 0, a_dtype);
        const void *b = draw_matrix(1, count, 0, b_dtype);
        double error = kernels->dot(a, a_dtype, b, b_dtype, count);
        double size = 0;
        for (int64_t i = 0; i < count; i++) {
            error -= get(a, a_dtype, i) * get(b, b_dtype, i);
            size += fabs(get(a, a_dtype, i) * get(b, b_dtype, i));
        }
        CHECK(fabs(error) <= 5e-7 * size, "round %d is off by %g", round, error);
        release_guarded();
    }
}

/* Converts to every dtype, in pieces of random length. */
static void check_conversions(const mw_kernels *kernels, const void *in, mw_dtype from,
                              int64_t count)
{
    for (mw_dtype to = MW_FLOAT32; to <= MW_FLOAT16; to++) {
        void *out = guarded(count, to);
        for (int64_t end = count, piece = 0; end > 0; end -= piece) {
            piece = draw_size(mw_min(end, 500));
            kernels->convert(at(in, from, end - piece), from, piece, at(out, to, end - piece), to);
        }
        for (int64_t i = 0; i < count; i++) {
            const double want = rounded(get(in, from, i), to);
            const double got = get(out, to, i);
            CHECK(isnan(want) ? isnan(got) : got == want && !signbit(got) == !signbit(want),
                  "dtype %d to %d: %a became %a, not %a", from, to, get(in, from, i), got, want);
        }
    }
    release_guarded();
}

void every_16_bit_value_widens_exactly(const mw_kernels *kernels)
{
    for (mw_dtype from = MW_BFLOAT16; from <= MW_FLOAT16; from++) {
        void *in = guarded(65536, from);
        for (int64_t i = 0; i < 65536; i++)
            memcpy(at(in, from, i), &(uint16_t){(uint16_t)i}, sizeof(uint16_t));
        check_conversions(kernels, in, from, 65536);
    }
}

/* For each sign, exponent and bit of the fraction: ties to both sides, and their neighbours. That
 * takes in denormals, overflow, and NaNs whose payload lies in the bits that are dropped. */
void narrowing_rounds_to_nearest_even(const mw_kernels *kernels)
{
    void *in = guarded((int64_t)512 * 23 * 9, MW_FLOAT32);
    int64_t count = 0;
    for (uint32_t top = 0; top < 512; top++) {
        for (int place = 0; place < 23; place++) {
            const uint32_t ties[] = {1U << place, 3U << place, ~0U << place};
            for (uint32_t i = 0; i < 9; i++) {
                uint32_t bits = top << 23 | ((ties[i / 3] + i % 3 - 1) & 0x7fffff);
                memcpy(at(in, MW_FLOAT32, count++), &bits, sizeof bits);
            }
        }
    }
    check_conversions(kernels, in, MW_FLOAT32, count);
}
