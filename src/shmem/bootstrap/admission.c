/* Opening a bootstrap. The hub sends a random challenge; the caller answers with its place and a
 * keyed hash of both; only then does the hub prove the secret in turn. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/sizes.h"
#include "shmem/bootstrap/bootstrap.h"
#include "shmem/bootstrap/exit_statuses.h"
#include "shmem/process.h"
#include "shmem/ranks.h"

enum {
    /* Rises with any change to what ranks send each other, or share in memory. */
    PROTOCOL = 2,
    /* Room for callers that have proved nothing, beyond one for each member. When it is full the
     * oldest is dropped, and a member that is dropped calls again. */
    STRAYS = 64,
    /* How long a hub that has failed goes on telling latecomers why. */
    LINGER_NS = 500000000,
    LONGEST_RETRY_MS = 50,
    /* A hub that has not looked for this long was stopped, and may have missed those who came. */
    STALL_NS = 1000000000
};

#define GREETING_SECONDS 5.0

typedef struct claim {
    mw_key challenge; /* The hub's, sent back. */
    mw_key nonce;
    int32_t protocol;
    int32_t index;
    int64_t count;
    mw_key proof;
} claim;

typedef struct caller {
    int fd;
    size_t received;
    mw_key challenge;
    claim claim;
} caller;

typedef struct lobby {
    mw_bootstrap *bootstrap;
    const mw_endpoint *endpoint;
    int listener;
    int slots;
    int next_slot;
    int joined;
    int64_t looked_at;
    int64_t longest_stall;
    caller *callers;        /* By slot. */
    struct pollfd *entries; /* Slots, then members, with the listener in the place of the hub. */
    mw_failure failure;
} lobby;

static mw_key proof_of(mw_key secret, const char *side, const claim *c)
{
    return mw_key_derive(mw_key_derive_text(secret, side), c, offsetof(claim, proof));
}

static mw_status name_absent(const lobby *l)
{
    const mw_bootstrap *bootstrap = l->bootstrap;
    mw_rank_list absent = {0};
    for (int member = 1; member < bootstrap->count; member++)
        if (bootstrap->sockets[member] < 0)
            mw_rank_list_add(&absent, mw_bootstrap_rank(bootstrap, member));
    mw_fail(MW_ERROR_TIMEOUT, "%s did not join the group within %g s", mw_rank_list_text(&absent),
            bootstrap->deadline.seconds);
    if (l->longest_stall < STALL_NS)
        return MW_ERROR_TIMEOUT;
    return mw_fail(MW_ERROR_TIMEOUT, "%s, but rank %d, which admits them, stood still for %.0f s",
                   mw_last_error(), mw_bootstrap_rank(bootstrap, 0),
                   (double)l->longest_stall * 1e-9);
}

/* Fails if waiting for those who have not come is in vain. */
static mw_status check_peers_alive(const mw_bootstrap *bootstrap, const mw_endpoint *endpoint)
{
    if (mw_bootstrap_is_cut(bootstrap->outer))
        return mw_fail(MW_ERROR_PEER, "another rank failed while the group was forming");
    return endpoint->has_exit_statuses ? mw_exit_statuses_check(bootstrap) : MW_OK;
}

static mw_status greet(lobby *l)
{
    int fd = -1;
    MW_TRY(mw_socket_accept(l->listener, &fd));
    if (fd < 0)
        return MW_OK;
    caller *c = &l->callers[l->next_slot++];
    l->next_slot %= l->slots;
    mw_descriptor_close(&c->fd);
    *c = (caller){.fd = fd};
    MW_TRY(mw_random(&c->challenge, sizeof c->challenge));
    if (send(fd, &c->challenge, sizeof c->challenge, MSG_NOSIGNAL) != sizeof c->challenge)
        mw_descriptor_close(&c->fd);
    return MW_OK;
}

static mw_status check_claim(const mw_bootstrap *bootstrap, const claim *c)
{
    if (c->protocol != PROTOCOL)
        return mw_fail(MW_ERROR_MISMATCH, "rank %d runs another version of Megaweave than rank 0",
                       c->index);
    if (c->count != bootstrap->count || c->index < 1 || c->index >= bootstrap->count)
        return mw_fail(MW_ERROR_MISMATCH, "rank %d opens a group of %lld ranks, and rank 0 of %d",
                       c->index, (long long)c->count, bootstrap->count);
    if (bootstrap->sockets[c->index] >= 0)
        return mw_fail(MW_ERROR_MISMATCH, "two processes claim to be rank %d",
                       mw_bootstrap_rank(bootstrap, c->index));
    return MW_OK;
}

/* Sends the lobby's failure to one who is not among the bootstrap's members. */
static void turn_away(const lobby *l, int fd)
{
    mw_bootstrap alone = {.count = 1, .sockets = &fd};
    mw_bootstrap_fail(&alone, mw_failure_raise(&l->failure), false);
}

static void give_up(lobby *l, mw_status status)
{
    if (status == MW_OK || l->failure.status != MW_OK)
        return;
    mw_failure_keep(&l->failure, status);
    mw_bootstrap_fail(l->bootstrap, status, status == MW_ERROR_SYSTEM || status == MW_ERROR_MEMORY);
}

static void hear(lobby *l, caller *c)
{
    ssize_t moved = recv(c->fd, (char *)&c->claim + c->received, sizeof c->claim - c->received, 0);
    if (moved <= 0) {
        if (moved == 0 || (errno != EAGAIN && errno != EINTR))
            mw_descriptor_close(&c->fd);
        return;
    }
    c->received += (size_t)moved;
    if (c->received < sizeof c->claim)
        return;
    bool proved = mw_key_equal(c->claim.challenge, c->challenge) &&
                  mw_key_equal(c->claim.proof, proof_of(l->endpoint->secret, "member", &c->claim));
    mw_key answer = proved ? proof_of(l->endpoint->secret, "hub", &c->claim) : (mw_key){{0}};
    send(c->fd, &answer, sizeof answer, MSG_NOSIGNAL);
    if (proved) {
        l->joined++;
        give_up(l, check_claim(l->bootstrap, &c->claim));
        if (l->failure.status == MW_OK) {
            l->bootstrap->sockets[c->claim.index] = c->fd;
            c->fd = -1;
            return;
        }
        turn_away(l, c->fd);
    }
    mw_descriptor_close(&c->fd);
}

static mw_status serve_once(lobby *l, mw_deadline *deadline)
{
    mw_bootstrap *bootstrap = l->bootstrap;
    struct pollfd *members = l->entries + l->slots;
    for (int slot = 0; slot < l->slots; slot++)
        l->entries[slot] = (struct pollfd){.fd = l->callers[slot].fd, .events = POLLIN};
    for (int member = 0; member < bootstrap->count; member++)
        members[member] = (struct pollfd){.fd = l->failure.status ? -1 : bootstrap->sockets[member],
                                          .events = POLLRDHUP};
    members[0] = (struct pollfd){.fd = l->listener, .events = POLLIN};
    mw_status status = mw_socket_poll(l->entries, l->slots + bootstrap->count, INT32_MAX, deadline);
    int64_t now = mw_now();
    l->longest_stall = mw_max(l->longest_stall, now - l->looked_at);
    l->looked_at = now;
    if (status == MW_ERROR_CANCELLED)
        return mw_fail(status, "rank %d was cancelled while the group was forming",
                       mw_bootstrap_rank(bootstrap, 0));
    for (int member = 1; member < bootstrap->count && status == MW_OK; member++)
        if (members[member].revents)
            status = mw_bootstrap_receive(bootstrap, member, NULL, 0);
    if (status != MW_OK)
        return status == MW_ERROR_TIMEOUT ? name_absent(l) : status;
    for (int slot = 0; slot < l->slots; slot++)
        if (l->entries[slot].revents)
            hear(l, &l->callers[slot]);
    if (l->failure.status == MW_OK || bootstrap->outer)
        MW_TRY(check_peers_alive(bootstrap, l->endpoint));
    return members[0].revents ? greet(l) : MW_OK;
}

static mw_status serve(lobby *l)
{
    mw_bootstrap *bootstrap = l->bootstrap;
    while (l->joined < bootstrap->count && l->failure.status == MW_OK)
        give_up(l, serve_once(l, &bootstrap->deadline));
    if (l->failure.status == MW_ERROR_PEER || l->failure.status == MW_ERROR_MISMATCH) {
        mw_deadline brief = mw_deadline_begin(LINGER_NS * 1e-9, (mw_cancel){0});
        while (l->joined < bootstrap->count && serve_once(l, &brief) == MW_OK)
            continue;
    }
    return mw_failure_raise(&l->failure);
}

static mw_status open_hub(mw_bootstrap *bootstrap, const mw_endpoint *endpoint)
{
    lobby l = {.bootstrap = bootstrap,
               .endpoint = endpoint,
               .slots = bootstrap->count + STRAYS,
               .joined = 1,
               .looked_at = mw_now()};
    char text[MW_ADDRESS_TEXT_BYTES];
    mw_status status = mw_socket_bind(&endpoint->address, &l.listener);
    if (status == MW_OK && listen(l.listener, SOMAXCONN))
        status = mw_fail(MW_ERROR_SYSTEM, "%m");
    l.callers = calloc((size_t)l.slots, sizeof *l.callers);
    l.entries = calloc((size_t)l.slots + (size_t)bootstrap->count, sizeof *l.entries);
    if (status != MW_OK) {
        mw_fail(status, "rank %d cannot listen at %s: %s", mw_bootstrap_rank(bootstrap, 0),
                mw_address_text(&endpoint->address, text), mw_last_error());
    } else if (!l.callers || !l.entries) {
        status = mw_fail(MW_ERROR_MEMORY, "out of memory for %d connections", bootstrap->count);
    } else {
        for (int slot = 0; slot < l.slots; slot++)
            l.callers[slot].fd = -1;
        status = serve(&l);
        for (int slot = 0; slot < l.slots; slot++)
            mw_descriptor_close(&l.callers[slot].fd);
    }
    mw_descriptor_close(&l.listener);
    free(l.callers);
    free(l.entries);
    return status;
}

/* MW_ERROR_PEER means that another call may succeed. */
static mw_status introduce(mw_bootstrap *bootstrap, const mw_endpoint *endpoint, int fd)
{
    claim c = {.protocol = PROTOCOL, .index = bootstrap->index, .count = bootstrap->count};
    MW_TRY(mw_random(&c.nonce, sizeof c.nonce));
    mw_deadline brief = mw_deadline_begin(GREETING_SECONDS, bootstrap->deadline.cancel);
    brief.at = mw_min(brief.at, bootstrap->deadline.at);
    mw_status status = mw_socket_receive(fd, &c.challenge, sizeof c.challenge, &brief);
    MW_TRY(status == MW_ERROR_TIMEOUT ? MW_ERROR_PEER : status);
    c.proof = proof_of(endpoint->secret, "member", &c);
    MW_TRY(mw_socket_send(fd, &c, sizeof c, &bootstrap->deadline));
    mw_key answer;
    MW_TRY(mw_socket_receive(fd, &answer, sizeof answer, &bootstrap->deadline));
    char text[MW_ADDRESS_TEXT_BYTES];
    if (!mw_key_equal(answer, proof_of(endpoint->secret, "hub", &c)))
        return mw_fail(MW_ERROR_MISMATCH,
                       "what listens at %s is not rank 0 of this job, or has another secret",
                       mw_address_text(&endpoint->address, text));
    return MW_OK;
}

static mw_status open_member(mw_bootstrap *bootstrap, const mw_endpoint *endpoint)
{
    int *fd = &bootstrap->sockets[0];
    int error = 0;
    mw_status status = MW_OK;
    for (int pause = 1; status == MW_OK; pause = (int)mw_min(pause + 1, LONGEST_RETRY_MS)) {
        status = mw_socket_connect(&endpoint->address, &bootstrap->deadline, fd);
        error = *fd < 0 ? errno : ETIMEDOUT;
        if (*fd >= 0) {
            status = introduce(bootstrap, endpoint, *fd);
            if (status == MW_OK)
                return MW_OK;
            mw_descriptor_close(fd);
        }
        MW_TRY(check_peers_alive(bootstrap, endpoint));
        if (status == MW_OK || status == MW_ERROR_PEER)
            status = mw_socket_poll(NULL, 0, pause, &bootstrap->deadline);
    }
    char text[MW_ADDRESS_TEXT_BYTES];
    const char *place = mw_address_text(&endpoint->address, text);
    errno = error;
    if (status == MW_ERROR_TIMEOUT)
        return mw_fail(status, "rank %d did not open the group within %g s (at %s: %m)",
                       mw_bootstrap_rank(bootstrap, 0), bootstrap->deadline.seconds, place);
    if (status == MW_ERROR_CANCELLED)
        return mw_fail(status, "cancelled while waiting for rank %d to open the group",
                       mw_bootstrap_rank(bootstrap, 0));
    return status;
}

mw_status mw_bootstrap_open(mw_bootstrap *bootstrap, const mw_endpoint *endpoint)
{
    bootstrap->sockets = malloc((size_t)bootstrap->count * sizeof *bootstrap->sockets);
    if (!bootstrap->sockets)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for %d connections", bootstrap->count);
    for (int member = 0; member < bootstrap->count; member++)
        bootstrap->sockets[member] = -1;
    if (bootstrap->count == 1)
        return MW_OK;
    if (bootstrap->index != 0) {
        MW_TRY(open_member(bootstrap, endpoint));
        return mw_bootstrap_receive(bootstrap, 0, NULL, 0);
    }
    MW_TRY(open_hub(bootstrap, endpoint));
    mw_bootstrap_announce(bootstrap);
    return MW_OK;
}
