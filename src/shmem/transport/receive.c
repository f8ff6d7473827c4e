/* Applies records from the network. Nothing in one is believed before it is checked. */
#include <inttypes.h>
#include <string.h>

#include "shmem/transport/local.h"
#include "shmem/transport/remote.h"

static mw_status malformed(int source)
{
    return mw_fail(MW_ERROR_PEER, "a message from rank %d is malformed or lost", source);
}

static mw_status locate(const mw_shmem *group, int source, int64_t offset, uint64_t bytes,
                        char **place)
{
    if (!mw_extent_holds(mw_blocks_find(&group->heap.blocks, offset), offset, bytes))
        return mw_fail(MW_ERROR_PEER,
                       "rank %d reached for %" PRIu64 " bytes at offset %" PRId64
                       ", which are not in a live block",
                       source, bytes, offset);
    *place = group->peers[group->rank].heap + offset;
    return MW_OK;
}

static mw_status apply_put(mw_shmem *group, int source, const mw_record *record, const char *data)
{
    char *place = NULL;
    MW_TRY(locate(group, source, record->offset, record->bytes, &place));
    if (place)
        memcpy(place, data, record->bytes);
    return MW_OK;
}

static mw_status apply_signal(mw_shmem *group, int source, const mw_record *record)
{
    char *place = NULL;
    if (record->offset % (int64_t)sizeof(uint64_t))
        return malformed(source);
    MW_TRY(locate(group, source, record->offset, sizeof(uint64_t), &place));
    mw_signal_apply(place, record->value,
                    record->kind == MW_RECORD_ADD ? MW_SIGNAL_ADD : MW_SIGNAL_SET);
    return MW_OK;
}

static mw_status apply_note(mw_shmem *group, int source, const mw_record *record, const char *data)
{
    uint64_t number = 0;
    if (record->bytes < sizeof(mw_note) || record->bytes > group->slot_bytes)
        return malformed(source);
    memcpy(&number, data, sizeof number);
    char *slot = (char *)mw_slot(group, group->rank, number, source);
    memcpy(slot + sizeof number, data + sizeof number, record->bytes - sizeof number);
    mw_signal_apply(slot, number, MW_SIGNAL_SET);
    return MW_OK;
}

/* Answers are only queued here: the progress thread sends them once UCX has returned. */
static mw_status answer(mw_remote *remote, int rank, mw_record *record, const void *data)
{
    MW_TRY(mw_stream_append(&remote->streams, rank, record, data, record->kind == MW_RECORD_REPLY));
    remote->streams.to[rank].urgent = true;
    return MW_OK;
}

static mw_status serve_get(mw_remote *remote, int source, const mw_record *record, const char *data)
{
    uint64_t bytes = UINT64_MAX;
    char *place = NULL;
    if (record->bytes == sizeof bytes)
        memcpy(&bytes, data, sizeof bytes);
    if (bytes > MW_GET_BYTES)
        return malformed(source);
    MW_TRY(locate(remote->group, source, record->offset, bytes, &place));
    for (uint64_t done = 0; done < bytes;) {
        mw_record reply = {MW_RECORD_REPLY, (uint32_t)(bytes - done), .value = record->value};
        MW_TRY(answer(remote, source, &reply, place + done));
        done += reply.bytes;
    }
    return MW_OK;
}

static mw_status take_reply(mw_remote *remote, int source, const mw_record *record,
                            const char *data)
{
    mw_fetch *fetch = remote->fetches;
    while (fetch && fetch->ticket != record->value)
        fetch = fetch->next;
    /* A get that has given up is no longer listed. */
    if (!fetch)
        return MW_OK;
    if (fetch->rank != source || record->bytes > fetch->missing)
        return malformed(source);
    memcpy(fetch->target, data, record->bytes);
    fetch->target += record->bytes;
    fetch->missing -= record->bytes;
    return MW_OK;
}

static mw_status take_verdict(mw_shmem *group, int source, const mw_record *record,
                              const char *data)
{
    mw_failure verdict = {.status = MW_ERROR_PEER};
    if (record->bytes >= sizeof verdict.message)
        return malformed(source);
    memcpy(verdict.message, data, record->bytes);
    mw_group_adopt_verdict(group, &verdict);
    return MW_OK;
}

static mw_status serve_question(mw_remote *remote, int source)
{
    mw_rank_set awaited;
    mw_group_read_wait(remote->group, remote->group->rank, &awaited);
    return answer(remote, source, &(mw_record){MW_RECORD_ANSWER, .bytes = sizeof awaited},
                  &awaited);
}

static mw_status take_answer(mw_remote *remote, int source, const mw_record *record,
                             const char *data)
{
    mw_remote_peer *peer = &remote->peers[source];
    if (record->bytes != sizeof peer->answer)
        return malformed(source);
    memcpy(&peer->answer, data, sizeof peer->answer);
    peer->asked = false;
    return MW_OK;
}

static mw_status apply(mw_remote *remote, int source, const mw_record *record, const char *data)
{
    mw_shmem *group = remote->group;
    switch (record ? record->kind : 0) {
    case MW_RECORD_PUT:
        return apply_put(group, source, record, data);
    case MW_RECORD_SET:
    case MW_RECORD_ADD:
        return apply_signal(group, source, record);
    case MW_RECORD_NOTE:
        return apply_note(group, source, record, data);
    case MW_RECORD_GET:
        return serve_get(remote, source, record, data);
    case MW_RECORD_REPLY:
        return take_reply(remote, source, record, data);
    case MW_RECORD_PING:
        return answer(remote, source, &(mw_record){MW_RECORD_PONG, .value = record->value}, NULL);
    case MW_RECORD_PONG:
        remote->peers[source].ponged = record->value;
        return MW_OK;
    case MW_RECORD_VERDICT:
        return take_verdict(group, source, record, data);
    case MW_RECORD_FAREWELL:
        remote->peers[source].presence = record->value == MW_EXITED ? MW_EXITED : MW_CLOSED;
        return MW_OK;
    case MW_RECORD_QUESTION:
        return serve_question(remote, source);
    case MW_RECORD_ANSWER:
        return take_answer(remote, source, record, data);
    default:
        return malformed(source);
    }
}

void mw_remote_apply(void *context, int source, const mw_record *record, const char *data)
{
    mw_remote *remote = context;
    remote->peers[source].heard = true;
    /* After a fault, a signal would vouch for data that was dropped. */
    bool vouches = record && record->kind >= MW_RECORD_SET && record->kind <= MW_RECORD_NOTE;
    if (vouches && remote->fault.status != MW_OK)
        return;
    mw_status status = apply(remote, source, record, data);
    if (status != MW_OK && remote->fault.status == MW_OK)
        mw_failure_keep(&remote->fault, status);
}
