#include "replay/costs.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/eventcount.h"
#include "base/sizes.h"
#include "timing.h"

enum {
    ROUNDS = 21,
    EXCHANGES = 1000,
    YIELDS = 16,
    /* After so long, a waiter sleeps. */
    ASLEEP_US = 1000
};

static _Alignas(MW_CACHE_LINE) _Atomic int turn;
static _Alignas(MW_CACHE_LINE) _Atomic int64_t risen;
static mw_eventcount eventcount;

/* Each side waits for its turn, and passes it on: a read and a write, which both move the line. */
static void exchange(int side, int count)
{
    for (int i = 0; i < count; i++) {
        while (atomic_load(&turn) % 2 != side)
            continue;
        atomic_fetch_add(&turn, 1);
    }
}

static void *answer(void *unused)
{
    exchange(1, ROUNDS * EXCHANGES);
    return unused;
}

static void *rise_when_rung(void *unused)
{
    for (int round = 0; round < ROUNDS; round++) {
        mw_waiter waiter = mw_waiter_begin(&eventcount);
        while (risen >= 0)
            mw_waiter_pause(&waiter);
        risen = mw_now();
        mw_waiter_end(&waiter);
    }
    return unused;
}

void replay_move_to(int n)
{
    static cpu_set_t allowed;
    if (!CPU_COUNT(&allowed))
        sched_getaffinity(0, sizeof allowed, &allowed);
    cpu_set_t one;
    CPU_ZERO(&one);
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && n-- == 0)
            CPU_SET(core, &one);
    if (sched_setaffinity(0, sizeof one, &one))
        require(mw_fail(MW_ERROR_SYSTEM, "the replay needs two cores"));
}

static pthread_t start_other(void *(*main)(void *))
{
    pthread_t thread;
    replay_move_to(1);
    if (pthread_create(&thread, NULL, main, NULL))
        require(mw_fail(MW_ERROR_SYSTEM, "cannot start a thread"));
    replay_move_to(0);
    return thread;
}

static int64_t measure_transfer(void)
{
    double times[ROUNDS];
    pthread_t thread = start_other(answer);
    for (int round = 0; round < ROUNDS; round++) {
        int64_t began = mw_now();
        exchange(0, EXCHANGES);
        times[round] = (double)(mw_now() - began) / (4 * EXCHANGES);
    }
    pthread_join(thread, NULL);
    return (int64_t)median(times, ROUNDS);
}

static void measure_eventcount(replay_costs *costs)
{
    double syscalls[ROUNDS];
    double wakes[ROUNDS];
    double rises[ROUNDS];
    pthread_t thread = start_other(rise_when_rung);
    for (int round = 0; round < ROUNDS; round++) {
        usleep(ASLEEP_US);
        risen = -1;
        int64_t began = mw_now();
        mw_eventcount_notify(&eventcount);
        int64_t rung = mw_now();
        while (risen < 0)
            continue;
        wakes[round] = (double)(rung - began);
        rises[round] = (double)mw_max(0, risen - rung);
        began = mw_now();
        for (int i = 0; i < YIELDS; i++)
            sched_yield();
        syscalls[round] = (double)(mw_now() - began) / YIELDS;
    }
    pthread_join(thread, NULL);
    costs->syscall = (int64_t)median(syscalls, ROUNDS);
    costs->wake = (int64_t)median(wakes, ROUNDS);
    costs->rise = (int64_t)median(rises, ROUNDS);
}

replay_costs replay_measure_costs(int64_t transfer)
{
    replay_costs costs = {.transfer = transfer ? transfer : measure_transfer()};
    measure_eventcount(&costs);
    return costs;
}
