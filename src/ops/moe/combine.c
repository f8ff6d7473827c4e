/* At home: each token's results, from this rank and from others, summed in slot order. Scratch
 * holds an address and a float for each of the K slots and the addend. */
#include "ops/collective/slices.h"
#include "ops/linear/tiler.h"
#include "ops/moe/cuda/jobs.h"
#include "ops/moe/tasks.h"
#include "ops/moe/traffic.h"

static mw_status sum_results(const mw_task *task, const mw_kernels *kernels, int64_t token,
                             const int64_t *positions)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    const mw_moe_record *records = mw_moe_data(task, MOE_RECORDS);
    const float **rows = (const float **)task->scratch;
    float *weights = (float *)(rows + layer->shape.top_k + 1);
    int64_t terms = 0;
    for (int64_t k = 0; k < layer->shape.top_k; k++) {
        if (positions[k] < 0)
            continue;
        rows[terms] = mw_moe_find_result(task, positions[k], MOE_RESULTS, MOE_RESULTS_IN);
        weights[terms++] = layer->is_backward ? 1 : records[positions[k]].weight;
    }
    if (mw_moe_data(task, MOE_ADDEND)) {
        rows[terms] = (const float *)mw_view_row(mw_moe_view(task, MOE_ADDEND), token) +
                      layer->shape.first_column;
        weights[terms++] = 1;
    }
    const mw_view *sum = mw_moe_view(task, MOE_SUM);
    const mw_view own = {(char *)mw_view_row(sum, token) + layer->shape.first_column * 4,
                         sum->dtype, 1, layer->shape.columns};
    kernels->sum_rows(rows, weights, terms, own.columns, own.data, own.dtype);
    if (!layer->shape.slices)
        return MW_OK;
    return mw_slice_send(task, layer->tensors[MOE_SUM],
                         mw_slice_grains(layer->shape.hidden, MW_SLICE_GRAIN), &own);
}

static void gather_scores(const mw_task *task, const mw_kernels *kernels, int64_t token,
                          const int64_t *positions)
{
    const mw_view *out = mw_moe_view(task, MOE_ROUTING_GRADIENT);
    float *scores = task->scratch;
    for (int64_t k = 0; k < out->columns; k++)
        scores[k] = mw_moe_find_score(task, positions[k]);
    kernels->convert(scores, MW_FLOAT32, out->columns, mw_view_row(out, token), out->dtype);
}

static mw_status combine(const mw_task *task)
{
    const int64_t *positions = mw_moe_data(task, MOE_POSITIONS);
    int64_t top_k = mw_moe_layer_of(task)->shape.top_k;
    const mw_region tokens = task->piece;
    const mw_kernels *kernels = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    for (int64_t token = tokens.row; token < tokens.row + tokens.rows; token++) {
        if (mw_moe_has_results(task))
            MW_TRY(sum_results(task, kernels, token, positions + token * top_k));
        if (mw_moe_has_scores(task))
            gather_scores(task, kernels, token, positions + token * top_k);
    }
    return MW_OK;
}

static mw_cut cut(const mw_task *group)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(group)->shape;
    bool is_wanted = mw_moe_has_results(group) || mw_moe_has_scores(group);
    return mw_cut_rows(group, is_wanted ? mw_moe_view(group, MOE_IDS)->rows : 0,
                       shape->columns * shape->top_k);
}

static void narrow(const mw_task *task, int access, mw_tensor tensor, mw_region *region)
{
    (void)access;
    const mw_tensor *tensors = mw_moe_layer_of(task)->tensors;
    if (tensor != tensors[MOE_SUM] && tensor != tensors[MOE_ROUTING_GRADIENT] &&
        tensor != tensors[MOE_POSITIONS] && tensor != tensors[MOE_ADDEND])
        return;
    mw_region tokens =
        mw_moe_layer_of(task)->is_on_gpu ? mw_moe_combined_tokens(task) : task->piece;
    region->row = tokens.row;
    region->rows = tokens.rows;
}

const mw_task_type mw_moe_task_combine = {.size = sizeof(mw_task_type),
                                          .name = "moe.combine",
                                          .run = combine,
                                          .region = narrow,
                                          .cut = cut};
