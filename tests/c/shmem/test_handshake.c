/* How UCX uses its sockets: whether it has taken our settings, and what happens if a rank dies
 * between any two of the calls by which a group connects.
 *
 * This program's own connect, send and recv take the place of the C library's, also for UCX. */
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shmem/layouts.h"
#include "shmem/transport/ucx.h"

enum {
    RANKS = 3,
    /* Jobs that run side by side, since each mostly sleeps until it notices its death. */
    LANES = 4,
    /* More than the ranks make until the group is open. */
    CALLS = 120
};

/* Shared between the ranks of a job. */
typedef struct trial {
    mw_shmem_id id;
    int victim;
    int fatal_call; /* Counted over all ranks. */
    atomic_int calls;
    _Atomic pid_t victim_pid;
} trial;

static trial *_Atomic current;
static const char *expected_version;
static atomic_int blocking_connects;
static atomic_int other_connects;
static _Atomic size_t longest_read;

static bool is_tcp(int fd)
{
    int protocol = 0;
    socklen_t bytes = sizeof protocol;
    return !getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &bytes) && protocol == IPPROTO_TCP;
}

/* The group itself forms over Unix sockets. */
static void count_call(int fd)
{
    if (!current || !is_tcp(fd) || ++current->calls != current->fatal_call)
        return;
    pid_t victim = current->victim_pid;
    kill(victim, SIGKILL);
    while (kill(victim, 0) == 0)
        sleep_seconds(2e-4);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
MW_API int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t bytes)
{
    count_call(fd);
    if (is_tcp(fd))
        ++*(fcntl(fd, F_GETFL) & O_NONBLOCK ? &other_connects : &blocking_connects);
    return (int)syscall(SYS_connect, fd, address.__sockaddr__, bytes);
}

MW_API ssize_t send(int fd, const void *data, size_t bytes, int flags)
{
    count_call(fd);
    return syscall(SYS_sendto, fd, data, bytes, flags, NULL, 0);
}

MW_API ssize_t recv(int fd, void *data, size_t bytes, int flags)
{
    count_call(fd);
    if (is_tcp(fd) && bytes > longest_read)
        longest_read = bytes;
    return syscall(SYS_recvfrom, fd, data, bytes, flags, NULL, NULL);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

RANKS_TEST(ucx_takes_our_settings_without_a_word, .ranks = 2, .no_group = true)
{
    FILE *log = tmpfile();
    assert_true(log && dup2(fileno(log), STDOUT_FILENO) >= 0);
    char detail[512];
    assert_ok(mw_shmem_probe("ucx", detail, sizeof detail));
    if (expected_version)
        assert_non_null(strstr(detail, expected_version));
    self->group = ranks_open_group(self, 0, 2);
    int connects[2] = {other_connects, other_connects};
    assert_ok(mw_shmem_all_gather(self->group, connects, connects + self->rank, sizeof(int)));
    assert_true(connects[0] + connects[1] > 0);
    assert_int_equal(blocking_connects, 0);
    assert_true(longest_read >= MW_LINK_MESSAGE_BYTES);
    assert_ok(mw_shmem_leave(self->group));
    fflush(stdout);
    assert_int_equal(lseek(STDOUT_FILENO, 0, SEEK_END), 0);
    fclose(log);
}

static void run_job(test_rank *self)
{
    trial *t = (trial *)self->context;
    if (self->rank == t->victim)
        t->victim_pid = getpid();
    ranks_meet(self);
    setenv("UCX_LOG_LEVEL", "fatal", 1);
    current = t;
    mw_shmem_options options = {.size = sizeof options, .timeout = 60};
    mw_status status = mw_shmem_open(&t->id, self->rank, RANKS, &options, &self->group);
    while (status == MW_OK)
        status = mw_shmem_barrier(self->group);
    char name[16];
    snprintf(name, sizeof name, "rank %d ", t->victim);
    assert_fails(status, MW_ERROR_PEER, name, "died");
}

static void run_lane(test_rank *lane)
{
    trial *t = shared_allocate(sizeof *t);
    for (int number = lane->rank; number < CALLS; number += LANES) {
        *t = (trial){.victim = number % RANKS, .fatal_call = 1 + number};
        assert_ok(mw_shmem_id_create(&t->id));
        test_ranks plan = {
            .ranks = RANKS, .context = t, .killed = 1U << t->victim, .no_group = true};
        layout_run((void **)lane->context, plan, run_job);
    }
}

static void the_survivors_name_the_victim(void **state)
{
    layout_require(state);
    ranks_run((test_ranks){.ranks = LANES, .context = state, .no_group = true}, run_lane);
}

/* An argument such as "UCX 1.15." names the version that is to be loaded. */
int main(int argc, char **argv)
{
    expected_version = argc > 1 ? argv[1] : NULL;
    const struct CMUnitTest tests[] = {
        ON_LAYOUT(ucx_takes_our_settings_without_a_word, LAYOUT_UCX, ", loopback"),
        ON_LAYOUT(ucx_takes_our_settings_without_a_word, LAYOUT_BRIDGED, ", a bridge"),
        ON_LAYOUT(the_survivors_name_the_victim, LAYOUT_UCX, ""),
    };
    if (expected_version)
        cmocka_set_test_filter("ucx_takes*");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
