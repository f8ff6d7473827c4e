/* The connections over which a group forms: each member has one to the hub, which is member 0.
 *
 * A call that fails tells the other members why, and their calls fail with that cause. After that
 * the bootstrap can only be closed. */
#ifndef MW_SHMEM_BOOTSTRAP_BOOTSTRAP_H
#define MW_SHMEM_BOOTSTRAP_BOOTSTRAP_H

#include "shmem/bootstrap/id.h"

typedef struct mw_bootstrap {
    /* Set by the caller. */
    int index;
    int count;
    const int *ranks; /* By member, for messages; null if they are the indexes. */
    mw_deadline deadline;
    /* If a connection of this one ends while members are awaited, opening fails. May be null. */
    const struct mw_bootstrap *outer;

    int *sockets; /* By member; -1 where there is none. */
} mw_bootstrap;

/* Returns when all members have proved the endpoint's secret. Nothing listens after that. */
mw_status mw_bootstrap_open(mw_bootstrap *bootstrap, const mw_endpoint *endpoint);
void mw_bootstrap_close(mw_bootstrap *bootstrap);

/* Gives every member the `bytes` of each, in order. A member that has failed passes its `status`,
 * with its message as the thread's last error, and gets both back, unless it has timed out and
 * the hub is silent too. */
mw_status mw_bootstrap_gather(mw_bootstrap *bootstrap, mw_status status, const void *own,
                              size_t bytes, void *all);

/* Over Unix sockets: fills in the others' pairs of descriptors. They start as -1, and the caller
 * closes them, also after a failure. */
mw_status mw_bootstrap_share(mw_bootstrap *bootstrap, int (*pairs)[2]);

/* ---- Between bootstrap.c and admission.c ---- */

static inline int mw_bootstrap_rank(const mw_bootstrap *bootstrap, int member)
{
    return bootstrap->ranks ? bootstrap->ranks[member] : member;
}

/* Whether a connection has ended. Takes null. */
bool mw_bootstrap_is_cut(const mw_bootstrap *bootstrap);

/* Reads the next message of `member`, which must have `bytes` unless it reports a failure. */
mw_status mw_bootstrap_receive(mw_bootstrap *bootstrap, int member, void *data, size_t bytes);

/* The hub tells the members that all have come. */
void mw_bootstrap_announce(mw_bootstrap *bootstrap);

/* Tells the others of a failure of this member's own, or of one that it has heard of. */
mw_status mw_bootstrap_fail(mw_bootstrap *bootstrap, mw_status status, bool own);

#endif
