/* What the host form keeps of a block. No sanitizer watches it, since all its warps change it. */
#ifndef TESTS_CUDA_HOST_STATE_H
#define TESTS_CUDA_HOST_STATE_H

#include <semaphore.h>

#include "fiber.h"
#include "warp.h"

namespace host
{

enum {
    /* The odd part keeps the tops of the stacks in different sets of the cache. */
    STACK_BYTES = (128 << 10) + 4096 + 320,
    MAX_COPIES = 128,
    MAX_SHARED_BYTES = 99 << 10,
    WORD_BYTES = 4,
    KNOWN_REGIONS = 256
};

struct copy {
    row data;
    row *to;
    int64_t group;
};

struct thread {
    fiber stack;
    int index;
    site waits_at;
    int64_t begun, landed; /* Copies. */
    int64_t groups;
};

struct warp {
    uint32_t runnable, paused; /* A bit for each lane. */
    int meeting, at_barrier;   /* Counts of lanes. */
    bool has_acquired;
    site where;
    void (*combine)(void *const *);
    void *operands[LANES];
    void *context;
    uint32_t ordered; /* The time of its last barrier of either kind. */
};

struct block {
    const grid *launch;
    int index;
    uint64_t random;
    char *shared;
    char *stacks;
    fiber home;
    thread *running;
    int at_barrier, ended;
    site where;
    uint32_t barriers;
    unsigned pause;
    /* Tokens for ThreadSanitizer. A warp may be at one barrier before another has left the last. */
    uint64_t gates[2];
    warp warps[WARPS];
    thread threads[THREADS];
    copy copies[MAX_COPIES][THREADS]; /* A ring for each thread. */
    block *next_idle;
    sem_t returned;

    /* For watch.cpp. The time rises at each barrier of either kind. */
    uint32_t time, ordered;
    const void *atomic_at;
    region known[KNOWN_REGIONS]; /* A cache, by page. */
    uint32_t writes[MAX_SHARED_BYTES / WORD_BYTES], reads[MAX_SHARED_BYTES / WORD_BYTES];
};

inline bool is_within(const void *address, size_t bytes, const void *base, size_t size)
{
    return bytes <= size && (uintptr_t)address - (uintptr_t)base <= size - bytes;
}

/* All that the block's threads have done precedes all that they will do. */
void watch_barrier(block *self);

extern constinit thread_local block *current __attribute__((tls_model("initial-exec")));

} // namespace host

#endif
