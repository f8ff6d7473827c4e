/* Planning memory by lifetime. Sizes come with each launch, so the plan only says which scratch
 * tensors share a slot. It adds no dependency: a tensor takes a slot only where the events already
 * put all of its uses after those of the slot's last tenant. */
#ifndef MW_GRAPH_PLANNER_H
#define MW_GRAPH_PLANNER_H

#include "graph/index.h"

/* Sets each tensor's `slot` in the indexed image. */
mw_status mw_plan_memory(const mw_index *index, mw_image_tensor *tensors);

/* Whether `next` may take the memory of `last`. */
bool mw_may_follow(const mw_index *index, mw_tensor last, mw_tensor next);

#endif
