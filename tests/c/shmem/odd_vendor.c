/* A vendor's library for one rank. It takes TLS, and its heap is like a device's: no pages of the
 * host lie at its addresses. */
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "megaweave/status.h"
#include "shmem/cann/cann.h"

MW_API char journal[256];

/* A test may set these: the heap is host memory after all; freeing it waits. */
MW_API bool is_on_host;
MW_API atomic_bool is_stuck;

MW_API cann_set_tls aclshmemx_set_conf_store_tls;
MW_API cann_get_id aclshmemx_get_uniqueid;
MW_API cann_attributes_from_id aclshmemx_set_attr_uniqueid_args;
MW_API cann_init aclshmemx_init_attr;
MW_API cann_malloc aclshmem_malloc;
MW_API cann_free aclshmem_free;
MW_API cann_ptr aclshmem_ptr;
MW_API cann_finalize aclshmem_finalize;

static int length;

#define NOTE(...)                                                                                  \
    (length += snprintf(journal + length, sizeof journal - (size_t)length, __VA_ARGS__))

int aclshmemx_set_conf_store_tls(bool enable, const char *info, uint32_t bytes)
{
    NOTE("tls %d %.*s,", enable, (int)bytes, info);
    return CANN_SUCCESS;
}

int aclshmemx_get_uniqueid(cann_id *id)
{
    NOTE(" id %#x,", id->version);
    return CANN_SUCCESS;
}

int aclshmemx_set_attr_uniqueid_args(int rank, int ranks, int64_t heap_bytes, cann_id *id,
                                     cann_attributes *attributes)
{
    NOTE(" rank %d of %d with %d MiB,", rank, ranks, (int)(heap_bytes >> 20));
    attributes->id = id;
    return ((char *)attributes)[CANN_ATTRIBUTES_ROOM - 1];
}

int aclshmemx_init_attr(int flags, cann_attributes *attributes)
{
    NOTE(" init %d in %u s,", flags, attributes->options.init_timeout);
    return attributes->options.engine > 0 ? CANN_SUCCESS : CANN_BAD_VALUE;
}

void *aclshmem_malloc(size_t bytes)
{
    return mmap(NULL, bytes, is_on_host ? PROT_READ | PROT_WRITE : PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

void aclshmem_free(void *block)
{
    while (is_stuck)
        usleep(1000);
    NOTE(block ? " free," : " null,");
}

void *aclshmem_ptr(void *address, int rank)
{
    return rank ? NULL : address;
}

int aclshmem_finalize(void)
{
    NOTE(" finalize");
    return CANN_SUCCESS;
}
