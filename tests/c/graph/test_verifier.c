#include <stdlib.h>

#include "support/graphs.h"
#include "support/verify.h"

static void stages_that_cannot_be_right(void **state)
{
    (void)state;
    enum {
        WRITTEN = 1,
        HALF,
        FRESH,
        FLOATS
    };
    const struct {
        mw_stage_spec spec;
        const char *text;
    } cases[] = {
        {{ACCESSES(own(FRESH, MW_READ))}, "reads \"fresh\", and no write precedes"},
        {{ACCESSES(own(FRESH, MW_UPDATE))}, "no write precedes"},
        {{ACCESSES(own(HALF, MW_READ))},
         "columns of \"half\" that stage \"writer\" does not write"},
        {{ACCESSES(tiled(FRESH, MW_WRITE, 4)), .tiles = 3}, "tiles outside \"fresh\""},
        {{ACCESSES(own(WRITTEN, MW_READ)), .groups = 3},
         "3 groups, which cannot share the 4 parts"},
        {{ACCESSES(all(FRESH, MW_WRITE)), .groups = 2}, "unordered writes"},
        {{ACCESSES(own(WRITTEN, MW_WRITE)), .groups = 8}, "unordered writes"},
        {{ACCESSES(own(FRESH, MW_WRITE)), .tiles = 2}, "unordered writes"},
        {{ACCESSES(own(WRITTEN, MW_WRITE), all(WRITTEN, MW_READ))}, "what another reads"},
        {{.tile_table = FLOATS}, "tile counts from \"floats\""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mw_graph *g = new_graph(1);
        TENSOR(g, "written", .rows = 8, .columns = 4, .parts = 4);
        TENSOR(g, "half", .rows = 8, .columns = 8);
        TENSOR(g, "fresh", .rows = 8, .columns = 8);
        TENSOR(g, "floats", .role = MW_ROLE_INPUT, .rows = 1, .columns = 1);
        STAGE(g, "writer", "t", ACCESSES(tiled(WRITTEN, MW_WRITE, 2), tiled(HALF, MW_WRITE, 2)));
        mw_stage_spec spec = cases[i].spec;
        spec.size = sizeof spec;
        spec.name = "bad";
        spec.task = "t";
        assert_int_not_equal(mw_graph_stage(g, &spec), 0);
        assert_fails(compile_only(g), MW_ERROR_ARGUMENT, "stage \"bad\"", cases[i].text);
    }
}

static void a_cycle_is_spelt_out(void **state)
{
    (void)state;
    mw_graph *g = new_graph(1);
    mw_tensor t = TENSOR(g, "t", .rows = 4, .columns = 1, .parts = 4);
    mw_stage a = STAGE(g, "a", "t", ACCESSES(own(t, MW_WRITE)));
    STAGE(g, "b", "t", ACCESSES(own(t, MW_UPDATE)));
    mw_stage c = STAGE(g, "c", "t", ACCESSES(own(t, MW_UPDATE)));
    STAGE(g, "bystander", "t", ACCESSES(own(t, MW_READ)));
    mw_graph_order(g, c, a);
    assert_fails(compile_only(g), MW_ERROR_ARGUMENT, "cycle", "waits for \"a\"", "waits for \"b\"",
                 "waits for \"c\"");
    assert_null(strstr(mw_last_error(), "bystander"));
}

/* No rank alone has a cycle, but each would wait for the others to send first. */
static void a_cycle_through_other_ranks(void **state)
{
    (void)state;
    mw_graph *g = new_graph(2);
    mw_tensor due = TENSOR(g, "due", MW_ROLE_INPUT, MW_INT64, .rows = 1, .columns = 2);
    mw_tensor inbox =
        TENSOR(g, "inbox", .rows = 1, .columns = 1, .parts = 1, .symmetric = 1, .expected = due);
    mw_stage send = STAGE(g, "send", "t", ACCESSES(own(inbox, MW_SEND)));
    mw_graph_order(g, STAGE(g, "use", "t", ACCESSES(own(inbox, MW_READ))), send);
    assert_fails(compile_only(g), MW_ERROR_ARGUMENT, "cycle", "\"await inbox\"", "\"send\"");
}

static void a_threshold_that_no_rank_can_reach(void **state)
{
    (void)state;
    mw_graph *g = new_graph(2);
    mw_tensor inbox = TENSOR(g, "inbox", .rows = 2, .columns = 6, .parts = 2, .symmetric = 1);
    STAGE(g, "send", "t", ACCESSES(tiled(inbox, MW_SEND, 2)));
    mw_image *image = NULL;
    assert_ok(mw_graph_compile(g, &image));
    ((mw_image_tensor *)mw_image_sections(image).tensors)[inbox].sends++;
    assert_fails(verify_image(image), MW_ERROR_ARGUMENT,
                 "\"await inbox\" waits for 4 signals from each rank, and gets 3");
    mw_image_destroy(image);
    mw_graph_destroy(g);
}

static bool leads_to(const mw_sections *image, int32_t from, int32_t target)
{
    int64_t runs = image->image->runs.count;
    int32_t *queue = calloc((size_t)runs * 2, sizeof *queue);
    int32_t *seen = queue + runs;
    bool found = false;
    int64_t end = 0;
    queue[end++] = from;
    for (int64_t at = 0; at < end; at++) {
        const mw_image_run *run = &image->runs[queue[at]];
        for (int32_t i = run->first_link; i < run->first_link + run->links; i++) {
            const mw_image_event *event = &image->events[image->links[i]];
            found |= image->links[i] == target;
            for (int32_t next = event->first_run; next < event->first_run + event->runs; next++)
                if (!seen[next]++)
                    queue[end++] = next;
        }
    }
    free(queue);
    return found;
}

/* Takes each link away in turn. One is needed unless another path leads to its event. */
static void take_each_link(mw_image *image, int *needed)
{
    mw_sections sections = mw_image_sections(image);
    int32_t *links = (int32_t *)sections.links;
    for (int32_t r = 0; r < image->runs.count; r++) {
        mw_image_run *run = (mw_image_run *)&sections.runs[r];
        int32_t last = run->first_link + run->links - 1;
        for (int32_t i = run->first_link; i <= last; i++) {
            int32_t event = links[i];
            links[i] = links[last];
            run->links--;
            assert_fails(verify_image(image), MW_ERROR_ARGUMENT, "signals, and gets");
            ((mw_image_event *)sections.events)[event].threshold--;
            if (leads_to(&sections, r, event)) {
                assert_ok(verify_image(image));
            } else {
                assert_fails(verify_image(image), MW_ERROR_ARGUMENT, "stage \"");
                ++*needed;
            }
            ((mw_image_event *)sections.events)[event].threshold++;
            run->links++;
            links[i] = event;
        }
    }
    assert_ok(verify_image(image));
}

static void every_dependency_of_the_moe_graphs_is_guarded(void **state)
{
    (void)state;
    for (int variant = 0; variant < 8; variant++) {
        mw_moe_options options = {.size = sizeof options,
                                  .hidden_size = 8,
                                  .intermediate_size = variant & 4 ? 16 : 4,
                                  .experts = variant & 2 ? 9 : 3,
                                  .top_k = 2};
        mw_image *image = NULL;
        int needed = 0;
        assert_ok(mw_moe_plan(&options, 0, variant & 2 ? 3 : 1, variant & 1, &image));
        take_each_link(image, &needed);
        assert_true(needed >= image->runs.count);
        mw_image_destroy(image);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stages_that_cannot_be_right),
        cmocka_unit_test(a_cycle_is_spelt_out),
        cmocka_unit_test(a_cycle_through_other_ranks),
        cmocka_unit_test(a_threshold_that_no_rank_can_reach),
        cmocka_unit_test(every_dependency_of_the_moe_graphs_is_guarded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
