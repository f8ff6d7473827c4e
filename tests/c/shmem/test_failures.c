/* Ranks that die, stop, leave, fork or are cancelled. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "shmem/group.h"
#include "shmem/layouts.h"

/* Closes the group, and shows that the first `count` ranks can form another. */
static void regroup(test_rank *self, const mw_shmem_id *id, int count)
{
    mw_shmem_close(self->group);
    assert_ok(mw_shmem_open(id, self->rank, count, NULL, &self->group));
    int ranks[MAX_RANKS];
    assert_ok(mw_shmem_all_gather(self->group, ranks, &self->rank, sizeof(int)));
    assert_int_equal(ranks[count - 1], count - 1);
}

static mw_shmem_id share_id(const test_rank *self)
{
    mw_shmem_id ids[MAX_RANKS];
    assert_ok(mw_shmem_id_create(&ids[self->rank]));
    assert_ok(mw_shmem_all_gather(self->group, ids, &ids[self->rank], sizeof *ids));
    return ids[0];
}

RANKS_TEST(survivors_name_a_killed_rank_and_go_on, .ranks = 3, .killed = 1 << 2)
{
    mw_shmem_id id = share_id(self);
    uint64_t *signal = allocate_block(self, sizeof *signal);
    ranks_meet(self);
    if (self->rank == 2)
        raise(SIGKILL);
    /* Rank 0 waits only for rank 1, and must still hear of the first cause. */
    assert_fails(mw_shmem_wait(self->group, signal, MW_COMPARE_EQ, 1, self->rank + 1, NULL),
                 MW_ERROR_PEER, "rank 2 died");
    assert_fails(mw_shmem_barrier(self->group), MW_ERROR_PEER, "broken", "rank 2 died");
    regroup(self, &id, 2);
}

RANKS_TEST(a_survivor_can_finish_and_ask_who_is_gone, .ranks = 3, .killed = 1 << 2)
{
    char *block = allocate_block(self, 8);
    assert_ok(mw_shmem_check(self->group, 2));
    assert_fails(mw_shmem_check(self->group, 3), MW_ERROR_ARGUMENT, "no rank 3");
    ranks_meet(self);
    if (self->rank == 1)
        return;
    while (mw_shmem_check(self->group, 1) == MW_OK)
        sleep_seconds(0.01);
    assert_fails(mw_shmem_check(self->group, 1), MW_ERROR_PEER, "rank 1 closed the group");
    if (self->rank == 2) {
        assert_ok(mw_shmem_wait(self->group, (uint64_t *)block, MW_COMPARE_EQ, 1, 0, NULL));
        raise(SIGKILL);
    }
    assert_ok(mw_shmem_check(self->group, MW_ANY_RANK));
    assert_ok(mw_shmem_signal(self->group, (uint64_t *)block, 1, MW_SIGNAL_SET, 2));
    while (mw_shmem_check(self->group, MW_ANY_RANK) == MW_OK)
        sleep_seconds(0.01);
    assert_fails(mw_shmem_put(self->group, block, "x", 1, 2), MW_ERROR_PEER, "rank 2 died");
    assert_ok(mw_shmem_quiet(self->group));
    assert_fails(mw_shmem_check(self->group, MW_ANY_RANK), MW_ERROR_PEER, "rank 2 died");
    assert_ok(mw_shmem_leave(self->group));
}

static atomic_int *deaths_seen;

static void fork_and_die(const test_rank *self)
{
    int seen = *deaths_seen;
    pid_t runner = getppid();
    ranks_meet(self);
    if (self->rank == 1) {
        if (fork() == 0) {
            /* It outlasts the group's timeout, unless the others have seen the death. */
            while (!await_counter(deaths_seen, seen + 2) && kill(runner, 0) == 0)
                continue;
            _exit(0);
        }
        raise(SIGKILL);
    }
    assert_fails(mw_shmem_barrier(self->group), MW_ERROR_PEER, "rank 1 died");
    ++*deaths_seen;
}

RANKS_TEST(a_forked_child_does_not_keep_a_rank_alive, .ranks = 3, .killed = 1 << 1)
{
    fork_and_die(self);
}

RANKS_TEST(a_death_is_seen_on_a_kernel_without_pidfd, .ranks = 3, .killed = 1 << 1,
           .no_group = true)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pidfd_open, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT_OF(filter), filter};
    assert_int_equal(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    assert_int_equal(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
    self->group = ranks_open_group(self, 0, 3);
    fork_and_die(self);
}

RANKS_TEST(a_forked_child_does_not_disturb_the_group, .ranks = 2)
{
    pid_t child = fork();
    if (child == 0) {
        assert_fails(mw_shmem_barrier(self->group), MW_ERROR_STATE, "forked");
        mw_group_break(self->group, "the child says so");
        assert_int_equal(count_heap_mappings(), 0);
        if (self->rank)
            assert_ok(mw_shmem_close(self->group));
        _exit(0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_ok(mw_shmem_barrier(self->group));
}

RANKS_TEST(a_stopped_rank_ends_in_a_timeout, .ranks = 3, .timeout = 2)
{
    mw_shmem_id id = share_id(self);
    pid_t pids[3] = {getpid(), getpid(), getpid()};
    assert_ok(mw_shmem_all_gather(self->group, pids, &pids[self->rank], sizeof *pids));
    uint64_t *signal = allocate_block(self, sizeof *signal);
    if (self->rank == 2) {
        assert_ok(mw_shmem_signal(self->group, signal, 3, MW_SIGNAL_SET, 0));
        assert_ok(mw_shmem_quiet(self->group));
        raise(SIGSTOP);
        assert_int_equal(mw_shmem_wait(self->group, signal, MW_COMPARE_EQ, 1, 0, NULL),
                         MW_ERROR_PEER);
        return;
    }
    if (self->rank == 0) {
        assert_fails(mw_shmem_wait(self->group, signal, MW_COMPARE_GE, 5, 2, NULL),
                     MW_ERROR_TIMEOUT, "waited 2 s for rank 2", "wanted >= 5, saw 3");
    } else {
        sleep_seconds(1.5);
        assert_fails(mw_shmem_barrier(self->group), MW_ERROR_PEER, "for rank 2");
    }
    regroup(self, &id, 2);
    if (self->rank == 0)
        kill(pids[2], SIGCONT);
}

/* Rank 0 waits for 1, that for 2, and that for 3, which is stopped. Rank 4 is just elsewhere. */
RANKS_TEST(a_timeout_names_the_end_of_a_chain_of_waits, .ranks = 5, .killed = 1 << 3)
{
    pid_t pids[5];
    pids[self->rank] = getpid();
    assert_ok(mw_shmem_all_gather(self->group, pids, &pids[self->rank], sizeof *pids));
    uint64_t *signal = allocate_block(self, sizeof *signal);
    ranks_meet(self);
    if (self->rank == 3)
        raise(SIGSTOP);
    if (self->rank == 4) {
        while (mw_shmem_check(self->group, 0) == MW_OK)
            sleep_seconds(0.01);
        kill(pids[3], SIGKILL);
        return;
    }
    if (self->rank == 0)
        self->group->timeout = 1;
    assert_fails(mw_shmem_wait(self->group, signal, MW_COMPARE_EQ, 1, self->rank + 1, NULL),
                 self->rank ? MW_ERROR_PEER : MW_ERROR_TIMEOUT,
                 "held up by rank 3: waited 1 s for rank 1");
}

RANKS_TEST(a_cut_link_ends_in_an_error_on_both_sides, .ranks = 4, .timeout = 2)
{
    mw_shmem_id ids[4];
    assert_ok(mw_shmem_id_create_at(NULL, &ids[self->rank]));
    assert_ok(mw_shmem_all_gather(self->group, ids, &ids[self->rank], sizeof *ids));
    ranks_meet(self);
    if (self->rank == 1)
        layout_cut_link();
    ranks_meet(self);
    mw_status status = mw_shmem_barrier(self->group);
    assert_true(status == MW_ERROR_TIMEOUT || status == MW_ERROR_PEER);
    const char *message = mw_last_error();
    int across = 1 - self->rank % 2;
    assert_true(strstr(message, across ? "rank 1" : "rank 0") ||
                strstr(message, across ? "rank 3" : "rank 2"));
    assert_ok(mw_shmem_close(self->group));
    assert_ok(mw_shmem_open(&ids[self->rank % 2], self->rank / 2, 2, NULL, &self->group));
    assert_ok(mw_shmem_barrier(self->group));
}

RANKS_TEST(a_collective_call_holds_although_a_rank_ends_abruptly, .ranks = 3)
{
    enum {
        BYTES = 8 << 20
    };
    char *all = allocate_block(self, 3L * BYTES);
    char *own = all + (long)self->rank * BYTES;
    memset(own, self->rank + 1, BYTES);
    assert_ok(mw_shmem_all_gather(self->group, all, own, BYTES));
    for (int rank = 1; rank <= 3; rank++)
        assert_int_equal(all[rank * BYTES - 1], rank);
    _exit(0);
}

static int cancel_if_set(void *flag)
{
    return *(atomic_int *)flag;
}

RANKS_TEST(a_cancelled_rank_is_named, .ranks = 3)
{
    atomic_int cancelled = 0;
    mw_shmem_id first = share_id(self);
    mw_shmem_id second = share_id(self);
    mw_shmem_options options = {.size = sizeof options, .cancel = {cancel_if_set, &cancelled}};
    assert_ok(mw_shmem_close(self->group));
    assert_ok(mw_shmem_open(&first, self->rank, 3, &options, &self->group));
    uint64_t *signal = allocate_block(self, sizeof *signal);
    ranks_meet(self);
    cancelled = self->rank == 1;
    if (cancelled)
        assert_fails(mw_shmem_barrier(self->group), MW_ERROR_CANCELLED, "rank 0, rank 2");
    else
        assert_fails(mw_shmem_wait(self->group, signal, MW_COMPARE_NE, 0, MW_ANY_RANK, NULL),
                     MW_ERROR_PEER, "rank 1 gave up: cancelled");
    mw_shmem_state state = {.size = sizeof state};
    assert_ok(mw_shmem_query(self->group, &state));
    assert_true(state.broken);
    regroup(self, &second, 3);
}

RANKS_TEST(the_last_puts_of_a_rank_that_leaves_arrive, .ranks = 3)
{
    enum {
        BYTES = 16 << 20
    };
    char *inbox = allocate_block(self, 2L * BYTES);
    uint64_t *signals = allocate_block(self, 3 * sizeof *signals);
    if (self->rank) {
        memset(inbox, self->rank, BYTES);
        assert_ok(mw_shmem_put_signal(self->group, inbox + (self->rank - 1L) * BYTES, inbox, BYTES,
                                      signals + self->rank, 1, MW_SIGNAL_SET, 0));
        if (self->rank == 2)
            exit(0);
        return;
    }
    for (int rank = 1; rank < 3; rank++) {
        assert_ok(mw_shmem_wait(self->group, signals + rank, MW_COMPARE_EQ, 1, rank, NULL));
        assert_int_equal(inbox[rank * BYTES - 1], rank);
    }
    for (int rank = 1; rank < 3; rank++) {
        while (mw_group_check_rank(self->group, rank) == MW_OK)
            sleep_seconds(1e-3);
        assert_non_null(strstr(mw_last_error(), rank == 1 ? "1 closed the group" : "2 exited"));
        assert_ok(mw_shmem_put(self->group, inbox, inbox + BYTES, 64, rank));
    }
    assert_ok(mw_shmem_quiet(self->group));
    assert_fails(mw_shmem_wait(self->group, signals, MW_COMPARE_EQ, 1, MW_ANY_RANK, NULL),
                 MW_ERROR_PEER, "rank 2 exited");
}

RANKS_TEST(a_late_rank_is_awaited_asleep, .ranks = 2)
{
    if (self->rank)
        sleep_seconds(0.5);
    clock_t before = clock();
    assert_ok(mw_shmem_barrier(self->group));
    assert_true(clock() - before < CLOCKS_PER_SEC / 4);
}

static void *wait_in_barrier(void *group)
{
    assert_fails(mw_shmem_barrier(group), MW_ERROR_STATE, "closed");
    return NULL;
}

RANKS_TEST(leaving_ends_the_wait_of_another_thread, .ranks = 2)
{
    char *block = allocate_block(self, 1);
    if (self->rank == 0) {
        pthread_t thread;
        assert_int_equal(pthread_create(&thread, NULL, wait_in_barrier, self->group), 0);
        sleep_seconds(0.05);
        assert_ok(mw_shmem_leave(self->group));
        pthread_join(thread, NULL);
        assert_int_equal(*block, 0);
    }
    ranks_meet(self);
}

RANKS_TEST(groups_come_and_go_without_a_trace, .ranks = 3)
{
    int descriptors = count_descriptors();
    int mappings = count_heap_mappings();
    for (int count = 3; count > 0; count--) {
        mw_shmem *part = ranks_open_group(self, 3 - count, count);
        void *block = NULL;
        if (part)
            assert_ok(mw_shmem_alloc(part, 100, 0, &block));
        assert_ok(mw_shmem_barrier(self->group));
        if (part) {
            assert_int_equal(mw_shmem_ranks(part), count);
            assert_fails(mw_shmem_put(self->group, block, block, 1, 0), MW_ERROR_ARGUMENT, "heap");
            assert_ok(mw_shmem_barrier(part));
        }
        ranks_meet(self);
        mw_group_break(part, "only this one");
        assert_ok(mw_shmem_close(part));
    }
    assert_ok(mw_shmem_barrier(self->group));
    assert_in_range(count_descriptors(), 0, descriptors);
    assert_int_equal(count_heap_mappings(), mappings);
    ranks_meet(self);
}

int main(void)
{
    deaths_seen = shared_allocate(sizeof *deaths_seen);
    const struct CMUnitTest tests[] = {
        ON_LAYOUTS(survivors_name_a_killed_rank_and_go_on),
        ON_TRANSPORTS(a_survivor_can_finish_and_ask_who_is_gone),
        ON_TRANSPORTS(a_forked_child_does_not_keep_a_rank_alive),
        cmocka_unit_test(a_death_is_seen_on_a_kernel_without_pidfd),
        ON_TRANSPORTS(a_forked_child_does_not_disturb_the_group),
        ON_TRANSPORTS(a_stopped_rank_ends_in_a_timeout),
        ON_TRANSPORTS(a_timeout_names_the_end_of_a_chain_of_waits),
        ON_HOSTS(a_cut_link_ends_in_an_error_on_both_sides),
        ON_LAYOUTS(a_collective_call_holds_although_a_rank_ends_abruptly),
        ON_LAYOUTS(a_cancelled_rank_is_named),
        ON_LAYOUTS(the_last_puts_of_a_rank_that_leaves_arrive),
        ON_TRANSPORTS(a_late_rank_is_awaited_asleep),
        ON_TRANSPORTS(leaving_ends_the_wait_of_another_thread),
        ON_LAYOUTS(groups_come_and_go_without_a_trace),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
