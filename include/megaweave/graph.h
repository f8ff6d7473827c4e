/* Describing a megakernel: tensors, and stages that read and write them.
 *
 * A graph means what its stages would do one after another, in the order of their creation. Each
 * tensor's rows are cut into parts, each stage into groups, and each group into tiles. A group
 * waits only for the earlier groups that touch its parts, so no barrier stands between stages.
 *
 * One thread at a time may use a graph, and the caller destroys it. It copies all that it is given.
 * The first failure sticks: later calls do nothing and return 0, and mw_graph_compile reports it.
 */
#ifndef MEGAWEAVE_GRAPH_H
#define MEGAWEAVE_GRAPH_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/dtype.h"
#include "megaweave/image.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mw_graph mw_graph;

/* Numbered from 1 in the order of creation. 0 is none. */
typedef int32_t mw_tensor;
typedef int32_t mw_stage;

typedef enum mw_role {
    MW_ROLE_SCRATCH = 0, /* A stage's output, in the workspace. It lasts until its last use. */
    MW_ROLE_INPUT = 1,   /* The caller's, only read. */
    MW_ROLE_OUTPUT = 2,  /* The caller's. A stage may also update what it held before. */
    MW_ROLE_SAVED = 3,   /* A stage's output that outlives the launch, in an mw_saved. */
    /* The caller's, as an mw_weight describes it: `rows` outputs and `columns` inputs. A bias or a
     * norm's weight has one row. */
    MW_ROLE_WEIGHT = 4,
    MW_ROLE_GRADIENT = 5 /* Likewise, but stages write it, or add to it if the argument says so. */
} mw_role;

/* How the rows that each rank would give a tensor combine into the rows that all give it. */
typedef enum mw_across {
    MW_ACROSS_NONE = 0,
    MW_ACROSS_SUM = 1,
    MW_ACROSS_MAX = 2
} mw_across;

typedef struct mw_tensor_spec {
    size_t size; /* sizeof(mw_tensor_spec) */
    const char *name;
    mw_role role;
    mw_dtype dtype; /* MW_ANY_DTYPE: that of the argument, or of `like`. A weight has any. */

    /* Where `rows` is 0, each launch takes them from the first of these that is set: the
     * workspace's high-water mark named `capacity` (see mw_task_has_room); `factor` times the rows
     * of `like`; the argument. Where `columns` is 0, the argument gives them. */
    int64_t rows;
    int64_t columns;
    const char *capacity;
    mw_tensor like;
    int64_t factor; /* 0: 1. */

    /* With `parts` 0, the first stage that uses its own share of the tensor hands its cut on, and
     * `factor` scales it. The parts are equal and a multiple of `grain` rows, so the last ones may
     * be short or empty. */
    int64_t parts;
    int64_t grain;    /* 0: 1. */
    mw_tensor bounds; /* Or: int64 [parts + 1, 1], the first row of each part and the end. */
    int scattered;    /* Or: a part is no range of rows, and only serves dependencies. */

    int optional;  /* Without an argument, tasks see null data and no columns. For any role. */
    int symmetric; /* Other ranks send to it. Its shape is the same on all of them. */

    /* For a symmetric tensor whose traffic is data: int64 [parts, ranks]. Part p has arrived when
     * each rank r has signalled expected[p][r] in all, with mw_task_put. Without it, a part has
     * arrived when the groups that send it have ended on every rank. */
    mw_tensor expected;

    /* With `capacity` and `like`: room is known ahead. Each header tells `factor` times the rows of
     * `like`, and the mark grows to what the ranks tell together, before anything is sent. A later
     * tensor may take its memory even if it is symmetric, so ranks need the same stages. */
    mw_across across;

    /* A weight or a gradient has a matrix for each of so many experts, and a part for each. If it
     * is `sharded`, rank r of R holds those from r * experts / R on. 0: one matrix. */
    int64_t experts;
    int sharded;

    /* A symmetric tensor to which each rank sends its share, from stages that may be `cut`. It
     * arrives as a whole, once they have ended on every rank. A later tensor may take its memory,
     * so ranks need the same stages. */
    int gathered;
} mw_tensor_spec;

typedef enum mw_access_mode {
    MW_READ = 0,
    MW_WRITE = 1,
    MW_UPDATE = 2, /* Reads and writes. */
    MW_SEND = 3    /* Puts to ranks' copies. Later stages that read the tensor wait for arrival. */
} mw_access_mode;

typedef enum mw_span {
    /* Group g of G has its share of the P parts, from g * P / G on. One of G and P must divide the
     * other, which gives dependencies of 1:1, N:1 and 1:N. */
    MW_OWN = 0,
    MW_ALL = 1
} mw_span;

/* What the rows or the columns of an access follow, in a stage that is `cut`. */
typedef enum mw_axis {
    MW_AXIS_WHOLE = 0,
    MW_AXIS_ROWS = 1,   /* The tile's rows. */
    MW_AXIS_COLUMNS = 2 /* The tile's columns. */
} mw_axis;

typedef struct mw_access {
    mw_tensor tensor; /* An access to none is skipped, but keeps its place. */
    mw_access_mode mode;
    mw_span span;
    int64_t tile_columns; /* Tile i has so many columns, from i * tile_columns on. 0: all. */
    mw_axis row_axis;     /* Within the group's share. */
    mw_axis column_axis;
} mw_access;

/* Ready communication runs first, so that other ranks do not wait. */
typedef enum mw_task_class {
    MW_CLASS_VECTOR = 0,
    MW_CLASS_MATRIX = 1,
    MW_CLASS_COMMUNICATION = 2
} mw_task_class;

typedef struct mw_stage_spec {
    size_t size; /* sizeof(mw_stage_spec) */
    const char *name;
    const char *task; /* The name of an mw_task_type. */
    mw_task_class task_class;
    const void *params; /* Plain bytes, without pointers. */
    size_t params_bytes;
    const mw_access *accesses; /* All that the tasks touch. */
    int access_count;

    /* 0: the parts of the first tensor with a cut, of which the stage uses its own share. A group
     * without rows in that tensor is then skipped. An absent tensor has no rows, so a stage that
     * must run without it lists another first. */
    int64_t groups;

    /* Tiles a group. 0: as many as the first `tile_columns` needs, or 1. With a `tile_table`, int64
     * [groups, any], an earlier stage writes the counts to its column `tile_column`. */
    int64_t tiles;
    mw_tensor tile_table;
    int64_t tile_column;

    /* The task type's `region` says which piece of its group's share each tile touches. */
    int own_regions;

    int64_t scratch_bytes; /* Private memory that a task needs while it runs. */
    int background;        /* Runs only when nothing else is ready. */

    /* What a group stands for in plans and traces: group g is "<owner> <first_owner + g>". */
    const char *owner;
    int64_t first_owner;

    /* In place of `tiles`: the task type's `cut` tiles each group when it becomes ready. */
    int cut;
} mw_stage_spec;

/* What a node needs of a tensor. */
enum {
    MW_EXPECT_FLOAT = 1,
    MW_EXPECT_INDEX = 2, /* int32 or int64 */
    MW_EXPECT_DENSE = 4, /* No gaps between its rows. */
    MW_EXPECT_ALIGNED = 8,
    MW_EXPECT_ROW_MAJOR =
        16 /* A weight's inputs are contiguous, so its view has a row an output. */
};

/* `ranks` is the size of the group that will run it. Ranks may differ in private sizes, but must
 * have the same name, symmetric tensors and sending stages. */
MW_API mw_status mw_graph_create(const char *name, int ranks, mw_graph **graph);

/* Takes null. */
MW_API void mw_graph_destroy(mw_graph *graph);

/* For a graph that only `rank` can run, as one with sharded weights is. Call it before all else. */
MW_API void mw_graph_set_rank(mw_graph *graph, int rank);

MW_API int mw_graph_ranks(const mw_graph *graph);

/* -1 if any of several ranks can run it. */
MW_API int mw_graph_rank(const mw_graph *graph);

/* Until the matching leave, the names of new tensors and stages begin with "<scope>/". Scopes nest.
 * One that is null or empty adds nothing to the names. */
MW_API void mw_graph_enter(mw_graph *graph, const char *scope);
MW_API void mw_graph_leave(mw_graph *graph);

MW_API mw_tensor mw_graph_tensor(mw_graph *graph, const mw_tensor_spec *spec);
MW_API mw_stage mw_graph_stage(mw_graph *graph, const mw_stage_spec *spec);

/* The spec of `tensor`, with the cut that it has so far. Its strings last until the graph changes.
 */
MW_API mw_status mw_graph_tensor_spec(const mw_graph *graph, mw_tensor tensor,
                                      mw_tensor_spec *spec);

/* Gives `tensor` a cut into equal parts. It is a failure if it has another. */
MW_API void mw_graph_cut(mw_graph *graph, mw_tensor tensor, int64_t parts, int64_t grain);

/* Makes a private scratch tensor without a capacity, such as a node's result, the caller's output.
 * Its argument must be dense and aligned. */
MW_API void mw_graph_output(mw_graph *graph, mw_tensor tensor);

/* Refuses a launch in which `tensor` is there but lacks these MW_EXPECT_ traits, or has other rows
 * than `rows_of`. Either tensor may be none. */
MW_API void mw_graph_expect(mw_graph *graph, mw_tensor tensor, unsigned traits, mw_tensor rows_of);

/* A launch fails on all ranks unless their graphs were given the same such texts. */
MW_API void mw_graph_term(mw_graph *graph, const char *text);

/* Makes `message` the graph's failure, unless it has one. For functions that add stages. */
MW_API void mw_graph_refuse(mw_graph *graph, const char *message);

/* Likewise for the result of a call, with this thread's last error. MW_OK changes nothing. */
MW_API void mw_graph_require(mw_graph *graph, mw_status status);

/* The failure that has stuck, as this thread's last error, or MW_OK. */
MW_API mw_status mw_graph_check(const mw_graph *graph);

/* All of `before` ends before any of `after` begins, whatever they touch. */
MW_API void mw_graph_order(mw_graph *graph, mw_stage before, mw_stage after);

/* On several ranks, each launch sends every rank a header, and nothing else travels before all
 * headers agree. The header leaves as soon as the note is written. So a failure of the stages that
 * lead to the note is a refusal: it reaches all ranks, and the next launch works. A failure of any
 * other stage can break the group. Without this call, the header has no note.
 *
 * Each rank's `note`, a tensor of fixed shape and at most 16 * ranks + 256 bytes, or none, travels
 * with its header. Stages that read the result may call mw_task_note. */
MW_API mw_tensor mw_graph_agree(mw_graph *graph, mw_tensor note);

/* Derives the events, plans the memory and verifies the result. The graph takes no more stages
 * afterwards. The caller destroys the image. */
MW_API mw_status mw_graph_compile(mw_graph *graph, mw_image **image);

#ifdef __cplusplus
}
#endif
#endif
