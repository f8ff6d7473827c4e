#include "kernels/sets/generic.h"

#define SET_NAME "generic"
#define SET_TABLE mw_kernels_generic

#include "kernels/body/table.h"
