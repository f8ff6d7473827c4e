/* cmocka, with the headers that it needs first, and assertions on a call's status. */
#ifndef TESTS_SUPPORT_CHECK_H
#define TESTS_SUPPORT_CHECK_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "megaweave/status.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#define assert_ok(call) check_status((call), MW_OK, (const char *[]){NULL}, __FILE__, __LINE__)

/* The call fails with `status`, and its message holds each of the texts that follow. */
#define assert_fails(call, status, ...)                                                            \
    check_status((call), (status), (const char *[]){__VA_ARGS__, NULL}, __FILE__, __LINE__)

static inline void check_status(mw_status got, mw_status wanted, const char *const *texts,
                                const char *file, int line)
{
    const char *message = got == MW_OK ? "" : mw_last_error();
    while (*texts && strstr(message, *texts))
        texts++;
    if (got == wanted && !*texts)
        return;
    print_error("wanted %s \"%s\", got %s \"%s\"\n", mw_status_name(wanted), *texts ? *texts : "",
                mw_status_name(got), message);
    _fail(file, line);
}

#endif
