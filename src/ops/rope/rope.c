/* What a head of queries or keys goes through before attention: a norm, a clamp and a rotation. */
#include <math.h>
#include <string.h>

#include "megaweave/decoder.h"
#include "ops/norm/norm.h"
#include "ops/rows.h"

enum {
    ANGLES = ROWS_OUT + 1,
    NORM_WEIGHT
};

typedef struct params {
    mw_rows_params rows;
    int64_t head_size, first;
    float epsilon, limit;
    int interleaved;
} params;

static void rotate(const float *in, const float *cosines, int64_t pairs, float *out)
{
    const float *sines = cosines + pairs;
    int64_t i = 0;
    for (; i + 4 <= pairs; i += 4) {
        const mw_four a = *(const mw_four *)(in + i);
        const mw_four b = *(const mw_four *)(in + pairs + i);
        *(mw_four *)(out + i) =
            a * *(const mw_four *)(cosines + i) - b * *(const mw_four *)(sines + i);
        *(mw_four *)(out + pairs + i) =
            b * *(const mw_four *)(cosines + i) + a * *(const mw_four *)(sines + i);
    }
    for (; i < pairs; i++) {
        const float a = in[i];
        const float b = in[pairs + i];
        out[i] = a * cosines[i] - b * sines[i];
        out[pairs + i] = b * cosines[i] + a * sines[i];
    }
}

static mw_status run(const mw_task *task)
{
    const params *p = task->params;
    const mw_kernels *kernels = NULL;
    mw_view views[ROWS_OPERANDS];
    MW_TRY(mw_rows_operands(task, views, &kernels));
    const mw_view *weight = &views[NORM_WEIGHT];
    const int64_t pairs = views[ANGLES].columns / 2;
    float *spare = task->scratch;
    for (int64_t row = 0; row < task->piece.rows; row++) {
        float *head = mw_view_row(&views[ROWS_OUT], row);
        mw_rows_load(kernels, &views[ROWS_IN], row, head);
        for (const float *end = head + p->rows.columns; head < end; head += p->head_size) {
            if (weight->data) {
                float scale = mw_norm_scale(kernels, head, weight->columns, p->epsilon);
                kernels->times((mw_row){head}, (mw_row){weight->data, weight->dtype}, scale, false,
                               weight->columns, (mw_row){spare});
                memcpy(head, spare, (size_t)weight->columns * sizeof *head);
            }
            for (int64_t i = 0; i < p->head_size && p->limit != 0; i++)
                head[i] = fabsf(head[i]) > p->limit ? copysignf(p->limit, head[i]) : head[i];
            for (int64_t i = 0; i < 2 * pairs && p->interleaved; i++)
                spare[i % 2 * pairs + i / 2] = head[p->first + i];
            if (pairs)
                rotate(p->interleaved ? spare : head + p->first,
                       mw_view_row(&views[ANGLES], task->piece.row + row), pairs, head + p->first);
        }
    }
    return MW_OK;
}

static mw_status add(mw_graph *graph, const mw_rope_spec *spec, params *p)
{
    static const mw_task_type type = {sizeof type, "mw.rope", run, .cut = mw_rows_cut};
    mw_tensor_spec in;
    mw_tensor_spec angles = {0};
    mw_tensor_spec weight = {0};
    MW_TRY(mw_node_operand(graph, "in", spec->in, 0, 0, &in));
    if (spec->angles)
        MW_TRY(mw_node_operand(graph, "angles", spec->angles, 0, 0, &angles));
    if (spec->norm_weight)
        MW_TRY(mw_node_operand(graph, "norm_weight", spec->norm_weight, 0, 0, &weight));
    MW_TRY(mw_node_rows(graph, "angles", spec->angles, spec->in, MW_FLOAT32, 0));
    MW_TRY(mw_node_vector(graph, "norm_weight", spec->norm_weight, 0, 0));
    MW_TRY(mw_check_range("head_size", spec->head_size, mw_max(1, weight.columns), in.columns));
    MW_TRY(mw_check_range("first", spec->first, 0, spec->head_size - angles.columns));
    if (in.columns % spec->head_size || angles.columns % 2 || in.parts > 1)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "it needs whole heads, whole pairs, and rows in one part");
    if (!(p->epsilon > 0) || !(p->limit >= 0))
        return mw_fail(MW_ERROR_ARGUMENT, "epsilon and limit cannot be negative");
    return mw_rows_add(graph, spec->name, &type, &p->rows, sizeof *p);
}

mw_tensor mw_graph_rope(mw_graph *graph, const mw_rope_spec *given)
{
    mw_rope_spec spec;
    mw_status status = mw_struct_read("mw_rope_spec", given, sizeof spec, &spec);
    params p = {{{spec.in, 0, spec.angles, spec.norm_weight}, .by_row = 2},
                spec.head_size,
                spec.first,
                spec.epsilon != 0 ? spec.epsilon : MW_DEFAULT_EPSILON,
                spec.limit,
                spec.interleaved};
    if (status == MW_OK)
        status = add(graph, &spec, &p);
    return mw_node_finish(graph, spec.name, status, p.rows.tensors[ROWS_OUT]);
}
