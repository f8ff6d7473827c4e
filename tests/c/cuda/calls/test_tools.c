/* The profiler and the dumper see of a kernel what they see of the CPU's workers. */
#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "passes.h"
#include "support/graphs.h"

/* The caller frees the text. */
static char *read_file(const char *path)
{
    FILE *file = fopen(path, "r");
    char *text = NULL;
    assert_non_null(file);
    assert_true(getdelim(&text, &(size_t){0}, '\0', file) > 0);
    fclose(file);
    return text;
}

static int count_in(const char *text, const char *part)
{
    int count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

/* Of the numbers that follow `key`. */
static double sum_in(const char *text, const char *key)
{
    double sum = 0;
    for (; (text = strstr(text, key)); text++)
        sum += strtod(text + strlen(key), NULL);
    return sum;
}

static moe_call call_on_cpu(const scene *at)
{
    mw_workspace *workspace = NULL;
    assert_ok(mw_workspace_create(at->self->group, &workspace));
    moe_call call = moe_call_create(at->call.problem, workspace, at->rank);
    moe_check_passes(&call);
    return call;
}

static void free_call(moe_call *call)
{
    moe_call_free(call);
    mw_workspace_destroy(call->workspace);
}

static char *finish_trace(const scene *at, mw_session *session)
{
    const char *path = at->rank ? "1.json" : "0.json";
    mw_session_stop(session);
    assert_ok(mw_profiler_export(session, path));
    mw_session_destroy(session);
    return read_file(path);
}

static void ignore_warning(void *context, const char *message)
{
    (void)context, (void)message;
}

static char *trace(const scene *at, moe_call *call, int64_t slots)
{
    mw_session *session = NULL;
    assert_ok(mw_profiler_start(SPEC(mw_session_options, .on_warning = ignore_warning),
                                SPEC(mw_profiler_options, .slots = slots), &session));
    moe_check_passes(call);
    return finish_trace(at, session);
}

/* Each event is a line. All slices lie within their launch, which comes before them. */
static void check_times(char *text)
{
    double began = 0;
    double ended = 0;
    for (char *rest = NULL, *line = strtok_r(text, "\n", &rest); line;
         line = strtok_r(NULL, "\n", &rest)) {
        if (!strstr(line, "\"dur\":"))
            continue;
        double from = sum_in(line, "\"ts\":");
        double to = from + sum_in(line, "\"dur\":");
        if (strstr(line, "\"outcome\":")) {
            began = from;
            ended = to;
        }
        if (from < began || to < from || to > ended + 0.01)
            fail_msg("outside its launch, from %f to %f: %s", began, ended, line);
    }
    assert_true(ended > began);
}

static void check_trace(scene *at)
{
    moe_call model = call_on_cpu(at);
    char *wanted = trace(at, &model, 0);
    char *got = trace(at, &at->call, 0);
    const char *const counted[] = {"\"outcome\":\"done\"", "\"name\":\"worker ", "\"ph\":\"s\"",
                                   "\"ph\":\"f\"", "\"dropped\":0"};
    for (size_t i = 0; i < COUNT_OF(counted); i++)
        assert_int_equal(count_in(got, counted[i]), count_in(wanted, counted[i]));
    assert_int_equal(count_in(got, "\"outcome\":\"done\""), 2);
    assert_int_equal(count_in(got, "\"device\":\"cuda:"), 3);
    assert_true(sum_in(got, "\"flops\":") > 0);
    assert_int_equal(sum_in(got, "\"flops\":"), sum_in(wanted, "\"flops\":"));
    assert_int_equal(sum_in(got, "\"bytes\":"), scene_stats(at).sent_bytes);
    check_times(got);
    free(got);

    got = trace(at, &at->call, 1);
    assert_true(sum_in(got, "\"dropped\":") > 0);
    free(got);
    free(wanted);
    free_call(&model);
}

static void a_trace_has_the_cpus_work_and_transfers(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_trace);
}

static void check_failed_launch(scene *at)
{
    mw_session *session = NULL;
    assert_ok(mw_profiler_start(NULL, NULL, &session));
    tensor_set(&at->call.ports[MOE_IDS], 0, 77);
    assert_fails(moe_call_forward(&at->call), MW_ERROR_ARGUMENT, "77");
    tensor_set(&at->call.ports[MOE_IDS], 0, at->call.values[MOE_IDS][0]);
    moe_check_forward(&at->call);
    char *got = finish_trace(at, session);
    assert_int_equal(count_in(got, "\"outcome\":\"failed\""), 1);
    assert_int_equal(count_in(got, "\"outcome\":\"done\""), 1);
    check_times(got);
    free(got);
}

static void a_trace_shows_a_failed_launch(void **state)
{
    (void)state;
    on_one_and_two_ranks(check_failed_launch);
}

/* A GPU has stages of its own, so its tasks have other numbers. */
static char *without_tasks(char *summary)
{
    char *to = summary;
    int commas = 0;
    for (const char *at = summary; *at; at++) {
        commas = *at == '\n' ? 0 : commas + (*at == ',');
        if (commas != 10 || *at == ',')
            *to++ = *at;
    }
    *to = 0;
    return summary;
}

/* Returns the summary. */
static char *dump(moe_call *call, mw_dump_level level, int64_t max_tensor_bytes)
{
    mw_session *session = NULL;
    assert_ok(mw_dumper_start(NULL,
                              SPEC(mw_dumper_options, .folder = "dump", .level = level,
                                   .max_tensor_bytes = max_tensor_bytes),
                              &session));
    moe_check_passes(call);
    mw_session_stop(session);
    const char *manifest = mw_dumper_manifest(session);
    assert_non_null(manifest);
    char *text = read_file(manifest);
    assert_int_equal(count_in(text, "\"cuda:"), mw_workspace_device(call->workspace) < 0 ? 0 : 3);
    free(text);
    char path[4096];
    snprintf(path, sizeof path, "%.*s/summary.csv", (int)(strrchr(manifest, '/') - manifest),
             manifest);
    mw_session_destroy(session);
    return without_tasks(read_file(path));
}

static bool have_same_numbers(char *ours, char *theirs)
{
    for (int field = 0; field < 4; field++) {
        double wanted = strtod(ours + 1, &ours);
        if (!(fabs(strtod(theirs + 1, &theirs) - wanted) <= 1e-4 * (1 + fabs(wanted))))
            return false;
    }
    return true;
}

/* A row ends in its minimum, maximum and mean and three more fields. Rows may share the rest. */
static void check_row(char *row, char *summary)
{
    size_t length = strlen(row);
    for (int commas = 0; commas < 6;)
        commas += row[--length] == ',';
    for (char *at = summary; (at = memmem(at, strlen(at), row, length + 1)); at++)
        if (have_same_numbers(row + length, at + length))
            return;
    fail_msg("the GPU's dump lacks %s", row);
}

/* The CPU sums more tokens in a tile, and some of its auxiliary tensors share memory. */
static bool is_cpus_own_tile(const char *row)
{
    return strstr(row, "\"combine\"") || strcmp(row + strlen(row) - 4, ",1,0") == 0;
}

static void check_dump(scene *at)
{
    moe_call model = call_on_cpu(at);
    for (int level = MW_DUMP_KERNEL; level <= MW_DUMP_TASK; level++) {
        /* The small limit leaves only statistics. */
        int64_t limit = level == MW_DUMP_TASK ? 1 : 0;
        char *wanted = dump(&model, (mw_dump_level)level, limit);
        char *got = dump(&at->call, (mw_dump_level)level, limit);
        int compared = 0;
        for (char *rest = NULL, *row = strtok_r(wanted, "\n", &rest); row;
             row = strtok_r(NULL, "\n", &rest)) {
            if (!strstr(row, ",float32,") || (level == MW_DUMP_TASK && is_cpus_own_tile(row)))
                continue;
            check_row(row, got);
            compared++;
        }
        assert_true(compared > 20);
        free(wanted);
        free(got);
    }
    free_call(&model);
}

static void a_dump_has_the_cpus_values(void **state)
{
    (void)state;
    /* An expert has so few rows that they make one tile on either side. */
    for (int ranks = 1; ranks <= 2; ranks++)
        scene_run((moe_case){SMALL, ON(ranks, 4, 3)}, check_dump);
}

static void check_one_rank_alone(scene *at)
{
    if (at->rank == 0) {
        free(dump(&at->call, MW_DUMP_KERNEL, 0));
        moe_check_passes(&at->call);
    } else {
        moe_check_passes(&at->call);
        free(trace(at, &at->call, 0));
    }
}

static void a_tool_need_not_be_on_all_ranks(void **state)
{
    (void)state;
    scene_run((moe_case){SMALL, ON(2, 8, 7)}, check_one_rank_alone);
}

static void count_warning(void *context, const char *message)
{
    *(int *)context += strstr(message, "CUDA_LAUNCH_BLOCKING") != NULL;
}

static void check_blocking(scene *at)
{
    int warnings = 0;
    mw_session *session = NULL;
    assert_ok(
        mw_dumper_start(SPEC(mw_session_options, .on_warning = count_warning, .context = &warnings),
                        SPEC(mw_dumper_options, .folder = "dump"), &session));
    moe_check_passes(&at->call);
    mw_session_destroy(session);
    assert_int_equal(warnings, 1);
    char *got = trace(at, &at->call, 0);
    check_times(got);
    free(got);
}

static void blocking_launches_are_profiled_but_not_dumped(void **state)
{
    (void)state;
    setenv("CUDA_LAUNCH_BLOCKING", "1", 1);
    scene_run((moe_case){SMALL}, check_blocking);
    unsetenv("CUDA_LAUNCH_BLOCKING");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trace_has_the_cpus_work_and_transfers),
        cmocka_unit_test(a_trace_shows_a_failed_launch),
        cmocka_unit_test(a_dump_has_the_cpus_values),
        cmocka_unit_test(a_tool_need_not_be_on_all_ranks),
        cmocka_unit_test(blocking_launches_are_profiled_but_not_dumped),
    };
    char folder[] = "/tmp/megaweave-tools-XXXXXX";
    if (!mkdtemp(folder) || chdir(folder) != 0)
        return EXIT_FAILURE;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return failures;
}
