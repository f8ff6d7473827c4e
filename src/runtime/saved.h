/* The pool of memory for values that outlive their launch. Call these under the workspace's lock.
 */
#ifndef MW_RUNTIME_SAVED_H
#define MW_RUNTIME_SAVED_H

#include "runtime/workspace.h"

struct mw_saved {
    mw_pages pages; /* The values, in the back end's memory. */
    mw_saved *next;
    mw_workspace *workspace;
    uint64_t program; /* The serial number of the program that made it. */
    int64_t launch, tag;
    mw_demand demand;
    int64_t bytes; /* What its launch needed. */
    int count, room;
    mw_argument tensors[];
};

/* A handle with room for so many tensors, and for `bytes` of their values. */
mw_status mw_saved_acquire(mw_workspace *workspace, int64_t bytes, int tensors, mw_saved **saved);

/* Cuts or frees the pooled blocks that have long gone unused, and those that the program with the
 * serial number `gone`, if not 0, needed the most of. */
void mw_saved_shrink(mw_workspace *workspace, uint64_t gone);

/* Frees all that is not in use. */
void mw_saved_drain(mw_workspace *workspace);

#endif
