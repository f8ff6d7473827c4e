/* Puts, gets, signals and waits. */
#include <pthread.h>
#include <stdlib.h>

#include "shmem/layouts.h"

/* Reads what may be written at this moment, which TSan would object to. */
__attribute__((no_sanitize("thread"), noinline)) static uint64_t peek(const volatile uint64_t *word)
{
    return *word;
}

static void fill(unsigned char *data, size_t bytes, size_t salt)
{
    for (size_t at = 0; at < bytes; at++)
        data[at] = (unsigned char)(at % 253 + salt);
}

RANKS_TEST(data_arrives_before_its_signal, .ranks = 3)
{
    static const size_t sizes[] = {0, 1, 7, 64, 4099, (256 << 10) - 40, 256 << 10, (3 << 20) + 1};
    size_t room = sizes[COUNT_OF(sizes) - 1];
    unsigned char *inbox = (unsigned char *)allocate_block(self, room + 1) + 1;
    uint64_t *signal = allocate_block(self, sizeof *signal);
    unsigned char *data = malloc(room);
    int next = (self->rank + 1) % 3;
    int previous = (self->rank + 2) % 3;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        size_t half = sizes[i] / 2;
        fill(data, sizes[i], i + (size_t)self->rank);
        assert_ok(mw_shmem_put(self->group, inbox, data, half, next));
        assert_ok(mw_shmem_put_signal(self->group, inbox + half, data + half, sizes[i] - half,
                                      signal, i + 1, MW_SIGNAL_SET, next));
        fill(data, sizes[i], i + (size_t)previous);
        assert_ok(mw_shmem_wait(self->group, signal, MW_COMPARE_EQ, i + 1, previous, NULL));
        assert_int_equal(memcmp(inbox, data, sizes[i]), 0);
        /* After a barrier, a third rank sees the put too. */
        assert_ok(mw_shmem_barrier(self->group));
        unsigned char *fetched = malloc(room);
        assert_ok(mw_shmem_get(self->group, fetched, inbox, sizes[i], previous));
        fill(data, sizes[i], i + (size_t)next);
        assert_int_equal(memcmp(fetched, data, sizes[i]), 0);
        free(fetched);
        assert_ok(mw_shmem_barrier(self->group));
    }
    free(data);
}

RANKS_TEST(quiet_completes_a_put_without_the_target, .ranks = 2)
{
    uint64_t *word = allocate_block(self, sizeof *word);
    uint64_t one = 1;
    if (self->rank == 0) {
        assert_ok(mw_shmem_put(self->group, word, &one, sizeof one, 1));
        assert_ok(mw_shmem_quiet(self->group));
    }
    ranks_meet(self);
    assert_int_equal(peek(word), self->rank);
}

RANKS_TEST(a_put_needs_no_further_call, .ranks = 2)
{
    uint64_t *word = allocate_block(self, sizeof *word);
    uint64_t one = 1;
    if (self->rank == 0)
        assert_ok(mw_shmem_put(self->group, word, &one, sizeof one, 1));
    for (int tries = 0; self->rank == 1 && !peek(word) && tries < 30000; tries++)
        sleep_seconds(1e-3);
    assert_int_equal(peek(word), self->rank);
    ranks_meet(self);
}

RANKS_TEST(each_comparison_waits_for_its_own_condition, .ranks = 2)
{
    static const struct {
        mw_comparison comparison;
        uint64_t failing[2];
        uint64_t passing;
    } cases[] = {
        {MW_COMPARE_EQ, {4, 6}, 5},          {MW_COMPARE_NE, {5, 5}, 4},
        {MW_COMPARE_GT, {4, 5}, UINT64_MAX}, {MW_COMPARE_GE, {0, 4}, 5},
        {MW_COMPARE_LT, {UINT64_MAX, 5}, 4}, {MW_COMPARE_LE, {7, 6}, 5},
    };
    uint64_t *signal = allocate_block(self, sizeof *signal);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_ok(
            mw_shmem_signal(self->group, signal, cases[i].failing[0], MW_SIGNAL_SET, self->rank));
        assert_ok(mw_shmem_barrier(self->group));
        if (self->rank == 0) {
            assert_ok(mw_shmem_signal(self->group, signal, cases[i].failing[1], MW_SIGNAL_SET, 1));
            sleep_seconds(0.005);
            assert_ok(mw_shmem_signal(self->group, signal, cases[i].passing - cases[i].failing[1],
                                      MW_SIGNAL_ADD, 1));
        } else {
            uint64_t seen = 0;
            assert_ok(
                mw_shmem_wait(self->group, signal, cases[i].comparison, 5, MW_ANY_RANK, &seen));
            assert_int_equal(seen, cases[i].passing);
        }
    }
}

enum {
    THREADS = 3,
    ROWS = 400
};

typedef struct sender {
    const test_rank *self;
    uint64_t (*rows)[THREADS][ROWS];
    uint64_t *count;
    int thread;
} sender;

static void *send_rows(void *argument)
{
    const sender *s = argument;
    for (uint64_t row = 0; row < ROWS; row++)
        for (int rank = 0; rank < s->self->ranks; rank++)
            assert_ok(mw_shmem_put_signal(s->self->group, &s->rows[s->self->rank][s->thread][row],
                                          &row, sizeof row, s->count, 1, MW_SIGNAL_ADD, rank));
    return NULL;
}

RANKS_TEST(threads_put_while_the_heap_changes, .ranks = 3)
{
    void *hole = allocate_block(self, 4096);
    uint64_t(*rows)[THREADS][ROWS] = allocate_block(self, 3 * sizeof *rows);
    uint64_t *count = allocate_block(self, sizeof *count);
    sender senders[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        senders[i] = (sender){self, rows, count, i};
        assert_int_equal(pthread_create(&threads[i], NULL, send_rows, &senders[i]), 0);
    }
    assert_ok(mw_shmem_free(self->group, hole));
    for (int i = 0; i < 40; i++)
        allocate_block(self, 8);
    assert_ok(
        mw_shmem_wait(self->group, count, MW_COMPARE_EQ, 3L * THREADS * ROWS, MW_ANY_RANK, NULL));
    for (int i = 0; i < 3 * THREADS * ROWS; i++)
        assert_int_equal(rows[i / ROWS / THREADS][i / ROWS % THREADS][i % ROWS], i % ROWS);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

RANKS_TEST(only_mapped_peers_have_pointers, .ranks = 3)
{
    int *own = allocate_block(self, 2 * sizeof *own);
    own[1] = 10 + self->rank;
    assert_ok(mw_shmem_barrier(self->group));
    for (int rank = 0; rank < 3; rank++) {
        const bool by_layout[LAYOUTS] = {true, false, rank < 2 && self->rank < 2,
                                         rank % 2 == self->rank % 2};
        bool mapped = rank == self->rank || by_layout[layout_of_test()];
        int *theirs = own;
        assert_ok(mw_shmem_pointer(self->group, own + 1, rank, (void **)&theirs));
        assert_string_equal(mw_shmem_transport(self->group, rank), mapped ? "local" : "ucx");
        assert_int_equal(theirs ? *theirs : 0, mapped ? 10 + rank : 0);
    }
}

RANKS_TEST(bad_arguments_are_named, .ranks = 2)
{
    mw_shmem *group = self->group;
    char *block = allocate_block(self, 100);
    char *freed = allocate_block(self, 100);
    uint64_t *signal = allocate_block(self, sizeof *signal);
    char data[128] = {1};
    assert_ok(mw_shmem_free(group, freed));
    mw_status bad = MW_ERROR_ARGUMENT;
    assert_fails(mw_shmem_put(group, block + 1, data, 100, 1), bad, "100 bytes", "past its end");
    assert_fails(mw_shmem_put(group, block, data, SIZE_MAX, 1), bad, "past its end");
    assert_fails(mw_shmem_put(group, block - 8, data, 8, 1), bad, "not in this group's heap");
    assert_fails(mw_shmem_put(group, data, data, 8, 1), bad, "not in this group's heap");
    assert_fails(mw_shmem_put(group, freed, data, 8, 1), bad, "not in a live block");
    assert_fails(mw_shmem_put(group, block, NULL, 8, 1), bad, "source is null");
    assert_fails(mw_shmem_put(group, block, data, 8, 2), bad, "no rank 2");
    assert_fails(mw_shmem_put(NULL, block, data, 8, 1), bad, "group is null");
    assert_fails(mw_shmem_get(group, data, block, 101, 0), bad, "past its end");
    assert_fails(mw_shmem_get(group, data, block, 1, -1), bad, "no rank -1");
    assert_fails(mw_shmem_put_signal(group, block, data, 8, NULL, 1, MW_SIGNAL_SET, 1), bad,
                 "signal");
    assert_fails(mw_shmem_signal(group, (void *)(block + 4), 1, MW_SIGNAL_SET, 1), bad, "aligned");
    assert_fails(mw_shmem_signal(group, signal, 1, (mw_signal_op)2, 1), bad, "mw_signal_op");
    assert_fails(mw_shmem_wait(group, signal, (mw_comparison)6, 0, 0, NULL), bad, "mw_comparison");
    assert_fails(mw_shmem_wait(group, signal + 1, MW_COMPARE_EQ, 0, 0, NULL), bad, "signal");
    assert_ok(mw_shmem_barrier(group));
    assert_int_equal(*block, 0);

    assert_ok(mw_shmem_close(group));
    self->group = NULL;
    assert_fails(mw_shmem_put(group, block, data, 8, 1), MW_ERROR_STATE, "closed");
    assert_fails(mw_shmem_barrier(group), MW_ERROR_STATE, "closed");
    assert_fails(mw_shmem_close(group), MW_ERROR_STATE, "closed");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_LAYOUTS(data_arrives_before_its_signal),
        ON_TRANSPORTS(quiet_completes_a_put_without_the_target),
        ON_TRANSPORTS(a_put_needs_no_further_call),
        ON_TRANSPORTS(each_comparison_waits_for_its_own_condition),
        ON_LAYOUTS(threads_put_while_the_heap_changes),
        ON_LAYOUTS(only_mapped_peers_have_pointers),
        cmocka_unit_test(bad_arguments_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
