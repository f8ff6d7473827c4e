#include "replay/cores.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "base/clock.h"
#include "base/eventcount.h"
#include "base/sizes.h"
#include "replay/threads.h"

enum {
    /* An odd count of lines more, so that the stacks fall into different cache sets. */
    STACK_BYTES = (256 << 10) + 17 * MW_CACHE_LINE,
    MAX_LINES = 1 << 13,
    /* As long as a waiter of eventcount.c spins, and then offers its core, before it sleeps. */
    SPIN_NS = 3000,
    YIELD_NS = 300000,
    /* A longer stretch of real time may hold some in which this thread did not run. */
    SUSPECT_NS = 30000
};

#define NEVER INT64_MAX

typedef struct core {
    ucontext_t context;
    void *(*main)(void *);
    void *argument;
    int64_t clock;
    int64_t drained;    /* When its stores will have their lines. */
    const void *asleep; /* On this word of an eventcount. */
    bool is_polling;    /* Until another core takes one of its lines. */
    bool has_lost_line; /* Since its last pause. */
} core;

static struct {
    replay_costs costs;
    int count, current;
    int64_t clocks[REPLAY_MAX_CORES]; /* When each is due. */
    int64_t real;                     /* When the current core last got control. */
    int64_t overhead;                 /* Of reading that clock. */
    int64_t absent;                   /* The real clock less this thread's processor time. */
    int64_t wakes;
    int lines;
    uint16_t line_at[2 * MAX_LINES]; /* Hashed by address. Each is an index plus 1. */
} machine;

static core cores[REPLAY_MAX_CORES];
static replay_line lines[MAX_LINES];
static _Alignas(MW_CACHE_LINE) char stacks[REPLAY_MAX_CORES][STACK_BYTES];
static _Thread_local core *self; /* Null on a real thread. */

static void give_up(const char *reason)
{
    fprintf(stderr, "replay: %s\n", reason);
    abort();
}

/* The time since the last call in which the system ran something else. */
static int64_t take_absence(void)
{
    int64_t before = machine.absent;
    machine.absent = -mw_clock_read(CLOCK_THREAD_CPUTIME_ID);
    machine.absent += mw_now();
    return mw_max(0, machine.absent - before);
}

static void charge(void)
{
    if (machine.costs.step) {
        self->clock += machine.costs.step;
        return;
    }
    int64_t spent = mw_now() - machine.real - machine.overhead;
    self->clock += mw_max(1, spent - (spent > SUSPECT_NS ? take_absence() : 0));
}

static void restart_charging(void)
{
    if (machine.costs.step)
        return;
    int64_t before = machine.real;
    if ((machine.real = mw_now()) - before > SUSPECT_NS) {
        take_absence();
        machine.real = mw_now();
    }
}

/* Runs the other cores until this one is the earliest. Another may bring `due` forward. */
static void wait_until(int64_t due)
{
    int first = machine.current;
    machine.clocks[first] = due;
    for (int i = 0; i < machine.count; i++)
        first = machine.clocks[i] < machine.clocks[first] ? i : first;
    if (machine.clocks[first] == NEVER)
        give_up("all cores sleep, so a wake-up was lost");
    core *from = self;
    self = &cores[first];
    self->clock = mw_max(self->clock, machine.clocks[first]);
    machine.current = first;
    if (self != from)
        swapcontext(&from->context, &self->context);
}

static replay_line *line_of(const void *address)
{
    uintptr_t start = (uintptr_t)address / MW_CACHE_LINE * MW_CACHE_LINE;
    for (size_t slot = start * 0x9e3779b97f4a7c15U >> 40;; slot++) {
        uint16_t *index = &machine.line_at[slot % (2 * (size_t)MAX_LINES)];
        if (!*index) {
            if (machine.lines == MAX_LINES)
                give_up("too many shared cache lines");
            /* A lone core had it last. */
            lines[machine.lines] = (replay_line){start, .holders = machine.count == 1};
            *index = (uint16_t)++machine.lines;
        }
        if (lines[*index - 1].address == start)
            return &lines[*index - 1];
    }
}

static void take_from_others(replay_line *line, int64_t when)
{
    uint64_t own = (uint64_t)1 << machine.current;
    for (uint64_t others = line->holders & ~own; others; others &= others - 1) {
        int other = __builtin_ctzll(others);
        cores[other].has_lost_line = true;
        if (cores[other].is_polling)
            machine.clocks[other] = mw_min(machine.clocks[other], when);
    }
    line->holders = own;
}

/* A core goes on while its store waits for the line, and an update waits for all its stores. */
static void access_line(const void *address, replay_access access)
{
    replay_line *line = line_of(address);
    uint64_t own = (uint64_t)1 << machine.current;
    wait_until(access == REPLAY_UPDATE ? mw_max(self->clock, self->drained) : self->clock);
    if (access == REPLAY_LOAD ? line->holders & own : line->holders == own)
        return;
    int64_t done = line->free_at = mw_max(line->free_at, self->clock) + machine.costs.transfer;
    if (access == REPLAY_STORE)
        self->drained = mw_max(self->drained, done);
    else
        wait_until(done);
    if (access == REPLAY_LOAD) {
        line->holders |= own;
        line->reads++;
    } else {
        take_from_others(line, done);
        line->writes++;
    }
}

void replay_touch(const void *address, replay_access access)
{
    if (!self)
        return;
    charge();
    access_line(address, access);
    restart_charging();
}

/* While a core holds all the lines that it polls, it would only see the same values again. */
static void poll_until(int64_t deadline, int64_t began)
{
    self->is_polling = true;
    wait_until(self->has_lost_line ? self->clock : deadline);
    self->is_polling = self->has_lost_line = false;
    if (self->clock - began > SPIN_NS)
        self->clock += machine.costs.syscall / 2;
}

/* One system call, which wakes a few of those who sleep on `word`, and moves the rest to `to`. */
static void wake_some(const void *word, const void *to)
{
    self->clock += machine.costs.syscall;
    for (int i = 0, woken = 0; i < machine.count; i++) {
        if (cores[i].asleep != word)
            continue;
        cores[i].asleep = woken++ < MW_EVENTCOUNT_FANOUT ? NULL : to;
        if (cores[i].asleep)
            continue;
        self->clock += machine.costs.wake;
        machine.clocks[i] = self->clock + machine.costs.rise;
        machine.wakes++;
    }
}

static void sleep_on_eventcount(mw_waiter *waiter)
{
    mw_eventcount *eventcount = waiter->eventcount;
    if (!waiter->listed) {
        access_line(eventcount, REPLAY_UPDATE);
        eventcount->sleepers++;
        waiter->listed = true;
    } else if (eventcount->epoch == waiter->epoch) {
        self->asleep = &eventcount->epoch;
        wait_until(NEVER);
        if (eventcount->sleepers > 1)
            wake_some(&eventcount->relay, &eventcount->relay);
    }
    access_line(eventcount, REPLAY_LOAD);
    waiter->epoch = eventcount->epoch;
}

bool replay_pause(mw_waiter *waiter)
{
    if (!self)
        return mw_waiter_pause(waiter);
    charge();
    if (!waiter->began)
        waiter->began = self->clock;
    if (self->clock < waiter->began + YIELD_NS)
        poll_until(waiter->began + YIELD_NS, waiter->began);
    else
        sleep_on_eventcount(waiter);
    restart_charging();
    return false;
}

void replay_wake(mw_eventcount *eventcount)
{
    if (!self) {
        mw_eventcount_wake(eventcount);
        return;
    }
    charge();
    access_line(eventcount, REPLAY_UPDATE);
    eventcount->epoch++;
    wake_some(&eventcount->epoch, &eventcount->relay);
    restart_charging();
}

static void run_core(void)
{
    restart_charging();
    self->main(self->argument);
    self->main = NULL;
    wait_until(NEVER);
}

static void prepare_context(ucontext_t *context, char *stack)
{
    getcontext(context);
    context->uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(context, run_core, 0);
}

int replay_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*main)(void *),
                  void *argument)
{
    if (!self)
        return pthread_create(thread, attributes, main, argument);
    if (machine.count == REPLAY_MAX_CORES)
        give_up("too many workers");
    int index = machine.count++;
    cores[index] = (core){.main = main, .argument = argument};
    prepare_context(&cores[index].context, stacks[index]);
    machine.clocks[index] = self->clock;
    *thread = (pthread_t)(uintptr_t)index;
    return 0;
}

int replay_join(pthread_t thread, void **result)
{
    if (!self)
        return pthread_join(thread, result);
    while (cores[(uintptr_t)thread].main)
        wait_until(self->clock + SPIN_NS);
    return 0;
}

pthread_t replay_self(void)
{
    return self ? (pthread_t)(uintptr_t)machine.current : pthread_self();
}

void replay_cores_begin(const replay_costs *costs)
{
    enum {
        READINGS = 16
    };
    memset(&machine, 0, sizeof machine);
    machine.costs = *costs;
    machine.count = 1;
    machine.overhead = NEVER;
    for (int i = 0; i < READINGS; i++) {
        int64_t before = mw_now();
        machine.overhead = mw_min(machine.overhead, mw_now() - before);
    }
    cores[0] = (core){0};
    self = &cores[0];
    restart_charging();
}

void replay_cores_end(void)
{
    self = NULL;
}

int64_t replay_stop(void)
{
    charge();
    return self->clock;
}

void replay_continue(int64_t nanoseconds)
{
    wait_until(self->clock + nanoseconds);
    restart_charging();
}

replay_line *replay_next_line(const replay_line *line)
{
    int64_t index = line ? line - lines + 1 : 0;
    return index < machine.lines ? &lines[index] : NULL;
}

int64_t replay_take_wakes(void)
{
    int64_t wakes = machine.wakes;
    machine.wakes = 0;
    return wakes;
}
