/* Forming a group: who gets in, and what the others hear when that fails. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "shmem/group.h"
#include "shmem/layouts.h"
#include "support/random.h"

static const mw_shmem_options hasty = {.size = sizeof hasty, .timeout = 1};
static const mw_shmem_options patient = {.size = sizeof patient, .timeout = 60};

static mw_shmem_id *shared_id;

/* With a null `address` the ranks meet at a Unix socket. */
static const mw_shmem_id *make_id(const test_rank *self, const char *address)
{
    ranks_meet(self);
    if (self->rank == 0)
        assert_ok(mw_shmem_id_create_at(address, shared_id));
    ranks_meet(self);
    return shared_id;
}

static mw_endpoint endpoint_of(const mw_shmem_id *id)
{
    mw_endpoint endpoint;
    assert_ok(mw_id_read(id, &endpoint));
    return endpoint;
}

static int call(const mw_endpoint *endpoint)
{
    mw_deadline deadline = mw_deadline_begin(60, (mw_cancel){0});
    int fd = -1;
    while (mw_socket_connect(&endpoint->address, &deadline, &fd) == MW_OK && fd < 0)
        assert_ok(mw_socket_poll(NULL, 0, 1, &deadline));
    return fd;
}

/* The examples of the SipHash paper and its reference vectors. */
static void the_hash_is_siphash(void **state)
{
    (void)state;
    mw_key key = {{0x0706050403020100, 0x0f0e0d0c0b0a0908}};
    const unsigned char message[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14};
    assert_int_equal(mw_siphash(key, message, 15), 0xa129ca6149be45e5);
    assert_int_equal(mw_siphash(key, message, 0), 0x726fdb47dd0e0e31);
}

RANKS_TEST(strays_neither_join_nor_stall, .ranks = 3, .no_group = true)
{
    static const char *const addresses[] = {NULL, "127.0.0.1", "lo"};
    for (size_t i = 0; i < COUNT_OF(addresses); i++) {
        mw_shmem_id id = *make_id(self, addresses[i]);
        mw_endpoint endpoint = endpoint_of(&id);
        int strays[150];
        uint64_t seed = 5;
        for (size_t s = 0; s < COUNT_OF(strays) && self->rank == 1; s++) {
            uint32_t noise[64];
            for (size_t at = 0; at < COUNT_OF(noise); at++)
                noise[at] = random_bits(&seed);
            strays[s] = call(&endpoint);
            send(strays[s], noise, s % 3 ? (size_t)random_below(&seed, sizeof noise) : 0,
                 MSG_NOSIGNAL);
            if (s % 7 == 0)
                mw_descriptor_close(&strays[s]);
        }
        if (self->rank == 1) {
            mw_endpoint guessed = endpoint;
            guessed.secret.words[1] ^= 1;
            assert_fails(mw_group_open(&guessed, 1, 3, &patient, true, &self->group),
                         MW_ERROR_MISMATCH, "another secret");
        }
        assert_ok(mw_shmem_open(&id, self->rank, 3, &patient, &self->group));
        assert_ok(mw_shmem_barrier(self->group));

        int fd = 0;
        mw_deadline deadline = mw_deadline_begin(60, (mw_cancel){0});
        assert_ok(mw_socket_connect(&endpoint.address, &deadline, &fd));
        assert_int_equal(fd, -1);
        for (size_t s = 0; s < COUNT_OF(strays) && self->rank == 1; s++)
            mw_descriptor_close(&strays[s]);
        assert_ok(mw_shmem_close(self->group));
        self->group = NULL;
    }
}

RANKS_TEST(an_impostor_cannot_pose_as_rank_0, .ranks = 2, .no_group = true)
{
    mw_endpoint endpoint = endpoint_of(make_id(self, "127.0.0.1"));
    if (self->rank == 1) {
        assert_fails(mw_shmem_open(shared_id, 1, 2, &patient, &self->group), MW_ERROR_MISMATCH,
                     "is not rank 0");
    } else {
        int listener = -1;
        int fd = -1;
        char anything[64] = {1};
        assert_ok(mw_socket_bind(&endpoint.address, &listener));
        assert_int_equal(listen(listener, 1), 0);
        while (mw_socket_accept(listener, &fd) == MW_OK && fd < 0)
            sleep_seconds(1e-3);
        assert_int_equal(send(fd, anything, sizeof anything, 0), sizeof anything);
    }
    ranks_meet(self);
}

RANKS_TEST(every_rank_names_the_absent_one, .ranks = 3, .no_group = true)
{
    const mw_shmem_id *id = make_id(self, NULL);
    /* The first to give up is not rank 0, which alone knows who has come. */
    assert_fails(mw_shmem_open(id, self->rank == 2 ? 3 : self->rank, 4,
                               self->rank == 1 ? &hasty : &patient, &self->group),
                 MW_ERROR_TIMEOUT, "rank 2 did not join");
    id = make_id(self, "127.0.0.1");
    mw_shmem_options brief = {.size = sizeof brief, .timeout = 0.1};
    assert_fails(mw_shmem_open(id, self->rank + 1, 4, &brief, &self->group), MW_ERROR_TIMEOUT,
                 "rank 0 did not open", "127.0.0.1");
}

static int cancel_at_the_fifth(void *polls)
{
    return ++*(int *)polls >= 5;
}

RANKS_TEST(a_cancelled_open_ends_the_others_too, .ranks = 2, .no_group = true)
{
    for (int who = 0; who < 2; who++) {
        int polls = 0;
        mw_shmem_options options = patient;
        if (self->rank == who)
            options.cancel = (mw_cancel){cancel_at_the_fifth, &polls};
        assert_fails(mw_shmem_open(make_id(self, NULL), self->rank, 3, &options, &self->group),
                     self->rank == who ? MW_ERROR_CANCELLED : MW_ERROR_PEER,
                     who ? "rank 1 was cancelled" : "rank 0 was cancelled");
    }
}

RANKS_TEST(ranks_that_disagree_all_hear_of_it, .ranks = 3, .no_group = true)
{
    int descriptors = count_descriptors();
    assert_fails(mw_shmem_open(make_id(self, NULL), self->rank, self->rank == 2 ? 4 : 3, &patient,
                               &self->group),
                 MW_ERROR_MISMATCH, "rank 2 opens a group of 4");
    assert_fails(mw_shmem_open(make_id(self, NULL), self->rank > 0, 3, &patient, &self->group),
                 MW_ERROR_MISMATCH, "two processes claim to be rank 1");
    static const char *const variables[] = {"MEGAWEAVE_TRANSPORT", "MEGAWEAVE_HEAP_LIMIT"};
    for (int who = 0; who < 2; who++) {
        setenv(variables[who], self->rank == who ? "12 cows" : "", 1);
        assert_fails(mw_shmem_open(make_id(self, NULL), self->rank, 3, &patient, &self->group),
                     self->rank == who ? MW_ERROR_ARGUMENT : MW_ERROR_PEER, variables[who], "cows");
        unsetenv(variables[who]);
    }
    assert_int_equal(count_descriptors(), descriptors);
    assert_int_equal(count_heap_mappings(), 0);
}

static rlim_t lowest_free(void)
{
    int fd = dup(STDERR_FILENO);
    close(fd);
    return (rlim_t)fd;
}

RANKS_TEST(too_few_descriptors_are_an_error, .ranks = 3, .no_group = true)
{
    const mw_shmem_id *id = make_id(self, NULL);
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    for (int who = 0; who < 2; who++) {
        if (self->rank == who)
            setrlimit(RLIMIT_NOFILE, &(struct rlimit){lowest_free() + 5, before.rlim_max});
        /* A rank 0 that cannot listen cannot tell anyone. */
        if (who == 1 || self->rank == 0)
            assert_fails(mw_shmem_open(id, self->rank, 3, &patient, &self->group),
                         self->rank == who ? MW_ERROR_SYSTEM : MW_ERROR_PEER, "ulimit -n");
        setrlimit(RLIMIT_NOFILE, &before);
        ranks_meet(self);
    }
}

RANKS_TEST(bad_arguments_fail_at_once, .ranks = 1, .no_group = true)
{
    mw_shmem_id id = *make_id(self, NULL);
    mw_status bad = MW_ERROR_ARGUMENT;
    assert_fails(mw_shmem_open(&id, 2, 2, NULL, &self->group), bad, "no rank 2");
    assert_fails(mw_shmem_open(&id, 0, 0, NULL, &self->group), bad, "not 0");
    assert_fails(mw_shmem_open(&id, 0, 2, &(mw_shmem_options){0}, &self->group), bad, "size");
    assert_fails(
        mw_shmem_open(&id, 0, 2, &(mw_shmem_options){sizeof hasty, .timeout = -1}, &self->group),
        bad, "timeout");
    id.bytes[3] ^= 1;
    assert_fails(mw_shmem_open(&id, 0, 2, NULL, &self->group), bad, "damaged");
    assert_fails(mw_shmem_id_create_at("0.0.0.0", &id), bad, "wildcard");
    assert_fails(mw_shmem_id_create_at("127.0.0.1:99999", &id), bad, "port");
    assert_fails(mw_shmem_probe("pigeon", NULL, 0), bad, "pigeon");
}

RANKS_TEST(several_hosts_say_what_they_lack, .ranks = 2, .no_group = true)
{
    const mw_shmem_id *id = make_id(self, NULL);
    if (self->rank == 1)
        assert_fails(mw_shmem_open(id, 1, 2, NULL, &self->group), MW_ERROR_ARGUMENT, "one host");
    setenv("MEGAWEAVE_TRANSPORT", "local", 1);
    assert_fails(mw_shmem_open(make_id(self, "wire"), self->rank, 2, &patient, &self->group),
                 MW_ERROR_UNSUPPORTED, "another host", "MEGAWEAVE_TRANSPORT=local");
}

/* Each row is a launcher's variables: the rank's name, then pairs of a name and its value. */
static void open_as(test_rank *self, const char *const *row, bool succeeds)
{
    char number[2] = {(char)('0' + self->rank)};
    setenv(row[0], number, 1);
    for (const char *const *pair = row + 1; *pair; pair += 2)
        setenv(pair[0], pair[1], 1);
    mw_status status = mw_shmem_open_from_environment(&patient, &self->group);
    if (succeeds) {
        assert_ok(status);
        assert_true(mw_shmem_rank(self->group) == self->rank && mw_shmem_ranks(self->group) == 2);
        assert_ok(mw_shmem_barrier(self->group));
        assert_ok(mw_shmem_close(self->group));
        self->group = NULL;
    }
    assert_int_equal(status, succeeds ? MW_OK : MW_ERROR_ARGUMENT);
    unsetenv(row[0]);
    for (const char *const *pair = row + 1; *pair; pair += 2)
        unsetenv(pair[0]);
}

RANKS_TEST(launchers_on_one_host_need_no_setting, .ranks = 2, .no_group = true)
{
    char job[16];
    snprintf(job, sizeof job, "%d", getppid());
    const char *const rows[][12] = {
        {"MEGAWEAVE_RANK", "MEGAWEAVE_RANKS", "2", "MEGAWEAVE_JOB", job},
        {"RANK", "WORLD_SIZE", "2", "LOCAL_WORLD_SIZE", "2", "TORCHELASTIC_RUN_ID", job},
        {"RANK", "WORLD_SIZE", "2", "MASTER_ADDR", "localhost", "MASTER_PORT", "29500",
         "TORCHELASTIC_RUN_ID", job},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "2", "OMPI_COMM_WORLD_LOCAL_SIZE", "2",
         "PMIX_NAMESPACE", job},
        {"PMI_RANK", "PMI_SIZE", "2", "MPI_LOCALNRANKS", "2", "MEGAWEAVE_JOB", job},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "2", "SLURM_STEP_NUM_NODES", "1", "SLURM_JOB_ID",
         job, "SLURM_STEP_ID", "0"},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(rows); i++)
        open_as(self, rows[i / 2], true);
    open_as(self, (const char *[]){"RANK", "WORLD_SIZE", "two", NULL}, false);
    assert_non_null(strstr(mw_last_error(), "WORLD_SIZE is \"two\""));
    assert_ok(mw_shmem_open_from_environment(NULL, &self->group));
    assert_int_equal(mw_shmem_ranks(self->group), 1);
}

RANKS_TEST(launchers_on_two_hosts_need_an_address_and_a_secret, .ranks = 2, .no_group = true)
{
    setenv("MEGAWEAVE_JOB", "only", 1);
    const char *const srun[] = {
        "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "2", "SLURM_STEP_NUM_NODES", "2", NULL};
    open_as(self, srun, false);
    assert_non_null(strstr(mw_last_error(), "MEGAWEAVE_SECRET"));
    setenv("MEGAWEAVE_SECRET", "open sesame", 1);
    open_as(self, srun, true);
    open_as(self, (const char *[]){"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "2", NULL},
            true);
    unsetenv("MEGAWEAVE_ENDPOINT");
    open_as(self, srun, false);
    assert_non_null(strstr(mw_last_error(), "set MEGAWEAVE_ENDPOINT"));
    open_as(self,
            (const char *[]){"RANK", "WORLD_SIZE", "2", "LOCAL_WORLD_SIZE", "1", "MASTER_ADDR",
                             FIRST_HOST, "MASTER_PORT", "29500", NULL},
            true);
}

int main(void)
{
    shared_id = shared_allocate(sizeof *shared_id);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_hash_is_siphash),
        cmocka_unit_test(strays_neither_join_nor_stall),
        cmocka_unit_test(an_impostor_cannot_pose_as_rank_0),
        cmocka_unit_test(every_rank_names_the_absent_one),
        cmocka_unit_test(a_cancelled_open_ends_the_others_too),
        cmocka_unit_test(ranks_that_disagree_all_hear_of_it),
        cmocka_unit_test(too_few_descriptors_are_an_error),
        cmocka_unit_test(bad_arguments_fail_at_once),
        ON_HOSTS(several_hosts_say_what_they_lack),
        cmocka_unit_test(launchers_on_one_host_need_no_setting),
        ON_HOSTS(launchers_on_two_hosts_need_an_address_and_a_secret),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
