/* Room for tensors whose rows depend on other ranks. Either a task asks for what the launch really
 * needs, or the headers tell the worst case. A device cannot stop to grow, so it always does that.
 */
#ifndef MW_RUNTIME_CAPACITY_H
#define MW_RUNTIME_CAPACITY_H

#include "runtime/launch.h"

/* Lists a tensor with a capacity among the program's demands, if the headers are to tell its rows.
 */
mw_status mw_capacity_demand(mw_program *program, mw_tensor number);

/* This rank's rows for each of those demands. */
void mw_capacity_tell(const mw_launch *launch, int64_t *rows);

/* Whether the launch has room for all ranks' demands together. If not, it raises the marks. */
bool mw_capacity_fits(const mw_launch *launch, const int64_t *totals);

#endif
