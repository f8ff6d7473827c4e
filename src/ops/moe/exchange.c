/* The CPU's tasks for what travels between ranks. */
#include <string.h>

#include "ops/moe/tasks.h"
#include "ops/moe/traffic.h"

/* Rows are gathered in scratch, so that a batch is one message on any transport. */
static mw_status send_tokens(const mw_task *task)
{
    mw_moe_parcel parcel = mw_moe_parcel_of(task);
    for (int64_t first = 0; first < parcel.count; first += parcel.batch) {
        int64_t count = mw_min(parcel.batch, parcel.count - first);
        for (int64_t i = 0; i < count; i++)
            memcpy((char *)task->scratch + i * parcel.row_bytes,
                   mw_view_row(parcel.source, parcel.tokens[first + i]), (size_t)parcel.row_bytes);
        MW_TRY(mw_moe_put_rows(task, parcel.target, parcel.first_row + first, task->scratch, count,
                               parcel.rank));
    }
    return MW_OK;
}

static mw_status send_note(const mw_task *task)
{
    const mw_view *notes = mw_moe_view(task, MOE_NOTES);
    for (int turn = 0; turn < task->ranks; turn++)
        MW_TRY(mw_task_put(task, mw_moe_layer_of(task)->tensors[MOE_NOTES],
                           (int64_t *)notes->data + task->rank * notes->stride,
                           mw_moe_data(task, MOE_NOTE), (size_t)notes->columns * sizeof(int64_t),
                           mw_moe_peer_at(task, turn), 0));
    return MW_OK;
}

/* One tile, if the expert has rows of other ranks. */
static mw_cut cut_return(const mw_task *group)
{
    const int64_t *bounds = mw_moe_table(group, MOE_BOUNDS) + group->group;
    const mw_moe_segment *segments = mw_moe_data(group, MOE_SEGMENTS);
    int64_t own = segments[group->group * group->ranks + group->rank].rows;
    return (mw_cut){own < bounds[1] - bounds[0], 1, 1, 1};
}

const mw_task_type mw_moe_task_send_note = {
    .size = sizeof(mw_task_type), .name = "moe.send_note", .run = send_note};
const mw_task_type mw_moe_task_match = {
    .size = sizeof(mw_task_type), .name = "moe.match", .run = mw_moe_match};
const mw_task_type mw_moe_task_send_records = {
    .size = sizeof(mw_task_type), .name = "moe.send_records", .run = mw_moe_send_records};
const mw_task_type mw_moe_task_send_tokens = {
    .size = sizeof(mw_task_type), .name = "moe.send_tokens", .run = send_tokens};
const mw_task_type mw_moe_task_return = {.size = sizeof(mw_task_type),
                                         .name = "moe.return",
                                         .run = mw_moe_return_results,
                                         .cut = cut_return};
