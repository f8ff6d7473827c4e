#include <errno.h>
#include <pthread.h>

#include "base/error.h"
#include "base/structs.h"
#include "support/check.h"

static void a_message_can_quote_the_last(void **state)
{
    (void)state;
    mw_fail(MW_ERROR_MEMORY, "%d%% full", 100);
    assert_int_equal(mw_fail(MW_ERROR_PEER, "rank 2: %s", mw_last_error()), MW_ERROR_PEER);
    assert_string_equal(mw_last_error(), "rank 2: 100% full");
}

static void a_long_message_is_cut(void **state)
{
    (void)state;
    mw_fail(MW_ERROR_STATE, "begins%*s", 4 * MW_MESSAGE_BYTES, "");
    assert_int_equal(strlen(mw_last_error()), MW_MESSAGE_BYTES - 1);
    assert_memory_equal(mw_last_error(), "begins", 6);
}

static void *fail_and_keep(void *failure)
{
    mw_failure_keep(failure, mw_fail(MW_ERROR_TIMEOUT, "%s", "a %s from the other thread"));
    return NULL;
}

static void a_failure_crosses_threads_only_when_kept(void **state)
{
    (void)state;
    mw_failure failure = {0};
    mw_fail(MW_ERROR_STATE, "mine");
    assert_int_equal(mw_failure_raise(&failure), MW_OK);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, fail_and_keep, &failure), 0);
    pthread_join(thread, NULL);
    assert_string_equal(mw_last_error(), "mine");
    assert_fails(mw_failure_raise(&failure), MW_ERROR_TIMEOUT, "a %s from the other thread");
}

static void errno_decides_the_status(void **state)
{
    (void)state;
    errno = ENOMEM;
    assert_fails(mw_fail_errno("mapping"), MW_ERROR_MEMORY, "mapping: ");
    errno = ENOENT;
    assert_fails(mw_fail_errno("opening"), MW_ERROR_SYSTEM, "opening: No such file");
}

static void every_status_has_its_own_name(void **state)
{
    (void)state;
    for (mw_status a = MW_OK; a <= MW_ERROR_CANCELLED; a++)
        for (mw_status b = a + 1; b <= MW_ERROR_CANCELLED + 1; b++)
            assert_string_not_equal(mw_status_name(a), mw_status_name(b));
    assert_string_equal(mw_status_name(MW_ERROR_TIMEOUT), "timeout");
    assert_string_equal(mw_status_name((mw_status)-1), "unknown");
}

/* One struct, as two versions of a header declare it. */
typedef struct sized {
    size_t size;
    int64_t value;
} sized;

static void structs_of_the_right_size_are_copied(void **state)
{
    (void)state;
    sized copy = {1, 2}, given = {sizeof given, 7};
    assert_int_equal(mw_struct_read("sized", &given, sizeof copy, &copy), MW_OK);
    assert_int_equal(copy.value, 7);
    assert_int_equal(mw_struct_read("sized", NULL, sizeof copy, &copy), MW_OK);
    assert_int_equal(copy.value, 0);
    assert_int_equal(mw_struct_write("sized", &(sized){0, 8}, sizeof given, &given), MW_OK);
    assert_true(given.size == sizeof given && given.value == 8);
    assert_fails(mw_struct_write("sized", &copy, sizeof copy, NULL), MW_ERROR_ARGUMENT, "null");
}

static void any_other_size_is_refused(void **state)
{
    (void)state;
    const size_t sizes[] = {0, 1, sizeof(size_t), sizeof(sized) + 8, SIZE_MAX};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        sized given = {sizes[i], 7}, ours = {1, 2};
        assert_fails(mw_struct_read("sized", &given, sizeof ours, &ours), MW_ERROR_ARGUMENT,
                     "sizeof(sized)");
        assert_int_equal(ours.value, 0);
        assert_fails(mw_struct_write("sized", &ours, sizeof ours, &given), MW_ERROR_ARGUMENT,
                     "sizeof(sized)");
        assert_int_equal(given.value, 7);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_can_quote_the_last),
        cmocka_unit_test(a_long_message_is_cut),
        cmocka_unit_test(a_failure_crosses_threads_only_when_kept),
        cmocka_unit_test(errno_decides_the_status),
        cmocka_unit_test(every_status_has_its_own_name),
        cmocka_unit_test(structs_of_the_right_size_are_copied),
        cmocka_unit_test(any_other_size_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
