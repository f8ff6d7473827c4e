/* Stream sockets whose every wait has a deadline. All descriptors here are kept (process.h). */
#ifndef MW_SHMEM_BOOTSTRAP_SOCKET_H
#define MW_SHMEM_BOOTSTRAP_SOCKET_H

#include <poll.h>

#include "shmem/bootstrap/address.h"
#include "shmem/deadline.h"

/* Polls for at most `milliseconds`. Fails as mw_deadline_check does, or with MW_ERROR_SYSTEM and a
 * message. */
mw_status mw_socket_poll(struct pollfd *entries, int count, int milliseconds,
                         mw_deadline *deadline);

mw_status mw_socket_bind(const mw_address *address, int *fd);

/* Sets `fd` to -1, and errno, if nobody answers there now. */
mw_status mw_socket_connect(const mw_address *address, mw_deadline *deadline, int *fd);

/* Sets `fd` to -1 if nobody waits, or if a Unix socket's caller is another user. */
mw_status mw_socket_accept(int listener, int *fd);

/* These fail without a message: as mw_deadline_check does, or with MW_ERROR_PEER if the other side
 * has hung up. */
mw_status mw_socket_send(int fd, const void *data, size_t bytes, mw_deadline *deadline);
mw_status mw_socket_receive(int fd, void *data, size_t bytes, mw_deadline *deadline);

/* Likewise for a pair of descriptors, over a Unix socket; MW_ERROR_SYSTEM comes with a message. */
mw_status mw_socket_send_pair(int fd, const int pair[2], mw_deadline *deadline);
mw_status mw_socket_receive_pair(int fd, int pair[2], mw_deadline *deadline);

#endif
