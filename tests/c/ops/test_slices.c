/* Ranks with a slice of every weight have the bits of one rank with the whole. */
#include <stdio.h>
#include <string.h>

#include "shmem/layouts.h"
#include "support/graphs.h"
#include "support/random.h"

enum {
    H = 56,
    INNER = 40,
    E = 4,
    K = 2,
    VOCABULARY = 70,
    MAX_TOKENS = 45,
    MAX_WEIGHTS = 5 * 12 + 1
};

/* Each weight is a window into it. */
static float values[E * H * INNER + VOCABULARY * H + MAX_WEIGHTS];

typedef struct model {
    int rank, ranks, layers; /* Without ranks, the weights are whole. */
    mw_graph *g;
    mw_tensor ids, y;
    int count;
    mw_argument arguments[MAX_WEIGHTS];
    mw_weight weights[MAX_WEIGHTS];
} model;

static mw_tensor add_weight(model *m, int64_t experts, int64_t rows, int64_t columns, bool is_cut)
{
    char name[16];
    const mw_slice own = m->ranks && is_cut ? mw_slice_of(rows, MW_SLICE_GRAIN, m->rank, m->ranks)
                                            : (mw_slice){0, rows};
    snprintf(name, sizeof name, "w%d", m->count);
    mw_tensor tensor = TENSOR(m->g, name, MW_ROLE_WEIGHT, .rows = own.count, .columns = columns,
                              .experts = experts);
    m->weights[m->count] = (mw_weight){
        values + m->count + own.first * columns, MW_FLOAT32, {rows * columns, columns, 1}};
    m->arguments[m->count] = (mw_argument){tensor, .weight = &m->weights[m->count]};
    m->count++;
    return tensor;
}

static mw_tensor add_layer(model *m, mw_tensor x)
{
    mw_graph *g = m->g;
    mw_tensor h = mw_graph_norm(g, SPEC(mw_norm_spec, "norm", x));
    if (m->ranks) {
        const mw_slice own = mw_slice_of(H, 7, m->rank, m->ranks);
        h = mw_graph_all_gather(g, "all", mw_graph_columns(g, "own", h, &own), H, 7);
    }
    x = mw_graph_linear(g, SPEC(mw_linear_spec, "dense", h, add_weight(m, 0, H, H, true),
                                .addend = x, .sliced_columns = m->ranks ? H : 0));
    h = mw_graph_norm(g, SPEC(mw_norm_spec, "second norm", x));
    const mw_router_outputs routing =
        mw_graph_router(g, SPEC(mw_router_spec, "router", SPEC(mw_gate_options, .top_k = K), h,
                                add_weight(m, 0, E, H, false)));
    mw_tensor gate = add_weight(m, E, INNER, H, true);
    mw_tensor up = add_weight(m, E, INNER, H, true);
    return mw_graph_experts(g, SPEC(mw_experts_spec, "experts", h, routing.ids, routing.weights,
                                    gate, add_weight(m, E, H, INNER, true), .up = up, .addend = x,
                                    .sliced = m->ranks > 0));
}

static mw_program *load(mw_workspace *workspace, model *m)
{
    mw_graph *g = m->g = new_graph(m->ranks ? m->ranks : 1);
    mw_graph_set_rank(g, m->rank);
    m->ids = TENSOR(g, "ids", MW_ROLE_INPUT, MW_INT64, .columns = 1);
    mw_tensor x = mw_graph_embedding(g, SPEC(mw_embedding_spec, "embedding", m->ids,
                                             add_weight(m, 0, VOCABULARY, H, true),
                                             .sliced_rows = m->ranks ? VOCABULARY : 0));
    for (int layer = 0; layer < m->layers; layer++) {
        char scope[24];
        snprintf(scope, sizeof scope, "layer %d", layer);
        mw_graph_enter(g, scope);
        x = add_layer(m, x);
        mw_graph_leave(g);
    }
    m->y = mw_graph_elementwise(g, SPEC(mw_elementwise_spec, "y", MW_COPY, x));
    mw_graph_output(g, m->y);
    mw_program *program = program_of(workspace, g);
    assert_ok(mw_program_bind(program, m->arguments, m->count));
    return program;
}

/* Leaves the results for 45, 1, 0 and 7 tokens in `y`. Returns the workspace's symmetric bytes. */
static int64_t run(mw_shmem *group, model m, float (*y)[MAX_TOKENS * H])
{
    static const int64_t counts[] = {MAX_TOKENS, 1, 0, 7};
    int64_t ids[MAX_TOKENS];
    uint64_t seed = 1;
    mw_workspace *workspace = NULL;
    mw_workspace_stats stats = {sizeof stats};
    assert_ok(mw_workspace_create(group, &workspace));
    mw_program *program = load(workspace, &m);
    for (unsigned round = 0; round < COUNT_OF(counts); round++) {
        for (int i = 0; i < MAX_TOKENS; i++)
            ids[i] = random_below(&seed, VOCABULARY);
        assert_ok(mw_program_run(
            program,
            SPEC(mw_call, ARGUMENTS({m.ids, {ids, MW_INT64, counts[round]}}, {m.y, {y[round]}}),
                 SPEC(mw_launch_options, 3, .checked = true, .shuffle = round))));
    }
    assert_ok(mw_workspace_query(workspace, &stats));
    mw_program_destroy(program);
    mw_workspace_destroy(workspace);
    return stats.symmetric_bytes;
}

static void check_bits(test_rank *self)
{
    float ours[4][MAX_TOKENS * H] = {0};
    float whole[4][MAX_TOKENS * H] = {0};
    const int64_t few = run(self->group, (model){self->rank, self->ranks, 3}, ours);
    const int64_t many = run(self->group, (model){self->rank, self->ranks, 12}, ours);
    run(NULL, (model){.layers = 12}, whole);
    assert_true(whole[0][0] != 0 && many <= few + few / 4);
    assert_memory_equal(ours, whole, sizeof ours);
}

static void slices_have_the_bits_of_one_rank_in_memory_that_layers_share(void **state)
{
    for (int ranks = 1; ranks <= 4; ranks++)
        layout_run(state, (test_ranks){ranks}, check_bits);
}

static void slices_cover_all_and_none_is_empty(void **state)
{
    (void)state;
    for (int64_t count = 1; count < 100; count++)
        for (int ranks = 1; ranks < 9; ranks++) {
            int64_t end = 0;
            for (int rank = 0; rank < ranks; rank++) {
                const mw_slice own = mw_slice_of(count, 16, rank, ranks);
                assert_true(own.count > 0 && own.first % 16 == 0);
                assert_true(own.first == end || (own.first < end && count / 16 < ranks));
                end = own.first + own.count;
            }
            assert_int_equal(end, count);
        }
}

static void a_weight_that_is_not_the_slice_is_refused(void **state)
{
    (void)state;
    model m = {.g = new_graph(2)};
    mw_graph_set_rank(m.g, 1);
    mw_tensor x = TENSOR(m.g, "x", MW_ROLE_INPUT, .columns = H);
    mw_graph_linear(m.g, SPEC(mw_linear_spec, "dense", x, add_weight(&m, 0, H / 2, H, false),
                              .sliced_columns = H));
    assert_int_equal(mw_graph_check(m.g), MW_ERROR_ARGUMENT);
    assert_non_null(strstr(mw_last_error(), "rank 1 has 40 of 56 outputs, not 28"));
    mw_graph_destroy(m.g);
}

int main(void)
{
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = (float)random_unit(&seed) / 8;
    const struct CMUnitTest tests[] = {
        ON_TRANSPORTS(slices_have_the_bits_of_one_rank_in_memory_that_layers_share),
        cmocka_unit_test(slices_cover_all_and_none_is_empty),
        cmocka_unit_test(a_weight_that_is_not_the_slice_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
