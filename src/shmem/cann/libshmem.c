/* libshmem.so: both generations of CANN SHMEM's host interface, on a Megaweave group.
 *
 * That interface has no place for a message, so the cause of a failure goes to stderr. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/environment.h"
#include "shmem/cann/cann.h"
#include "shmem/group.h"

MW_API cann_set_tls aclshmemx_set_conf_store_tls;
MW_API cann_get_id aclshmemx_get_uniqueid;
MW_API cann_attributes_from_id aclshmemx_set_attr_uniqueid_args;
MW_API cann_init aclshmemx_init_attr;
MW_API cann_malloc aclshmem_malloc;
MW_API cann_free aclshmem_free;
MW_API cann_ptr aclshmem_ptr;
MW_API cann_finalize aclshmem_finalize;

MW_API cann_set_tls shmem_set_conf_store_tls __attribute__((alias("aclshmemx_set_conf_store_tls")));
MW_API cann_legacy_get_id shmem_get_uniqueid;
MW_API cann_legacy_default_attributes shmem_set_attr;
MW_API cann_legacy_init shmem_set_attr_uniqueid_args;
MW_API cann_malloc shmem_malloc __attribute__((alias("aclshmem_malloc")));
MW_API cann_free shmem_free __attribute__((alias("aclshmem_free")));
MW_API cann_ptr shmem_ptr __attribute__((alias("aclshmem_ptr")));
MW_API cann_finalize shmem_finalize __attribute__((alias("aclshmem_finalize")));

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static mw_shmem *group;
static atomic_bool wants_tls;

/* Freeing waits for no other rank, so the blocks go back in the next allocation, which does. */
static mw_array freed;

static int complain(int result, const char *message)
{
    fprintf(stderr, "megaweave libshmem: %s\n", message);
    return result;
}

static int result_of(mw_status status)
{
    if (status == MW_OK)
        return CANN_SUCCESS;
    return complain(status == MW_ERROR_ARGUMENT  ? CANN_BAD_VALUE
                    : status == MW_ERROR_TIMEOUT ? CANN_TIMEOUT
                    : status == MW_ERROR_MEMORY  ? CANN_INTERNAL
                                                 : CANN_BOOTSTRAP,
                    mw_last_error());
}

static int check_tls(void)
{
    return wants_tls ? complain(CANN_BAD_VALUE, "TLS was asked for, and this library has none")
                     : CANN_SUCCESS;
}

/* The request sticks, so that a caller who ignores the result does not go on unencrypted. */
int aclshmemx_set_conf_store_tls(bool enable, const char *info, uint32_t length)
{
    (void)info;
    (void)length;
    wants_tls = enable;
    return check_tls();
}

int aclshmemx_get_uniqueid(cann_id *id)
{
    if (!id)
        return complain(CANN_BAD_PARAMETER, "the id is null");
    *id = (cann_id){.version = CANN_ID_VERSION};
    return result_of(mw_shmem_id_create((mw_shmem_id *)id->opaque));
}

int shmem_get_uniqueid(cann_legacy_id *id)
{
    if (!id)
        return complain(CANN_BAD_PARAMETER, "the id is null");
    id->version = CANN_LEGACY_ID_VERSION;
    return result_of(mw_shmem_id_create((mw_shmem_id *)id->opaque));
}

static int check_place(int rank, int ranks, uint64_t heap_bytes)
{
    if (rank < 0 || rank >= ranks || heap_bytes == 0 || heap_bytes > INT64_MAX)
        return result_of(mw_fail(MW_ERROR_ARGUMENT, "bad rank %d of %d, or heap of %lld bytes",
                                 rank, ranks, (long long)heap_bytes));
    return CANN_SUCCESS;
}

static int default_options(cann_options *options)
{
    double seconds = 0;
    int result = result_of(mw_environment_timeout(&seconds));
    if (result == CANN_SUCCESS)
        cann_set_timeouts(options, seconds);
    return result;
}

/* As in the vendor's library, the address and the options stay as the caller has set them. */
int aclshmemx_set_attr_uniqueid_args(int rank, int ranks, int64_t heap_bytes, cann_id *id,
                                     cann_attributes *attributes)
{
    if (!id || !attributes)
        return complain(CANN_BAD_PARAMETER, "the id or the attributes are null");
    int result = check_place(rank, ranks, (uint64_t)heap_bytes);
    if (result != CANN_SUCCESS)
        return result;
    id->rank = rank;
    id->ranks = ranks;
    attributes->rank = rank;
    attributes->ranks = ranks;
    attributes->heap_bytes = (uint64_t)heap_bytes;
    attributes->id = id;
    return CANN_SUCCESS;
}

int shmem_set_attr(int32_t rank, int32_t ranks, uint64_t heap_bytes, const char *ip_port,
                   cann_legacy_attributes **attributes)
{
    static cann_legacy_attributes owned;
    if (!attributes)
        return complain(CANN_BAD_PARAMETER, "the pointer for the attributes is null");
    int result = check_place(rank, ranks, heap_bytes);
    if (result != CANN_SUCCESS)
        return result;
    owned = (cann_legacy_attributes){rank, ranks, ip_port, .heap_bytes = heap_bytes};
    *attributes = &owned;
    return default_options(&owned.options);
}

static int initialise(const mw_endpoint *endpoint, int rank, int ranks, uint64_t heap_bytes,
                      const cann_options *given)
{
    int result = check_place(rank, ranks, heap_bytes);
    if (result != CANN_SUCCESS || (result = check_tls()) != CANN_SUCCESS)
        return result;
    double later_timeout = given->control_timeout;
    if (!given->control_timeout)
        result = result_of(mw_environment_timeout(&later_timeout));
    if (result != CANN_SUCCESS)
        return result;
    mw_shmem_options options = {sizeof options, given->init_timeout, .heap_limit = heap_bytes};
    pthread_mutex_lock(&lock);
    result = group ? complain(CANN_INTERNAL, "it is initialised already")
                   : result_of(mw_group_open(endpoint, rank, ranks, &options, false, &group));
    if (result == CANN_SUCCESS)
        group->timeout = later_timeout;
    pthread_mutex_unlock(&lock);
    return result;
}

static mw_status read_id(int32_t version, int32_t expected, const void *opaque,
                         mw_endpoint *endpoint)
{
    if (version != expected)
        return mw_fail(MW_ERROR_ARGUMENT, "the id has version %#x, not %#x", version, expected);
    return mw_id_read(opaque, endpoint);
}

/* By default an address comes first, since callers pass a blank id with it. */
static mw_status find_endpoint(int flags, const cann_attributes *attributes, mw_endpoint *endpoint)
{
    char url[sizeof attributes->ip_port + 1] = "";
    memcpy(url, attributes->ip_port, sizeof attributes->ip_port);
    bool has_address = strncmp(url, "tcp://", 6) == 0 || strncmp(url, "tcp6://", 7) == 0;
    const cann_id *id = attributes->id;
    if (has_address && (flags == CANN_BOOTSTRAP_DEFAULT || !id)) {
        mw_status status =
            mw_endpoint_at(strchr(url, '/') + 2, attributes->rank, attributes->ranks, endpoint);
        /* A real id still serves where the address does not. */
        mw_failure first;
        mw_failure_keep(&first, status);
        if (status == MW_OK ||
            (id && mw_id_read((const mw_shmem_id *)id->opaque, endpoint) == MW_OK))
            return MW_OK;
        return mw_failure_raise(&first);
    }
    if (!id)
        return mw_fail(MW_ERROR_ARGUMENT, "the attributes have neither an id nor tcp://host:port");
    return read_id(id->version, CANN_ID_VERSION, id->opaque, endpoint);
}

int aclshmemx_init_attr(int flags, cann_attributes *attributes)
{
    if (!attributes || (flags != CANN_BOOTSTRAP_DEFAULT && flags != CANN_BOOTSTRAP_UNIQUE_ID))
        return complain(CANN_BAD_PARAMETER, "init needs attributes, and the bootstrap 1 or 8");
    mw_endpoint endpoint;
    int result = result_of(find_endpoint(flags, attributes, &endpoint));
    return result ? result
                  : initialise(&endpoint, attributes->rank, attributes->ranks,
                               attributes->heap_bytes, &attributes->options);
}

int shmem_set_attr_uniqueid_args(int rank, int ranks, const cann_legacy_id *id,
                                 cann_legacy_attributes *attributes)
{
    if (!id || !attributes)
        return complain(CANN_BAD_PARAMETER, "the id or the attributes are null");
    mw_endpoint endpoint;
    int result = result_of(read_id(id->version, CANN_LEGACY_ID_VERSION, id->opaque, &endpoint));
    return result
               ? result
               : initialise(&endpoint, rank, ranks, attributes->heap_bytes, &attributes->options);
}

static mw_status check_initialised(void)
{
    return group ? MW_OK : mw_fail(MW_ERROR_STATE, "it is not initialised");
}

static int by_address(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t) * (void *const *)left;
    uintptr_t b = (uintptr_t) * (void *const *)right;
    return (a > b) - (a < b);
}

static mw_status allocate(size_t bytes, void **block)
{
    MW_TRY(check_initialised());
    void **blocks = freed.data;
    size_t count = (size_t)freed.count;
    freed.count = 0;
    if (count)
        qsort(blocks, count, sizeof *blocks, by_address);
    for (size_t i = 0; i < count; i++)
        MW_TRY(mw_shmem_free(group, blocks[i]));
    /* The vendor has no empty blocks, and its ranks meet all the same. */
    return bytes ? mw_shmem_alloc(group, bytes, 0, block) : mw_shmem_barrier(group);
}

void *aclshmem_malloc(size_t bytes)
{
    void *block = NULL;
    pthread_mutex_lock(&lock);
    result_of(allocate(bytes, &block));
    pthread_mutex_unlock(&lock);
    return block;
}

static mw_status note_freed(void *block)
{
    MW_TRY(check_initialised());
    int64_t offset = (int64_t)((uintptr_t)block - (uintptr_t)group->peers[group->rank].heap);
    bool live = offset >= 0 && mw_blocks_find(&group->heap.blocks, offset).offset == offset;
    for (int64_t i = 0; i < freed.count; i++)
        live = live && ((void **)freed.data)[i] != block;
    if (!live)
        return mw_fail(MW_ERROR_ARGUMENT, "%p is not a live block", block);
    return mw_array_append(&freed, &block, 1, sizeof block);
}

void aclshmem_free(void *block)
{
    pthread_mutex_lock(&lock);
    result_of(block ? note_freed(block) : MW_OK);
    pthread_mutex_unlock(&lock);
}

void *aclshmem_ptr(void *address, int rank)
{
    void *pointer = NULL;
    pthread_mutex_lock(&lock);
    result_of(group ? mw_shmem_pointer(group, address, rank, &pointer) : check_initialised());
    pthread_mutex_unlock(&lock);
    return pointer;
}

/* Callers finalise whether or not they have initialised. */
int aclshmem_finalize(void)
{
    pthread_mutex_lock(&lock);
    int result = result_of(mw_shmem_close(group));
    group = NULL;
    freed.count = 0;
    pthread_mutex_unlock(&lock);
    return result;
}
