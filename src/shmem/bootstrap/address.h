/* Socket addresses: IPv4, IPv6 and Unix. */
#ifndef MW_SHMEM_BOOTSTRAP_ADDRESS_H
#define MW_SHMEM_BOOTSTRAP_ADDRESS_H

#include <netinet/in.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "megaweave/status.h"

enum {
    MW_ADDRESS_TEXT_BYTES = 80
};

typedef struct mw_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    };
    socklen_t bytes;
} mw_address;

/* Resolves "host", "host:port" or "[host]:port". Without a port, it takes `port`. */
mw_status mw_address_resolve(const char *text, int port, mw_address *address);

/* The same for a name that may also be a network interface's. */
mw_status mw_address_of_this_host(const char *text, mw_address *address);

/* These three are not for Unix sockets. */
void *mw_address_ip(const mw_address *address, size_t *bytes);
int mw_address_port(const mw_address *address);
void mw_address_set_port(mw_address *address, int port);

bool mw_address_is_loopback(const mw_address *address);
const char *mw_address_text(const mw_address *address, char text[MW_ADDRESS_TEXT_BYTES]);

/* The name of the interface that has `address`, in IF_NAMESIZE bytes; false if none has. */
bool mw_address_interface(const mw_address *address, char *name);

#endif
