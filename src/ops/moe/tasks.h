/* The MoE layer's tasks on a CPU, in the order in which a token meets them. */
#ifndef MW_OPS_MOE_TASKS_H
#define MW_OPS_MOE_TASKS_H

#include "ops/moe/layer.h"

enum {
    /* Routing weights are widened so many at a time. */
    MOE_ROUTE_BATCH = 1024,
    /* The scratch that planning needs for each rank. */
    MOE_PLAN_BYTES = 128
};

/* route.c: checks the ids and sorts the slots. */
extern const mw_task_type mw_moe_task_route;
int64_t mw_moe_read_id(const mw_view *ids, int64_t slot);

/* exchange.c: works out from all ranks' notes where everything goes, and sends it. */
extern const mw_task_type mw_moe_task_send_note;
extern const mw_task_type mw_moe_task_match;
extern const mw_task_type mw_moe_task_send_records;
extern const mw_task_type mw_moe_task_send_tokens;
extern const mw_task_type mw_moe_task_return;

/* plan.c: lists each local expert's rows. Linear nodes then multiply them. */
extern const mw_task_type mw_moe_task_plan;

/* combine.c: sums each token's results in slot order. */
extern const mw_task_type mw_moe_task_combine;

#endif
