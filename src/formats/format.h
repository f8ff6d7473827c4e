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
    bool is_weight; /* A weight may have it. */
    bool has_scales;
} mw_format;

/* Null for an unknown type. */
const mw_format *mw_format_find(mw_dtype dtype);

#endif
