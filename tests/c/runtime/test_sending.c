/* Users' programs on several ranks. */
#include "support/graphs.h"
#include "support/ranks.h"

enum {
    ROWS = 13,
    COLUMNS = 5,
    IN = 1,
    OUT
};

static mw_graph *all_reduce(int ranks, int64_t parts, const char *check)
{
    mw_graph *g = new_graph(ranks);
    TENSOR(g, "in", MW_ROLE_INPUT, .columns = COLUMNS, .parts = parts, .grain = 2);
    TENSOR(g, "out", MW_ROLE_OUTPUT, .columns = COLUMNS, .like = IN);
    mw_graph_reduce(g, "sum", mw_graph_put(g, "all", IN), OUT);
    if (check)
        STAGE(g, "check", check, ACCESSES(own(OUT, MW_READ)));
    return g;
}

/* Rank r puts in (r + 1) times a pattern, from rows with gaps on odd calls. */
static mw_status sum(mw_program *program, const test_rank *self, int64_t rows, int call)
{
    float in[ROWS * (COLUMNS + 1)];
    float out[ROWS * COLUMNS];
    int64_t stride = COLUMNS + call % 2;
    for (int64_t i = 0; i < rows * COLUMNS; i++)
        in[i / COLUMNS * stride + i % COLUMNS] = (float)((self->rank + 1) * (i + call));
    mw_status status = mw_program_run(
        program,
        SPEC(mw_call,
             ARGUMENTS({IN, {.data = in, .rows = rows, .stride = stride}}, {OUT, {.data = out}}),
             .options = SPEC(mw_launch_options, .workers = 1 + call % 3, .checked = 1,
                             .shuffle = (unsigned)call)));
    for (int64_t i = 0; i < rows * COLUMNS && status == MW_OK; i++)
        assert_int_equal((int64_t)out[i], (i + call) * self->ranks * (self->ranks + 1) / 2);
    return status;
}

static void with_program(test_rank *self, mw_graph *graph,
                         void (*body)(mw_program *, const test_rank *))
{
    mw_workspace *workspace = NULL;
    assert_ok(mw_workspace_create(self->group, &workspace));
    mw_program *program = program_of(workspace, graph);
    body(program, self);
    mw_program_destroy(program);
    mw_workspace_destroy(workspace);
}

static void sum_many(mw_program *program, const test_rank *self)
{
    for (int call = 0; call < 30; call++)
        assert_ok(sum(program, self, call * 5 % (ROWS + 1), call));
    if (self->ranks > 1)
        assert_fails(sum(program, self, 1 + self->rank, 0), MW_ERROR_MISMATCH, "other shapes");
    assert_ok(sum(program, self, ROWS, 0));
}

static void sums_body(test_rank *self)
{
    with_program(self, all_reduce(self->ranks, 4, NULL), sum_many);
    with_program(self, all_reduce(self->ranks, 0, NULL), sum_many);
}

static void parts_are_summed_over_ranks(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 3; ranks++)
        ranks_run((test_ranks){.ranks = ranks}, sums_body);
}

static void expect_mismatch(mw_program *program, const test_rank *self)
{
    assert_fails(sum(program, self, ROWS, 0), MW_ERROR_MISMATCH, "rank 0", "rank 1",
                 "thresholds cannot be reached");
}

static void differing_body(test_rank *self)
{
    with_program(self, all_reduce(2, 2 + self->rank, NULL), expect_mismatch);
    with_program(self, all_reduce(2, 2, NULL), sum_many);
}

static void graphs_that_differ_do_not_start(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 2}, differing_body);
}

static void crossed_body(test_rank *self)
{
    mw_workspace *workspaces[2];
    mw_program *programs[2];
    for (int i = 0; i < 2; i++) {
        assert_ok(mw_workspace_create(self->group, &workspaces[i]));
        programs[i] = program_of(workspaces[i], all_reduce(2, 2, NULL));
        assert_ok(sum(programs[i], self, ROWS, 0));
    }
    assert_fails(sum(programs[self->rank], self, ROWS, 0), MW_ERROR_MISMATCH, "another workspace");
    for (int i = 0; i < 2; i++) {
        assert_ok(sum(programs[i], self, ROWS, 0));
        mw_program_destroy(programs[i]);
        mw_workspace_destroy(workspaces[i]);
    }
}

static void twin_workspaces_are_told_apart(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 2}, crossed_body);
}

static mw_status fail_on_rank_1(const mw_task *task)
{
    return task->rank == 1 ? mw_fail(MW_ERROR_UNSUPPORTED, "my own reason") : MW_OK;
}

/* Rank 0 may need nothing more of rank 1 in the first call, and then hears of it in the second. */
static void expect_failure(mw_program *program, const test_rank *self)
{
    mw_status status = sum(program, self, ROWS, 0);
    if (status == MW_OK)
        status = sum(program, self, ROWS, 0);
    assert_fails(status, self->rank ? MW_ERROR_UNSUPPORTED : MW_ERROR_PEER, "my own reason",
                 self->rank ? "" : "rank 1");
}

static void failing_body(test_rank *self)
{
    register_task("fail on rank 1", fail_on_rank_1);
    with_program(self, all_reduce(2, 2, "fail on rank 1"), expect_failure);
}

static void a_failing_task_is_named_on_other_ranks(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 2}, failing_body);
}

static mw_status put_badly(const mw_task *task)
{
    char *inbox = task->views[2].data;
    float value = 0;
    assert_fails(mw_task_put(task, 1, inbox, &value, 4, 0, 0), MW_ERROR_ARGUMENT, "not declare");
    assert_fails(mw_task_put(task, 2, inbox, &value, 4, 2, 0), MW_ERROR_ARGUMENT, "rank 2 of 2");
    assert_fails(mw_task_put(task, 2, inbox + 1, &value, 4, 0, 0), MW_ERROR_ARGUMENT, "outside");
    assert_fails(mw_task_put(task, 2, &value, &value, 4, 0, 0), MW_ERROR_ARGUMENT, "outside");
    return mw_task_put(task, 2, inbox, &value, 4, 1 - task->rank, 2);
}

/* Each rank signals 2, and rank 0 waits for 3. */
static void expect_timeout(mw_program *program, const test_rank *self)
{
    int64_t due[] = {self->rank ? 2 : 0, self->rank ? 0 : 3};
    mw_status status =
        mw_program_run(program, SPEC(mw_call, ARGUMENTS({1, {.data = due, .dtype = MW_INT64}})));
    if (self->rank == 0)
        assert_fails(status, MW_ERROR_TIMEOUT, "task 0 of stage \"await inbox\"", "rank 1",
                     "count of 3 and saw 2");
    ranks_meet(self);
}

static void counting_body(test_rank *self)
{
    register_task("put badly", put_badly);
    mw_graph *g = new_graph(2);
    mw_tensor due = TENSOR(g, "due", MW_ROLE_INPUT, MW_INT64, .rows = 1, .columns = 2);
    mw_tensor inbox =
        TENSOR(g, "inbox", .rows = 1, .columns = 1, .parts = 1, .symmetric = 1, .expected = due);
    STAGE(g, "send", "put badly", ACCESSES(own(inbox, MW_SEND)));
    with_program(self, g, expect_timeout);
}

static void puts_are_checked_and_a_wait_says_what_it_lacked(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 2, .timeout = 2}, counting_body);
}

static mw_status ask_for_room(const mw_task *task)
{
    mw_task_has_room(task, 1, *(const int64_t *)task->params);
    return MW_OK;
}

static mw_graph *growing(int64_t rows, bool agrees)
{
    register_task("ask for room", ask_for_room);
    mw_graph *g = new_graph(2);
    mw_tensor grown = TENSOR(g, "grown", .columns = 1, .capacity = "rows");
    mw_tensor headers = agrees ? mw_graph_agree(g, 0) : 0;
    STAGE(g, "ask", "ask for room", .params = &rows, sizeof rows,
          ACCESSES(all(grown, MW_WRITE), all(headers, MW_READ)), .groups = 1);
    return g;
}

static void expect_success(mw_program *program, const test_rank *self)
{
    (void)self;
    assert_ok(mw_program_run(program, NULL));
}

/* Rank 0 alone launches again, and meets the next call of rank 1. */
static void expect_other_capacity(mw_program *program, const test_rank *self)
{
    if (self->rank)
        assert_ok(mw_program_run(program, NULL));
    assert_fails(mw_program_run(program, NULL), MW_ERROR_MISMATCH, "capacities");
}

static void expect_need_of_headers(mw_program *program, const test_rank *self)
{
    (void)self;
    assert_int_not_equal(mw_program_run(program, NULL), MW_OK);
    assert_non_null(strstr(mw_last_error(), "mw_graph_agree"));
}

static void growing_body(test_rank *self)
{
    with_program(self, growing(8, true), expect_success);
    with_program(self, growing(self->rank ? 0 : 8, true), expect_other_capacity);
    ranks_meet(self);
    with_program(self, growing(8, false), expect_need_of_headers);
}

static void ranks_grow_in_step_or_fail(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 2, .timeout = 5}, growing_body);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parts_are_summed_over_ranks),
        cmocka_unit_test(graphs_that_differ_do_not_start),
        cmocka_unit_test(twin_workspaces_are_told_apart),
        cmocka_unit_test(a_failing_task_is_named_on_other_ranks),
        cmocka_unit_test(puts_are_checked_and_a_wait_says_what_it_lacked),
        cmocka_unit_test(ranks_grow_in_step_or_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
