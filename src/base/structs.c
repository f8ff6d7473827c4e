#include "base/structs.h"

#include <string.h>

static mw_status check_size(const char *type, const void *given, size_t bytes)
{
    size_t size = 0;
    memcpy(&size, given, sizeof size);
    if (size != bytes)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "%s.size is %zu, and this library's struct has %zu bytes; set it to "
                       "sizeof(%s), and compile with this library's headers",
                       type, size, bytes, type);
    return MW_OK;
}

mw_status mw_struct_read(const char *type, const void *given, size_t bytes, void *copy)
{
    mw_status status = given ? check_size(type, given, bytes) : MW_OK;
    if (given && status == MW_OK)
        memcpy(copy, given, bytes);
    else
        memset(copy, 0, bytes);
    return status;
}

mw_status mw_struct_write(const char *type, const void *ours, size_t bytes, void *given)
{
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "the pointer to %s is null", type);
    MW_TRY(check_size(type, given, bytes));
    memcpy(given, ours, bytes);
    memcpy(given, &bytes, sizeof bytes);
    return MW_OK;
}
