/* One launch, and on the CPU what its workers share. */
#ifndef MW_RUNTIME_LAUNCH_H
#define MW_RUNTIME_LAUNCH_H

#include "base/error.h"
#include "runtime/scheduler_state.h"
#include "runtime/workspace.h"
#include "shmem/step.h"

enum {
    /* Capacities of one program whose room is known ahead. They fit into a header. */
    MW_MAX_DEMANDS = 16
};

/* A mark that is raised to the sum or the largest of what the ranks' headers tell. */
typedef struct mw_demanded {
    int32_t mark;
    mw_across across;
} mw_demanded;

struct mw_program {
    mw_workspace *workspace;
    mw_image *image;
    mw_sections sections;
    uint64_t serial;            /* No other program of the process has it. */
    const mw_task_type **types; /* For each stage. */
    int32_t *marks;             /* For each tensor with a capacity: its mark in the workspace. */
    mw_view *views;             /* For each tensor, in the current launch. */
    struct mw_port *ports;      /* For each tensor. */
    mw_demanded demands[MW_MAX_DEMANDS];
    int demand_count;
    char *label;              /* Or null. */
    struct mw_loaded *loaded; /* What a device keeps of it, or null. */

    /* What the diagnostics have built for it, under the workspace's lock. Null until a tool asks.
     */
    struct mw_prepared *prepared;
    void (*release_prepared)(struct mw_prepared *prepared);
};

typedef struct mw_launch {
    const mw_program *program;
    mw_sections image;
    mw_image_mode mode; /* The image's. */
    /* The program's views. For a tool on a device, those of tables lead to the host's copies. */
    const mw_view *tables;
    struct mw_probe *probe;
    mw_workspace *workspace;
    mw_launch_options options;
    mw_eventcount *eventcount;
    pthread_t caller;
    int64_t scratch_stride;

    const char *call; /* What the header calls this launch, and its terms. */
    const char *terms;
    uint64_t layout; /* A hash of the symmetric tensors' shapes, and of the capacities. */
    mw_step step;
    bool announced;

    int64_t first_wave_row; /* Of the call's `wave_tensor`. */
    int64_t wave_rows;
    bool has_waves; /* The call has a `wave_tensor`, as it must on all ranks or none. */
    bool has_more;  /* This rank has rows left for another wave. */
    bool anyone_has_more;
    uint64_t *signals; /* [ranks][signal_stride] */
    int64_t signal_stride;

    mw_scheduler scheduler;
    struct mw_checker *checker;

    _Alignas(MW_CACHE_LINE) _Atomic int outcome; /* mw_outcome; the first to leave MW_RUNNING. */
    _Alignas(MW_CACHE_LINE) _Atomic int joined;
    _Atomic int64_t sent_bytes;
    mw_failure failure;
} mw_launch;

/* One thread in a launch. The task comes first, so that a task finds its worker. */
typedef struct mw_worker {
    mw_task task;
    mw_launch *launch;
    const mw_image_stage *stage; /* The task's. */
    int index;
    mw_outcome verdict; /* What the task's end means for the launch, if not MW_RUNNING. */
    int64_t sent_bytes;
    uint64_t random;
    bool keeps; /* The run `kept`, which is open and hidden from the others. */
    int32_t kept;
} mw_worker;

static inline mw_worker *mw_worker_of(const mw_task *task)
{
    return (mw_worker *)task;
}

/* Of a tensor with a capacity. */
static inline mw_mark *mw_mark_of(const mw_launch *launch, mw_tensor tensor)
{
    return (mw_mark *)launch->workspace->marks.data + launch->program->marks[tensor];
}

/* Ends the launch, unless it has ended. A `status` other than MW_OK is kept, with its message. */
void mw_launch_end(mw_launch *launch, mw_outcome outcome, mw_status status);

/* Makes the launch read `image`, which is its program's in another mode, and outlives the launch.
 * The CPU's workers read it where it is. */
static inline void mw_launch_place_image(mw_launch *launch, const mw_image *image)
{
    launch->image = mw_image_sections(image);
    launch->mode = (mw_image_mode)image->mode;
}

/* Runs the bound launch on the CPU's workers, until it has an outcome. */
void mw_launch_execute(mw_launch *launch);

#endif
