/* Times Megaweave's SHMEM and Open MPI's OpenSHMEM in turns, in the same two processes. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "megaweave/shmem.h"

enum {
    ROUNDS = 41,
    /* Megaweave, then OpenSHMEM with its put with signal and with put, fence and put. */
    CONTENDERS = 3,
    LARGEST = 1 << 20,
    SAMPLE_NS = 4000000
};

typedef struct contender {
    void (*send)(struct contender *self, size_t bytes, uint64_t number);
    void (*await)(struct contender *self, uint64_t number);
    void (*barrier)(void);
    char *inbox;
    uint64_t *signal;
    uint64_t number;
} contender;

static mw_shmem *group;
static int rank;
static _Alignas(4096) char outbox[LARGEST];

static void check(mw_status status)
{
    if (status != MW_OK) {
        fprintf(stderr, "%s\n", mw_last_error());
        exit(1);
    }
}

static void our_send(contender *self, size_t bytes, uint64_t number)
{
    check(mw_shmem_put_signal(group, self->inbox, outbox, bytes, self->signal, number,
                              MW_SIGNAL_SET, 1 - rank));
}

static void our_await(contender *self, uint64_t number)
{
    check(mw_shmem_wait(group, self->signal, MW_COMPARE_GE, number, 1 - rank, NULL));
}

static void our_barrier(void)
{
    check(mw_shmem_barrier(group));
}

static void their_send_at_once(contender *self, size_t bytes, uint64_t number)
{
    shmem_putmem_signal(self->inbox, outbox, bytes, self->signal, number, SHMEM_SIGNAL_SET,
                        1 - rank);
}

static void their_send_fenced(contender *self, size_t bytes, uint64_t number)
{
    shmem_putmem(self->inbox, outbox, bytes, 1 - rank);
    shmem_fence();
    shmem_uint64_p(self->signal, number, 1 - rank);
}

static void their_await(contender *self, uint64_t number)
{
    shmem_uint64_wait_until(self->signal, SHMEM_CMP_GE, number);
}

/* The receiver reads a stamp at the end of each message, so it is checked as it is timed. */
static void exchange(contender *c, size_t bytes)
{
    uint64_t number = ++c->number;
    memcpy(outbox + bytes - sizeof number, &number, sizeof number);
    if (rank == 0)
        c->send(c, bytes, number);
    c->await(c, number);
    if (memcmp(c->inbox + bytes - sizeof number, &number, sizeof number) != 0)
        check(mw_fail(MW_ERROR_MISMATCH, "a signal came before its data"));
    if (rank == 1)
        c->send(c, bytes, number);
}

/* Nanoseconds for a message one way, or with no bytes for a barrier. */
static double sample(contender *c, size_t bytes)
{
    int repeats = SAMPLE_NS / (500 + (int)bytes / 5);
    c->barrier();
    int64_t start = mw_now();
    for (int i = 0; i < repeats; i++) {
        if (bytes)
            exchange(c, bytes);
        else
            c->barrier();
    }
    return (double)(mw_now() - start) / repeats / (bytes ? 2 : 1);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values)
{
    qsort(values, ROUNDS, sizeof *values, ascending);
    return values[ROUNDS / 2];
}

/* OpenSHMEM is represented by the faster of its two forms. */
static void print_row(contender *all, const char *name, size_t bytes)
{
    double times[CONTENDERS][ROUNDS];
    double ratios[CONTENDERS][ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        for (int turn = round; turn < round + CONTENDERS; turn++)
            times[turn % CONTENDERS][round] = sample(&all[turn % CONTENDERS], bytes);
        for (int c = 1; c < CONTENDERS; c++)
            ratios[c][round] = times[c][round] / times[0][round];
    }
    int best = median(ratios[1]) < median(ratios[2]) ? 1 : 2;
    if (rank == 0)
        printf("| %s | %.3f | %.3f | %.2f |\n", name, median(times[0]) * 1e-3,
               median(times[best]) * 1e-3, median(ratios[best]));
}

int main(void)
{
    shmem_init();
    check(mw_shmem_open_from_environment(NULL, &group));
    rank = mw_shmem_rank(group);
    if (mw_shmem_ranks(group) != 2 || rank != shmem_my_pe())
        check(mw_fail(MW_ERROR_ARGUMENT, "start this with oshrun -n 2"));
    contender all[CONTENDERS] = {{our_send, our_await, .barrier = our_barrier},
                                 {their_send_at_once, their_await, .barrier = shmem_barrier_all},
                                 {their_send_fenced, their_await, .barrier = shmem_barrier_all}};
    check(mw_shmem_alloc(group, LARGEST, 4096, (void **)&all[0].inbox));
    check(mw_shmem_alloc(group, sizeof(uint64_t), 4096, (void **)&all[0].signal));
    for (int c = 1; c < CONTENDERS; c++) {
        all[c].inbox = shmem_align(4096, LARGEST);
        all[c].signal = shmem_align(4096, sizeof(uint64_t));
        *all[c].signal = 0;
    }
    memset(outbox, 1, sizeof outbox);

    if (rank == 0)
        puts("| Two ranks | Megaweave, µs | OpenSHMEM, µs | Speed-up |\n|---|---|---|---|");
    print_row(all, "Barrier", 0);
    print_row(all, "Put with signal, 8 B", 8);
    print_row(all, "Put with signal, 64 B", 64);
    print_row(all, "Put with signal, 4 KiB", 4 << 10);
    print_row(all, "Put with signal, 64 KiB", 64 << 10);
    print_row(all, "Put with signal, 1 MiB", LARGEST);
    check(mw_shmem_close(group));
    shmem_finalize();
    return 0;
}
