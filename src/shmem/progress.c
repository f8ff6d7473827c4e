/* The life of the remote transport, and the thread that moves its messages and watches its peers.
 */
#include <errno.h>
#include <net/if.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "shmem/ranks.h"
#include "shmem/remote.h"

enum {
    TICK_MS = MW_TICK_NS / 1000000,
    /* News of a death can overtake the rank's last messages. So it counts as dead only after this
     * much silence: briefly if UCX has lost it, longer if only the hub has. */
    LOST_MS = 20,
    SUSPECTED_MS = 500
};

/* How long a rank that leaves waits for its last messages to arrive. */
#define FAREWELL_SECONDS 10.0
#define BROKEN_FAREWELL_SECONDS 0.5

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
    if (moved == sizeof named)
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
    int pause = TICK_MS;
    for (int rank = 0; rank < remote->group->ranks; rank++) {
        mw_remote_peer *peer = &remote->peers[rank];
        bool lost = mw_link_is_lost(remote->streams.link, rank);
        if (peer->presence != MW_PRESENT || !(lost || peer->suspected))
            continue;
        if (peer->heard || !peer->quiet_from)
            peer->quiet_from = now;
        peer->heard = false;
        if (now - peer->quiet_from >= (lost ? LOST_MS : SUSPECTED_MS) * 1000000L) {
            peer->presence = MW_UNREACHABLE;
            mw_bell_ring(&remote->group->control->bell);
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

static void *run(void *argument)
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
                mw_bell_ring(&group->control->bell);
            int pause = watch_peers(remote, now);
            rest(remote, events, events >= 0 ? pause : 0);
        }
        bool announce = !announced && remote->fault.status != MW_OK;
        announced |= announce;
        pthread_mutex_unlock(&remote->lock);
        if (busy)
            mw_bell_ring(&group->control->bell);
        if (announce)
            mw_group_break(group, remote->fault.message);
        pthread_mutex_lock(&remote->lock);
    }
    pthread_mutex_unlock(&remote->lock);
    return NULL;
}

/* The interface that leads to the other hosts, or null if that is not known. */
static const char *choose_interface(const mw_shmem *group, const mw_star *star, char *name)
{
    if (group->heap.sharers == group->ranks)
        return "lo";
    for (int rank = 0; rank < group->ranks; rank++) {
        mw_address own = {.bytes = sizeof own.local};
        if (star->sockets[rank] >= 0 && !getsockname(star->sockets[rank], &own.any, &own.bytes) &&
            !mw_address_is_loopback(&own) && mw_address_interface(&own, name))
            return name;
    }
    return NULL;
}

static mw_status create(mw_shmem *group, const mw_star *star, uint64_t key)
{
    mw_remote *remote = group->remote = calloc(1, sizeof *remote);
    if (remote) {
        *remote = (mw_remote){
            .group = group,
            .lock = PTHREAD_MUTEX_INITIALIZER,
            .streams = {group->rank, group->ranks, key, mw_remote_apply, .context = remote},
            .peers = calloc((size_t)group->ranks, sizeof *remote->peers),
            .polled = calloc((size_t)group->ranks + 1, sizeof *remote->polled)};
    }
    if (!remote || !remote->peers || !remote->polled)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for %d connections", group->ranks);
    for (int rank = 0; rank < group->ranks; rank++) {
        if (!group->peers[rank].transport)
            group->peers[rank].transport = &mw_remote_transport;
        remote->peers[rank].written = mw_is_remote(group, rank);
    }
    char name[IF_NAMESIZE];
    return mw_streams_open(&remote->streams, choose_interface(group, star, name));
}

static mw_status connect_all(mw_shmem *group, mw_star *star, mw_status status)
{
    size_t ranks = (size_t)group->ranks;
    size_t bytes = 0;
    const void *own = status == MW_OK ? mw_link_address(group->remote->streams.link, &bytes) : NULL;
    size_t *sizes = calloc(ranks, sizeof *sizes);
    if (!sizes && status == MW_OK)
        status = mw_fail(MW_ERROR_MEMORY, "out of memory for %zu addresses", ranks);
    status = mw_star_gather(star, status, &bytes, sizeof bytes, sizes);
    size_t stride = bytes;
    for (size_t rank = 0; sizes && rank < ranks; rank++)
        stride = sizes[rank] > stride ? sizes[rank] : stride;
    free(sizes);
    MW_TRY(status);

    char *all = calloc(ranks + 1, stride + 1);
    if (!all || !own) {
        free(all);
        return mw_star_fail(star, mw_fail(MW_ERROR_MEMORY, "out of memory for addresses"), true);
    }
    memcpy(all + ranks * stride, own, bytes);
    mw_status shared = mw_star_gather(star, MW_OK, all + ranks * stride, stride, all);
    for (int rank = 0; rank < group->ranks && shared == MW_OK && status == MW_OK; rank++)
        if (mw_is_remote(group, rank))
            status =
                mw_link_connect(group->remote->streams.link, rank, all + (size_t)rank * stride);
    free(all);
    MW_TRY(shared);
    return mw_star_gather(star, status, NULL, 0, NULL);
}

static mw_status start_thread(mw_remote *remote)
{
    remote->running = true;
    errno = pthread_create(&remote->thread, NULL, run, remote);
    if (errno) {
        remote->running = false;
        return mw_fail_errno("cannot start the thread that drives UCX");
    }
    pthread_setname_np(remote->thread, "megaweave-ucx");
    return MW_OK;
}

/* Signals are for the host program's threads, and a new thread inherits its mask. */
static sigset_t block_signals(void)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    return before;
}

mw_status mw_remote_open(mw_shmem *group, mw_star *star, uint64_t key)
{
    sigset_t mask = block_signals();
    mw_status status = create(group, star, key);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    MW_TRY(connect_all(group, star, status));
    block_signals();
    status = start_thread(group->remote);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);

    /* A round trip to each peer shows now, and not in the first launch, who cannot be reached. */
    if (status == MW_OK)
        status = mw_remote_quiet(group);
    for (int rank = 0; rank < group->ranks && status == MW_OK; rank++)
        if (mw_is_remote(group, rank) && !group->remote->peers[rank].ponged)
            status = mw_star_is_cut(star) ? MW_OK : mw_group_check_rank(group, rank);
    MW_TRY(mw_star_gather(star, status, NULL, 0, NULL));
    pthread_mutex_lock(&group->remote->lock);
    group->remote->sockets = star->sockets;
    star->sockets = NULL;
    pthread_mutex_unlock(&group->remote->lock);
    return MW_OK;
}

static void shut_down(mw_remote *remote)
{
    pthread_mutex_lock(&remote->lock);
    bool running = remote->running;
    remote->running = false;
    pthread_mutex_unlock(&remote->lock);
    if (running) {
        mw_link_wake(remote->streams.link);
        pthread_join(remote->thread, NULL);
    }
    pthread_mutex_lock(&remote->lock);
    mw_streams_close(&remote->streams);
    pthread_mutex_unlock(&remote->lock);
    for (int rank = 0; remote->sockets && rank < remote->group->ranks; rank++)
        mw_descriptor_close(&remote->sockets[rank]);
}

static mw_rank_list owing_pong(const mw_remote *remote, uint64_t ticket)
{
    mw_rank_list owing = {0};
    for (int rank = 0; rank < remote->group->ranks; rank++)
        if (mw_remote_owes_pong(remote, rank, ticket))
            mw_rank_list_add(&owing, rank);
    return owing;
}

mw_status mw_remote_leave(mw_shmem *group, mw_presence how)
{
    mw_remote *remote = group->remote;
    mw_status status = MW_OK;
    uint64_t ticket = 0;
    pthread_mutex_lock(&remote->lock);
    for (int rank = 0; rank < group->ranks && status == MW_OK; rank++) {
        mw_record farewell = {MW_RECORD_FAREWELL, .value = how};
        if ((remote->peers[rank].written = mw_is_remote(group, rank)))
            status = mw_stream_append(&remote->streams, rank, &farewell, NULL, false);
    }
    if (status == MW_OK)
        status = mw_remote_ping(remote, &ticket);
    /* Those who have said farewell first still wait for an answer. */
    for (int rank = 0; rank < group->ranks; rank++)
        mw_stream_push(&remote->streams, rank, true);
    pthread_mutex_unlock(&remote->lock);

    bool broken = group->control->broken_by;
    double seconds = broken ? BROKEN_FAREWELL_SECONDS : FAREWELL_SECONDS;
    mw_patience patience =
        mw_patience_begin(seconds < group->timeout ? seconds : group->timeout, (mw_cancel){0});
    mw_waiter waiter = mw_waiter_begin(&group->control->bell);
    while (owing_pong(remote, ticket).count && mw_patience_check(&patience) == MW_OK)
        mw_waiter_pause(&waiter);
    mw_waiter_end(&waiter);
    mw_rank_list owing = owing_pong(remote, ticket);
    shut_down(remote);
    if (status == MW_OK && owing.count && !broken)
        return mw_fail(MW_ERROR_TIMEOUT, "%s did not take this rank's last puts within %g s",
                       mw_rank_list_text(&owing), patience.seconds);
    return status;
}

void mw_remote_destroy(mw_shmem *group)
{
    mw_remote *remote = group->remote;
    if (!remote)
        return;
    shut_down(remote);
    free(remote->streams.to);
    free(remote->peers);
    free(remote->polled);
    free(remote->sockets);
    free(remote);
    group->remote = NULL;
}
