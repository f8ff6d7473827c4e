/* Paths, and writing the tools' files whole or not at all. */
#ifndef MW_DIAGNOSTICS_FILES_H
#define MW_DIAGNOSTICS_FILES_H

#include <limits.h>
#include <stdio.h>

#include "megaweave/status.h"

typedef char mw_path[PATH_MAX];

/* Fails if the path is too long. */
mw_status mw_path_format(mw_path path, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The same file, wherever the process moves afterwards. */
mw_status mw_path_absolute(mw_path path, const char *given);

/* Makes the folders that lead to `path`. Whoever opens it sees a failure. */
void mw_path_make_parents(const char *path);

/* A hidden name beside `path`, which nothing else has. */
mw_status mw_path_partial(mw_path partial, const char *path);

/* Calls `write` on a new file, with a locale that writes a decimal point. */
mw_status mw_file_write(const char *path, void (*write)(FILE *file, const void *subject),
                        const void *subject);

/* The same, but `path` has the old contents or all the new ones. */
mw_status mw_file_replace(const char *path, void (*write)(FILE *file, const void *subject),
                          const void *subject);

#endif
