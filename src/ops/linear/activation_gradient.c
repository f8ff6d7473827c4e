/* Back through the activation, in place: from the gradient of act(g, u) to those of g, u and the
 * row's factor. */
#include <math.h>
#include <string.h>

#include "ops/linear/feed_forward.h"

enum {
    HIDDEN,
    PRE_GRADIENT,
    SCORES,
    SAVED,
    FACTORS,
    ROW_OPERANDS,
    DY = ROW_OPERANDS,
    DOWN_BIAS = DY + MW_SOURCE_ACCESSES,
    ACCESSES
};

typedef struct params {
    mw_linear_common common;
    int64_t hidden_size, count;
    mw_condition has_gradient;
    mw_activation activation;
    mw_tensor tensors[ROW_OPERANDS];
    mw_tensor wants_scores;
    bool interleaved, has_logits;
} params;

static mw_gated gated(const params *p, float *row)
{
    if (p->activation.kind == MW_RELU2)
        return (mw_gated){NULL, row, 1, p->count};
    return p->interleaved ? (mw_gated){row, row + 1, 2, p->count}
                          : (mw_gated){row, row + p->count, 1, p->count};
}

static mw_status run(const mw_task *task)
{
    const params *p = task->params;
    const mw_kernels *kernels = NULL;
    const int64_t rows = task->piece.rows;
    mw_view views[ROW_OPERANDS];
    mw_rows dy;
    MW_TRY(mw_kernels_get(&kernels));
    for (int i = 0; i < ROW_OPERANDS; i++)
        MW_TRY(mw_node_piece(task, i, p->tensors[i], rows, &views[i]));
    MW_TRY(mw_source_rows(task, p->common.sources[0], DY, rows, &dy));
    const mw_view *kept = &views[views[SAVED].data ? SAVED : PRE_GRADIENT];
    const float *factors = views[FACTORS].data;
    float *scores = views[SCORES].data;
    mw_weight bias = mw_task_weight(task, DOWN_BIAS);
    bool has_gradient = mw_condition_holds(task, &p->has_gradient);

    for (int64_t row = 0; row < rows; row++) {
        float *hidden = mw_view_row(&views[HIDDEN], row);
        if (!has_gradient)
            memset(hidden, 0, (size_t)p->count * sizeof *hidden);
        mw_gated pre = gated(p, mw_view_row(kept, row));
        mw_gated gradient = gated(p, mw_view_row(&views[PRE_GRADIENT], row));
        double given = factors ? factors[row] : 1;
        double factor = p->has_logits ? 1 / (1 + exp(-given)) : given;
        float score =
            kernels->activate_backward(&p->activation, &pre, (float)factor, hidden, &gradient);
        if (bias.data && dy.table && mw_task_has(task, p->wants_scores))
            score += kernels->dot(dy.table[row], dy.dtype, bias.data, bias.dtype, p->hidden_size);
        if (scores)
            scores[row] = p->has_logits ? (float)(score * factor / (1 + exp(given))) : score;
    }
    return MW_OK;
}

static mw_cut cut(const mw_task *group)
{
    const params *p = group->params;
    if (!mw_condition_holds(group, &p->common.when))
        return (mw_cut){0};
    return mw_cut_rows(group, mw_task_region(group, HIDDEN).rows, p->count);
}

void mw_ffn_add_activation_gradient(mw_graph *graph, const mw_ffn *ffn, mw_linear_common common,
                                    mw_condition has_gradient)
{
    static const mw_task_type type = {sizeof type, "linear.activation_gradient", run, .cut = cut};
    mw_tensor_spec hidden;
    params p = {.common = common,
                .hidden_size = ffn->hidden_size,
                .count = ffn->intermediate_size,
                .has_gradient = has_gradient,
                .activation = ffn->activation,
                .tensors = {ffn->hidden, ffn->pre_gradient, ffn->scores, ffn->saved,
                            ffn->row_logits ? ffn->row_logits : ffn->row_weights},
                .wants_scores = ffn->wants_scores,
                .interleaved = ffn->interleaved,
                .has_logits = ffn->row_logits};
    mw_access accesses[ACCESSES] = {[DOWN_BIAS] = {ffn->weights[FFN_DOWN_BIAS]}};
    for (int i = 0; i < ROW_OPERANDS; i++)
        accesses[i] = mw_by_rows(p.tensors[i], i < SCORES    ? MW_UPDATE
                                               : i == SCORES ? MW_WRITE
                                                             : MW_READ);
    mw_graph_require(graph, mw_source_declare(graph, ffn->dy, ffn->hidden_size, false, MW_AXIS_ROWS,
                                              accesses + DY));
    mw_graph_require(graph, mw_node_operand(graph, "hidden", ffn->hidden, 0, 0, &hidden));
    p.common.tiling.bounds = hidden.bounds;
    mw_linear_stage(graph, &type, ffn->first_expert,
                    (mw_stage_spec){.name = "back activation",
                                    .params = &p,
                                    .params_bytes = sizeof p,
                                    .accesses = accesses,
                                    .access_count = ACCESSES,
                                    .groups = hidden.bounds ? 0 : 1});
}
