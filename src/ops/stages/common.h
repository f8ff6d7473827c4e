/* What the ready-made stages share. */
#ifndef MW_OPS_STAGES_COMMON_H
#define MW_OPS_STAGES_COMMON_H

#include "base/error.h"
#include "base/sizes.h"
#include "kernels/kernels.h"
#include "megaweave/stages.h"
#include "megaweave/task.h"
#include "ops/view.h"

/* Reads the spec of an operand, which must have fixed columns: `columns` of them, unless that is 0.
 */
mw_status mw_stages_operand(const mw_graph *graph, const char *use, mw_tensor tensor,
                            int64_t columns, mw_tensor_spec *spec);

/* The same for an operand of one row, which may be none. */
mw_status mw_stages_vector(const mw_graph *graph, const char *use, mw_tensor tensor,
                           int64_t columns);

/* Checks `*out`, or makes it with the rows of `like`. */
mw_status mw_stages_output(mw_graph *graph, const char *name, mw_tensor like, int64_t columns,
                           mw_tensor *out);

/* Registers `type`, and adds a stage of it. */
mw_status mw_stages_add(mw_graph *graph, const mw_task_type *type, mw_stage_spec stage);

/* Returns `out`, or makes the last error the graph's failure and returns 0. */
mw_tensor mw_stages_finish(mw_graph *graph, const char *name, mw_status status, mw_tensor out);

/* For a task: its first `count` operands. Fails unless they are floats, and the first `by_row` of
 * them have the same rows. */
mw_status mw_stages_operands(const mw_task *task, int count, int by_row, mw_view *views,
                             const mw_kernels **kernels);

#endif
