/* The pool of memory for values that outlive their launch. Call these under the workspace's lock.
 */
#ifndef MW_RUNTIME_SAVED_H
#define MW_RUNTIME_SAVED_H

#include "runtime/workspace.h"

/* It lies at the start of its own pages, and the tensors follow it. */
struct mw_saved {
    mw_pages pages;
    mw_saved *next;
    mw_workspace *workspace;
    uint64_t program; /* The serial number of the program that made it. */
    int64_t launch, tag;
    bool is_bare; /* It holds no values, and is pooled apart so as not to waste a large block. */
    int count;
    mw_argument tensors[];
};

/* A handle with `bytes` in all, its header included. */
mw_status mw_saved_acquire(mw_workspace *workspace, int64_t bytes, bool is_bare, mw_saved **saved);

/* Unmaps all that is not in use. */
void mw_saved_drain(mw_workspace *workspace);

#endif
