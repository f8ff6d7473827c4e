/* R[i] = sum over j of mix[j][i] X[j] + post[i] y, and its gradients. A first boundary has no X,
 * and its post is 1. */
#include <string.h>

#include "kernels/gemm/gemm.h"
#include "ops/mhc/tasks.h"

/* Columns that the backward pass takes at a time, so that all streams' gradients stay in L1. It
 * fixes the bits. */
#define WIDTH ((int64_t)MHC_SLICE / 2)

/* The rows that enter R are numbered: X[0] to X[n - 1], and then y. */
static mw_row source(const mw_mhc_tile *tile, mw_mhc_port x, mw_mhc_port y, int64_t token,
                     int64_t j, int64_t column)
{
    return j < tile->shape.streams ? mw_mhc_row(tile, x, token, j * tile->shape.hidden + column)
                                   : mw_mhc_row(tile, y, token, column);
}

/* What source j counts in each stream of R, or the gradient of that. Null if it is absent. */
static float *source_weights(const mw_mhc_tile *tile, mw_mhc_port mix, mw_mhc_port post,
                             int64_t token, int64_t j)
{
    const int64_t n = tile->shape.streams;
    return j < n ? mw_mhc_row(tile, mix, token, j * n).data : mw_mhc_floats(tile, post, token);
}

mw_status mw_mhc_expand(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    const int64_t n = tile.shape.streams;
    for (int64_t t = tile.first; t < tile.end; t++) {
        mw_blend blend = {.outputs = (int)n};
        for (int64_t j = mw_mhc_has(&tile, MHC_X) ? 0 : n; j <= n; j++, blend.terms++) {
            const float *weights = source_weights(&tile, MHC_MIX, MHC_POST, t, j);
            blend.in[blend.terms] = source(&tile, MHC_X, MHC_Y, t, j, 0);
            for (int64_t i = 0; i < n; i++)
                blend.weights[i][blend.terms] = weights ? weights[i] : 1;
        }
        for (int64_t i = 0; i < n; i++)
            blend.out[i] = mw_mhc_row(&tile, MHC_R, t, i * tile.shape.hidden);
        tile.kernels->blend(&blend, tile.shape.hidden);
    }
    return MW_OK;
}

/* The backward pass's scratch. The packed gradients of phi v and the kernels' own follow it. */
typedef struct room {
    _Alignas(MW_CACHE_LINE) float gradients[MHC_BATCH][MHC_MAX_STREAMS][WIDTH + 16]; /* Of R. */
    double weight_gradients[MHC_BATCH][MHC_MAX_STREAMS + 1][MHC_MAX_STREAMS];
} room;

int64_t mw_mhc_expand_backward_scratch(const mw_kernels *kernels, const mw_mhc_shape *shape)
{
    return (int64_t)sizeof(room) + mw_gemm_room(kernels, MHC_BATCH, mw_max(1, shape->logits));
}

static void add_term(mw_blend *blend, mw_row row, float weight)
{
    if (!row.data)
        return;
    blend->in[blend->terms] = row;
    blend->weights[0][blend->terms++] = weight;
}

/* Sums all that R[i] gets. With a projection, `sum` holds what came through phi. */
static void gather_gradient(const mw_mhc_tile *tile, int64_t token, int64_t i, int64_t column,
                            int64_t columns, float *sum)
{
    const int64_t place = i * tile->shape.hidden + column;
    mw_blend blend = {.outputs = 1, .out = {mw_mhc_scratch_row(sum)}};
    if (tile->shape.logits) {
        add_term(&blend, blend.out[0], 1);
        if (mw_mhc_pending_factor(tile, token) != 1)
            mw_mhc_wide_project_backward(tile, token, place, columns, sum);
        else
            add_term(&blend, mw_mhc_row(tile, MHC_R, token, place),
                     mw_mhc_floats(tile, MHC_D_PRODUCT, token)[tile->shape.logits]);
    }
    if (mw_mhc_has(tile, MHC_D_BLOCK_INPUT))
        add_term(&blend, mw_mhc_row(tile, MHC_D_W, token, column), mw_mhc_weights(tile, token)[i]);
    add_term(&blend, mw_mhc_row(tile, MHC_D_R, token, place), 1);
    tile->kernels->blend(&blend, columns);
}

/* Hands some columns of a token's gradient of R on to its sources and to their weights. */
static void hand_on(const mw_mhc_tile *tile, int64_t token, int64_t column, int64_t columns,
                    room *scratch, int64_t slot)
{
    const int64_t n = tile->shape.streams;
    const mw_rows streams = {.base = scratch->gradients[slot],
                             .stride = sizeof scratch->gradients[0][0] / sizeof(float)};
    mw_blend blend = {.terms = (int)n};
    for (int64_t i = 0; i < n; i++) {
        gather_gradient(tile, token, i, column, columns, scratch->gradients[slot][i]);
        blend.in[i] = mw_mhc_scratch_row(scratch->gradients[slot][i]);
    }
    for (int64_t j = 0; j <= n; j++) {
        if (source_weights(tile, MHC_D_MIX, MHC_D_POST, token, j)) {
            float sums[MHC_MAX_STREAMS];
            tile->kernels->dots(source(tile, MHC_X, MHC_Y, token, j, column), &streams, n, columns,
                                sums);
            for (int64_t i = 0; i < n; i++)
                scratch->weight_gradients[slot][j][i] += sums[i];
        }
        const float *weights = source_weights(tile, MHC_MIX, MHC_POST, token, j);
        for (int64_t i = 0; i < n; i++)
            blend.weights[blend.outputs][i] = weights ? weights[i] : 1;
        blend.out[blend.outputs] = source(tile, MHC_D_X, MHC_D_Y, token, j, column);
        blend.outputs += blend.out[blend.outputs].data != NULL;
    }
    if (blend.outputs)
        tile->kernels->blend(&blend, columns);
}

static mw_status expand_batch_backward(const mw_mhc_tile *tile, int64_t first, int64_t tokens)
{
    const mw_mhc_shape *shape = &tile->shape;
    room *scratch = tile->task->scratch;
    const int64_t stride = sizeof scratch->gradients[0] / sizeof(float);
    const mw_weight phi = mw_mhc_phi(tile, 0);
    mw_gemm_tile gemm = {
        .kernels = tile->kernels,
        .in = {.base = mw_mhc_floats(tile, MHC_D_PRODUCT, first), .stride = shape->logits + 1},
        .rows = tokens,
        .k_size = shape->logits,
        .transposed = true,
        .room = scratch + 1};
    memset(scratch->weight_gradients, 0, (size_t)tokens * sizeof *scratch->weight_gradients);
    for (int64_t column = 0; column < shape->hidden; column += WIDTH) {
        int64_t columns = mw_min(WIDTH, shape->hidden - column);
        for (int64_t i = 0; shape->logits && i < shape->streams; i++)
            MW_TRY(mw_gemm_multiply(&gemm, &phi, NULL,
                                    (mw_gemm_output){scratch->gradients[0][i], stride,
                                                     i * shape->hidden + column, columns}));
        for (int64_t slot = 0; slot < tokens; slot++)
            hand_on(tile, first + slot, column, columns, scratch, slot);
    }
    for (int64_t slot = 0; slot < tokens; slot++) {
        for (int64_t j = 0; j <= shape->streams; j++) {
            float *out = source_weights(tile, MHC_D_MIX, MHC_D_POST, first + slot, j);
            for (int64_t i = 0; out && i < shape->streams; i++)
                out[i] = (float)scratch->weight_gradients[slot][j][i];
        }
    }
    return MW_OK;
}

mw_status mw_mhc_expand_backward(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    if (mw_mhc_has(&tile, MHC_D_Y) || mw_mhc_has(&tile, MHC_D_X) || mw_mhc_has(&tile, MHC_D_POST) ||
        mw_mhc_has(&tile, MHC_D_MIX))
        for (int64_t t = tile.first; t < tile.end; t += MHC_BATCH)
            MW_TRY(expand_batch_backward(&tile, t, mw_min(MHC_BATCH, tile.end - t)));
    return MW_OK;
}
