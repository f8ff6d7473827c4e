#include "kernels/sets/avx512.h"

#define PACKED_TABLE mw_packed_avx512
#include "kernels/sets/x86_bytes.h"

#include "kernels/packed/table.h"
