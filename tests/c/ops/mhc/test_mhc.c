/* The C interface of mHC: values, schedules and refusals. Every launch is a checked one. */
#include <math.h>
#include <stdlib.h>

#include "reference.h"
#include "support/check.h"
#include "support/random.h"
#include "support/tensor.h"

typedef struct problem {
    mw_mhc_options options;
    mw_workspace *workspace;
    mw_mhc *mhc;
    mw_mhc_inputs inputs;
    tensor in[INPUTS], d_in[INPUTS], out[OUTPUTS], d_out[OUTPUTS], saved;
    uint64_t random;
} problem;

static tensor matrix(mw_dtype dtype, int64_t rows, int64_t columns)
{
    tensor made = {.dtype = dtype, .shape = {1, rows, columns}, .strides = {0, columns, 1}};
    tensor_allocate(&made);
    return made;
}

static void fill(problem *p, const tensor *t, double mean, double deviation)
{
    for (int64_t i = 0; i < tensor_count(t); i++)
        tensor_set(t, i, mean + deviation * random_unit(&p->random));
}

static mw_mhc_parameter parameter(const tensor *t)
{
    return (mw_mhc_parameter){t->data, t->dtype};
}

static problem *make(mw_mhc_options options, int64_t tokens, mw_dtype dtype)
{
    problem *p = calloc(1, sizeof *p);
    options.size = sizeof options;
    assert_ok(mw_workspace_create(NULL, &p->workspace));
    assert_ok(mw_mhc_create(p->workspace, &options, &p->mhc));
    options.sinkhorn_rounds = 20;
    options.epsilon = options.norm_epsilon = 1e-6F;
    p->options = options;
    const int64_t n = options.streams;
    const int64_t h = options.hidden_size;
    const int64_t logits = n * (options.last ? options.unshifted : 2 + n);
    const int64_t alphas = options.last ? options.unshifted : 3;
    const int64_t in_columns[] = {h, n * h, n, n, n * n, logits * n * h, alphas, logits, h};
    for (int i = 0; i < INPUTS; i++) {
        const mw_dtype its = i >= PRE && i <= MIX ? MW_FLOAT32 : dtype;
        p->in[i] = matrix(its, i < PHI ? tokens : 1, in_columns[i]);
        p->d_in[i] = matrix(its, i < PHI ? tokens : 1, in_columns[i]);
        fill(p, &p->in[i], i == PRE || i == ALPHA, i == PHI ? 1 / sqrt((double)(n * h)) : 0.5);
    }
    const int64_t mixes = options.last ? 0 : n;
    const int64_t out_columns[] = {n * h, logits ? n : 0, mixes, mixes * n, h};
    for (int i = 0; i < OUTPUTS; i++) {
        const mw_dtype its = i == R || i == BLOCK_INPUT ? dtype : MW_FLOAT32;
        p->out[i] = matrix(its, tokens, out_columns[i]);
        p->d_out[i] = matrix(its, tokens, out_columns[i]);
        fill(p, &p->d_out[i], 0, 1);
    }
    p->saved = matrix(MW_FLOAT32, tokens, logits ? logits + 1 : 0);
    p->inputs = (mw_mhc_inputs){.size = sizeof p->inputs,
                                .tokens = tokens,
                                .dtype = dtype,
                                .block_output = p->in[Y].data,
                                .residual = p->in[X].data,
                                .pre = (float *)p->in[PRE].data,
                                .post = (float *)p->in[POST].data,
                                .mix = (float *)p->in[MIX].data,
                                .phi = parameter(&p->in[PHI]),
                                .alpha = parameter(&p->in[ALPHA]),
                                .bias = parameter(&p->in[BIAS]),
                                .norm_weight = parameter(&p->in[GAMMA])};
    return p;
}

static void destroy(problem *p)
{
    for (int i = 0; i < INPUTS; i++) {
        tensor_free(&p->in[i]);
        tensor_free(&p->d_in[i]);
    }
    for (int i = 0; i < OUTPUTS; i++) {
        tensor_free(&p->out[i]);
        tensor_free(&p->d_out[i]);
    }
    tensor_free(&p->saved);
    mw_mhc_destroy(p->mhc);
    mw_workspace_destroy(p->workspace);
    free(p);
}

static mw_mhc_outputs outputs_of(const tensor *t, const tensor *saved)
{
    return (mw_mhc_outputs){sizeof(mw_mhc_outputs),
                            t[R].data,
                            (float *)t[NEW_PRE].data,
                            (float *)t[NEW_POST].data,
                            (float *)t[NEW_MIX].data,
                            t[BLOCK_INPUT].data,
                            saved ? (float *)saved->data : NULL};
}

static mw_status both_passes(problem *p, int workers, unsigned shuffle)
{
    const mw_launch_options launch = {
        .size = sizeof launch, .workers = workers, .checked = 1, .shuffle = shuffle};
    const mw_mhc_outputs outputs = outputs_of(p->out, &p->saved);
    const mw_mhc_outputs given = outputs_of(p->d_out, NULL);
    const tensor *d = p->d_in;
    const mw_mhc_gradients gradients = {sizeof gradients,
                                        d[Y].data,
                                        d[X].data,
                                        (float *)d[PRE].data,
                                        (float *)d[POST].data,
                                        (float *)d[MIX].data,
                                        d[PHI].data,
                                        d[ALPHA].data,
                                        d[BIAS].data,
                                        d[GAMMA].data};
    mw_status status = mw_mhc_forward(p->mhc, &p->inputs, &launch, &outputs);
    return status != MW_OK
               ? status
               : mw_mhc_backward(p->mhc, &p->inputs, &outputs, &given, &launch, &gradients);
}

/* A problem in float64. */
typedef struct exact {
    double *in[INPUTS], *out[OUTPUTS], *rounding;
} exact;

static double *widen(const tensor *t)
{
    double *values = calloc((size_t)tensor_count(t) + 1, sizeof *values);
    for (int64_t i = 0; i < tensor_count(t); i++)
        values[i] = tensor_get(t, i);
    return values;
}

/* Returns the loss whose gradients by the outputs are `d_out`. */
static double evaluate(const problem *p, const exact *e)
{
    for (int64_t t = 0; t < p->inputs.tokens; t++) {
        exact token;
        for (int i = 0; i < INPUTS; i++)
            token.in[i] = e->in[i] + (i < PHI ? t * p->in[i].shape[2] : 0);
        for (int i = 0; i < OUTPUTS; i++)
            token.out[i] = e->out[i] + t * p->out[i].shape[2];
        mhc_reference(&p->options, token.in, e->rounding + t * p->out[R].shape[2], token.out);
    }
    double loss = 0;
    for (int i = 0; i < OUTPUTS; i++)
        for (int64_t j = 0; j < tensor_count(&p->out[i]); j++)
            loss += e->out[i][j] * tensor_get(&p->d_out[i], j);
    return loss;
}

static double tolerance(mw_dtype dtype)
{
    return dtype == MW_FLOAT32 ? 1e-5 : dtype == MW_FLOAT16 ? 2e-3 : 1e-2;
}

static void check_output(const tensor *ours, const double *theirs)
{
    double error = 0;
    double size = 0;
    for (int64_t j = 0; j < tensor_count(ours); j++) {
        error += pow(tensor_get(ours, j) - theirs[j], 2);
        size += pow(theirs[j], 2);
    }
    assert_true(sqrt(error) <= tolerance(ours->dtype) * sqrt(size));
}

/* Along a random direction of unit variance, a gradient's error shows with about its L2 norm. */
static void check_gradient(problem *p, const exact *e, int input)
{
    const double step = 1e-6;
    const tensor *ours = &p->d_in[input];
    const uint64_t seed = p->random;
    double slope = 0;
    double size = 0;
    double difference = 0;
    for (int side = 1; side >= -1; side -= 2) {
        p->random = seed;
        for (int64_t j = 0; j < tensor_count(ours); j++) {
            const double direction = random_unit(&p->random);
            e->in[input][j] = tensor_get(&p->in[input], j) + side * step * direction;
            slope += direction * tensor_get(ours, j) / 2;
            size += pow(tensor_get(ours, j), 2) / 2;
        }
        difference += side * evaluate(p, e) / (2 * step);
    }
    for (int64_t j = 0; j < tensor_count(ours); j++)
        e->in[input][j] = tensor_get(&p->in[input], j);
    if (!(fabs(slope - difference) <= tolerance(ours->dtype) * sqrt(size)))
        fail_msg("the gradient of input %d has a slope of %.9g, not %.9g", input, slope,
                 difference);
}

static void check_values(problem *p)
{
    exact e = {.rounding = calloc((size_t)tensor_count(&p->out[R]) + 1, sizeof(double))};
    for (int i = 0; i < INPUTS; i++)
        e.in[i] = widen(&p->in[i]);
    for (int i = 0; i < OUTPUTS; i++)
        e.out[i] = widen(&p->out[i]);
    evaluate(p, &e);
    check_output(&p->out[R], e.out[R]);
    for (int64_t j = 0; j < tensor_count(&p->out[R]); j++)
        e.rounding[j] = tensor_get(&p->out[R], j) - e.out[R][j];
    evaluate(p, &e);
    for (int i = NEW_PRE; i < OUTPUTS; i++)
        check_output(&p->out[i], e.out[i]);
    for (int i = 0; i < INPUTS; i++)
        check_gradient(p, &e, i);
    for (int i = 0; i < INPUTS; i++)
        free(e.in[i]);
    for (int i = 0; i < OUTPUTS; i++)
        free(e.out[i]);
    free(e.rounding);
}

static void every_form_matches_float64(void **state)
{
    (void)state;
    static const struct {
        int64_t hidden, tokens;
        int streams;
    } shapes[] = {{5, 0, 4}, {3, 70, 2}, {67, 9, 8}, {130, 1, 5}, {2051, 2, 2}};
    for (int i = 0; i < 4 * (int)COUNT_OF(shapes); i++) {
        problem *p = make((mw_mhc_options){.hidden_size = shapes[i / 4].hidden,
                                           .streams = shapes[i / 4].streams,
                                           .unshifted = i % 2,
                                           .last = i / 2 % 2},
                          shapes[i / 4].tokens, (mw_dtype)(i % 3));
        assert_ok(both_passes(p, 2, 0));
        check_values(p);
        destroy(p);
    }
}

static void assert_same(const tensor *a, const tensor *b, int count)
{
    for (int i = 0; i < count; i++)
        assert_memory_equal(a[i].data, b[i].data, (size_t)a[i].bytes);
}

static void bits_do_not_depend_on_workers_or_schedules(void **state)
{
    (void)state;
    for (unsigned round = 0; round < 8; round++) {
        const mw_mhc_options options = {
            .hidden_size = round < 6 ? 700 : 3, .streams = 3, .unshifted = (int)round % 2};
        const int64_t tokens = round < 6 ? 37 : 4300;
        problem *serial = make(options, tokens, (mw_dtype)(round % 3));
        problem *p = make(options, tokens, (mw_dtype)(round % 3));
        assert_ok(both_passes(serial, 1, 0));
        assert_ok(both_passes(p, 1 + (int)round, 1 + round));
        assert_same(p->out, serial->out, OUTPUTS);
        assert_same(p->d_in, serial->d_in, INPUTS);
        destroy(serial);
        destroy(p);
    }
}

static void a_first_boundary_copies_the_embedding(void **state)
{
    (void)state;
    problem *p = make((mw_mhc_options){.hidden_size = 70, .streams = 3}, 1, MW_BFLOAT16);
    p->inputs.first = 1;
    assert_ok(both_passes(p, 2, 0));
    for (int64_t j = 0; j < tensor_count(&p->out[R]); j++)
        assert_true(tensor_get(&p->out[R], j) == tensor_get(&p->in[Y], j % 70));
    assert_true(isfinite(tensor_get(&p->d_in[Y], 69)));
    for (int i = X; i <= MIX; i++)
        assert_true(tensor_is_poison(&p->d_in[i]));
    destroy(p);
}

static void a_warm_pass_is_one_launch_and_allocates_nothing(void **state)
{
    (void)state;
    problem *p = make((mw_mhc_options){.hidden_size = 40, .streams = 4}, 30, MW_FLOAT32);
    mw_workspace_stats stats[2] = {{.size = sizeof *stats}, {.size = sizeof *stats}};
    for (int i = 0; i < 2; i++, p->inputs.tokens--) {
        assert_ok(both_passes(p, 2, 0));
        assert_ok(mw_workspace_query(p->workspace, &stats[i]));
    }
    assert_int_equal(stats[1].launches, stats[0].launches + 2);
    assert_int_equal(stats[1].growths, stats[0].growths);
    destroy(p);
}

static void bad_options_are_named(void **state)
{
    (void)state;
    static const struct {
        mw_mhc_options options;
        const char *text;
    } cases[] = {
        {{.hidden_size = 0}, "hidden_size is 0"},
        {{.hidden_size = INT64_MAX}, "hidden_size is 9223372036854775807"},
        {{.hidden_size = 8, .streams = 9}, "streams is 9"},
        {{.hidden_size = 8, .sinkhorn_rounds = -1}, "sinkhorn_rounds is -1"},
        {{.hidden_size = 8, .epsilon = -1}, "epsilon is -1"},
        {{.hidden_size = 8, .norm_epsilon = INFINITY}, "norm_epsilon is inf"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mw_mhc_options options = cases[i].options;
        mw_image *image = NULL;
        options.size = sizeof options;
        assert_fails(mw_mhc_plan(&options, 0, &image), MW_ERROR_ARGUMENT, cases[i].text);
    }
}

static void a_refused_call_writes_nothing_and_the_next_works(void **state)
{
    (void)state;
    problem *p = make((mw_mhc_options){.hidden_size = 20, .streams = 4}, 3, MW_FLOAT32);
    const mw_mhc_inputs good = p->inputs;
#define REFUSE(field, value, text)                                                                 \
    p->inputs.field = (value);                                                                     \
    assert_fails(both_passes(p, 1, 0), MW_ERROR_ARGUMENT, text);                                   \
    p->inputs = good
    REFUSE(size, 0, "mw_mhc_inputs");
    REFUSE(tokens, -1, "tokens is -1");
    REFUSE(tokens, INT64_MAX / 2, "overflows");
    REFUSE(dtype, MW_INT32, "dtype is int32");
    REFUSE(block_output, NULL, "block_output");
    REFUSE(residual, NULL, "residual is null");
    REFUSE(pre, NULL, "pre is null");
    REFUSE(phi.data, NULL, "phi");
    REFUSE(bias.dtype, MW_INT64, "bias's dtype is int64");
    mw_mhc_outputs outputs = outputs_of(p->out, NULL);
    outputs.mix = NULL;
    assert_fails(mw_mhc_forward(p->mhc, &good, NULL, &outputs), MW_ERROR_ARGUMENT, "new mix");
    assert_fails(mw_mhc_forward(p->mhc, &good, NULL, NULL), MW_ERROR_ARGUMENT, "outputs is null");
    assert_true(tensor_is_poison(&p->out[R]));

    outputs = outputs_of(p->out, NULL);
    assert_ok(mw_mhc_forward(p->mhc, &good, NULL, &outputs));
    const mw_mhc_gradients none = {.size = sizeof none};
    assert_fails(mw_mhc_backward(p->mhc, &good, &outputs, &outputs, NULL, &none), MW_ERROR_ARGUMENT,
                 "saved");
    REFUSE(norm_weight.data, NULL, "gradient of norm_weight");
    assert_true(tensor_is_poison(&p->d_in[Y]));
    assert_ok(both_passes(p, 1, 0));
    check_values(p);
    destroy(p);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_form_matches_float64),
        cmocka_unit_test(bits_do_not_depend_on_workers_or_schedules),
        cmocka_unit_test(a_first_boundary_copies_the_embedding),
        cmocka_unit_test(a_warm_pass_is_one_launch_and_allocates_nothing),
        cmocka_unit_test(bad_options_are_named),
        cmocka_unit_test(a_refused_call_writes_nothing_and_the_next_works),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
