#include "block.h"

#include <bit>
#include <fenv.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "state.h"

namespace host
{

constinit thread_local block *current __attribute__((tls_model("initial-exec")));

static const kernel *kernels;

kernel::kernel(const void *address, size_t bytes, void (*entry)(const void *)) noexcept
    : function(address), parameter_bytes(bytes), enter(entry), next(kernels)
{
    kernels = this;
}

const kernel *kernel::find(const void *function)
{
    const kernel *found = kernels;
    while (found && found->function != function)
        found = found->next;
    return found;
}

void report(const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (current)
        fprintf(stderr, "host form: thread %d of block %d: %s\n", thread_index(), block_index(),
                text);
    else
        fprintf(stderr, "host form: %s\n", text);
    abort();
}

int thread_index()
{
    return current->running->index;
}

int block_index()
{
    return current->index;
}

int block_count()
{
    return current->launch->blocks;
}

char *shared_memory()
{
    return current->shared;
}

/* Not the host's clock, as on a GPU. */
int64_t now()
{
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (time.tv_sec + 1000000000) * 1000000000 + time.tv_nsec;
}

static int random_bit(block *self, uint32_t bits)
{
    self->random = self->random * 6364136223846793005U + 1442695040888963407U;
    int turn = (int)(self->random >> 59);
    return (std::countr_zero(std::rotr(bits, turn)) + turn) % 32;
}

[[noreturn]] static void fail_stuck(const block *self)
{
    const site *last = nullptr;
    for (const thread &each : self->threads) {
        const site &at = each.waits_at;
        if (last && last->file == at.file && last->line == at.line)
            continue;
        last = &at;
        if (at.file)
            fprintf(stderr, "from thread %d on, they wait at %s:%d\n", each.index, at.file,
                    at.line);
        else
            fprintf(stderr, "from thread %d on, they have ended\n", each.index);
    }
    report("the threads wait for each other at different places");
}

/* Null when all have ended. It sleeps while all that could go on have paused. */
static warp *choose_warp(block *self)
{
    uint32_t runnable = 0;
    uint32_t paused = 0;
    for (int i = 0; i < WARPS; i++) {
        runnable |= (uint32_t)(self->warps[i].runnable != 0) << i;
        paused |= (uint32_t)(self->warps[i].paused != 0) << i;
    }
    if (!runnable && !paused) {
        if (self->ended < THREADS)
            fail_stuck(self);
        return nullptr;
    }
    if (!runnable) {
        /* Longer than asked, since the blocks outnumber the cores. */
        timespec time = {0, 50000 * block_count() + self->pause % 1000000};
        nanosleep(&time, nullptr);
        for (warp &each : self->warps) {
            each.runnable = each.paused;
            each.paused = 0;
        }
        runnable = paused;
    }
    /* Each warp's bit four times, for an even draw. */
    return &self->warps[random_bit(self, runnable * 0x01010101) % WARPS];
}

static thread *choose_lane(block *self, warp *among)
{
    int lane = random_bit(self, among->runnable);
    among->runnable &= ~(1U << lane);
    return self->running = &self->threads[(among - self->warps) * LANES + lane];
}

static void suspend(block *self, bool has_ended = false)
{
    thread *from = self->running;
    warp *own = &self->warps[from->index / LANES];
    warp *next = own->runnable ? own : choose_warp(self);
    const fiber *to = next ? &choose_lane(self, next)->stack : &self->home;
    if (to != &from->stack)
        fiber_switch(&from->stack, to, has_ended);
}

static warp *own_warp(block *self)
{
    return &self->warps[self->running->index / LANES];
}

void pause(unsigned nanoseconds)
{
    current->pause = nanoseconds;
    own_warp(current)->paused |= 1U << thread_index() % LANES;
    suspend(current);
}

static void check_same(site first, site own)
{
    if (first.line != own.line || (first.file != own.file && strcmp(first.file, own.file) != 0))
        report("it is at %s:%d, and others are at %s:%d", own.file, own.line, first.file,
               first.line);
}

static void acquire_gate(block *self)
{
    warp *own = own_warp(self);
    if (!own->has_acquired)
        context_acquire(&self->gates[self->barriers % 2]);
    own->has_acquired = true;
}

static void open_gate(block *self)
{
    self->at_barrier = 0;
    self->barriers++;
    watch_barrier(self);
    for (warp &each : self->warps) {
        each.runnable = ~0U;
        each.at_barrier = 0;
        each.has_acquired = false;
    }
}

void barrier(site where)
{
    block *self = current;
    thread *from = self->running;
    from->waits_at = where;
    if (self->at_barrier++ == 0)
        self->where = where;
    check_same(self->where, where);
    if (++own_warp(self)->at_barrier == LANES)
        context_release(&self->gates[(self->barriers + 1) % 2]);
    if (self->at_barrier < THREADS) {
        suspend(self);
    } else {
        open_gate(self);
        if (choose_lane(self, choose_warp(self)) != from)
            fiber_switch(&from->stack, &self->running->stack);
    }
    acquire_gate(self);
}

void meet(void *operands, void (*combine)(void *const *lanes), site where)
{
    block *self = current;
    warp *own = own_warp(self);
    self->running->waits_at = where;
    if (own->meeting++ == 0) {
        own->where = where;
        own->combine = combine;
    }
    check_same(own->where, where);
    if (own->combine != combine)
        report("the lanes have different instructions at %s:%d", where.file, where.line);
    own->operands[self->running->index % LANES] = operands;
    if (own->meeting == LANES) {
        combine(own->operands);
        own->meeting = 0;
        own->runnable = ~0U;
    }
    suspend(self);
}

static void be_thread()
{
    fiber_begin();
    block *self = current;
    acquire_gate(self);
    self->launch->code->enter(self->launch->parameter);
    if (self->running->landed < self->running->begun)
        report("it ends with a copy that it has not waited for");
    self->running->waits_at = {nullptr, 0};
    self->ended++;
    context_release(&self->ended);
    suspend(self, true);
}

static void *be_block(void *argument)
{
    block *self = current = (block *)argument;
    fesetenv(FE_DFL_ENV);
    size_t bytes = self->launch->shared_bytes;
    if (posix_memalign((void **)&self->shared, 128, bytes) != 0)
        report("no memory for a block");
    for (size_t i = 0; i < bytes / sizeof GARBAGE; i++)
        ((uint32_t *)self->shared)[i] = GARBAGE;
    for (int i = 0; i < THREADS; i++)
        self->threads[i] = {fiber_create(self->stacks + (size_t)i * STACK_BYTES, STACK_BYTES,
                                         self->warps[i / LANES].context, be_thread),
                            i};
    self->ended = 0;
    for (region &each : self->known)
        each = {};
    open_gate(self);
    context_release(&self->gates[self->barriers % 2]);
    self->home = fiber_of_thread();
    fiber_switch(&self->home, &choose_lane(self, choose_warp(self))->stack);
    context_acquire(&self->ended);
    free(self->shared);
    sem_post(&self->returned);
    return nullptr;
}

static void *map(size_t bytes)
{
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        report("no memory for a block");
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    return memory;
}

/* Blocks serve again, since it takes longer to touch their stacks than to run most launches. */
static block *idle;
static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;

static block *take_block()
{
    pthread_mutex_lock(&idle_lock);
    block *taken = idle;
    idle = taken ? taken->next_idle : nullptr;
    pthread_mutex_unlock(&idle_lock);
    if (taken)
        return taken;
    taken = (block *)map(sizeof(block));
    taken->stacks = (char *)map((size_t)THREADS * STACK_BYTES);
    for (warp &each : taken->warps)
        each.context = context_create();
    return taken;
}

static void run_from(const grid &launch, int index)
{
    block *own = take_block();
    own->launch = &launch;
    own->index = index;
    own->random = (launch.seed * 1024 + index) * 0x9e3779b97f4a7c15U;
    if (launch.takes_turns && index + 1 < launch.blocks)
        run_from(launch, index + 1);
    sem_init(&own->returned, 0, 0);
    pthread_t runner;
    if (pthread_create(&runner, nullptr, be_block, own) != 0)
        report("no thread for a block");
    /* A process may exit as soon as the kernel has said that it is done, before any join. */
    pthread_detach(runner);
    if (!launch.takes_turns && index + 1 < launch.blocks)
        run_from(launch, index + 1);
    while (sem_wait(&own->returned) != 0)
        continue;
    pthread_mutex_lock(&idle_lock);
    own->next_idle = idle;
    idle = own;
    pthread_mutex_unlock(&idle_lock);
}

void run(const grid &launch)
{
    run_from(launch, 0);
}

} // namespace host
