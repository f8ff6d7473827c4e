/* Starts the ranks of a job on this host, and sees to it that all of them end. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/cores.h"
#include "base/environment.h"
#include "base/machine.h"
#include "base/sizes.h"
#include "megaweave/version.h"
#include "orphans.h"
#include "shmem/bootstrap/exit_statuses.h"
#include "shmem/ranks.h"

enum {
    /* After a failure, the time for the others to report it and end by themselves. */
    REPORT_MS = 1000,
    /* The time from SIGTERM to SIGKILL. */
    TERMINATE_MS = 3000,
    EXIT_USAGE = 2,
    EXIT_NOT_EXECUTABLE = 126,
    EXIT_NOT_FOUND = 127,
    EXIT_SIGNAL = 128
};

static const char usage[] =
    "usage: mwrun -n N PROGRAM [ARGUMENT...]\n"
    "\n"
    "Starts N ranks of PROGRAM on this host, each on its share of the cores. When one fails, ends\n"
    "the others and returns its status. Rank 0 gets the standard input. Each rank finds its place\n"
    "in MEGAWEAVE_RANK and MEGAWEAVE_RANKS.\n";

typedef struct job {
    int ranks;
    int running;
    pid_t pids[MW_MAX_RANKS]; /* 0 once reaped. */
    int exit_statuses;        /* See shmem/bootstrap/exit_statuses.h. */
    int status;
    int next_signal; /* What the ranks get at `due`; 0 while all is well. */
    int64_t due;
} job;

static void set_number(const char *name, int number)
{
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    setenv(name, text, 1);
}

static bool name_job(job *j)
{
    unsigned long long words[2];
    char name[MW_JOB_NAME_BYTES + 1];
    char path[64];
    if (getrandom(words, sizeof words, 0) != sizeof words)
        return false;
    snprintf(name, sizeof name, "%016llx%016llx", words[0], words[1]);
    /* By a path and not as a descriptor, which a script in between might close. */
    j->exit_statuses = memfd_create("mwrun", MFD_CLOEXEC);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)getpid(), j->exit_statuses);
    return j->exit_statuses >= 0 &&
           write(j->exit_statuses, name, MW_JOB_NAME_BYTES) == MW_JOB_NAME_BYTES &&
           ftruncate(j->exit_statuses, MW_JOB_NAME_BYTES + j->ranks) == 0 &&
           setenv("MEGAWEAVE_JOB", name, 1) == 0 && setenv("MEGAWEAVE_EXIT_STATUSES", path, 1) == 0;
}

/* Each rank would take the whole quota for its own. A narrower binding would stop that too, but
 * would crowd all containers of a host on the same few cores. */
static void share_quota(int quota, int rank, int ranks, share own)
{
    int cores =
        (int)mw_max(1, mw_min(own.count, quota * (rank + 1) / ranks - quota * rank / ranks));
    set_number("MEGAWEAVE_CORES", cores);
    if (!mw_environment("OMP_NUM_THREADS"))
        set_number("OMP_NUM_THREADS", cores);
}

static void bind_to(const cpu *cpus, share own)
{
    cpu_set_t mask[MW_MAX_CPUS / CPU_SETSIZE];
    CPU_ZERO_S(sizeof mask, mask);
    for (int i = own.first; i < own.first + own.count; i++)
        CPU_SET_S(cpus[i].number, sizeof mask, mask);
    if (own.count && sched_setaffinity(0, sizeof mask, mask))
        perror("mwrun: warning: cannot bind a rank to its cores");
}

static _Noreturn void become_rank(int rank, pid_t parent, char **command)
{
    /* A rank must not outlive an mwrun that is killed outright. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    set_number("MEGAWEAVE_RANK", rank);
    int nothing = rank ? open("/dev/null", O_RDONLY) : -1;
    if (nothing > STDIN_FILENO) {
        dup2(nothing, STDIN_FILENO);
        close(nothing);
    }
    execvp(command[0], command);
    int status = errno == ENOENT ? EXIT_NOT_FOUND : EXIT_NOT_EXECUTABLE;
    fprintf(stderr, "mwrun: cannot run %s: %m\n", command[0]);
    _exit(status);
}

static void signal_ranks(const job *j, int number)
{
    for (int rank = 0; rank < j->ranks; rank++)
        if (j->pids[rank])
            kill(j->pids[rank], number);
}

static void schedule(job *j, int number, int milliseconds)
{
    j->next_signal = number;
    j->due = mw_now() + milliseconds * 1000000LL;
}

static void fail(job *j, int status)
{
    j->status = status;
    schedule(j, SIGTERM, REPORT_MS);
}

static void reap(job *j, pid_t which)
{
    int how = 0;
    for (pid_t pid; (pid = waitpid(which, &how, WNOHANG)) > 0;) {
        for (int rank = 0; rank < j->ranks; rank++) {
            if (j->pids[rank] != pid)
                continue;
            j->pids[rank] = 0;
            j->running--;
            if (pwrite(j->exit_statuses, "\1", 1, MW_JOB_NAME_BYTES + rank) != 1)
                perror("mwrun: warning: cannot tell the others that a rank has ended");
            if (j->status || how == 0)
                continue;
            if (WIFSIGNALED(how))
                fprintf(stderr, "mwrun: rank %d was killed by signal %d (%s)\n", rank,
                        WTERMSIG(how), strsignal(WTERMSIG(how)));
            else
                fprintf(stderr, "mwrun: rank %d exited with status %d\n", rank, WEXITSTATUS(how));
            fail(j, WIFSIGNALED(how) ? EXIT_SIGNAL + WTERMSIG(how) : WEXITSTATUS(how));
        }
    }
}

static void supervise(job *j, const sigset_t *handled)
{
    while (j->running) {
        siginfo_t info;
        int number = sigtimedwait(handled, &info, &(struct timespec){.tv_nsec = 100000000});
        if (number == SIGCHLD) {
            /* The signal tells of the child that ended first. */
            reap(j, info.si_pid);
            reap(j, -1);
        } else if (number > 0 && (info.si_code != SI_KERNEL || number == SIGHUP)) {
            /* A terminal's keys reach the ranks by themselves. */
            signal_ranks(j, number);
        }
        if (j->next_signal && mw_now() >= j->due) {
            signal_ranks(j, j->next_signal);
            signal_ranks(j, SIGCONT);
            schedule(j, SIGKILL, TERMINATE_MS);
        }
    }
}

static int run(int ranks, char **command)
{
    static job j;
    static cpu cpus[MW_MAX_CPUS];
    static const int forwarded[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t handled;
    sigset_t original;
    sigemptyset(&handled);
    sigaddset(&handled, SIGCHLD);
    for (size_t i = 0; i < sizeof forwarded / sizeof *forwarded; i++)
        sigaddset(&handled, forwarded[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &handled, &original);
    bool adopts = orphans_adopt();
    j.ranks = ranks;
    if (!name_job(&j)) {
        perror("mwrun: cannot name the job");
        return EXIT_FAILURE;
    }
    set_number("MEGAWEAVE_RANKS", ranks);
    int count = mw_cores_list(cpus);
    int quota = mw_machine_cores();
    pid_t self = getpid();
    for (int rank = 0; rank < ranks && !j.status; rank++) {
        pid_t pid = fork();
        if (pid == 0) {
            sigprocmask(SIG_SETMASK, &original, NULL);
            share own = mw_cores_share(cpus, count, rank, ranks);
            bind_to(cpus, own);
            if (quota < count)
                share_quota(quota, rank, ranks, own);
            become_rank(rank, self, command);
        } else if (pid < 0) {
            fprintf(stderr, "mwrun: cannot start rank %d: %m\n", rank);
            fail(&j, EXIT_FAILURE);
        } else {
            j.pids[rank] = pid;
            j.running++;
        }
    }
    supervise(&j, &handled);
    if (adopts)
        orphans_end();
    return j.status;
}

int main(int argc, char **argv)
{
    if (argc == 2 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0))
        return fputs(usage, stdout) < 0;
    if (argc == 2 && strcmp(argv[1], "--version") == 0)
        return puts("mwrun " MW_VERSION) < 0;
    long ranks = 0;
    for (int option; (option = getopt(argc, argv, "+n:")) == 'n' || option == '?';) {
        char *end = NULL;
        ranks = option == 'n' ? strtol(optarg, &end, 10) : 0;
        if (!end)
            break;
        if (*end || ranks < 1 || ranks > MW_MAX_RANKS) {
            fprintf(stderr, "mwrun: -n is \"%s\", not a number from 1 to %d\n", optarg,
                    MW_MAX_RANKS);
            return EXIT_USAGE;
        }
    }
    if (!ranks || optind == argc) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    return run((int)ranks, argv + optind);
}
