#include "base/eventcount.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

enum {
    /* Pauses before a waiter starts to offer its core to others. Raising it wastes that long at
     * each wait where threads outnumber cores. */
    SPINS = 128,
    /* How long it offers the core before it sleeps. Raising it burns idle cores; lowering it adds
     * a wake-up of some 50 us to more waits. */
    YIELD_NS = 300000
};

static inline void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb" ::: "memory");
#endif
}

void mw_eventcount_wake(mw_eventcount *eventcount)
{
    atomic_fetch_add(&eventcount->epoch, 1);
    if (atomic_load_explicit(&eventcount->sleepers, memory_order_relaxed) <= MW_EVENTCOUNT_FANOUT ||
        syscall(SYS_futex, &eventcount->epoch, FUTEX_REQUEUE, MW_EVENTCOUNT_FANOUT, (long)INT_MAX,
                &eventcount->relay, 0) < 0)
        syscall(SYS_futex, &eventcount->epoch, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Whoever is woken wakes the next ones. So while any wait at the relay, one is about to. */
static void sleep_on(mw_eventcount *eventcount, uint32_t rings, const struct timespec *limit)
{
    bool is_woken = syscall(SYS_futex, &eventcount->epoch, FUTEX_WAIT, rings, limit, NULL, 0) == 0;
    if (is_woken && atomic_load(&eventcount->sleepers) > 1)
        syscall(SYS_futex, &eventcount->relay, FUTEX_WAKE, MW_EVENTCOUNT_FANOUT, NULL, NULL, 0);
}

bool mw_waiter_pause(mw_waiter *waiter)
{
    if (waiter->spins < SPINS) {
        waiter->spins++;
        relax();
        return false;
    }
    int64_t now = mw_now();
    if (!waiter->began)
        waiter->began = waiter->ticked = now;
    if (now - waiter->began < YIELD_NS) {
        sched_yield();
        return false;
    }
    if (!waiter->is_untimed && now - waiter->ticked >= MW_TICK_NS) {
        waiter->ticked = now;
        return true;
    }
    mw_eventcount *eventcount = waiter->eventcount;
    if (waiter->listed) {
        struct timespec rest = {.tv_nsec = MW_TICK_NS - (now - waiter->ticked)};
        sleep_on(eventcount, waiter->epoch, waiter->is_untimed ? NULL : &rest);
    } else {
        atomic_fetch_add(&eventcount->sleepers, 1);
        waiter->listed = true;
    }
    /* The caller looks at its condition between this and the next sleep, so no notification is
     * lost. */
    waiter->epoch = atomic_load(&eventcount->epoch);
    atomic_thread_fence(memory_order_seq_cst);
    return false;
}
