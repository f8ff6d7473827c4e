#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/eventcount.h"
#include "support/check.h"

enum {
    TURNS = 300,
    CROWD = 20,
    CROWD_ROUNDS = 20
};

/* Two players, who count the even and the odd turns. */
typedef struct game {
    mw_eventcount eventcount;
    _Atomic int turn;
    int counted; /* Plain, so that ThreadSanitizer checks the order. */
} game;

static void play(game *g, int player)
{
    for (int turn = player; turn < TURNS; turn += 2) {
        mw_waiter waiter = mw_waiter_begin(&g->eventcount);
        while (atomic_load(&g->turn) != turn)
            mw_waiter_pause(&waiter);
        mw_waiter_end(&waiter);
        /* Now and then, hold the turn until the other player has gone to sleep. */
        while (turn % 25 == 0 && !atomic_load(&g->eventcount.sleepers))
            sched_yield();
        g->counted++;
        atomic_store(&g->turn, turn + 1);
        mw_eventcount_notify(&g->eventcount);
    }
}

static void *play_odd(void *g)
{
    play(g, 1);
    return NULL;
}

static void assert_played_out(game *g)
{
    assert_int_equal(g->counted, TURNS);
    assert_int_equal(atomic_load(&g->eventcount.sleepers), 0);
    assert_true(atomic_load(&g->eventcount.epoch) >= TURNS / 25);
}

static void threads_take_turns(void **state)
{
    (void)state;
    game g = {0};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, play_odd, &g), 0);
    play(&g, 0);
    pthread_join(thread, NULL);
    assert_played_out(&g);
}

static void processes_take_turns(void **state)
{
    (void)state;
    game *g = mmap(NULL, sizeof *g, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(g, MAP_FAILED);
    pid_t child = fork();
    assert_true(child >= 0);
    play(g, child == 0);
    if (child == 0)
        _exit(0);
    assert_int_equal(waitpid(child, NULL, 0), child);
    assert_played_out(g);
    munmap(g, sizeof *g);
}

typedef struct crowd {
    mw_eventcount eventcount;
    _Atomic int round, risen;
} crowd;

static void *rise_each_round(void *argument)
{
    crowd *c = argument;
    for (int round = 1; round <= CROWD_ROUNDS; round++) {
        mw_waiter waiter = mw_waiter_begin(&c->eventcount);
        waiter.is_untimed = true;
        while (atomic_load(&c->round) < round)
            mw_waiter_pause(&waiter);
        mw_waiter_end(&waiter);
        atomic_fetch_add(&c->risen, 1);
    }
    return NULL;
}

/* Patient sleepers have no ticks, so one that the others fail to wake sleeps for ever. In every
 * second round, an idle ring is still being passed on when the real one comes. */
static void one_ring_wakes_a_crowd(void **state)
{
    (void)state;
    crowd c = {0};
    pthread_t threads[CROWD];
    for (int i = 0; i < CROWD; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, rise_each_round, &c), 0);
    for (int round = 1; round <= CROWD_ROUNDS; round++) {
        do
            usleep(1000);
        while (atomic_load(&c.eventcount.sleepers) < CROWD);
        if (round % 2 == 0)
            mw_eventcount_notify(&c.eventcount);
        atomic_store(&c.round, round);
        mw_eventcount_notify(&c.eventcount);
        while (atomic_load(&c.risen) < round * CROWD)
            usleep(100);
    }
    for (int i = 0; i < CROWD; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(atomic_load(&c.eventcount.sleepers), 0);
}

static void a_ring_without_sleepers_wakes_nobody(void **state)
{
    (void)state;
    mw_eventcount eventcount = {0};
    mw_eventcount_notify(&eventcount);
    assert_int_equal(atomic_load(&eventcount.epoch), 0);
}

static void a_long_wait_sleeps_between_ticks(void **state)
{
    (void)state;
    mw_eventcount eventcount = {0};
    mw_waiter waiter = mw_waiter_begin(&eventcount);
    int64_t began = mw_now();
    while (!mw_waiter_pause(&waiter))
        continue;
    int pauses = 0;
    while (!mw_waiter_pause(&waiter))
        pauses++;
    mw_waiter_end(&waiter);
    assert_true(mw_now() - began >= 2 * MW_TICK_NS);
    assert_in_range(pauses, 0, 10);
    assert_int_equal(atomic_load(&eventcount.sleepers), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_take_turns),
        cmocka_unit_test(processes_take_turns),
        cmocka_unit_test(one_ring_wakes_a_crowd),
        cmocka_unit_test(a_ring_without_sleepers_wakes_nobody),
        cmocka_unit_test(a_long_wait_sleeps_between_ticks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
