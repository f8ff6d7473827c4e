/* What a rank does with messages that no correct peer would send. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "shmem/layouts.h"
#include "shmem/transport/remote.h"

enum {
    BLOCK = 128
};

RANKS_TEST(bad_records_break_the_group_and_write_nothing, .ranks = 2, .no_group = true)
{
    static const mw_record records[] = {
        {MW_RECORD_PUT, 8, .offset = -8},
        {MW_RECORD_PUT, 8, .offset = BLOCK - 7},
        {MW_RECORD_PUT, 8, .offset = INT64_MAX},
        {MW_RECORD_PUT, 8, .offset = INT64_MIN},
        {MW_RECORD_SET, 0, .offset = 4, .value = 1},
        {MW_RECORD_ADD, 0, .offset = BLOCK, .value = 1},
        {MW_RECORD_GET, 8, .offset = 0},
        {MW_RECORD_GET, 1, .offset = 0},
        {MW_RECORD_NOTE, .bytes = 8},
        {MW_RECORD_NOTE, .bytes = 4096},
        {MW_RECORD_VERDICT, .bytes = 4096},
        {MW_RECORD_ANSWER, .bytes = 8},
        {.kind = 99},
    };
    static const uint64_t data[512] = {BLOCK + 1};
    for (size_t i = 0; i < COUNT_OF(records); i++) {
        self->group = ranks_open_group(self, 0, 2);
        uint64_t *block = allocate_block(self, BLOCK);
        ranks_meet(self);
        if (self->rank == 1) {
            mw_remote *remote = self->group->remote;
            pthread_mutex_lock(&remote->lock);
            assert_ok(mw_remote_send(remote, 0, records[i], data));
            assert_ok(mw_remote_send(remote, 0, (mw_record){MW_RECORD_SET, .value = 1}, NULL));
            pthread_mutex_unlock(&remote->lock);
        }
        assert_fails(mw_shmem_wait(self->group, block, MW_COMPARE_NE, 0, 1 - self->rank, NULL),
                     MW_ERROR_PEER, "rank 0 gave up", "rank 1");
        assert_ok(mw_shmem_leave(self->group));
        assert_memory_equal(block, data + 1, BLOCK);
        assert_ok(mw_shmem_close(self->group));
        self->group = NULL;
    }
}

RANKS_TEST(no_rank_passes_a_barrier_whose_puts_were_lost_between_two_others, .ranks = 3)
{
    char *block = allocate_block(self, BLOCK);
    ranks_meet(self);
    if (self->rank == 0) {
        self->group->remote->peers[1].presence = MW_UNREACHABLE;
        assert_ok(mw_group_queue_put(self->group, block, "lost", 4, NULL, 0, 1));
    }
    assert_fails(mw_shmem_barrier(self->group), MW_ERROR_PEER, "rank");
}

RANKS_TEST(a_rank_hears_that_its_puts_are_in_doubt, .ranks = 2)
{
    char *block = allocate_block(self, BLOCK);
    mw_remote *remote = self->group->remote;
    if (self->rank == 1)
        pthread_mutex_lock(&remote->lock);
    ranks_meet(self);
    if (self->rank == 0) {
        assert_ok(mw_shmem_put(self->group, block, "lost", 4, 1));
        remote->peers[1].presence = MW_UNREACHABLE;
        assert_fails(mw_shmem_quiet(self->group), MW_ERROR_PEER, "rank 1", "may lack");
        assert_fails(mw_shmem_put(self->group, block, "lost", 4, 1), MW_ERROR_PEER, "rank 1");
        assert_fails(mw_shmem_leave(self->group), MW_ERROR_PEER, "rank 1", "may lack");
    }
    ranks_meet(self);
    if (self->rank == 1)
        pthread_mutex_unlock(&remote->lock);
}

static struct sender {
    _Atomic pid_t pid;
    atomic_int puts;
} * sender;

/* The sender is killed once its socket is full. The receiver has read nothing by then, and writes
 * to it before it does. */
RANKS_TEST(every_put_that_has_returned_outlasts_its_process, .ranks = 2, .killed = 1 << 1)
{
    enum {
        PIECE = 20000,
        PIECES = 2000
    };
    char *inbox = allocate_block(self, (size_t)PIECE * PIECES);
    mw_remote *remote = self->group->remote;
    if (self->rank == 0)
        pthread_mutex_lock(&remote->lock);
    else
        *sender = (struct sender){.pid = getpid()};
    ranks_meet(self);
    for (long piece = 0; self->rank == 1; sender->puts = (int)++piece) {
        static char data[PIECE] = {[PIECE - 1] = 1};
        while (sender->puts == PIECES)
            pause();
        assert_ok(mw_shmem_put(self->group, inbox + piece * PIECE, data, PIECE, 0));
    }
    assert_true(await_counter(&sender->puts, 1));
    for (int seen = 0; seen != sender->puts; sleep_seconds(0.1))
        seen = sender->puts;
    kill(sender->pid, SIGKILL);
    while (kill(sender->pid, 0) == 0)
        sleep_seconds(1e-3);
    for (int i = 0; i < 3; i++)
        assert_ok(mw_remote_send(remote, 1, (mw_record){.kind = MW_RECORD_PING}, NULL));
    pthread_mutex_unlock(&remote->lock);
    while (mw_shmem_check(self->group, 1) == MW_OK)
        sleep_seconds(1e-3);
    for (long piece = 1; piece <= sender->puts; piece++)
        assert_int_equal(inbox[piece * PIECE - 1], 1);
}

typedef struct journal {
    int count;
    int64_t values[8]; /* -1 for a malformed message. */
} journal;

static void write_down(void *context, int source, const mw_record *record, const char *data)
{
    (void)data;
    journal *j = context;
    assert_int_equal(source, 1);
    j->values[j->count++] = record ? (int64_t)record->value : -1;
}

static void feed(mw_streams *streams, mw_batch_header header, uint32_t claimed, size_t cut)
{
    struct {
        mw_batch_header header;
        mw_record record;
    } message = {header, {MW_RECORD_PUT, claimed, .value = header.sequence}};
    mw_streams_receive(streams, (const char *)&message, sizeof message - cut);
}

RANKS_TEST(batches_are_put_in_order_and_strangers_ignored, .ranks = 1, .no_group = true)
{
    (void)self;
    journal j = {0};
    mw_streams streams = {.ranks = 2, .key = 7, .deliver = write_down, .context = &j};
    assert_ok(mw_streams_open(&streams, "lo"));
    feed(&streams, (mw_batch_header){8, 0, 1}, 0, 0);
    feed(&streams, (mw_batch_header){7, 0, 2}, 0, 0);
    feed(&streams, (mw_batch_header){7, 0, -1}, 0, 0);
    feed(&streams, (mw_batch_header){7, 0, 1}, 0, sizeof(mw_record) + 1);
    feed(&streams, (mw_batch_header){7, 1, 1}, 0, 0);
    feed(&streams, (mw_batch_header){7, 2, 1}, 0, 0);
    assert_int_equal(j.count, 0);
    feed(&streams, (mw_batch_header){7, 0, 1}, 0, 0);
    feed(&streams, (mw_batch_header){7, 3, 1}, 1, 0);
    feed(&streams, (mw_batch_header){7, 4, 1}, 0, 1);
    feed(&streams, (mw_batch_header){7, 0, 1}, 0, 0);
    assert_int_equal(j.count, 6);
    assert_memory_equal(j.values, ((int64_t[]){0, 1, 2, -1, -1, -1}), 6 * sizeof(int64_t));
    mw_streams_close(&streams, false);
    free(streams.to);
}

RANKS_TEST(loading_ucx_leaves_signals_alone, .ranks = 2, .no_group = true)
{
    struct sigaction action;
    signal(SIGHUP, SIG_DFL);
    self->group = ranks_open_group(self, 0, 2);
    sigaction(SIGHUP, NULL, &action);
    assert_true(action.sa_handler == SIG_DFL);
}

RANKS_TEST(puts_wait_for_a_peer_that_is_far_behind, .ranks = 2)
{
    enum {
        BYTES = 4 << 20
    };
    char *inbox = allocate_block(self, BYTES);
    mw_remote *remote = self->group->remote;
    ranks_meet(self);
    if (self->rank == 1) {
        pthread_mutex_lock(&remote->lock);
        sleep_seconds(0.3);
        pthread_mutex_unlock(&remote->lock);
    }
    for (int round = 1; round <= 20 && self->rank == 0; round++) {
        memset(inbox, round, BYTES);
        assert_ok(mw_group_queue_put(self->group, inbox, inbox, BYTES, NULL, 0, 1));
        assert_in_range(remote->streams.to[1].backlog, 0, 128);
    }
    assert_ok(mw_shmem_barrier(self->group));
    assert_true(inbox[0] == 20 && inbox[BYTES - 1] == 20);
}

RANKS_TEST(ucx_listens_on_loopback_only_and_survives_strays, .ranks = 2)
{
    static const char noise[4096] = "GET / HTTP/1.0\r\n\r\n";
    mw_deadline deadline = mw_deadline_begin(60, (mw_cancel){0});
    int listeners = 0;
    for (int fd = 0; fd < 256; fd++) {
        int listens = 0;
        socklen_t bytes = sizeof listens;
        mw_address address = {.bytes = sizeof address.local};
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &bytes) || !listens)
            continue;
        assert_int_equal(getsockname(fd, &address.any, &address.bytes), 0);
        assert_true(mw_address_is_loopback(&address));
        listeners++;
        for (size_t length = 0; length <= sizeof noise; length = 8 * length + 3) {
            int stray = -1;
            assert_ok(mw_socket_connect(&address, &deadline, &stray));
            assert_ok(mw_socket_send(stray, noise, length, &deadline));
        }
    }
    assert_true(listeners > 0);
    for (int round = 0; round < 50; round++)
        assert_ok(mw_shmem_barrier(self->group));
}

#define OVER_UCX(test) ON_LAYOUT(test, LAYOUT_UCX, "")

int main(void)
{
    sender = shared_allocate(sizeof *sender);
    const struct CMUnitTest tests[] = {
        OVER_UCX(bad_records_break_the_group_and_write_nothing),
        OVER_UCX(no_rank_passes_a_barrier_whose_puts_were_lost_between_two_others),
        OVER_UCX(a_rank_hears_that_its_puts_are_in_doubt),
        OVER_UCX(every_put_that_has_returned_outlasts_its_process),
        ON_HOSTS(every_put_that_has_returned_outlasts_its_process),
        OVER_UCX(batches_are_put_in_order_and_strangers_ignored),
        OVER_UCX(loading_ucx_leaves_signals_alone),
        OVER_UCX(ucx_listens_on_loopback_only_and_survives_strays),
        OVER_UCX(puts_wait_for_a_peer_that_is_far_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
