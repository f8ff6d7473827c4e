/* Sharing a host's processors out among ranks. */
#ifndef MW_BASE_CORES_H
#define MW_BASE_CORES_H

#include "base/machine.h"

typedef struct cpu {
    int node; /* NUMA */
    int core; /* The same for the hardware threads of one core. */
    int number;
} cpu;

typedef struct share {
    int first;
    int count;
} share;

/* Lists the processors that this process may use, by node and then core. Returns their number. */
int mw_cores_list(cpu cpus[MW_MAX_CPUS]);

int mw_cores_nodes(const cpu *cpus, int count);

/* The part of such a list that is `rank`'s. A rank gets whole nodes or lies within one, and gets
 * whole cores where there are enough. Ranks share a processor only if their node has too few. */
share mw_cores_share(const cpu *cpus, int count, int rank, int ranks);

#endif
