#include "base/cores.h"

#include <dirent.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CPU_FOLDER "/sys/devices/system/cpu/cpu%d"

static int node_of(int number)
{
    char path[64];
    snprintf(path, sizeof path, CPU_FOLDER, number);
    DIR *folder = opendir(path);
    if (!folder)
        return 0;
    int node = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        if (strncmp(entry->d_name, "node", 4) == 0)
            node = (int)strtol(entry->d_name + 4, NULL, 10);
    closedir(folder);
    return node;
}

/* A core goes by the number of its first hardware thread. */
static int core_of(int number)
{
    char text[96];
    snprintf(text, sizeof text, CPU_FOLDER "/topology/thread_siblings_list", number);
    FILE *file = fopen(text, "re");
    if (!file)
        return number;
    int core = fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : number;
    fclose(file);
    return core;
}

static int compare(const void *left, const void *right)
{
    const cpu *a = left;
    const cpu *b = right;
    if (a->node != b->node)
        return a->node - b->node;
    return a->core != b->core ? a->core - b->core : a->number - b->number;
}

int mw_cores_list(cpu cpus[MW_MAX_CPUS])
{
    cpu_set_t mask[MW_MAX_CPUS / CPU_SETSIZE];
    if (sched_getaffinity(0, sizeof mask, mask))
        return 0;
    int count = 0;
    for (int number = 0; number < MW_MAX_CPUS; number++)
        if (CPU_ISSET_S(number, sizeof mask, mask))
            cpus[count++] = (cpu){node_of(number), core_of(number), number};
    qsort(cpus, (size_t)count, sizeof *cpus, compare);
    return count;
}

typedef enum unit {
    NODE,
    CORE,
    THREAD
} unit;

static bool begins(const cpu *cpus, share within, int index, unit u)
{
    return index == within.first || u == THREAD || cpus[index].node != cpus[index - 1].node ||
           (u == CORE && cpus[index].core != cpus[index - 1].core);
}

static int count_units(const cpu *cpus, share within, unit u)
{
    int units = 0;
    for (int index = within.first; index < within.first + within.count; index++)
        units += begins(cpus, within, index, u);
    return units;
}

/* The `part`th of `parts` runs of whole units. It has at least one. */
static share split(const cpu *cpus, share within, unit u, int part, int parts)
{
    int units = count_units(cpus, within, u);
    int low = part * units / parts;
    int high = (part + 1) * units / parts;
    share result = {0};
    for (int index = within.first, seen = -1; index < within.first + within.count; index++) {
        seen += begins(cpus, within, index, u);
        if ((seen == low || (seen > low && seen < high)) && result.count++ == 0)
            result.first = index;
    }
    return result;
}

share mw_cores_share(const cpu *cpus, int count, int rank, int ranks)
{
    share all = {0, count};
    int nodes = count_units(cpus, all, NODE);
    if (ranks <= nodes)
        return split(cpus, all, NODE, rank, ranks);
    /* Each node takes one rank, and the rest go where the other processors are. */
    for (int index = 0, first_rank = 0; index < nodes; index++) {
        share node = split(cpus, all, NODE, index, nodes);
        int spare_so_far = node.first + node.count - (index + 1);
        int end = count > nodes ? index + 1 + (ranks - nodes) * spare_so_far / (count - nodes)
                                : (index + 1) * ranks / nodes;
        if (rank < end) {
            int here = end - first_rank;
            unit u = here <= count_units(cpus, node, CORE) ? CORE : THREAD;
            return split(cpus, node, u, rank - first_rank, here);
        }
        first_rank = end;
    }
    return all;
}

int mw_cores_nodes(const cpu *cpus, int count)
{
    return count_units(cpus, (share){0, count}, NODE);
}
