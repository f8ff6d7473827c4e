#include "base/environment.h"

#include <locale.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "MEGAWEAVE_"
#define DEFAULT_TIMEOUT 600.0

static const char *const known[] = {
    "ENDPOINT",      "HEAP_LIMIT", "CHECK",     "CORES",
    "EXIT_STATUSES", "ISA",        "JOB",       "PROFILE",
    "RANK",          "RANKS",      "SECRET",    "SHMEM_LIBRARY",
    "SHMEM_TLS",     "TIMEOUT",    "TRANSPORT", "EXPERIMENTAL_CUDA",
};

static bool is_known(const char *name, size_t length)
{
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (strlen(known[i]) == length && strncmp(known[i], name, length) == 0)
            return true;
    return false;
}

static void warn_of_unknown(void)
{
    for (char **entry = environ; entry && *entry; entry++) {
        if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
            continue;
        const char *name = *entry + strlen(PREFIX);
        size_t length = strcspn(name, "=");
        if (!is_known(name, length))
            fprintf(stderr, "megaweave: warning: " PREFIX "%.*s is not a known variable\n",
                    (int)length, name);
    }
}

const char *mw_environment(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, warn_of_unknown);
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

mw_status mw_environment_timeout(double *seconds)
{
    const char *text = mw_environment("MEGAWEAVE_TIMEOUT");
    *seconds = DEFAULT_TIMEOUT;
    if (!text)
        return MW_OK;
    /* The host program's locale may write a decimal comma. */
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    char *end = NULL;
    *seconds = plain ? strtod_l(text, &end, plain) : strtod(text, &end);
    if (plain)
        freelocale(plain);
    if (*end || !(*seconds > 0))
        return mw_fail(MW_ERROR_ARGUMENT,
                       "MEGAWEAVE_TIMEOUT is \"%s\"; it must be a positive number of seconds",
                       text);
    return MW_OK;
}
