/* Runs the cases under cmocka: on each set that this CPU has, or on emulated AVX-512. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "cases.h"
#include "kernels/sets.h"
#include "values.h"

static const mw_kernels *under_test;

void case_fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_error("%s:%d: %s: ", file, line, under_test->name);
    vprint_error(format, arguments);
    print_error("\n");
    va_end(arguments);
    fail();
    abort();
}

#define DEFINE_TEST(name)                                                                          \
    static void test_##name(void **state)                                                          \
    {                                                                                              \
        (void)state;                                                                               \
        release_guarded();                                                                         \
        seed(1);                                                                                   \
        name(under_test);                                                                          \
    }
#define LIST_TEST(name) cmocka_unit_test(test_##name),

KERNEL_CASES(DEFINE_TEST)

static int run_cases(const mw_kernels *kernels)
{
    const struct CMUnitTest tests[] = {KERNEL_CASES(LIST_TEST)};
    under_test = kernels;
    print_message("Instruction set: %s\n", kernels->name);
    return cmocka_run_group_tests_name(kernels->name, tests, NULL, NULL);
}

int main(void)
{
#ifdef MW_EMULATED_INTRINSICS
    extern const mw_kernels mw_kernels_avx512_emulated;
    return run_cases(&mw_kernels_avx512_emulated);
#else
    static const char *const names[] = {"avx512", "avx2", "neon"};
    int failed = run_cases(&mw_kernels_generic);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const mw_kernels *kernels = NULL;
        if (mw_kernels_find(names[i], &kernels) == MW_OK)
            failed += run_cases(kernels);
    }
    return failed != 0;
#endif
}
