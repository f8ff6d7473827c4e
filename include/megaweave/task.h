/* Task types: the C functions that a graph's stages name.
 *
 * A task runs one tile, on any worker, at the same time as others. It must not block, and touches
 * only what its stage declares. It sees all that the stages before it wrote there. Workers round to
 * nearest and keep denormals. The calls that take a task are for that task's own thread, and what
 * they return lasts while it runs. */
#ifndef MEGAWEAVE_TASK_H
#define MEGAWEAVE_TASK_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/graph.h"
#include "megaweave/weight.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A rectangle of a tensor. */
typedef struct mw_region {
    int64_t row;
    int64_t rows;
    int64_t column;
    int64_t columns;
} mw_region;

/* The runtime owns it, and it is valid while the task runs. */
typedef struct mw_task {
    const mw_view *views; /* Whole tensors, by number. views[0] is empty. */
    const void *params;   /* The stage's, aligned to 8 bytes. */
    void *scratch;        /* The stage's scratch_bytes, aligned to 64. */
    int64_t group;
    int64_t tile;
    int64_t tiles; /* In this group. */
    int workers;   /* That the launch asked for. */
    int rank;
    int ranks;
    mw_region piece; /* In a stage that is `cut`: this tile's, of the group's work. */
} mw_task;

/* A group's work is a rectangle, and its tiles are smaller ones. No rows is no work. */
typedef struct mw_cut {
    int64_t rows, columns;
    int64_t tile_rows, tile_columns;
} mw_cut;

typedef struct mw_task_type {
    size_t size; /* sizeof(mw_task_type) */
    const char *name;

    /* Fails with mw_fail. The first failure stops the launch and reaches the caller. */
    mw_status (*run)(const mw_task *task);

    /* For stages with `own_regions`: narrows `region`, which holds the group's share for the
     * stage's access number `access`, to what this tile touches of `tensor`. */
    void (*region)(const mw_task *task, int access, mw_tensor tensor, mw_region *region);

    /* Optional, for the profiler: the floating-point operations of this tile. */
    double (*flops)(const mw_task *task);

    /* For stages that are `cut`, on the CPU. `group` has no tile and no scratch, and its regions
     * are the group's shares. Other workers wait for the result, so it must be quick. */
    mw_cut (*cut)(const mw_task *group);

    /* Optional, for the profiler: the bytes of weights or of a cache that this tile reads. */
    double (*bytes)(const mw_task *task);
} mw_task_type;

/* Copies `type` into the process's table, for good. Registering the same again does nothing, and
 * another function under a known name is an error. Thread-safe. The functions must stay loaded as
 * long as the process. */
MW_API mw_status mw_task_register(const mw_task_type *type);

/* The region of the stage's access number `access`, and the same as a view. */
MW_API mw_region mw_task_region(const mw_task *task, int access);
MW_API mw_view mw_task_operand(const mw_task *task, int access);

/* The group's matrix of that access, with its strides filled in, or null data if it is absent. A
 * tensor that is no weight counts as one of [outputs, inputs]. */
MW_API mw_weight mw_task_weight(const mw_task *task, int access);

/* Whether the caller wants the gradient of that access added to. */
MW_API int mw_task_accumulates(const mw_task *task, int access);

/* Copies `bytes` to the place in `rank`'s copy of a symmetric tensor that `target` has in this
 * rank's. For a tensor with `expected`, it then adds `count` to this rank's signal there. A task's
 * puts to one rank arrive in order, and `source` may be reused on return. */
MW_API mw_status mw_task_put(const mw_task *task, mw_tensor tensor, void *target,
                             const void *source, size_t bytes, int rank, int64_t count);

/* The note that `rank` sent with its header, aligned to 8 bytes. See mw_graph_agree. */
MW_API const void *mw_task_note(const mw_task *task, int rank);

/* Whether `tensor`, which has a `capacity`, has `rows`. If not, the launch stops when this task
 * returns, the workspace grows, and the launch starts again. So it must come before the results are
 * written, and before anything is sent. All ranks must ask for the same, in the same task, and on
 * several ranks its stage must read the result of mw_graph_agree. A lack of rows in a tensor
 * without a capacity fails the launch. */
MW_API int mw_task_has_room(const mw_task *task, mw_tensor tensor, int64_t rows);

#ifdef __cplusplus
}
#endif
#endif
