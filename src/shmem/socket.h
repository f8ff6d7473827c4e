/* Stream sockets whose every wait has a deadline. All descriptors here are kept (process.h). */
#ifndef MW_SHMEM_SOCKET_H
#define MW_SHMEM_SOCKET_H

#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "megaweave/status.h"

typedef struct mw_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    };
    socklen_t bytes;
} mw_address;

typedef struct mw_patience {
    double seconds;
    int64_t deadline;
    int64_t polled; /* When the hook was last asked. */
    mw_cancel cancel;
} mw_patience;

mw_patience mw_patience_begin(double seconds, mw_cancel cancel);

/* MW_ERROR_CANCELLED or MW_ERROR_TIMEOUT, without a message, if it is time to give up. */
mw_status mw_patience_check(mw_patience *patience);

/* Polls for at most `milliseconds`. Fails as mw_patience_check does, or with MW_ERROR_SYSTEM and a
 * message. */
mw_status mw_socket_poll(struct pollfd *entries, int count, int milliseconds,
                         mw_patience *patience);

mw_status mw_socket_bind(const mw_address *address, int *fd);

/* Sets `fd` to -1, and errno, if nobody answers there now. */
mw_status mw_socket_connect(const mw_address *address, mw_patience *patience, int *fd);

/* Sets `fd` to -1 if nobody waits, or if a Unix socket's caller is another user. */
mw_status mw_socket_accept(int listener, int *fd);

/* These fail without a message: as mw_patience_check does, or with MW_ERROR_PEER if the other side
 * has hung up. */
mw_status mw_socket_send(int fd, const void *data, size_t bytes, mw_patience *patience);
mw_status mw_socket_receive(int fd, void *data, size_t bytes, mw_patience *patience);

/* Likewise for a pair of descriptors, over a Unix socket; MW_ERROR_SYSTEM comes with a message. */
mw_status mw_socket_send_pair(int fd, const int pair[2], mw_patience *patience);
mw_status mw_socket_receive_pair(int fd, int pair[2], mw_patience *patience);

#endif
