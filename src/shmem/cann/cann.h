/* The binary interface of CANN SHMEM on 64-bit Linux, in its current and its legacy generation. */
#ifndef MW_SHMEM_CANN_CANN_H
#define MW_SHMEM_CANN_CANN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    CANN_ID_VERSION = 0x10088,
    CANN_LEGACY_ID_VERSION = 0x10040,
    CANN_OPTIONS_VERSION = 0x10018,

    CANN_BOOTSTRAP_DEFAULT = 1,
    CANN_BOOTSTRAP_UNIQUE_ID = 8,

    CANN_ENGINE_MTE = 1,

    CANN_SUCCESS = 0,
    CANN_BAD_PARAMETER = -1,
    CANN_BAD_VALUE = -2,
    CANN_INTERNAL = -4,
    CANN_NOT_INITIALISED = -5,
    CANN_BOOTSTRAP = -6,
    CANN_TIMEOUT = -7,

    /* Later libraries have longer attributes under the same version. A caller passes this much
     * zeroed room, and a library touches no more than cann_attributes. */
    CANN_ATTRIBUTES_ROOM = 184
};

typedef struct cann_id {
    int32_t version;
    int rank;
    int ranks;
    unsigned char opaque[124];
} cann_id;

typedef struct cann_legacy_id {
    int32_t version;
    unsigned char opaque[60];
} cann_legacy_id;

/* Timeouts are in seconds. */
typedef struct cann_options {
    int version;
    int engine;
    uint32_t init_timeout;
    uint32_t create_timeout;
    uint32_t control_timeout;
} cann_options;

typedef struct cann_attributes {
    int rank;
    int ranks;
    char ip_port[64];
    uint64_t heap_bytes;
    cann_options options;
    int32_t socket;
    cann_id *id;
} cann_attributes;

typedef struct cann_legacy_attributes {
    int rank;
    int ranks;
    const char *ip_port;
    uint64_t heap_bytes;
    cann_options options;
} cann_legacy_attributes;

_Static_assert(sizeof(cann_id) == 136 && sizeof(cann_legacy_id) == 64, "the ids' sizes");
_Static_assert(sizeof(cann_attributes) == 112 && offsetof(cann_attributes, heap_bytes) == 72 &&
                   offsetof(cann_attributes, options) == 80 && offsetof(cann_attributes, id) == 104,
               "the current attributes' layout");
_Static_assert(sizeof(cann_legacy_attributes) == 48 &&
                   offsetof(cann_legacy_attributes, options) == 24,
               "the legacy attributes' layout");

static inline void cann_set_timeouts(cann_options *options, double seconds)
{
    uint32_t whole = seconds < INT32_MAX ? (uint32_t)seconds : INT32_MAX;
    options->init_timeout = options->create_timeout = options->control_timeout =
        whole + (whole < seconds && whole < INT32_MAX);
}

/* Both generations have these, under different names. */
typedef int cann_set_tls(bool enable, const char *info, uint32_t length);
typedef void *cann_malloc(size_t bytes);
typedef void cann_free(void *block);
typedef void *cann_ptr(void *address, int rank);
typedef int cann_finalize(void);

typedef int cann_get_id(cann_id *id);
typedef int cann_attributes_from_id(int rank, int ranks, int64_t heap_bytes, cann_id *id,
                                    cann_attributes *attributes);
typedef int cann_init(int flags, cann_attributes *attributes);

typedef int cann_legacy_get_id(cann_legacy_id *id);
/* The library owns the result. */
typedef int cann_legacy_default_attributes(int32_t rank, int32_t ranks, uint64_t heap_bytes,
                                           const char *ip_port,
                                           cann_legacy_attributes **attributes);
typedef int cann_legacy_init(int rank, int ranks, const cann_legacy_id *id,
                             cann_legacy_attributes *attributes);

#endif
