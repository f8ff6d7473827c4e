#include "shmem/star.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "shmem/process.h"

/* How long a member that gives up may take to say so, and to hear who was missing. */
#define PARTING_SECONDS 0.5

/* A failure's message takes the place of the data. */
typedef struct header {
    uint32_t status;
    uint32_t bytes;
} header;

static mw_status send_message(int fd, mw_status status, const void *data, size_t bytes,
                              mw_patience *patience)
{
    header head = {.status = status, .bytes = (uint32_t)bytes};
    MW_TRY(mw_socket_send(fd, &head, sizeof head, patience));
    return mw_socket_send(fd, data, bytes, patience);
}

/* Gives a message to a failed transfer with `member`. */
static mw_status explain(const mw_star *star, int member, mw_status status)
{
    int rank = mw_star_rank(star, member);
    switch (status) {
    case MW_ERROR_PEER:
        return mw_fail(status, "rank %d left or died while the group was forming", rank);
    case MW_ERROR_TIMEOUT:
        return mw_fail(status, "rank %d did not answer within %g s while the group was forming",
                       rank, star->patience.seconds);
    case MW_ERROR_CANCELLED:
        return mw_fail(status, "rank %d was cancelled while the group was forming",
                       mw_star_rank(star, star->index));
    default:
        return status;
    }
}

static mw_status read_message(mw_star *star, int member, void *data, size_t bytes,
                              mw_patience *patience)
{
    int fd = star->sockets[member];
    header head;
    char text[MW_MESSAGE_BYTES] = "";
    MW_TRY(explain(star, member, mw_socket_receive(fd, &head, sizeof head, patience)));
    if (head.status == MW_OK ? head.bytes != bytes : head.bytes >= sizeof text)
        return mw_fail(MW_ERROR_MISMATCH, "rank %d sent a malformed message",
                       mw_star_rank(star, member));
    MW_TRY(explain(star, member,
                   mw_socket_receive(fd, head.status ? text : data, head.bytes, patience)));
    return head.status ? mw_fail((mw_status)head.status, "%s", text) : MW_OK;
}

mw_status mw_star_fail(mw_star *star, mw_status status, bool own)
{
    char text[MW_MESSAGE_BYTES];
    int length =
        own ? snprintf(text, sizeof text,
                       "rank %d could not open the group: ", mw_star_rank(star, star->index))
            : 0;
    snprintf(text + length, sizeof text - (size_t)length, "%s", mw_last_error());
    bool shared = !own && (status == MW_ERROR_TIMEOUT || status == MW_ERROR_MISMATCH);
    mw_patience brief = mw_patience_begin(PARTING_SECONDS, (mw_cancel){0});
    for (int member = 0; member < star->count; member++) {
        if (star->sockets[member] < 0)
            continue;
        send_message(star->sockets[member], shared ? status : MW_ERROR_PEER, text, strlen(text),
                     &brief);
        shutdown(star->sockets[member], SHUT_WR);
    }
    return status;
}

mw_status mw_star_receive(mw_star *star, int member, void *data, size_t bytes)
{
    mw_status status = read_message(star, member, data, bytes, &star->patience);
    if (status == MW_OK || star->index == 0)
        return status;
    mw_star_fail(star, status, false);
    if (status == MW_ERROR_TIMEOUT) {
        /* Only the hub knows whom everybody was waiting for. */
        mw_failure first;
        mw_failure_keep(&first, status);
        mw_patience brief = mw_patience_begin(PARTING_SECONDS, (mw_cancel){0});
        if (read_message(star, member, data, bytes, &brief) != MW_ERROR_TIMEOUT)
            mw_failure_raise(&first);
    }
    return status;
}

void mw_star_announce(mw_star *star)
{
    /* A member that has gone is noticed by the next call. */
    for (int member = 1; member < star->count; member++)
        send_message(star->sockets[member], MW_OK, NULL, 0, &star->patience);
}

bool mw_star_is_cut(const mw_star *star)
{
    for (int member = 0; star && member < star->count; member++) {
        struct pollfd entry = {.fd = star->sockets[member], .events = POLLRDHUP};
        if (entry.fd >= 0 && poll(&entry, 1, 0) > 0)
            return true;
    }
    return false;
}

void mw_star_close(mw_star *star)
{
    for (int member = 0; star->sockets && member < star->count; member++)
        mw_descriptor_close(&star->sockets[member]);
    free(star->sockets);
    star->sockets = NULL;
}

/* Takes the members as they come, so that a silent one does not hide another's failure. Those that
 * have been heard stay watched, since they may yet die or give up. */
static mw_status collect(mw_star *star, struct pollfd *entries, size_t bytes, char *all)
{
    entries[0].fd = -1;
    for (int member = 1; member < star->count; member++)
        entries[member] = (struct pollfd){.fd = star->sockets[member], .events = POLLIN};
    for (int awaited = 1; awaited < star->count;) {
        MW_TRY(explain(star, awaited,
                       mw_socket_poll(entries, star->count, INT32_MAX, &star->patience)));
        for (int member = 1; member < star->count; member++) {
            if (!entries[member].revents)
                continue;
            mw_status status = mw_star_receive(star, member, all + (size_t)member * bytes, bytes);
            if (status == MW_ERROR_TIMEOUT && entries[member].events != POLLIN)
                return explain(star, awaited, status);
            MW_TRY(status);
            entries[member].events = POLLRDHUP;
        }
        while (awaited < star->count && entries[awaited].events != POLLIN)
            awaited++;
    }
    return MW_OK;
}

mw_status mw_star_gather(mw_star *star, mw_status status, const void *own, size_t bytes, void *all)
{
    char nothing = 0;
    all = bytes ? all : &nothing;
    size_t total = bytes * (size_t)star->count;
    if (status != MW_OK)
        return mw_star_fail(star, status, true);
    if (star->index != 0) {
        /* If the hub has gone, its last message says why. */
        send_message(star->sockets[0], MW_OK, own, bytes, &star->patience);
        return mw_star_receive(star, 0, all, total);
    }
    struct pollfd *entries = calloc((size_t)star->count, sizeof *entries);
    if (!entries)
        return mw_star_fail(star, mw_fail(MW_ERROR_MEMORY, "out of memory"), true);
    if (bytes)
        memcpy(all, own, bytes);
    status = collect(star, entries, bytes, all);
    free(entries);
    for (int member = 1; member < star->count && status == MW_OK; member++) {
        status = send_message(star->sockets[member], MW_OK, all, total, &star->patience);
        /* Others may have been answered for the last time, so a death is left to what follows. */
        status = status == MW_ERROR_PEER ? MW_OK : explain(star, member, status);
    }
    return status == MW_OK ? MW_OK : mw_star_fail(star, status, false);
}

/* An empty message goes before each pair, so that a failure can take its place. */
static mw_status send_pair(mw_star *star, int member, const int pair[2])
{
    int fd = star->sockets[member];
    MW_TRY(explain(star, member, send_message(fd, MW_OK, NULL, 0, &star->patience)));
    return explain(star, member, mw_socket_send_pair(fd, pair, &star->patience));
}

static mw_status receive_pair(mw_star *star, int member, int pair[2])
{
    MW_TRY(mw_star_receive(star, member, NULL, 0));
    return explain(star, member,
                   mw_socket_receive_pair(star->sockets[member], pair, &star->patience));
}

static mw_status share_as_hub(mw_star *star, int (*pairs)[2])
{
    for (int member = 1; member < star->count; member++)
        MW_TRY(receive_pair(star, member, pairs[member]));
    /* One member at a time, since descriptors in flight count against the limit of open files. */
    for (int member = 1; member < star->count; member++) {
        for (int owner = 0; owner < star->count; owner++)
            if (owner != member)
                MW_TRY(send_pair(star, member, pairs[owner]));
        MW_TRY(mw_star_receive(star, member, NULL, 0));
    }
    return MW_OK;
}

static mw_status share_as_member(mw_star *star, int (*pairs)[2])
{
    if (send_pair(star, 0, pairs[star->index]) == MW_ERROR_SYSTEM)
        return MW_ERROR_SYSTEM;
    for (int owner = 0; owner < star->count; owner++)
        if (owner != star->index)
            MW_TRY(receive_pair(star, 0, pairs[owner]));
    return explain(star, 0, send_message(star->sockets[0], MW_OK, NULL, 0, &star->patience));
}

mw_status mw_star_share(mw_star *star, int (*pairs)[2])
{
    mw_status status = star->index ? share_as_member(star, pairs) : share_as_hub(star, pairs);
    return status == MW_OK ? MW_OK : mw_star_fail(star, status, status == MW_ERROR_SYSTEM);
}
