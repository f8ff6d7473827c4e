/* w = sum over i of pre[i] R[i], its norm, and their gradients. */
#include <math.h>
#include <string.h>

#include "ops/mhc/tasks.h"
#include "ops/squares.h"

/* Tokens whose gradients of norm_weight are summed in fp32; such runs are then summed in fp64. */
#define RUN_TOKENS ((int64_t)64)

/* Beyond this factor of the norm, or its inverse, products of w and its gradient may underflow. */
#define FAR_SCALE 0x1p24

/* Scratch is so many rows of H floats: w; backward also the gradient of the normalised w, a run's
 * sum and, in fp64, the block's. */
enum {
    W,
    D_NORMALISED,
    RUN_SUM,
    BLOCK_SUM,
    BACKWARD_ROWS = BLOCK_SUM + 2
};

/* Rows that lie a multiple of the page size apart would share cache sets. */
static int64_t scratch_stride(const mw_mhc_shape *shape)
{
    return mw_round_up(shape->hidden, 16) + 16;
}

int64_t mw_mhc_collapse_scratch(const mw_mhc_shape *shape, bool backward)
{
    return scratch_stride(shape) * (backward ? BACKWARD_ROWS : 1) * (int64_t)sizeof(float);
}

static mw_row scratch_row(const mw_mhc_tile *tile, int64_t row)
{
    return mw_mhc_scratch_row((float *)tile->task->scratch + row * scratch_stride(&tile->shape));
}

static void sum_streams(const mw_mhc_tile *tile, int64_t token, mw_row out)
{
    const float *weights = mw_mhc_weights(tile, token);
    mw_blend blend = {.terms = (int)tile->shape.streams, .outputs = 1, .out = {out}};
    for (int i = 0; i < blend.terms; i++) {
        blend.in[i] = mw_mhc_row(tile, MHC_R, token, i * tile->shape.hidden);
        blend.weights[0][i] = weights[i];
    }
    tile->kernels->blend(&blend, tile->shape.hidden);
}

/* The dot products of H floats with each of `rows` others. */
static void long_dots(const mw_mhc_tile *tile, float *one, mw_rows many, int64_t rows, double *out)
{
    memset(out, 0, (size_t)rows * sizeof *out);
    for (; many.first < tile->shape.hidden; many.first += MHC_SLICE) {
        float sums[MHC_MAX_STREAMS];
        tile->kernels->dots(mw_mhc_scratch_row(one + many.first), &many, rows,
                            mw_min(MHC_SLICE, tile->shape.hidden - many.first), sums);
        for (int64_t i = 0; i < rows; i++)
            out[i] += sums[i];
    }
}

static double mean_square(const mw_mhc_shape *shape, double squares)
{
    return squares / (double)shape->hidden + shape->norm_epsilon;
}

mw_status mw_mhc_collapse(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    const mw_row gamma = mw_mhc_row(&tile, MHC_GAMMA, 0, 0);
    const mw_row w = scratch_row(&tile, W);
    for (int64_t t = tile.first; t < tile.end; t++) {
        const mw_row out = mw_mhc_row(&tile, MHC_BLOCK_INPUT, t, 0);
        sum_streams(&tile, t, gamma.data ? w : out);
        if (!gamma.data)
            continue;
        double squares = 0;
        long_dots(&tile, w.data, (mw_rows){.base = w.data}, 1, &squares);
        const double mean = mean_square(&tile.shape, squares);
        const bool fits = mw_squares_fit(mean);
        if (!fits)
            mw_mhc_wide_normalise(&tile, t, w.data);
        tile.kernels->times(w, gamma, fits ? (float)(1 / sqrt(mean)) : 1, false, tile.shape.hidden,
                            out);
    }
    return MW_OK;
}

/* Writes the gradient of w, and adds the token to its run's gradient of norm_weight. Returns
 * whether it has found `d_weights` too. */
static bool norm_backward(const mw_mhc_tile *tile, int64_t token, mw_row given, mw_row d_w,
                          double *d_weights)
{
    const mw_kernels *kernels = tile->kernels;
    const int64_t hidden = tile->shape.hidden;
    const mw_row w = scratch_row(tile, W);
    const mw_row d_normalised = scratch_row(tile, D_NORMALISED);
    sum_streams(tile, token, w);
    kernels->times(given, mw_mhc_row(tile, MHC_GAMMA, 0, 0), 1, false, hidden, d_normalised);
    double with_w[2];
    long_dots(tile, w.data, (mw_rows){.base = w.data, .stride = scratch_stride(&tile->shape)}, 2,
              with_w);
    const double scale = 1 / sqrt(mean_square(&tile->shape, with_w[W]));
    const double along_w = scale * scale * scale * with_w[D_NORMALISED] / (double)hidden;
    const bool fits = scale >= 1 / FAR_SCALE && scale <= FAR_SCALE && isfinite(along_w) &&
                      !mw_mhc_leaves_range(scale * with_w[D_NORMALISED], along_w);
    if (!fits)
        mw_mhc_wide_norm_backward(tile, token, d_normalised.data, w.data, d_w.data, d_weights);
    else
        kernels->blend(&(mw_blend){.terms = 2,
                                   .outputs = 1,
                                   .in = {d_normalised, w},
                                   .out = {d_w},
                                   .weights = {{(float)scale, (float)-along_w}}},
                       hidden);
    if (mw_mhc_has(tile, MHC_D_GAMMA))
        kernels->times(w, given, fits ? (float)scale : 1, (token - tile->first) % RUN_TOKENS != 0,
                       hidden, scratch_row(tile, RUN_SUM));
    return !fits;
}

/* After each token. A block of one run needs no fp64. */
static void keep_gamma_share(const mw_mhc_tile *tile, int64_t token)
{
    const int64_t done = token + 1 - tile->first;
    const bool is_last = token + 1 == tile->end;
    float *run = scratch_row(tile, RUN_SUM).data;
    double *block = scratch_row(tile, BLOCK_SUM).data;
    *(int64_t *)mw_mhc_at(tile, MHC_BLOCK_OF, token, 0) = tile->task->group;
    if (tile->end - tile->first > RUN_TOKENS && (is_last || done % RUN_TOKENS == 0)) {
        for (int64_t h = 0; h < tile->shape.hidden; h++) {
            block[h] = (done > RUN_TOKENS ? block[h] : 0) + run[h];
            run[h] = (float)block[h];
        }
    }
    if (is_last)
        memcpy(mw_mhc_at(tile, MHC_GAMMA_SHARES, tile->task->group, 0), run,
               (size_t)tile->shape.hidden * sizeof *run);
}

mw_status mw_mhc_collapse_backward(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    const mw_mhc_shape *shape = &tile.shape;
    for (int64_t t = tile.first; t < tile.end; t++) {
        const mw_row given = mw_mhc_row(&tile, MHC_D_BLOCK_INPUT, t, 0);
        const mw_row d_w = mw_mhc_row(&tile, MHC_D_W, t, 0);
        const mw_row r = mw_mhc_row(&tile, MHC_R, t, 0);
        float *d_pre = mw_mhc_floats(&tile, MHC_D_PRE, t);
        float *d_weights = shape->unshifted ? mw_mhc_floats(&tile, MHC_D_WEIGHTS, t) : d_pre;
        double sums[MHC_MAX_STREAMS] = {0};
        bool has_sums = false;
        if (given.data && mw_mhc_has(&tile, MHC_GAMMA))
            has_sums = norm_backward(&tile, t, given, d_w, sums);
        else if (given.data)
            tile.kernels->convert(given.data, given.dtype, shape->hidden, d_w.data, d_w.dtype);
        if (given.data && mw_mhc_has(&tile, MHC_D_GAMMA))
            keep_gamma_share(&tile, t);
        if (given.data && d_weights && !has_sums)
            long_dots(&tile, d_w.data,
                      (mw_rows){.base = r.data, .stride = shape->hidden, .dtype = r.dtype},
                      shape->streams, sums);
        for (int64_t i = 0; d_weights && i < shape->streams; i++)
            d_weights[i] = (float)sums[i];
        if (d_pre && shape->unshifted)
            memset(d_pre, 0, (size_t)shape->streams * sizeof *d_pre);
    }
    return MW_OK;
}

mw_status mw_mhc_norm_weight_gradient(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    const int64_t column = task->tile * MHC_SLICE;
    const mw_row out = mw_mhc_row(&tile, MHC_D_GAMMA, 0, column);
    if (!out.data)
        return MW_OK;
    /* The blocks after the last token's are empty, and have written nothing. */
    int64_t blocks = 0;
    if (mw_mhc_has(&tile, MHC_D_BLOCK_INPUT) && tile.end)
        blocks = 1 + *(const int64_t *)mw_mhc_at(&tile, MHC_BLOCK_OF, tile.end - 1, 0);
    const float *shares[MHC_BLOCKS];
    float ones[MHC_BLOCKS];
    for (int64_t block = 0; block < blocks; block++) {
        shares[block] = mw_mhc_at(&tile, MHC_GAMMA_SHARES, block, column);
        ones[block] = 1;
    }
    tile.kernels->sum_rows(shares, ones, blocks, mw_min(MHC_SLICE, tile.shape.hidden - column),
                           out.data, out.dtype);
    return MW_OK;
}
