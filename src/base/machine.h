/* What the machine and the process's cgroups allow. */
#ifndef MW_BASE_MACHINE_H
#define MW_BASE_MACHINE_H

#include <stdint.h>

enum {
    /* In an affinity mask. The kernel can be built for no more. */
    MW_MAX_CPUS = 8192
};

/* Cores in the affinity mask, capped by the CPU quota and by MEGAWEAVE_CORES. At least 1. */
int mw_machine_cores(void);

/* Bytes that can still be touched without being killed for it: what is available, swap included,
 * capped by the memory limit. */
int64_t mw_machine_free_bytes(void);

#endif
