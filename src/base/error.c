#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* No struct of the interface comes near this, so a larger size is garbage. */
enum {
    LARGEST_STRUCT = 4096
};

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

static mw_status struct_size(const char *type, const void *given, size_t *size)
{
    memcpy(size, given, sizeof *size);
    if (*size < sizeof *size || *size > LARGEST_STRUCT)
        return mw_fail(MW_ERROR_ARGUMENT, "%s.size is %zu; set it to sizeof(%s)", type, *size,
                       type);
    return MW_OK;
}

mw_status mw_struct_read(const char *type, const void *given, size_t bytes, void *copy)
{
    memset(copy, 0, bytes);
    if (!given)
        return MW_OK;
    size_t size = 0;
    MW_TRY(struct_size(type, given, &size));
    for (size_t i = bytes; i < size; i++)
        if (((const char *)given)[i])
            return mw_fail(MW_ERROR_UNSUPPORTED, "%s sets a field that this older library lacks",
                           type);
    memcpy(copy, given, size < bytes ? size : bytes);
    return MW_OK;
}

mw_status mw_struct_write(const char *type, const void *ours, size_t bytes, void *given)
{
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "the pointer to %s is null", type);
    size_t size = 0;
    MW_TRY(struct_size(type, given, &size));
    memset(given, 0, size);
    memcpy(given, ours, size < bytes ? size : bytes);
    memcpy(given, &size, sizeof size);
    return MW_OK;
}
