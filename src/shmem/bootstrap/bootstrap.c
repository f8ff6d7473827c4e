#include "shmem/bootstrap/bootstrap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/sizes.h"
#include "shmem/process.h"

/* How long a member that gives up may take to say so. */
#define PARTING_SECONDS 0.5
/* All ranks run out of time at about the same moment. So the hub goes on listening for those who
 * were themselves waiting, which over UCX includes a survey, and the members outwait the hub. */
#define HUB_GRACE_SECONDS 1.5
#define MEMBER_GRACE_SECONDS 3.0

/* A failure's message takes the place of the data. */
typedef struct header {
    uint32_t status;
    uint32_t bytes;
} header;

static mw_status send_message(int fd, mw_status status, const void *data, size_t bytes,
                              mw_deadline *deadline)
{
    header head = {.status = status, .bytes = (uint32_t)bytes};
    MW_TRY(mw_socket_send(fd, &head, sizeof head, deadline));
    return mw_socket_send(fd, data, bytes, deadline);
}

/* Gives a message to a failed transfer with `member`. */
static mw_status explain(const mw_bootstrap *bootstrap, int member, mw_status status)
{
    int rank = mw_bootstrap_rank(bootstrap, member);
    switch (status) {
    case MW_ERROR_PEER:
        return mw_fail(status, "rank %d left or died while the group was forming", rank);
    case MW_ERROR_TIMEOUT:
        return mw_fail(status, "rank %d did not answer within %g s while the group was forming",
                       rank, bootstrap->deadline.seconds);
    case MW_ERROR_CANCELLED:
        return mw_fail(status, "rank %d was cancelled while the group was forming",
                       mw_bootstrap_rank(bootstrap, bootstrap->index));
    default:
        return status;
    }
}

static mw_status read_header(mw_bootstrap *bootstrap, int member, header *head,
                             mw_deadline *deadline)
{
    return explain(bootstrap, member,
                   mw_socket_receive(bootstrap->sockets[member], head, sizeof *head, deadline));
}

/* A message that has begun is read to its end, also if time runs out meanwhile. */
static mw_status read_body(mw_bootstrap *bootstrap, int member, header head, void *data,
                           size_t bytes)
{
    char text[MW_MESSAGE_BYTES] = "";
    if (head.status == MW_OK ? head.bytes != bytes : head.bytes >= sizeof text)
        return mw_fail(MW_ERROR_MISMATCH, "rank %d sent a malformed message",
                       mw_bootstrap_rank(bootstrap, member));
    mw_deadline deadline = mw_deadline_begin(HUB_GRACE_SECONDS, bootstrap->deadline.cancel);
    deadline.at = mw_max(deadline.at, bootstrap->deadline.at);
    MW_TRY(explain(bootstrap, member,
                   mw_socket_receive(bootstrap->sockets[member], head.status ? text : data,
                                     head.bytes, &deadline)));
    return head.status ? mw_fail((mw_status)head.status, "%s", text) : MW_OK;
}

mw_status mw_bootstrap_fail(mw_bootstrap *bootstrap, mw_status status, bool own)
{
    char text[MW_MESSAGE_BYTES];
    int length = own ? snprintf(text, sizeof text, "rank %d could not open the group: ",
                                mw_bootstrap_rank(bootstrap, bootstrap->index))
                     : 0;
    snprintf(text + length, sizeof text - (size_t)length, "%s", mw_last_error());
    bool shared = status == MW_ERROR_TIMEOUT || (!own && status == MW_ERROR_MISMATCH);
    mw_deadline brief = mw_deadline_begin(PARTING_SECONDS, (mw_cancel){0});
    for (int member = 0; member < bootstrap->count; member++) {
        if (bootstrap->sockets[member] < 0)
            continue;
        send_message(bootstrap->sockets[member], shared ? status : MW_ERROR_PEER, text,
                     strlen(text), &brief);
        shutdown(bootstrap->sockets[member], SHUT_WR);
    }
    return status;
}

/* A member has waited in vain: for the hub, or in a wait of its `own` for another rank. Only the
 * hub knows whom everybody was waiting for, and if it is silent, it may have held up that rank too.
 */
static mw_status ask_hub(mw_bootstrap *bootstrap, bool own)
{
    mw_failure first;
    mw_failure_keep(&first, mw_bootstrap_fail(bootstrap, MW_ERROR_TIMEOUT, own));
    mw_deadline grace = mw_deadline_begin(MEMBER_GRACE_SECONDS, bootstrap->deadline.cancel);
    header head;
    MW_TRY(read_header(bootstrap, 0, &head, &grace));
    if (own || head.status == MW_OK)
        return mw_failure_raise(&first);
    return read_body(bootstrap, 0, head, NULL, 0);
}

mw_status mw_bootstrap_receive(mw_bootstrap *bootstrap, int member, void *data, size_t bytes)
{
    header head;
    mw_status status = read_header(bootstrap, member, &head, &bootstrap->deadline);
    if (status == MW_ERROR_TIMEOUT && bootstrap->index != 0)
        return ask_hub(bootstrap, false);
    if (status == MW_OK)
        status = read_body(bootstrap, member, head, data, bytes);
    if (status == MW_OK || bootstrap->index == 0)
        return status;
    return mw_bootstrap_fail(bootstrap, status, false);
}

void mw_bootstrap_announce(mw_bootstrap *bootstrap)
{
    /* A member that has gone is noticed by the next call. */
    for (int member = 1; member < bootstrap->count; member++)
        send_message(bootstrap->sockets[member], MW_OK, NULL, 0, &bootstrap->deadline);
}

bool mw_bootstrap_is_cut(const mw_bootstrap *bootstrap)
{
    for (int member = 0; bootstrap && member < bootstrap->count; member++) {
        struct pollfd entry = {.fd = bootstrap->sockets[member], .events = POLLRDHUP};
        if (entry.fd >= 0 && poll(&entry, 1, 0) > 0)
            return true;
    }
    return false;
}

void mw_bootstrap_close(mw_bootstrap *bootstrap)
{
    for (int member = 0; bootstrap->sockets && member < bootstrap->count; member++)
        mw_descriptor_close(&bootstrap->sockets[member]);
    free(bootstrap->sockets);
    bootstrap->sockets = NULL;
}

/* Takes the members as they come, so that a silent one does not hide another's failure. Those that
 * have been heard stay watched, since they may yet die or give up. Time that runs out, here or for
 * one of those, is no failure: it leaves `awaited` at the first member that has not been heard. */
static mw_status hear_members(mw_bootstrap *bootstrap, struct pollfd *entries, size_t bytes,
                              char *all, mw_deadline *deadline, int *awaited)
{
    while (*awaited < bootstrap->count) {
        mw_status status = mw_socket_poll(entries, bootstrap->count, INT32_MAX, deadline);
        if (status != MW_OK)
            return status == MW_ERROR_TIMEOUT ? MW_OK : explain(bootstrap, *awaited, status);
        for (int member = 1; member < bootstrap->count; member++) {
            if (!entries[member].revents)
                continue;
            status = mw_bootstrap_receive(bootstrap, member, all + (size_t)member * bytes, bytes);
            if (status == MW_ERROR_TIMEOUT && entries[member].events != POLLIN)
                return MW_OK;
            MW_TRY(status);
            entries[member].events = POLLRDHUP;
        }
        while (*awaited < bootstrap->count && entries[*awaited].events != POLLIN)
            ++*awaited;
    }
    return MW_OK;
}

static mw_status collect(mw_bootstrap *bootstrap, struct pollfd *entries, size_t bytes, char *all)
{
    entries[0].fd = -1;
    for (int member = 1; member < bootstrap->count; member++)
        entries[member] = (struct pollfd){.fd = bootstrap->sockets[member], .events = POLLIN};
    int awaited = 1;
    MW_TRY(hear_members(bootstrap, entries, bytes, all, &bootstrap->deadline, &awaited));
    if (awaited == bootstrap->count)
        return MW_OK;

    int late = awaited;
    mw_deadline grace = mw_deadline_begin(HUB_GRACE_SECONDS, bootstrap->deadline.cancel);
    while (awaited < bootstrap->count && mw_now() < grace.at) {
        for (int member = 1; member < bootstrap->count; member++)
            if (entries[member].events != POLLIN)
                entries[member].fd = -1;
        MW_TRY(hear_members(bootstrap, entries, bytes, all, &grace, &awaited));
    }
    return explain(bootstrap, awaited < bootstrap->count ? awaited : late, MW_ERROR_TIMEOUT);
}

mw_status mw_bootstrap_gather(mw_bootstrap *bootstrap, mw_status status, const void *own,
                              size_t bytes, void *all)
{
    char nothing = 0;
    all = bytes ? all : &nothing;
    size_t total = bytes * (size_t)bootstrap->count;
    if (status == MW_ERROR_TIMEOUT && bootstrap->index != 0)
        return ask_hub(bootstrap, true);
    if (status != MW_OK)
        return mw_bootstrap_fail(bootstrap, status, true);
    if (bootstrap->index != 0) {
        /* If the hub has gone, its last message says why. */
        send_message(bootstrap->sockets[0], MW_OK, own, bytes, &bootstrap->deadline);
        return mw_bootstrap_receive(bootstrap, 0, all, total);
    }
    struct pollfd *entries = calloc((size_t)bootstrap->count, sizeof *entries);
    if (!entries)
        return mw_bootstrap_fail(bootstrap, mw_fail(MW_ERROR_MEMORY, "out of memory"), true);
    if (bytes)
        memcpy(all, own, bytes);
    status = collect(bootstrap, entries, bytes, all);
    free(entries);
    for (int member = 1; member < bootstrap->count && status == MW_OK; member++) {
        status = send_message(bootstrap->sockets[member], MW_OK, all, total, &bootstrap->deadline);
        /* Others may have been answered for the last time, so a death is left to what follows. */
        status = status == MW_ERROR_PEER ? MW_OK : explain(bootstrap, member, status);
    }
    return status == MW_OK ? MW_OK : mw_bootstrap_fail(bootstrap, status, false);
}

/* An empty message goes before each pair, so that a failure can take its place. */
static mw_status send_pair(mw_bootstrap *bootstrap, int member, const int pair[2])
{
    int fd = bootstrap->sockets[member];
    MW_TRY(explain(bootstrap, member, send_message(fd, MW_OK, NULL, 0, &bootstrap->deadline)));
    return explain(bootstrap, member, mw_socket_send_pair(fd, pair, &bootstrap->deadline));
}

static mw_status receive_pair(mw_bootstrap *bootstrap, int member, int pair[2])
{
    MW_TRY(mw_bootstrap_receive(bootstrap, member, NULL, 0));
    return explain(bootstrap, member,
                   mw_socket_receive_pair(bootstrap->sockets[member], pair, &bootstrap->deadline));
}

static mw_status share_as_hub(mw_bootstrap *bootstrap, int (*pairs)[2])
{
    for (int member = 1; member < bootstrap->count; member++)
        MW_TRY(receive_pair(bootstrap, member, pairs[member]));
    /* One member at a time, since descriptors in flight count against the limit of open files. */
    for (int member = 1; member < bootstrap->count; member++) {
        for (int owner = 0; owner < bootstrap->count; owner++)
            if (owner != member)
                MW_TRY(send_pair(bootstrap, member, pairs[owner]));
        MW_TRY(mw_bootstrap_receive(bootstrap, member, NULL, 0));
    }
    return MW_OK;
}

static mw_status share_as_member(mw_bootstrap *bootstrap, int (*pairs)[2])
{
    if (send_pair(bootstrap, 0, pairs[bootstrap->index]) == MW_ERROR_SYSTEM)
        return MW_ERROR_SYSTEM;
    for (int owner = 0; owner < bootstrap->count; owner++)
        if (owner != bootstrap->index)
            MW_TRY(receive_pair(bootstrap, 0, pairs[owner]));
    return explain(bootstrap, 0,
                   send_message(bootstrap->sockets[0], MW_OK, NULL, 0, &bootstrap->deadline));
}

mw_status mw_bootstrap_share(mw_bootstrap *bootstrap, int (*pairs)[2])
{
    mw_status status =
        bootstrap->index ? share_as_member(bootstrap, pairs) : share_as_hub(bootstrap, pairs);
    return status == MW_OK ? MW_OK
                           : mw_bootstrap_fail(bootstrap, status, status == MW_ERROR_SYSTEM);
}
