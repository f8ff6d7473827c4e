/* Runs a function on forked ranks.
 *
 * cmocka's assertions work in a rank, on any of its threads: one that fails ends the rank, and then
 * the test. So does a sanitizer's report, a leak included. The test's own process must not have
 * started threads, which TSan does not follow over a fork, so even one rank is forked. */
#ifndef TESTS_SUPPORT_RANKS_H
#define TESTS_SUPPORT_RANKS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "megaweave/shmem.h"

enum {
    MAX_RANKS = 16
};

typedef struct test_rank {
    int rank;
    int ranks;
    mw_shmem *group; /* Closed after the body, unless the body closed it and left null here. */
    const void *context;
} test_rank;

typedef struct test_ranks {
    int ranks;
    const void *context;
    double timeout;  /* The group's. 0: long enough for a loaded machine. */
    unsigned killed; /* Bit r: rank r is to end by SIGKILL. */
    bool no_group;
} test_ranks;

/* Returns when all ranks have ended. */
void ranks_run(test_ranks plan, void (*body)(test_rank *self));

/* A rank is ended five minutes after its start, or after its last call of this. */
void ranks_renew_deadline(void);

/* A barrier that uses nothing of the library. */
void ranks_meet(const test_rank *self);

/* All ranks call this. Those from `first` on, `count` of them, get a new group; others get null. */
mw_shmem *ranks_open_group(const test_rank *self, int first, int count);

/* Zeroed memory that ranks forked later share with this process. */
void *shared_allocate(size_t bytes);
void shared_free(void *memory, size_t bytes);

/* Sleeps until `*counter` reaches `least`, or returns false after a minute. Signal-safe. */
bool await_counter(const atomic_int *counter, int least);

void sleep_seconds(double seconds);

#endif
