/* An MoE layer with its experts spread over ranks, forward and backward.
 *
 *     mwrun -n 2 moe_layer [TOKENS_A_RANK]
 *
 * Each rank draws the whole problem from one seed, so that it can check its results against
 * float64. It gives the library only its own tokens and its own experts. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <megaweave/megaweave.h>

enum {
    HIDDEN = 512,
    INTERMEDIATE = 256,
    EXPERTS = 16,
    TOP_K = 4,
    GATE_UP = 2 * INTERMEDIATE * HIDDEN, /* Elements of one expert's first matrix, */
    DOWN = HIDDEN * INTERMEDIATE,        /* and of its second. */
    TIMED_PASSES = 21
};

/* The inputs of all ranks, and which part of them is this rank's. */
typedef struct problem {
    long all_tokens, first_token, tokens, first_expert, experts;
    float *x, *dy, *routing_weights, *gate_up, *down;
    int32_t *ids;
} problem;

/* This rank's results: the output, and the gradients of the four inputs. */
enum {
    Y,
    D_X,
    D_ROUTING,
    D_GATE_UP,
    D_DOWN,
    RESULTS
};

typedef struct result {
    const char *name;
    long count;
    float *computed;
    double *exact;
} result;

static void check(mw_status status)
{
    if (status != MW_OK) {
        fprintf(stderr, "moe_layer: %s\n", mw_last_error());
        exit(EXIT_FAILURE);
    }
}

static void *zeros(long count, size_t size)
{
    void *memory = calloc((size_t)count + 1, size);
    if (!memory) {
        perror("moe_layer");
        exit(EXIT_FAILURE);
    }
    return memory;
}

static uint32_t draw(void)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 32);
}

static float *uniform(long count, double low, double high)
{
    float *values = zeros(count, sizeof *values);
    for (long i = 0; i < count; i++)
        values[i] = (float)(low + (high - low) * draw() / UINT32_MAX);
    return values;
}

static problem draw_problem(long tokens, long rank, long ranks)
{
    problem p = {.all_tokens = ranks * tokens, .first_token = rank * tokens, .tokens = tokens};
    p.first_expert = rank * EXPERTS / ranks;
    p.experts = (rank + 1) * EXPERTS / ranks - p.first_expert;
    p.x = uniform(p.all_tokens * HIDDEN, -1, 1);
    p.dy = uniform(p.all_tokens * HIDDEN, -1, 1);
    p.routing_weights = uniform(p.all_tokens * TOP_K, 0, 2.0 / TOP_K);
    p.gate_up = uniform((long)EXPERTS * GATE_UP, -0.1, 0.1);
    p.down = uniform((long)EXPERTS * DOWN, -0.1, 0.1);
    p.ids = zeros(p.all_tokens * TOP_K, sizeof *p.ids);
    for (long slot = 0; slot < p.all_tokens * TOP_K; slot++)
        p.ids[slot] = (int32_t)(draw() % EXPERTS);
    return p;
}

static result make_result(const char *name, long count)
{
    return (result){name, count, zeros(count, sizeof(float)), zeros(count, sizeof(double))};
}

/* Collective. A forward pass, and with `training` a backward pass too. */
static void run_layer(mw_moe *layer, const problem *p, const result *results, bool training)
{
    mw_moe_inputs inputs = {
        .size = sizeof inputs,
        .tokens = p->tokens,
        .x = p->x + p->first_token * HIDDEN,
        .ids = p->ids + p->first_token * TOP_K,
        .routing_weights = p->routing_weights + p->first_token * TOP_K,
        .dtype = MW_FLOAT32,
        .ids_dtype = MW_INT32,
        .routing_dtype = MW_FLOAT32,
        .layout = MW_LAYOUT_OUT_IN,
        .gate_up = {.data = p->gate_up + p->first_expert * GATE_UP, .dtype = MW_FLOAT32},
        .down = {.data = p->down + p->first_expert * DOWN, .dtype = MW_FLOAT32},
    };
    mw_moe_saved *saved = NULL;
    check(mw_moe_forward(layer, &inputs, NULL, results[Y].computed, training ? &saved : NULL));
    if (!training)
        return;

    mw_moe_gradients gradients = {
        .size = sizeof gradients,
        .wanted =
            MW_MOE_WANT_X | MW_MOE_WANT_ROUTING_WEIGHTS | MW_MOE_WANT_GATE_UP | MW_MOE_WANT_DOWN,
        .x = results[D_X].computed,
        .routing_weights = results[D_ROUTING].computed,
        .gate_up = {.data = results[D_GATE_UP].computed, .dtype = MW_FLOAT32},
        .down = {.data = results[D_DOWN].computed, .dtype = MW_FLOAT32},
    };
    const float *dy = p->dy + p->first_token * HIDDEN;
    check(mw_moe_backward(layer, &inputs, saved, dy, NULL, &gradients));
    mw_moe_saved_release(saved);
}

static double dot(const float *a, const float *b, long b_stride)
{
    double sum = 0;
    for (long h = 0; h < HIDDEN; h++)
        sum += (double)a[h] * b[h * b_stride];
    return sum;
}

static void add_scaled(double *sum, long sum_stride, double scale, const float *row, long stride)
{
    for (long h = 0; h < HIDDEN; h++)
        sum[h * sum_stride] += scale * row[h * stride];
}

/* Adds, in float64, what one choice of one token brings to this rank's results. */
static void add_exact(const problem *p, long slot, const result *results)
{
    long token = slot / TOP_K, expert = p->ids[slot];
    long t = token - p->first_token, e = expert - p->first_expert;
    bool own_token = t >= 0 && t < p->tokens, own_expert = e >= 0 && e < p->experts;
    const float *x = p->x + token * HIDDEN, *dy = p->dy + token * HIDDEN;
    double weight = p->routing_weights[slot];

    for (long i = 0; i < INTERMEDIATE && (own_token || own_expert); i++) {
        const float *gate_row = p->gate_up + expert * GATE_UP + i * HIDDEN;
        const float *up_row = gate_row + GATE_UP / 2;
        const float *down_column = p->down + expert * DOWN + i;
        double gate = dot(x, gate_row, 1), up = dot(x, up_row, 1);
        double sigmoid = 1 / (1 + exp(-gate)), activated = gate * sigmoid * up;
        double back = dot(dy, down_column, INTERMEDIATE);
        double d_gate = weight * back * up * sigmoid * (1 + gate * (1 - sigmoid));
        double d_up = weight * back * gate * sigmoid;
        if (own_token) {
            double *d_x = results[D_X].exact + t * HIDDEN, *y = results[Y].exact + t * HIDDEN;
            add_scaled(y, 1, weight * activated, down_column, INTERMEDIATE);
            add_scaled(d_x, 1, d_gate, gate_row, 1);
            add_scaled(d_x, 1, d_up, up_row, 1);
            results[D_ROUTING].exact[t * TOP_K + slot % TOP_K] += back * activated;
        }
        if (own_expert) {
            double *d_gate_row = results[D_GATE_UP].exact + e * GATE_UP + i * HIDDEN;
            double *d_down_column = results[D_DOWN].exact + e * DOWN + i;
            add_scaled(d_gate_row, 1, d_gate, x, 1);
            add_scaled(d_gate_row + GATE_UP / 2, 1, d_up, x, 1);
            add_scaled(d_down_column, INTERMEDIATE, weight * activated, dy, 1);
        }
    }
}

/* Prints each result's relative L2 error, and says whether all are within the promised 1e-5. */
static bool compare(const problem *p, const result *results, int rank)
{
    for (long slot = 0; slot < p->all_tokens * TOP_K; slot++)
        add_exact(p, slot, results);
    bool right = true;
    printf("rank %d, error against float64:", rank);
    for (const result *r = results; r < results + RESULTS; r++) {
        double difference = 0, size = 0;
        for (long i = 0; i < r->count; i++) {
            difference += pow(r->computed[i] - r->exact[i], 2);
            size += pow(r->exact[i], 2);
        }
        double error = difference == 0 ? 0 : sqrt(difference / size);
        printf(" %s %.1e,", r->name, error);
        right = right && error <= 1e-5;
    }
    printf(" %s\n", right ? "ok" : "WRONG");
    fflush(stdout);
    return right;
}

static double now(void)
{
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Collective. Rank 0 prints the median time of a pass, and the rate of all ranks together. */
static void measure(mw_shmem *group, mw_moe *layer, const problem *p, const result *results,
                    bool training)
{
    double seconds[TIMED_PASSES];
    for (int i = 0; i < TIMED_PASSES; i++) {
        check(mw_shmem_barrier(group));
        double began = now();
        run_layer(layer, p, results, training);
        check(mw_shmem_barrier(group));
        seconds[i] = now() - began;
    }
    qsort(seconds, TIMED_PASSES, sizeof *seconds, ascending);
    double median = seconds[TIMED_PASSES / 2];
    double flops = (training ? 18.0 : 6.0) * (double)p->all_tokens * TOP_K * HIDDEN * INTERMEDIATE;
    if (mw_shmem_rank(group) == 0)
        printf("%-18s %7.2f ms %9.0f tokens/s %7.1f GFLOP/s\n",
               training ? "forward + backward" : "forward", 1e3 * median,
               (double)p->all_tokens / median, 1e-9 * flops / median);
}

int main(int argc, char **argv)
{
    char *end = "";
    long tokens = argc > 1 ? strtol(argv[1], &end, 10) : 256;
    if (argc > 2 || *end || tokens < 1 || tokens > 1000000) {
        fprintf(stderr, "usage: mwrun -n RANKS moe_layer [TOKENS_A_RANK, from 1 to 1000000]\n");
        return 2;
    }

    /* The ranks form a group, the layers of a model share a workspace, and here is one layer. */
    mw_shmem *group = NULL;
    mw_workspace *workspace = NULL;
    mw_moe *layer = NULL;
    mw_moe_options options = {.size = sizeof options,
                              .hidden_size = HIDDEN,
                              .intermediate_size = INTERMEDIATE,
                              .experts = EXPERTS,
                              .top_k = TOP_K,
                              .activation = {.kind = MW_SWIGLU}};
    check(mw_shmem_open_from_environment(NULL, &group));
    check(mw_workspace_create(group, &workspace));
    check(mw_moe_create(workspace, &options, &layer));

    const char *instruction_set = NULL;
    check(mw_instruction_set(&instruction_set));
    int rank = mw_shmem_rank(group), ranks = mw_shmem_ranks(group);
    if (rank == 0)
        printf("Megaweave %s, %s, ranks: %d, workers a rank: %d\n"
               "%ld float32 tokens a rank, %d of %d experts each, sizes %d and %d\n",
               mw_version(), instruction_set, ranks, mw_default_workers(), tokens, TOP_K, EXPERTS,
               HIDDEN, INTERMEDIATE);
    fflush(stdout);

    problem p = draw_problem(tokens, rank, ranks);
    result results[RESULTS] = {
        [Y] = make_result("y", tokens * HIDDEN),
        [D_X] = make_result("d x", tokens * HIDDEN),
        [D_ROUTING] = make_result("d routing", tokens * TOP_K),
        [D_GATE_UP] = make_result("d gate_up", p.experts * GATE_UP),
        [D_DOWN] = make_result("d down", p.experts * DOWN),
    };
    run_layer(layer, &p, results, true);
    if (!compare(&p, results, rank))
        exit(EXIT_FAILURE);
    measure(group, layer, &p, results, false);
    measure(group, layer, &p, results, true);

    mw_moe_destroy(layer);
    mw_workspace_destroy(workspace);
    check(mw_shmem_close(group));
    for (int i = 0; i < RESULTS; i++) {
        free(results[i].computed);
        free(results[i].exact);
    }
    void *inputs[] = {p.x, p.dy, p.routing_weights, p.gate_up, p.down, p.ids};
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++)
        free(inputs[i]);
    return EXIT_SUCCESS;
}
