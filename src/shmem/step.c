/* The mailbox has two slots for each rank, used in turn. A rank can be at most one step ahead of
 * another, so it never overwrites a note that is still being read. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "shmem/transport/local.h"

static const mw_note *note_of(const mw_shmem *group, uint64_t number, int rank)
{
    return mw_slot(group, group->rank, number, rank);
}

mw_status mw_step_next(mw_shmem *group, mw_step *step)
{
    MW_TRY(mw_group_check(group));
    step->number = group->step + 1;
    step->signals = &note_of(group, step->number, 0)->number;
    step->stride = group->slot_bytes / (int64_t)sizeof(uint64_t);
    return MW_OK;
}

mw_status mw_step_post(mw_shmem *group, const char *call, const char *refusal, const void *payload,
                       size_t bytes)
{
    MW_TRY(mw_group_check(group));
    if (!refusal && bytes > MW_STEP_PAYLOAD_BYTES(group->ranks))
        refusal = "its note is too long";
    mw_note *note = group->draft;
    note->number = ++group->step;
    strncpy(note->call, call, sizeof note->call - 1);
    note->refused = refusal != NULL;
    if (refusal) {
        snprintf(note->payload, MW_MESSAGE_BYTES, "%s", refusal);
        bytes = strlen(note->payload) + 1;
    } else if (bytes) {
        memcpy(note->payload, payload, bytes);
    }
    for (int i = 0, rank = group->rank; i < group->ranks; i++) {
        rank = rank + 1 == group->ranks ? 0 : rank + 1;
        MW_TRY(group->peers[rank].transport->post(group, rank, note, sizeof *note + bytes));
    }
    return MW_OK;
}

typedef struct notes {
    const mw_shmem *group;
    int arrived; /* All ranks below this have. */
} notes;

static bool is_missing(void *context, int rank)
{
    const mw_shmem *group = ((notes *)context)->group;
    return mw_signal_read(&note_of(group, group->step, rank)->number) < group->step;
}

static bool have_arrived(void *context)
{
    notes *n = context;
    while (n->arrived < n->group->ranks && !is_missing(n, n->arrived))
        n->arrived++;
    return n->arrived == n->group->ranks;
}

static void describe(void *context, char *text, size_t capacity)
{
    const mw_shmem *group = ((notes *)context)->group;
    snprintf(text, capacity, "in %s, step %" PRIu64 " of the group", group->draft->call,
             group->step);
}

mw_status mw_step_wait(mw_shmem *group)
{
    notes n = {.group = group};
    MW_TRY(mw_group_await(group, &(mw_awaited){have_arrived, is_missing, describe, &n}));
    return group->remote ? mw_group_drain(group) : MW_OK;
}

mw_status mw_step_refused(int rank, const char *call, const char *reason)
{
    return mw_fail(MW_ERROR_PEER, "rank %d refused %.*s: %.*s", rank, MW_CALL_BYTES, call,
                   MW_MESSAGE_BYTES, reason);
}

mw_status mw_step_check(mw_shmem *group)
{
    const mw_note *own = group->draft;
    int differing = -1;
    for (int rank = 0; rank < group->ranks; rank++) {
        const mw_note *note = note_of(group, group->step, rank);
        if (note->refused)
            return mw_step_refused(rank, note->call, note->payload);
        if (differing < 0 && memcmp(note->call, own->call, sizeof own->call) != 0)
            differing = rank;
    }
    if (differing < 0)
        return MW_OK;
    return mw_fail(MW_ERROR_MISMATCH, "rank %d called %.*s while rank %d called %s", differing,
                   MW_CALL_BYTES, note_of(group, group->step, differing)->call, group->rank,
                   own->call);
}

const void *mw_step_payload(const mw_shmem *group, int rank)
{
    return note_of(group, group->step, rank)->payload;
}

static mw_status refuse(mw_shmem *group, const char *call, mw_status status)
{
    mw_failure own;
    mw_failure_keep(&own, status);
    if (status == MW_ERROR_CANCELLED)
        mw_group_break(group, own.message);
    else if (mw_step_post(group, call, own.message, NULL, 0) == MW_OK &&
             mw_step_wait(group) == MW_ERROR_CANCELLED)
        return MW_ERROR_CANCELLED;
    return mw_failure_raise(&own);
}

mw_status mw_step_run(mw_shmem *group, const char *call, mw_status status, const void *payload,
                      size_t bytes)
{
    if (status != MW_OK)
        return refuse(group, call, status);
    MW_TRY(mw_step_post(group, call, NULL, payload, bytes));
    MW_TRY(mw_step_wait(group));
    return mw_step_check(group);
}
