#include <sys/sysinfo.h>

#include "base/machine.h"
#include "base/pages.h"
#include "base/sizes.h"
#include "support/check.h"

static void overflow_sticks(void **state)
{
    (void)state;
    int64_t large = INT64_C(1) << 32;
    assert_int_equal(mw_times(large, large >> 2), INT64_C(1) << 62);
    assert_int_equal(mw_times(large, large >> 1), MW_TOO_LARGE);
    assert_int_equal(mw_plus(mw_times(mw_times(large, large), 3), 1), MW_TOO_LARGE);
    assert_int_equal(mw_round_up(MW_TOO_LARGE, 64), MW_TOO_LARGE);
    assert_int_equal(mw_round_up(MW_TOO_LARGE - 1, 64), MW_TOO_LARGE);
}

static void sizes_round_up(void **state)
{
    (void)state;
    assert_int_equal(mw_round_up(0, 64), 0);
    assert_int_equal(mw_round_up(64, 64), 64);
    assert_int_equal(mw_round_up(65, 64), 128);
    assert_int_equal(mw_divide_up(INT64_MAX, 2), INT64_C(1) << 62);
}

static void dtypes_have_sizes_and_names(void **state)
{
    (void)state;
    const size_t sizes[] = {4, 2, 2, 4, 8, 1};
    for (mw_dtype dtype = MW_FLOAT32; dtype <= MW_BYTE; dtype++) {
        assert_int_equal(mw_dtype_size(dtype), sizes[dtype]);
        assert_int_equal(mw_dtype_is_float(dtype), strstr(mw_dtype_name(dtype), "float") != NULL);
        if (mw_dtype_is_float(dtype))
            assert_int_equal(mw_float_size(dtype), sizes[dtype]);
    }
    assert_string_equal(mw_dtype_name(MW_BFLOAT16), "bfloat16");
    assert_int_equal(mw_dtype_size((mw_dtype)-1), 0);
    assert_string_equal(mw_dtype_name((mw_dtype)1000), "an unknown dtype");
}

static void pages_only_grow(void **state)
{
    (void)state;
    mw_pages pages = {0};
    assert_int_equal(mw_pages_reserve(&pages, 0, "rows"), MW_OK);
    assert_null(pages.data);
    assert_int_equal(mw_pages_reserve(&pages, 100, "rows"), MW_OK);
    *(char *)pages.data = 7;
    assert_int_equal(mw_pages_reserve(&pages, 50, "rows"), MW_OK);
    assert_int_equal(*(char *)pages.data, 7);

    int64_t large = (5 << 20) + 1;
    assert_int_equal(mw_pages_reserve(&pages, large, "rows"), MW_OK);
    assert_true(pages.bytes >= large);
    assert_int_equal((uintptr_t)pages.data % (2 << 20), 0);
    memset(pages.data, 1, (size_t)pages.bytes);
    mw_pages_release(&pages);
    assert_true(!pages.data && pages.bytes == 0);
    mw_pages_release(&pages);
}

static void more_than_there_is_fails_and_the_next_call_works(void **state)
{
    (void)state;
    struct sysinfo machine;
    assert_int_equal(sysinfo(&machine), 0);
    int64_t all = (int64_t)(machine.totalram + machine.totalswap) * machine.mem_unit;
    assert_in_range(mw_machine_free_bytes(), 1, all);

    mw_pages pages = {0};
    assert_fails(mw_pages_reserve(&pages, all + 1, "rows"), MW_ERROR_MEMORY, "needed for rows");
    assert_fails(mw_pages_reserve(&pages, MW_TOO_LARGE, "rows"), MW_ERROR_MEMORY, "rows overflows");
    assert_true(!pages.data && pages.bytes == 0);
    assert_int_equal(mw_pages_reserve(&pages, 1, "rows"), MW_OK);
    mw_pages_release(&pages);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(overflow_sticks),
        cmocka_unit_test(sizes_round_up),
        cmocka_unit_test(dtypes_have_sizes_and_names),
        cmocka_unit_test(pages_only_grow),
        cmocka_unit_test(more_than_there_is_fails_and_the_next_call_works),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
