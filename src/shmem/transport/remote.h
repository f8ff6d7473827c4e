/* The transport to ranks whose segments are not mapped here.
 *
 * Each operation is a record in the stream to that rank, whose progress thread checks it and
 * applies it with the processor's own copies and atomics. */
#ifndef MW_SHMEM_TRANSPORT_REMOTE_H
#define MW_SHMEM_TRANSPORT_REMOTE_H

#include "shmem/bootstrap/bootstrap.h"
#include "shmem/group.h"
#include "shmem/transport/stream.h"

/* Collective over the bootstrap, whose connections it takes over. Reaches all peers that have no
 * transport yet. Messages that lack `key` are ignored. */
mw_status mw_remote_open(mw_shmem *group, mw_bootstrap *bootstrap, uint64_t key);

/* Waits until what has been put to `rank` no longer depends on this process, and has
 * mw_remote_quiet answer for it. */
mw_status mw_remote_commit(mw_shmem *group, int rank);

/* Fails, without breaking the group, if a rank may live on without what was committed to it. */
mw_status mw_remote_quiet(mw_shmem *group);

/* A quiet that fails and breaks the group if any peer has died or cannot be reached. */
mw_status mw_remote_confirm(mw_shmem *group);

/* Asks all peers whom they wait for, and gives them a moment to answer. `tick` is called
 * meanwhile. The answers last until the next survey. */
void mw_remote_survey(mw_shmem *group, void (*tick)(void *context), void *context);
void mw_remote_read_answer(mw_shmem *group, int rank, mw_rank_set *awaited);

/* Delivers what is queued, tells the peers, and closes the connections. */
mw_status mw_remote_leave(mw_shmem *group, mw_presence how);

/* Takes a group that has no such peers. */
void mw_remote_destroy(mw_shmem *group);

/* ---- Between connections.c; remote.c, which sends; receive.c; and progress.c ---- */

typedef enum mw_record_kind {
    MW_RECORD_PUT = 1,  /* The data goes to `offset`. */
    MW_RECORD_SET,      /* The signal at `offset` becomes `value`, */
    MW_RECORD_ADD,      /* or rises by it. */
    MW_RECORD_NOTE,     /* The data is an mw_note. */
    MW_RECORD_GET,      /* The data is a uint64_t: that many bytes from `offset` are wanted, */
    MW_RECORD_REPLY,    /* and come in one or more of these, with the same `value`. */
    MW_RECORD_PING,     /* Answered, once all before it is in place, */
    MW_RECORD_PONG,     /* with the same `value`. */
    MW_RECORD_VERDICT,  /* The data says why the group is broken. */
    MW_RECORD_FAREWELL, /* `value` is an mw_presence. */
    MW_RECORD_QUESTION, /* Whom does the reader wait for? */
    MW_RECORD_ANSWER    /* The data is an mw_rank_set. */
} mw_record_kind;

enum {
    /* The most that one get asks for at once, and so has queued at the peer. */
    MW_GET_BYTES = 4 << 20
};

/* A get under way. */
typedef struct mw_fetch {
    struct mw_fetch *next;
    uint64_t ticket;
    int rank;
    char *target;
    _Atomic uint64_t missing;
} mw_fetch;

/* Atomic fields may be read without the lock. */
typedef struct mw_remote_peer {
    _Atomic int presence;
    _Atomic uint64_t pinged;
    _Atomic uint64_t ponged;
    _Atomic uint64_t committed; /* The least ticket whose pong confirms what was committed. */
    atomic_bool asked;          /* And has not answered. */
    mw_rank_set answer;
    bool written; /* Since the last ping. */
    bool told;
    bool heard;            /* Since the progress thread last looked. */
    atomic_bool suspected; /* Its connection to the hub has ended. */
    int64_t quiet_from;    /* When it was last heard, once it is suspected or its link is lost. */
} mw_remote_peer;

typedef struct mw_remote {
    mw_shmem *group;
    pthread_mutex_t lock;
    mw_streams streams;
    mw_remote_peer *peers;
    uint64_t tickets;
    mw_fetch *fetches;
    mw_failure fault; /* Found under the lock, and so not yet announced. */
    /* A forked child keeps UCX's connections open, but not these. So their end is the sure sign of
     * a death, which the hub passes on. */
    int *sockets;
    struct pollfd *polled;
    pthread_t thread;
    bool running;
} mw_remote;

extern const mw_transport mw_remote_transport;

static inline bool mw_is_remote(const mw_shmem *group, int rank)
{
    return group->peers[rank].transport == &mw_remote_transport;
}

/* Without the hub, a rank that has died cannot be told from one that is cut off. */
static inline bool mw_remote_lacks_hub(const mw_remote *remote)
{
    return remote->peers[0].suspected;
}

/* Fails if a peer was cut off before it confirmed what was committed to it. */
mw_status mw_remote_check_delivery(const mw_remote *remote);

/* With the lock held: queues a whole record, and sends it without delay. */
mw_status mw_remote_send(mw_remote *remote, int rank, mw_record record, const void *data);

/* With the lock held: pings the peers that were written to. Returns the round's ticket. */
mw_status mw_remote_ping(mw_remote *remote, uint64_t *ticket);
bool mw_remote_owes_pong(const mw_remote *remote, int rank, uint64_t ticket);

/* The progress thread, with the remote as its argument. It ends when `running` is cleared. */
void *mw_remote_progress(void *argument);

/* The streams' `deliver`, with the remote as its context. */
void mw_remote_apply(void *context, int source, const mw_record *record, const char *data);

#endif
