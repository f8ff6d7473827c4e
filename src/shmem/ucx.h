#ifndef MW_SHMEM_UCX_H
#define MW_SHMEM_UCX_H

#include <stddef.h>

#include "megaweave/status.h"

mw_status mw_ucx_describe(char *text, size_t capacity);

#endif
