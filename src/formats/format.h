/* The traits of each mw_dtype, in one table. */
#ifndef MW_FORMATS_FORMAT_H
#define MW_FORMATS_FORMAT_H

#include <stdbool.h>
#include <stdint.h>

#include "megaweave/dtype.h"

typedef struct mw_format {
    const char *name;
    int64_t block; /* Elements that are stored together, along a weight's inputs. */
    int64_t block_bytes;
    int group; /* Elements that share a scale: 16 or 32. 0 if it is not packed. */
    int bits;  /* Of a code, once it is unpacked. */
    int zero;  /* A power of two, or 0 for a format with minima. */
    bool has_scales;
    bool is_e4m3; /* Its codes are no integers. */
} mw_format;

/* Null for an unknown type. */
const mw_format *mw_format_find(mw_dtype dtype);

static inline bool mw_dtype_is_packed(mw_dtype dtype)
{
    return dtype >= MW_Q8_0 && mw_format_find(dtype);
}

#endif
