/* The transport between ranks that map each other's segments. */
#include "shmem/transport/local.h"

#include <string.h>

static mw_status put(mw_shmem *group, int rank, const mw_put *p)
{
    const mw_peer *peer = &group->peers[rank];
    if (p->bytes)
        memmove(peer->heap + p->offset, p->source, p->bytes);
    if (p->signal != MW_NO_SIGNAL) {
        mw_signal_apply(peer->heap + p->signal, p->value, p->op);
        mw_eventcount_notify(&peer->control->eventcount);
    }
    return MW_OK;
}

static mw_status get(mw_shmem *group, int rank, int64_t offset, void *target, size_t bytes)
{
    memmove(target, group->peers[rank].heap + offset, bytes);
    return MW_OK;
}

static mw_status post(mw_shmem *group, int rank, const mw_note *note, size_t bytes)
{
    const mw_peer *peer = &group->peers[rank];
    mw_note *slot = mw_slot(group, rank, note->number, group->rank);
    /* The reader polls the first line, so that is written last and in one go. */
    if (bytes > sizeof *note)
        memcpy(slot->payload, note->payload, bytes - sizeof *note);
    memcpy(slot->call, note->call, sizeof slot->call);
    slot->refused = note->refused;
    mw_signal_apply((char *)&slot->number, note->number, MW_SIGNAL_SET);
    mw_eventcount_notify(&peer->control->eventcount);
    return MW_OK;
}

static void tell(mw_shmem *group, int rank)
{
    mw_control *control = group->peers[rank].control;
    int unbroken = 0;
    atomic_compare_exchange_strong(&control->broken_by, &unbroken, group->control->broken_by);
    mw_eventcount_notify(&control->eventcount);
}

static mw_presence presence(mw_shmem *group, int rank)
{
    mw_peer *peer = &group->peers[rank];
    /* A rank that exits counts as gone only once its process is, so that a launcher sees it end
     * before those that fail because of it. */
    bool ended = rank != group->rank && mw_lifeline_ended(peer->lifeline);
    if (ended)
        peer->trusted_until = 0;
    mw_presence said = (mw_presence)peer->control->presence;
    if (said == MW_PRESENT)
        return ended ? MW_DIED : MW_PRESENT;
    return said == MW_EXITED && !ended ? MW_PRESENT : said;
}

const mw_transport mw_local_transport = {"local", put, get, post, tell, presence};
