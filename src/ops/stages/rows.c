/* The stages that work row by row. Their scratch holds three rows in fp32. */
#include <math.h>

#include "base/structs.h"
#include "ops/activation.h"
#include "ops/squares.h"
#include "ops/stages/common.h"

#define DEFAULT_EPSILON 1e-6F

/* The operands of both kinds. */
enum {
    FIRST,
    OUT,
    SECOND, /* b, or the weight */
    THIRD,  /* the bias */
    OPERANDS
};

typedef struct params {
    mw_elementwise_op op;
    mw_activation activation;
    float epsilon;
    int centred;
} params;

static void load(const mw_kernels *kernels, const mw_view *view, int64_t row, float *values)
{
    if (view->data)
        kernels->convert(mw_view_row(view, row), view->dtype, view->columns, values, MW_FLOAT32);
}

static void store(const mw_kernels *kernels, const float *values, const mw_view *view, int64_t row)
{
    kernels->convert(values, MW_FLOAT32, view->columns, mw_view_row(view, row), view->dtype);
}

static bool takes_two(const params *p)
{
    return p->op == MW_ACTIVATE ? p->activation.kind != MW_RELU2 : p->op != MW_COPY;
}

static mw_status run_elementwise(const mw_task *task)
{
    const params *p = task->params;
    const mw_kernels *kernels = NULL;
    mw_view views[OPERANDS];
    MW_TRY(mw_stages_operands(task, OPERANDS, takes_two(p) ? 3 : 2, views, &kernels));
    int64_t count = views[OUT].columns;
    float *a = task->scratch;
    float *b = a + count;
    float *result = p->op == MW_COPY ? a : b + count;
    mw_gated gated = {.gate = a, .up = takes_two(p) ? b : a, .step = 1, .count = count};
    for (int64_t row = 0; row < views[OUT].rows; row++) {
        load(kernels, &views[FIRST], row, a);
        load(kernels, &views[SECOND], row, b);
        if (p->op == MW_ACTIVATE)
            kernels->activate(&p->activation, &gated, result);
        for (int64_t i = 0; i < count && p->op == MW_ADD; i++)
            result[i] = a[i] + b[i];
        for (int64_t i = 0; i < count && p->op == MW_MULTIPLY; i++)
            result[i] = a[i] * b[i];
        store(kernels, result, &views[OUT], row);
    }
    return MW_OK;
}

static double mean_of(const float *values, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += values[i];
    return sum / (double)count;
}

/* For a row whose squares, or differences from `centre`, leave the range of fp32. */
static void normalise_wide(float *values, int64_t count, double centre, double epsilon)
{
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += (values[i] - centre) * (values[i] - centre);
    double scale = 1 / sqrt(squares / (double)count + epsilon);
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)((values[i] - centre) * scale);
}

static mw_status run_norm(const mw_task *task)
{
    const params *p = task->params;
    const mw_kernels *kernels = NULL;
    mw_view views[OPERANDS];
    MW_TRY(mw_stages_operands(task, OPERANDS, 2, views, &kernels));
    int64_t count = views[OUT].columns;
    float *values = task->scratch;
    float *weight = values + count;
    float *bias = weight + count;
    for (int64_t i = 0; i < count; i++) {
        weight[i] = 1;
        bias[i] = 0;
    }
    load(kernels, &views[SECOND], 0, weight);
    load(kernels, &views[THIRD], 0, bias);
    for (int64_t row = 0; row < views[OUT].rows; row++) {
        load(kernels, &views[FIRST], row, values);
        double centre = p->centred ? mean_of(values, count) : 0;
        for (int64_t i = 0; i < count && p->centred; i++)
            values[i] = (float)(values[i] - centre);
        float squares = kernels->dot(values, MW_FLOAT32, values, MW_FLOAT32, count);
        float mean_square = squares / (float)count + p->epsilon;
        float scale = 1 / sqrtf(mean_square);
        if (!mw_squares_fit(mean_square)) {
            load(kernels, &views[FIRST], row, values);
            normalise_wide(values, count, centre, p->epsilon);
            scale = 1;
        }
        for (int64_t i = 0; i < count; i++)
            values[i] = values[i] * scale * weight[i] + bias[i];
        store(kernels, values, &views[OUT], row);
    }
    return MW_OK;
}

static mw_status add(mw_graph *graph, const char *name, const mw_task_type *type, const params *p,
                     mw_access *accesses, int64_t columns)
{
    accesses[OUT].mode = MW_WRITE;
    MW_TRY(mw_stages_output(graph, name, accesses[FIRST].tensor, columns, &accesses[OUT].tensor));
    return mw_stages_add(graph, type,
                         (mw_stage_spec){.name = name,
                                         .params = p,
                                         .params_bytes = sizeof *p,
                                         .accesses = accesses,
                                         .access_count = OPERANDS,
                                         .scratch_bytes = 3 * columns * (int64_t)sizeof(float)});
}

static mw_status add_elementwise(mw_graph *graph, const mw_elementwise_spec *spec,
                                 mw_access *accesses)
{
    static const mw_task_type type = {
        .size = sizeof type, .name = "mw.elementwise", .run = run_elementwise};
    params p = {.op = spec->op, .activation = spec->activation};
    mw_tensor_spec a;
    if ((unsigned)spec->op > MW_ACTIVATE)
        return mw_fail(MW_ERROR_ARGUMENT, "op %d is unknown", (int)spec->op);
    MW_TRY(mw_activation_read(&p.activation));
    MW_TRY(mw_stages_operand(graph, "a", spec->a, 0, &a));
    if (takes_two(&p))
        MW_TRY(mw_stages_operand(graph, "b", spec->b, a.columns, &a));
    else if (spec->b)
        return mw_fail(MW_ERROR_ARGUMENT, "its op takes no `b`");
    return add(graph, spec->name, &type, &p, accesses, a.columns);
}

mw_tensor mw_graph_elementwise(mw_graph *graph, const mw_elementwise_spec *given)
{
    mw_elementwise_spec spec;
    mw_status status = mw_struct_read("mw_elementwise_spec", given, sizeof spec, &spec);
    mw_access accesses[OPERANDS] = {{.tensor = spec.a}, {.tensor = spec.out}, {.tensor = spec.b}};
    if (status == MW_OK)
        status = add_elementwise(graph, &spec, accesses);
    return mw_stages_finish(graph, spec.name, status, accesses[OUT].tensor);
}

static mw_status add_norm(mw_graph *graph, const mw_norm_spec *spec, mw_access *accesses)
{
    static const mw_task_type type = {.size = sizeof type, .name = "mw.norm", .run = run_norm};
    params p = {.epsilon = spec->epsilon != 0 ? spec->epsilon : DEFAULT_EPSILON,
                .centred = spec->centred};
    mw_tensor_spec in;
    if (!(p.epsilon > 0))
        return mw_fail(MW_ERROR_ARGUMENT, "epsilon is %g; it must be positive", p.epsilon);
    MW_TRY(mw_stages_operand(graph, "in", spec->in, 0, &in));
    MW_TRY(mw_stages_vector(graph, "weight", spec->weight, in.columns));
    MW_TRY(mw_stages_vector(graph, "bias", spec->bias, in.columns));
    return add(graph, spec->name, &type, &p, accesses, in.columns);
}

mw_tensor mw_graph_norm(mw_graph *graph, const mw_norm_spec *given)
{
    mw_norm_spec spec;
    mw_status status = mw_struct_read("mw_norm_spec", given, sizeof spec, &spec);
    mw_access accesses[OPERANDS] = {{.tensor = spec.in},
                                    {.tensor = spec.out},
                                    {.tensor = spec.weight, .span = MW_ALL},
                                    {.tensor = spec.bias, .span = MW_ALL}};
    if (status == MW_OK)
        status = add_norm(graph, &spec, accesses);
    return mw_stages_finish(graph, spec.name, status, accesses[OUT].tensor);
}
