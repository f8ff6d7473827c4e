/* The MoE layer's tasks, in the order in which a token meets them. */
#ifndef MW_OPS_MOE_TASKS_H
#define MW_OPS_MOE_TASKS_H

#include "ops/moe/layer.h"

enum {
    /* Tokens travel in puts of about this size, each with a signal. Raising it saves messages, and
     * delays the first expert that needs them. */
    MOE_SEND_BYTES = 128 << 10,
    /* Routing weights are widened so many at a time. */
    MOE_ROUTE_BATCH = 1024
};

/* route.c: checks the ids and sorts the slots. */
extern const mw_task_type mw_moe_task_route;

/* exchange.c: works out from all ranks' notes where everything goes, and sends it. */
extern const mw_task_type mw_moe_task_match;
extern const mw_task_type mw_moe_task_send_records;
extern const mw_task_type mw_moe_task_send_tokens;
extern const mw_task_type mw_moe_task_return;

/* plan.c: lists each local expert's rows, and cuts its work into tiles. */
extern const mw_task_type mw_moe_task_plan;

/* products.c */
extern const mw_task_type mw_moe_task_gate_up;
extern const mw_task_type mw_moe_task_product;

/* gradients.c */
extern const mw_task_type mw_moe_task_back_activation;
extern const mw_task_type mw_moe_task_parameter_gradient;

/* combine.c: sums each token's results in slot order. */
extern const mw_task_type mw_moe_task_combine;

/* Scratch for the tasks of products.c. */
int64_t mw_moe_product_scratch(const mw_moe_shape *shape, const mw_kernels *kernels,
                               mw_moe_job job);

/* Whether this rank's experts read x in this launch. */
static inline bool mw_moe_needs_x(const mw_task *task)
{
    unsigned wanted = mw_moe_settings_of(task)->wanted;
    return !mw_moe_layer_of(task)->is_backward || wanted & MW_MOE_WANT_GATE_UP ||
           (!mw_moe_data(task, MOE_SAVED) && wanted & ~(unsigned)MW_MOE_WANT_DOWN_BIAS);
}

/* Whether the slots' results, or their scores, go home in this launch. */
static inline bool mw_moe_has_results(const mw_task *task)
{
    return !mw_moe_layer_of(task)->is_backward || mw_moe_settings_of(task)->wanted & MW_MOE_WANT_X;
}

static inline bool mw_moe_has_scores(const mw_task *task)
{
    return mw_moe_settings_of(task)->wanted & MW_MOE_WANT_ROUTING_WEIGHTS;
}

/* The rows of `port` from `row` and `column` on. MOE_X_ROWS and MOE_DY_ROWS stand for the tokens
 * whose addresses they hold. */
static inline mw_rows mw_moe_rows(const mw_task *task, mw_moe_port port, int64_t row,
                                  int64_t column)
{
    const mw_view *view = mw_moe_view(task, port);
    if (port == MOE_X_ROWS || port == MOE_DY_ROWS)
        return (mw_rows){.table = (const void *const *)view->data + row,
                         .first = column,
                         .dtype = mw_moe_view(task, MOE_X)->dtype};
    return (mw_rows){.base = mw_view_row(view, row), .stride = view->stride, .first = column};
}

/* Gate and up values `first` to `first + count` of a row of W1's outputs, which has `half` of each.
 */
static inline mw_gated mw_moe_gated(const mw_moe_shape *shape, float *row, int64_t half,
                                    int64_t first, int64_t count)
{
    if (shape->pre == shape->intermediate)
        return (mw_gated){.up = row + first, .step = 1, .count = count};
    if (shape->interleaved)
        return (mw_gated){row + 2 * first, row + 2 * first + 1, 2, count};
    return (mw_gated){row + first, row + half + first, 1, count};
}

#endif
