/* The memory and the ranks that operators run with. The layers of a model share one workspace.
 *
 * A workspace grows by itself, and a steady loop of passes allocates nothing. On the CPU, memory
 * that was not reserved goes back once it has long gone unused, or its operator is destroyed. It is
 * thread-safe: calls on it and on its operators take turns, and one from inside another, as from a
 * task, fails. With a group, all ranks must make the same collective calls in the same order. */
#ifndef MEGAWEAVE_WORKSPACE_H
#define MEGAWEAVE_WORKSPACE_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/launch.h"
#include "megaweave/shmem.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mw_workspace mw_workspace;

typedef struct mw_workspace_stats {
    size_t size;           /* sizeof(mw_workspace_stats), set by the caller */
    int64_t launches;      /* Those that stopped for lack of room included. */
    int64_t growths;       /* Times that a buffer was allocated or enlarged. */
    int64_t private_bytes; /* Buffers and the workers' scratch. */
    int64_t symmetric_bytes;
    int64_t saved_bytes; /* Values saved for backward passes, in use or pooled. */
    int64_t sent_bytes;  /* What tasks have put to other ranks. */
} mw_workspace_stats;

/* Not collective. `group` is null for one rank; otherwise it stays the caller's, and must stay open
 * while the workspace is used. The caller destroys the workspace. */
MW_API mw_status mw_workspace_create(mw_shmem *group, mw_workspace **workspace);

/* Experimental, and refused unless MEGAWEAVE_EXPERIMENTAL_CUDA=1: a workspace on the GPU `device`.
 * Only libmegaweave_cuda can make one. Its operators take device pointers, and return once their
 * launch is on its stream, so the caller's memory must last until that has run. A failure on the
 * GPU is returned by a later call, or by mw_workspace_check. docs/cuda.md has the rules. */
MW_API mw_status mw_workspace_create_cuda(mw_shmem *group, int device, mw_workspace **workspace);

/* The workspace's GPU, or -1 for the CPU. */
MW_API int mw_workspace_device(const mw_workspace *workspace);

/* Not collective. Waits for the workspace's launches, and returns the first failure among them that
 * no call has returned yet. On the CPU there is none. `cancel` may be null. */
MW_API mw_status mw_workspace_check(mw_workspace *workspace, const mw_cancel *cancel);

/* Not collective, so symmetric buffers stay allocated until the group closes, or on a GPU until the
 * process ends: trim first to get them back earlier. Operators and saved values may be destroyed
 * before or after it. It waits for a launch under way, and its operators' later calls fail with
 * MW_ERROR_STATE. No thread may use this handle meanwhile. Takes null. */
MW_API void mw_workspace_destroy(mw_workspace *workspace);

/* Not collective. Does all that mw_workspace_destroy does, but leaves the handle valid, so other
 * threads may be using it: their later calls fail with MW_ERROR_STATE. The group may be closed
 * afterwards, and the caller still destroys the workspace. Takes null. */
MW_API mw_status mw_workspace_close(mw_workspace *workspace);

/* This rank, and how many there are. */
MW_API int mw_workspace_rank(const mw_workspace *workspace);
MW_API int mw_workspace_ranks(const mw_workspace *workspace);

/* Collective. Gives back all memory that is not in use, reserved or not. */
MW_API mw_status mw_workspace_trim(mw_workspace *workspace);

/* Stands in for a collective call that this rank cannot make, for example because a binding found
 * a bad argument. The other ranks' calls fail with `reason`, and the next call works. */
MW_API mw_status mw_workspace_refuse(mw_workspace *workspace, const char *reason);

MW_API mw_status mw_workspace_query(mw_workspace *workspace, mw_workspace_stats *stats);

#ifdef __cplusplus
}
#endif
#endif
