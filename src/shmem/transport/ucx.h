/* Messages between ranks over UCX, which is loaded at first use. They may arrive in any order.
 *
 * Each direction has a connection of its own. When a process ends, its kernel goes on sending what
 * is in a socket, but only as long as nothing comes the other way.
 *
 * One thread at a time may use a link, except for mw_link_wake. */
#ifndef MW_SHMEM_TRANSPORT_UCX_H
#define MW_SHMEM_TRANSPORT_UCX_H

#include <stdbool.h>
#include <stddef.h>

#include "megaweave/status.h"

enum {
    /* The longest message. It fits one TCP segment of UCX's, so it is not copied to be joined. */
    MW_LINK_MESSAGE_BYTES = (256 << 10) - 256
};

typedef struct mw_link mw_link;

typedef struct mw_link_setup {
    int rank;
    int ranks;
    const char *interface; /* The one to use unless the host has an RDMA device. Null: all. */
    /* Called from mw_link_progress. The data may be unaligned. */
    void (*receive)(void *context, const char *data, size_t bytes);
    void *context;
} mw_link_setup;

mw_status mw_ucx_describe(char *text, size_t capacity);

/* `link` must be closed after a failure too. */
mw_status mw_link_open(const mw_link_setup *setup, mw_link **link);

/* Abandons the sends under way. Takes null. A peer has greeted once a message of its has come. */
void mw_link_close(mw_link *link, bool all_have_greeted);

const void *mw_link_address(const mw_link *link, size_t *bytes);
mw_status mw_link_connect(mw_link *link, int rank, const void *address);

/* Whether a connection has failed. Sends to that rank then end at once. */
bool mw_link_is_lost(const mw_link *link, int rank);

/* Whether nothing more will come from that rank. */
bool mw_link_has_ended(const mw_link *link, int rank);

/* Nothing may be sent to a rank before this holds, which takes progress. */
bool mw_link_is_ready(mw_link *link, int rank);

/* Returns null if the send has ended. Otherwise `data` is in use until mw_link_finish, given the
 * result, returns true, or until the link is closed after mw_link_abandon. */
void *mw_link_send(mw_link *link, int rank, const void *data, size_t bytes);
bool mw_link_finish(mw_link *link, int rank, void *send);
void mw_link_abandon(void *send);

/* Like a send. Once it has ended, all earlier ones arrive even if this process ends. */
void *mw_link_flush(mw_link *link, int rank);

/* Returns whether anything happened. */
bool mw_link_progress(mw_link *link);

/* Returns a descriptor that polls as ready when progress is due, or -1 if it is due now. */
int mw_link_arm(mw_link *link);
void mw_link_wake(mw_link *link);

#endif
