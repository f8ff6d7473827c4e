/* Giving back memory that has long gone unused, or whose program is gone. A GPU's stays, since a
 * captured CUDA graph may hold its addresses. Call these under the workspace's lock, unless noted.
 */
#ifndef MW_RUNTIME_SHRINK_H
#define MW_RUNTIME_SHRINK_H

#include "runtime/binding.h"

/* After a call that has succeeded: notes what it needed, and cuts private memory and marks. */
void mw_shrink_after(const mw_launch *launch, const mw_needs *needs);

/* After a reservation that has succeeded. Its `needs`, and `saved` if any, stay until a trim. */
void mw_shrink_spare(const mw_launch *launch, const mw_needs *needs, mw_saved *saved);

/* The size that the symmetric block should have for a launch that needs `bytes`, on all ranks. */
int64_t mw_shrink_symmetric_bytes(const mw_workspace *workspace, int64_t bytes);

/* Without the lock, for a program that ends: frees what it needed the most of. It waits for no
 * call, since the calls of a busy workspace will do that in time. */
void mw_shrink_without(const mw_program *program);

#endif
