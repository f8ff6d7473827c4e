/* What travels between ranks: records and tokens to the experts, and results back. In each tensor
 * that a rank receives, the senders' shares follow one another by rank. */
#include <string.h>

#include "ops/moe/tasks.h"

static int64_t noted(const mw_task *task, int field, int from, int to)
{
    return ((const int64_t *)mw_task_note(task, from))[mw_moe_note_at(field, task->ranks, to)];
}

/* Tokens or slots that reach `to` from the other ranks before `end`. */
static int64_t arriving(const mw_task *task, int field, int to, int end)
{
    int64_t sum = 0;
    for (int from = 0; from < end; from++)
        sum += from == to ? 0 : noted(task, field, from, to);
    return sum;
}

/* Slots that leave `from` for the other ranks before `end`. */
static int64_t leaving(const mw_task *task, int from, int end)
{
    int64_t sum = 0;
    for (int to = 0; to < end; to++)
        sum += to == from ? 0 : noted(task, MOE_NOTE_SLOTS, from, to);
    return sum;
}

/* Every rank sees all notes, so all ask for the same room: the most that any of them needs. */
static bool has_room(const mw_task *task)
{
    const mw_tensor *tensors = mw_moe_layer_of(task)->tensors;
    int64_t records = 0;
    int64_t rows = 0;
    int64_t tokens = 0;
    int64_t results = 0;
    for (int rank = 0; rank < task->ranks; rank++) {
        int64_t foreign = arriving(task, MOE_NOTE_SLOTS, rank, task->ranks);
        records = mw_max(records, foreign);
        rows = mw_max(rows, foreign + noted(task, MOE_NOTE_SLOTS, rank, rank));
        tokens = mw_max(tokens, arriving(task, MOE_NOTE_TOKENS, rank, task->ranks));
        results = mw_max(results, leaving(task, rank, task->ranks));
    }
    mw_task_has_room(task, tensors[MOE_RECORDS_IN], records);
    mw_task_has_room(task, tensors[MOE_RESULTS], rows);
    mw_task_has_room(task, tensors[MOE_X_IN], tokens);
    return mw_task_has_room(task, tensors[MOE_RESULTS_IN], results);
}

static mw_status match(const mw_task *task)
{
    if (!has_room(task))
        return MW_OK;
    mw_moe_peer *peers = mw_moe_data(task, MOE_PEERS);
    int64_t *records_due = mw_moe_data(task, MOE_RECORDS_DUE);
    int64_t *results_due = mw_moe_data(task, MOE_RESULTS_DUE);
    int64_t *scores_due = mw_moe_data(task, MOE_SCORES_DUE);
    int us = task->rank;
    for (int rank = 0; rank < task->ranks; rank++) {
        peers[rank] = (mw_moe_peer){
            .our_record = arriving(task, MOE_NOTE_SLOTS, rank, us),
            .our_token = arriving(task, MOE_NOTE_TOKENS, rank, us),
            .our_result = leaving(task, rank, us),
            .their_record = arriving(task, MOE_NOTE_SLOTS, us, rank),
            .their_token = arriving(task, MOE_NOTE_TOKENS, us, rank),
            .their_records = rank == us ? 0 : noted(task, MOE_NOTE_SLOTS, rank, us),
            .needs_x = noted(task, MOE_NOTE_NEEDS_X, rank, 0),
        };
        int64_t sent = rank == us ? 0 : noted(task, MOE_NOTE_SLOTS, us, rank);
        records_due[rank] = peers[rank].their_records;
        results_due[rank] = mw_moe_has_results(task) ? sent : 0;
        if (scores_due)
            scores_due[rank] = mw_moe_has_scores(task) ? sent : 0;
    }
    return MW_OK;
}

/* Each rank begins with its right neighbour, so that they do not all hit one peer at once. */
static int peer_at(const mw_task *task, int64_t turn)
{
    return (int)((task->rank + 1 + turn) % task->ranks);
}

/* Puts `rows` rows to `port` of `rank`, from its row `first` on, and signals their number. */
static mw_status put_rows(const mw_task *task, mw_moe_port port, int64_t first, const void *source,
                          int64_t rows, int rank)
{
    if (!rows)
        return MW_OK;
    const mw_view *view = mw_moe_view(task, port);
    int64_t row_bytes = view->columns * (int64_t)mw_dtype_size(view->dtype);
    return mw_task_put(task, mw_moe_layer_of(task)->tensors[port],
                       (char *)view->data + first * row_bytes, source, (size_t)(rows * row_bytes),
                       rank, rows);
}

static mw_status send_records(const mw_task *task)
{
    int rank = peer_at(task, task->group);
    const mw_moe_peer *peers = mw_moe_data(task, MOE_PEERS);
    const int64_t *starts = mw_moe_data(task, MOE_STARTS);
    const mw_moe_record *records = mw_moe_data(task, MOE_RECORDS);
    if (!records)
        return MW_OK;
    return put_rows(task, MOE_RECORDS_IN, peers[rank].our_record, records + starts[rank],
                    starts[rank + 1] - starts[rank], rank);
}

/* One task sends all of a peer's tokens, so that a signal of n means that the first n are there. */
static mw_status send_tokens(const mw_task *task)
{
    int rank = peer_at(task, task->group);
    mw_moe_port port = (mw_moe_port)mw_moe_layer_of(task)->job;
    const mw_moe_peer *peer = (const mw_moe_peer *)mw_moe_data(task, MOE_PEERS) + rank;
    if (port == MOE_X && !peer->needs_x)
        return MW_OK;
    const mw_view *source = mw_moe_view(task, port);
    const int64_t *sent = mw_moe_data(task, MOE_SENT_TOKENS);
    int64_t start = ((const int64_t *)mw_moe_data(task, MOE_STARTS))[rank];
    int64_t tokens = noted(task, MOE_NOTE_TOKENS, task->rank, rank);
    int64_t row_bytes = source->columns * mw_float_size(source->dtype);
    int64_t batch = mw_max(1, MOE_SEND_BYTES / row_bytes);
    for (int64_t first = 0; first < tokens; first += batch) {
        int64_t count = mw_min(batch, tokens - first);
        for (int64_t i = 0; i < count; i++)
            memcpy((char *)task->scratch + i * row_bytes,
                   mw_view_row(source, sent[start + first + i]), (size_t)row_bytes);
        MW_TRY(put_rows(task, port == MOE_X ? MOE_X_IN : MOE_DY_IN, peer->our_token + first,
                        task->scratch, count, rank));
    }
    return MW_OK;
}

static mw_status return_results(const mw_task *task)
{
    const mw_moe_segment *segments = mw_moe_data(task, MOE_SEGMENTS);
    for (int turn = 0; turn < task->ranks - 1; turn++) {
        int rank = peer_at(task, turn);
        mw_moe_segment segment = segments[task->group * task->ranks + rank];
        if (mw_moe_has_results(task))
            MW_TRY(put_rows(task, MOE_RESULTS_IN, segment.result,
                            mw_view_row(mw_moe_view(task, MOE_RESULTS), segment.row), segment.rows,
                            rank));
        if (mw_moe_has_scores(task))
            MW_TRY(put_rows(task, MOE_SCORES_IN, segment.result,
                            mw_view_row(mw_moe_view(task, MOE_SCORES), segment.row), segment.rows,
                            rank));
    }
    return MW_OK;
}

const mw_task_type mw_moe_task_match = {
    .size = sizeof(mw_task_type), .name = "moe.match", .run = match};
const mw_task_type mw_moe_task_send_records = {
    .size = sizeof(mw_task_type), .name = "moe.send_records", .run = send_records};
const mw_task_type mw_moe_task_send_tokens = {
    .size = sizeof(mw_task_type), .name = "moe.send_tokens", .run = send_tokens};
const mw_task_type mw_moe_task_return = {
    .size = sizeof(mw_task_type), .name = "moe.return", .run = return_results};
