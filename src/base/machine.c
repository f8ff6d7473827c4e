#include "base/machine.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/environment.h"
#include "base/sizes.h"

enum {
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

/* Whether `name` is in a list that commas separate and a colon ends. */
static bool is_listed(const char *list, const char *name)
{
    for (size_t length = 0;; list += length + 1) {
        length = strcspn(list, ",:");
        if (length == strlen(name) && strncmp(list, name, length) == 0)
            return true;
        if (list[length] != ',')
            return false;
    }
}

/* The least `limit` of the process's cgroup and its ancestors: those of a version 1 `controller`,
 * or with "" those of version 2. */
static int64_t least_over_cgroups(const char *controller, int64_t (*limit)(const char *folder))
{
    char folder[LINE_BYTES + 32];
    size_t root = (size_t)snprintf(folder, sizeof folder, "/sys/fs/cgroup%s%s",
                                   *controller ? "/" : "", controller);
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (file) {
        /* A line reads "number:controllers:path". */
        for (char line[LINE_BYTES]; fgets(line, sizeof line, file);) {
            const char *list = strchr(line, ':');
            const char *path = list ? strstr(list + 1, ":/") : NULL;
            if (path && is_listed(list + 1, controller))
                snprintf(folder + root, sizeof folder - root, "%.*s", (int)strcspn(path + 1, "\n"),
                         path + 1);
        }
        fclose(file);
    }
    int64_t least = limit(folder);
    while (strlen(folder) > root) {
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

static int64_t legacy_cgroup_cores(const char *folder)
{
    return quota_cores(read_number(folder, "cpu.cfs_quota_us", "", 0),
                       read_number(folder, "cpu.cfs_period_us", "", 0));
}

int mw_machine_cores(void)
{
    cpu_set_t mask[MW_MAX_CPUS / CPU_SETSIZE];
    int64_t cores = sched_getaffinity(0, sizeof mask, mask) ? 1 : CPU_COUNT_S(sizeof mask, mask);
    const char *text = mw_environment("MEGAWEAVE_CORES");
    int64_t granted = text ? strtoll(text, NULL, 10) : 0;
    cores = granted > 0 ? mw_min(cores, granted) : cores;
    cores = mw_min(cores, least_over_cgroups("", cgroup_cores));
    return (int)mw_max(1, mw_min(cores, least_over_cgroups("cpu", legacy_cgroup_cores)));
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

static int64_t legacy_cgroup_bytes(const char *folder)
{
    return room_under(folder, read_number(folder, "memory.limit_in_bytes", "", 0), "total_rss ",
                      "total_shmem ");
}

int64_t mw_machine_free_bytes(void)
{
    int64_t available = read_number("/proc", "meminfo", "MemAvailable:", 0);
    int64_t swap = mw_max(0, read_number("/proc", "meminfo", "SwapFree:", 0));
    int64_t bytes = available < 0 ? INT64_MAX : mw_times(available + swap, 1024);
    return mw_min(bytes, mw_min(least_over_cgroups("", cgroup_bytes),
                                least_over_cgroups("memory", legacy_cgroup_bytes)));
}
