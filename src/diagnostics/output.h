/* Writing the tools' files. Names that users chose stay plain text in all of them. */
#ifndef MW_DIAGNOSTICS_OUTPUT_H
#define MW_DIAGNOSTICS_OUTPUT_H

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

/* A JSON string, or null. Bytes that are not UTF-8 become U+FFFD. */
void mw_json_text(FILE *file, const char *text);

/* `,"key":` and such a string. */
void mw_json_field(FILE *file, const char *key, const char *text);

/* A CSV cell and a comma. A spreadsheet does not take it for a formula. */
void mw_csv_text(FILE *file, const char *text);

#endif
