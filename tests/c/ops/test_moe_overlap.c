/* The layer is a megakernel: no barrier stands between its stages, and no task blocks its worker.
 *
 * Rank 1's tokens go to expert 0 and rank 0's to expert 1, both on rank 0, which has one worker.
 * Rank 1 cannot read its rows, let alone send them, until rank 0 is at the end of expert 1. */
#include <unistd.h>

#include "cases.h"
#include "scene.h"
#include "trap.h"

static struct {
    atomic_int local_expert_ended;
    atomic_int rows_were_held;
} * seen;

static int64_t route_by_rank(const moe_case *spec, int64_t token, int64_t slot)
{
    (void)slot;
    return token < spec->tokens[0];
}

static void note_the_end(void)
{
    seen->local_expert_ended = 1;
}

static void hold_rows(void)
{
    seen->rows_were_held = await_counter(&seen->local_expert_ended, 1);
}

typedef struct pass {
    int rows;      /* What the peer holds back. */
    int last_used; /* What an expert's last stage touches. */
    void (*check)(moe_call *call);
} pass;

static void check_overlap(scene *at)
{
    const pass *which = at->context;
    moe_call *call = &at->call;
    call->launch.workers = 1;
    moe_check_passes(call);
    const tensor *rows = &call->ports[which->rows];
    const tensor *last = &call->ports[which->last_used];
    int64_t page = sysconf(_SC_PAGESIZE);
    moe_poison_outputs(call);
    if (at->rank == 0)
        trap_set(last->data + last->bytes - page, page, note_the_end);
    else
        trap_set(rows->data, rows->bytes, hold_rows);
    which->check(call);
}

static void run_overlapped(pass which)
{
    seen = shared_allocate(sizeof *seen);
    moe_case spec = {SIZES(128, 128, 4, 1), ON(2, 9, 7), .route = route_by_rank, .mapped = true};
    scene_run_planned(spec, (test_ranks){.context = &which, .timeout = 120}, check_overlap);
    assert_true(seen->rows_were_held);
    shared_free(seen, sizeof *seen);
}

static void a_local_expert_ends_while_a_peers_rows_are_held_back(void **state)
{
    (void)state;
    run_overlapped((pass){MOE_X, MOE_DOWN, moe_check_forward});
}

/* Does not poison the outputs first, which would spring the trap. */
static void check_backward(moe_call *call)
{
    assert_ok(moe_call_backward(call));
    for (int port = MOE_D_X; port < MOE_PORTS; port++)
        moe_check_port(call, port);
}

static void and_so_do_its_gradients(void **state)
{
    (void)state;
    run_overlapped((pass){MOE_DY, MOE_D_GATE_UP, check_backward});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_local_expert_ends_while_a_peers_rows_are_held_back),
        cmocka_unit_test(and_so_do_its_gradients),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
