/* Where rank 0 listens, and the secret that admits a rank: the contents of an id. */
#ifndef MW_SHMEM_BOOTSTRAP_ID_H
#define MW_SHMEM_BOOTSTRAP_ID_H

#include "megaweave/shmem.h"
#include "shmem/bootstrap/siphash.h"
#include "shmem/bootstrap/socket.h"

typedef struct mw_endpoint {
    mw_address address;
    mw_key secret;
    bool has_exit_statuses; /* The ranks are mwrun's, so exit_statuses.h tells which of them have
                               ended. */
} mw_endpoint;

/* A Unix socket, in the abstract namespace, whose name follows from the secret. */
mw_endpoint mw_endpoint_local(mw_key secret);

mw_status mw_id_read(const mw_shmem_id *id, mw_endpoint *endpoint);

/* Gives up the port that was set aside when the id was made in this process, if any. */
void mw_endpoint_release(const mw_endpoint *endpoint);

#endif
