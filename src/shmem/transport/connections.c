/* The life of the remote transport: reaching the peers, and taking leave of them. */
#include <net/if.h>
#include <stdlib.h>
#include <string.h>

#include "base/thread.h"
#include "shmem/transport/remote.h"

/* How long a rank that leaves waits for its last messages to arrive. */
#define FAREWELL_SECONDS 10.0
#define BROKEN_FAREWELL_SECONDS 0.5

static void find_interface(const mw_shmem *group, const mw_bootstrap *bootstrap, char *name)
{
    for (int rank = 0; rank < group->ranks; rank++) {
        mw_address own = {.bytes = sizeof own.local};
        if (bootstrap->sockets[rank] >= 0 &&
            !getsockname(bootstrap->sockets[rank], &own.any, &own.bytes) &&
            !mw_address_is_loopback(&own) && mw_address_interface(&own, name))
            return;
    }
    *name = '\0';
}

/* Names the interface that leads to the other hosts, or none if that is not known. A rank that has
 * reached the hub over loopback takes the hub's. */
static mw_status choose_interface(const mw_shmem *group, mw_bootstrap *bootstrap,
                                  char name[IF_NAMESIZE])
{
    find_interface(group, bootstrap, name);
    char(*names)[IF_NAMESIZE] = calloc((size_t)group->ranks, sizeof *names);
    if (!names)
        return mw_bootstrap_fail(bootstrap, mw_fail(MW_ERROR_MEMORY, "out of memory for addresses"),
                                 true);
    mw_status status = mw_bootstrap_gather(bootstrap, MW_OK, name, sizeof *names, names);
    if (group->heap.sharers == group->ranks || !*name)
        snprintf(name, IF_NAMESIZE, "%.*s", IF_NAMESIZE - 1,
                 group->heap.sharers == group->ranks ? "lo" : names[0]);
    free(names);
    return status;
}

static mw_status create(mw_shmem *group, const char *interface, uint64_t key)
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
    return mw_streams_open(&remote->streams, *interface ? interface : NULL);
}

static mw_status connect_all(mw_shmem *group, mw_bootstrap *bootstrap, mw_status status)
{
    size_t ranks = (size_t)group->ranks;
    size_t bytes = 0;
    const void *own = status == MW_OK ? mw_link_address(group->remote->streams.link, &bytes) : NULL;
    size_t *sizes = calloc(ranks, sizeof *sizes);
    if (!sizes && status == MW_OK)
        status = mw_fail(MW_ERROR_MEMORY, "out of memory for %zu addresses", ranks);
    status = mw_bootstrap_gather(bootstrap, status, &bytes, sizeof bytes, sizes);
    size_t stride = bytes;
    for (size_t rank = 0; sizes && rank < ranks; rank++)
        stride = sizes[rank] > stride ? sizes[rank] : stride;
    free(sizes);
    MW_TRY(status);

    char *all = calloc(ranks + 1, stride + 1);
    if (!all || !own) {
        free(all);
        return mw_bootstrap_fail(bootstrap, mw_fail(MW_ERROR_MEMORY, "out of memory for addresses"),
                                 true);
    }
    memcpy(all + ranks * stride, own, bytes);
    mw_status shared = mw_bootstrap_gather(bootstrap, MW_OK, all + ranks * stride, stride, all);
    for (int rank = 0; rank < group->ranks && shared == MW_OK && status == MW_OK; rank++)
        if (mw_is_remote(group, rank))
            status =
                mw_link_connect(group->remote->streams.link, rank, all + (size_t)rank * stride);
    free(all);
    MW_TRY(shared);
    return mw_bootstrap_gather(bootstrap, status, NULL, 0, NULL);
}

static mw_status start_thread(mw_remote *remote)
{
    remote->running = true;
    mw_status status =
        mw_thread_start("megaweave-ucx", mw_remote_progress, remote, &remote->thread);
    if (status != MW_OK)
        remote->running = false;
    return status;
}

mw_status mw_remote_open(mw_shmem *group, mw_bootstrap *bootstrap, uint64_t key)
{
    char interface[IF_NAMESIZE] = "";
    MW_TRY(choose_interface(group, bootstrap, interface));
    sigset_t mask = mw_thread_block_signals();
    mw_status status = create(group, interface, key);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    MW_TRY(connect_all(group, bootstrap, status));
    status = start_thread(group->remote);

    /* A round trip to each peer shows now, and not in the first launch, who cannot be reached. It
     * has a whole timeout, and so must the exchange that reports on it. */
    bootstrap->deadline = mw_deadline_begin(group->timeout, group->cancel);
    if (status == MW_OK)
        status = mw_remote_quiet(group);
    for (int rank = 0; rank < group->ranks && status == MW_OK; rank++)
        if (mw_is_remote(group, rank) && !group->remote->peers[rank].ponged)
            status = mw_bootstrap_is_cut(bootstrap) ? MW_OK : mw_group_check_rank(group, rank);
    MW_TRY(mw_bootstrap_gather(bootstrap, status, NULL, 0, NULL));
    pthread_mutex_lock(&group->remote->lock);
    group->remote->sockets = bootstrap->sockets;
    bootstrap->sockets = NULL;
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
    /* Only a group that has formed has the sockets. */
    mw_streams_close(&remote->streams, remote->sockets != NULL);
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
    mw_deadline deadline =
        mw_deadline_begin(seconds < group->timeout ? seconds : group->timeout, (mw_cancel){0});
    mw_waiter waiter = mw_waiter_begin(&group->control->eventcount);
    while (owing_pong(remote, ticket).count && mw_deadline_check(&deadline) == MW_OK)
        mw_waiter_pause(&waiter);
    mw_waiter_end(&waiter);
    mw_rank_list owing = owing_pong(remote, ticket);
    shut_down(remote);
    if (status == MW_OK && owing.count && !broken)
        return mw_fail(MW_ERROR_TIMEOUT, "%s did not take this rank's last puts within %g s",
                       mw_rank_list_text(&owing), deadline.seconds);
    return status == MW_OK && !broken ? mw_remote_check_delivery(remote) : status;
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
