#include "kernels/sets/avx2.h"

#define SET_NAME "avx2"
#define SET_TABLE mw_kernels_avx2

#ifndef MW_COMPACT_KERNELS
#include "kernels/sets/avx2_dot_tile.h"
#endif

#include "kernels/body/table.h"
