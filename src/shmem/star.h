/* The connections over which a group forms: each member has one to the hub, which is member 0.
 *
 * A call that fails tells the other members why, and their calls fail with that cause. After that
 * the star can only be closed. */
#ifndef MW_SHMEM_STAR_H
#define MW_SHMEM_STAR_H

#include "shmem/id.h"

typedef struct mw_star {
    /* Set by the caller. */
    int index;
    int count;
    const int *ranks; /* By member, for messages; null if they are the indexes. */
    mw_patience patience;
    /* If a connection of this one ends while members are awaited, opening fails. May be null. */
    const struct mw_star *outer;

    int *sockets; /* By member; -1 where there is none. */
} mw_star;

/* Returns when all members have proved the venue's secret. Nothing listens after that. */
mw_status mw_star_open(mw_star *star, const mw_venue *venue);
void mw_star_close(mw_star *star);

/* Gives every member the `bytes` of each, in order. A member that has failed passes its `status`,
 * with its message as the thread's last error, and gets both back. */
mw_status mw_star_gather(mw_star *star, mw_status status, const void *own, size_t bytes, void *all);

/* Over Unix sockets: fills in the others' pairs of descriptors. They start as -1, and the caller
 * closes them, also after a failure. */
mw_status mw_star_share(mw_star *star, int (*pairs)[2]);

/* ---- Between star.c and admission.c ---- */

static inline int mw_star_rank(const mw_star *star, int member)
{
    return star->ranks ? star->ranks[member] : member;
}

/* Whether a connection has ended. Takes null. */
bool mw_star_is_cut(const mw_star *star);

/* Reads the next message of `member`, which must have `bytes` unless it reports a failure. */
mw_status mw_star_receive(mw_star *star, int member, void *data, size_t bytes);

/* The hub tells the members that all have come. */
void mw_star_announce(mw_star *star);

/* Tells the others of a failure of this member's own, or of one that it has heard of. */
mw_status mw_star_fail(mw_star *star, mw_status status, bool own);

#endif
