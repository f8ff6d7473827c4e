/* The tables of the instruction sets. A build holds those of its architecture. */
#ifndef MW_KERNELS_SETS_H
#define MW_KERNELS_SETS_H

#include "kernels/kernels.h"

extern const mw_kernels mw_kernels_generic;
extern const mw_kernels mw_kernels_avx2;
extern const mw_kernels mw_kernels_avx512;
extern const mw_kernels mw_kernels_neon;

/* The table called `name`, or the best one if that is null. Fails if the name is unknown, or if
 * this CPU lacks the set. */
mw_status mw_kernels_find(const char *name, const mw_kernels **kernels);

#endif
