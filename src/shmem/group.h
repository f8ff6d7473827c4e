/* The inside of a group.
 *
 * Each rank owns a segment: its control block, then its mailbox, then its heap. Ranks on one host
 * map each other's. Transports name a place by its offset in the heap. */
#ifndef MW_SHMEM_GROUP_H
#define MW_SHMEM_GROUP_H

#include <pthread.h>

#include "base/error.h"
#include "base/sizes.h"
#include "shmem/bootstrap/id.h"
#include "shmem/heap/blocks.h"
#include "shmem/process.h"
#include "shmem/ranks.h"
#include "shmem/step.h"

enum {
    /* Of every heap's start, and so the most that a block can ask for. */
    MW_HEAP_ALIGNMENT = 2 << 20,
    MW_CALL_BYTES = 24
};

typedef enum mw_presence {
    MW_PRESENT,
    MW_CLOSED,
    MW_EXITED,
    MW_DIED,
    MW_UNREACHABLE /* Its link has failed, and it is not known to have died. */
} mw_presence;

typedef struct mw_control {
    _Alignas(MW_CACHE_LINE) mw_eventcount eventcount;
    /* 1 + the mapped rank whose verdict broke the group for this one. */
    _Alignas(MW_CACHE_LINE) _Atomic int broken_by;
    _Atomic int presence;
    /* Written once, by its owner, before any broken_by points here. */
    mw_failure verdict;
    /* When its owner last said whom it waits for, and those ranks as the words of a set. */
    _Atomic int64_t waited_at;
    _Atomic uint64_t awaited[MW_MAX_RANKS / 64];
} mw_control;

/* A slot of the mailbox. A short note fits one cache line with its number. */
typedef struct mw_note {
    uint64_t number;
    char call[MW_CALL_BYTES];
    uint64_t refused; /* The payload is then the reason. */
    char payload[];
} mw_note;

#define MW_NO_SIGNAL INT64_MIN

/* Data, then a signal. Either may be missing. */
typedef struct mw_put {
    int64_t offset;
    const void *source;
    size_t bytes;
    int64_t signal;
    uint64_t value;
    mw_signal_op op;
} mw_put;

/* How one peer is reached. Ranges are checked by the caller, and all calls are thread-safe. */
typedef struct mw_transport {
    const char *name;
    mw_status (*put)(mw_shmem *group, int rank, const mw_put *put);
    mw_status (*get)(mw_shmem *group, int rank, int64_t offset, void *target, size_t bytes);
    /* Sends `bytes` of a note to this rank's slot there, its number last. */
    mw_status (*post)(mw_shmem *group, int rank, const mw_note *note, size_t bytes);
    /* Passes this rank's verdict on, without waiting. */
    void (*tell)(mw_shmem *group, int rank);
    /* Once a rank is no longer present, all that it sent is visible. */
    mw_presence (*presence)(mw_shmem *group, int rank);
} mw_transport;

extern const mw_transport mw_local_transport;

typedef struct mw_peer {
    const mw_transport *transport;
    /* These are null and -1 unless the peer's segment is mapped here. */
    mw_control *control;
    char *heap;
    int lifeline;
    _Atomic int64_t trusted_until; /* Puts do not look at its lifeline before this. */
} mw_peer;

typedef struct mw_heap {
    int fd; /* This rank's segment. */
    char *region;
    int64_t region_bytes; /* Address space for all mapped segments. */
    int64_t stride;
    int64_t limit;
    int64_t accessible; /* How far the heaps' pages may be touched. */
    int sharers;        /* Ranks that draw on this host's memory. */
    const char *limited_by;
    mw_blocks blocks;
} mw_heap;

typedef enum mw_phase {
    MW_PHASE_OPEN = 0x6d770001,
    MW_PHASE_LEFT,
    MW_PHASE_CLOSED
} mw_phase;

/* This struct outlives its group, so that a call after close is an error and not a crash. */
struct mw_shmem {
    _Atomic int phase;
    unsigned epoch;
    int rank;
    int ranks;
    mw_peer *peers;
    mw_control *control;
    struct mw_remote *remote; /* Null if all peers are mapped. */
    bool vendor;              /* The heap is the vendor library's. */
    double timeout;
    mw_cancel cancel;
    int64_t slot_bytes;
    mw_heap heap;
    int lifeline_held;
    pthread_mutex_t verdict_lock;
    pthread_mutex_t leave_lock;
    void (*_Atomic before_leaving)(mw_shmem *group);
    struct mw_shmem *older;

    /* Written at each step, so kept away from what puts read. */
    _Alignas(MW_CACHE_LINE) uint64_t step;
    mw_note *draft;
    atomic_bool in_collective;
};

/* ---- open.c, launcher.c, group.c ---- */

/* `vendor_allowed` is false for the library that stands in for a vendor's. */
mw_status mw_group_open(const mw_endpoint *endpoint, int rank, int ranks,
                        const mw_shmem_options *options, bool vendor_allowed, mw_shmem **opened);

/* For ranks that are given `place`, as host:port, and no id. See MEGAWEAVE_SECRET. */
mw_status mw_endpoint_at(const char *place, int rank, int ranks, mw_endpoint *endpoint);

/* Lists an open group, to be left at exit. */
void mw_group_register(mw_shmem *group);

/* Frees all but the struct. Only a vendor's library can fail at that. */
mw_status mw_group_release(mw_shmem *group);

/* ---- health.c ---- */

/* Fails unless the group is open in this process. It may be broken. */
mw_status mw_group_check_open(const mw_shmem *group);

/* Says why a group is not usable. */
mw_status mw_group_complain(const mw_shmem *group);

static inline mw_status mw_group_check(const mw_shmem *group)
{
    if (group && group->phase == MW_PHASE_OPEN && group->epoch == mw_process_epoch &&
        !group->control->broken_by)
        return MW_OK;
    return mw_group_complain(group);
}

/* Why the group is broken, or null. */
const mw_failure *mw_group_verdict(const mw_shmem *group);

/* Breaks the group on this rank, with a verdict that came from another. */
void mw_group_adopt_verdict(mw_shmem *group, const mw_failure *verdict);

/* Tells all peers why the group is broken, if it is. */
void mw_group_spread_verdict(mw_shmem *group);

/* What a thread waits for. */
typedef struct mw_awaited {
    bool (*done)(void *context);
    /* Null: any one rank could end it. */
    mw_needs_rank *needs;
    /* Writes a phrase such as "in barrier". */
    void (*describe)(void *context, char *text, size_t capacity);
    void *context;
} mw_awaited;

/* Sleeps on the group's eventcount until `done`. A failure breaks the group. */
mw_status mw_group_await(mw_shmem *group, const mw_awaited *awaited);

/* ---- blame.c ---- */

/* Whom the mapped `rank` waits for now: nobody if it is stopped, or not in a wait. */
void mw_group_read_wait(const mw_shmem *group, int rank, mw_rank_set *awaited);

/* ---- step.c ---- */

static inline int64_t mw_mailbox_bytes(const mw_shmem *group)
{
    return 2 * group->slot_bytes * group->ranks;
}

/* In the mailbox of the mapped rank `reader`, the slot for `writer`'s note of step `number`. */
static inline mw_note *mw_slot(const mw_shmem *group, int reader, uint64_t number, int writer)
{
    char *mailbox = (char *)(group->peers[reader].control + 1);
    return (mw_note *)(mailbox +
                       ((int64_t)(number % 2) * group->ranks + writer) * group->slot_bytes);
}

/* ---- segment.c ---- */

/* Reserves address space for `mapped` segments and makes this rank's. Sets the heap's limit. */
mw_status mw_segment_create(mw_shmem *group, int mapped, int64_t wanted_limit);

/* Maps `rank`'s segment into the `place`th part of the reserved space. */
mw_status mw_segment_map(mw_shmem *group, int rank, int place, int fd);

/* Makes a range of this rank's heap zero and backed by memory, and lets this process touch that
 * range of every mapped heap. */
mw_status mw_segment_commit(mw_shmem *group, mw_extent span);

/* Gives back the pages of a span that no block is in any longer. */
void mw_segment_discard(mw_shmem *group, mw_extent span);

void mw_segment_release(mw_shmem *group);

#endif
