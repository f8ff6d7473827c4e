/* The ready-made stages against float64. Those that span ranks are tested with the runtime. */
#include <math.h>

#include "support/graphs.h"
#include "support/random.h"
#include "support/tensor.h"

enum {
    IN = 1,
    SECOND,
    VECTOR,
    OUT,
    ROWS = 150,
    DEPTH = 37,
    WIDE = 70
};

typedef struct fixture {
    mw_graph *graph;
    tensor tensors[OUT + 1];
} fixture;

static fixture begin(mw_dtype dtype, int64_t parts, int64_t second_rows, int64_t second_columns,
                     int64_t out_columns)
{
    static const char *const names[] = {"", "in", "second", "vector", "out"};
    const int64_t rows[] = {0, ROWS, second_rows, 1, ROWS};
    const int64_t columns[] = {0, DEPTH, second_columns, out_columns, out_columns};
    fixture f = {.graph = new_graph(1)};
    uint64_t seed = 1;
    for (int t = IN; t <= OUT; t++) {
        f.tensors[t] = (tensor){.dtype = dtype,
                                .shape = {1, rows[t], columns[t]},
                                .strides = {0, columns[t] + 3, 1},
                                .offset = parts % 2};
        tensor_allocate(&f.tensors[t]);
        for (int64_t i = 0; i < rows[t] * columns[t] && t != OUT; i++)
            tensor_set(&f.tensors[t], i, 0.5 + random_unit(&seed));
        TENSOR(f.graph, names[t], t == OUT ? MW_ROLE_OUTPUT : MW_ROLE_INPUT, dtype, rows[t],
               columns[t], .parts = t == IN ? parts : 0, .grain = 4);
    }
    return f;
}

static double at(const fixture *f, int t, int64_t row, int64_t column)
{
    return tensor_get(&f->tensors[t], row * f->tensors[t].shape[2] + column);
}

typedef double reference(const fixture *f, int variant, int64_t row, int64_t column);

static void check(fixture *f, reference *exact, int variant)
{
    static const double tolerances[] = {1e-5, 1e-2, 2e-3};
    mw_workspace *workspace = NULL;
    mw_argument arguments[OUT + 1] = {0};
    for (int t = IN; t <= OUT; t++)
        arguments[t] = (mw_argument){t,
                                     {.data = f->tensors[t].data,
                                      .dtype = f->tensors[t].dtype,
                                      .stride = f->tensors[t].strides[1]}};
    assert_ok(mw_workspace_create(NULL, &workspace));
    mw_program *program = program_of(workspace, f->graph);
    assert_ok(mw_program_run(program, SPEC(mw_call, arguments, OUT + 1,
                                           SPEC(mw_launch_options, .workers = 3, .checked = 1))));
    double error = 0;
    double norm = 0;
    int64_t columns = f->tensors[OUT].shape[2];
    for (int64_t i = 0; i < ROWS * columns; i++) {
        double value = exact(f, variant, i / columns, i % columns);
        error = hypot(error, value - tensor_get(&f->tensors[OUT], i));
        norm = hypot(norm, value);
    }
    assert_true(error <= norm * tolerances[f->tensors[OUT].dtype]);
    mw_program_destroy(program);
    mw_workspace_destroy(workspace);
    for (int t = IN; t <= OUT; t++)
        tensor_free(&f->tensors[t]);
}

static double exact_product(const fixture *f, int in_out, int64_t row, int64_t column)
{
    double sum = at(f, VECTOR, 0, column);
    for (int64_t k = 0; k < DEPTH; k++)
        sum += at(f, IN, row, k) * (in_out ? at(f, SECOND, k, column) : at(f, SECOND, column, k));
    return sum;
}

static void products(void **state)
{
    (void)state;
    for (int i = 0; i < 12; i++) {
        int in_out = i % 2;
        fixture f =
            begin((mw_dtype)(i % 3), i / 2, in_out ? DEPTH : WIDE, in_out ? WIDE : DEPTH, WIDE);
        mw_graph_matmul(
            f.graph, SPEC(mw_matmul_spec, "product", IN, SECOND, VECTOR, OUT, in_out, i / 4 * 16L));
        check(&f, exact_product, in_out);
    }
}

static double exact_elementwise(const fixture *f, int op, int64_t row, int64_t column)
{
    double a = at(f, IN, row, column);
    double b = at(f, SECOND, row, column);
    double results[] = {a, a + b, a * b, a / (1 + exp(-a)) * b, a > 0 ? a * a : 0};
    return results[op];
}

static void elementwise(void **state)
{
    (void)state;
    for (int i = 0; i < 15; i++) {
        int op = i % 5;
        fixture f = begin((mw_dtype)(i % 3), i, ROWS, DEPTH, DEPTH);
        mw_tensor result = mw_graph_elementwise(
            f.graph,
            SPEC(mw_elementwise_spec, "op", op == 4 ? MW_ACTIVATE : (mw_elementwise_op)op, IN,
                 op % 4 ? SECOND : 0, .activation.kind = op == 4 ? MW_RELU2 : MW_SWIGLU));
        mw_graph_elementwise(f.graph, SPEC(mw_elementwise_spec, "narrow", .a = result, .out = OUT));
        check(&f, exact_elementwise, op);
    }
}

static double exact_norm(const fixture *f, int centred, int64_t row, int64_t column)
{
    double mean = 0;
    double square = 0;
    for (int64_t k = 0; k < DEPTH && centred; k++)
        mean += at(f, IN, row, k) / DEPTH;
    for (int64_t k = 0; k < DEPTH; k++)
        square += pow(at(f, IN, row, k) - mean, 2) / DEPTH;
    return (at(f, IN, row, column) - mean) / sqrt(square + 0.25) * at(f, SECOND, 0, column) +
           (centred ? at(f, VECTOR, 0, column) : 0);
}

static void norms(void **state)
{
    (void)state;
    for (int i = 0; i < 6; i++) {
        fixture f = begin((mw_dtype)(i % 3), i, 1, DEPTH, DEPTH);
        mw_graph_norm(
            f.graph, SPEC(mw_norm_spec, "norm", IN, SECOND, i % 2 ? VECTOR : 0, OUT, 0.25F, i % 2));
        check(&f, exact_norm, i % 2);
    }
}

static void norms_at_the_ends_of_the_range(void **state)
{
    (void)state;
    static const struct {
        float size, epsilon;
    } cases[] = {{1e20F, 0.25F}, {3e38F, 0.25F}, {1e-22F, 0x1p-149F}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        const bool centred = i % 2;
        const double size = cases[i / 2].size;
        float in[4] = {(float)size, (float)size, (float)size, (float)-size};
        float out[4] = {0};
        mw_workspace *workspace = NULL;
        mw_graph *g = new_graph(1);
        mw_argument arguments[] = {
            {TENSOR(g, "in", MW_ROLE_INPUT, .columns = 4), {.data = in, .rows = 1}},
            {TENSOR(g, "out", MW_ROLE_OUTPUT, .columns = 4), {.data = out, .rows = 1}}};
        mw_graph_norm(g, SPEC(mw_norm_spec, "norm", arguments[0].tensor, 0, 0, arguments[1].tensor,
                              cases[i / 2].epsilon, centred));
        assert_ok(mw_workspace_create(NULL, &workspace));
        mw_program *program = program_of(workspace, g);
        assert_ok(mw_program_run(program, SPEC(mw_call, arguments, 2)));
        const double rms = sqrt(size * size * (centred ? 0.75 : 1) + cases[i / 2].epsilon);
        for (int k = 0; k < 4; k++)
            assert_true(fabs(out[k] - (in[k] - (centred ? size / 2 : 0)) / rms) < 1e-6);
        mw_program_destroy(program);
        mw_workspace_destroy(workspace);
    }
}

static void operands_that_do_not_fit_are_named(void **state)
{
    (void)state;
    const char *texts[] = {"\"in\" has 3 columns, and needs 4", "`b` is no tensor",
                           "\"second\" needs one row", "no result of mw_graph_put"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        mw_graph *g = new_graph(1);
        TENSOR(g, "in", MW_ROLE_INPUT, .columns = i == 2 ? 4 : 3);
        TENSOR(g, "second", MW_ROLE_INPUT, .rows = 2, .columns = 4);
        mw_tensor outs[] = {
            i == 0 ? mw_graph_matmul(g, SPEC(mw_matmul_spec, "bad", IN, SECOND)) : 0,
            i == 1 ? mw_graph_elementwise(g, SPEC(mw_elementwise_spec, "bad", MW_ADD, IN)) : 0,
            i == 2 ? mw_graph_norm(g, SPEC(mw_norm_spec, "bad", IN, SECOND)) : 0,
            i == 3 ? mw_graph_reduce(g, "bad", IN, 0) : 0};
        assert_int_equal(outs[i], 0);
        assert_fails(compile_only(g), MW_ERROR_ARGUMENT, "stage \"bad\"", texts[i]);
    }
}

static void an_output_with_more_rows_is_refused(void **state)
{
    (void)state;
    float values[20] = {0};
    mw_workspace *workspace = NULL;
    mw_graph *g = new_graph(1);
    mw_tensor in = TENSOR(g, "in", MW_ROLE_INPUT, .columns = 1, .parts = 8, .grain = 4);
    mw_tensor out = TENSOR(g, "out", MW_ROLE_OUTPUT, .columns = 1);
    mw_graph_elementwise(g, SPEC(mw_elementwise_spec, "copy", .a = in, .out = out));
    assert_ok(mw_workspace_create(NULL, &workspace));
    mw_program *program = program_of(workspace, g);
    mw_argument arguments[] = {{in, {.data = values, .rows = 8}},
                               {out, {.data = values + 8, .rows = 12}}};
    assert_fails(mw_program_run(program, SPEC(mw_call, arguments, 2)), MW_ERROR_ARGUMENT,
                 "\"out\" has 12 rows, and \"in\" has 8");
    mw_program_destroy(program);
    mw_workspace_destroy(workspace);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(products),
                                       cmocka_unit_test(elementwise),
                                       cmocka_unit_test(norms),
                                       cmocka_unit_test(norms_at_the_ends_of_the_range),
                                       cmocka_unit_test(an_output_with_more_rows_is_refused),
                                       cmocka_unit_test(operands_that_do_not_fit_are_named)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
