/* Checks whose errors name the field at fault. */
#ifndef MW_OPS_CHECKS_H
#define MW_OPS_CHECKS_H

#include "base/error.h"
#include "base/sizes.h"

enum {
    /* Sizes up to this can be multiplied in pairs without a check. */
    MW_MAX_WIDTH = 1 << 28
};

mw_status mw_check_range(const char *name, int64_t value, int64_t least, int64_t most);
mw_status mw_check_float(const char *name, mw_dtype dtype);
mw_status mw_check_count(const char *name, int64_t value);

#endif
