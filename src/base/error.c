#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[MW_MESSAGE_BYTES];

const char *mw_last_error(void)
{
    return last_error;
}

const char *mw_status_name(mw_status status)
{
    static const char *const names[] = {"ok",      "bad argument", "out of memory", "unsupported",
                                        "system",  "bad state",    "peer failed",   "mismatch",
                                        "timeout", "cancelled"};
    return (size_t)status < sizeof names / sizeof *names ? names[status] : "unknown";
}

mw_status mw_fail(mw_status status, const char *format, ...)
{
    char message[MW_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
    return status;
}

void mw_failure_keep(mw_failure *failure, mw_status status)
{
    failure->status = status;
    memcpy(failure->message, last_error, strlen(last_error) + 1);
}

mw_status mw_failure_raise(const mw_failure *failure)
{
    return failure->status == MW_OK ? MW_OK : mw_fail(failure->status, "%s", failure->message);
}

mw_status mw_fail_errno(const char *what)
{
    return mw_fail(errno == ENOMEM ? MW_ERROR_MEMORY : MW_ERROR_SYSTEM, "%s: %m", what);
}
