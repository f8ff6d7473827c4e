#define PACKED_TABLE mw_packed_neon_dotprod
#include "kernels/sets/neon_bytes.h"

#include "kernels/packed/table.h"
