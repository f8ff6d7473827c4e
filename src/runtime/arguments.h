/* The caller's tensors: those that are bound for good, and those of one call. */
#ifndef MW_RUNTIME_ARGUMENTS_H
#define MW_RUNTIME_ARGUMENTS_H

#include "runtime/launch.h"

/* An argument as the program keeps it. A weight's is checked, and has its strides filled in. */
typedef struct mw_held {
    mw_view view; /* Its dtype is MW_ANY_DTYPE if there is no argument. */
    mw_weight weight;
    bool accumulate;
} mw_held;

/* What a program keeps for each tensor. */
typedef struct mw_port {
    const mw_held *current; /* One of these two. */
    int64_t bytes, offset;  /* Of its slot in the current launch, if it is the first tenant. */
    int32_t demand;         /* 1 more than its index among the program's demands, or 0. */
    mw_held bound, given;
} mw_port;

/* Gives each view its argument, or MW_ANY_DTYPE for none. Only weights are checked yet. */
mw_status mw_arguments_read(const mw_launch *launch, const mw_call *call, bool reserving);

/* Checks a view against its tensor, of which the graph gives `rows` or -1, and fills it in. */
mw_status mw_argument_shape(const mw_launch *launch, mw_tensor number, int64_t rows,
                            bool reserving);

/* Checks the shaped views against what the nodes expect. */
mw_status mw_arguments_check(const mw_launch *launch);

static inline int64_t mw_view_bytes(const mw_view *view)
{
    return mw_times(mw_times(view->rows, view->stride), (int64_t)mw_dtype_size(view->dtype));
}

#endif
