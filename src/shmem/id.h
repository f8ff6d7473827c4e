/* Where rank 0 listens, and the secret that admits a rank: the contents of an id. */
#ifndef MW_SHMEM_ID_H
#define MW_SHMEM_ID_H

#include "megaweave/shmem.h"
#include "shmem/siphash.h"
#include "shmem/socket.h"

enum {
    MW_ADDRESS_TEXT_BYTES = 80
};

typedef struct mw_venue {
    mw_address address;
    mw_key secret;
} mw_venue;

/* A Unix socket, in the abstract namespace, whose name follows from the secret. */
mw_venue mw_venue_local(mw_key secret);

mw_status mw_id_read(const mw_shmem_id *id, mw_venue *venue);

/* Gives up the port that was set aside when the id was made in this process, if any. */
void mw_venue_release(const mw_venue *venue);

/* Resolves "host", "host:port" or "[host]:port". Without a port, it takes `port`. */
mw_status mw_address_resolve(const char *text, int port, mw_address *address);

int mw_address_port(const mw_address *address);
bool mw_address_is_loopback(const mw_address *address);
const char *mw_address_text(const mw_address *address, char text[MW_ADDRESS_TEXT_BYTES]);

/* The name of the interface that has `address`, in IF_NAMESIZE bytes; false if none has. */
bool mw_address_interface(const mw_address *address, char *name);

#endif
