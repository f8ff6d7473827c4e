/* The MoE layer on each transport: the same bits, and kills and stops at random moments. */
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "shmem/group.h"
#include "shmem/layouts.h"
#include "support/moe_call.h"
#include "support/random.h"

enum {
    KILLS = 200,
    /* Jobs that run side by side, since each mostly sleeps until it notices its death. */
    LANES = 4,
    STOPS = 8,
    RANKS = 3
};

static void make_passes(test_rank *self)
{
    mw_workspace *workspace = NULL;
    assert_ok(mw_workspace_create(self->group, &workspace));
    moe_call call = moe_call_create(self->context, workspace, self->rank);
    moe_check_passes(&call);
    if (call.problem->exact)
        moe_check_passes(&call);
    else
        moe_keep_outputs(&call);
    moe_call_free(&call);
    mw_workspace_destroy(workspace);
}

/* Its results are those of a run over shared memory, which was checked against float64. */
static moe_problem solved_problem(moe_case spec)
{
    moe_problem problem = moe_problem_create(spec);
    layout_run(&(void *){NULL}, (test_ranks){.ranks = spec.ranks, .context = &problem},
               make_passes);
    problem.exact = true;
    return problem;
}

static void the_bits_do_not_depend_on_the_transport(void **state)
{
    static const moe_case cases[] = {
        {.hidden = 67,
         .intermediate = 33,
         .experts = 7,
         .top_k = 3,
         .ranks = 3,
         .tokens = {5, 0, 130},
         .biased = true},
        /* Its rows fill many messages. */
        {.hidden = 1024,
         .intermediate = 4,
         .experts = 8,
         .top_k = 2,
         .ranks = 4,
         .tokens = {300, 1, 17, 200},
         .dtype = MW_BFLOAT16},
    };
    layout_require(state);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        moe_problem problem = solved_problem(cases[i]);
        layout_run(state, (test_ranks){.ranks = cases[i].ranks, .context = &problem}, make_passes);
        moe_problem_free(&problem);
    }
}

static void pass_and_end(test_rank *self)
{
    mw_workspace *workspace = NULL;
    assert_ok(mw_workspace_create(self->group, &workspace));
    moe_call call = moe_call_create(self->context, workspace, self->rank);
    assert_ok(moe_call_forward(&call));
    if (self->rank == 0)
        moe_check_port(&call, MOE_Y);
    _exit(0);
}

/* Ranks without tokens are done as soon as they have put their results. */
static void a_launch_holds_although_ranks_end_abruptly(void **state)
{
    layout_require(state);
    moe_problem problem = solved_problem((moe_case){
        .hidden = 1024, .intermediate = 1, .experts = 3, .top_k = 3, .ranks = 3, .tokens = {1000}});
    for (int round = 0; round < 4; round++)
        layout_run(state, (test_ranks){.ranks = 3, .context = &problem}, pass_and_end);
    moe_problem_free(&problem);
}

typedef enum moment {
    FROM_OPEN,   /* The kill is timed from before the group forms, */
    FROM_START,  /* from the first pass, in which the heap grows, */
    FROM_LAUNCH, /* or from the start of a launch, within the length of the last one. */
} moment;

/* Shared between the ranks of a job and their parent. */
typedef struct trial {
    const moe_problem *problem;
    mw_shmem_id id;
    int victim;
    _Atomic pid_t victim_pid;
    bool stops; /* It is stopped, and not killed. */
    atomic_int survivors_done;
    moment from;
    int launch;
    double fraction;
    _Atomic int64_t killed_at;
    atomic_bool in_launch;
    _Atomic int64_t noticed_after[RANKS];
} trial;

typedef struct tally {
    atomic_int kills;
    atomic_int in_launch;
    int64_t slowest[LANES];
} tally;

static void arm(trial *t, int64_t range)
{
    int64_t delay = 1 + (int64_t)(t->fraction * (double)range);
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL,
                             .sigev_signo = t->stops ? SIGSTOP : SIGKILL};
    assert_int_equal(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
    t->killed_at = mw_now() + delay;
    struct itimerspec when = {.it_value = {delay / 1000000000, delay % 1000000000}};
    assert_int_equal(timer_settime(timer, 0, &when, NULL), 0);
}

/* The victim's team, which so knows exactly when it is in a launch. */
static void run_as_victim(void *context, int count, void (*work)(void *), void *argument)
{
    (void)count;
    static int launches;
    static int64_t shortest = INT64_MAX;
    trial *t = context;
    t->in_launch = true;
    if (t->from == FROM_LAUNCH && launches++ == t->launch)
        arm(t, shortest);
    int64_t start = mw_now();
    work(argument);
    int64_t length = mw_now() - start;
    shortest = length < shortest ? length : shortest;
    t->in_launch = false;
}

static mw_status pass_until_failure(moe_call *call)
{
    for (;;) {
        moe_poison_outputs(call);
        mw_status status = moe_call_forward(call);
        if (status != MW_OK)
            return status;
        moe_check_port(call, MOE_Y);
        if ((status = moe_call_backward(call)) != MW_OK)
            return status;
        for (int port = MOE_D_X; port <= MOE_D_DOWN; port++)
            moe_check_port(call, port);
    }
}

/* Shared memory that has a name would outlast a kill. */
static void assert_nothing_is_named(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    assert_non_null(maps);
    for (char line[512]; fgets(line, sizeof line, maps);)
        assert_true(!strstr(line, " rw-s ") || strstr(line, "(deleted)"));
    fclose(maps);
}

static void run_job(test_rank *self)
{
    trial *t = (trial *)self->context;
    bool victim = self->rank == t->victim;
    char name[16];
    snprintf(name, sizeof name, "rank %d", t->victim);
    int descriptors = count_descriptors();
    ranks_meet(self);
    if (victim && t->from == FROM_OPEN)
        arm(t, 10000000);
    /* Only a timeout tells of a rank that was killed before it called. */
    mw_shmem_options options = {.size = sizeof options, .timeout = t->from == FROM_OPEN ? 3 : 60};
    mw_status status = mw_shmem_open(&t->id, self->rank, RANKS, &options, &self->group);
    mw_status expected = status == MW_ERROR_TIMEOUT ? status : MW_ERROR_PEER;
    mw_workspace *workspace = NULL;
    if (status != MW_OK) {
        assert_int_equal(t->from, FROM_OPEN);
        assert_fails(status, expected, name);
    } else {
        assert_nothing_is_named();
        assert_ok(mw_workspace_create(self->group, &workspace));
        moe_call call = moe_call_create(t->problem, workspace, self->rank);
        if (victim)
            call.launch.team = (mw_team){run_as_victim, t};
        if (victim && t->from == FROM_START)
            arm(t, 10000000);
        assert_fails(pass_until_failure(&call), MW_ERROR_PEER, name, "died");
        t->noticed_after[self->rank] = mw_now() - t->killed_at;
        moe_call_free(&call);
    }
    mw_workspace_destroy(workspace);
    assert_ok(mw_shmem_close(self->group));
    self->group = NULL;
    assert_int_equal(count_descriptors(), descriptors);
    assert_int_equal(count_heap_mappings(), 0);
}

static struct {
    void **state;
    const moe_problem *problem;
    tally *tally;
} campaign;

static void run_lane(test_rank *lane)
{
    trial *t = shared_allocate(sizeof *t);
    int64_t *slowest = &campaign.tally->slowest[lane->rank];
    for (int number = lane->rank; number < KILLS; number += LANES) {
        uint64_t seed = (uint64_t)number * 0x9E3779B97F4A7C15;
        int64_t lot = random_below(&seed, 20);
        *t = (trial){.problem = campaign.problem,
                     .from = lot < 1   ? FROM_OPEN
                             : lot < 4 ? FROM_START
                                       : FROM_LAUNCH};
        t->victim = (int)random_below(&seed, RANKS);
        t->launch = 1 + (int)random_below(&seed, 4);
        t->fraction = random_bits(&seed) * 0x1p-32;
        assert_ok(mw_shmem_id_create(&t->id));
        test_ranks plan = {
            .ranks = RANKS, .context = t, .killed = 1U << t->victim, .no_group = true};
        layout_run(campaign.state, plan, run_job);
        assert_int_equal(wait(NULL), -1);
        campaign.tally->kills++;
        campaign.tally->in_launch += t->in_launch;
        for (int rank = 0; rank < RANKS; rank++)
            *slowest = t->noticed_after[rank] > *slowest ? t->noticed_after[rank] : *slowest;
    }
}

static moe_problem small_problem(void)
{
    return solved_problem((moe_case){.hidden = 64,
                                     .intermediate = 16,
                                     .experts = 6,
                                     .top_k = 3,
                                     .ranks = RANKS,
                                     .tokens = {40, 7, 21}});
}

static void random_kills_end_in_errors_that_name_the_victim(void **state)
{
    layout_require(state);
    moe_problem problem = small_problem();
    tally *sums = shared_allocate(sizeof *sums);
    campaign.state = state;
    campaign.problem = &problem;
    campaign.tally = sums;
    ranks_run((test_ranks){.ranks = LANES, .no_group = true}, run_lane);
    int64_t slowest = 0;
    for (int lane = 0; lane < LANES; lane++)
        slowest = sums->slowest[lane] > slowest ? sums->slowest[lane] : slowest;
    print_message("%d kills, %d inside a launch; the slowest was noticed after %.2f s\n",
                  sums->kills, sums->in_launch, (double)slowest * 1e-9);
    assert_int_equal(sums->kills, KILLS);
    assert_in_range(sums->in_launch, KILLS / 2, KILLS);
    shared_free(sums, sizeof *sums);
    moe_problem_free(&problem);
}

static void run_stopped_job(test_rank *self)
{
    trial *t = (trial *)self->context;
    mw_workspace *workspace = NULL;
    assert_ok(mw_workspace_create(self->group, &workspace));
    moe_call call = moe_call_create(t->problem, workspace, self->rank);
    moe_check_passes(&call);
    if (self->rank == t->victim) {
        t->victim_pid = getpid();
        call.launch.team = (mw_team){run_as_victim, t};
    }
    ranks_meet(self);
    self->group->timeout = 1;
    mw_status status = pass_until_failure(&call);
    assert_true(status == MW_ERROR_TIMEOUT || status == MW_ERROR_PEER);
    /* The first rank that it names, after that of one who passes the news on. */
    const char *relayed = strstr(mw_last_error(), "gave up");
    const char *first = strstr(relayed ? relayed : mw_last_error(), "rank ");
    if (!first || first[strlen("rank ")] != '0' + t->victim)
        fail_msg("rank %d was stopped, but: %s", t->victim, mw_last_error());
    if (++t->survivors_done == RANKS - 1)
        kill(t->victim_pid, SIGKILL);
    moe_call_free(&call);
    mw_workspace_destroy(workspace);
}

static void run_stop(test_rank *lane)
{
    trial *t = shared_allocate(sizeof *t);
    *t = (trial){.problem = campaign.problem,
                 .victim = lane->rank % RANKS,
                 .stops = true,
                 .from = FROM_LAUNCH,
                 .launch = 2 + lane->rank % 2,
                 .fraction = (double)lane->rank / STOPS};
    test_ranks plan = {.ranks = RANKS, .context = t, .killed = 1U << t->victim};
    layout_run(campaign.state, plan, run_stopped_job);
}

static void a_rank_that_stops_in_a_launch_is_named_first(void **state)
{
    layout_require(state);
    moe_problem problem = small_problem();
    campaign.state = state;
    campaign.problem = &problem;
    ranks_run((test_ranks){.ranks = STOPS, .no_group = true}, run_stop);
    moe_problem_free(&problem);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        ON_LAYOUTS(the_bits_do_not_depend_on_the_transport),
        ON_LAYOUT(a_launch_holds_although_ranks_end_abruptly, LAYOUT_UCX, ""),
        ON_TRANSPORTS(a_rank_that_stops_in_a_launch_is_named_first),
        ON_TRANSPORTS(random_kills_end_in_errors_that_name_the_victim),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
