/* The one session of a process, its schedule, and what it builds for a program. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "diagnostics/prepared.h"
#include "support/graphs.h"
#include "support/ranks.h"

static _Atomic int64_t clock_reads;

/* The linker sends the library's calls here. */
int read_clock(clockid_t clock, struct timespec *time) __asm__("__real_clock_gettime");
int count_read(clockid_t clock, struct timespec *time) __asm__("__wrap_clock_gettime");

int count_read(clockid_t clock, struct timespec *time)
{
    clock_reads++;
    return read_clock(clock, time);
}

typedef struct fixture {
    mw_workspace *workspace;
    mw_program *program;
} fixture;

static mw_status write_mode(const mw_task *task)
{
    *(float *)mw_task_operand(task, 0).data = (float)mw_worker_of(task)->launch->image.image->mode;
    return MW_OK;
}

static fixture create(const char *task)
{
    fixture f = {0};
    mw_graph *g = new_graph(1);
    register_task(task, write_mode);
    TENSOR(g, "mode", MW_ROLE_OUTPUT, .rows = 1, .columns = 1);
    STAGE(g, "look", task, ACCESSES(own(1, MW_WRITE)));
    assert_ok(mw_workspace_create(NULL, &f.workspace));
    f.program = program_of(f.workspace, g);
    return f;
}

static void destroy(fixture f)
{
    mw_program_destroy(f.program);
    mw_workspace_destroy(f.workspace);
}

/* Returns the mode of the image that the worker read. */
static int launch(fixture f)
{
    float mode = -1;
    assert_ok(mw_program_run(f.program, SPEC(mw_call, ARGUMENTS({1, {.data = &mode}}),
                                             .options = SPEC(mw_launch_options, .workers = 1))));
    return (int)mode;
}

static void keep_warning(void *context, const char *message)
{
    snprintf(context, MW_MESSAGE_BYTES, "%s", message);
}

/* Nothing can be written there. */
static mw_status start_dumper(char *warning, mw_session **session)
{
    return mw_dumper_start(SPEC(mw_session_options, .on_warning = keep_warning, .context = warning),
                           SPEC(mw_dumper_options, .folder = "/dev/null/dump"), session);
}

static mw_session_stats stats_of(mw_session *session)
{
    mw_session_stats stats = {.size = sizeof stats};
    assert_ok(mw_session_query(session, &stats));
    return stats;
}

static void an_uncaptured_launch_reads_no_clock_and_builds_nothing(void **state)
{
    (void)state;
    fixture f = create("plain");
    mw_session *session = NULL;
    for (int has_session = 0; has_session < 2; has_session++) {
        if (has_session)
            assert_ok(mw_profiler_start(SPEC(mw_session_options, .wait = 1, .active = 1), NULL,
                                        &session));
        clock_reads = 0;
        assert_int_equal(launch(f), MW_MODE_NORMAL);
        assert_int_equal(clock_reads, 0);
        assert_null(f.program->prepared);
    }
    assert_ok(mw_session_step(session));
    launch(f);
    assert_true(clock_reads > 0);
    destroy(f);
    mw_session_destroy(session);
}

static void each_tool_has_its_own_image(void **state)
{
    (void)state;
    fixture f = create("plain");
    char warning[MW_MESSAGE_BYTES];
    mw_image *before = NULL;
    mw_session *session = NULL;
    assert_ok(mw_image_copy(mw_program_image(f.program), &before));
    assert_ok(mw_profiler_start(NULL, NULL, &session));
    assert_int_equal(launch(f), MW_MODE_PROFILE);
    assert_null(f.program->prepared->images[MW_MODE_DUMP]);
    mw_session_destroy(session);
    assert_ok(start_dumper(warning, &session));
    assert_int_equal(launch(f), MW_MODE_DUMP);
    mw_session_destroy(session);
    assert_non_null(strstr(warning, "cannot write to /dev/null/dump"));
    assert_int_equal(launch(f), MW_MODE_NORMAL);
    assert_memory_equal(before, mw_program_image(f.program), (size_t)before->bytes);
    mw_image_destroy(before);
    destroy(f);
}

static void there_is_one_session_and_only_its_owner_ends_it(void **state)
{
    (void)state;
    char warning[MW_MESSAGE_BYTES];
    mw_session *earlier = NULL;
    mw_session *session = NULL;
    mw_session *second = NULL;
    assert_ok(mw_profiler_start(NULL, NULL, &earlier));
    mw_session_stop(earlier);
    assert_ok(mw_profiler_start(NULL, NULL, &session));
    assert_fails(start_dumper(warning, &second), MW_ERROR_STATE, "start a dumper",
                 "a profiler session is active");
    assert_null(second);
    assert_fails(mw_session_step(earlier), MW_ERROR_STATE, "not active");
    mw_session_stop(earlier);
    mw_session_destroy(earlier);
    assert_ptr_equal(mw_session_active(MW_SESSION_ANY), session);
    assert_ptr_equal(mw_session_active(MW_SESSION_PROFILER), session);
    assert_null(mw_session_active(MW_SESSION_DUMPER));

    pid_t child = fork();
    if (!child)
        _exit(mw_session_active(MW_SESSION_ANY) ||
              mw_profiler_export(session, "/dev/null") != MW_ERROR_STATE);
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    mw_session_destroy(session);
    assert_null(mw_session_active(MW_SESSION_ANY));
}

static void bad_options_start_nothing(void **state)
{
    (void)state;
    mw_session *session = NULL;
    assert_fails(mw_profiler_start(SPEC(mw_session_options, .wait = 2), NULL, &session),
                 MW_ERROR_ARGUMENT, "active step");
    assert_fails(mw_profiler_start(NULL, SPEC(mw_profiler_options, .slots = -1), &session),
                 MW_ERROR_ARGUMENT, "slots");
    assert_fails(mw_dumper_start(NULL, NULL, &session), MW_ERROR_ARGUMENT, "folder");
    assert_fails(mw_dumper_start(
                     NULL,
                     SPEC(mw_dumper_options, .folder = "unused", .stages = (const char *[]){NULL}),
                     &session),
                 MW_ERROR_ARGUMENT, "filter is empty");
    assert_fails(mw_profiler_export(NULL, "unused"), MW_ERROR_ARGUMENT, "null");
    assert_null(mw_session_active(MW_SESSION_ANY));
}

static void note_window(void *context, mw_session *session)
{
    char *end = strchr(context, '\0');
    *end = (char)('a' + stats_of(session).launches);
}

static void steps_follow_the_schedule(void **state)
{
    (void)state;
    fixture f = create("plain");
    char story[32] = "";
    mw_session *session = NULL;
    assert_ok(
        mw_profiler_start(SPEC(mw_session_options, .wait = 1, .warmup = 1, .active = 2, .repeat = 2,
                               .skip_first = 2, .on_trace_ready = note_window, .context = story),
                          NULL, &session));
    for (int step = 0; step < 12; step++) {
        story[strlen(story)] = (char)('0' + launch(f));
        assert_ok(mw_session_step(session));
    }
    mw_session_destroy(session);
    assert_string_equal(story, "000111c0111e00");
    destroy(f);
}

static _Atomic int binds;

static mw_status bind_at_third_try(mw_operand *operand)
{
    if (++binds == 1)
        return mw_fail(MW_ERROR_UNSUPPORTED, "not yet");
    operand->columns = binds == 2 ? 2 : 1;
    return MW_OK;
}

static void a_failed_preparation_publishes_nothing_and_is_retried(void **state)
{
    (void)state;
    fixture f = create("shy.task");
    char warning[MW_MESSAGE_BYTES] = "";
    mw_session *session = NULL;
    assert_ok(mw_adapter_register(SPEC(mw_adapter, .prefix = "shy.", .bind = bind_at_third_try)));
    assert_ok(mw_profiler_start(
        SPEC(mw_session_options, .on_warning = keep_warning, .context = warning), NULL, &session));
    const char *const faults[] = {"stage \"look\" failed: not yet", "more columns"};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        assert_int_equal(launch(f), MW_MODE_NORMAL);
        assert_non_null(strstr(warning, faults[i]));
        assert_null(f.program->prepared);
    }
    int32_t *queue = (int32_t *)((char *)f.program->image + f.program->image->queue.offset);
    *queue = 1;
    assert_fails(mw_prepare(f.program, MW_MODE_PROFILE), MW_ERROR_ARGUMENT, "queued exactly once");
    *queue = 0;
    assert_int_equal(launch(f), MW_MODE_PROFILE);
    assert_int_equal(launch(f), MW_MODE_PROFILE);
    assert_int_equal(binds, 3);
    mw_session_destroy(session);
    destroy(f);
}

static atomic_int launches;
static atomic_bool stopping;

static mw_status count_bind(mw_operand *operand)
{
    (void)operand;
    binds++;
    return MW_OK;
}

static void *launch_until_stopped(void *argument)
{
    for (; !stopping; launches++)
        launch(*(const fixture *)argument);
    return NULL;
}

static void threads_body(test_rank *self)
{
    (void)self;
    fixture fixtures[] = {create("busy.task"), create("busy.task")};
    pthread_t threads[3];
    char warning[MW_MESSAGE_BYTES];
    binds = 0;
    assert_ok(mw_adapter_register(SPEC(mw_adapter, .prefix = "busy.", .bind = count_bind)));
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, launch_until_stopped, fixtures + i % 2),
                         0);
    for (int round = 0; round < 12; round++) {
        mw_session *session = NULL;
        assert_ok(round % 2
                      ? start_dumper(warning, &session)
                      : mw_profiler_start(SPEC(mw_session_options, .active = 1,
                                               .on_warning = keep_warning, .context = warning),
                                          SPEC(mw_profiler_options, .max_records = 64), &session));
        assert_true(await_counter(&launches, launches + 8));
        launch(fixtures[round / 2 % 2]);
        assert_ok(mw_session_step(session));
        if (round % 2 == 0)
            assert_ok(mw_profiler_export(session, "/dev/null"));
        mw_session_destroy(session);
    }
    stopping = true;
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(binds, 2);
    destroy(fixtures[0]);
    destroy(fixtures[1]);
}

static void sessions_come_and_go_while_threads_launch(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 1, .no_group = true}, threads_body);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_uncaptured_launch_reads_no_clock_and_builds_nothing),
        cmocka_unit_test(each_tool_has_its_own_image),
        cmocka_unit_test(there_is_one_session_and_only_its_owner_ends_it),
        cmocka_unit_test(bad_options_start_nothing),
        cmocka_unit_test(steps_follow_the_schedule),
        cmocka_unit_test(a_failed_preparation_publishes_nothing_and_is_retried),
        cmocka_unit_test(sessions_come_and_go_while_threads_launch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
