/* The gate and the block through their C interfaces, on tensors that end with their allocations.
 * The reference is a loss in float64, and its difference quotients stand for the gradients. */
#include <math.h>
#include <stdlib.h>

#include "megaweave/block.h"
#include "support/check.h"
#include "support/random.h"
#include "support/ranks.h"
#include "support/tensor.h"

enum {
    H = 67,
    I = 5,
    E = 6,
    K = 2,
    S = 70,
    MAX_TOKENS = 301
};

/* Those that can have a gradient are in the order of their MW_BLOCK_WANT_ bits. */
enum {
    X,
    W,
    B,
    W1,
    W2,
    B1,
    B2,
    WG,
    WU,
    WD,
    WS,
    INPUTS,
    ALL = (1 << INPUTS) - 1
};

typedef struct problem {
    int64_t tokens, first_expert;
    double *values[INPUTS]; /* Of all experts. */
    int64_t counts[INPUTS];
    tensor inputs[INPUTS], gradients[INPUTS], y, dy;
    float logits[MAX_TOKENS * E], dlogits[MAX_TOKENS * E];
    float weights[MAX_TOKENS * K], dweights[MAX_TOKENS * K];
    int64_t ids[MAX_TOKENS * K];
    mw_gate_routing routing;
    mw_gate_inputs gate_inputs;
    mw_block_experts experts;
    mw_launch_options launch;
    mw_workspace *workspace;
    mw_block *block;
} problem;

static const float selection_bias[E] = {0.1F, -0.1F, 0, 0.05F, 0, -0.05F};

static const mw_gate_options gate_options = {sizeof gate_options,           H,           E, K,
                                             .scoring = MW_SCORING_SIGMOID, .scaling = 2};

static const mw_block_options block_options = {
    sizeof block_options, "block", H, I, E, K, S, .shared_gate = 1, .gate = &gate_options};

static void make_tensor(tensor *made, int64_t count)
{
    *made = (tensor){MW_FLOAT32, {1, 1, count}, {count, count, 1}, .offset = 1};
    tensor_allocate(made);
}

static void draw_inputs(problem *p, const test_rank *self)
{
    const int64_t counts[] = {p->tokens * H, E * H, E,     E * 2 * I * H, E * H * I, E * 2 * I,
                              E * H,         S * H, S * H, H * S,         H};
    int64_t local = E * (self->rank + 1) / self->ranks - p->first_expert;
    for (int i = 0; i < INPUTS; i++) {
        uint64_t seed = (uint64_t)(i == X ? 100 + self->rank : i);
        int64_t each = i >= W1 && i <= B2 ? counts[i] / E : 0;
        p->counts[i] = counts[i];
        p->values[i] = calloc((size_t)counts[i] + 1, sizeof(double));
        assert_non_null(p->values[i]);
        for (int64_t j = 0; j < counts[i]; j++)
            p->values[i][j] = (float)(random_unit(&seed) * (i == X ? 1 : 0.15));
        make_tensor(&p->inputs[i], each ? local * each : counts[i]);
        make_tensor(&p->gradients[i], tensor_count(&p->inputs[i]));
        for (int64_t j = 0; j < tensor_count(&p->inputs[i]); j++)
            tensor_set(&p->inputs[i], j, p->values[i][p->first_expert * each + j]);
    }
}

static problem *open_problem(const test_rank *self, int64_t tokens)
{
    problem *p = calloc(1, sizeof *p);
    assert_non_null(p);
    p->tokens = tokens;
    p->first_expert = E * self->rank / self->ranks;
    draw_inputs(p, self);
    make_tensor(&p->y, tokens * H);
    make_tensor(&p->dy, tokens * H);
    uint64_t seed = 200;
    for (int64_t j = 0; j < tokens * H; j++) {
        tensor_set(&p->dy, j, random_unit(&seed));
        p->dlogits[j % (tokens * E)] = p->dweights[j % (tokens * K)] = (float)random_unit(&seed);
    }
    const tensor *in = p->inputs;
    p->routing = (mw_gate_routing){p->logits, p->weights, p->ids};
    p->gate_inputs = (mw_gate_inputs){sizeof p->gate_inputs,
                                      tokens,
                                      in[X].data,
                                      .weight.data = in[W].data,
                                      .logit_bias.data = in[B].data,
                                      .bias = selection_bias};
    p->experts = (mw_block_experts){sizeof p->experts,
                                    .gate_up.data = in[W1].data,
                                    .down.data = in[W2].data,
                                    .gate_up_bias.data = in[B1].data,
                                    .down_bias.data = in[B2].data,
                                    .shared_gate_proj.data = in[WG].data,
                                    .shared_up_proj.data = in[WU].data,
                                    .shared_down_proj.data = in[WD].data,
                                    .shared_gate.data = in[WS].data};
    p->launch = (mw_launch_options){sizeof p->launch, .workers = 3, .checked = 1, .shuffle = 7};
    assert_ok(mw_workspace_create(self->ranks > 1 ? self->group : NULL, &p->workspace));
    assert_ok(mw_block_create(p->workspace, &block_options, &p->block));
    return p;
}

static void close_problem(problem *p)
{
    for (int i = 0; i < INPUTS; i++) {
        free(p->values[i]);
        tensor_free(&p->inputs[i]);
        tensor_free(&p->gradients[i]);
    }
    tensor_free(&p->y);
    tensor_free(&p->dy);
    mw_block_destroy(p->block);
    mw_workspace_destroy(p->workspace);
    free(p);
}

static double dot(const double *a, const double *b, int count)
{
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static double logistic(double z)
{
    return 1 / (1 + exp(-z));
}

/* Expert -1 is the shared one. */
static void add_expert(const problem *p, const double *x, int64_t e, double weight, double *y)
{
    double *const *v = p->values;
    double inner[S];
    for (int i = 0; i < (e < 0 ? S : I); i++) {
        int64_t row = e * 2 * I + i;
        double g = e < 0 ? dot(x, v[WG] + i * H, H) : dot(x, v[W1] + row * H, H) + v[B1][row];
        double u =
            e < 0 ? dot(x, v[WU] + i * H, H) : dot(x, v[W1] + (row + I) * H, H) + v[B1][row + I];
        inner[i] = g * logistic(g) * u;
    }
    for (int h = 0; h < H; h++)
        y[h] += weight * (e < 0 ? dot(inner, v[WD] + h * S, S)
                                : dot(inner, v[W2] + (e * H + h) * I, I) + v[B2][e * H + h]);
}

/* With the ids that the library chose. If `compares`, its results must be the reference's. */
static double token_loss(const problem *p, int64_t t, bool is_block, bool compares)
{
    const double *x = p->values[X] + t * H;
    const int64_t *ids = p->ids + t * K;
    double scores[E];
    double y[H] = {0};
    double loss = 0;
    for (int e = 0; e < E; e++) {
        double logit = dot(x, p->values[W] + e * H, H) + p->values[B][e];
        assert_true(!compares || fabs(p->logits[t * E + e] - logit) < 1e-5);
        scores[e] = logistic(logit);
        loss += logit * p->dlogits[t * E + e];
    }
    for (int k = 0; k < K; k++) {
        double weight = 2 * scores[ids[k]] / (scores[ids[0]] + scores[ids[1]]);
        int better = 0;
        for (int e = 0; e < E; e++)
            better += scores[e] + selection_bias[e] > scores[ids[k]] + selection_bias[ids[k]];
        assert_true(!compares || (better == k && fabs(p->weights[t * K + k] - weight) < 1e-5));
        if (is_block)
            add_expert(p, x, ids[k], weight, y);
        else
            loss += weight * p->dweights[t * K + k];
    }
    if (is_block)
        add_expert(p, x, -1, logistic(dot(x, p->values[WS], H)), y);
    for (int h = 0; h < H && is_block; h++) {
        assert_true(!compares || fabs(tensor_get(&p->y, t * H + h) - y[h]) < 1e-5);
        loss += y[h] * tensor_get(&p->dy, t * H + h);
    }
    return loss;
}

static double loss_of(const problem *p, bool is_block, bool compares)
{
    double loss = 0;
    for (int64_t t = 0; t < p->tokens; t++)
        loss += token_loss(p, t, is_block, compares);
    return loss;
}

/* Along a random direction. The gradient's buffer held `before` in each element. */
static void check_gradient(const problem *p, int input, bool is_block, double before)
{
    const double step = 0x1p-20;
    double losses[2];
    double slope = 0;
    double squares = 0;
    const double moves[] = {step, -2 * step, step};
    for (int move = 0; move < 3; move++) {
        uint64_t seed = 300;
        for (int64_t j = 0; j < p->counts[input]; j++) {
            double direction = random_bits(&seed) >> 31 ? 1 : -1;
            double element = tensor_get(&p->gradients[input], j) - before;
            p->values[input][j] += moves[move] * direction;
            slope += move ? 0 : element * direction;
            squares += move ? 0 : element * element;
        }
        if (move < 2)
            losses[move] = loss_of(p, is_block, false);
    }
    if (!(fabs((losses[0] - losses[1]) / (2 * step) - slope) <= 1e-5 * sqrt(squares)))
        fail_msg("the gradient of input %d has the wrong slope %g", input, slope);
}

static void fill(const tensor *t, double value)
{
    for (int64_t j = 0; j < tensor_count(t); j++)
        tensor_set(t, j, value);
}

static mw_status forward(problem *p, mw_saved **saved)
{
    return mw_block_forward(p->block, &p->gate_inputs, &p->experts, &p->launch, p->y.data,
                            &p->routing, saved);
}

static mw_status backward(problem *p, const mw_saved *saved, unsigned wanted, int adds)
{
    mw_block_gradients g = {sizeof g, wanted, .x = p->gradients[X].data};
    mw_dense_gradient *dense[] = {
        [W] = &g.gate_weight,     [B] = &g.logit_bias,        [WG] = &g.shared_gate_proj,
        [WU] = &g.shared_up_proj, [WD] = &g.shared_down_proj, [WS] = &g.shared_gate};
    mw_moe_gradient *routed[] = {&g.gate_up, &g.down, &g.gate_up_bias, &g.down_bias};
    for (int i = W; i < INPUTS; i++)
        if (dense[i])
            *dense[i] = (mw_dense_gradient){p->gradients[i].data, .accumulate = adds};
        else
            *routed[i - W1] = (mw_moe_gradient){p->gradients[i].data, .accumulate = adds};
    return mw_block_backward(p->block, &p->gate_inputs, &p->experts, &p->routing, saved, p->dy.data,
                             p->dlogits, &p->launch, &g);
}

static void run_gate(test_rank *self)
{
    problem *p = open_problem(self, *(const int64_t *)self->context);
    mw_gate *gate = NULL;
    assert_ok(mw_gate_create(p->workspace, &gate_options, &gate));
    assert_ok(mw_gate_forward(gate, &p->gate_inputs, &p->launch, &p->routing));
    loss_of(p, false, true);
    fill(&p->gradients[B], 3);
    mw_gate_gradients g = {sizeof g, 7, p->gradients[X].data, .weight.data = p->gradients[W].data,
                           .logit_bias = {p->gradients[B].data, .accumulate = 1}};
    assert_ok(mw_gate_backward(gate, &p->gate_inputs, &p->routing, p->dlogits, p->dweights,
                               &p->launch, &g));
    for (int i = X; i <= B; i++)
        check_gradient(p, i, false, i == B ? 3 : 0);
    mw_gate_destroy(gate);
    close_problem(p);
}

static void run_block(test_rank *self)
{
    problem *p = open_problem(self, *(const int64_t *)self->context);
    mw_saved *saved = NULL;
    assert_ok(forward(p, &saved));
    loss_of(p, true, true);
    assert_ok(backward(p, saved, ALL & ~MW_BLOCK_WANT_DOWN, 0));
    assert_true(tensor_is_poison(&p->gradients[W2]));
    assert_ok(backward(p, NULL, MW_BLOCK_WANT_DOWN | MW_BLOCK_WANT_SHARED_GATE, 0));
    for (int i = 0; i < INPUTS; i++)
        check_gradient(p, i, true, 0);
    mw_saved_release(saved);
    close_problem(p);
}

static void test_values(void **state)
{
    (void)state;
    static const int64_t tokens[] = {0, 1, MAX_TOKENS};
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        ranks_run((test_ranks){1, &tokens[i], .no_group = true}, run_gate);
        ranks_run((test_ranks){1, &tokens[i], .no_group = true}, run_block);
    }
}

/* The backward pass is the first to need room, so its launch is repeated. The last rank has no
 * tokens. */
static void run_on_ranks(test_rank *self)
{
    bool is_last = self->rank == self->ranks - 1;
    problem *p = open_problem(self, is_last ? 0 : 20 + 30 * self->rank);
    assert_ok(forward(p, NULL));
    loss_of(p, true, true);
    mw_block_destroy(p->block);
    mw_workspace_destroy(p->workspace);
    assert_ok(mw_workspace_create(self->group, &p->workspace));
    assert_ok(mw_block_create(p->workspace, &block_options, &p->block));
    for (int i = W; i < INPUTS; i++)
        fill(&p->gradients[i], 1);
    assert_ok(backward(p, NULL, ALL, 1));
    mw_workspace_stats stats = {.size = sizeof stats};
    assert_ok(mw_workspace_query(p->workspace, &stats));
    assert_true(stats.launches > 1);

    /* Nor does a call add anything which a late rank refuses. */
    if (is_last)
        sleep_seconds(0.2);
    assert_fails(backward(p, NULL, is_last ? ALL + 1 : ALL, 1),
                 is_last ? MW_ERROR_ARGUMENT : MW_ERROR_PEER, "unknown bits");
    for (int i = 0; i < INPUTS; i++)
        if (i < W1 || i > B2)
            check_gradient(p, i, true, i != X);
    mw_gate *gate = NULL;
    assert_fails(mw_gate_create(p->workspace, &gate_options, &gate), MW_ERROR_ARGUMENT, "3 ranks");
    close_problem(p);
}

static void test_gradients_are_added_once_on_several_ranks(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 3}, run_on_ranks);
}

static void run_reserved(test_rank *self)
{
    problem *p = open_problem(self, 100);
    p->launch = (mw_launch_options){.size = sizeof p->launch};
    assert_fails(mw_block_reserve(p->block, -1, 0), MW_ERROR_ARGUMENT, "-1 tokens");
    assert_ok(mw_block_reserve(p->block, 200, 1));
    mw_workspace_stats before = {.size = sizeof before};
    mw_workspace_stats after = before;
    mw_saved *saved = NULL;
    assert_ok(mw_workspace_query(p->workspace, &before));
    assert_ok(forward(p, &saved));
    assert_ok(backward(p, saved, ALL, 0));
    assert_ok(mw_workspace_query(p->workspace, &after));
    assert_int_equal(after.launches, before.launches + 2);
    assert_int_equal(after.growths, before.growths);
    mw_saved_release(saved);
    close_problem(p);
}

static void test_reserved_passes_find_room(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 1, .no_group = true}, run_reserved);
    ranks_run((test_ranks){.ranks = 2}, run_reserved);
}

/* Given the gate's own choice, the block returns the weights' gradient in place of passing it on.
 * y is linear in the weights, so that gradient gives the change in the loss exactly. */
static void run_given(test_rank *self)
{
    problem *p = open_problem(self, 9);
    mw_block_gradients g = {sizeof g, .routing_weights = p->dweights};
    assert_ok(forward(p, NULL));
    assert_fails(mw_block_backward(p->block, &p->gate_inputs, &p->experts, &p->routing, NULL,
                                   p->dy.data, NULL, &p->launch, &g),
                 MW_ERROR_ARGUMENT, "only with routing_given");
    p->experts.routing_given = 1;
    assert_ok(forward(p, NULL));
    loss_of(p, true, true);
    assert_fails(backward(p, NULL, ALL, 0), MW_ERROR_ARGUMENT, "routing_weights, which is null");
    assert_ok(mw_block_backward(p->block, &p->gate_inputs, &p->experts, &p->routing, NULL,
                                p->dy.data, NULL, &p->launch, &g));
    double change = 0;
    for (int sign = -1; sign <= 1; sign += 2) {
        assert_ok(forward(p, NULL));
        for (int64_t h = 3 * H; h < 4 * H; h++)
            change += sign * tensor_get(&p->y, h) * tensor_get(&p->dy, h);
        p->weights[3 * K + 1] += 1;
    }
    assert_true(fabs(change) > 1e-3 && fabs(change - p->dweights[3 * K + 1]) < 1e-5);
    close_problem(p);
}

static void test_a_given_routing(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 1, .no_group = true}, run_given);
}

/* Sets a field for one call. */
#define assert_refuses(field, value, ...)                                                          \
    do {                                                                                           \
        __typeof__(field) kept = (field);                                                          \
        (field) = (value);                                                                         \
        assert_fails(forward(p, NULL), MW_ERROR_ARGUMENT, __VA_ARGS__);                            \
        (field) = kept;                                                                            \
    } while (0)

static void run_refusals(test_rank *self)
{
    problem *p = open_problem(self, 3);
    assert_refuses(p->gate_inputs.tokens, -1, "tokens is -1");
    assert_refuses(p->gate_inputs.tokens, INT64_MAX / 2, "overflows");
    assert_refuses(p->gate_inputs.size, 0, "mw_gate_inputs");
    assert_refuses(p->gate_inputs.x, NULL, "\"x\"", "null");
    assert_refuses(p->gate_inputs.dtype, MW_INT32, "x is int32");
    assert_refuses(p->gate_inputs.weight.data, NULL, "gate weight", "null");
    assert_refuses(p->gate_inputs.weight.stride, -1, "gate weight", "stride");
    assert_refuses(p->gate_inputs.image_mask, (const uint8_t *)"\1\0\1", "no bias_vl");
    assert_refuses(p->routing.ids, NULL, "ids", "null");
    assert_refuses(p->experts.down.data, NULL, "down is null");
    assert_refuses(p->experts.shared_up_proj.data, NULL, "shared_up_proj", "null");
    assert_refuses(p->experts.shared_gate.dtype, MW_INT64, "\"shared_gate\" is int64");
    assert_refuses(p->launch.workers, -1, "workers");
    assert_true(tensor_is_poison(&p->y));

    mw_saved *saved = NULL;
    assert_ok(forward(p, &saved));
    p->gate_inputs.tokens = 2;
    assert_fails(backward(p, saved, ALL, 0), MW_ERROR_ARGUMENT, "saved values are for 3");
    p->gate_inputs.tokens = 3;
    p->ids[3] = E;
    assert_fails(backward(p, saved, ALL, 0), MW_ERROR_ARGUMENT, "token 1, slot 1 has id 6");
    mw_gate *gate = NULL;
    mw_gate_gradients g = {sizeof g, MW_GATE_WANT_X, .x = p->gradients[X].data};
    assert_ok(mw_gate_create(p->workspace, &gate_options, &gate));
    assert_fails(mw_gate_backward(gate, &p->gate_inputs, &p->routing, NULL, p->dweights, NULL, &g),
                 MW_ERROR_ARGUMENT, "token 1, slot 1 has id 6");
    for (int i = 0; i < INPUTS; i++)
        assert_true(tensor_is_poison(&p->gradients[i]));

    mw_block_options plain = {sizeof plain, NULL, H, I, E, .top_k = K};
    mw_block_destroy(p->block);
    assert_ok(mw_block_create(p->workspace, &plain, &p->block));
    assert_fails(forward(p, NULL), MW_ERROR_ARGUMENT, "shared_gate_proj is given");
    mw_gate_destroy(gate);
    mw_saved_release(saved);
    close_problem(p);
}

static void test_refusals(void **state)
{
    (void)state;
    ranks_run((test_ranks){.ranks = 1, .no_group = true}, run_refusals);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_values),
        cmocka_unit_test(test_gradients_are_added_once_on_several_ranks),
        cmocka_unit_test(test_reserved_passes_find_room),
        cmocka_unit_test(test_a_given_routing),
        cmocka_unit_test(test_refusals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
