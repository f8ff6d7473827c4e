/* The host form catches the mistakes that it is there for. Each kernel has a switch for its
 * mistake, and must pass without it. */
#include "cuda/hardware.cuh"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda/launch.h"
#include "device.h"

struct trial {
    void (*body)(const trial &);
    bool errs;
    uint32_t *device; /* Each of its WORDS holds its index. */
    uint32_t *host;
};

enum {
    WORDS = 4 * MW_THREADS + 4,
    SHARED_BYTES = 16 * MW_THREADS
};

MW_KERNEL(try_body, trial, given)
{
    given.body(given);
}

static uint32_t *shared_words()
{
    return (uint32_t *)mw_shared_memory();
}

static void expect(bool holds)
{
    if (!holds)
        host::report("a wrong value");
}

/* It lets a race run its course first. */
static void expect_later(bool holds)
{
    mw_barrier();
    expect(holds);
}

static void missing_barrier(const trial &given)
{
    shared_words()[mw_thread()] = mw_thread();
    if (!given.errs)
        mw_barrier();
    expect_later(shared_words()[mw_thread() ^ 32] == (mw_thread() ^ 32U));
}

static void missing_barrier_before_reuse(const trial &given)
{
    shared_words()[mw_thread()] = 1;
    mw_barrier();
    uint32_t seen = shared_words()[mw_thread() ^ 32];
    if (!given.errs)
        mw_barrier();
    shared_words()[mw_thread()] = 2;
    expect_later(seen == 1);
}

static void missing_warp_barrier(const trial &given)
{
    shared_words()[mw_thread()] = mw_thread();
    if (!given.errs)
        mw_warp_barrier();
    expect_later(shared_words()[mw_thread() ^ 1] == (mw_thread() ^ 1U));
}

static void too_short_a_wait(const trial &given)
{
    int own = 4 * mw_thread();
    mw_copy_async(shared_words() + own, given.device + own, own % 8 == 0);
    mw_copy_commit();
    mw_copy_commit();
    if (given.errs)
        mw_copy_wait<2>();
    else
        mw_copy_wait<1>();
    expect(shared_words()[own + 1] == (own % 8 ? 0 : own + 1U));
}

static void missing_commit(const trial &given)
{
    mw_copy_async(shared_words() + 4 * mw_thread(), given.device, true);
    if (!given.errs)
        mw_copy_commit();
    mw_copy_wait<0>();
}

static void copy_and_wait(void *to, const void *from)
{
    mw_copy_async(to, from, true);
    mw_copy_commit();
    mw_copy_wait<0>();
}

static void misaligned_copy(const trial &given)
{
    copy_and_wait(shared_words() + 4 * mw_thread(), given.device + (given.errs ? 2 : 4));
}

static void copy_beyond_shared_memory(const trial &given)
{
    copy_and_wait(shared_words() + 4 * (mw_thread() + given.errs), given.device);
}

static void different_barriers(const trial &given)
{
    if (given.errs && mw_thread() == 77) // NOLINT(bugprone-branch-clone)
        mw_barrier();
    else
        mw_barrier();
}

static void early_exit(const trial &given)
{
    if (given.errs && mw_thread() == 77)
        return;
    expect(mw_shuffle(mw_thread(), 3) == mw_thread() / 32 * 32 + 3);
    expect(mw_match(mw_thread() % 2) == 0x55555555U << mw_thread() % 2);
}

static void atomic_on_local_memory(const trial &given)
{
    uint32_t own = 0;
    mw_add_relaxed(given.errs ? &own : given.device, 1);
}

#if defined(HOST_WATCHES)
static void host_pointer(const trial &given)
{
    expect((given.errs ? given.host : given.device)[5] == 5);
}

static void misaligned_vector(const trial &given)
{
    ((uint4 *)shared_words())[mw_thread()] = *(uint4 *)(given.device + (given.errs ? 2 : 4));
}
#endif

static void run(trial given)
{
    given.host = (uint32_t *)malloc(4 * WORDS);
    for (uint32_t i = 0; i < WORDS; i++)
        given.host[i] = i;
    assert_cuda(cudaMalloc((void **)&given.device, 4 * WORDS));
    assert_cuda(cudaMemcpy(given.device, given.host, 4 * WORDS, cudaMemcpyHostToDevice));
    void *arguments[] = {&given};
    assert_cuda(
        cudaLaunchKernel((const void *)try_body, 2, MW_THREADS, arguments, SHARED_BYTES, nullptr));
    assert_cuda(cudaDeviceSynchronize());
    free(given.host);
}

/* Returns whether it passed. */
static bool run_in_child(trial given, char (&output)[8192])
{
    FILE *log = tmpfile();
    fflush(nullptr);
    pid_t child = fork();
    if (child == 0) {
        rlimit no_core = {};
        setrlimit(RLIMIT_CORE, &no_core);
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        dup2(fileno(log), STDERR_FILENO);
        run(given);
        _exit(0);
    }
    int status = 1;
    waitpid(child, &status, 0);
    rewind(log);
    output[fread(output, 1, sizeof output - 1, log)] = 0;
    fclose(log);
    return status == 0;
}

struct mistake {
    const char *name;
    void (*body)(const trial &);
    const char *message;
};

static void is_caught(void **state)
{
    const mistake *tried = (const mistake *)*state;
    char output[8192];
    if (!run_in_child({tried->body, false}, output))
        fail_msg("the correct kernel failed:\n%s", output);
    if (run_in_child({tried->body, true}, output) || !strstr(output, tried->message))
        fail_msg("the report lacks \"%s\":\n%s", tried->message, output);
}

/* A race within a block is a wrong value, unless something watches for it. */
#if defined(HOST_WATCHES)
#define RACE "with no barrier between"
#define RACE_IN_WARP RACE
#elif defined(__SANITIZE_THREAD__)
#define RACE "data race"
#define RACE_IN_WARP "a wrong value"
#else
#define RACE "a wrong value"
#define RACE_IN_WARP RACE
#endif

static const mistake mistakes[] = {
    {"a missing barrier", missing_barrier, RACE},
    {"a missing barrier before reuse", missing_barrier_before_reuse, RACE},
    {"a missing warp barrier", missing_warp_barrier, RACE_IN_WARP},
    {"too short a wait", too_short_a_wait, "a wrong value"},
    {"a missing commit", missing_commit, "a copy that it has not waited for"},
    {"a misaligned copy", misaligned_copy, "is not aligned to 16 bytes"},
    {"a copy beyond shared memory", copy_beyond_shared_memory, "is not in shared memory"},
    {"different barriers", different_barriers, "and others are at"},
    {"an early exit", early_exit, "from thread 77 on, they have ended"},
    {"an atomic on local memory", atomic_on_local_memory, "neither shared nor global"},
#if defined(HOST_WATCHES)
    {"a host pointer", host_pointer, "the device cannot reach"},
    {"a misaligned vector", misaligned_vector, "misaligned address"},
#endif
};

int main()
{
    CMUnitTest tests[COUNT_OF(mistakes)] = {};
    for (size_t i = 0; i < COUNT_OF(mistakes); i++)
        tests[i] = {mistakes[i].name, is_caught, nullptr, nullptr, (void *)&mistakes[i]};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
