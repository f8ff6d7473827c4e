/* Rotary frequencies, and their cosines and sines at each token's position. */
#include <math.h>

#include "kernels/kernels.h"
#include "megaweave/decoder.h"
#include "ops/linear/tiler.h"

enum {
    OUT,
    POSITIONS,
    FREQUENCIES,
    /* A sine takes as long as element-wise work on so many elements. */
    SINE_COST = 64
};

/* The pair that makes so many turns in the original context. */
static double pair_with(const mw_rope_options *o, double turns)
{
    return (double)o->pairs * log(o->original_context / (2 * M_PI * turns)) / log(o->theta);
}

/* How much of the scaling a pair gets. */
static double share_of(const mw_rope_options *o, int64_t pair, double frequency)
{
    const double slow = o->slow_turns != 0 ? o->slow_turns : 1;
    const double fast = o->fast_turns != 0 ? o->fast_turns : o->scaling == MW_ROPE_YARN ? 32 : 4;
    if (o->scaling == MW_ROPE_LLAMA3)
        return (fast - o->original_context * frequency / (2 * M_PI)) / (fast - slow);
    if (o->scaling != MW_ROPE_YARN)
        return o->scaling == MW_ROPE_LINEAR;
    double low = pair_with(o, fast);
    double high = pair_with(o, slow);
    low = fmax(o->exact_range ? low : floor(low), 0);
    high = fmin(o->exact_range ? high : ceil(high), 2 * (double)o->pairs - 1);
    return ((double)pair - low) / fmax(high - low, 0.001);
}

mw_status mw_rope_frequencies(const mw_rope_options *given, float *frequencies)
{
    mw_rope_options o;
    MW_TRY(mw_struct_read("mw_rope_options", given, sizeof o, &o));
    MW_TRY(mw_check_range("pairs", o.pairs, 1, MW_MAX_WIDTH));
    MW_TRY(mw_check_range("scaling", o.scaling, 0, MW_ROPE_LLAMA3));
    if (!frequencies || !(o.theta > 1) || (o.scaling && !(o.factor > 0)) ||
        (o.scaling >= MW_ROPE_YARN && !(o.original_context > 0)))
        return mw_fail(MW_ERROR_ARGUMENT, "frequencies need memory and a theta above 1, and their "
                                          "scaling a positive factor and original context");
    for (int64_t pair = 0; pair < o.pairs; pair++) {
        const double plain = pow(o.theta, -(double)pair / (double)o.pairs);
        const double share = fmin(fmax(share_of(&o, pair, plain), 0), 1);
        frequencies[pair] = (float)(share > 0 ? plain * (1 - share + share / o.factor) : plain);
    }
    return MW_OK;
}

/* The angle is rounded to fp32, as it was when the model was trained. */
static mw_status run(const mw_task *task)
{
    const mw_kernels *kernels = NULL;
    const float scale = *(const float *)task->params;
    const mw_view out = mw_task_operand(task, OUT);
    const mw_view given = mw_task_operand(task, FREQUENCIES);
    const int64_t *positions = mw_task_operand(task, POSITIONS).data;
    float *frequencies = task->scratch;
    MW_TRY(mw_kernels_get(&kernels));
    kernels->convert(given.data, given.dtype, given.columns, frequencies, MW_FLOAT32);
    for (int64_t row = 0; row < out.rows; row++) {
        float *cosines = mw_view_row(&out, row);
        for (int64_t i = 0; i < given.columns; i++) {
            const float angle = (float)positions[row] * frequencies[i];
            cosines[i] = cosf(angle) * scale;
            cosines[given.columns + i] = sinf(angle) * scale;
        }
    }
    return MW_OK;
}

static mw_cut cut(const mw_task *group)
{
    const mw_region out = mw_task_region(group, OUT);
    return mw_cut_rows(group, out.rows, out.columns * SINE_COST);
}

static mw_status add(mw_graph *graph, const mw_angles_spec *spec, mw_tensor *out)
{
    static const mw_task_type type = {sizeof type, "mw.angles", run, .cut = cut};
    const float scale = spec->scale != 0 ? spec->scale : 1;
    mw_tensor_spec frequencies;
    MW_TRY(mw_node_required(graph, spec->positions));
    MW_TRY(mw_node_rows(graph, "positions", spec->positions, 0, MW_INT64, 1));
    MW_TRY(mw_node_operand(graph, "frequencies", spec->frequencies, 0, 0, &frequencies));
    MW_TRY(mw_node_required(graph, spec->frequencies));
    const int64_t pairs = frequencies.columns;
    MW_TRY(mw_node_vector(graph, "frequencies", spec->frequencies, 0, pairs));
    MW_TRY(mw_node_output(graph, spec->name, spec->positions, MW_FLOAT32, 2 * pairs, out));
    const mw_access accesses[] = {[OUT] = mw_by_rows(*out, MW_WRITE),
                                  [POSITIONS] = mw_by_rows(spec->positions, MW_READ),
                                  [FREQUENCIES] = mw_whole(spec->frequencies)};
    mw_node_stage(graph, &type,
                  (mw_stage_spec){.name = spec->name,
                                  .params = &scale,
                                  .params_bytes = sizeof scale,
                                  .accesses = accesses,
                                  .access_count = FREQUENCIES + 1,
                                  .groups = 1,
                                  .scratch_bytes = pairs * (int64_t)sizeof(float),
                                  .cut = true});
    return MW_OK;
}

mw_tensor mw_graph_angles(mw_graph *graph, const mw_angles_spec *given)
{
    mw_angles_spec spec;
    mw_tensor out = 0;
    mw_status status = mw_struct_read("mw_angles_spec", given, sizeof spec, &spec);
    if (status == MW_OK)
        status = add(graph, &spec, &out);
    return mw_node_finish(graph, spec.name, status, out);
}
