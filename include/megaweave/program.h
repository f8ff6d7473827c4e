/* Running an image. A program is an image made ready for one workspace, and the caller destroys it.
 *
 * Creating, running and reserving are thread-safe, and take turns with all other calls on that
 * workspace. The caller owns the arguments' memory, which is not used once a call has returned,
 * unless it is bound. Any
 * threads may read a saved handle at once, until one of them releases it. */
#ifndef MEGAWEAVE_PROGRAM_H
#define MEGAWEAVE_PROGRAM_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/image.h"
#include "megaweave/launch.h"
#include "megaweave/task.h"
#include "megaweave/workspace.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mw_program mw_program;

/* The MW_ROLE_SAVED tensors of one launch, in memory from the workspace's pool. */
typedef struct mw_saved mw_saved;

/* The caller's memory for an input or an output. In the view, `rows` and `columns` of 0 are the
 * graph's where it fixes them, and a `stride` of 0 is `columns`. */
typedef struct mw_argument {
    mw_tensor tensor; /* An argument for none is skipped. */
    mw_view view;
    const mw_weight *weight; /* For a weight or a gradient. If null, `view` is its one matrix. */
    int accumulate;          /* Add to a gradient instead of overwriting it. */
} mw_argument;

typedef struct mw_call {
    size_t size; /* sizeof(mw_call) */
    const mw_argument *arguments;
    int argument_count;
    const mw_launch_options *options;

    /* Lines such as "hidden_size 1024", 600 bytes at most, that must be the same on all ranks. A
     * difference fails the launch on all of them, and the error quotes the line. */
    const char *terms;

    /* Receives a handle that the caller releases. If null, the saved tensors have null data. */
    mw_saved **saved;
    int64_t saved_tag; /* Kept in that handle, such as a size for the backward pass to check. */

    /* If not MW_OK, the caller found a fault and mw_last_error() describes it. Nothing runs, the
     * other ranks get that message, and this rank gets the status back. */
    mw_status refusal;

    /* For a graph that treats each row of `wave_tensor` by itself. If that input has more rows than
     * `wave_rows`, the call makes several launches, each on a run of the rows of it and of all that
     * is `like` it. That bounds the workspace. A call that saves values, or runs on a GPU, does
     * not.
     */
    mw_tensor wave_tensor;
    int64_t wave_rows;
} mw_call;

/* Not collective. Copies the image. Its task types must be registered. */
MW_API mw_status mw_program_create(mw_workspace *workspace, const mw_image *image,
                                   mw_program **program);

/* Waits for nothing, so no other thread may be in one of its calls. Takes null. */
MW_API void mw_program_destroy(mw_program *program);

/* Copies a name by which traces and dumps tell this program from others of its graph, such as
 * "layer 3". Call it once, before the first launch or any other thread's call. A null label is
 * none. */
MW_API mw_status mw_program_label(mw_program *program, const char *label);

/* The program owns it. */
MW_API const mw_image *mw_program_image(const mw_program *program);

/* Not collective. Keeps these arguments for all later calls that do not give their own, so their
 * memory must last that long. One with null data takes a binding back. A failure changes nothing.
 */
MW_API mw_status mw_program_bind(mw_program *program, const mw_argument *arguments, int count);

/* Collective. One launch, unless the workspace has to grow first. */
MW_API mw_status mw_program_run(mw_program *program, const mw_call *call);

/* Collective. Grows the workspace for a call of these shapes, whose data may be null. An argument
 * for a tensor with a `capacity` raises that mark to its rows. That room stays until a trim. */
MW_API mw_status mw_program_reserve(mw_program *program, const mw_call *call);

/* Empty if `tensor` is not among the saved ones. Its data lasts until the handle is released. */
MW_API mw_view mw_saved_view(const mw_saved *saved, mw_tensor tensor);

MW_API int64_t mw_saved_tag(const mw_saved *saved);

/* Whether `program` made it. */
MW_API int mw_saved_is_from(const mw_saved *saved, const mw_program *program);

/* Which of the workspace's successful launches made it, from 1. The same on all ranks. */
MW_API int64_t mw_saved_launch(const mw_saved *saved);

/* Returns it to the pool, from any thread. Never waits for a launch, and takes null. */
MW_API void mw_saved_release(mw_saved *saved);

#ifdef __cplusplus
}
#endif
#endif
