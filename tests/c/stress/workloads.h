/* Small programs that together use all of the public interface, and go on after a failed call. */
#ifndef TESTS_STRESS_WORKLOADS_H
#define TESTS_STRESS_WORKLOADS_H

#include <stdbool.h>

#include "megaweave/megaweave.h"

typedef struct job {
    /* Set by the caller. */
    mw_shmem *group;
    int64_t tokens;
    int workers;
    const char *folder; /* For traces and dumps. */
    /* Judges a failed call, and returns whether to make it again. If not, the workload only cleans
     * up. Null: a failure fails the test. */
    bool (*recover)(struct job *j, mw_status status);
    void *context;

    bool abandoned;
    mw_workspace *workspace;
    mw_launch_options launch;
    float *values; /* Every input and weight is the start of these. */
    int64_t *ids;
    float *results;
    int64_t room, used; /* Of `results`. */
} job;

typedef struct workload {
    const char *name;
    void (*run)(job *j);
    bool takes_group;
} workload;

enum {
    WORKLOAD_EXPERTS,
    WORKLOAD_GATE,
    WORKLOAD_BLOCK,
    WORKLOAD_MHC,
    WORKLOAD_GRAPH,
    WORKLOAD_MODEL,
    WORKLOAD_ADAPTERS,
    WORKLOAD_PROFILER,
    WORKLOAD_DUMPER,
    WORKLOAD_SHMEM,
    WORKLOADS
};

extern const workload workloads[WORKLOADS];

/* Allocates and touches all that a workload needs beside the library's own memory. */
void job_prepare(job *j);
void job_free(job *j);

/* Runs it on a new workspace, and returns a hash of all its results. */
uint64_t job_run(job *j, const workload *what);

#endif
