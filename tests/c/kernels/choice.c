/* The choice of an instruction set. A process chooses once, so each case runs in a child. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "kernels/sets.h"
#include "megaweave/version.h"

#ifdef __aarch64__
#define FOREIGN_SET "avx2"
#else
#define FOREIGN_SET "neon"
#endif

/* `text` is the set's name, or else part of the error. A second call must agree with the first. */
static void expect(const char *variable, mw_status status, const char *text)
{
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        setenv("MEGAWEAVE_ISA", variable, 1);
        for (int call = 0; call < 2; call++) {
            const char *name = "";
            mw_fail(MW_ERROR_STATE, "an earlier error");
            if (mw_instruction_set(&name) != status ||
                (status == MW_OK ? strcmp(name, text) != 0 : !strstr(mw_last_error(), text)))
                _exit(1);
        }
        _exit(0);
    }
    int result = -1;
    assert_int_equal(waitpid(child, &result, 0), child);
    assert_int_equal(result, 0);
}

static void the_best_set_is_the_default(void **state)
{
    (void)state;
    const mw_kernels *kernels = NULL;
    const char *const *name = mw_set_names;
    while (mw_kernels_find(*name, &kernels) != MW_OK)
        name++;
    const char *best = *name;
#if defined(__x86_64__)
    assert_int_equal(strncmp(best, "avx", 3) == 0, !!__builtin_cpu_supports("avx2"));
    assert_int_equal(strncmp(best, "avx512", 6) == 0, !!__builtin_cpu_supports("avx512bw"));
    assert_int_equal(strncmp(best, "avx512_", 7) == 0, !!__builtin_cpu_supports("avx512vnni"));
#elif defined(__aarch64__)
    assert_memory_equal(best, "neon", 4);
#endif
    expect("", MW_OK, best);
}

static void the_variable_forces_a_set(void **state)
{
    (void)state;
    expect("generic", MW_OK, "generic");
}

static void bad_requests_name_their_cause(void **state)
{
    (void)state;
    expect(FOREIGN_SET, MW_ERROR_UNSUPPORTED, "\"" FOREIGN_SET "\", which this CPU lacks");
    expect("sse%n9", MW_ERROR_ARGUMENT, "\"sse%n9\"; it must be generic, avx2, avx2_vnni,");
    assert_int_equal(mw_instruction_set(NULL), MW_ERROR_ARGUMENT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_best_set_is_the_default),
                                       cmocka_unit_test(the_variable_forces_a_set),
                                       cmocka_unit_test(bad_requests_name_their_cause)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
