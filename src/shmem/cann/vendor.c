#include "shmem/cann/vendor.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/environment.h"
#include "base/thread.h"
#include "shmem/cann/cann.h"

#define VARIABLE "MEGAWEAVE_SHMEM_LIBRARY"

enum {
    DEFAULT_HEAP_BYTES = 512 << 20
};

typedef enum role {
    SET_TLS,
    MALLOC,
    FREE,
    PTR,
    FINALIZE,
    /* From here on, all come from one generation. */
    GET_ID,
    ATTRIBUTES,
    INIT,
    ROLES
} role;

static const char *const names[ROLES][2] = {
    [SET_TLS] = {"aclshmemx_set_conf_store_tls", "shmem_set_conf_store_tls"},
    [MALLOC] = {"aclshmem_malloc", "shmem_malloc"},
    [FREE] = {"aclshmem_free", "shmem_free"},
    [PTR] = {"aclshmem_ptr", "shmem_ptr"},
    [FINALIZE] = {"aclshmem_finalize", "shmem_finalize"},
    [GET_ID] = {"aclshmemx_get_uniqueid", "shmem_get_uniqueid"},
    [ATTRIBUTES] = {"aclshmemx_set_attr_uniqueid_args", "shmem_set_attr"},
    [INIT] = {"aclshmemx_init_attr", "shmem_set_attr_uniqueid_args"},
};

/* Constant once loaded. A library is never unloaded, since it may have started threads. */
static struct {
    pthread_mutex_t lock;
    char path[PATH_MAX]; /* Empty until then. */
    void *handle;
    bool legacy;
    void *symbols[ROLES];
    const char *found[ROLES];
} library = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* The library keeps one group for the whole process, and may hold on to its id and attributes. */
static atomic_bool in_use;
static struct {
    union {
        cann_id current;
        cann_legacy_id legacy;
    } id;
    union {
        cann_attributes current;
        char room[CANN_ATTRIBUTES_ROOM];
    } attributes;
    bool initialised;
    void *block;
} session;

#define CALL(type, role) ((type *)library.symbols[role])

bool mw_vendor_is_wanted(void)
{
    return mw_environment(VARIABLE) != NULL;
}

static mw_status resolve(const char *path)
{
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return mw_fail(MW_ERROR_UNSUPPORTED, "cannot load " VARIABLE "=%s: %s", path, dlerror());
    for (role r = 0; r < ROLES; r++) {
        int first = r > GET_ID && library.legacy;
        int last = r > GET_ID ? first : 1;
        for (int generation = first; generation <= last && !library.symbols[r]; generation++) {
            library.symbols[r] = dlsym(handle, library.found[r] = names[r][generation]);
            if (r == GET_ID)
                library.legacy = generation;
        }
    }
    library.handle = handle;
    snprintf(library.path, sizeof library.path, "%s", path);
    return MW_OK;
}

static mw_status require(role r)
{
    if (library.symbols[r])
        return MW_OK;
    if (r > GET_ID)
        return mw_fail(MW_ERROR_UNSUPPORTED, "%s has %s but lacks %s", library.path,
                       library.found[GET_ID], library.found[r]);
    return mw_fail(MW_ERROR_UNSUPPORTED, "%s has neither %s nor %s", library.path, names[r][0],
                   names[r][1]);
}

static mw_status open_library(void)
{
    const char *path = mw_environment(VARIABLE);
    if (!path)
        return mw_fail(MW_ERROR_UNSUPPORTED, VARIABLE " is not set");
    pthread_mutex_lock(&library.lock);
    mw_status status = *library.path ? MW_OK : resolve(path);
    pthread_mutex_unlock(&library.lock);
    MW_TRY(status);
    if (strcmp(path, library.path) != 0)
        return mw_fail(MW_ERROR_STATE, VARIABLE " is %s, but this process has loaded %s", path,
                       library.path);
    return MW_OK;
}

mw_status mw_shmem_vendor_has(const char *symbol, int *exists)
{
    if (!symbol || !exists)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_shmem_vendor_has got a null pointer");
    *exists = 0;
    MW_TRY(open_library());
    *exists = dlsym(library.handle, symbol) != NULL;
    return MW_OK;
}

static mw_status load(void)
{
    MW_TRY(open_library());
    /* Some libraries have nothing to finalise. */
    for (role r = 0; r < ROLES; r++)
        if (r != FINALIZE)
            MW_TRY(require(r));
    return MW_OK;
}

mw_status mw_vendor_describe(char *text, size_t capacity)
{
    MW_TRY(load());
    snprintf(text, capacity, "%s, with the %s interface", library.path,
             library.legacy ? "legacy" : "current");
    return MW_OK;
}

static mw_status check(role r, int result)
{
    static const char *const meanings[] = {
        [-CANN_BAD_PARAMETER] = "bad parameter", [-CANN_BAD_VALUE] = "bad value",
        [-CANN_INTERNAL] = "internal error",     [-CANN_NOT_INITIALISED] = "not initialised",
        [-CANN_BOOTSTRAP] = "bootstrap failed",  [-CANN_TIMEOUT] = "timeout"};
    if (result == CANN_SUCCESS)
        return MW_OK;
    const char *meaning = result < 0 && result >= CANN_TIMEOUT ? meanings[-result] : NULL;
    return mw_fail(result == CANN_TIMEOUT ? MW_ERROR_TIMEOUT : MW_ERROR_SYSTEM,
                   "%s of %s returned %d (%s)", library.found[r], library.path, result,
                   meaning ? meaning : "unknown");
}

static mw_status prepare(mw_shmem *group)
{
    MW_TRY(load());
    if (atomic_exchange(&in_use, true))
        return mw_fail(MW_ERROR_STATE,
                       "%s serves one group at a time: close the other, and drop its tensors",
                       library.path);
    group->vendor = true;
    memset(&session, 0, sizeof session);
    const char *tls = mw_environment("MEGAWEAVE_SHMEM_TLS");
    uint32_t length = tls ? (uint32_t)strlen(tls) : 0;
    MW_TRY(check(SET_TLS, CALL(cann_set_tls, SET_TLS)(tls != NULL, tls, length)));
    /* The version is the first field of either. */
    session.id.current.version = library.legacy ? CANN_LEGACY_ID_VERSION : CANN_ID_VERSION;
    if (group->rank != 0)
        return MW_OK;
    return check(GET_ID, library.legacy ? CALL(cann_legacy_get_id, GET_ID)(&session.id.legacy)
                                        : CALL(cann_get_id, GET_ID)(&session.id.current));
}

static mw_status initialise(const mw_shmem *group, int64_t bytes)
{
    if (library.legacy) {
        cann_legacy_attributes *attributes = NULL;
        MW_TRY(
            check(ATTRIBUTES, CALL(cann_legacy_default_attributes, ATTRIBUTES)(
                                  group->rank, group->ranks, (uint64_t)bytes, NULL, &attributes)));
        if (!attributes)
            return check(ATTRIBUTES, CANN_INTERNAL);
        cann_set_timeouts(&attributes->options, group->timeout);
        return check(INIT, CALL(cann_legacy_init, INIT)(group->rank, group->ranks,
                                                        &session.id.legacy, attributes));
    }
    cann_attributes *attributes = &session.attributes.current;
    /* The header's C++ initialisers give these, and the library refuses an engine of 0. */
    attributes->options =
        (cann_options){.version = CANN_OPTIONS_VERSION, .engine = CANN_ENGINE_MTE};
    attributes->socket = -1;
    MW_TRY(check(ATTRIBUTES,
                 CALL(cann_attributes_from_id, ATTRIBUTES)(group->rank, group->ranks, bytes,
                                                           &session.id.current, attributes)));
    cann_set_timeouts(&attributes->options, group->timeout);
    return check(INIT, CALL(cann_init, INIT)(CANN_BOOTSTRAP_UNIQUE_ID, attributes));
}

/* Whether ordinary pages are mapped for writing there, and not a device's or none. */
static bool is_host_memory(const char *address)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return false;
    bool host = false;
    for (char line[PATH_MAX + 128]; fgets(line, sizeof line, maps);) {
        char *end = NULL;
        uintptr_t low = strtoull(line, &end, 16);
        uintptr_t high = strtoull(end + 1, &end, 16);
        const char *device = strstr(end, " /dev/");
        if ((uintptr_t)address >= low && (uintptr_t)address < high)
            host = strncmp(end, " rw", 3) == 0 &&
                   (!device || strstr(device, "/dev/shm/") || strstr(device, "/dev/zero") ||
                    strstr(device, "/dev/hugepages"));
    }
    fclose(maps);
    return host;
}

/* What the ranks tell each other between the library's calls. */
typedef struct report {
    cann_id id;
    int64_t bytes;
    int64_t skipped; /* From the start of the block to an aligned address. */
} report;

static mw_status adopt_heaps(mw_shmem *group, const report *reports)
{
    for (int rank = 0; rank < group->ranks; rank++) {
        char *block =
            rank == group->rank ? session.block : CALL(cann_ptr, PTR)(session.block, rank);
        if (!block)
            return mw_fail(MW_ERROR_SYSTEM, "%s of %s gives no pointer for rank %d",
                           library.found[PTR], library.path, rank);
        char *heap = block + reports[rank].skipped;
        if (!is_host_memory(heap) || !is_host_memory(heap + reports[0].bytes - 1))
            return mw_fail(MW_ERROR_UNSUPPORTED,
                           "the heap of rank %d from %s is not host memory, which the CPU needs",
                           rank, library.path);
        group->peers[rank].heap = heap;
    }
    group->heap.limit = reports[0].bytes;
    group->heap.limited_by = "the vendor's fixed size (MEGAWEAVE_HEAP_LIMIT)";
    return MW_OK;
}

static mw_status take_heap(mw_shmem *group, mw_bootstrap *bootstrap, report *own, report *reports)
{
    mw_status status = prepare(group);
    if (status == MW_OK)
        own->id = session.id.current;
    MW_TRY(mw_bootstrap_gather(bootstrap, status, own, sizeof *own, reports));
    for (int rank = 0; rank < group->ranks; rank++) {
        own->bytes = mw_min(own->bytes, reports[rank].bytes);
        if (reports[rank].id.version != own->id.version)
            return mw_fail(MW_ERROR_MISMATCH,
                           "rank %d and rank %d have libraries of different generations", rank,
                           group->rank);
    }
    session.id.current = reports[0].id;
    int64_t block_bytes = mw_round_up(mw_plus(own->bytes, MW_HEAP_ALIGNMENT), MW_HEAP_ALIGNMENT);
    status = initialise(group, block_bytes);
    session.initialised = status == MW_OK;
    MW_TRY(mw_bootstrap_gather(bootstrap, status, NULL, 0, NULL));

    session.block = CALL(cann_malloc, MALLOC)((size_t)block_bytes);
    if (!session.block)
        status = mw_fail(MW_ERROR_MEMORY, "%s of %s has no %" PRId64 " bytes",
                         library.found[MALLOC], library.path, block_bytes);
    own->skipped = (int64_t)(-(uintptr_t)session.block % MW_HEAP_ALIGNMENT);
    MW_TRY(mw_bootstrap_gather(bootstrap, status, own, sizeof *own, reports));
    return mw_bootstrap_gather(bootstrap, adopt_heaps(group, reports), NULL, 0, NULL);
}

mw_status mw_vendor_open(mw_shmem *group, mw_bootstrap *bootstrap, int64_t bytes)
{
    report own = {.bytes = bytes ? bytes : DEFAULT_HEAP_BYTES};
    report *reports = calloc((size_t)group->ranks, sizeof *reports);
    if (!reports)
        return mw_bootstrap_fail(bootstrap, mw_fail(MW_ERROR_MEMORY, "out of memory"), true);
    mw_status status = take_heap(group, bootstrap, &own, reports);
    free(reports);
    return status;
}

static void *give_back(void *unused)
{
    if (session.block)
        CALL(cann_free, FREE)(session.block);
    if (library.symbols[FINALIZE])
        CALL(cann_finalize, FINALIZE)();
    in_use = false;
    return unused;
}

/* Both calls may wait for ranks that will never come, and neither can be interrupted. */
mw_status mw_vendor_close(double seconds)
{
    pthread_t thread;
    if (!session.initialised) {
        in_use = false;
        return MW_OK;
    }
    if (mw_thread_start("megaweave-close", give_back, NULL, &thread) != MW_OK) {
        give_back(NULL);
        return MW_OK;
    }
    int64_t end = mw_clock_read(CLOCK_REALTIME) + (int64_t)((seconds < 1e9 ? seconds : 1e9) * 1e9);
    if (!pthread_timedjoin_np(thread, NULL, &(struct timespec){end / 1000000000, end % 1000000000}))
        return MW_OK;
    pthread_detach(thread);
    return mw_fail(MW_ERROR_TIMEOUT,
                   "%s did not free its heap and finalise within %g s, and serves no other group "
                   "until it has",
                   library.path, seconds);
}
