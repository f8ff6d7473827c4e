/* Where the ranks of a launcher's job meet. */
#include <string.h>
#include <unistd.h>

#include "base/environment.h"
#include "shmem/bootstrap/job.h"
#include "shmem/group.h"

bool mw_launcher_rank(int *rank, int *ranks)
{
    mw_job job;
    if (mw_job_find(&job) != MW_OK || !job.rank_variable)
        return false;
    *rank = job.rank;
    *ranks = job.ranks;
    return true;
}

/* On one host only the same user is let in, so the job needs no secret. */
static mw_endpoint endpoint_on_this_host(mw_key name, const char *place)
{
    mw_key key = mw_key_derive_text(name, mw_environment("MEGAWEAVE_SECRET"));
    uid_t user = geteuid();
    return mw_endpoint_local(mw_key_derive(mw_key_derive_text(key, place), &user, sizeof user));
}

static bool names_loopback(const char *text)
{
    return strncmp(text, "localhost", 9) == 0 || strncmp(text, "127.", 4) == 0 ||
           strstr(text, "::1");
}

/* `port` is taken if `place` has none. */
static mw_status endpoint_at(mw_key name, const char *place, int port, int rank,
                             mw_endpoint *endpoint)
{
    const char *secret = mw_environment("MEGAWEAVE_SECRET");
    MW_TRY(mw_address_resolve(place, port, &endpoint->address));
    if (mw_address_port(&endpoint->address) == 0)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" has no port; write host:port", place);
    bool loopback = mw_address_is_loopback(&endpoint->address);
    bool one_host = loopback && names_loopback(place);
    if (!secret && one_host) {
        *endpoint = endpoint_on_this_host(name, place);
        return MW_OK;
    }
    if (!secret)
        return mw_fail(MW_ERROR_ARGUMENT, "a job that spans hosts needs a secret: set "
                                          "MEGAWEAVE_SECRET to the same random text on all ranks");
    /* Many hosts resolve their own name to loopback, so the address that the others use is not
     * known. */
    if (loopback && !one_host && rank == 0) {
        if (endpoint->address.any.sa_family == AF_INET)
            endpoint->address.v4.sin_addr.s_addr = htonl(INADDR_ANY);
        else
            endpoint->address.v6.sin6_addr = in6addr_any;
    }
    endpoint->secret = mw_key_derive_text(name, secret);
    return MW_OK;
}

mw_status mw_endpoint_at(const char *place, int rank, int ranks, mw_endpoint *endpoint)
{
    /* The ranks of a group may also come from several launchers, which name different jobs. */
    mw_job job;
    bool is_one_job = mw_job_find(&job) == MW_OK && (!job.rank_variable || job.ranks == ranks);
    return endpoint_at(is_one_job && job.is_named ? job.name : (mw_key){{0}}, place, 0, rank,
                       endpoint);
}

static mw_status find_endpoint(const mw_job *job, mw_endpoint *endpoint)
{
    if (job->ranks > 1 && !job->is_named)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "%s is set, but nothing tells this job from others: set MEGAWEAVE_JOB on "
                       "all its ranks to a text that no other job has",
                       job->rank_variable);
    const char *setting = mw_environment("MEGAWEAVE_ENDPOINT");
    if (job->is_on_one_host) {
        *endpoint = endpoint_on_this_host(job->name, setting);
        return MW_OK;
    }
    const char *variable = !setting && job->has_master ? "MASTER_ADDR" : "MEGAWEAVE_ENDPOINT";
    const char *place = mw_environment(variable);
    if (!place)
        return mw_fail(MW_ERROR_ARGUMENT, "this job may span hosts: set MEGAWEAVE_ENDPOINT on all "
                                          "ranks to host:port, with rank 0's host and a free port");
    int port = -1;
    if (!setting)
        MW_TRY(mw_job_number("MASTER_PORT", &port));
    if (endpoint_at(job->name, place, port + 1, job->rank, endpoint) != MW_OK)
        return mw_fail(MW_ERROR_ARGUMENT, "%s: %s", variable, mw_last_error());
    return MW_OK;
}

mw_status mw_shmem_open_from_environment(const mw_shmem_options *options, mw_shmem **group)
{
    if (group)
        *group = NULL;
    mw_job job;
    mw_endpoint endpoint = {0};
    MW_TRY(mw_job_find(&job));
    MW_TRY(find_endpoint(&job, &endpoint));
    endpoint.has_exit_statuses = job.is_mwrun;
    return mw_group_open(&endpoint, job.rank, job.ranks, options, true, group);
}
