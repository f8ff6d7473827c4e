/* The entries that routing and planning write, on any back end. Each walks the slots in its own
 * way. */
#ifndef MW_OPS_MOE_LISTING_H
#define MW_OPS_MOE_LISTING_H

#include "ops/moe/layer.h"

/* Notes what this rank sends to `rank`. */
MW_SHARED void mw_moe_write_note(const mw_task *task, int rank, int64_t tokens)
{
    const int64_t *starts = mw_moe_table(task, MOE_STARTS);
    int64_t *note = mw_moe_table(task, MOE_NOTE);
    note[mw_moe_note_at(MOE_NOTE_TOKENS, mw_moe_ranks(task), rank)] = tokens;
    note[mw_moe_note_at(MOE_NOTE_SLOTS, mw_moe_ranks(task), rank)] =
        starts[rank + 1] - starts[rank];
    if (rank == mw_moe_rank(task))
        note[mw_moe_note_at(MOE_NOTE_NEEDS_X, mw_moe_ranks(task), 0)] = mw_moe_needs_x(task);
}

/* The records that one rank has for this one, which are sorted by expert, and where their rows are
 * listed. */
typedef struct mw_moe_source {
    const mw_moe_record *records;
    int64_t count;
    int64_t first_token, first_result;
    const mw_view *x, *dy;
    const void **x_rows, **dy_rows;
    float *weights;
    int64_t *own_rows; /* Null for another rank. */
} mw_moe_source;

MW_SHARED mw_moe_source mw_moe_source_of(const mw_task *task, int rank)
{
    bool is_home = rank == mw_moe_rank(task);
    const int64_t *starts = mw_moe_table(task, MOE_STARTS) + rank;
    const mw_moe_peer *peers = (const mw_moe_peer *)mw_moe_data(task, MOE_PEERS);
    const mw_moe_record *records =
        (const mw_moe_record *)mw_moe_data(task, is_home ? MOE_RECORDS : MOE_RECORDS_IN);
    int64_t count = is_home ? starts[1] - starts[0] : peers[rank].their_records;
    return (mw_moe_source){
        .records = count ? records + (is_home ? starts[0] : peers[rank].their_record) : NULL,
        .count = count,
        .first_token = is_home ? 0 : peers[rank].their_token,
        .first_result = is_home ? 0 : peers[rank].our_result,
        .x = mw_moe_view(task, is_home ? MOE_X : MOE_X_IN),
        .dy = mw_moe_view(task, is_home ? MOE_DY : MOE_DY_IN),
        .x_rows = (const void **)mw_moe_data(task, MOE_X_ROWS),
        .dy_rows = (const void **)mw_moe_data(task, MOE_DY_ROWS),
        .weights = (float *)mw_moe_data(task, MOE_ROW_WEIGHTS),
        .own_rows = is_home ? mw_moe_table(task, MOE_OWN_ROWS) : NULL,
    };
}

/* Makes `row` that of the source's record number `index`. Returns how many of the source's tokens
 * must have arrived for it. */
MW_SHARED int64_t mw_moe_list_row(const mw_moe_source *from, mw_moe_record record, int64_t index,
                                  int64_t row)
{
    from->x_rows[row] = mw_view_row(from->x, from->first_token + record.token);
    if (from->dy_rows) {
        from->dy_rows[row] = mw_view_row(from->dy, from->first_token + record.token);
        from->weights[row] = record.weight;
    }
    if (from->own_rows)
        from->own_rows[index] = row;
    return from->own_rows ? 0 : record.token + 1;
}

/* Lists the rows of one expert and rank, at expert * ranks + rank. They wait for `tokens`. */
MW_SHARED void mw_moe_list_segment(const mw_task *task, int64_t at, mw_moe_segment segment,
                                   int64_t tokens)
{
    if (mw_moe_ranks(task) == 1)
        return;
    ((mw_moe_segment *)mw_moe_data(task, MOE_SEGMENTS))[at] = segment;
    mw_moe_table(task, MOE_X_DUE)[at] = mw_moe_needs_x(task) ? tokens : 0;
    if (mw_moe_layer_of(task)->is_backward)
        mw_moe_table(task, MOE_DY_DUE)[at] = tokens;
}

#endif
