/* What hooks.h puts in place of the runtime's threads, waits and shared memory. */
#ifndef BENCH_REPLAY_THREADS_H
#define BENCH_REPLAY_THREADS_H

#include <pthread.h>
#include <stdbool.h>

typedef enum replay_access {
    REPLAY_LOAD,
    REPLAY_STORE,
    REPLAY_UPDATE
} replay_access;

struct mw_eventcount;
struct mw_launch;
struct mw_waiter;

/* Returns when the access is due, so that the one which follows takes effect in virtual order. */
void replay_touch(const void *address, replay_access access);

bool replay_pause(struct mw_waiter *waiter);
void replay_wake(struct mw_eventcount *eventcount);

int replay_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*main)(void *),
                  void *argument);
int replay_join(pthread_t thread, void **result);
pthread_t replay_self(void);

/* The runtime's own mw_launch_execute. */
void replay_execute(struct mw_launch *launch);

#endif
