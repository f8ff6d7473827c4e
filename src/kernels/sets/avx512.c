#include "kernels/sets/avx512.h"

#define SET_NAME "avx512"
#define SET_TABLE mw_kernels_avx512

#ifndef MW_COMPACT_KERNELS
#include "kernels/sets/avx512_dot_tile.h"
#endif

#include "kernels/body/table.h"
