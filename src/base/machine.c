#include "base/machine.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

enum {
    MOST_CORES = 8192,
    LINE_BYTES = 512
};

/* Reads the number at `place`, counted from 0, after `key` on the first line that begins with it.
 * Yields -1 if there is none, as for a limit of "max". */
static int64_t read_number(const char *folder, const char *name, const char *key, int place)
{
    char text[2 * LINE_BYTES];
    snprintf(text, sizeof text, "%s/%s", folder, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return -1;
    int64_t number = -1;
    while (fgets(text, sizeof text, file)) {
        if (strncmp(text, key, strlen(key)) != 0)
            continue;
        char *end = text + strlen(key);
        for (int i = 0; i <= place; i++) {
            char *start = end;
            number = strtoll(start, &end, 10);
            if (end == start)
                number = -1;
        }
        break;
    }
    fclose(file);
    return number;
}

/* The least `limit` of the process's version 2 cgroup and its ancestors. */
static int64_t least_over_cgroups(int64_t (*limit)(const char *folder))
{
    static const char root[] = "/sys/fs/cgroup";
    char folder[LINE_BYTES + sizeof root];
    snprintf(folder, sizeof folder, "%s", root);
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (file) {
        char line[LINE_BYTES];
        while (fgets(line, sizeof line, file))
            if (strncmp(line, "0::/", 4) == 0)
                snprintf(folder, sizeof folder, "%s%.*s", root, (int)strcspn(line + 3, "\n"),
                         line + 3);
        fclose(file);
    }
    int64_t least = limit(folder);
    while (strlen(folder) >= sizeof root) {
        *strrchr(folder, '/') = '\0';
        least = mw_min(least, limit(folder));
    }
    return least;
}

static int64_t quota_cores(int64_t quota, int64_t period)
{
    return quota > 0 && period > 0 ? mw_divide_up(quota, period) : INT_MAX;
}

static int64_t cgroup_cores(const char *folder)
{
    return quota_cores(read_number(folder, "cpu.max", "", 0),
                       read_number(folder, "cpu.max", "", 1));
}

int mw_machine_cores(void)
{
    cpu_set_t mask[MOST_CORES / CPU_SETSIZE];
    int64_t cores = sched_getaffinity(0, sizeof mask, mask) ? 1 : CPU_COUNT_S(sizeof mask, mask);
    const char *legacy = "/sys/fs/cgroup/cpu";
    cores = mw_min(cores, quota_cores(read_number(legacy, "cpu.cfs_quota_us", "", 0),
                                      read_number(legacy, "cpu.cfs_period_us", "", 0)));
    return (int)mw_max(1, mw_min(cores, least_over_cgroups(cgroup_cores)));
}

/* Cached files do not count as held, since the kernel drops them on demand. */
static int64_t room_under(const char *folder, int64_t limit, const char *private_key,
                          const char *shared_key)
{
    if (limit < 0)
        return INT64_MAX;
    int64_t held = mw_max(0, read_number(folder, "memory.stat", private_key, 0)) +
                   mw_max(0, read_number(folder, "memory.stat", shared_key, 0));
    return mw_max(0, limit - held);
}

static int64_t cgroup_bytes(const char *folder)
{
    return room_under(folder, read_number(folder, "memory.max", "", 0), "anon ", "shmem ");
}

int64_t mw_machine_free_bytes(void)
{
    int64_t available = read_number("/proc", "meminfo", "MemAvailable:", 0);
    int64_t swap = mw_max(0, read_number("/proc", "meminfo", "SwapFree:", 0));
    int64_t bytes = available < 0 ? INT64_MAX : mw_times(available + swap, 1024);
    const char *legacy = "/sys/fs/cgroup/memory";
    bytes = mw_min(bytes, room_under(legacy, read_number(legacy, "memory.limit_in_bytes", "", 0),
                                     "total_rss ", "total_shmem "));
    return mw_min(bytes, least_over_cgroups(cgroup_bytes));
}
