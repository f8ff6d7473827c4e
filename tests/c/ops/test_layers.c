/* Many layers in one launch: the bits of separate launches, in memory that does not grow. */
#include <stdio.h>
#include <stdlib.h>

#include "shmem/layouts.h"
#include "support/graphs.h"
#include "support/random.h"
#include "support/verify.h"

enum {
    H = 24,
    INNER = 16,
    SHARED = 8,
    K = 2,
    MAX_TOKENS = 70,
    MAX_LAYERS = 94,
    WEIGHTS = 7
};

/* All weights are windows into one array, each from a place of its own. */
static float values[512 * 2 * INNER * H + MAX_LAYERS * WEIGHTS];

typedef struct model {
    int layers, rank, ranks;
    int64_t experts;
    mw_tensor x, y;
    int count;
    mw_argument arguments[MAX_LAYERS * WEIGHTS];
    mw_weight weights[MAX_LAYERS * WEIGHTS];
} model;

enum {
    NORM,
    ROUTER,
    GATE_UP,
    DOWN,
    SHARED_GATE,
    SHARED_UP,
    SHARED_DOWN
};

static const float *weight_of(const model *m, int layer, int which)
{
    int64_t each = which == GATE_UP ? 2 * INNER * H : which == DOWN ? INNER * H : 0;
    return values + layer * WEIGHTS + which + m->experts * m->rank / m->ranks * each;
}

static mw_tensor add_weight(mw_graph *g, model *m, int layer, int which)
{
    static const char *const names[] = {"norm.w", "router.w", "w1", "w2", "wg", "wu", "wd"};
    const int64_t rows[] = {1, m->experts, 2L * INNER, H, SHARED, SHARED, H};
    const int64_t columns[] = {H, H, H, INNER, H, H, SHARED};
    bool is_routed = which == GATE_UP || which == DOWN;
    mw_tensor tensor =
        TENSOR(g, names[which], MW_ROLE_WEIGHT, .rows = rows[which], .columns = columns[which],
               .experts = is_routed ? m->experts : 0, .sharded = is_routed);
    m->weights[m->count] = (mw_weight){weight_of(m, layer, which)};
    m->arguments[m->count] = (mw_argument){tensor, .weight = &m->weights[m->count]};
    m->count++;
    return tensor;
}

static mw_tensor add_layer(mw_graph *g, model *m, int layer, mw_tensor x)
{
    mw_tensor w[WEIGHTS];
    for (int which = 0; which < WEIGHTS; which++)
        w[which] = add_weight(g, m, layer, which);
    mw_tensor n = mw_graph_norm(g, SPEC(mw_norm_spec, "norm", x, w[NORM]));
    mw_router_outputs routing = mw_graph_router(
        g, SPEC(mw_router_spec, "router", SPEC(mw_gate_options, .top_k = K), n, w[ROUTER]));
    mw_tensor inner =
        mw_graph_linear(g, SPEC(mw_linear_spec, "shared up", n, w[SHARED_GATE],
                                .activation = &(mw_activation){0}, .up_weight = w[SHARED_UP]));
    mw_tensor shared = mw_graph_linear(g, SPEC(mw_linear_spec, "shared", inner, w[SHARED_DOWN]));
    /* The experts add to the shared expert's result where it lies. */
    mw_graph_experts(g, SPEC(mw_experts_spec, "experts", n, routing.ids, routing.weights,
                             w[GATE_UP], w[DOWN], .addend = shared, .out = shared));
    return mw_graph_elementwise(g, SPEC(mw_elementwise_spec, "residual", MW_ADD, x, shared));
}

static mw_graph *build(model *m)
{
    mw_graph *g = new_graph(m->ranks);
    mw_graph_set_rank(g, m->rank);
    m->y = m->x = TENSOR(g, "x", MW_ROLE_INPUT, .columns = H);
    for (int layer = 0; layer < m->layers; layer++) {
        char scope[32];
        snprintf(scope, sizeof scope, "layer %d", layer);
        mw_graph_enter(g, scope);
        m->y = add_layer(g, m, layer, m->y);
        mw_graph_leave(g);
    }
    mw_graph_output(g, m->y);
    return g;
}

static mw_program *load(mw_workspace *workspace, model *m)
{
    mw_program *program = program_of(workspace, build(m));
    assert_ok(mw_program_bind(program, m->arguments, m->count));
    return program;
}

static void run(mw_program *program, const model *m, int64_t tokens, float *x, float *y,
                unsigned shuffle)
{
    assert_ok(mw_program_run(
        program, SPEC(mw_call, ARGUMENTS({m->x, {x, .rows = tokens}}, {m->y, {y, .rows = tokens}}),
                      SPEC(mw_launch_options, 3, .checked = shuffle == 1, .shuffle = shuffle))));
}

/* On one rank, with a launch for each norm and each block. `x` becomes the result. */
static void run_separately(const model *sharded, int64_t tokens, float *x, int64_t wave_tokens)
{
    static float n[MAX_TOKENS * H], y[MAX_TOKENS * H], logits[MAX_TOKENS * 512];
    static float weights[MAX_TOKENS * K];
    static int64_t ids[MAX_TOKENS * K];
    const model m = {.ranks = 1, .experts = sharded->experts};
    mw_workspace *workspace = NULL;
    mw_block *block = NULL;
    assert_ok(mw_workspace_create(NULL, &workspace));
    assert_ok(mw_block_create(
        workspace,
        SPEC(mw_block_options, NULL, H, INNER, m.experts, K, SHARED, .wave_tokens = wave_tokens),
        &block));
    mw_graph *g = new_graph(1);
    mw_tensor in = TENSOR(g, "x", MW_ROLE_INPUT, .columns = H);
    mw_tensor scale = TENSOR(g, "w", MW_ROLE_INPUT, .rows = 1, .columns = H);
    mw_tensor out = mw_graph_norm(g, SPEC(mw_norm_spec, "norm", in, scale));
    mw_graph_output(g, out);
    mw_program *norm = program_of(workspace, g);

    for (int layer = 0; layer < sharded->layers; layer++) {
        assert_ok(mw_program_run(
            norm, SPEC(mw_call, ARGUMENTS({in, {x, .rows = tokens}}, {out, {n}},
                                          {scale, {(void *)weight_of(&m, layer, NORM)}}))));
        assert_ok(mw_block_forward(
            block, SPEC(mw_gate_inputs, tokens, n, .weight = {weight_of(&m, layer, ROUTER)}),
            SPEC(mw_block_experts, .gate_up = {weight_of(&m, layer, GATE_UP)},
                 .down = {weight_of(&m, layer, DOWN)},
                 .shared_gate_proj = {weight_of(&m, layer, SHARED_GATE)},
                 .shared_up_proj = {weight_of(&m, layer, SHARED_UP)},
                 .shared_down_proj = {weight_of(&m, layer, SHARED_DOWN)}),
            NULL, y, &(mw_gate_routing){logits, weights, ids}, NULL));
        for (int64_t i = 0; i < tokens * H; i++)
            x[i] += y[i];
    }
    mw_program_destroy(norm);
    mw_block_destroy(block);
    mw_workspace_destroy(workspace);
}

static mw_workspace_stats stats_of(mw_workspace *workspace)
{
    mw_workspace_stats stats = {sizeof stats};
    assert_ok(mw_workspace_query(workspace, &stats));
    return stats;
}

static void check_model(const test_rank *self, int layers, int64_t experts, int rounds)
{
    static const int64_t counts[][3] = {{5, 0, 33}, {1, MAX_TOKENS, 2}, {0, 0, 0}, {9, 9, 1}};
    static model m;
    float x[MAX_TOKENS * H];
    float y[MAX_TOKENS * H];
    uint64_t seed = (uint64_t)self->rank;
    mw_workspace *workspace = NULL;
    m = (model){layers, self->rank, self->ranks, experts};
    assert_ok(mw_workspace_create(self->group, &workspace));
    mw_program *program = load(workspace, &m);
    for (int round = 0; round < rounds; round++) {
        int64_t tokens = counts[round][self->rank];
        for (int64_t i = 0; i < tokens * H; i++)
            x[i] = (float)random_unit(&seed);
        run(program, &m, tokens, x, y, 0);
        int64_t launches = stats_of(workspace).launches;
        run(program, &m, tokens, x, y, (unsigned)round);
        assert_int_equal(stats_of(workspace).launches, launches + 1);
        run_separately(&m, tokens, x, round % 2 ? 4 : 0);
        assert_memory_equal(x, y, (size_t)tokens * H * sizeof *x);
    }
    mw_program_destroy(program);
    mw_workspace_destroy(workspace);
}

static void check_four_blocks(test_rank *self)
{
    check_model(self, 4, 5, 4);
    check_model(self, 4, 2, 2);
}

static void four_blocks_have_the_bits_of_separate_launches(void **state)
{
    for (int ranks = 1; ranks <= 3; ranks++)
        layout_run(state, (test_ranks){ranks}, check_four_blocks);
}

static void check_deep_model(test_rank *self)
{
    check_model(self, MAX_LAYERS, 512, 1);
}

static void ninety_four_layers_of_512_experts_run(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++)
        ranks_run((test_ranks){ranks}, check_deep_model);
}

/* The tensors that have memory of their own, and whose rows follow the tokens. */
static int count_slots(int layers, int rank, int ranks)
{
    static model m;
    m = (model){layers, rank, ranks, 5};
    mw_graph *g = build(&m);
    mw_image *image = NULL;
    int slots = 0;
    assert_ok(mw_graph_compile(g, &image));
    const mw_image_tensor *tensors = mw_image_sections(image).tensors;
    for (mw_tensor t = 1; t < image->tensors.count; t++)
        slots += tensors[t].role == MW_ROLE_SCRATCH && !tensors[t].rows && tensors[t].slot == t;
    mw_image_destroy(image);
    mw_graph_destroy(g);
    return slots;
}

static void memory_does_not_grow_with_the_layers(void **state)
{
    (void)state;
    for (int ranks = 1; ranks <= 6; ranks += 2)
        assert_int_equal(count_slots(40, 0, ranks), count_slots(8, 0, ranks));
}

static void memory_that_is_still_in_use_is_not_given_away(void **state)
{
    (void)state;
    mw_graph *g = new_graph(1);
    mw_tensor x = TENSOR(g, "x", MW_ROLE_INPUT, .columns = 4);
    mw_tensor a = mw_graph_norm(g, SPEC(mw_norm_spec, "a", x));
    mw_tensor b = mw_graph_norm(g, SPEC(mw_norm_spec, "b", a));
    mw_tensor c = mw_graph_norm(g, SPEC(mw_norm_spec, "c", b));
    mw_tensor beside = mw_graph_norm(g, SPEC(mw_norm_spec, "beside", x));
    mw_image *image = NULL;
    assert_ok(mw_graph_compile(g, &image));
    mw_image_tensor *tensors = (mw_image_tensor *)mw_image_sections(image).tensors;
    assert_true(tensors[b].slot == b && tensors[c].slot == a && tensors[beside].slot == beside);
    tensors[beside].slot = b;
    assert_fails(verify_image(image), MW_ERROR_ARGUMENT, "\"beside\" while \"b\" still lies");
    mw_image_destroy(image);
    mw_graph_destroy(g);
}

/* The first launch lacks room on two ranks, and starts again. */
static void check_updates(test_rank *self)
{
    static model m;
    float x[3 * H] = {1};
    float y[3 * H];
    float total[3 * H] = {0};
    mw_workspace *workspace = NULL;
    m = (model){1, self->rank, self->ranks, 4};
    mw_graph *g = build(&m);
    mw_tensor sum = TENSOR(g, "sum", MW_ROLE_OUTPUT, .columns = H, .like = m.x);
    mw_graph_elementwise(g, SPEC(mw_elementwise_spec, "add up", MW_ADD, m.x, sum, sum));
    assert_ok(mw_workspace_create(self->group, &workspace));
    mw_program *program = program_of(workspace, g);
    assert_fails(mw_program_run(program, SPEC(mw_call, ARGUMENTS({m.x, {x, .rows = 3}}))),
                 MW_ERROR_ARGUMENT, "\"layer 0/norm.w\" is missing");
    assert_ok(mw_program_bind(program, m.arguments, m.count));
    assert_ok(mw_program_bind(program, &(mw_argument){sum, {total}}, 1));
    run(program, &m, 3, x, y, 0);
    assert_memory_equal(total, x, sizeof x);
    mw_program_destroy(program);
    mw_workspace_destroy(workspace);
}

static void a_launch_that_starts_again_adds_once(void **state)
{
    (void)state;
    ranks_run((test_ranks){2}, check_updates);
}

int main(void)
{
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = (float)random_unit(&seed) / 4;
    const struct CMUnitTest tests[] = {
        ON_TRANSPORTS(four_blocks_have_the_bits_of_separate_launches),
        cmocka_unit_test(ninety_four_layers_of_512_experts_run),
        cmocka_unit_test(memory_does_not_grow_with_the_layers),
        cmocka_unit_test(memory_that_is_still_in_use_is_not_given_away),
        cmocka_unit_test(a_launch_that_starts_again_adds_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
