#include "megaweave/dtype.h"

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {{"float32", 4}, {"bfloat16", 2}, {"float16", 2},
              {"int32", 4},   {"int64", 8},    {"byte", 1}};

size_t mw_dtype_size(mw_dtype dtype)
{
    return (size_t)dtype <= MW_BYTE ? dtypes[dtype].size : 0;
}

const char *mw_dtype_name(mw_dtype dtype)
{
    return (size_t)dtype <= MW_BYTE ? dtypes[dtype].name : "an unknown dtype";
}
