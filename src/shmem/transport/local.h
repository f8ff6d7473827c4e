/* Writing to a rank whose segment is mapped in this process. */
#ifndef MW_SHMEM_TRANSPORT_LOCAL_H
#define MW_SHMEM_TRANSPORT_LOCAL_H

#include "shmem/group.h"

/* Releases all that this thread has written. The caller notifies the peer's eventcount. */
static inline void mw_signal_apply(char *place, uint64_t value, mw_signal_op op)
{
    _Atomic uint64_t *signal = (_Atomic uint64_t *)place;
    if (op == MW_SIGNAL_ADD)
        atomic_fetch_add_explicit(signal, value, memory_order_release);
    else
        atomic_store_explicit(signal, value, memory_order_release);
}

static inline uint64_t mw_signal_read(const uint64_t *signal)
{
    return atomic_load_explicit((const _Atomic uint64_t *)signal, memory_order_acquire);
}

#endif
