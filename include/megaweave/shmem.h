/* One-sided communication between the ranks of a group, over a symmetric heap.
 *
 * Collective calls: all ranks make the same ones in the same order, one thread of a rank at a time.
 * If the calls or their arguments differ, or one rank refuses, all ranks fail and the group stays
 * usable. Other calls are thread-safe unless they say otherwise.
 *
 * The caller closes each group that it opens. The group owns its blocks, which last until they are
 * freed or it is closed. Of the caller's pointers it keeps only the cancel hook's.
 *
 * Waits end with an error at the timeout, on the cancel hook, or when a rank that they wait for is
 * gone. That breaks the group on all ranks: close it and open another.
 *
 * A forked child inherits neither a group nor its heap. Ranks trust each other, and traffic between
 * hosts is not encrypted. */
#ifndef MEGAWEAVE_SHMEM_H
#define MEGAWEAVE_SHMEM_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mw_shmem mw_shmem;

/* Made by rank 0 and given to the others by the host program. It holds a secret. */
typedef struct mw_shmem_id {
    unsigned char bytes[60];
} mw_shmem_id;

/* A null pointer to this struct means all defaults. */
typedef struct mw_shmem_options {
    size_t size;       /* sizeof(mw_shmem_options) */
    double timeout;    /* Seconds that a wait may last. 0: MEGAWEAVE_TIMEOUT, or 600. */
    mw_cancel cancel;  /* Polled by any thread that waits, for as long as the group is open. */
    size_t heap_limit; /* Bytes that the heap may grow to. 0: MEGAWEAVE_HEAP_LIMIT, or memory. */
} mw_shmem_options;

typedef enum mw_signal_op {
    MW_SIGNAL_SET = 0,
    MW_SIGNAL_ADD = 1
} mw_signal_op;

/* Of a signal, on the left, with a value. Both are unsigned. */
typedef enum mw_comparison {
    MW_COMPARE_EQ = 0,
    MW_COMPARE_NE = 1,
    MW_COMPARE_GT = 2,
    MW_COMPARE_GE = 3,
    MW_COMPARE_LT = 4,
    MW_COMPARE_LE = 5
} mw_comparison;

#define MW_ANY_RANK (-1)

typedef struct mw_shmem_state {
    size_t size; /* sizeof(mw_shmem_state), set by the caller */
    double timeout;
    int64_t heap_limit; /* The least of all ranks. */
    int64_t heap_bytes; /* In live blocks. */
    int64_t blocks;
    int broken;
} mw_shmem_state;

typedef struct mw_shmem_block {
    void *address;
    size_t bytes;
} mw_shmem_block;

/* ---- Forming a group ---- */

/* An id for ranks on this host. If MEGAWEAVE_ENDPOINT is set, it is instead for all ranks that
 * reach this host on the network that leads to that endpoint. */
MW_API mw_status mw_shmem_id_create(mw_shmem_id *id);

/* An id for ranks that reach this host at `address`: a name, a numeric address or a network
 * interface. Null means this host only, which opens no port. */
MW_API mw_status mw_shmem_id_create_at(const char *address, mw_shmem_id *id);

/* Collective. A process may be in several groups at once, each with an id of its own. */
MW_API mw_status mw_shmem_open(const mw_shmem_id *id, int rank, int ranks,
                               const mw_shmem_options *options, mw_shmem **group);

/* Collective over all ranks that mwrun, torchrun, mpirun or srun started. Without a launcher, the
 * group has one rank. Where nothing tells the job from others, it fails and asks for MEGAWEAVE_JOB.
 */
MW_API mw_status mw_shmem_open_from_environment(const mw_shmem_options *options, mw_shmem **group);

/* Not collective. Delivers this rank's puts and ends its membership: calls on the group fail from
 * now on, those that other threads wait in too. Blocks stay mapped until mw_shmem_close. A process
 * that calls exit leaves its groups. */
MW_API mw_status mw_shmem_leave(mw_shmem *group);

/* Not collective. Leaves the group and unmaps its heap, so no other thread may be using either.
 * Later calls with the handle fail with MW_ERROR_STATE. Takes null. */
MW_API mw_status mw_shmem_close(mw_shmem *group);

/* ---- Looking at it ---- */

/* A null group counts as rank 0 of 1. */
MW_API int mw_shmem_rank(const mw_shmem *group);
MW_API int mw_shmem_ranks(const mw_shmem *group);

/* How `rank` is reached: the constant "local", "ucx" or "vendor". Null if there is no such rank. */
MW_API const char *mw_shmem_transport(const mw_shmem *group, int rank);

/* These two also work on a broken group. The second writes the first `capacity` live blocks, by
 * rising address, and sets `count` to the number of all. */
MW_API mw_status mw_shmem_query(mw_shmem *group, mw_shmem_state *state);
MW_API mw_status mw_shmem_blocks(mw_shmem *group, mw_shmem_block *blocks, size_t capacity,
                                 size_t *count);

/* Fails if the group is broken, or if `rank` is known to have left or died; with MW_ANY_RANK, if
 * any rank is known to have died. It neither waits nor breaks the group. */
MW_API mw_status mw_shmem_check(mw_shmem *group, int rank);

/* Loads what the transport "local", "ucx" or "vendor" needs, and describes it in `detail`. If it
 * cannot be used, the call fails and says why. */
MW_API mw_status mw_shmem_probe(const char *transport, char *detail, size_t capacity);

/* Whether the library that MEGAWEAVE_SHMEM_LIBRARY names has `symbol`. It fails only if that
 * library cannot be loaded. */
MW_API mw_status mw_shmem_vendor_has(const char *symbol, int *exists);

/* ---- Collective calls ---- */

/* The block is zeroed and backed by memory, and on return every rank may be written to. It never
 * moves. `alignment` is 0 or a power of two up to 2 MiB; blocks are aligned to at least 64. */
MW_API mw_status mw_shmem_alloc(mw_shmem *group, size_t bytes, size_t alignment, void **block);

/* Gives the block's memory back to the system. Takes null, if all ranks pass it. */
MW_API mw_status mw_shmem_free(mw_shmem *group, void *block);

/* On return, all that any rank put before its call is in place. */
MW_API mw_status mw_shmem_barrier(mw_shmem *group);

/* Fills `target`, which has room for `bytes` of each rank, with their sources in rank order. Both
 * may be any memory, and `source` may be this rank's part of `target`. */
MW_API mw_status mw_shmem_all_gather(mw_shmem *group, void *target, const void *source,
                                     size_t bytes);

/* The same, and fails with MW_ERROR_MISMATCH if two ranks give different texts as the `form` of
 * their data, such as "float32 [2, 3]". Its first 127 bytes count. An empty or null form, and a
 * rank that calls mw_shmem_all_gather, agree with any. */
MW_API mw_status mw_shmem_all_gather_as(mw_shmem *group, void *target, const void *source,
                                        size_t bytes, const char *form);

/* Stands in for a collective call that this rank cannot make. The others' calls fail with `reason`;
 * this one returns MW_OK once they have been told. */
MW_API mw_status mw_shmem_refuse(mw_shmem *group, const char *reason);

/* ---- One-sided calls ----
 *
 * Symmetric memory is named by this rank's address of it, and a range must lie in one live block.
 * A signal is a symmetric uint64_t, aligned to 8 bytes. */

/* Where `rank`'s copy of `address` is mapped in this process; null for a rank reached over UCX. */
MW_API mw_status mw_shmem_pointer(mw_shmem *group, const void *address, int rank, void **pointer);

/* `source` is any memory, and may be reused on return. What has been put arrives even if this
 * process then ends. These need no call from `rank`, and over TCP wait only while the network is
 * behind. A signal becomes visible after all that the same thread has put to that rank.
 *
 * What is put to a rank that has left is dropped. A put to one that is known to have died or to be
 * cut off fails with MW_ERROR_PEER, which does not break the group. */
MW_API mw_status mw_shmem_put(mw_shmem *group, void *target, const void *source, size_t bytes,
                              int rank);
MW_API mw_status mw_shmem_put_signal(mw_shmem *group, void *target, const void *source,
                                     size_t bytes, uint64_t *signal, uint64_t value,
                                     mw_signal_op op, int rank);
MW_API mw_status mw_shmem_signal(mw_shmem *group, uint64_t *signal, uint64_t value, mw_signal_op op,
                                 int rank);

/* Reads `rank`'s copy of the symmetric `source` into any memory. That rank must stay in the group
 * until the call returns. */
MW_API mw_status mw_shmem_get(mw_shmem *group, void *target, const void *source, size_t bytes,
                              int rank);

/* Waits until this rank's `signal` compares as asked with `value`, and acquires what was put before
 * it. `seen` may be null. The wait fails as soon as the rank `from` is gone; with MW_ANY_RANK, as
 * soon as one rank has died or all others have left. */
MW_API mw_status mw_shmem_wait(mw_shmem *group, const uint64_t *signal, mw_comparison comparison,
                               uint64_t value, int from, uint64_t *seen);

/* Waits until all earlier puts and signals of this rank are in place, or their rank has ended. If a
 * rank is cut off and may live on without them, this fails with MW_ERROR_PEER, which does not break
 * the group. So do mw_shmem_leave and mw_shmem_close, which still leave it. */
MW_API mw_status mw_shmem_quiet(mw_shmem *group);

#ifdef __cplusplus
}
#endif
#endif
