/* Waiting for a condition: spin briefly, then sleep on an eventcount that the other side notifies.
 *
 *     mw_waiter waiter = mw_waiter_begin(eventcount);
 *     while (!condition())
 *         if (mw_waiter_pause(&waiter) && (deadline passed, or cancelled))
 *             break;
 *     mw_waiter_end(&waiter);
 *
 * The other side makes the condition true and then calls mw_eventcount_notify. */
#ifndef MW_BASE_EVENTCOUNT_H
#define MW_BASE_EVENTCOUNT_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* How often a waiter wakes to look at deadlines, peers and the cancel hook. Raising it delays
 * Ctrl-C, and the notice of a dead rank. */
#define MW_TICK_MS 50
#define MW_TICK_NS (MW_TICK_MS * 1000000L)

/* How many sleepers one thread wakes. Each costs it some microseconds, so a crowd wakes itself. */
#define MW_EVENTCOUNT_FANOUT 2

/* All zero at first. It may lie in memory that processes share. */
typedef struct mw_eventcount {
    _Atomic uint32_t epoch;
    _Atomic uint32_t sleepers;
    uint32_t relay; /* Only its address is used: those who were notified wait there to be woken. */
} mw_eventcount;

typedef struct mw_waiter {
    mw_eventcount *eventcount;
    int64_t began; /* mw_now() of the first pause that read the clock; 0 before it. */
    int64_t ticked;
    uint32_t spins;
    uint32_t epoch;
    bool is_untimed; /* Set it to sleep until notified, without ticks. */
    bool listed;     /* Counted among the eventcount's sleepers. */
} mw_waiter;

void mw_eventcount_wake(mw_eventcount *eventcount);

/* Costs one fence while nobody sleeps. */
static inline void mw_eventcount_notify(mw_eventcount *eventcount)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&eventcount->sleepers, memory_order_relaxed))
        mw_eventcount_wake(eventcount);
}

static inline mw_waiter mw_waiter_begin(mw_eventcount *eventcount)
{
    return (mw_waiter){.eventcount = eventcount};
}

/* Lets time pass. Returns true about once every MW_TICK_NS. */
bool mw_waiter_pause(mw_waiter *waiter);

static inline void mw_waiter_end(mw_waiter *waiter)
{
    if (waiter->listed)
        atomic_fetch_sub_explicit(&waiter->eventcount->sleepers, 1, memory_order_relaxed);
    waiter->listed = false;
}

#endif
