#include "formats/format.h"

#include <string.h>

#include "base/error.h"
#include "formats/table.h"
#include "megaweave/weight.h"

#define ROW(dtype, name, ...) [dtype] = {#name, __VA_ARGS__},
#define NAME(dtype, name, ...) " " #name

static const mw_format formats[] = {
    [MW_FLOAT32] = {"float32", 1, 4}, [MW_BFLOAT16] = {"bfloat16", 1, 2},
    [MW_FLOAT16] = {"float16", 1, 2}, [MW_INT32] = {"int32", 1, 4},
    [MW_INT64] = {"int64", 1, 8},     [MW_BYTE] = {"byte", 1, 1},
    [MW_E8M0] = {"e8m0", 1, 1},       MW_PACKED_FORMATS(ROW)};

enum {
    FORMATS = sizeof formats / sizeof *formats
};

const mw_format *mw_format_find(mw_dtype dtype)
{
    return (size_t)dtype < FORMATS && formats[dtype].name ? &formats[dtype] : NULL;
}

size_t mw_dtype_size(mw_dtype dtype)
{
    const mw_format *format = mw_format_find(dtype);
    return format && !format->group ? (size_t)format->block_bytes : 0;
}

const char *mw_dtype_name(mw_dtype dtype)
{
    const mw_format *format = mw_format_find(dtype);
    return format ? format->name : "an unknown dtype";
}

mw_status mw_format_named(const char *name, mw_format_traits *traits)
{
    if (!name || !traits)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_format_named: an argument is null");
    for (const mw_format *each = formats; each < formats + FORMATS; each++) {
        if (each->group && strcmp(each->name, name) == 0) {
            *traits = (mw_format_traits){(mw_dtype)(each - formats), each->block, each->block_bytes,
                                         each->group, each->has_scales};
            return MW_OK;
        }
    }
    return mw_fail(MW_ERROR_ARGUMENT, "there is no format \"%s\"; there are%s", name,
                   MW_PACKED_FORMATS(NAME));
}
