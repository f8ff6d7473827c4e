/* What every node is built with. */
#ifndef MW_OPS_NODE_H
#define MW_OPS_NODE_H

#include "base/structs.h"
#include "megaweave/task.h"
#include "ops/checks.h"
#include "ops/view.h"

/* For building. */

mw_tensor mw_node_tensor(mw_graph *graph, const char *name, mw_tensor_spec spec);

/* A tensor with the rows of `like`. */
static inline mw_tensor_spec mw_like(mw_tensor like, mw_role role, mw_dtype dtype, int64_t columns)
{
    return (mw_tensor_spec){.role = role, .dtype = dtype, .columns = columns, .like = like};
}

static inline mw_tensor_spec mw_matrix(mw_role role, int64_t rows, int64_t columns)
{
    return (mw_tensor_spec){.role = role, .dtype = MW_ANY_DTYPE, .rows = rows, .columns = columns};
}

static inline mw_tensor_spec mw_optional(mw_tensor_spec spec)
{
    spec.optional = true;
    return spec;
}

/* Floats at any address, as many as every CPU takes at once. */
typedef float mw_four __attribute__((vector_size(16), aligned(4), may_alias));

enum {
    /* Scratch for rows of this width can be sized without a check. */
    MW_MAX_COLUMNS = 1 << 30
};

/* Reads the spec of an operand with fixed columns: `columns` of them, unless that is 0. It must
 * have these MW_EXPECT_ traits. */
mw_status mw_node_operand(mw_graph *graph, const char *use, mw_tensor tensor, int64_t columns,
                          unsigned traits, mw_tensor_spec *spec);

/* Checks an operand, or none, with the rows of `like`. It is dense unless `dtype` is MW_ANY_DTYPE,
 * which stands for any float. */
mw_status mw_node_rows(mw_graph *graph, const char *use, mw_tensor tensor, mw_tensor like,
                       mw_dtype dtype, int64_t columns);

/* Checks a float operand, or none, of one row for each of `experts`, or of one row. */
mw_status mw_node_vector(mw_graph *graph, const char *use, mw_tensor tensor, int64_t experts,
                         int64_t columns);

/* Fails if a launch may lack the tensor. */
mw_status mw_node_required(mw_graph *graph, mw_tensor tensor);

/* Checks `*out` as mw_node_rows does, or makes it with the rows and the cut of `like`. */
mw_status mw_node_output(mw_graph *graph, const char *name, mw_tensor like, mw_dtype dtype,
                         int64_t columns, mw_tensor *out);

/* Registers `type`, and adds a stage of it. */
mw_stage mw_node_stage(mw_graph *graph, const mw_task_type *type, mw_stage_spec stage);

/* Returns `out`, or makes the last error the graph's failure and returns 0. */
mw_tensor mw_node_finish(mw_graph *graph, const char *name, mw_status status, mw_tensor out);

/* An access of which a tile has its rows. */
static inline mw_access mw_by_rows(mw_tensor tensor, mw_access_mode mode)
{
    return (mw_access){.tensor = tensor, .mode = mode, .row_axis = MW_AXIS_ROWS};
}

static inline mw_access mw_whole(mw_tensor tensor)
{
    return (mw_access){.tensor = tensor, .span = MW_ALL};
}

/* For tasks. */

enum {
    MW_MAX_CONDITIONS = 8
};

/* A stage runs if any of these tensors is there, or if there are none; but not if `unless` has
 * memory. So a backward pass computes only the gradients that the call has a place for. */
typedef struct mw_condition {
    mw_tensor any[MW_MAX_CONDITIONS];
    mw_tensor unless;
} mw_condition;

bool mw_condition_holds(const mw_task *task, const mw_condition *condition);

/* The operand of an access with `rows` rows. Fails if it has others, or lies outside its tensor, as
 * it can where the cuts differ or the caller gave the bounds. An absent one has null data. */
mw_status mw_node_piece(const mw_task *task, int access, mw_tensor tensor, int64_t rows,
                        mw_view *piece);

#endif
