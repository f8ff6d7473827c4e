#include "runtime/pool.h"

#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "base/thread.h"
#include "megaweave/launch.h"

/* Returns false when the pool closes. It claims a slot with fetch-sub: all threads come at
 * once, and CAS would contend. */
static bool claim_slot(mw_pool *pool)
{
    mw_waiter waiter = mw_waiter_begin(&pool->start);
    waiter.is_untimed = true;
    bool has_slot = false;
    while (!has_slot && !atomic_load_explicit(&pool->is_closed, memory_order_relaxed)) {
        if (atomic_load_explicit(&pool->slots, memory_order_relaxed) > 0)
            has_slot = atomic_fetch_sub(&pool->slots, 1) > 0;
        else
            mw_waiter_pause(&waiter);
    }
    mw_waiter_end(&waiter);
    return has_slot;
}

static void *serve(void *context)
{
    mw_pool *pool = context;
    while (claim_slot(pool)) {
        pool->work(pool->argument);
        atomic_fetch_add(&pool->returned, 1);
        mw_eventcount_notify(&pool->finish);
    }
    return NULL;
}

static void add_threads(mw_pool *pool, int count)
{
    mw_array *threads = &pool->threads;
    while (threads->count < count &&
           mw_array_append(threads, NULL, 1, sizeof(pthread_t)) == MW_OK) {
        pthread_t *thread = (pthread_t *)threads->data + threads->count - 1;
        if (mw_thread_start("megaweave", serve, pool, thread) != MW_OK) {
            threads->count--;
            break;
        }
    }
}

void mw_pool_run(void *context, int count, void (*work)(void *), void *argument)
{
    mw_pool *pool = context;
    if (pool->threads.count < count - 1)
        add_threads(pool, count - 1);
    pool->work = work;
    pool->argument = argument;
    atomic_store_explicit(&pool->returned, 0, memory_order_relaxed);
    atomic_store_explicit(&pool->slots, count - 1, memory_order_release);
    mw_eventcount_notify(&pool->start);
    work(argument);
    int joined = count - 1 - (int)mw_max(0, atomic_exchange(&pool->slots, 0));
    mw_waiter waiter = mw_waiter_begin(&pool->finish);
    while (atomic_load_explicit(&pool->returned, memory_order_acquire) < joined)
        mw_waiter_pause(&waiter);
    mw_waiter_end(&waiter);
}

void mw_pool_close(mw_pool *pool)
{
    atomic_store(&pool->is_closed, true);
    mw_eventcount_notify(&pool->start);
    for (int64_t i = 0; i < pool->threads.count; i++)
        pthread_join(((pthread_t *)pool->threads.data)[i], NULL);
    mw_pool_forget(pool);
}

void mw_pool_forget(mw_pool *pool)
{
    free(pool->threads.data);
    memset(pool, 0, sizeof *pool);
}

void mw_team_run_openmp(void *context, int count, void (*work)(void *), void *argument)
{
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned) = NULL;
    memcpy((void *)&parallel, (const void *)&context, sizeof parallel);
    parallel(work, argument, (unsigned)count, 0);
}

int mw_default_workers(void)
{
    return mw_machine_cores();
}
