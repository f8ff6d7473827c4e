/* A heap from the CANN-style SHMEM library that MEGAWEAVE_SHMEM_LIBRARY names. */
#ifndef MW_SHMEM_CANN_VENDOR_H
#define MW_SHMEM_CANN_VENDOR_H

#include "shmem/bootstrap/bootstrap.h"
#include "shmem/group.h"

/* Opens nothing. */
bool mw_vendor_is_wanted(void);

mw_status mw_vendor_describe(char *text, size_t capacity);

/* Collective over the bootstrap, which carries the vendor's id. Takes one block of `bytes`, or of a
 * default size for 0, from the library and makes it the group's heap. */
mw_status mw_vendor_open(mw_shmem *group, mw_bootstrap *bootstrap, int64_t bytes);

/* After `seconds` it fails, and the library's calls go on in the background. */
mw_status mw_vendor_close(double seconds);

#endif
