/* Low-rank adapters give what merged weights give, forward and backward. */
#include <math.h>

#include "support/graphs.h"
#include "support/random.h"

enum {
    T = 37,
    H = 24,
    INNER = 20,
    E = 5,
    K = 2,
    RANK = 3,
    MOST = E * 2 * INNER * H
};

static const int outputs[] = {2 * INNER, H};
static const int inputs[] = {H, INNER};

static float x[T * H], dy[T * H], routing[T * K];
static int64_t ids[T * K];
static float base[2][MOST], a[2][MOST], b[2][MOST], merged[2][MOST];

typedef struct results {
    float y[T * H], dx[T * H], weight[2][MOST], a[2][MOST], b[2][MOST];
} results;

static void fill(float *values, int count)
{
    static uint64_t seed = 1;
    for (int i = 0; i < count; i++)
        values[i] = (float)random_unit(&seed) / 4;
}

static void run(bool is_adapted, int recompute, results *r)
{
    mw_workspace *workspace = NULL;
    mw_moe *moe = NULL;
    mw_moe_saved *saved = NULL;
    mw_moe_inputs in = {sizeof in,
                        T,
                        x,
                        .ids = ids,
                        .ids_dtype = MW_INT64,
                        .routing_weights = routing,
                        .gate_up = {merged[0]},
                        .down = {merged[1]},
                        .recompute = recompute};
    mw_moe_gradients out = {sizeof out, MW_MOE_WANT_X | MW_MOE_WANT_GATE_UP | MW_MOE_WANT_DOWN,
                            r->dx, .gate_up = {r->weight[0]}, .down = {r->weight[1]}};
    if (is_adapted) {
        const mw_moe_parameter given[] = {{base[0]}, {base[1]}, {a[0]}, {b[0]}, {a[1]}, {b[1]}};
        mw_moe_parameter *places[] = {&in.gate_up,   &in.down,   &in.gate_up_a,
                                      &in.gate_up_b, &in.down_a, &in.down_b};
        for (size_t i = 0; i < sizeof given / sizeof *given; i++)
            *places[i] = given[i];
        out = (mw_moe_gradients){sizeof out,
                                 MW_MOE_WANT_X | MW_MOE_WANT_GATE_UP_A | MW_MOE_WANT_GATE_UP_B |
                                     MW_MOE_WANT_DOWN_A | MW_MOE_WANT_DOWN_B,
                                 r->dx,
                                 .gate_up_a = {r->a[0]},
                                 .gate_up_b = {r->b[0]},
                                 .down_a = {r->a[1]},
                                 .down_b = {r->b[1]}};
    }
    const int64_t rank = is_adapted ? RANK : 0;
    const mw_launch_options launch = {sizeof launch, 3, .checked = true};
    assert_ok(mw_workspace_create(NULL, &workspace));
    assert_ok(mw_moe_create(workspace,
                            SPEC(mw_moe_options, .hidden_size = H, .intermediate_size = INNER,
                                 .experts = E, .top_k = K, .adapter_ranks = {rank, rank}),
                            &moe));
    assert_ok(mw_moe_forward(moe, &in, &launch, r->y, &saved));
    assert_ok(mw_moe_backward(moe, &in, saved, dy, &launch, &out));
    mw_moe_saved_release(saved);
    mw_moe_destroy(moe);
    mw_workspace_destroy(workspace);
}

static void assert_near(const float *got, const float *wanted, int count)
{
    double error = 0;
    double size = 0;
    for (int i = 0; i < count; i++) {
        error += pow(got[i] - wanted[i], 2);
        size += pow(wanted[i], 2);
    }
    assert_true(size > 0 && sqrt(error / size) < 1e-5);
}

/* Before the run it merges. After it, it takes the merged weight's gradient on to the factors. */
static void relate(int which, results *r)
{
    const int n = outputs[which];
    const int k = inputs[which];
    for (int at = 0; at < E * n * k; at++)
        for (int j = 0; j < RANK; j++) {
            const int in_a = (at / (n * k) * RANK + j) * k + at % k;
            const int in_b = at / k * RANK + j;
            if (r) {
                r->a[which][in_a] += b[which][in_b] * r->weight[which][at];
                r->b[which][in_b] += a[which][in_a] * r->weight[which][at];
            } else {
                merged[which][at] += (j ? 0 : base[which][at]) + b[which][in_b] * a[which][in_a];
            }
        }
}

static void results_and_gradients_are_those_of_merged_weights(void **state)
{
    (void)state;
    static results wanted;
    static results got;
    fill(x, T * H);
    fill(dy, T * H);
    fill(routing, T * K);
    for (int i = 0; i < T * K; i++)
        ids[i] = i * 7 % E - 1; /* Some are masked, and the last expert is idle. */
    for (int which = 0; which < 2; which++) {
        fill(base[which], MOST);
        fill(a[which], MOST);
        fill(b[which], MOST);
        relate(which, NULL);
    }
    run(false, 0, &wanted);
    relate(0, &wanted);
    relate(1, &wanted);
    for (int recompute = 0; recompute < 2; recompute++) {
        run(true, recompute, &got);
        assert_near(got.y, wanted.y, T * H);
        assert_near(got.dx, wanted.dx, T * H);
        for (int which = 0; which < 2; which++) {
            assert_near(got.a[which], wanted.a[which], MOST);
            assert_near(got.b[which], wanted.b[which], MOST);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(results_and_gradients_are_those_of_merged_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
