/* The tables of the instruction sets. A build holds those of its architecture. A set is a
 * table for floats and one for packed weights, which mw_kernels_find joins. */
#ifndef MW_KERNELS_SETS_H
#define MW_KERNELS_SETS_H

#include "kernels/kernels.h"

extern const mw_kernels mw_kernels_generic;
extern const mw_kernels mw_kernels_avx2;
extern const mw_kernels mw_kernels_avx512;
extern const mw_kernels mw_kernels_neon;

extern const mw_packed_kernels mw_packed_generic;
extern const mw_packed_kernels mw_packed_avx2;
extern const mw_packed_kernels mw_packed_avx2_vnni;
extern const mw_packed_kernels mw_packed_avx512;
extern const mw_packed_kernels mw_packed_avx512_vnni;
extern const mw_packed_kernels mw_packed_neon;
extern const mw_packed_kernels mw_packed_neon_dotprod;
extern const mw_packed_kernels mw_packed_neon_i8mm;
extern const mw_microkernel mw_microkernels_avx512_bf16[];

/* The names of all sets, best first, and then null. */
extern const char *const mw_set_names[];

/* The table called `name`, or the best one if that is null. Fails if the name is unknown, or if
 * this CPU lacks the set. */
mw_status mw_kernels_find(const char *name, const mw_kernels **kernels);

#endif
