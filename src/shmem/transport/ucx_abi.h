/* The part of UCX's binary interface that is used, so that a build needs none of its headers.
 *
 * UCX reads only those fields of a struct that the leading mask names, so each struct here ends
 * with the last field that is set. A test compares all of this with UCX's own headers. */
#ifndef MW_SHMEM_TRANSPORT_UCX_ABI_H
#define MW_SHMEM_TRANSPORT_UCX_ABI_H

#include <stddef.h>
#include <stdint.h>

typedef int8_t ucx_status;

enum {
    UCX_API_MAJOR = 1,
    UCX_API_MINOR = 13,

    UCX_OK = 0,
    UCX_IN_PROGRESS = 1,
    UCX_BUSY = -15,
    UCX_LAST_ERROR = -100, /* A returned pointer from here to -1 is a status. */

    UCX_CONTEXT_HAS_FEATURES = 1 << 0,
    UCX_FEATURE_WAKEUP = 1 << 4,
    UCX_FEATURE_MESSAGES = 1 << 6,

    UCX_WORKER_HAS_THREAD_MODE = 1 << 0,
    UCX_THREADS_SERIALIZED = 1,

    UCX_ENDPOINT_HAS_ADDRESS = 1 << 0,
    UCX_ENDPOINT_HAS_ERROR_MODE = 1 << 1,
    UCX_ENDPOINT_HAS_ERROR_HANDLER = 1 << 2,
    UCX_REPORT_PEER_ERRORS = 1,
    UCX_CLOSE_BY_FORCE = 1 << 0,

    UCX_HANDLER_HAS_ALL = (1 << 4) - 1,
    UCX_WHOLE_MESSAGES = 1 << 0,
    UCX_RECEIVED_RENDEZVOUS = 1 << 17,

    UCX_REQUEST_HAS_FLAGS = 1 << 4,
    UCX_SEND_FOR_REPLY = 1 << 0,
    UCX_SEND_EAGERLY = 1 << 1
};

typedef struct ucx_context_params {
    uint64_t mask;
    uint64_t features;
} ucx_context_params;

typedef struct ucx_worker_params {
    uint64_t mask;
    int thread_mode;
} ucx_worker_params;

typedef struct ucx_endpoint_params {
    uint64_t mask;
    const void *address;
    int error_mode;
    void (*on_error)(void *argument, void *endpoint, ucx_status status);
    void *argument;
} ucx_endpoint_params;

typedef struct ucx_handler_params {
    uint64_t mask;
    unsigned id;
    uint32_t flags;
    ucx_status (*on_message)(void *argument, const void *header, size_t header_bytes, void *data,
                             size_t bytes, const uint64_t *attributes);
    void *argument;
} ucx_handler_params;

typedef struct ucx_request_params {
    uint32_t mask;
    uint32_t flags;
} ucx_request_params;

/* Passed in place of any of these. Some versions copy a whole struct before they look at it. */
typedef union ucx_params {
    char room[512];
    ucx_context_params context;
    ucx_worker_params worker;
    ucx_endpoint_params endpoint;
    ucx_handler_params handler;
    ucx_request_params request;
} ucx_params;

/* X(result, name, parameters) */
#define UCX_FUNCTIONS(X)                                                                           \
    X(void, ucp_get_version, (unsigned *, unsigned *, unsigned *))                                 \
    X(const char *, ucs_status_string, (ucx_status))                                               \
    X(ucx_status, ucp_config_read, (const char *, const char *, void **))                          \
    X(ucx_status, ucp_config_modify, (void *, const char *, const char *))                         \
    X(void, ucp_config_release, (void *))                                                          \
    X(ucx_status, ucp_init_version, (unsigned, unsigned, const ucx_params *, void *, void **))     \
    X(void, ucp_cleanup, (void *))                                                                 \
    X(ucx_status, ucp_worker_create, (void *, const ucx_params *, void **))                        \
    X(void, ucp_worker_destroy, (void *))                                                          \
    X(ucx_status, ucp_worker_get_address, (void *, void **, size_t *))                             \
    X(void, ucp_worker_release_address, (void *, void *))                                          \
    X(ucx_status, ucp_worker_set_am_recv_handler, (void *, const ucx_params *))                    \
    X(ucx_status, ucp_worker_get_efd, (void *, int *))                                             \
    X(ucx_status, ucp_worker_arm, (void *))                                                        \
    X(ucx_status, ucp_worker_signal, (void *))                                                     \
    X(unsigned, ucp_worker_progress, (void *))                                                     \
    X(ucx_status, ucp_ep_create, (void *, const ucx_params *, void **))                            \
    X(void *, ucp_ep_flush_nbx, (void *, const ucx_params *))                                      \
    X(void *, ucp_ep_close_nbx, (void *, const ucx_params *))                                      \
    X(void *, ucp_am_send_nbx,                                                                     \
      (void *, unsigned, const void *, size_t, const void *, size_t, const ucx_params *))          \
    X(ucx_status, ucp_request_check_status, (void *))                                              \
    X(void, ucp_request_free, (void *))

#endif
