#include "ops/checks.h"

#include <inttypes.h>

#include "base/error.h"
#include "base/sizes.h"

mw_status mw_check_range(const char *name, int64_t value, int64_t least, int64_t most)
{
    if (value >= least && value <= most)
        return MW_OK;
    return mw_fail(MW_ERROR_ARGUMENT, "%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64,
                   name, value, least, most);
}

mw_status mw_check_float(const char *name, mw_dtype dtype)
{
    if (mw_dtype_is_float(dtype))
        return MW_OK;
    return mw_fail(MW_ERROR_ARGUMENT, "%s is %s; it must be float32, bfloat16 or float16", name,
                   mw_dtype_name(dtype));
}

mw_status mw_check_count(const char *name, int64_t value)
{
    if (value >= 0)
        return MW_OK;
    return mw_fail(MW_ERROR_ARGUMENT, "%s is %" PRId64 "; it cannot be negative", name, value);
}
