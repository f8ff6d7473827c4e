/* One list of cases checks every instruction set. They know no test framework, so that they also
 * run where a cross compiler has none. */
#ifndef MW_TESTS_KERNELS_CASES_H
#define MW_TESTS_KERNELS_CASES_H

#include "kernels/kernels.h"

/* clang-format off */
#define PACKED_CASES(f) \
    f(every_set_decodes_alike) \
    f(packed_products_match_float64_and_keep_their_bits) \
    f(sums_of_16_bits_never_saturate)
#define KERNEL_CASES(f) \
    f(products_match_float64) \
    f(products_keep_their_bits_under_any_cut) \
    f(outers_match_float64) \
    f(outers_keep_their_bits_under_any_cut) \
    f(outers_stay_accurate_over_millions_of_terms) \
    f(outers_round_once) \
    f(activations_match_float64) \
    f(activations_keep_their_bits_in_tails) \
    f(clamps_pass_the_gradient_at_their_bound) \
    f(activations_pass_nan_on) \
    f(row_sums_match_float64) \
    f(dots_match_float64) \
    f(blends_match_float64_and_keep_their_bits_in_tails) \
    f(dots_with_several_rows_match_float64) \
    f(elementwise_products_match_float64) \
    f(every_16_bit_value_widens_exactly) \
    f(narrowing_rounds_to_nearest_even)
/* clang-format on */

#define DECLARE_CASE(name) void name(const mw_kernels *kernels);
KERNEL_CASES(DECLARE_CASE)
PACKED_CASES(DECLARE_CASE)

/* The runner's way to fail a case. It does not return. */
void case_fail(const char *file, int line, const char *format, ...)
    __attribute__((noreturn, format(printf, 3, 4)));

#define CHECK(condition, ...) ((condition) ? (void)0 : case_fail(__FILE__, __LINE__, __VA_ARGS__))

#endif
