#include "shmem/bootstrap/socket.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/eventcount.h"
#include "shmem/process.h"

mw_status mw_socket_poll(struct pollfd *entries, int count, int milliseconds, mw_deadline *deadline)
{
    MW_TRY(mw_deadline_check(deadline));
    if (poll(entries, (nfds_t)count, milliseconds < MW_TICK_MS ? milliseconds : MW_TICK_MS) >= 0)
        return MW_OK;
    if (errno != EINTR)
        return mw_fail(MW_ERROR_SYSTEM, "cannot watch %d connections (%m): raise ulimit -n", count);
    for (int i = 0; i < count; i++)
        entries[i].revents = 0;
    return MW_OK;
}

static mw_status await(int fd, short events, mw_deadline *deadline)
{
    struct pollfd entry = {.fd = fd, .events = events};
    while (!entry.revents)
        MW_TRY(mw_socket_poll(&entry, 1, MW_TICK_MS, deadline));
    return MW_OK;
}

static mw_status create(const mw_address *address, int *fd)
{
    *fd = mw_descriptor_keep(
        socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (*fd < 0)
        return mw_fail_errno("cannot make a socket");
    int on = 1;
    if (address->any.sa_family != AF_UNIX) {
        setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        setsockopt(*fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    }
    return MW_OK;
}

static void discard(int *fd, int error)
{
    mw_descriptor_close(fd);
    errno = error;
}

mw_status mw_socket_bind(const mw_address *address, int *fd)
{
    MW_TRY(create(address, fd));
    if (bind(*fd, &address->any, address->bytes) == 0)
        return MW_OK;
    discard(fd, errno);
    return mw_fail(MW_ERROR_SYSTEM, "%m");
}

/* Any user may bind or call an abstract Unix socket. */
static bool is_another_user(int fd)
{
    mw_address own = {.bytes = sizeof own.local};
    if (getsockname(fd, &own.any, &own.bytes) == 0 && own.any.sa_family != AF_UNIX)
        return false;
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) || peer.uid != geteuid();
}

mw_status mw_socket_connect(const mw_address *address, mw_deadline *deadline, int *fd)
{
    MW_TRY(create(address, fd));
    int error = connect(*fd, &address->any, address->bytes) ? errno : 0;
    mw_status status = MW_OK;
    if (error == EINPROGRESS) {
        socklen_t bytes = sizeof error;
        status = await(*fd, POLLOUT, deadline);
        if (status == MW_OK)
            getsockopt(*fd, SOL_SOCKET, SO_ERROR, &error, &bytes);
    }
    if (!error && is_another_user(*fd))
        error = EACCES;
    if (error)
        discard(fd, error == EINPROGRESS ? ETIMEDOUT : error);
    return status;
}

mw_status mw_socket_accept(int listener, int *fd)
{
    *fd = mw_descriptor_keep(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (*fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        return mw_fail_errno("cannot accept a connection");
    if (*fd >= 0 && is_another_user(*fd))
        mw_descriptor_close(fd);
    return MW_OK;
}

/* After a transfer that moved nothing: waits until another try makes sense. */
static mw_status stalled(ssize_t moved, int fd, short events, mw_deadline *deadline)
{
    if (moved == 0 || (errno != EAGAIN && errno != EINTR))
        return MW_ERROR_PEER;
    return await(fd, events, deadline);
}

mw_status mw_socket_send(int fd, const void *data, size_t bytes, mw_deadline *deadline)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t moved = send(fd, (const char *)data + done, bytes - done, MSG_NOSIGNAL);
        if (moved > 0)
            done += (size_t)moved;
        else
            MW_TRY(stalled(moved, fd, POLLOUT, deadline));
    }
    return MW_OK;
}

mw_status mw_socket_receive(int fd, void *data, size_t bytes, mw_deadline *deadline)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t moved = recv(fd, (char *)data + done, bytes - done, 0);
        if (moved > 0)
            done += (size_t)moved;
        else
            MW_TRY(stalled(moved, fd, POLLIN, deadline));
    }
    return MW_OK;
}

typedef struct parcel {
    struct msghdr message;
    struct iovec vector;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))];
} parcel;

static struct cmsghdr *parcel_prepare(parcel *p)
{
    memset(p, 0, sizeof *p);
    p->vector = (struct iovec){.iov_base = &p->byte, .iov_len = 1};
    p->message.msg_iov = &p->vector;
    p->message.msg_iovlen = 1;
    p->message.msg_control = p->control;
    p->message.msg_controllen = sizeof p->control;
    return (struct cmsghdr *)p->control;
}

mw_status mw_socket_send_pair(int fd, const int pair[2], mw_deadline *deadline)
{
    parcel p;
    struct cmsghdr *header = parcel_prepare(&p);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(2 * sizeof(int));
    memcpy(CMSG_DATA(header), pair, 2 * sizeof(int));
    for (ssize_t moved; (moved = sendmsg(fd, &p.message, MSG_NOSIGNAL)) <= 0;) {
        if (errno == ETOOMANYREFS)
            return mw_fail(MW_ERROR_SYSTEM, "cannot pass a heap on: raise ulimit -n");
        MW_TRY(stalled(moved, fd, POLLOUT, deadline));
    }
    return MW_OK;
}

mw_status mw_socket_receive_pair(int fd, int pair[2], mw_deadline *deadline)
{
    parcel p;
    struct cmsghdr *header = parcel_prepare(&p);
    for (ssize_t moved; (moved = recvmsg(fd, &p.message, MSG_CMSG_CLOEXEC)) <= 0;)
        MW_TRY(stalled(moved, fd, POLLIN, deadline));
    pair[0] = pair[1] = -1;
    for (size_t i = 0; i < 2 && header->cmsg_len >= CMSG_LEN((i + 1) * sizeof(int)); i++) {
        memcpy(&pair[i], CMSG_DATA(header) + i * sizeof(int), sizeof(int));
        pair[i] = mw_descriptor_keep(pair[i]);
    }
    if (pair[0] < 0 || pair[1] < 0)
        return mw_fail(MW_ERROR_SYSTEM, "cannot receive a peer's heap: raise ulimit -n");
    return MW_OK;
}
