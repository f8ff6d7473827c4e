/* What a launch and a task cost when they do nothing. Prints lines of "name microseconds". */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "megaweave/megaweave.h"
#include "timing.h"

enum {
    TASKS = 4096,
    CHAIN = 16,
    ROUNDS = 41
};

static mw_status nothing(const mw_task *task)
{
    (void)task;
    return MW_OK;
}

/* So many stages, each of which waits for the one before, group by group. */
static mw_program *build(mw_workspace *workspace, int stages, int64_t groups, int64_t tiles)
{
    mw_graph *graph = NULL;
    require(mw_graph_create("empty", 1, &graph));
    mw_tensor_spec spec = {
        .size = sizeof spec, .name = "t", .rows = groups, .columns = tiles, .parts = groups};
    mw_access access = {mw_graph_tensor(graph, &spec), MW_WRITE, MW_OWN, 1};
    for (int i = 0; i < stages; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        mw_graph_stage(graph, &(mw_stage_spec){.size = sizeof(mw_stage_spec),
                                               .name = name,
                                               .task = "nothing",
                                               .accesses = &access,
                                               .access_count = 1});
    }
    return program_from(workspace, graph);
}

static void on_openmp(void *context, int count, void (*work)(void *), void *argument)
{
    (void)context;
#pragma omp parallel num_threads(count)
    work(argument);
}

static void report(const char *name, mw_program *program, mw_team team, int launches, int tasks)
{
    mw_launch_options options = {.size = sizeof options, .team = team};
    mw_call call = {.size = sizeof call, .options = &options};
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        int64_t start = mw_now();
        for (int i = 0; i < launches; i++)
            require(mw_program_run(program, &call));
        times[round] = (double)(mw_now() - start) * 1e-3 / launches / tasks;
    }
    printf("%s %.4f\n", name, median(times, ROUNDS));
    mw_program_destroy(program);
}

int main(void)
{
    mw_workspace *workspace = NULL;
    require(mw_workspace_create(NULL, &workspace));
    require(mw_task_register(
        &(mw_task_type){.size = sizeof(mw_task_type), .name = "nothing", .run = nothing}));
    int workers = mw_default_workers();
    mw_team pool = {0};
    report("tile", build(workspace, 1, 1, TASKS), pool, 4, TASKS);
    report("chain", build(workspace, CHAIN, TASKS / CHAIN, 1), pool, 4, TASKS);
    report("pool", build(workspace, 1, 1, workers), pool, 1000, 1);
    report("openmp", build(workspace, 1, 1, workers), (mw_team){.run = on_openmp}, 1000, 1);
    mw_workspace_destroy(workspace);
    return 0;
}
