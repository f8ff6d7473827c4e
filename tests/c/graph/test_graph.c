/* The builder, the derived events and their description. */
#include "support/graphs.h"

static char plan[1 << 14];

static void describe(mw_graph *graph, mw_plan_format format)
{
    mw_image *image = NULL;
    size_t needed = 0;
    assert_ok(mw_graph_compile(graph, &image));
    assert_ok(mw_image_describe(image, format, plan, 5, &needed));
    assert_int_equal(strlen(plan), 4);
    assert_ok(mw_image_describe(image, format, plan, sizeof plan, NULL));
    assert_int_equal(strlen(plan) + 1, needed);
    mw_image_destroy(image);
    mw_graph_destroy(graph);
}

static void assert_planned(const char *text)
{
    if (!strstr(plan, text))
        fail_msg("\"%s\" is not in\n%s", text, plan);
}

static void cuts_pass_on_and_events_follow(void **state)
{
    (void)state;
    mw_graph *g = new_graph(1);
    mw_tensor x = TENSOR(g, "x", .role = MW_ROLE_INPUT, .columns = 8, .parts = 8, .grain = 4);
    mw_tensor a = TENSOR(g, "a", .columns = 8, .like = x);
    mw_tensor b = TENSOR(g, "b", .columns = 8, .like = x);
    mw_tensor c = TENSOR(g, "c", .columns = 8, .like = x);
    STAGE(g, "first", "t", ACCESSES(own(x, MW_READ), tiled(a, MW_WRITE, 3)));
    STAGE(g, "coarse", "t", ACCESSES(own(a, MW_READ), own(b, MW_WRITE)), .groups = 2);
    STAGE(g, "fine", "t", ACCESSES(own(b, MW_READ), own(c, MW_WRITE)));
    STAGE(g, "again", "t", ACCESSES(own(c, MW_UPDATE)));
    STAGE(g, "whole", "t", ACCESSES(all(c, MW_READ), all(a, MW_READ)));
    mw_tensor_spec spec = {.size = sizeof spec};
    assert_ok(mw_graph_tensor_spec(g, c, &spec));
    assert_true(spec.parts == 8 && spec.grain == 4);
    describe(g, MW_PLAN_TEXT);
    assert_planned("first: vector task t, 8 groups of 3 tiles\n");
    assert_planned("waits on 2 events with threshold 4\n    after first, 4:1\n  fine");
    assert_planned("waits on 2 events with threshold 1\n    after coarse, 1:4\n  again");
    assert_planned("waits on 8 events with threshold 1\n    after fine, 1:1\n  whole");
    assert_planned("after again, 8:1\n");
}

static void a_send_brings_headers_and_a_wait(void **state)
{
    (void)state;
    mw_graph *g = new_graph(3);
    mw_tensor inbox = TENSOR(g, "inbox", .rows = 4, .columns = 1, .parts = 4, .symmetric = 1);
    STAGE(g, "send", "t", ACCESSES(own(inbox, MW_SEND)));
    STAGE(g, "use", "t", ACCESSES(own(inbox, MW_READ)));
    describe(g, MW_PLAN_TEXT);
    assert_planned("after agree, 1:4\n  await inbox: communication, 4 groups\n");
    assert_planned("after await inbox, 1:1\n");
}

static void names_stay_text(void **state)
{
    (void)state;
    const char *expected[] = {"a\"];\\N&lt;\\x0a\\x1b: ",
                              "\"a\\\"];\\\\N&amp;lt;\\\\x0a\\\\x1b\\n"};
    for (int format = MW_PLAN_TEXT; format <= MW_PLAN_GRAPHVIZ; format++) {
        mw_graph *g = new_graph(1);
        STAGE(g, "a\"];\\N&lt;\n\033", "t");
        describe(g, (mw_plan_format)format);
        assert_planned(expected[format]);
    }
}

static void bad_tensors_are_named(void **state)
{
    (void)state;
    const struct {
        mw_tensor_spec spec;
        const char *text;
    } cases[] = {
        {{.rows = -1, .columns = 1}, "negative"},
        {{.rows = 1}, "needs its columns"},
        {{.rows = 1, .columns = 1, .dtype = 77}, "dtype 77"},
        {{.rows = 1, .columns = 1, .dtype = MW_ANY_DTYPE}, "needs a dtype"},
        {{.rows = 1, .columns = 1, .role = 9}, "role 9"},
        {{.columns = 1, .like = 5}, "tensor 5, which does not exist"},
        {{.rows = 1, .columns = 1, .parts = INT64_MAX}, "the limit"},
        {{.rows = 1, .columns = 1, .scattered = 1}, "need `parts`"},
        {{.role = MW_ROLE_INPUT, .symmetric = 1}, "must be scratch"},
        {{.role = MW_ROLE_INPUT, .capacity = "c"}, "capacity"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mw_graph *g = new_graph(1);
        mw_tensor_spec spec = cases[i].spec;
        spec.size = sizeof spec;
        spec.name = "bad";
        assert_int_equal(mw_graph_tensor(g, &spec), 0);
        assert_int_equal(STAGE(g, "later", "t"), 0);
        assert_fails(compile_only(g), MW_ERROR_ARGUMENT, "tensor \"bad\"", cases[i].text);
    }
}

static void bad_stages_are_named(void **state)
{
    (void)state;
    enum {
        INPUT = 1,
        PLAIN,
        INBOX,
        TABLE
    };
    const struct {
        mw_stage_spec spec;
        const char *text;
    } cases[] = {
        {{.groups = -1}, "negative"},
        {{.groups = INT64_MAX}, "at most"},
        {{.access_count = 1}, "missing"},
        {{.params_bytes = 4}, "null pointer"},
        {{ACCESSES(own(99, MW_READ))}, "does not exist"},
        {{ACCESSES(own(INPUT, MW_WRITE))}, "writes the input \"input\""},
        {{ACCESSES(tiled(INPUT, MW_READ, 2))}, "needs `tiles`"},
        {{ACCESSES(own(PLAIN, MW_SEND))}, "not symmetric"},
        {{ACCESSES(own(INBOX, MW_SEND)), .tile_table = TABLE}, "needs `expected`"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mw_graph *g = new_graph(2);
        TENSOR(g, "input", .role = MW_ROLE_INPUT);
        TENSOR(g, "plain", .rows = 1, .columns = 1);
        TENSOR(g, "inbox", .rows = 1, .columns = 1, .symmetric = 1);
        TENSOR(g, "table", .role = MW_ROLE_INPUT, .dtype = MW_INT64, .rows = 1, .columns = 1);
        mw_stage_spec spec = cases[i].spec;
        spec.size = sizeof spec;
        spec.name = "bad";
        spec.task = "t";
        assert_int_equal(mw_graph_stage(g, &spec), 0);
        assert_fails(compile_only(g), MW_ERROR_ARGUMENT, "stage \"bad\"", cases[i].text);
    }
}

static void a_second_round_of_sends_is_refused(void **state)
{
    (void)state;
    mw_graph *g = new_graph(2);
    mw_tensor inbox = TENSOR(g, "inbox", .rows = 1, .columns = 1, .symmetric = 1);
    STAGE(g, "send", "t", ACCESSES(own(inbox, MW_SEND)));
    STAGE(g, "use", "t", ACCESSES(own(inbox, MW_READ)));
    STAGE(g, "again", "t", ACCESSES(own(inbox, MW_SEND)));
    assert_fails(compile_only(g), MW_ERROR_ARGUMENT, "\"again\"", "may still be reading");
}

static void a_send_to_what_a_stage_has_written_is_refused(void **state)
{
    (void)state;
    mw_graph *g = new_graph(2);
    mw_tensor inbox = TENSOR(g, "inbox", .rows = 1, .columns = 1, .symmetric = 1);
    STAGE(g, "clear", "t", ACCESSES(own(inbox, MW_WRITE)));
    STAGE(g, "send", "t", ACCESSES(own(inbox, MW_SEND)));
    assert_fails(compile_only(g), MW_ERROR_ARGUMENT, "\"send\"", "\"inbox\"", "or writing");
}

static void tables_that_ranks_send_are_awaited(void **state)
{
    (void)state;
    for (int is_bounds = 0; is_bounds < 2; is_bounds++) {
        mw_graph *g = new_graph(2);
        mw_tensor table =
            TENSOR(g, "table", .dtype = MW_INT64, .rows = 2, .columns = 2, .symmetric = 1);
        mw_tensor data = TENSOR(g, "data", .rows = 4, .columns = 1, .parts = 1, .symmetric = 1,
                                .bounds = is_bounds ? table : 0, .expected = is_bounds ? 0 : table);
        STAGE(g, "send table", "t", ACCESSES(all(table, MW_SEND)));
        STAGE(g, "send data", "t", ACCESSES(own(data, MW_SEND)));
        STAGE(g, "use", "t", ACCESSES(own(data, MW_READ)));
        describe(g, MW_PLAN_TEXT);
        assert_planned("after await table");
        assert_true(strstr(plan, "  await table:") <
                    strstr(plan, is_bounds ? "  send data:" : "  await data:"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cuts_pass_on_and_events_follow),
        cmocka_unit_test(a_send_brings_headers_and_a_wait),
        cmocka_unit_test(names_stay_text),
        cmocka_unit_test(bad_tensors_are_named),
        cmocka_unit_test(bad_stages_are_named),
        cmocka_unit_test(a_second_round_of_sends_is_refused),
        cmocka_unit_test(a_send_to_what_a_stage_has_written_is_refused),
        cmocka_unit_test(tables_that_ranks_send_are_awaited),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
