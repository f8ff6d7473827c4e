#include "formats/weight.h"
#include "kernels/gemm/gemm.h"
#include "support/check.h"

static const mw_weight_shape shape = {.experts = 3, .outputs = 5, .inputs = 7};
static const uint16_t memory[256];

static int64_t index_of(const mw_weight *weight, int64_t expert, int64_t output, int64_t input)
{
    return (const uint16_t *)mw_weight_at(weight, expert, output, input).data - memory;
}

static void dense_weights_follow_their_layout(void **state)
{
    (void)state;
    mw_weight out_in = {memory, MW_BFLOAT16};
    mw_weight in_out = {memory, MW_BFLOAT16, .layout = MW_LAYOUT_IN_OUT};
    assert_ok(mw_weight_resolve(&out_in, shape, false));
    assert_ok(mw_weight_resolve(&in_out, shape, false));
    assert_int_equal(index_of(&out_in, 2, 3, 4), 2 * 35 + 3 * 7 + 4);
    assert_int_equal(index_of(&in_out, 2, 3, 4), 2 * 35 + 4 * 5 + 3);
}

static void strides_override_the_layout(void **state)
{
    (void)state;
    mw_weight weight = {memory, MW_FLOAT16, {60, 1, 8}};
    assert_ok(mw_weight_resolve(&weight, shape, true));
    assert_int_equal(weight.layout, MW_LAYOUT_IN_OUT);
    assert_int_equal(index_of(&weight, 1, 2, 3), 60 + 2 + 3 * 8);
    mw_view view = mw_weight_view(&weight, shape, true);
    assert_true(view.rows == 3 && view.columns == 6 * 8 + 5 && view.stride == 60);
}

static void bad_descriptors_are_refused(void **state)
{
    (void)state;
    const struct {
        mw_weight weight;
        const char *text;
    } cases[] = {
        {{memory, MW_INT32}, "is int32"},
        {{memory, (mw_dtype)200}, "unknown dtype"},
        {{memory, MW_ANY_DTYPE}, "unknown dtype"},
        {{memory, .scales = {memory}}, "takes no scales"},
        {{memory, .layout = (mw_layout)2}, "layout 2"},
        {{memory, .strides = {70, 14, 2}}, "must be 1"},
        {{memory, .strides = {-35, 7, 1}}, "negative"},
        {{memory, .strides = {INT64_MAX / 2, 7, 1}}, "overflows"},
        {{memory, .strides = {34, 7, 1}}, "overlap"},
        {{memory, .strides = {35, 6, 1}}, "overlap"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mw_weight weight = cases[i].weight;
        assert_fails(mw_weight_resolve(&weight, shape, true), MW_ERROR_ARGUMENT, cases[i].text);
    }
}

static void an_unknown_type_has_no_microkernel(void **state)
{
    (void)state;
    const mw_kernels *kernels = NULL;
    const mw_microkernel *found = NULL;
    assert_ok(mw_kernels_get(&kernels));
    assert_fails(mw_gemm_find(kernels, &(mw_weight){memory, MW_INT32}, false, 0, &found),
                 MW_ERROR_UNSUPPORTED, "int32");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dense_weights_follow_their_layout),
        cmocka_unit_test(strides_override_the_layout),
        cmocka_unit_test(bad_descriptors_are_refused),
        cmocka_unit_test(an_unknown_type_has_no_microkernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
