/* Forming a group: meet, choose a transport for each peer, map the neighbours, reach the rest. */
#include <stdlib.h>
#include <string.h>

#include "base/environment.h"
#include "base/structs.h"
#include "shmem/bootstrap/bootstrap.h"
#include "shmem/cann/vendor.h"
#include "shmem/group.h"
#include "shmem/transport/remote.h"

typedef enum choice {
    CHOICE_AUTO,
    CHOICE_LOCAL,
    CHOICE_UCX
} choice;

/* What each rank tells the others first. */
typedef struct card {
    uint64_t host;
    mw_key nonce; /* Rank 0's makes this group's keys differ from others of the same secret. */
    int32_t choice;
    int32_t vendor;
} card;

typedef struct forming {
    mw_shmem *group;
    const mw_endpoint *endpoint;
    mw_bootstrap bootstrap;
    int64_t wanted_limit;
    card *cards; /* By rank, as the next two. */
    int64_t *limits;
    int *neighbours; /* The ranks whose segments are mapped here, this one included. */
    int neighbour_count;
    int place; /* This rank's, among them. */
} forming;

static mw_status read_choice(int32_t *chosen)
{
    static const char *const names[] = {"auto", "local", "ucx"};
    const char *text = mw_environment("MEGAWEAVE_TRANSPORT");
    for (*chosen = 0; *chosen <= CHOICE_UCX; ++*chosen)
        if (!text || strcmp(text, names[*chosen]) == 0)
            return MW_OK;
    return mw_fail(MW_ERROR_ARGUMENT, "MEGAWEAVE_TRANSPORT is \"%s\", not auto, local or ucx",
                   text);
}

static mw_status read_heap_limit(int64_t *limit)
{
    const char *text = mw_environment("MEGAWEAVE_HEAP_LIMIT");
    if (*limit || !text)
        return MW_OK;
    static const char units[] = "KMGT";
    char *end = NULL;
    *limit = strtoll(text, &end, 10);
    const char *unit = *end ? strchr(units, *end) : NULL;
    if (*limit <= 0 || end[unit != NULL])
        return mw_fail(MW_ERROR_ARGUMENT,
                       "MEGAWEAVE_HEAP_LIMIT is \"%s\", not a size such as 65536, 512M or 2G",
                       text);
    if (unit)
        *limit = mw_times(*limit, (int64_t)1 << 10 * (unit - units + 1));
    return MW_OK;
}

static mw_status write_card(forming *f, bool vendor_allowed, card *own)
{
    *own = (card){.vendor = vendor_allowed && mw_vendor_is_wanted()};
    MW_TRY(mw_host_identity(&own->host));
    MW_TRY(read_choice(&own->choice));
    MW_TRY(read_heap_limit(&f->wanted_limit));
    /* A vendor's heap cannot be reached over UCX. */
    if (own->vendor && own->choice == CHOICE_UCX)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "MEGAWEAVE_TRANSPORT=ucx and MEGAWEAVE_SHMEM_LIBRARY exclude each other");
    return mw_random(&own->nonce, sizeof own->nonce);
}

static mw_status choose_transports(forming *f)
{
    mw_shmem *group = f->group;
    const card *own = &f->cards[group->rank];
    for (int rank = 0; rank < group->ranks; rank++) {
        const card *theirs = &f->cards[rank];
        bool near = theirs->host == own->host;
        group->heap.sharers += near;
        if (theirs->vendor != own->vendor)
            return mw_fail(MW_ERROR_MISMATCH,
                           "MEGAWEAVE_SHMEM_LIBRARY is set on only one of rank %d and rank %d",
                           group->rank, rank);
        if (rank == group->rank)
            f->place = f->neighbour_count;
        if (rank == group->rank ||
            (near && own->choice != CHOICE_UCX && theirs->choice != CHOICE_UCX)) {
            f->neighbours[f->neighbour_count++] = rank;
            group->peers[rank].transport = &mw_local_transport;
        } else if (own->choice == CHOICE_LOCAL || own->vendor) {
            return mw_fail(MW_ERROR_UNSUPPORTED, "rank %d %s, and %s needs shared memory", rank,
                           near ? "asks for UCX" : "is on another host",
                           own->vendor ? "a vendor's heap" : "MEGAWEAVE_TRANSPORT=local");
        }
    }
    return MW_OK;
}

static mw_key group_key(const forming *f, const char *purpose)
{
    const mw_key *nonce = &f->cards[0].nonce;
    return mw_key_derive_text(mw_key_derive(f->endpoint->secret, nonce, sizeof *nonce), purpose);
}

/* Descriptors pass only over Unix sockets, so the neighbours form a bootstrap of their own. */
static mw_status share_descriptors(forming *f, int (*pairs)[2])
{
    mw_bootstrap near = {.index = f->place,
                         .count = f->neighbour_count,
                         .ranks = f->neighbours,
                         .deadline = f->bootstrap.deadline,
                         .outer = &f->bootstrap};
    mw_endpoint endpoint = mw_endpoint_local(
        mw_key_derive(group_key(f, "neighbours"), f->neighbours, sizeof *f->neighbours));
    mw_status status = mw_bootstrap_open(&near, &endpoint);
    if (status == MW_OK)
        status = mw_bootstrap_share(&near, pairs);
    mw_bootstrap_close(&near);
    return status;
}

static mw_status map_neighbours(forming *f)
{
    mw_shmem *group = f->group;
    int(*pairs)[2] = malloc((size_t)group->ranks * sizeof *pairs);
    if (!pairs)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for %d ranks", group->ranks);
    memset(pairs, -1, (size_t)group->ranks * sizeof *pairs);
    pairs[f->place][0] = group->heap.fd;
    mw_status status = mw_lifeline_open(&pairs[f->place][1], &group->lifeline_held);
    if (status == MW_OK)
        status = share_descriptors(f, pairs);
    for (int place = 0; place < f->neighbour_count; place++) {
        if (status == MW_OK)
            status = mw_segment_map(group, f->neighbours[place], place, pairs[place][0]);
        if (place != f->place)
            mw_descriptor_close(&pairs[place][0]);
        group->peers[f->neighbours[place]].lifeline = pairs[place][1];
    }
    free(pairs);
    group->control = group->peers[group->rank].control;
    return status;
}

static mw_status agree_on_limit(forming *f, mw_status status)
{
    mw_heap *heap = &f->group->heap;
    MW_TRY(mw_bootstrap_gather(&f->bootstrap, status, &heap->limit, sizeof heap->limit, f->limits));
    for (int rank = 0; rank < f->group->ranks; rank++) {
        if (f->limits[rank] < heap->limit) {
            heap->limit = f->limits[rank];
            heap->limited_by = "another rank's limit";
        }
    }
    return MW_OK;
}

static mw_status form(forming *f, bool vendor_allowed)
{
    mw_shmem *group = f->group;
    MW_TRY(mw_bootstrap_open(&f->bootstrap, f->endpoint));
    /* Those who came first have used up some of their time. */
    f->bootstrap.deadline = mw_deadline_begin(group->timeout, group->cancel);
    card own;
    MW_TRY(mw_bootstrap_gather(&f->bootstrap, write_card(f, vendor_allowed, &own), &own, sizeof own,
                               f->cards));
    mw_status status = choose_transports(f);
    if (status == MW_OK)
        status = mw_segment_create(group, f->neighbour_count, own.vendor ? 1 : f->wanted_limit);
    MW_TRY(agree_on_limit(f, status));

    /* If the fault is another rank's, the exchange fails too, and knows the first cause. */
    status = map_neighbours(f);
    MW_TRY(mw_bootstrap_gather(&f->bootstrap, status == MW_ERROR_PEER ? MW_OK : status, NULL, 0,
                               NULL));
    MW_TRY(status);
    if (own.vendor)
        return mw_vendor_open(group, &f->bootstrap, f->wanted_limit);
    if (f->neighbour_count < group->ranks)
        return mw_remote_open(group, &f->bootstrap, group_key(f, "messages").words[0]);
    return MW_OK;
}

static mw_status read_options(const mw_shmem_options *given, mw_shmem_options *options)
{
    MW_TRY(mw_struct_read("mw_shmem_options", given, sizeof *options, options));
    if (!(options->timeout >= 0))
        return mw_fail(MW_ERROR_ARGUMENT, "the timeout is %g; it must be positive, or 0",
                       options->timeout);
    return options->timeout > 0 ? MW_OK : mw_environment_timeout(&options->timeout);
}

static mw_shmem *create(int rank, int ranks, const mw_shmem_options *options)
{
    mw_shmem *group = aligned_alloc(_Alignof(mw_shmem), sizeof *group);
    if (!group)
        return NULL;
    size_t note_bytes = sizeof(mw_note) + MW_STEP_PAYLOAD_BYTES(ranks);
    *group = (mw_shmem){.phase = MW_PHASE_OPEN,
                        .epoch = mw_process_epoch,
                        .rank = rank,
                        .ranks = ranks,
                        .peers = calloc((size_t)ranks, sizeof *group->peers),
                        .timeout = options->timeout,
                        .cancel = options->cancel,
                        .slot_bytes = mw_round_up((int64_t)note_bytes, 2L * MW_CACHE_LINE),
                        .heap.fd = -1,
                        .lifeline_held = -1,
                        .verdict_lock = PTHREAD_MUTEX_INITIALIZER,
                        .leave_lock = PTHREAD_MUTEX_INITIALIZER,
                        .draft = calloc(1, note_bytes)};
    for (int peer = 0; group->peers && peer < ranks; peer++)
        group->peers[peer].lifeline = -1;
    return group;
}

mw_status mw_group_open(const mw_endpoint *endpoint, int rank, int ranks,
                        const mw_shmem_options *options, bool vendor_allowed, mw_shmem **opened)
{
    if (!opened)
        return mw_fail(MW_ERROR_ARGUMENT, "the pointer for the group is null");
    *opened = NULL;
    if (ranks < 1 || ranks > MW_MAX_RANKS)
        return mw_fail(MW_ERROR_ARGUMENT, "a group has 1 to %d ranks, not %d", MW_MAX_RANKS, ranks);
    if (rank < 0 || rank >= ranks)
        return mw_fail(MW_ERROR_ARGUMENT, "there is no rank %d in a group of %d", rank, ranks);
    mw_shmem_options chosen;
    MW_TRY(read_options(options, &chosen));

    mw_shmem *group = create(rank, ranks, &chosen);
    forming f = {
        .group = group,
        .endpoint = endpoint,
        .bootstrap = {rank, ranks, .deadline = mw_deadline_begin(chosen.timeout, chosen.cancel)},
        .wanted_limit = chosen.heap_limit > INT64_MAX ? INT64_MAX : (int64_t)chosen.heap_limit,
        .cards = calloc((size_t)ranks, sizeof *f.cards),
        .limits = calloc((size_t)ranks, sizeof *f.limits),
        .neighbours = calloc((size_t)ranks, sizeof *f.neighbours)};
    mw_status status = group && group->peers && group->draft && f.cards && f.limits && f.neighbours
                           ? form(&f, vendor_allowed)
                           : mw_fail(MW_ERROR_MEMORY, "out of memory for %d ranks", ranks);
    mw_bootstrap_close(&f.bootstrap);
    mw_endpoint_release(endpoint);
    free(f.cards);
    free(f.limits);
    free(f.neighbours);
    if (status == MW_OK && group) {
        mw_group_register(group);
        *opened = group;
    } else if (group) {
        mw_failure first;
        mw_failure_keep(&first, status);
        mw_group_release(group);
        free(group);
        mw_failure_raise(&first);
    }
    return status;
}

mw_status mw_shmem_open(const mw_shmem_id *id, int rank, int ranks, const mw_shmem_options *options,
                        mw_shmem **group)
{
    if (group)
        *group = NULL;
    mw_endpoint endpoint;
    MW_TRY(mw_id_read(id, &endpoint));
    return mw_group_open(&endpoint, rank, ranks, options, true, group);
}
