/* Where everything travels, on any back end: records and tokens to the experts, and results back.
 * In each tensor that a rank receives, the senders' shares follow one another by rank. */
#ifndef MW_OPS_MOE_TRAFFIC_H
#define MW_OPS_MOE_TRAFFIC_H

#include "ops/moe/layer.h"

enum {
    /* Tokens travel in puts of about this size, each with a signal. Raising it saves messages, and
     * delays the first expert that needs them. */
    MOE_SEND_BYTES = 128 << 10
};

MW_SHARED int64_t mw_moe_noted(const mw_task *task, int field, int from, int to)
{
    const mw_view *notes = mw_moe_view(task, MOE_NOTES);
    const int64_t *note = notes->data ? (const int64_t *)notes->data + from * notes->stride
                                      : (const int64_t *)mw_task_note(task, from);
    return note[mw_moe_note_at(field, task->ranks, to)];
}

/* Tokens or slots that reach `to` from the other ranks before `end`. */
MW_SHARED int64_t mw_moe_arriving(const mw_task *task, int field, int to, int end)
{
    int64_t sum = 0;
    for (int from = 0; from < end; from++)
        sum += from == to ? 0 : mw_moe_noted(task, field, from, to);
    return sum;
}

/* Slots that leave `from` for the other ranks before `end`. */
MW_SHARED int64_t mw_moe_leaving(const mw_task *task, int from, int end)
{
    int64_t sum = 0;
    for (int to = 0; to < end; to++)
        sum += to == from ? 0 : mw_moe_noted(task, MOE_NOTE_SLOTS, from, to);
    return sum;
}

/* Every rank sees all notes, so all ask for the same room: the most that any of them needs. */
MW_SHARED bool mw_moe_has_room(const mw_task *task)
{
    const mw_tensor *tensors = mw_moe_layer_of(task)->tensors;
    int64_t records = 0;
    int64_t rows = 0;
    int64_t tokens = 0;
    int64_t results = 0;
    for (int rank = 0; rank < task->ranks; rank++) {
        int64_t foreign = mw_moe_arriving(task, MOE_NOTE_SLOTS, rank, task->ranks);
        records = mw_max(records, foreign);
        rows = mw_max(rows, foreign + mw_moe_noted(task, MOE_NOTE_SLOTS, rank, rank));
        tokens = mw_max(tokens, mw_moe_arriving(task, MOE_NOTE_TOKENS, rank, task->ranks));
        results = mw_max(results, mw_moe_leaving(task, rank, task->ranks));
    }
    mw_task_has_room(task, tensors[MOE_RECORDS_IN], records);
    mw_task_has_room(task, tensors[MOE_RESULTS], rows);
    mw_task_has_room(task, tensors[MOE_X_IN], tokens);
    return mw_task_has_room(task, tensors[MOE_RESULTS_IN], results);
}

MW_SHARED mw_status mw_moe_match(const mw_task *task)
{
    if (mw_moe_layer_of(task)->has_header && !mw_moe_has_room(task))
        return MW_OK;
    mw_moe_peer *peers = (mw_moe_peer *)mw_moe_data(task, MOE_PEERS);
    int64_t *records_due = mw_moe_table(task, MOE_RECORDS_DUE);
    int64_t *results_due = mw_moe_table(task, MOE_RESULTS_DUE);
    int64_t *scores_due = mw_moe_table(task, MOE_SCORES_DUE);
    int us = task->rank;
    for (int rank = 0; rank < task->ranks; rank++) {
        peers[rank] = (mw_moe_peer){
            .our_record = mw_moe_arriving(task, MOE_NOTE_SLOTS, rank, us),
            .our_token = mw_moe_arriving(task, MOE_NOTE_TOKENS, rank, us),
            .our_result = mw_moe_leaving(task, rank, us),
            .their_record = mw_moe_arriving(task, MOE_NOTE_SLOTS, us, rank),
            .their_token = mw_moe_arriving(task, MOE_NOTE_TOKENS, us, rank),
            .their_records = rank == us ? 0 : mw_moe_noted(task, MOE_NOTE_SLOTS, rank, us),
            .needs_x = mw_moe_noted(task, MOE_NOTE_NEEDS_X, rank, 0),
        };
        int64_t sent = rank == us ? 0 : mw_moe_noted(task, MOE_NOTE_SLOTS, us, rank);
        records_due[rank] = peers[rank].their_records;
        results_due[rank] = mw_moe_has_results(task) ? sent : 0;
        if (scores_due)
            scores_due[rank] = mw_moe_has_scores(task) ? sent : 0;
    }
    return MW_OK;
}

/* Each rank begins with its right neighbour, so that they do not all hit one peer at once. */
MW_SHARED int mw_moe_peer_at(const mw_task *task, int64_t turn)
{
    return (int)((task->rank + 1 + turn) % task->ranks);
}

/* Puts `rows` rows to `port` of `rank`, from its row `first` on, and signals their number. */
MW_SHARED mw_status mw_moe_put_rows(const mw_task *task, mw_moe_port port, int64_t first,
                                    const void *source, int64_t rows, int rank)
{
    if (!rows)
        return MW_OK;
    const mw_view *view = mw_moe_view(task, port);
    int64_t row_bytes = view->columns * (view->dtype == MW_BYTE ? 1 : mw_float_size(view->dtype));
    return mw_task_put(task, mw_moe_layer_of(task)->tensors[port],
                       (char *)view->data + first * row_bytes, source, (size_t)(rows * row_bytes),
                       rank, rows);
}

MW_SHARED mw_status mw_moe_send_records(const mw_task *task)
{
    int rank = mw_moe_peer_at(task, task->group);
    const mw_moe_peer *peers = (const mw_moe_peer *)mw_moe_data(task, MOE_PEERS);
    const int64_t *starts = mw_moe_table(task, MOE_STARTS);
    const mw_moe_record *records = (const mw_moe_record *)mw_moe_data(task, MOE_RECORDS);
    if (!records)
        return MW_OK;
    return mw_moe_put_rows(task, MOE_RECORDS_IN, peers[rank].our_record, records + starts[rank],
                           starts[rank + 1] - starts[rank], rank);
}

MW_SHARED mw_status mw_moe_return_results(const mw_task *task)
{
    const mw_moe_segment *segments = (const mw_moe_segment *)mw_moe_data(task, MOE_SEGMENTS);
    for (int turn = 0; turn < task->ranks - 1; turn++) {
        int rank = mw_moe_peer_at(task, turn);
        mw_moe_segment segment = segments[task->group * task->ranks + rank];
        if (mw_moe_has_results(task))
            MW_TRY(mw_moe_put_rows(task, MOE_RESULTS_IN, segment.result,
                                   mw_view_row(mw_moe_view(task, MOE_RESULTS), segment.row),
                                   segment.rows, rank));
        if (mw_moe_has_scores(task))
            MW_TRY(mw_moe_put_rows(task, MOE_SCORES_IN, segment.result,
                                   mw_view_row(mw_moe_view(task, MOE_SCORES), segment.row),
                                   segment.rows, rank));
    }
    return MW_OK;
}

/* The tokens that a rank sends to a peer, as they lie in x or dy. */
typedef struct mw_moe_parcel {
    int rank;
    mw_moe_port target;
    const mw_view *source;
    const int64_t *tokens;
    int64_t count;
    int64_t first_row; /* In the peer's `target`. */
    int64_t row_bytes, batch;
} mw_moe_parcel;

/* On a CPU one task sends them all, so that a signal of n means that the first n are there. */
MW_SHARED mw_moe_parcel mw_moe_parcel_of(const mw_task *task)
{
    int rank = mw_moe_peer_at(task, task->group);
    mw_moe_port port = (mw_moe_port)mw_moe_layer_of(task)->job;
    const mw_moe_peer *peer = (const mw_moe_peer *)mw_moe_data(task, MOE_PEERS) + rank;
    const mw_view *source = mw_moe_view(task, port);
    bool is_needed = port != MOE_X || peer->needs_x;
    int64_t count = is_needed ? mw_moe_noted(task, MOE_NOTE_TOKENS, task->rank, rank) : 0;
    int64_t start = mw_moe_table(task, MOE_STARTS)[rank];
    int64_t row_bytes = source->columns * mw_float_size(source->dtype);
    return (mw_moe_parcel){.rank = rank,
                           .target = port == MOE_X ? MOE_X_IN : MOE_DY_IN,
                           .source = source,
                           .tokens = count ? mw_moe_table(task, MOE_SENT_TOKENS) + start : NULL,
                           .count = count,
                           .first_row = peer->our_token,
                           .row_bytes = row_bytes,
                           .batch = mw_max(1, MOE_SEND_BYTES / mw_max(1, row_bytes))};
}

/* Other ranks return results in the order of the positions, less those that stayed at home. */
MW_SHARED const void *mw_moe_find_result(const mw_task *task, int64_t position, mw_moe_port own,
                                         mw_moe_port foreign)
{
    const int64_t *home = mw_moe_table(task, MOE_STARTS) + mw_moe_rank(task);
    const int64_t *own_rows = mw_moe_table(task, MOE_OWN_ROWS);
    if (position >= home[0] && position < home[1])
        return mw_view_row(mw_moe_view(task, own), own_rows[position - home[0]]);
    return mw_view_row(mw_moe_view(task, foreign),
                       position < home[0] ? position : position - (home[1] - home[0]));
}

/* The gradient of a slot's routing weight. */
MW_SHARED float mw_moe_find_score(const mw_task *task, int64_t position)
{
    return position < 0
               ? 0
               : *(const float *)mw_moe_find_result(task, position, MOE_SCORES, MOE_SCORES_IN);
}

#endif
