/* At home: from ids to slots sorted by expert, and to the list of tokens that each rank needs. */
#include <string.h>

#include "ops/moe/listing.h"
#include "ops/moe/tasks.h"

int64_t mw_moe_read_id(const mw_view *ids, int64_t slot)
{
    if (ids->dtype == MW_INT64) {
        int64_t id = 0;
        memcpy(&id, (const char *)ids->data + slot * 8, sizeof id);
        return id;
    }
    int32_t id = 0;
    memcpy(&id, (const char *)ids->data + slot * 4, sizeof id);
    return id;
}

/* Leaves each slot's id in `positions`, and each expert's first position in `next`. */
static mw_status count_slots(const mw_task *task, int64_t *next)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    /* Copies, which the stores below cannot change. All workers wait for these loops. */
    const mw_view ids = *mw_moe_view(task, MOE_IDS);
    const int64_t slots = ids.rows * shape->top_k;
    const int64_t experts = shape->experts;
    int64_t *positions = mw_moe_data(task, MOE_POSITIONS);
    memset(next, 0, (size_t)(experts + 1) * sizeof *next);
    for (int64_t slot = 0; slot < slots; slot++) {
        int64_t id = positions[slot] = mw_moe_read_id(&ids, slot);
        if (id < -1 || id >= experts)
            return mw_moe_fail_id(shape, slot, id);
        next[id + 1] += id >= 0;
    }
    for (int64_t expert = 0; expert < experts; expert++)
        next[expert + 1] += next[expert];
    return MW_OK;
}

static void sort_slots(const mw_task *task, const mw_kernels *kernels, int64_t *next,
                       float *weights)
{
    const mw_view routing = *mw_moe_view(task, MOE_ROUTING);
    int64_t *positions = mw_moe_data(task, MOE_POSITIONS);
    mw_moe_record *records = mw_moe_data(task, MOE_RECORDS);
    int64_t slots = routing.rows * routing.columns;
    for (int64_t token = 0, slot = 0; token < routing.rows; token++) {
        for (int64_t k = 0; k < routing.columns; k++, slot++) {
            if (slot % MOE_ROUTE_BATCH == 0)
                kernels->convert((const char *)routing.data + slot * mw_float_size(routing.dtype),
                                 routing.dtype, mw_min(MOE_ROUTE_BATCH, slots - slot), weights,
                                 MW_FLOAT32);
            int64_t id = positions[slot];
            if (id < 0)
                continue;
            int64_t position = positions[slot] = next[id]++;
            records[position] =
                (mw_moe_record){token, (int32_t)id, weights[slot % MOE_ROUTE_BATCH]};
        }
    }
}

/* A token travels to a rank once, in the order of the first expert that needs it there. So an
 * expert can start as soon as some first part of the tokens has arrived. */
static void list_tokens(const mw_task *task)
{
    const int64_t *starts = mw_moe_data(task, MOE_STARTS);
    mw_moe_record *records = mw_moe_data(task, MOE_RECORDS);
    int64_t *sent = mw_moe_data(task, MOE_SENT_TOKENS);
    int64_t *last_sent = mw_moe_data(task, MOE_LAST_SENT);
    for (int64_t token = 0; token < mw_moe_view(task, MOE_IDS)->rows; token++)
        last_sent[token] = -1;
    for (int rank = 0; rank < mw_moe_ranks(task); rank++) {
        int64_t first = starts[rank];
        int64_t end = rank == mw_moe_rank(task) ? first : starts[rank + 1];
        int64_t tokens = 0;
        for (int64_t position = first; position < end; position++) {
            int64_t token = records[position].token;
            if (last_sent[token] < first) {
                last_sent[token] = first + tokens++;
                sent[last_sent[token]] = token;
            }
            records[position].token = last_sent[token] - first;
        }
        mw_moe_write_note(task, rank, tokens);
    }
}

static mw_status route(const mw_task *task)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    float *weights = task->scratch;
    int64_t *next = (int64_t *)(weights + MOE_ROUTE_BATCH);
    int64_t *starts = mw_moe_data(task, MOE_STARTS);
    MW_TRY(count_slots(task, next));
    for (int rank = 0; rank <= mw_moe_ranks(task); rank++)
        starts[rank] = next[mw_moe_first_expert(shape->experts, mw_moe_ranks(task), rank)];
    const mw_kernels *kernels = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    sort_slots(task, kernels, next, weights);
    if (mw_moe_ranks(task) > 1)
        list_tokens(task);
    return MW_OK;
}

const mw_task_type mw_moe_task_route = {
    .size = sizeof(mw_task_type), .name = "moe.route", .run = route};
