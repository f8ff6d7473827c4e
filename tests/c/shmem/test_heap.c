/* Allocation, and the other collective calls. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shmem/group.h"
#include "shmem/layouts.h"
#include "support/random.h"

enum {
    MIB = 1 << 20
};

static bool is_filled(const char *block, size_t bytes, char value)
{
    return !bytes || (*block == value && memcmp(block, block + 1, bytes - 1) == 0);
}

static int64_t committed_bytes(const mw_shmem *group)
{
    struct stat file;
    assert_int_equal(fstat(group->heap.fd, &file), 0);
    return file.st_blocks * 512;
}

RANKS_TEST(blocks_are_aligned_zeroed_and_apart, .ranks = 3)
{
    struct {
        char *data;
        size_t bytes;
    } live[40] = {0};
    uint64_t seed = 1;
    int64_t empty = committed_bytes(self->group);
    for (int round = 0; round < 200; round++) {
        int i = (int)random_below(&seed, COUNT_OF(live));
        assert_true(is_filled(live[i].data, live[i].bytes, (char)(i + 1)));
        assert_ok(mw_shmem_free(self->group, live[i].data));
        live[i].bytes = (size_t)random_below(&seed, 1 << random_below(&seed, 18));
        size_t alignment = (size_t)1 << random_below(&seed, 22);
        assert_ok(mw_shmem_alloc(self->group, live[i].bytes, alignment, (void **)&live[i].data));
        assert_int_equal((uintptr_t)live[i].data % (alignment < 64 ? 64 : alignment), 0);
        assert_true(is_filled(live[i].data, live[i].bytes, 0));
        memset(live[i].data, i + 1, live[i].bytes);
    }
    for (size_t i = 0; i < COUNT_OF(live); i++) {
        assert_true(is_filled(live[i].data, live[i].bytes, (char)(i + 1)));
        assert_ok(mw_shmem_free(self->group, live[i].data));
    }
    assert_int_equal(committed_bytes(self->group), empty);
}

RANKS_TEST(the_heap_grows_in_place_and_gives_memory_back, .ranks = 2)
{
    char *first = allocate_block(self, 100);
    memset(first, 7, 100);
    int64_t before = committed_bytes(self->group);
    char *large = allocate_block(self, 80L * MIB);
    assert_true(committed_bytes(self->group) >= before + 79L * MIB);
    assert_ok(mw_shmem_put(self->group, large + 80L * MIB - 100, first, 100, 1 - self->rank));
    assert_ok(mw_shmem_barrier(self->group));
    assert_true(is_filled(large + 80L * MIB - 100, 100, 7));

    mw_shmem_state state = {.size = sizeof state};
    mw_shmem_block blocks[2];
    size_t count = 0;
    assert_ok(mw_shmem_query(self->group, &state));
    assert_ok(mw_shmem_blocks(self->group, blocks, 2, &count));
    assert_true(count == 2 && state.blocks == 2 && state.heap_bytes == 80L * MIB + 100);
    assert_true(blocks[0].address == first && blocks[0].bytes == 100 && blocks[1].address == large);

    assert_ok(mw_shmem_free(self->group, large));
    assert_int_equal(committed_bytes(self->group), before);
    assert_true(is_filled(first, 100, 7));
}

/* On this layout each rank has mounts of its own. */
RANKS_TEST(the_size_of_dev_shm_does_not_matter, .ranks = 3, .no_group = true)
{
    assert_int_equal(mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=1m"), 0);
    self->group = ranks_open_group(self, 0, 3);
    char *block = allocate_block(self, 8L * MIB);
    memset(block, 1, 8L * MIB);
    assert_ok(mw_shmem_barrier(self->group));
}

RANKS_TEST(a_heap_larger_than_memory_is_an_error, .ranks = 2)
{
    void *block = self;
    assert_fails(mw_shmem_alloc(self->group, (size_t)1 << 46, 0, &block), MW_ERROR_MEMORY,
                 "out of memory");
    assert_null(block);
    assert_fails(mw_shmem_alloc(self->group, SIZE_MAX, 0, &block), MW_ERROR_MEMORY, "overflows");
    assert_fails(mw_shmem_alloc(self->group, self->rank ? (size_t)1 << 46 : 8, 0, &block),
                 self->rank ? MW_ERROR_MEMORY : MW_ERROR_PEER, "out of memory");
    allocate_block(self, 8);
}

RANKS_TEST(the_least_limit_holds_for_all, .ranks = 2, .no_group = true)
{
    setenv("MEGAWEAVE_HEAP_LIMIT", self->rank ? "1M" : "1G", 1);
    self->group = ranks_open_group(self, 0, 2);
    void *block = NULL;
    assert_fails(mw_shmem_alloc(self->group, MIB + 1, 0, &block), MW_ERROR_MEMORY, "1048576",
                 self->rank ? "MEGAWEAVE_HEAP_LIMIT" : "another rank");
    allocate_block(self, MIB);
}

RANKS_TEST(limits_of_the_process_are_named, .ranks = 2, .no_group = true)
{
    void *block = NULL;
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){8L * MIB, before.rlim_max});
    self->group = ranks_open_group(self, 0, 2);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_fails(mw_shmem_alloc(self->group, 8L * MIB, 0, &block), MW_ERROR_MEMORY, "ulimit -f");
    allocate_block(self, MIB);
    assert_ok(mw_shmem_close(self->group));

    char text[64] = "";
    FILE *file = fopen("/proc/self/statm", "re");
    assert_non_null(fgets(text, sizeof text, file));
    fclose(file);
    rlim_t used = strtoull(text, NULL, 10) * (rlim_t)getpagesize();
    getrlimit(RLIMIT_AS, &before);
    setrlimit(RLIMIT_AS, &(struct rlimit){used + 256L * MIB, before.rlim_max});
    self->group = ranks_open_group(self, 0, 2);
    setrlimit(RLIMIT_AS, &before);
    assert_fails(mw_shmem_alloc(self->group, 64L * MIB, 0, &block), MW_ERROR_MEMORY, "ulimit -v");
    allocate_block(self, MIB);
}

RANKS_TEST(differing_calls_fail_on_every_rank, .ranks = 3)
{
    mw_shmem *group = self->group;
    bool odd = self->rank == 1;
    void *block = NULL;
    assert_fails(mw_shmem_alloc(group, odd ? 200 : 100, 0, &block), MW_ERROR_MISMATCH, "rank 1",
                 "200", "100");
    assert_fails(mw_shmem_alloc(group, 8, odd ? 4096 : 0, &block), MW_ERROR_MISMATCH, "4096");
    void *a = allocate_block(self, 8);
    void *b = allocate_block(self, 8);
    assert_fails(mw_shmem_free(group, odd ? a : b), MW_ERROR_MISMATCH, "rank 1", "frees");
    assert_fails(mw_shmem_free(group, odd ? NULL : b), MW_ERROR_MISMATCH, "rank 1", "frees");
    assert_fails(odd ? mw_shmem_barrier(group) : mw_shmem_free(group, a), MW_ERROR_MISMATCH,
                 "rank 1 called barrier", "free");
    char all[24];
    assert_fails(mw_shmem_all_gather(group, all, a, odd ? 4 : 8), MW_ERROR_MISMATCH, "rank 1");
    if (odd)
        assert_ok(mw_shmem_refuse(group, "100% sure"));
    else
        assert_fails(mw_shmem_barrier(group), MW_ERROR_PEER, "rank 1 refused", "100% sure");
    assert_ok(mw_shmem_free(group, a));
    assert_ok(mw_shmem_free(group, b));
}

RANKS_TEST(bad_blocks_are_refused, .ranks = 2)
{
    mw_shmem *group = self->group;
    char *block = allocate_block(self, 128);
    void *other = NULL;
    mw_status status = self->rank ? MW_ERROR_ARGUMENT : MW_ERROR_PEER;
    assert_fails(mw_shmem_free(group, self->rank ? (char *)&other : block), status, "not in this");
    assert_fails(mw_shmem_free(group, block + 64L * self->rank), status, "inside a block");
    assert_fails(mw_shmem_alloc(group, 8, self->rank ? 48 : 0, &other), status, "alignment 48");
    assert_fails(mw_shmem_alloc(group, 8, 0, self->rank ? NULL : &other), status, "null");
    assert_ok(mw_shmem_free(group, block));
    assert_fails(mw_shmem_free(group, block), MW_ERROR_ARGUMENT, "freed twice");
}

RANKS_TEST(all_gather_takes_any_size_and_memory, .ranks = 3)
{
    static const size_t sizes[] = {0, 1, 1008, 1009, 256 << 10, (600 << 10) + 3};
    size_t room = 3 * sizes[COUNT_OF(sizes) - 1];
    char *symmetric = allocate_block(self, room);
    char *private = malloc(room);
    for (size_t i = 0; i < 3 * COUNT_OF(sizes); i++) {
        size_t bytes = sizes[i / 3];
        char *target = i % 3 == 0 || (i % 3 == 1 && self->rank == 1) ? symmetric : private;
        char *own = target + (size_t)self->rank * bytes;
        for (size_t at = 0; at < bytes; at++)
            own[at] = (char)(at % 251 + i + (size_t)self->rank);
        assert_ok(mw_shmem_all_gather(self->group, target, own, bytes));
        size_t wrong = 0;
        for (size_t at = 0; at < 3 * bytes; at++)
            wrong += target[at] != (char)(at % bytes % 251 + i + at / bytes);
        assert_int_equal(wrong, 0);
    }
    assert_fails(mw_shmem_all_gather(self->group, symmetric + 1, private, room / 3),
                 MW_ERROR_ARGUMENT, "one live block");
    free(private);
    mw_shmem_state state = {.size = sizeof state};
    assert_ok(mw_shmem_query(self->group, &state));
    assert_int_equal(state.blocks, 1);
}

RANKS_TEST(notes_stay_until_their_reader_posts_again, .ranks = 3)
{
    uint64_t payload[MW_STEP_PAYLOAD_BYTES(3) / 8];
    for (uint64_t round = 0; round < 300; round++) {
        for (size_t i = 0; i < COUNT_OF(payload); i++)
            payload[i] = round * 3 + (uint64_t)self->rank;
        mw_step step;
        assert_ok(mw_step_next(self->group, &step));
        assert_ok(mw_step_post(self->group, "test", NULL, payload, sizeof payload));
        assert_ok(mw_step_wait(self->group));
        assert_ok(mw_step_check(self->group));
        for (int rank = 0; rank < 3; rank++) {
            const uint64_t *theirs = mw_step_payload(self->group, rank);
            assert_int_equal(step.signals[rank * step.stride], step.number);
            assert_int_equal(theirs[0], round * 3 + (uint64_t)rank);
            assert_int_equal(theirs[COUNT_OF(payload) - 1], theirs[0]);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blocks_are_aligned_zeroed_and_apart),
        ON_TRANSPORTS(the_heap_grows_in_place_and_gives_memory_back),
        ON_HOSTS(the_size_of_dev_shm_does_not_matter),
        cmocka_unit_test(a_heap_larger_than_memory_is_an_error),
        cmocka_unit_test(the_least_limit_holds_for_all),
        cmocka_unit_test(limits_of_the_process_are_named),
        ON_LAYOUTS(differing_calls_fail_on_every_rank),
        cmocka_unit_test(bad_blocks_are_refused),
        ON_LAYOUTS(all_gather_takes_any_size_and_memory),
        ON_LAYOUTS(notes_stay_until_their_reader_posts_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
