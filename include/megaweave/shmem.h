/* One-sided communication between the ranks of a group, over a symmetric heap. */
#ifndef MEGAWEAVE_SHMEM_H
#define MEGAWEAVE_SHMEM_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mw_shmem mw_shmem;

/* Made by rank 0 and given to the others by the host program. It holds a secret. */
typedef struct mw_shmem_id {
    unsigned char bytes[60];
} mw_shmem_id;

typedef struct mw_shmem_options {
    size_t size;    /* sizeof(mw_shmem_options) */
    double timeout; /* Seconds that a wait may last. 0: MEGAWEAVE_TIMEOUT, or 600. */
    mw_cancel cancel;
} mw_shmem_options;

typedef enum mw_signal_op {
    MW_SIGNAL_SET = 0,
    MW_SIGNAL_ADD = 1
} mw_signal_op;

MW_API mw_status mw_shmem_id_create(mw_shmem_id *id);
MW_API mw_status mw_shmem_open(const mw_shmem_id *id, int rank, int ranks,
                               const mw_shmem_options *options, mw_shmem **group);
MW_API mw_status mw_shmem_open_from_environment(const mw_shmem_options *options, mw_shmem **group);
MW_API mw_status mw_shmem_close(mw_shmem *group);

MW_API int mw_shmem_rank(const mw_shmem *group);
MW_API int mw_shmem_ranks(const mw_shmem *group);

/* Collective. The block is zeroed, and on return every rank may be written to. */
MW_API mw_status mw_shmem_alloc(mw_shmem *group, size_t bytes, size_t alignment, void **block);
MW_API mw_status mw_shmem_free(mw_shmem *group, void *block);

/* `target` and `signal` are this rank's addresses of symmetric memory. `source` is any memory, and
 * may be reused on return. These calls are thread-safe and do not wait for `rank`. A signal becomes
 * visible after all that the same thread has put to that rank. */
MW_API mw_status mw_shmem_put(mw_shmem *group, void *target, const void *source, size_t bytes,
                              int rank);
MW_API mw_status mw_shmem_put_signal(mw_shmem *group, void *target, const void *source,
                                     size_t bytes, uint64_t *signal, uint64_t value,
                                     mw_signal_op op, int rank);
MW_API mw_status mw_shmem_signal(mw_shmem *group, uint64_t *signal, uint64_t value, mw_signal_op op,
                                 int rank);

MW_API mw_status mw_shmem_barrier(mw_shmem *group);

#ifdef __cplusplus
}
#endif
#endif
