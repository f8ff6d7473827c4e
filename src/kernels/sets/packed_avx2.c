#include "kernels/sets/avx2.h"

#define PACKED_TABLE mw_packed_avx2
#include "kernels/sets/x86_bytes.h"

#include "kernels/packed/table.h"
