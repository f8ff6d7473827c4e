/* Random graphs, under shuffled schedules, against their stages run one after another. */
#include <stdio.h>

#include "support/graphs.h"
#include "support/random.h"

enum {
    TENSORS = 5,
    ROWS = 21,
    COLUMNS = 6,
    OPERANDS = 3,
    GRAPHS = 120
};

typedef uint64_t contents[TENSORS][ROWS][COLUMNS];

static uint64_t mix(uint64_t hash, uint64_t value)
{
    return (hash ^ value ^ hash >> 29) * 0x9e3779b97f4a7c15U + 1;
}

/* What it writes depends on every element that it may read, so any wrong order shows. */
static mw_status stir(const mw_task *task)
{
    uint64_t hash = *(const uint64_t *)task->params;
    for (int i = OPERANDS - 1; i >= 0; i--) {
        mw_view view = mw_task_operand(task, i);
        for (int64_t at = 0; at < view.rows * view.columns; at++) {
            uint64_t *value =
                (uint64_t *)view.data + at / view.columns * view.stride + at % view.columns;
            hash = mix(hash, *value);
            if (i == 0)
                *value = hash;
        }
    }
    return MW_OK;
}

static mw_graph *random_graph(uint64_t seed, bool is_serial)
{
    mw_graph *g = new_graph(1);
    int64_t parts[TENSORS];
    char name[32];
    for (int t = 0; t < TENSORS; t++) {
        snprintf(name, sizeof name, "tensor %d", t);
        parts[t] = (int64_t)1 << random_below(&seed, 5);
        TENSOR(g, name, MW_ROLE_OUTPUT, MW_INT64, .rows = ROWS, .columns = COLUMNS,
               .parts = parts[t], .grain = 1 + random_below(&seed, 3));
    }
    int stages = TENSORS + (int)random_below(&seed, 20);
    for (int s = 0; s < stages; s++) {
        int written = s < TENSORS ? s : (int)random_below(&seed, TENSORS);
        mw_access accesses[OPERANDS] = {tiled(1 + written, MW_UPDATE, random_below(&seed, 4))};
        for (int i = 1; i < OPERANDS; i++) {
            int read = (int)random_below(&seed, TENSORS);
            if (read != written && read < s)
                accesses[i] = (random_below(&seed, 4) ? own : all)(1 + read, MW_READ);
        }
        snprintf(name, sizeof name, "stage %d", s);
        int64_t groups = parts[written] >> random_below(&seed, 3);
        mw_stage stage = STAGE(g, name, "stir", (mw_task_class)random_below(&seed, 3), &seed,
                               sizeof seed, accesses, OPERANDS, groups);
        if (is_serial && stage > 1)
            mw_graph_order(g, stage - 1, stage);
    }
    return g;
}

static void run(mw_program *program, mw_launch_options options, contents values)
{
    mw_argument arguments[TENSORS];
    memset(values, 0, sizeof(contents));
    for (int t = 0; t < TENSORS; t++)
        arguments[t] = (mw_argument){1 + t, {.data = values[t], .dtype = MW_INT64}};
    options.size = sizeof options;
    assert_ok(mw_program_run(program, SPEC(mw_call, arguments, TENSORS, &options)));
}

static void any_schedule_gives_the_serial_result(void **state)
{
    (void)state;
    mw_workspace *workspace = NULL;
    assert_ok(mw_workspace_create(NULL, &workspace));
    register_task("stir", stir);
    for (uint64_t seed = 1; seed <= GRAPHS; seed++) {
        contents serial;
        contents shuffled;
        mw_program *in_order = program_of(workspace, random_graph(seed, true));
        mw_program *program = program_of(workspace, random_graph(seed, false));
        run(in_order, (mw_launch_options){.workers = 1}, serial);
        assert_int_not_equal(serial[TENSORS - 1][ROWS - 1][COLUMNS - 1], 0);
        for (unsigned shuffle = 0; shuffle < 8; shuffle++) {
            run(program,
                (mw_launch_options){.workers = shuffle % 2 ? 1 : 2 + (int)shuffle,
                                    .checked = shuffle == 2,
                                    .shuffle = shuffle},
                shuffled);
            assert_memory_equal(serial, shuffled, sizeof serial);
        }
        mw_program_destroy(in_order);
        mw_program_destroy(program);
    }
    mw_workspace_destroy(workspace);
}

static int64_t order[64];
static int finished;

static mw_status note_turn(const mw_task *task)
{
    order[finished++] = task->group;
    return MW_OK;
}

static void a_seed_really_shuffles(void **state)
{
    (void)state;
    mw_workspace *workspace = NULL;
    assert_ok(mw_workspace_create(NULL, &workspace));
    register_task("note turn", note_turn);
    mw_graph *g = new_graph(1);
    STAGE(g, "turns", "note turn", .groups = COUNT_OF(order));
    mw_program *program = program_of(workspace, g);
    for (unsigned shuffle = 0; shuffle < 2; shuffle++) {
        finished = 0;
        assert_ok(mw_program_run(
            program,
            SPEC(mw_call, .options = SPEC(mw_launch_options, .workers = 1, .shuffle = shuffle))));
        int in_place = 0;
        for (int i = 0; i < finished; i++)
            in_place += order[i] == i;
        assert_int_equal(finished, COUNT_OF(order));
        assert_true(shuffle ? in_place < 16 : in_place == finished);
    }
    mw_program_destroy(program);
    mw_workspace_destroy(workspace);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_schedule_gives_the_serial_result),
                                       cmocka_unit_test(a_seed_really_shuffles)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
