/* Runs the cases under QEMU, with no library but libc. The first argument names the set that the
 * emulated CPU must get; with a second one, only that choice and one case are checked. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cases.h"
#include "values.h"

void case_fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, "\n");
    va_end(arguments);
    exit(1);
}

#define RUN_CASE(name)                                                                             \
    seed(1);                                                                                       \
    name(kernels);                                                                                 \
    puts("passed: " #name);

int main(int argc, char **argv)
{
    const mw_kernels *kernels = NULL;
    CHECK(argc > 1, "name the expected instruction set");
    CHECK(mw_kernels_get(&kernels) == MW_OK, "%s", mw_last_error());
    CHECK(strcmp(kernels->name, argv[1]) == 0, "%s was chosen, not %s", kernels->name, argv[1]);
    if (argc > 2) {
        RUN_CASE(row_sums_match_float64)
        return 0;
    }
    PACKED_CASES(RUN_CASE)
    /* A set that extends another has its kernels for floats. */
    if (!strchr(argv[1], '_')) {
        KERNEL_CASES(RUN_CASE)
    }
    return 0;
}
