/* All kernels for packed weights, and the table of the set that includes them. */
#ifndef MW_KERNELS_PACKED_TABLE_H
#define MW_KERNELS_PACKED_TABLE_H

#include "kernels/packed/exact.h"
#include "kernels/packed/int8.h"
#include "kernels/packed/quantize.h"
#include "kernels/sets.h"

typedef union packed_scratch {
    _Alignas(MW_CACHE_LINE) int8_scratch int8;
    exact_scratch exact;
} packed_scratch;

/* The first that suits is taken. E4M3 has no product in 8 bits. */
#define REGISTER(dtype, ...)                                                                       \
    {(dtype) == MW_FP8 ? MW_ANY_DTYPE : (dtype),                                                   \
     MW_FORM_DOT,                                                                                  \
     32,                                                                                           \
     int8_pack,                                                                                    \
     int8_multiply,                                                                                \
     MW_PRECISION_INT8},                                                                           \
        {dtype, MW_FORM_DOT, 32, exact_pack, exact_multiply},                                      \
        {dtype, MW_FORM_BROADCAST, PACKED_CHUNK, exact_pack, exact_multiply_transposed},

static const mw_microkernel packed_microkernels[] = {MW_PACKED_FORMATS(REGISTER){0}};

const mw_packed_kernels PACKED_TABLE = {packed_microkernels, sizeof(packed_scratch), quantize,
                                        decode};

#endif
