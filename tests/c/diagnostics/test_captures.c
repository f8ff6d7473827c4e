/* Traces and dumps of a user's graph, which has no adapter, written from C alone. */
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/graphs.h"
#include "support/ranks.h"

#define ODD_NAME "=\"a\\b\",\n\xff\xc3\xa9"

enum {
    ROWS = 6,
    COLUMNS = 4,
    IN = 1,
    OUT,
    FILE_BYTES = 1 << 16
};

/* out = the sum over ranks of (2 in)^2, where the square overwrites the double. */
static mw_program *create(const test_rank *self, mw_workspace **workspace)
{
    mw_graph *g = new_graph(self->ranks);
    TENSOR(g, "in", MW_ROLE_INPUT, .columns = COLUMNS, .parts = 2);
    TENSOR(g, "out", MW_ROLE_OUTPUT, .columns = COLUMNS, .like = IN);
    mw_tensor t =
        mw_graph_elementwise(g, SPEC(mw_elementwise_spec, .name = "double", MW_ADD, IN, IN));
    mw_graph_elementwise(g, SPEC(mw_elementwise_spec, .name = ODD_NAME, MW_MULTIPLY, t, t, t));
    mw_graph_reduce(g, "sum", mw_graph_put(g, "all", t), OUT);
    assert_ok(mw_workspace_create(self->group, workspace));
    return program_of(*workspace, g);
}

static void launch_and_check(const test_rank *self)
{
    mw_workspace *workspace = NULL;
    mw_program *program = create(self, &workspace);
    float in[ROWS * COLUMNS];
    float out[ROWS * COLUMNS];
    for (int i = 0; i < ROWS * COLUMNS; i++)
        in[i] = (float)i;
    assert_ok(mw_program_run(
        program, SPEC(mw_call, ARGUMENTS({IN, {.data = in, .rows = ROWS}}, {OUT, {.data = out}}),
                      .options = SPEC(mw_launch_options, .workers = 3))));
    for (int i = 0; i < ROWS * COLUMNS; i++)
        assert_int_equal((int)out[i], self->ranks * 4 * i * i);
    mw_program_destroy(program);
    mw_workspace_destroy(workspace);
}

/* How often the file holds `text`. */
static int count_in(const char *path, const char *text)
{
    static char contents[FILE_BYTES];
    FILE *file = fopen(path, "r");
    assert_non_null(file);
    size_t bytes = fread(contents, 1, sizeof contents - 1, file);
    assert_true(feof(file));
    fclose(file);
    contents[bytes] = '\0';
    int count = 0;
    for (const char *at = contents; (at = strstr(at, text)); at++)
        count++;
    return count;
}

static void profile_body(test_rank *self)
{
    mw_session *session = NULL;
    assert_ok(mw_profiler_start(NULL, NULL, &session));
    launch_and_check(self);
    mw_session_stop(session);
    const char *path = self->rank ? "traces/1.json" : "traces/0.json";
    assert_ok(mw_profiler_export(session, path));
    mw_session_destroy(session);
    assert_int_equal(count_in(path, self->rank ? "megaweave rank 1" : "megaweave rank 0"), 1);
    assert_int_equal(count_in(path, "\"name\":\"worker "), 3);
    assert_int_equal(count_in(path, "\"name\":\"=\\\"a\\\\b\\\",\\u000a\xef\xbf\xbd\xc3\xa9\""), 2);
    /* An arrow each way for the headers, and for each of the two parts. */
    assert_int_equal(count_in(path, "\"ph\":\"s\""), 3);
    assert_int_equal(count_in(path, "\"ph\":\"f\""), 3);
}

static void a_trace_outlives_its_program(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 2}, profile_body);
}

static void ambient_body(test_rank *self)
{
    setenv("MEGAWEAVE_PROFILE", self->context, 1);
    launch_and_check(self);
}

static void the_variable_profiles_an_unchanged_program(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 2, .context = "a.b/t.json"}, ambient_body);
    ranks_run((test_ranks){.ranks = 1, .context = "a.b/t.json"}, ambient_body);
    ranks_run((test_ranks){.ranks = 1, .context = "a.b/t.json/unwritable"}, ambient_body);
    assert_int_equal(count_in("a.b/t.rank0.json", "\"rank\":0,\"ranks\":2"), 1);
    assert_int_equal(count_in("a.b/t.rank1.json", "\"rank\":1,\"ranks\":2"), 1);
    assert_int_equal(count_in("a.b/t.json", "\"rank\":0,\"ranks\":1"), 1);
}

static void dump_body(test_rank *self)
{
    for (int level = MW_DUMP_KERNEL; level <= MW_DUMP_TASK; level++) {
        mw_session *session = NULL;
        assert_ok(mw_dumper_start(
            NULL, SPEC(mw_dumper_options, .folder = "dump", .level = (mw_dump_level)level),
            &session));
        launch_and_check(self);
        mw_session_stop(session);
        char path[64];
        snprintf(path, sizeof path, "dump/rank%d-window%d/manifest.json", self->rank, level);
        assert_non_null(strstr(mw_dumper_manifest(session), path));
        mw_session_destroy(session);
    }
}

static void a_dump_keeps_what_a_later_stage_overwrites(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 2}, dump_body);
    const char *const rows[] = {
        ",,\"in\",\"input\",\"part 1\",,,float32,3,4,12,23,17.5,0,0,1\n",
        ",\"double\",\"double\",\"output\",\"part 1\",,,float32,3,4,24,46,35,0,0,1\n",
        ",\"'=\"\"a\\b\"\",\n\xef\xbf\xbd\xc3\xa9\",\"double\",\"output\",\"part 1\",",
        ",\"double\",\"output\",\"part 1\",,,float32,3,4,576,2116,",
        ",\"await all\",\"all\",\"output\",,,,float32,12,4,0,2116,",
        ",\"sum\",\"out\",\"output\",\"part 1\",,,float32,3,4,1152,4232,",
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        assert_int_equal(count_in("dump/rank1-window0/summary.csv", rows[i]), 1);
    /* One task writes this tile, and the next reads it. */
    assert_true(count_in("dump/rank1-window1/summary.csv", ",float32,3,4,24,46,35,0,") >= 2);
}

static void count_warning(void *context, const char *message)
{
    *(int *)context += strstr(message, "File too large") != NULL;
}

/* A limit on the size of files stands in for a full disk, on rank 0 alone. */
static void full_disk_body(test_rank *self)
{
    int warnings = 0;
    mw_session *session = NULL;
    struct rlimit before;
    assert_ok(mw_dumper_start(
        SPEC(mw_session_options, .on_warning = count_warning, .context = &warnings),
        SPEC(mw_dumper_options, .folder = self->rank ? "roomy" : "full"), &session));
    /* Shared memory counts as a file, so it must be allocated first. */
    mw_workspace *workspace = NULL;
    mw_program *program = create(self, &workspace);
    float data[2][COLUMNS] = {{1}};
    const mw_call *call =
        SPEC(mw_call, ARGUMENTS({IN, {.data = data[0], .rows = 1}}, {OUT, {.data = data[1]}}));
    assert_ok(mw_program_reserve(program, call));
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &before);
    if (!self->rank)
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, before.rlim_max});
    mw_status status = mw_program_run(program, call);
    mw_session_stop(session);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_ok(status);
    assert_int_equal((int)data[1][0], 8);
    assert_int_equal(warnings, self->rank ? 0 : 2);
    assert_int_equal(mw_dumper_manifest(session) != NULL, self->rank);
    mw_session_destroy(session);
    mw_program_destroy(program);
    mw_workspace_destroy(workspace);
}

static void a_full_disk_costs_only_that_ranks_capture(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 2}, full_disk_body);
    assert_int_equal(rmdir("full"), 0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trace_outlives_its_program),
        cmocka_unit_test(the_variable_profiles_an_unchanged_program),
        cmocka_unit_test(a_dump_keeps_what_a_later_stage_overwrites),
        cmocka_unit_test(a_full_disk_costs_only_that_ranks_capture),
    };
    char folder[] = "/tmp/megaweave-captures-XXXXXX";
    if (!mkdtemp(folder) || chdir(folder) != 0)
        return EXIT_FAILURE;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return failures;
}
