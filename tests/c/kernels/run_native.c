/* Runs the cases under cmocka: on each set that this CPU has, or on emulated AVX-512. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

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
PACKED_CASES(DEFINE_TEST)

/* A set that extends another has its kernels for floats. */
static int run_cases(const mw_kernels *kernels)
{
    const struct CMUnitTest floats[] = {KERNEL_CASES(LIST_TEST)};
    const struct CMUnitTest packed[] = {PACKED_CASES(LIST_TEST)};
    under_test = kernels;
    print_message("Instruction set: %s\n", kernels->name);
    return (strchr(kernels->name, '_') ? 0 : cmocka_run_group_tests(floats, NULL, NULL)) +
           (kernels->packed ? cmocka_run_group_tests(packed, NULL, NULL) : 0);
}

int main(void)
{
#ifdef MW_EMULATED_INTRINSICS
    extern const mw_kernels mw_kernels_avx512_emulated;
    return run_cases(&mw_kernels_avx512_emulated);
#else
    int failed = 0;
    for (const char *const *name = mw_set_names; *name; name++) {
        const mw_kernels *kernels = NULL;
        if (mw_kernels_find(*name, &kernels) == MW_OK)
            failed += run_cases(kernels);
    }
    return failed != 0;
#endif
}
