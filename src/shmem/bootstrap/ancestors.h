/* The processes above this one, as /proc shows them. What cannot be read counts as absent. */
#ifndef MW_SHMEM_BOOTSTRAP_ANCESTORS_H
#define MW_SHMEM_BOOTSTRAP_ANCESTORS_H

#include <sys/types.h>

/* The nearest ancestor that runs `program`, or 0. The kernel keeps 15 characters of a name. */
pid_t mw_ancestor_running(const char *program);

/* How many ancestors in a row were started with the value that this process has for `variable`. */
int mw_ancestors_sharing(const char *variable);

/* The argument after `option` on the command line of `process`, for the caller to free, or null. */
char *mw_ancestor_option(pid_t process, const char *option);

#endif
