/* Checking an image before it runs. The checks read only the image, and share no code with the
 * derivation of events, so they also guard against the compiler. Errors name the stages. */
#ifndef MW_GRAPH_VERIFY_H
#define MW_GRAPH_VERIFY_H

#include "graph/index.h"

/* The stages together: every threshold can be reached, here and across ranks, there is no cycle,
 * and the events order all groups that touch one part, unless both only read, and all tensors that
 * share memory. */
mw_status mw_verify_order(const mw_index *index);

/* That, and first each stage alone: its tiles lie inside their tensors and do not collide, its
 * tables have the right shapes, and what it reads has been written. */
mw_status mw_verify(const mw_index *index);

#endif
