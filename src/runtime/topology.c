/* What a program that starts its own ranks needs to place them. */
#include "base/cores.h"
#include "megaweave/launch.h"

int mw_numa_nodes(void)
{
    cpu cpus[MW_MAX_CPUS];
    return mw_cores_nodes(cpus, mw_cores_list(cpus));
}

int mw_cpus_of_rank(int rank, int ranks, int *numbers, int capacity)
{
    cpu cpus[MW_MAX_CPUS];
    int count = mw_cores_list(cpus);
    if (rank < 0 || rank >= ranks || !count)
        return 0;
    share own = mw_cores_share(cpus, count, rank, ranks);
    for (int i = 0; numbers && i < own.count && i < capacity; i++)
        numbers[i] = cpus[own.first + i].number;
    return own.count;
}
