#include "shmem/transport/ucx.h"

#include <dirent.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "shmem/process.h"
#include "shmem/transport/ucx_abi.h"

#define LIBRARY "libucp.so.0"
#define REMEDY "install UCX 1.13 or later (Debian, Ubuntu: libucx0; Fedora, conda: ucx)"

enum {
    MESSAGE_ID = 0,
    /* From this version on, a transport's settings are named with its prefix. */
    PREFIXED_FROM = 17,
    /* From this one on, bridges are passed over unless they are asked for. */
    BRIDGES_HIDDEN_FROM = 16
};

typedef struct endpoint {
    void *handle;
    bool lost;
} endpoint;

typedef struct connections {
    endpoint out;
    endpoint in;
    void *connecting; /* A request that ends once `out` is connected. */
    bool greeted;
} connections;

struct mw_link {
    mw_link_setup setup;
    void *context;
    void *worker;
    void *address;
    size_t address_bytes;
    int events;
    bool rdma;
    connections peers[];
};

static struct {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define DECLARE(result, name, parameters) result(*name) parameters;
    UCX_FUNCTIONS(DECLARE)
    unsigned version[3];
    mw_failure failure;
} ucx;

/* UCX's own thread does not survive a fork, and UCX does not notice. */
static atomic_int open_links;
static atomic_uint links_epoch;

/* UCX takes these signals over as it loads, and would keep a hangup from ending the process. */
static void *open_library(void)
{
    static const int taken[] = {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
    struct sigaction actions[sizeof taken / sizeof *taken];
    for (size_t i = 0; i < sizeof taken / sizeof *taken; i++)
        sigaction(taken[i], NULL, &actions[i]);
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    for (size_t i = 0; i < sizeof taken / sizeof *taken; i++)
        sigaction(taken[i], &actions[i], NULL);
    return library;
}

static mw_status resolve(void)
{
    void *library = open_library();
    if (!library)
        return mw_fail(MW_ERROR_UNSUPPORTED, "ranks on several hosts need UCX: " REMEDY "; %s",
                       dlerror());
    const char *missing = NULL;
#define RESOLVE(result, name, parameters)                                                          \
    *(void **)&ucx.name = dlsym(library, #name);                                                   \
    missing = ucx.name ? missing : #name;
    UCX_FUNCTIONS(RESOLVE)
    if (missing)
        return mw_fail(MW_ERROR_UNSUPPORTED, LIBRARY " lacks %s: " REMEDY, missing);
    ucx.ucp_get_version(&ucx.version[0], &ucx.version[1], &ucx.version[2]);
    if (ucx.version[0] != UCX_API_MAJOR || ucx.version[1] < UCX_API_MINOR)
        return mw_fail(MW_ERROR_UNSUPPORTED, LIBRARY " is UCX %u.%u: " REMEDY, ucx.version[0],
                       ucx.version[1]);
    return MW_OK;
}

static void resolve_once(void)
{
    mw_failure_keep(&ucx.failure, resolve());
}

static mw_status load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, resolve_once);
    return mw_failure_raise(&ucx.failure);
}

mw_status mw_ucx_describe(char *text, size_t capacity)
{
    MW_TRY(load());
    Dl_info found = {.dli_fname = LIBRARY};
    dladdr(*(void **)&ucx.ucp_get_version, &found);
    snprintf(text, capacity, "UCX %u.%u.%u from %s", ucx.version[0], ucx.version[1], ucx.version[2],
             found.dli_fname);
    return MW_OK;
}

static mw_status check(ucx_status status, const char *what)
{
    return status == UCX_OK
               ? MW_OK
               : mw_fail(MW_ERROR_SYSTEM, "UCX cannot %s: %s", what, ucx.ucs_status_string(status));
}

static bool has_rdma_device(void)
{
    DIR *folder = opendir("/sys/class/infiniband");
    if (!folder)
        return false;
    bool found = false;
    for (struct dirent *entry; !found && (entry = readdir(folder));)
        found = entry->d_name[0] != '.';
    closedir(folder);
    return found;
}

/* The user's own setting wins. */
static void prefer(void *config, const char *variable, const char *value)
{
    const char *name = variable + strlen("UCX_");
    if (strncmp(name, "TCP_", 4) == 0 && ucx.version[1] < PREFIXED_FROM)
        name += 4;
    if (!getenv(variable))
        ucx.ucp_config_modify(config, name, value);
}

static mw_status create_context(mw_link *link)
{
    void *config = NULL;
    MW_TRY(check(ucx.ucp_config_read(NULL, NULL, &config), "read its settings"));
    const char *interface = link->setup.interface;
    bool rdma = link->rdma = !(interface && strcmp(interface, "lo") == 0) && has_rdma_device();
    /* Its shared memory is not needed, and could outlast a kill. */
    if (rdma || !getenv("UCX_NET_DEVICES"))
        prefer(config, "UCX_TLS", rdma ? "^sm" : "tcp");
    if (!rdma && interface)
        prefer(config, "UCX_NET_DEVICES", interface);
    if ((getenv("UCX_NET_DEVICES") || (!rdma && interface)) &&
        ucx.version[1] >= BRIDGES_HIDDEN_FROM)
        prefer(config, "UCX_TCP_BRIDGE_ENABLE", "y");
    /* See mw_link_is_ready. */
    prefer(config, "UCX_RESOLVE_REMOTE_EP_ID", "n");
    /* Its probes would run against a connection's direction. TCP has probes of its own. */
    if (!rdma)
        prefer(config, "UCX_KEEPALIVE_INTERVAL", "inf");
    prefer(config, "UCX_TCP_TX_SEG_SIZE", "256k");
    prefer(config, "UCX_TCP_RX_SEG_SIZE", "256k");
    /* Otherwise a host that does not answer blocks past any deadline. */
    prefer(config, "UCX_TCP_CONN_NB", "y");
    ucx_params params = {0};
    params.context =
        (ucx_context_params){UCX_CONTEXT_HAS_FEATURES, UCX_FEATURE_MESSAGES | UCX_FEATURE_WAKEUP};
    ucx_status status =
        ucx.ucp_init_version(UCX_API_MAJOR, UCX_API_MINOR, &params, config, &link->context);
    ucx.ucp_config_release(config);
    return check(status, "start");
}

static ucx_status on_message(void *argument, const void *header, size_t header_bytes, void *data,
                             size_t bytes, const uint64_t *attributes)
{
    (void)header;
    (void)header_bytes;
    const mw_link *link = argument;
    if (!(*attributes & UCX_RECEIVED_RENDEZVOUS))
        link->setup.receive(link->setup.context, data, bytes);
    return UCX_OK;
}

static mw_status create_worker(mw_link *link)
{
    ucx_params params = {0};
    params.worker = (ucx_worker_params){UCX_WORKER_HAS_THREAD_MODE, UCX_THREADS_SERIALIZED};
    MW_TRY(check(ucx.ucp_worker_create(link->context, &params, &link->worker), "make a worker"));
    params.handler =
        (ucx_handler_params){UCX_HANDLER_HAS_ALL, MESSAGE_ID, UCX_WHOLE_MESSAGES, on_message, link};
    MW_TRY(check(ucx.ucp_worker_set_am_recv_handler(link->worker, &params), "receive messages"));
    MW_TRY(check(ucx.ucp_worker_get_efd(link->worker, &link->events), "wait for events"));
    return check(ucx.ucp_worker_get_address(link->worker, &link->address, &link->address_bytes),
                 "tell its address");
}

mw_status mw_link_open(const mw_link_setup *setup, mw_link **link)
{
    *link = NULL;
    if (open_links && links_epoch != mw_process_epoch)
        return mw_fail(MW_ERROR_STATE, "UCX cannot be used in a process that was forked while a "
                                       "group used it: start the process with spawn or exec");
    MW_TRY(load());
    *link = calloc(1, sizeof **link + (size_t)setup->ranks * sizeof(connections));
    if (!*link)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for %d connections", setup->ranks);
    links_epoch = mw_process_epoch;
    open_links++;
    (*link)->setup = *setup;
    MW_TRY(create_context(*link));
    return create_worker(*link);
}

static bool is_error(const void *result)
{
    return (uintptr_t)result >= (uintptr_t)(intptr_t)UCX_LAST_ERROR;
}

static void close_endpoint(const endpoint *e)
{
    static const ucx_params params = {.request = {UCX_REQUEST_HAS_FLAGS, UCX_CLOSE_BY_FORCE}};
    void *request = e->handle ? ucx.ucp_ep_close_nbx(e->handle, &params) : NULL;
    if (request && !is_error(request))
        ucx.ucp_request_free(request);
}

void mw_link_close(mw_link *link, bool all_have_greeted)
{
    if (!link)
        return;
    for (int rank = 0; rank < link->setup.ranks; rank++) {
        if (link->peers[rank].connecting)
            ucx.ucp_request_free(link->peers[rank].connecting);
        close_endpoint(&link->peers[rank].out);
        close_endpoint(&link->peers[rank].in);
    }
    /* UCX would answer a late wireup request from an endpoint of its own, and 1.13 aborts if the
     * worker ends with that answer queued. */
    while (all_have_greeted && link->worker && mw_link_progress(link))
        continue;
    if (link->address)
        ucx.ucp_worker_release_address(link->worker, link->address);
    if (link->worker)
        ucx.ucp_worker_destroy(link->worker);
    if (link->context)
        ucx.ucp_cleanup(link->context);
    open_links--;
    free(link);
}

const void *mw_link_address(const mw_link *link, size_t *bytes)
{
    *bytes = link->address_bytes;
    return link->address;
}

static void on_error(void *argument, void *handle, ucx_status status)
{
    (void)handle;
    (void)status;
    ((endpoint *)argument)->lost = true;
}

static mw_status open_endpoint(const mw_link *link, int rank, const void *address, endpoint *e)
{
    ucx_params params = {0};
    params.endpoint = (ucx_endpoint_params){UCX_ENDPOINT_HAS_ADDRESS | UCX_ENDPOINT_HAS_ERROR_MODE |
                                                UCX_ENDPOINT_HAS_ERROR_HANDLER,
                                            address, UCX_REPORT_PEER_ERRORS, on_error, e};
    char what[32];
    snprintf(what, sizeof what, "reach rank %d", rank);
    return check(ucx.ucp_ep_create(link->worker, &params, &e->handle), what);
}

/* Returns the request, or null if it has ended. */
static void *under_way(endpoint *e, void *result)
{
    e->lost |= is_error(result);
    return is_error(result) ? NULL : result;
}

static void *flush_endpoint(endpoint *e)
{
    static const ucx_params params = {0};
    return e->lost ? NULL : under_way(e, ucx.ucp_ep_flush_nbx(e->handle, &params));
}

mw_status mw_link_connect(mw_link *link, int rank, const void *address)
{
    connections *c = &link->peers[rank];
    /* UCX pairs two ranks' endpoints in the order in which they are made. */
    bool leads = link->setup.rank < rank;
    MW_TRY(open_endpoint(link, rank, address, leads ? &c->out : &c->in));
    MW_TRY(open_endpoint(link, rank, address, leads ? &c->in : &c->out));
    c->connecting = flush_endpoint(&c->out);
    return MW_OK;
}

bool mw_link_is_lost(const mw_link *link, int rank)
{
    return link->peers[rank].out.lost || link->peers[rank].in.lost;
}

bool mw_link_has_ended(const mw_link *link, int rank)
{
    return link->peers[rank].in.lost;
}

/* UCX 1.13 aborts if the sending of its wireup request fails after that has been queued. So the
 * request waits for the first message, and that for a connection which takes it at once. */
bool mw_link_is_ready(mw_link *link, int rank)
{
    connections *c = &link->peers[rank];
    if (c->connecting && mw_link_finish(link, rank, c->connecting))
        c->connecting = NULL;
    return !c->connecting;
}

void *mw_link_send(mw_link *link, int rank, const void *data, size_t bytes)
{
    static const ucx_params later = {.request = {UCX_REQUEST_HAS_FLAGS, UCX_SEND_EAGERLY}};
    /* One that could be replied to needs the wireup, however short it is. */
    static const ucx_params first = {
        .request = {UCX_REQUEST_HAS_FLAGS, UCX_SEND_EAGERLY | UCX_SEND_FOR_REPLY}};
    connections *c = &link->peers[rank];
    if (mw_link_is_lost(link, rank) || !c->out.handle)
        return NULL;
    const ucx_params *params = c->greeted ? &later : &first;
    c->greeted = true;
    return under_way(&c->out,
                     ucx.ucp_am_send_nbx(c->out.handle, MESSAGE_ID, NULL, 0, data, bytes, params));
}

/* Over TCP, UCX's flush is a round trip. But UCX takes a message only once the one before is wholly
 * in the socket, so an empty one serves. */
void *mw_link_flush(mw_link *link, int rank)
{
    return link->rdma ? flush_endpoint(&link->peers[rank].out) : mw_link_send(link, rank, "", 0);
}

bool mw_link_finish(mw_link *link, int rank, void *send)
{
    ucx_status status = ucx.ucp_request_check_status(send);
    if (status == UCX_IN_PROGRESS)
        return false;
    link->peers[rank].out.lost |= status != UCX_OK;
    ucx.ucp_request_free(send);
    return true;
}

void mw_link_abandon(void *send)
{
    ucx.ucp_request_free(send);
}

bool mw_link_progress(mw_link *link)
{
    return ucx.ucp_worker_progress(link->worker) != 0;
}

int mw_link_arm(mw_link *link)
{
    return ucx.ucp_worker_arm(link->worker) == UCX_BUSY ? -1 : link->events;
}

void mw_link_wake(mw_link *link)
{
    ucx.ucp_worker_signal(link->worker);
}
