/* What a launch needs of a group, beyond the public calls: keeping step, sleeping and failing.
 *
 * Every collective call is one or more steps. In a step each rank posts a note to every rank,
 * itself included, and then reads everybody's. A rank posts step n + 1 only after all notes of step
 * n have arrived, so a note stays readable until its reader posts again. One thread at a time may
 * be in a step of a group. */
#ifndef MW_SHMEM_STEP_H
#define MW_SHMEM_STEP_H

#include <stddef.h>
#include <stdint.h>

#include "base/eventcount.h"
#include "megaweave/shmem.h"

/* The most that a note can carry, in a group of `ranks`. */
#define MW_STEP_PAYLOAD_BYTES(ranks) (1152 + 16 * (size_t)(ranks))

/* The step that the next post begins. Signal r, which is signals[r * stride], reaches `number` when
 * rank r's note is here. Read it with acquire order. */
typedef struct mw_step {
    uint64_t number;
    const uint64_t *signals;
    int64_t stride;
} mw_step;

/* Fails if the group is broken, or was opened by the process that forked this one. */
mw_status mw_step_next(mw_shmem *group, mw_step *step);

/* Posts without waiting. `call` names the kind of collective call, such as "barrier", in at most 23
 * characters. A rank that refuses the call passes its `refusal` in place of a payload. */
mw_status mw_step_post(mw_shmem *group, const char *call, const char *refusal, const void *payload,
                       size_t bytes);

/* Sleeps until all notes of the posted step are here. A failure breaks the group. */
mw_status mw_step_wait(mw_shmem *group);

/* Once all notes are here: MW_ERROR_PEER with the lowest refusing rank and its reason, or else
 * MW_ERROR_MISMATCH with a rank that made another call. Then it fails on all ranks alike, and the
 * group stays usable. */
mw_status mw_step_check(mw_shmem *group);

/* A whole step of a call that this rank's `status` may refuse, with the thread's last error as the
 * reason. A rank that refuses gets its own failure back. */
mw_status mw_step_run(mw_shmem *group, const char *call, mw_status status, const void *payload,
                      size_t bytes);

/* Fails as all ranks do when `rank` has refused `call`. */
mw_status mw_step_refused(int rank, const char *call, const char *reason);

/* The payload of `rank` in the checked step, aligned to 8 bytes. */
const void *mw_step_payload(const mw_shmem *group, int rank);

/* mw_shmem_put_signal that adds, or with a null `signal` mw_shmem_put, for one who drains the group
 * later. Over UCX, it may leave the put queued in this process. Data without a signal waits for
 * more. */
mw_status mw_group_queue_put(mw_shmem *group, void *target, const void *source, size_t bytes,
                             uint64_t *signal, uint64_t count, int rank);

/* Waits until all that this rank has sent arrives even if its process ends now, without closing the
 * group or calling exit. Takes no round trip over TCP, and costs nothing on one host. */
mw_status mw_group_drain(mw_shmem *group);

/* The place in its job that a launcher has given this process, if one has. */
bool mw_launcher_rank(int *rank, int *ranks);

/* Notified after each signal to this rank, and when the group breaks. */
mw_eventcount *mw_group_eventcount(mw_shmem *group);

/* Seconds that a wait for another rank may last. */
double mw_group_timeout(const mw_shmem *group);

/* For one who waits for `rank`: fails if the group is broken, or if that rank has closed it or
 * died. All that the rank signalled before it closed is visible by then, so look at the signal once
 * more before giving up. Thread-safe, and cheap enough for every 50 ms. */
mw_status mw_group_check_rank(mw_shmem *group, int rank);

/* Whether a wait cannot end without `rank`. */
typedef bool mw_needs_rank(void *context, int rank);

/* Tells those who wait for this rank whom it waits for. That lapses unless it is done every tick.
 */
void mw_group_show_wait(mw_shmem *group, mw_needs_rank *needs, void *context);

/* For a wait that has run out. It follows the other ranks' waits to the ranks that wait for nobody,
 * and puts those at the head of the thread's last error, unless that names them already: it names
 * the rank `named`, or with MW_ANY_RANK all that are needed. Returns MW_ERROR_TIMEOUT. */
mw_status mw_group_blame(mw_shmem *group, mw_needs_rank *needs, void *context, int named);

/* Breaks the group for good: waits and later calls fail on every rank, naming this rank and
 * `reason`. The first reason sticks. Thread-safe, and keeps the thread's last error. */
void mw_group_break(mw_shmem *group, const char *reason);

/* Has `finish` called before this rank closes the group or exits, while the group still works. */
void mw_group_before_leaving(mw_shmem *group, void (*finish)(mw_shmem *group));

#endif
