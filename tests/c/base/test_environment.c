#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/machine.h"
#include "support/check.h"

/* This comes first, since a process warns only once. */
static void a_misspelt_variable_is_named_once(void **state)
{
    (void)state;
    clearenv();
    setenv("MEGAWEAVE_TIMEOUT", "5", 1);
    setenv("MEGAWEAVE_TIME", "5", 1);
    setenv("MEGAWEAVER", "5", 1);
    int ends[2], real_stderr = dup(STDERR_FILENO);
    assert_int_equal(pipe(ends), 0);
    dup2(ends[1], STDERR_FILENO);
    close(ends[1]);
    mw_environment("MEGAWEAVE_ISA");
    mw_environment("MEGAWEAVE_ISA");
    dup2(real_stderr, STDERR_FILENO);
    close(real_stderr);
    char printed[512] = "";
    assert_true(read(ends[0], printed, sizeof printed - 1) > 0);
    close(ends[0]);
    assert_string_equal(printed, "megaweave: warning: MEGAWEAVE_TIME is not a known variable\n");
}

static double timeout_of(const char *text)
{
    double seconds = 0;
    setenv("MEGAWEAVE_TIMEOUT", text, 1);
    assert_int_equal(mw_environment_timeout(&seconds), MW_OK);
    return seconds;
}

static void the_timeout_is_in_seconds(void **state)
{
    (void)state;
    assert_true(timeout_of("30") == 30);
    assert_true(timeout_of("0.25") == 0.25);
    assert_true(timeout_of("1e3") == 1000);
    assert_true(timeout_of("") == 600);
    assert_null(mw_environment("MEGAWEAVE_TIMEOUT"));
}

static void a_bad_timeout_is_quoted(void **state)
{
    (void)state;
    const char *texts[] = {"0", "-1", "nan", "soon", "5m", "1,5"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        double seconds = 0;
        char words[64];
        snprintf(words, sizeof words, "MEGAWEAVE_TIMEOUT is \"%s\"", texts[i]);
        setenv("MEGAWEAVE_TIMEOUT", texts[i], 1);
        assert_fails(mw_environment_timeout(&seconds), MW_ERROR_ARGUMENT, words);
    }
}

static void cores_follow_the_affinity_mask(void **state)
{
    (void)state;
    cpu_set_t all, one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_in_range(mw_machine_cores(), 1, CPU_COUNT(&all));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(mw_machine_cores(), 1);
    sched_setaffinity(0, sizeof all, &all);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_misspelt_variable_is_named_once),
        cmocka_unit_test(the_timeout_is_in_seconds),
        cmocka_unit_test(a_bad_timeout_is_quoted),
        cmocka_unit_test(cores_follow_the_affinity_mask),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
