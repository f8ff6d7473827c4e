/* The transports that this build lacks. */
#include "shmem/remote.h"
#include "shmem/ucx.h"
#include "shmem/vendor.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN
mw_status mw_ucx_describe(char *text, size_t capacity)
{
    return mw_fail(MW_ERROR_UNSUPPORTED, "this build has no UCX transport");
}
mw_status mw_remote_open(mw_shmem *group, mw_star *star, uint64_t key)
{
    return mw_ucx_describe(NULL, 0);
}
mw_status mw_remote_quiet(mw_shmem *group)
{
    return MW_OK;
}
mw_status mw_remote_leave(mw_shmem *group, mw_presence how)
{
    return MW_OK;
}
void mw_remote_destroy(mw_shmem *group)
{
}
bool mw_vendor_is_wanted(void)
{
    return false;
}
mw_status mw_vendor_describe(char *text, size_t capacity)
{
    return mw_fail(MW_ERROR_UNSUPPORTED, "this build has no vendor loader");
}
mw_status mw_vendor_open(mw_shmem *group, mw_star *star, int64_t bytes)
{
    return mw_vendor_describe(NULL, 0);
}
void mw_vendor_close(mw_shmem *group)
{
}
// NOLINTEND
