/* The library's environment variables. */
#ifndef MW_BASE_ENVIRONMENT_H
#define MW_BASE_ENVIRONMENT_H

#include "megaweave/status.h"

/* The value of `name`, or null if it is unset or empty. The first call warns on stderr of each
 * MEGAWEAVE_ variable that is not known, since it is probably misspelt. */
const char *mw_environment(const char *name);

/* MEGAWEAVE_TIMEOUT in seconds, or its default. */
mw_status mw_environment_timeout(double *seconds);

#endif
