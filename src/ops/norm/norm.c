/* RMSNorm and LayerNorm. */
#include "ops/norm/norm.h"

#include <math.h>

#include "megaweave/stages.h"
#include "ops/rows.h"
#include "ops/squares.h"

enum {
    WEIGHT = ROWS_OUT + 1,
    BIAS
};

typedef struct params {
    mw_rows_params rows;
    float epsilon;
    int centred;
} params;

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

static float mean_square_of(const mw_kernels *kernels, const float *values, int64_t count,
                            float epsilon)
{
    return kernels->dot(values, MW_FLOAT32, values, MW_FLOAT32, count) / (float)count + epsilon;
}

float mw_norm_scale(const mw_kernels *kernels, float *values, int64_t count, float epsilon)
{
    float mean_square = mean_square_of(kernels, values, count, epsilon);
    if (mw_squares_fit(mean_square))
        return 1 / sqrtf(mean_square);
    normalise_wide(values, count, 0, epsilon);
    return 1;
}

static mw_status run(const mw_task *task)
{
    const params *p = task->params;
    const mw_kernels *kernels = NULL;
    mw_view views[ROWS_OPERANDS];
    MW_TRY(mw_rows_operands(task, views, &kernels));
    int64_t count = p->rows.columns;
    float *values = task->scratch;
    float *ones = values + count;
    float *result = ones + count;
    mw_row weight = views[WEIGHT].data ? (mw_row){views[WEIGHT].data, views[WEIGHT].dtype}
                                       : (mw_row){ones, MW_FLOAT32};
    for (int64_t i = 0; i < count && !views[WEIGHT].data; i++)
        ones[i] = 1;

    for (int64_t row = 0; row < task->piece.rows; row++) {
        mw_rows_load(kernels, &views[ROWS_IN], row, values);
        double centre = p->centred ? mean_of(values, count) : 0;
        for (int64_t i = 0; i < count && p->centred; i++)
            values[i] = (float)(values[i] - centre);
        float mean_square = mean_square_of(kernels, values, count, p->epsilon);
        float scale = 1 / sqrtf(mean_square);
        if (!mw_squares_fit(mean_square)) {
            mw_rows_load(kernels, &views[ROWS_IN], row, values);
            normalise_wide(values, count, centre, p->epsilon);
            scale = 1;
        }
        mw_rows_load(kernels, &views[BIAS], 0, result);
        kernels->times((mw_row){values}, weight, scale, views[BIAS].data, count, (mw_row){result});
        mw_rows_store(kernels, result, &views[ROWS_OUT], row);
    }
    return MW_OK;
}

static mw_status add(mw_graph *graph, const mw_norm_spec *spec, params *p)
{
    static const mw_task_type type = {sizeof type, "mw.norm", run, .cut = mw_rows_cut};
    mw_tensor_spec in;
    if (!(p->epsilon > 0))
        return mw_fail(MW_ERROR_ARGUMENT, "epsilon is %g; it must be positive", p->epsilon);
    MW_TRY(mw_node_operand(graph, "in", spec->in, 0, 0, &in));
    MW_TRY(mw_node_vector(graph, "weight", spec->weight, 0, in.columns));
    MW_TRY(mw_node_vector(graph, "bias", spec->bias, 0, in.columns));
    return mw_rows_add(graph, spec->name, &type, &p->rows, sizeof *p);
}

mw_tensor mw_graph_norm(mw_graph *graph, const mw_norm_spec *given)
{
    mw_norm_spec spec;
    mw_status status = mw_struct_read("mw_norm_spec", given, sizeof spec, &spec);
    params p = {{{spec.in, spec.out, spec.weight, spec.bias}, .by_row = 2},
                spec.epsilon != 0 ? spec.epsilon : MW_DEFAULT_EPSILON,
                spec.centred};
    if (status == MW_OK)
        status = add(graph, &spec, &p);
    return mw_node_finish(graph, spec.name, status, p.rows.tensors[ROWS_OUT]);
}
