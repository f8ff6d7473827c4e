#include "shmem/transport/remote.h"

#include <stdio.h>
#include <string.h>

enum {
    /* Batches that may be queued for one peer before a put waits: 32 MiB. */
    MAX_BACKLOG = 128
};

/* How long a peer has to answer a question, before it counts as stopped or cut off. */
#define SURVEY_SECONDS 0.5

/* Takes the lock, unless there is nobody to send to. */
static bool lock_for(mw_remote *remote, int rank)
{
    pthread_mutex_lock(&remote->lock);
    if (remote->streams.link && remote->peers[rank].presence == MW_PRESENT)
        return true;
    pthread_mutex_unlock(&remote->lock);
    return false;
}

/* A stream with a hole in it is of no more use. */
static mw_status unlock_after(mw_remote *remote, mw_status status)
{
    pthread_mutex_unlock(&remote->lock);
    if (status != MW_OK)
        mw_group_break(remote->group, mw_last_error());
    return status;
}

static void push(mw_remote *remote, int rank, bool urgent)
{
    bool was_sending = remote->streams.to[rank].sending;
    if (mw_stream_push(&remote->streams, rank, urgent) && !was_sending)
        mw_link_wake(remote->streams.link);
}

mw_status mw_remote_send(mw_remote *remote, int rank, mw_record record, const void *data)
{
    MW_TRY(mw_stream_append(&remote->streams, rank, &record, data, false));
    push(remote, rank, true);
    return MW_OK;
}

/* A wait for some peers, each of which `lags` until it has done its part. */
typedef struct lag {
    mw_remote *remote;
    bool (*lags)(void *context, int rank);
    const char *what;
    int rank;
    uint64_t ticket;
    const mw_fetch *fetch;
} lag;

static bool none_lags(void *context)
{
    const lag *l = context;
    for (int rank = 0; rank < l->remote->group->ranks; rank++)
        if (l->lags(context, rank))
            return false;
    return true;
}

static void describe(void *context, char *text, size_t capacity)
{
    snprintf(text, capacity, "%s", ((const lag *)context)->what);
}

static mw_status await(lag *l)
{
    return mw_group_await(l->remote->group, &(mw_awaited){none_lags, l->lags, describe, l});
}

static int backlog(const mw_remote *remote, int rank)
{
    return remote->peers[rank].presence == MW_PRESENT ? remote->streams.to[rank].backlog : 0;
}

static bool is_far_behind(void *context, int rank)
{
    const lag *l = context;
    return rank == l->rank && backlog(l->remote, rank) >= MAX_BACKLOG;
}

static bool is_flushing(void *context, int rank)
{
    const lag *l = context;
    return rank == l->rank && l->remote->peers[rank].presence == MW_PRESENT &&
           l->remote->streams.to[rank].flushed < l->ticket;
}

static bool owes_pong(void *context, int rank)
{
    const lag *l = context;
    return mw_remote_owes_pong(l->remote, rank, l->ticket);
}

static bool owes_data(void *context, int rank)
{
    const mw_fetch *fetch = ((const lag *)context)->fetch;
    return rank == fetch->rank && fetch->missing;
}

static mw_status put(mw_shmem *group, int rank, const mw_put *p)
{
    mw_remote *remote = group->remote;
    size_t done = 0;
    do {
        if (backlog(remote, rank) >= MAX_BACKLOG)
            MW_TRY(await(&(lag){remote, is_far_behind, "in a put", .rank = rank}));
        if (!lock_for(remote, rank))
            return MW_OK;
        remote->peers[rank].written = true;
        mw_status status = MW_OK;
        if (done < p->bytes) {
            size_t rest = p->bytes - done;
            mw_record record = {MW_RECORD_PUT, rest < UINT32_MAX ? (uint32_t)rest : UINT32_MAX,
                                .offset = p->offset + (int64_t)done};
            status = mw_stream_append(&remote->streams, rank, &record,
                                      (const char *)p->source + done, true);
            done += record.bytes;
        }
        /* Data without a signal waits for more, or for the progress thread's next tick. */
        uint32_t kind = p->op == MW_SIGNAL_ADD ? MW_RECORD_ADD : MW_RECORD_SET;
        if (status == MW_OK && done == p->bytes && p->signal != MW_NO_SIGNAL)
            status = mw_remote_send(remote, rank, (mw_record){kind, 0, p->signal, p->value}, NULL);
        else
            push(remote, rank, false);
        MW_TRY(unlock_after(remote, status));
    } while (done < p->bytes);
    return MW_OK;
}

static mw_status get_piece(mw_remote *remote, mw_fetch *fetch, int64_t offset)
{
    uint64_t bytes = fetch->missing;
    mw_status status = MW_OK;
    if (lock_for(remote, fetch->rank)) {
        fetch->ticket = ++remote->tickets;
        fetch->next = remote->fetches;
        remote->fetches = fetch;
        mw_record record = {MW_RECORD_GET, sizeof bytes, offset, fetch->ticket};
        status = unlock_after(remote, mw_remote_send(remote, fetch->rank, record, &bytes));
    }
    if (status == MW_OK)
        status = await(&(lag){remote, owes_data, "in a get", .fetch = fetch});
    pthread_mutex_lock(&remote->lock);
    mw_fetch **link = &remote->fetches;
    while (*link && *link != fetch)
        link = &(*link)->next;
    if (*link)
        *link = fetch->next;
    pthread_mutex_unlock(&remote->lock);
    return status;
}

static mw_status get(mw_shmem *group, int rank, int64_t offset, void *target, size_t bytes)
{
    for (size_t done = 0; done < bytes; done += MW_GET_BYTES) {
        mw_fetch fetch = {.rank = rank,
                          .target = (char *)target + done,
                          .missing = bytes - done < MW_GET_BYTES ? bytes - done : MW_GET_BYTES};
        MW_TRY(get_piece(group->remote, &fetch, offset + (int64_t)done));
    }
    return MW_OK;
}

static mw_status post(mw_shmem *group, int rank, const mw_note *note, size_t bytes)
{
    mw_remote *remote = group->remote;
    if (!lock_for(remote, rank))
        return MW_OK;
    mw_record record = {.kind = MW_RECORD_NOTE, .bytes = (uint32_t)bytes};
    return unlock_after(remote, mw_remote_send(remote, rank, record, note));
}

static void tell(mw_shmem *group, int rank)
{
    mw_remote *remote = group->remote;
    if (!lock_for(remote, rank))
        return;
    mw_failure last;
    mw_failure_keep(&last, MW_ERROR_PEER);
    const char *text = mw_group_verdict(group)->message;
    mw_record record = {.kind = MW_RECORD_VERDICT,
                        .bytes = (uint32_t)strnlen(text, MW_MESSAGE_BYTES - 1)};
    if (!remote->peers[rank].told)
        remote->peers[rank].told = mw_remote_send(remote, rank, record, text) == MW_OK;
    pthread_mutex_unlock(&remote->lock);
    mw_failure_raise(&last);
}

static mw_presence presence(mw_shmem *group, int rank)
{
    return (mw_presence)group->remote->peers[rank].presence;
}

const mw_transport mw_remote_transport = {"ucx", put, get, post, tell, presence};

mw_status mw_remote_ping(mw_remote *remote, uint64_t *ticket)
{
    *ticket = ++remote->tickets;
    for (int rank = 0; rank < remote->group->ranks && remote->streams.link; rank++) {
        mw_remote_peer *peer = &remote->peers[rank];
        if (!peer->written || peer->presence != MW_PRESENT)
            continue;
        peer->written = false;
        peer->pinged = *ticket;
        MW_TRY(mw_remote_send(remote, rank, (mw_record){MW_RECORD_PING, .value = *ticket}, NULL));
    }
    return MW_OK;
}

bool mw_remote_owes_pong(const mw_remote *remote, int rank, uint64_t ticket)
{
    const mw_remote_peer *peer = &remote->peers[rank];
    return peer->presence == MW_PRESENT && peer->ponged < peer->pinged && peer->ponged < ticket;
}

mw_status mw_remote_check_delivery(const mw_remote *remote)
{
    for (int rank = 0; rank < remote->group->ranks; rank++) {
        const mw_remote_peer *peer = &remote->peers[rank];
        if (peer->presence == MW_UNREACHABLE && peer->ponged < peer->committed &&
            !peer->suspected && !mw_remote_lacks_hub(remote))
            return mw_fail(MW_ERROR_PEER,
                           "rank %d cannot be reached, and may lack this rank's puts", rank);
    }
    return MW_OK;
}

static mw_status round_trip(mw_shmem *group)
{
    lag l = {group->remote, owes_pong, .what = "at the delivery of puts"};
    pthread_mutex_lock(&l.remote->lock);
    MW_TRY(unlock_after(l.remote, mw_remote_ping(l.remote, &l.ticket)));
    return await(&l);
}

mw_status mw_remote_quiet(mw_shmem *group)
{
    MW_TRY(round_trip(group));
    return mw_remote_check_delivery(group->remote);
}

static bool is_unreachable(void *context, int rank)
{
    const mw_remote *remote = ((const lag *)context)->remote;
    return mw_is_remote(remote->group, rank) && remote->peers[rank].presence >= MW_DIED;
}

mw_status mw_remote_confirm(mw_shmem *group)
{
    MW_TRY(round_trip(group));
    return await(&(lag){group->remote, is_unreachable, .what = "at the delivery of puts"});
}

/* Sets the ticket with which `is_flushing` waits for it. */
static mw_status begin_flush(lag *l, bool commits)
{
    mw_remote *remote = l->remote;
    if (!mw_is_remote(remote->group, l->rank) || !lock_for(remote, l->rank))
        return MW_OK;
    if (commits) {
        remote->peers[l->rank].written = true;
        remote->peers[l->rank].committed = remote->tickets + 1;
    }
    mw_status status = mw_stream_flush(&remote->streams, l->rank);
    l->ticket = remote->streams.to[l->rank].flushing;
    push(remote, l->rank, true);
    return unlock_after(remote, status);
}

mw_status mw_remote_commit(mw_shmem *group, int rank)
{
    lag l = {group->remote, is_flushing, "in a put", .rank = rank};
    MW_TRY(begin_flush(&l, true));
    return is_flushing(&l, rank) ? await(&l) : MW_OK;
}

mw_status mw_group_drain(mw_shmem *group)
{
    lag l = {group->remote, is_flushing, .what = "at the sending of puts"};
    if (!l.remote)
        return MW_OK;
    /* All begin before any is awaited, so that one slow peer does not hold up the others. */
    for (l.rank = 0; l.rank < group->ranks; l.rank++)
        MW_TRY(begin_flush(&l, false));
    for (l.rank = 0; l.rank < group->ranks; l.rank++) {
        l.ticket = l.remote->streams.to[l.rank].flushing;
        if (is_flushing(&l, l.rank))
            MW_TRY(await(&l));
    }
    return MW_OK;
}

static bool owes_answer(void *context, int rank)
{
    const mw_remote_peer *peer = &((const lag *)context)->remote->peers[rank];
    return peer->asked && peer->presence == MW_PRESENT;
}

void mw_remote_survey(mw_shmem *group, void (*tick)(void *context), void *context)
{
    mw_remote *remote = group->remote;
    for (int rank = 0; rank < group->ranks; rank++) {
        if (!mw_is_remote(group, rank) || !lock_for(remote, rank))
            continue;
        remote->peers[rank].answer = (mw_rank_set){0};
        remote->peers[rank].asked =
            mw_remote_send(remote, rank, (mw_record){.kind = MW_RECORD_QUESTION}, NULL) == MW_OK;
        pthread_mutex_unlock(&remote->lock);
    }
    mw_deadline deadline = mw_deadline_begin(SURVEY_SECONDS, (mw_cancel){0});
    mw_waiter waiter = mw_waiter_begin(&group->control->eventcount);
    while (!none_lags(&(lag){.remote = remote, .lags = owes_answer}) &&
           mw_deadline_check(&deadline) == MW_OK)
        if (mw_waiter_pause(&waiter))
            tick(context);
    mw_waiter_end(&waiter);
}

void mw_remote_read_answer(mw_shmem *group, int rank, mw_rank_set *awaited)
{
    pthread_mutex_lock(&group->remote->lock);
    *awaited = group->remote->peers[rank].answer;
    pthread_mutex_unlock(&group->remote->lock);
}
