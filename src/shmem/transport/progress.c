/* The thread that moves the remote transport's messages, and watches its peers. */
#include <errno.h>

#include "base/clock.h"
#include "shmem/transport/remote.h"

enum {
    /* News of a death can overtake the rank's last messages. So it counts as gone only after this
     * much silence: briefly if its messages have ended and the hub has had its say, else longer. */
    LOST_MS = 20,
    SUSPECTED_MS = 500
};

static void suspect(mw_remote *remote, int32_t rank)
{
    if (rank >= 0 && rank < remote->group->ranks)
        remote->peers[rank].suspected = true;
}

/* Only the hub writes to these connections: the number of a rank whose own has ended. */
static void read_socket(mw_remote *remote, int32_t rank)
{
    int32_t named = -1;
    ssize_t moved = recv(remote->sockets[rank], &named, sizeof named, 0);
    if (moved == sizeof named && rank == 0)
        suspect(remote, named);
    if (moved > 0 || (moved < 0 && (errno == EAGAIN || errno == EINTR)))
        return;
    mw_descriptor_close(&remote->sockets[rank]);
    suspect(remote, rank);
    for (int other = 1; other < remote->group->ranks; other++)
        if (remote->sockets[other] >= 0)
            send(remote->sockets[other], &rank, sizeof rank, MSG_NOSIGNAL);
}

/* Returns the milliseconds until it wants to look again. */
static int watch_peers(mw_remote *remote, int64_t now)
{
    int pause = MW_TICK_MS;
    for (int rank = 0; rank < remote->group->ranks; rank++) {
        mw_remote_peer *peer = &remote->peers[rank];
        bool lost = mw_link_is_lost(remote->streams.link, rank);
        if (peer->presence != MW_PRESENT || !(lost || peer->suspected))
            continue;
        if (peer->heard || !peer->quiet_from)
            peer->quiet_from = now;
        peer->heard = false;
        bool is_sure = mw_link_has_ended(remote->streams.link, rank) &&
                       (peer->suspected || !remote->sockets || mw_remote_lacks_hub(remote));
        if (now - peer->quiet_from >= (is_sure ? LOST_MS : SUSPECTED_MS) * 1000000L) {
            peer->presence = peer->suspected ? MW_DIED : MW_UNREACHABLE;
            mw_eventcount_notify(&remote->group->control->eventcount);
        }
        pause = LOST_MS;
    }
    return pause;
}

/* Called and returns with the lock held, which it lets go of while it sleeps. */
static void rest(mw_remote *remote, int events, int milliseconds)
{
    int watched = !remote->sockets ? 0 : remote->group->rank ? 1 : remote->group->ranks;
    struct pollfd *entries = remote->polled;
    for (int rank = 0; rank < watched; rank++)
        entries[rank] = (struct pollfd){.fd = remote->sockets[rank], .events = POLLIN};
    entries[watched] = (struct pollfd){.fd = events, .events = POLLIN};
    pthread_mutex_unlock(&remote->lock);
    poll(entries, (nfds_t)watched + 1, milliseconds);
    pthread_mutex_lock(&remote->lock);
    for (int rank = 0; rank < watched; rank++)
        if (entries[rank].revents)
            read_socket(remote, rank);
}

void *mw_remote_progress(void *argument)
{
    mw_remote *remote = argument;
    mw_shmem *group = remote->group;
    mw_streams *streams = &remote->streams;
    int64_t ticked = 0;
    bool announced = false;
    pthread_mutex_lock(&remote->lock);
    while (remote->running) {
        bool busy = mw_link_progress(streams->link);
        int64_t now = mw_now();
        bool tick = now - ticked >= MW_TICK_NS / 2;
        ticked = tick ? now : ticked;
        for (int rank = 0; rank < group->ranks; rank++) {
            int backlog = streams->to[rank].backlog;
            if (backlog)
                mw_stream_push(streams, rank, tick);
            busy |= streams->to[rank].backlog != backlog;
        }
        int events = busy ? -1 : mw_link_arm(streams->link);
        if (events >= 0 || tick) {
            if (busy)
                mw_eventcount_notify(&group->control->eventcount);
            int pause = watch_peers(remote, now);
            rest(remote, events, events >= 0 ? pause : 0);
        }
        bool announce = !announced && remote->fault.status != MW_OK;
        announced |= announce;
        pthread_mutex_unlock(&remote->lock);
        if (busy)
            mw_eventcount_notify(&group->control->eventcount);
        if (announce)
            mw_group_break(group, remote->fault.message);
        pthread_mutex_lock(&remote->lock);
    }
    pthread_mutex_unlock(&remote->lock);
    return NULL;
}
