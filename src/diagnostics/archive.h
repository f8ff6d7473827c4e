/* One window of a dump on its way to disk. Each launch's tensors go into a hidden folder at once,
 * and when the window ends, that folder gets its manifest and its name. */
#ifndef MW_DIAGNOSTICS_ARCHIVE_H
#define MW_DIAGNOSTICS_ARCHIVE_H

#include "diagnostics/files.h"
#include "diagnostics/pieces.h"

typedef struct mw_dumped_launch {
    mw_prepared *prepared;
    int64_t step;
    const char *outcome;
    mw_array pieces;
    int64_t file_bytes; /* 0 without a file. */
} mw_dumped_launch;

/* The first four are its owner's to set. */
typedef struct mw_archive {
    mw_path folder;
    const char *level;
    int64_t session; /* Tells the runs in one folder apart, and orders them. */
    int rank;

    mw_path partial; /* Empty until something is written. */
    mw_array launches;
    int64_t next_window;
} mw_archive;

/* Lists the launch, and writes and takes over its pieces. If they cannot be written, it is listed
 * as skipped, and the call fails. */
mw_status mw_archive_add(mw_archive *archive, mw_dumped_launch launch, mw_array *pieces);

/* Publishes the launches, or fails and leaves no file of theirs. The archive is empty afterwards.
 */
mw_status mw_archive_publish(mw_archive *archive, mw_path manifest);

#endif
