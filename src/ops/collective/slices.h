/* What the nodes that take slices share. */
#ifndef MW_OPS_COLLECTIVE_SLICES_H
#define MW_OPS_COLLECTIVE_SLICES_H

#include "megaweave/slices.h"
#include "ops/node.h"

/* Checks that this rank's slice of `count` has `own`, and makes all ranks agree on the cut. */
mw_status mw_slice_read(mw_graph *graph, int64_t count, int64_t grain, int64_t own, int64_t *first);

/* Makes `*out`, which must be 0, a gathered tensor with the rows and the bounds of `like`. */
mw_status mw_slice_output(mw_graph *graph, const char *name, mw_tensor like, int64_t columns,
                          mw_tensor *out);

/* How many pieces there are to share out. */
int32_t mw_slice_grains(int64_t count, int64_t grain);

/* Puts what a tile has written of the gathered `tensor` to the ranks that do not compute it. */
mw_status mw_slice_send(const mw_task *task, mw_tensor tensor, int64_t grains,
                        const mw_view *piece);

#endif
