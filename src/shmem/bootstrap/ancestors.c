#include "shmem/bootstrap/ancestors.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Process 0 is this one. Its own id may come from another namespace than /proc does. */
static FILE *open_entry(pid_t process, const char *entry)
{
    char path[64];
    if (process)
        snprintf(path, sizeof path, "/proc/%d/%s", (int)process, entry);
    else
        snprintf(path, sizeof path, "/proc/self/%s", entry);
    return fopen(path, "re");
}

/* Of the records that `end` ends, finds the first that begins with `key`. Returns the one `offset`
 * after it, for the caller to free, or null. */
static char *find_record(pid_t process, const char *entry, char end, const char *key, int offset)
{
    FILE *file = open_entry(process, entry);
    if (!file)
        return NULL;
    char *record = NULL;
    size_t capacity = 0;
    bool found = false;
    while (offset >= 0 && getdelim(&record, &capacity, end, file) > 0) {
        found = found || strncmp(record, key, strlen(key)) == 0;
        offset -= found;
    }
    fclose(file);
    if (offset < 0)
        return record;
    free(record);
    return NULL;
}

static pid_t parent_of(pid_t process)
{
    static const char key[] = "PPid:";
    char *line = find_record(process, "status", '\n', key, 0);
    pid_t parent = line ? (pid_t)strtol(line + strlen(key), NULL, 10) : 0;
    free(line);
    return parent;
}

pid_t mw_ancestor_running(const char *program)
{
    for (pid_t process = parent_of(0); process; process = parent_of(process)) {
        char *name = find_record(process, "comm", '\n', program, 0);
        bool runs = name != NULL;
        free(name);
        if (runs)
            return process;
    }
    return 0;
}

int mw_ancestors_sharing(const char *variable)
{
    const char *own = getenv(variable);
    char key[64];
    int length = snprintf(key, sizeof key, "%s=", variable);
    int count = 0;
    for (pid_t process = parent_of(0); own && process; process = parent_of(process), count++) {
        char *setting = find_record(process, "environ", '\0', key, 0);
        bool shares = setting && strcmp(setting + length, own) == 0;
        free(setting);
        if (!shares)
            break;
    }
    return count;
}

char *mw_ancestor_option(pid_t process, const char *option)
{
    return find_record(process, "cmdline", '\0', option, 1);
}
