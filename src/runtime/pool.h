/* The threads that run launches when the host program lends none. */
#ifndef MW_RUNTIME_POOL_H
#define MW_RUNTIME_POOL_H

#include <pthread.h>

#include "base/array.h"
#include "base/eventcount.h"
#include "base/sizes.h"

/* All zero at first. One thread at a time may call the functions below. */
typedef struct mw_pool {
    _Alignas(MW_CACHE_LINE) _Atomic int slots; /* How many more may join, if it is positive. */
    _Atomic bool is_closed;
    void (*work)(void *);
    void *argument;
    mw_eventcount start;
    _Alignas(MW_CACHE_LINE) _Atomic int returned;
    mw_eventcount finish;
    mw_array threads; /* pthread_t */
} mw_pool;

/* An mw_team's `run`, with an mw_pool as its context. It waits only for threads that came in time,
 * and makes do with those that the system grants. */
void mw_pool_run(void *context, int count, void (*work)(void *), void *argument);

/* Ends the threads, and leaves the pool empty. */
void mw_pool_close(mw_pool *pool);

/* The same after a fork, where the threads no longer exist. */
void mw_pool_forget(mw_pool *pool);

#endif
