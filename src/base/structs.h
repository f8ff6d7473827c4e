/* Public structs that begin with their own size, which shows that the caller was compiled with this
 * library's headers. `type` names the struct in messages. */
#ifndef MW_BASE_STRUCTS_H
#define MW_BASE_STRUCTS_H

#include "base/error.h"

/* Copies a caller's struct of `bytes`. The copy is all zero for a null one, and after a failure. */
mw_status mw_struct_read(const char *type, const void *given, size_t bytes, void *copy);

/* Fills a caller's struct, and keeps its size. */
mw_status mw_struct_write(const char *type, const void *ours, size_t bytes, void *given);

#endif
