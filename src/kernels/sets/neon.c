#include "kernels/sets/neon.h"

#define SET_NAME "neon"
#define SET_TABLE mw_kernels_neon

#include "kernels/body/table.h"
