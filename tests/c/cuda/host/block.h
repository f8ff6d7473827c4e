/* A grid on the CPU. A block is a thread, and the block's threads are fibers.
 *
 * One warp runs until it cannot go on, and only then another. Warps and lanes take their turns in a
 * seeded random order, so what no barrier orders does happen in the wrong order. A breach of the
 * hardware's rules ends the process with a message. */
#ifndef TESTS_CUDA_HOST_BLOCK_H
#define TESTS_CUDA_HOST_BLOCK_H

#include <stddef.h>
#include <stdint.h>

namespace host
{

enum {
    LANES = 32,
    WARPS = 8,
    THREADS = WARPS * LANES
};

/* A NaN in every float type, and a wild index. */
constexpr uint32_t GARBAGE = 0x7fc57fc5;

/* The place in the source of a call that has this as a default argument. */
struct site {
    const char *file;
    int line;
    site(const char *in = __builtin_FILE(), int at = __builtin_LINE()) : file(in), line(at)
    {
    }
};

/* Each is known to `find` from its construction on. */
struct kernel {
    const void *function;
    size_t parameter_bytes;
    void (*enter)(const void *parameter);
    const kernel *next;

    kernel(const void *address, size_t bytes, void (*entry)(const void *)) noexcept;
    static const kernel *find(const void *function);
};

/* Global memory that a kernel can reach. */
struct region {
    const char *begin;
    size_t bytes;
    bool is_host; /* Mapped host memory. */
    bool is_peer; /* Another process's. */
};

struct grid {
    const kernel *code;
    const void *parameter;
    int blocks;
    size_t shared_bytes;
    uint64_t seed;
    region (*find)(const void *address); /* Empty, if the device cannot reach the address. */
    bool takes_turns;                    /* One block at a time, from the last. */
};

/* Returns when all blocks have ended. */
void run(const grid &launch);

/* The rest is for the threads of a block. */

[[noreturn]] __attribute__((format(printf, 1, 2))) void report(const char *format, ...);

__attribute__((const)) int thread_index();
__attribute__((const)) int block_index();
__attribute__((const)) int block_count();
__attribute__((const)) char *shared_memory();

int64_t now();
void pause(unsigned nanoseconds);
void barrier(site where);

/* When all lanes of the warp have come, one of them calls `combine` with each one's `operands`. */
void meet(void *operands, void (*combine)(void *const *lanes), site where);

enum class space {
    shared,
    local,
    parameter,
    global
};

space space_of(const void *address, size_t bytes);

enum class atomic {
    on_device,
    signal,
    signal_update
};

void check_atomic(const void *address, size_t bytes, atomic kind);

/* Says that the thread's next access is an atomic one. */
template <typename T> T *as_atomic(T *at, atomic kind = atomic::on_device)
{
    check_atomic(at, sizeof *at, kind);
    return at;
}

} // namespace host

#endif
