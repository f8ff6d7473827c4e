/* Ranks that all compute the same tokens, each with a slice of every weight's outputs.
 *
 * A tile puts its columns of a result to all ranks, so no sum is split, and the bits are those of
 * one rank. All ranks need the same inputs, nodes and instruction set. The linear, experts and
 * embedding nodes take slices. Their result is then a new, gathered tensor of float32, which must
 * be copied to become an output. The rules of nodes.h hold. */
#ifndef MEGAWEAVE_SLICES_H
#define MEGAWEAVE_SLICES_H

#include <stdint.h>

#include "megaweave/graph.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    MW_SLICE_GRAIN = 16 /* Of a weight's outputs: a cache line of results. */
};

typedef struct mw_slice {
    int64_t first, count;
} mw_slice;

/* A rank's share of `count`, in whole grains, of which the last takes the rest too. It is never
 * empty: with too few grains, several ranks have the same one. Bad arguments give an empty one. */
MW_API mw_slice mw_slice_of(int64_t count, int64_t grain, int rank, int ranks);

/* All `columns`, of which `in`, in float32, has this rank's slice by `grain`. */
MW_API mw_tensor mw_graph_all_gather(mw_graph *graph, const char *name, mw_tensor in,
                                     int64_t columns, int64_t grain);

/* A copy of some columns of `in`, which is float32. */
MW_API mw_tensor mw_graph_columns(mw_graph *graph, const char *name, mw_tensor in,
                                  const mw_slice *columns);

#ifdef __cplusplus
}
#endif
#endif
