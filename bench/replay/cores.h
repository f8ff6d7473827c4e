/* Simulated cores: coroutines of one thread, each with a virtual clock. The one whose clock is
 * earliest runs, and is charged the real time that its instructions take.
 *
 * An atomic access to a cache line that the core does not hold costs a transfer. A line makes one
 * transfer at a time, for reads too. A write takes the line from all other cores. */
#ifndef BENCH_REPLAY_CORES_H
#define BENCH_REPLAY_CORES_H

#include <stdbool.h>
#include <stdint.h>

enum {
    REPLAY_MAX_CORES = 64
};

/* In nanoseconds. */
typedef struct replay_costs {
    int64_t transfer; /* Of a cache line from one core to another. */
    int64_t syscall;  /* One that finds nothing to do. */
    int64_t wake;     /* What the waker pays for each sleeper. */
    int64_t rise;     /* From then until the sleeper runs. */
    int64_t step;     /* If not 0, it stands for the real time from each access to the next. */
} replay_costs;

typedef struct replay_line {
    uintptr_t address;
    uint64_t holders; /* A bit for each core. */
    int64_t free_at;
    int64_t reads, writes; /* Those that cost a transfer. */
} replay_line;

/* Makes the calling thread core 0, at time 0. It must join the others before replay_cores_end. */
void replay_cores_begin(const replay_costs *costs);
void replay_cores_end(void);

/* Returns the calling core's clock. Until replay_continue, the core is not charged. */
int64_t replay_stop(void);

/* Lets so much time pass, in which the other cores catch up. */
void replay_continue(int64_t nanoseconds);

/* The line that was touched after `line`, or the first one, or null. */
replay_line *replay_next_line(const replay_line *line);

/* Sleepers that have been woken since the last call. */
int64_t replay_take_wakes(void);

#endif
