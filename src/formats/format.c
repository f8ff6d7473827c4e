#include "formats/format.h"

static const mw_format formats[] = {
    [MW_FLOAT32] = {"float32", 1, 4, .is_weight = true},
    [MW_BFLOAT16] = {"bfloat16", 1, 2, .is_weight = true},
    [MW_FLOAT16] = {"float16", 1, 2, .is_weight = true},
    [MW_INT32] = {"int32", 1, 4},
    [MW_INT64] = {"int64", 1, 8},
    [MW_BYTE] = {"byte", 1, 1},
};

const mw_format *mw_format_find(mw_dtype dtype)
{
    bool is_known = (size_t)dtype < sizeof formats / sizeof *formats && formats[dtype].name;
    return is_known ? &formats[dtype] : NULL;
}

size_t mw_dtype_size(mw_dtype dtype)
{
    const mw_format *format = mw_format_find(dtype);
    return format && format->block == 1 ? (size_t)format->block_bytes : 0;
}

const char *mw_dtype_name(mw_dtype dtype)
{
    const mw_format *format = mw_format_find(dtype);
    return format ? format->name : "an unknown dtype";
}
