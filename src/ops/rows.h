/* Stages that work row by row, with a group for each part of their first operand. */
#ifndef MW_OPS_ROWS_H
#define MW_OPS_ROWS_H

#include "kernels/kernels.h"
#include "ops/node.h"

enum {
    ROWS_IN,
    ROWS_OUT,
    ROWS_OPERANDS = 4
};

/* Such a stage's parameters begin with it. The first `by_row` operands have the same rows, and the
 * others are read whole. */
typedef struct mw_rows_params {
    mw_tensor tensors[ROWS_OPERANDS];
    int32_t by_row;
    int32_t columns;
} mw_rows_params;

/* Makes the output if there is none. A task's scratch holds three rows in fp32. */
mw_status mw_rows_add(mw_graph *graph, const char *name, const mw_task_type *type,
                      mw_rows_params *params, size_t params_bytes);

/* The `cut` of its task type. */
mw_cut mw_rows_cut(const mw_task *group);

mw_status mw_rows_operands(const mw_task *task, mw_view views[ROWS_OPERANDS],
                           const mw_kernels **kernels);

/* Widens a row, unless the operand is absent. */
static inline void mw_rows_load(const mw_kernels *kernels, const mw_view *view, int64_t row,
                                float *values)
{
    if (view->data)
        kernels->convert(mw_view_row(view, row), view->dtype, view->columns, values, MW_FLOAT32);
}

static inline void mw_rows_store(const mw_kernels *kernels, const float *values,
                                 const mw_view *view, int64_t row)
{
    kernels->convert(values, MW_FLOAT32, view->columns, mw_view_row(view, row), view->dtype);
}

#endif
