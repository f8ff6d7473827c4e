#include "shmem/bootstrap/job.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/sizes.h"
#include "shmem/bootstrap/ancestors.h"

/* The texts are names of variables, null where a launcher has none. */
typedef struct launcher {
    /* These three show that it has started this process or an ancestor. */
    const char *rank;
    const char *ranks;
    const char *mark;
    const char *ranks_here;
    const char *hosts;
    /* Adds what the launcher says of the job to its name. True if no other job has the same. */
    bool (*name)(mw_job *job);
    bool is_mwrun;
    bool has_master;
} launcher;

static const char *value_of(const char *variable)
{
    return variable ? mw_environment(variable) : NULL;
}

static bool add_text(mw_job *job, const char *text)
{
    job->name = mw_key_derive_text(job->name, text);
    return text != NULL;
}

static bool add_variable(mw_job *job, const char *variable)
{
    return add_text(job, value_of(variable));
}

static bool add_option(mw_job *job, pid_t process, const char *option)
{
    char *text = mw_ancestor_option(process, option);
    bool is_given = add_text(job, text);
    free(text);
    return is_given;
}

/* The run's id is "none" by default, but torchrun holds the port. Ranks outlive a torchrun that is
 * killed, so on one host its folder for the attempt, which has a random name, counts too. */
static bool name_torchrun(mw_job *job)
{
    const char *file = value_of("TORCHELASTIC_ERROR_FILE");
    const char *attempt = file ? strstr(file, "/attempt_") : NULL;
    if (attempt && job->is_on_one_host)
        job->name = mw_key_derive(job->name, file,
                                  (size_t)(attempt - file) + strcspn(attempt + 1, "/") + 1);
    add_variable(job, "MASTER_PORT");
    return add_variable(job, "TORCHELASTIC_RUN_ID");
}

/* Up to version 4, the namespace has only 16 bits that differ between jobs. The key is random. */
static bool name_open_mpi(mw_job *job)
{
    add_variable(job, "OMPI_MCA_orte_precondition_transports");
    return add_variable(job, "PMIX_NAMESPACE");
}

/* Hydra gives a job no variable of its own, and Slurm's may be those of many jobs. But it starts
 * the ranks of each host from a proxy, which it tells the port that mpiexec holds. Asking the proxy
 * over PMI would use up the one session that the program's MPI_Init needs. */
static bool name_hydra(mw_job *job)
{
    pid_t proxy = mw_ancestor_running("hydra_pmi_proxy");
    if (!proxy)
        return false;
    if (job->is_on_one_host)
        job->name = mw_key_derive(job->name, &proxy, sizeof proxy);
    add_option(job, proxy, "--pgid");
    return add_option(job, proxy, "--control-port") || job->is_on_one_host;
}

static bool name_srun(mw_job *job)
{
    return add_variable(job, "SLURM_JOB_ID") && add_variable(job, "SLURM_STEP_ID");
}

static bool name_copied(mw_job *job);

/* In the order in which they usually start each other, the inner ones first. */
static const launcher launchers[] = {
    {"MEGAWEAVE_RANK", "MEGAWEAVE_RANKS", .is_mwrun = true},
    {"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "LOCAL_WORLD_SIZE", .name = name_torchrun,
     .has_master = true},
    {"RANK", "WORLD_SIZE", NULL, "LOCAL_WORLD_SIZE", .name = name_copied, .has_master = true},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", NULL, "OMPI_COMM_WORLD_LOCAL_SIZE",
     .name = name_open_mpi},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALNRANKS", .name = name_hydra},
    {"PMI_ID", .mark = "PMI_PORT"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", .hosts = "SLURM_STEP_NUM_NODES", .name = name_srun},
    {"PMI_RANK", .ranks = "PMI_SIZE"},
};

static bool is_present(const launcher *l)
{
    return value_of(l->rank) && (!l->ranks || value_of(l->ranks)) &&
           (!l->mark || value_of(l->mark));
}

/* The number of processes between this one and the launcher. */
static int distance_to(const launcher *l)
{
    const char *const variables[] = {l->rank, l->ranks, l->mark};
    int distance = INT_MAX;
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++)
        if (variables[i])
            distance = (int)mw_min(distance, mw_ancestors_sharing(variables[i]));
    return distance;
}

/* A process inherits the variables of every launcher above it. Null if there is none. */
static const launcher *find_nearest(bool may_have_master)
{
    const launcher *nearest = NULL;
    for (const launcher *l = launchers; l < launchers + sizeof launchers / sizeof *launchers; l++)
        if ((may_have_master || !l->has_master) && is_present(l) &&
            (!nearest || distance_to(l) < distance_to(nearest)))
            nearest = l;
    return nearest;
}

mw_status mw_job_number(const char *variable, int *number)
{
    const char *text = value_of(variable);
    if (!text)
        return MW_OK;
    char *end = NULL;
    long value = strtol(text, &end, 10);
    if (*end || value < 0 || value > UINT16_MAX)
        return mw_fail(MW_ERROR_ARGUMENT, "%s is \"%s\", not a number from 0 to 65535", variable,
                       text);
    *number = (int)value;
    return MW_OK;
}

static mw_status describe(const launcher *l, mw_job *job)
{
    *job = (mw_job){l->rank, .is_mwrun = l->is_mwrun, .has_master = l->has_master};
    if (!l->ranks)
        return mw_fail(MW_ERROR_ARGUMENT, "the launcher has set PMI_ID, but not the number of "
                                          "ranks: run mpiexec without -pmi-port");
    int here = 0;
    int hosts = 0;
    MW_TRY(mw_job_number(l->rank, &job->rank));
    MW_TRY(mw_job_number(l->ranks, &job->ranks));
    MW_TRY(mw_job_number(l->ranks_here, &here));
    MW_TRY(mw_job_number(l->hosts, &hosts));
    job->is_on_one_host = l->is_mwrun || job->ranks == 1 || here == job->ranks || hosts == 1;
    job->is_named = l->name && l->name(job);
    return MW_OK;
}

/* Scripts and libraries copy another launcher's rank into torchrun's variables. Their port names no
 * job: it is mostly 29500, and perhaps nobody holds it. */
static bool name_copied(mw_job *job)
{
    const launcher *l = find_nearest(false);
    mw_job source;
    bool is_copy = l && describe(l, &source) == MW_OK && source.rank == job->rank &&
                   source.ranks == job->ranks;
    if (is_copy) {
        job->name = source.name;
        job->is_on_one_host |= source.is_on_one_host;
        job->is_mwrun = source.is_mwrun;
    }
    add_variable(job, "MASTER_PORT");
    return is_copy && source.is_named;
}

mw_status mw_job_find(mw_job *job)
{
    *job = (mw_job){.ranks = 1, .is_on_one_host = true};
    const launcher *l = find_nearest(true);
    if (l)
        MW_TRY(describe(l, job));
    job->is_named |= add_variable(job, "MEGAWEAVE_JOB");
    return MW_OK;
}
