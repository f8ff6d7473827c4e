#include "shmem/bootstrap/id.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/error.h"
#include "shmem/process.h"

enum {
    ID_VERSION = 1,
    /* Ids that may wait to be opened before the oldest one's port is let go. */
    RESERVATIONS = 16,
    /* Any port serves to ask for a route. */
    SOME_PORT = 9
};

typedef struct id_fields {
    mw_key secret;
    uint64_t host; /* Of an id for one host. */
    unsigned char ip[16];
    uint16_t port;
    uint8_t family;
    uint8_t version;
    uint32_t checksum;
} id_fields;

_Static_assert(sizeof(id_fields) <= sizeof(mw_shmem_id), "an id holds its fields");

/* Sockets that are bound and do not listen: they keep the system from giving an id's port away. */
static struct reservation {
    bool used;
    unsigned epoch;
    int fd;
    mw_key secret;
} reservations[RESERVATIONS];
static unsigned next_reservation;

mw_endpoint mw_endpoint_local(mw_key secret)
{
    mw_endpoint endpoint = {.address.local.sun_family = AF_UNIX, .secret = secret};
    char *path = endpoint.address.local.sun_path;
    int length = snprintf(path + 1, sizeof endpoint.address.local.sun_path - 1,
                          "megaweave-%016" PRIx64, mw_key_derive_text(secret, "name").words[0]);
    endpoint.address.bytes =
        (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    return endpoint;
}

static void let_go(struct reservation old)
{
    if (old.used && old.epoch == mw_process_epoch)
        mw_descriptor_close(&old.fd);
}

void mw_endpoint_release(const mw_endpoint *endpoint)
{
    struct reservation old = {0};
    mw_process_lock();
    for (int i = 0; i < RESERVATIONS; i++) {
        if (reservations[i].used && mw_key_equal(reservations[i].secret, endpoint->secret)) {
            old = reservations[i];
            reservations[i].used = false;
        }
    }
    mw_process_unlock();
    let_go(old);
}

static mw_status reserve_port(mw_address address, id_fields *fields)
{
    char text[MW_ADDRESS_TEXT_BYTES];
    int fd = -1;
    size_t bytes = 0;
    const void *ip = mw_address_ip(&address, &bytes);
    if (memcmp(ip, fields->ip, bytes) == 0)
        return mw_fail(MW_ERROR_ARGUMENT, "an id needs one address of this host, not the wildcard");
    mw_address_set_port(&address, 0);
    if (mw_socket_bind(&address, &fd) != MW_OK)
        return mw_fail(MW_ERROR_SYSTEM, "cannot listen at %s: %s", mw_address_text(&address, text),
                       mw_last_error());
    getsockname(fd, &address.any, &address.bytes);
    memcpy(fields->ip, ip, bytes);
    fields->port = (uint16_t)mw_address_port(&address);
    fields->family = (uint8_t)address.any.sa_family;

    mw_process_lock();
    struct reservation *slot = &reservations[next_reservation++ % RESERVATIONS];
    struct reservation old = *slot;
    *slot = (struct reservation){true, mw_process_epoch, fd, fields->secret};
    mw_process_unlock();
    let_go(old);
    return MW_OK;
}

static uint32_t checksum(const id_fields *fields)
{
    return (uint32_t)mw_siphash((mw_key){{0}}, fields, offsetof(id_fields, checksum));
}

static mw_status create(const mw_address *address, mw_shmem_id *id)
{
    if (!id)
        return mw_fail(MW_ERROR_ARGUMENT, "the pointer to the id is null");
    id_fields fields = {.family = AF_UNIX, .version = ID_VERSION};
    MW_TRY(mw_random(&fields.secret, sizeof fields.secret));
    if (!address || mw_address_is_loopback(address))
        MW_TRY(mw_host_identity(&fields.host));
    if (address)
        MW_TRY(reserve_port(*address, &fields));
    fields.checksum = checksum(&fields);
    memset(id, 0, sizeof *id);
    memcpy(id, &fields, sizeof fields);
    return MW_OK;
}

mw_status mw_shmem_id_create_at(const char *address, mw_shmem_id *id)
{
    if (!address)
        return create(NULL, id);
    mw_address resolved = {0};
    MW_TRY(mw_address_of_this_host(address, &resolved));
    return create(&resolved, id);
}

mw_status mw_shmem_id_create(mw_shmem_id *id)
{
    const char *setting = mw_environment("MEGAWEAVE_ENDPOINT");
    if (!setting)
        return create(NULL, id);
    mw_address address = {0};
    if (mw_address_resolve(setting, SOME_PORT, &address) != MW_OK)
        return mw_fail(MW_ERROR_ARGUMENT, "MEGAWEAVE_ENDPOINT: %s", mw_last_error());
    /* Connecting a datagram socket sends nothing, and picks this host's end of the route. */
    int fd = socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    mw_status status = MW_OK;
    if (fd < 0 || connect(fd, &address.any, address.bytes) ||
        getsockname(fd, &address.any, &address.bytes))
        status = mw_fail_errno("no network of this host leads to MEGAWEAVE_ENDPOINT");
    if (fd >= 0)
        close(fd);
    return status == MW_OK ? create(&address, id) : status;
}

mw_status mw_id_read(const mw_shmem_id *id, mw_endpoint *endpoint)
{
    if (!id)
        return mw_fail(MW_ERROR_ARGUMENT, "the id is null");
    id_fields fields;
    memcpy(&fields, id, sizeof fields);
    if (fields.version != ID_VERSION || fields.checksum != checksum(&fields))
        return mw_fail(MW_ERROR_ARGUMENT, "the id is damaged, or comes from another version");
    uint64_t host = 0;
    if (fields.host)
        MW_TRY(mw_host_identity(&host));
    if (fields.host != host)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "the id is for one host and user, and this rank has another: make it with "
                       "an address of rank 0's host, or with MEGAWEAVE_ENDPOINT set");
    if (fields.family == AF_UNIX) {
        *endpoint = mw_endpoint_local(fields.secret);
        return MW_OK;
    }
    *endpoint = (mw_endpoint){.address.any.sa_family = fields.family, .secret = fields.secret};
    mw_address *address = &endpoint->address;
    address->bytes = fields.family == AF_INET ? sizeof address->v4 : sizeof address->v6;
    size_t bytes = 0;
    void *ip = mw_address_ip(address, &bytes);
    memcpy(ip, fields.ip, bytes);
    mw_address_set_port(address, fields.port);
    return MW_OK;
}
