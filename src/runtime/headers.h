/* The headers by which ranks keep step. Call these under the workspace's lock. */
#ifndef MW_RUNTIME_HEADERS_H
#define MW_RUNTIME_HEADERS_H

#include "runtime/launch.h"

/* What a refusal calls the step that it stands in for. */
#define MW_REFUSED_CALL "launch"

enum {
    MW_MAX_TERMS_BYTES = 600
};

/* The runtime's own task type of that name, or null. */
const mw_task_type *mw_headers_task(const char *name);

/* Exchanges and compares the headers of `launch` without running it. The outcome is then
 * MW_LACKS_ROOM, on all ranks alike, unless there is room for the program's demands. */
mw_status mw_headers_exchange(mw_launch *launch);

/* For a launch that has just ended: a number that it has on all its ranks, and that no other launch
 * of any group has. 0 on one rank, and after a failure. */
uint64_t mw_headers_identity(const mw_launch *launch);

/* Sends `reason` in place of a header, and waits for the others' so as to stay in step. Unless it
 * fails, it keeps the thread's last error. `cancel` may be null. */
mw_status mw_headers_refuse(mw_workspace *workspace, const char *reason, const mw_cancel *cancel);

#endif
