/* Who runs a launch: how many workers, and on whose threads.
 *
 * A call copies the options, so threads may share them. The caller owns the team and the contexts,
 * which are not used once the call has returned. */
#ifndef MEGAWEAVE_LAUNCH_H
#define MEGAWEAVE_LAUNCH_H

#include <stddef.h>

#include "megaweave/status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Threads that the host program lends. `run` calls `work(argument)` on the calling thread and on up
 * to `count - 1` others, and returns when all of these calls have returned. Fewer threads than
 * `count` are fine. */
typedef struct mw_team {
    void (*run)(void *context, int count, void (*work)(void *), void *argument);
    void *context;
} mw_team;

/* A null pointer to this struct means all defaults. */
typedef struct mw_launch_options {
    size_t size;  /* sizeof(mw_launch_options) */
    int workers;  /* 0: mw_default_workers(). */
    mw_team team; /* A null `run`: the library's own pool, which sleeps when idle. */
    mw_cancel cancel;

    /* For debugging a graph. A checked launch tests what the verifier cannot know: that tables
     * written during the launch, and each tile's regions, stay inside their tensors, and that no
     * two tiles of a stage write one place. MEGAWEAVE_CHECK=1 checks all launches. */
    int checked;
    unsigned shuffle; /* If not 0, a seed for taking ready tasks in random order. */

    /* For a workspace on a GPU: the cudaStream_t to launch on, or null for the default stream.
     * There `workers` counts blocks, of which each SM has at most one. By default all have one, or
     * on several ranks seven in eight. `team` and `checked` have no effect. */
    void *stream;
} mw_launch_options;

/* A `run` for an OpenMP team. Its context is the address of that runtime's GOMP_parallel. It is as
 * thread-safe as that function. */
MW_API void mw_team_run_openmp(void *context, int count, void (*work)(void *), void *argument);

/* The cores that this process may use, by its affinity mask and its cgroup's quota. Thread-safe. */
MW_API int mw_default_workers(void);

/* The NUMA nodes on which the calling thread may run. Thread-safe, as is the next. */
MW_API int mw_numa_nodes(void);

/* Shares that thread's processors out among `ranks` as mwrun does. Returns how many `rank` gets,
 * and writes the first `capacity` of their numbers. */
MW_API int mw_cpus_of_rank(int rank, int ranks, int *numbers, int capacity);

#ifdef __cplusplus
}
#endif
#endif
