#include "support/ranks.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "support/check.h"

enum {
    WAIT_SECONDS = 60,
    DEADLINE_SECONDS = 300
};

static struct {
    atomic_int arrivals;
    mw_shmem_id id;
    double timeout;
} * board;

/* TSan would sleep for a second at each rank's exit, and refuse threads after a rank's own fork. */
// NOLINTBEGIN(bugprone-reserved-identifier)
MW_API __attribute__((weak)) const char *__tsan_default_options(void);
const char *__tsan_default_options(void)
{
    return "atexit_sleep_ms=0:die_after_fork=0:halt_on_error=1";
}
// NOLINTEND(bugprone-reserved-identifier)

void *shared_allocate(size_t bytes)
{
    void *memory = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(memory != MAP_FAILED);
    return memory;
}

void shared_free(void *memory, size_t bytes)
{
    munmap(memory, bytes + 1);
}

void sleep_seconds(double seconds)
{
    int64_t nanoseconds = (int64_t)(seconds * 1e9);
    nanosleep(&(struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000}, NULL);
}

bool await_counter(const atomic_int *counter, int least)
{
    int64_t deadline = mw_now() + WAIT_SECONDS * INT64_C(1000000000);
    while (atomic_load(counter) < least && mw_now() < deadline)
        sleep_seconds(2e-4);
    return atomic_load(counter) >= least;
}

void ranks_renew_deadline(void)
{
    alarm(DEADLINE_SECONDS);
}

void ranks_meet(const test_rank *self)
{
    int meeting = atomic_fetch_add(&board->arrivals, 1) / self->ranks;
    assert_true(await_counter(&board->arrivals, (meeting + 1) * self->ranks));
}

mw_shmem *ranks_open_group(const test_rank *self, int first, int count)
{
    if (self->rank == first)
        assert_ok(mw_shmem_id_create(&board->id));
    ranks_meet(self);
    mw_shmem_id id = board->id;
    ranks_meet(self);
    mw_shmem *group = NULL;
    mw_shmem_options options = {.size = sizeof options, .timeout = board->timeout};
    if (self->rank >= first && self->rank < first + count)
        assert_ok(mw_shmem_open(&id, self->rank - first, count, &options, &group));
    return group;
}

static _Noreturn void be_rank(const test_ranks *plan, int rank, void (*body)(test_rank *self))
{
    /* Otherwise a failed assertion would jump back into this copy of the test runner. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    ranks_renew_deadline();
    test_rank self = {.rank = rank, .ranks = plan->ranks, .context = plan->context};
    if (!plan->no_group)
        self.group = ranks_open_group(&self, 0, plan->ranks);
    body(&self);
    /* The result is not judged, as a body may have broken the group on purpose. */
    if (self.group)
        (void)mw_shmem_close(self.group);
    exit(0);
}

static bool ended_as_planned(const test_ranks *plan, int rank, int status)
{
    if (plan->killed >> rank & 1)
        return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

/* Waits for all ranks, ending the rest once one has failed. Returns that one, or -1. */
static int reap(const test_ranks *plan, pid_t *pids)
{
    int failed = -1;
    for (int left = plan->ranks; left > 0;) {
        int status = 0;
        pid_t ended = wait(&status);
        assert_true(ended > 0);
        int rank = 0;
        while (rank < plan->ranks && pids[rank] != ended)
            rank++;
        if (rank == plan->ranks)
            continue;
        pids[rank] = 0;
        left--;
        if (failed >= 0 || ended_as_planned(plan, rank, status))
            continue;
        failed = rank;
        print_error("\nrank %d of %d ended with %s %d\n", rank, plan->ranks,
                    WIFSIGNALED(status) ? "signal" : "status",
                    WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
        /* The first to end may be a victim: let the culprit finish its report. */
        sleep_seconds(1);
        for (int other = 0; other < plan->ranks; other++)
            if (pids[other])
                kill(pids[other], SIGKILL);
    }
    return failed;
}

void ranks_run(test_ranks plan, void (*body)(test_rank *self))
{
    assert_in_range(plan.ranks, 1, MAX_RANKS);
    board = shared_allocate(sizeof *board);
    const char *seconds = getenv("MW_TEST_TIMEOUT");
    board->timeout = seconds ? strtod(seconds, NULL) : WAIT_SECONDS;
    board->timeout = plan.timeout > 0 ? plan.timeout : board->timeout;
    fflush(NULL);
    pid_t pids[MAX_RANKS] = {0};
    for (int rank = 0; rank < plan.ranks; rank++) {
        pids[rank] = fork();
        assert_true(pids[rank] >= 0);
        if (pids[rank] == 0)
            be_rank(&plan, rank, body);
    }
    int failed = reap(&plan, pids);
    shared_free(board, sizeof *board);
    assert_true(failed < 0);
}
