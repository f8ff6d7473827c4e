/* At the experts: from all ranks' records to each expert's rows and thresholds. */
#include <inttypes.h>
#include <string.h>

#include "ops/moe/listing.h"
#include "ops/moe/tasks.h"

/* Scratch has one for each rank. */
typedef struct reader {
    mw_moe_source source;
    int64_t read;
} reader;

_Static_assert(sizeof(reader) <= MOE_PLAN_BYTES, "the stage has so much scratch a rank");

static int64_t open_readers(const mw_task *task, reader *readers)
{
    int64_t rows = 0;
    for (int rank = 0; rank < mw_moe_ranks(task); rank++) {
        readers[rank] = (reader){.source = mw_moe_source_of(task, rank)};
        rows += readers[rank].source.count;
    }
    return rows;
}

/* Lists the expert's rows from `row` on, and returns their end. */
static int64_t list_expert(const mw_task *task, int64_t group, reader *readers, int64_t row)
{
    int64_t expert = mw_moe_layer_of(task)->shape.first_expert + group;
    for (int rank = 0; rank < mw_moe_ranks(task); rank++) {
        const mw_moe_source *from = &readers[rank].source;
        int64_t at = readers[rank].read;
        mw_moe_segment segment = {.row = row, .result = from->first_result + at};
        int64_t tokens = 0;
        for (; at < from->count && from->records[at].expert == expert; at++, row++)
            tokens = mw_max(tokens, mw_moe_list_row(from, from->records[at], at, row));
        readers[rank].read = at;
        segment.rows = row - segment.row;
        mw_moe_list_segment(task, group * mw_moe_ranks(task) + rank, segment, tokens);
    }
    return row;
}

static mw_status plan(const mw_task *task)
{
    reader *readers = task->scratch;
    int64_t rows = open_readers(task, readers);
    const mw_view *saved = mw_moe_view(task, MOE_SAVED);
    if (saved->data && rows > saved->rows)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "the ids route %" PRId64 " rows here, more than the forward pass saved",
                       rows);
    int64_t *bounds = mw_moe_data(task, MOE_BOUNDS);
    bounds[0] = 0;
    for (int64_t group = 0; group < mw_moe_groups(&mw_moe_layer_of(task)->shape); group++)
        bounds[group + 1] = list_expert(task, group, readers, bounds[group]);
    return MW_OK;
}

const mw_task_type mw_moe_task_plan = {
    .size = sizeof(mw_task_type), .name = "moe.plan", .run = plan};
