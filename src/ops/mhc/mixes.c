/* From phi v to the next mixes, and back. A token has so few of these numbers that they are worked
 * out in fp64. */
#include <math.h>

#include "ops/mhc/tasks.h"
#include "ops/squares.h"

/* Logits are pre's, post's and the mix's, in that order. Each kind has its alpha. */
typedef struct scales {
    float alpha[3];
    float bias[MHC_MAX_LOGITS];
} scales;

typedef struct square {
    double at[MHC_MAX_STREAMS * MHC_MAX_STREAMS];
} square;

static int64_t kind_of(const mw_mhc_shape *shape, int64_t logit)
{
    return (logit >= shape->streams) + (logit >= 2 * shape->streams);
}

static int64_t kinds(const mw_mhc_shape *shape)
{
    return shape->last ? 1 : 3;
}

static void read_scales(const mw_mhc_tile *tile, scales *to)
{
    const mw_row alpha = mw_mhc_row(tile, MHC_ALPHA, 0, 0);
    const mw_row bias = mw_mhc_row(tile, MHC_BIAS, 0, 0);
    tile->kernels->convert(alpha.data, alpha.dtype, kinds(&tile->shape), to->alpha, MW_FLOAT32);
    tile->kernels->convert(bias.data, bias.dtype, tile->shape.logits, to->bias, MW_FLOAT32);
}

static void find_logits(const mw_mhc_shape *shape, const scales *by, const float *z, double *logits)
{
    for (int64_t k = 0; k < shape->logits; k++)
        logits[k] = (double)by->alpha[kind_of(shape, k)] * z[k] + by->bias[k];
}

static double logistic(double x)
{
    return 1 / (1 + exp(-x));
}

static void softmax_rows(int64_t n, const double *logits, square *out)
{
    for (int64_t row = 0; row < n * n; row += n) {
        double largest = logits[row];
        double sum = 0;
        for (int64_t i = row; i < row + n; i++)
            largest = logits[i] > largest ? logits[i] : largest;
        for (int64_t i = row; i < row + n; i++)
            sum += out->at[i] = exp(logits[i] - largest);
        for (int64_t i = row; i < row + n; i++)
            out->at[i] /= sum;
    }
}

/* Sinkhorn's steps divide columns and rows in turn, and begin and end with columns. Element i of a
 * step's line l is at l * across + i * along. */
typedef struct lines {
    int64_t across;
    int64_t along;
} lines;

static lines lines_of(int64_t n, int64_t step)
{
    return step % 2 ? (lines){n, 1} : (lines){1, n};
}

int64_t mw_mhc_mixes_scratch(const mw_mhc_shape *shape)
{
    return 2 * shape->rounds * shape->streams * (int64_t)sizeof(double);
}

/* Leaves each step's divisors in `divisors`, from which the steps can be undone. */
static square sinkhorn(const mw_mhc_shape *shape, square a, double *divisors)
{
    const int64_t n = shape->streams;
    for (int64_t i = 0; i < n * n; i++)
        a.at[i] += shape->epsilon;
    for (int64_t step = 0; step < 2 * shape->rounds - 1; step++) {
        const lines by = lines_of(n, step);
        for (int64_t l = 0; l < n; l++) {
            double *line = &a.at[l * by.across];
            double sum = shape->epsilon;
            for (int64_t i = 0; i < n; i++)
                sum += line[i * by.along];
            const double inverse = 1 / sum;
            for (int64_t i = 0; i < n; i++)
                line[i * by.along] *= inverse;
            divisors[step * n + l] = sum;
        }
    }
    return a;
}

/* Turns the gradient `d` of the result `a` into that of the argument. */
static void sinkhorn_backward(const mw_mhc_shape *shape, square a, const double *divisors,
                              square *d)
{
    const int64_t n = shape->streams;
    for (int64_t step = 2 * shape->rounds - 2; step >= 0; step--) {
        const lines by = lines_of(n, step);
        for (int64_t l = 0; l < n; l++) {
            double *line = &a.at[l * by.across];
            double *gradient = &d->at[l * by.across];
            const double divisor = divisors[step * n + l];
            const double inverse = 1 / divisor;
            double common = 0;
            for (int64_t i = 0; i < n; i++)
                common += gradient[i * by.along] * line[i * by.along];
            for (int64_t i = 0; i < n; i++) {
                gradient[i * by.along] = (gradient[i * by.along] - common) * inverse;
                line[i * by.along] *= divisor;
            }
        }
    }
}

/* Writes what MHC_SAVED holds. */
static void sum_partials(const mw_mhc_tile *tile, int64_t token, float *z)
{
    const mw_mhc_shape *shape = &tile->shape;
    const float *partials = mw_mhc_at(tile, MHC_PARTIALS, token, 0);
    double sums[MHC_MAX_LOGITS + 1] = {0};
    for (int64_t slice = 0; slice < mw_mhc_slices(shape); slice++)
        for (int64_t k = 0; k <= shape->logits; k++)
            sums[k] += *partials++;
    const double width = (double)(shape->streams * shape->hidden);
    bool fits = mw_squares_fit(sums[shape->logits] / width + shape->norm_epsilon);
    for (int64_t k = 0; k < shape->logits; k++)
        fits = fits && isfinite(sums[k]);
    /* Only a NaN in v makes one of its squares' sum. */
    if (!fits && !isnan(sums[shape->logits]))
        mw_mhc_wide_project(tile, token, sums);
    const double scale = 1 / sqrt(sums[shape->logits] / width + shape->norm_epsilon);
    for (int64_t k = 0; k < shape->logits; k++)
        z[k] = (float)(sums[k] * scale);
    z[shape->logits] = (float)scale;
}

mw_status mw_mhc_mixes(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    const int64_t n = tile.shape.streams;
    scales by;
    read_scales(&tile, &by);
    for (int64_t t = tile.first; t < tile.end; t++) {
        float unsaved[MHC_MAX_LOGITS + 1];
        float *z = mw_mhc_has(&tile, MHC_SAVED) ? mw_mhc_at(&tile, MHC_SAVED, t, 0) : unsaved;
        double logits[MHC_MAX_LOGITS] = {0};
        sum_partials(&tile, t, z);
        find_logits(&tile.shape, &by, z, logits);
        float *pre = mw_mhc_at(&tile, MHC_NEW_PRE, t, 0);
        for (int64_t i = 0; i < n; i++)
            pre[i] = (float)(logistic(logits[i]) + tile.shape.epsilon);
        if (tile.shape.last)
            continue;
        float *post = mw_mhc_at(&tile, MHC_NEW_POST, t, 0);
        for (int64_t i = 0; i < n; i++)
            post[i] = (float)(2 * logistic(logits[n + i]));
        square shares = {0};
        softmax_rows(n, logits + 2 * n, &shares);
        const square balanced = sinkhorn(&tile.shape, shares, task->scratch);
        float *mix = mw_mhc_at(&tile, MHC_NEW_MIX, t, 0);
        for (int64_t i = 0; i < n * n; i++)
            mix[i] = (float)balanced.at[i];
    }
    return MW_OK;
}

static void mix_logits_backward(const mw_mhc_tile *tile, const double *logits, const float *given,
                                double *out)
{
    const int64_t n = tile->shape.streams;
    square shares = {0};
    square d = {0};
    softmax_rows(n, logits, &shares);
    for (int64_t i = 0; i < n * n; i++)
        d.at[i] = given[i];
    sinkhorn_backward(&tile->shape, sinkhorn(&tile->shape, shares, tile->task->scratch),
                      tile->task->scratch, &d);
    for (int64_t row = 0; row < n * n; row += n) {
        double common = 0;
        for (int64_t i = row; i < row + n; i++)
            common += d.at[i] * shares.at[i];
        for (int64_t i = row; i < row + n; i++)
            out[i] = shares.at[i] * (d.at[i] - common);
    }
}

/* `out` is zero before. */
static void logits_backward(const mw_mhc_tile *tile, int64_t token, const double *logits,
                            double *out)
{
    const int64_t n = tile->shape.streams;
    const float *pre = mw_mhc_floats(tile, MHC_D_NEW_PRE, token);
    const float *through_w = mw_mhc_floats(tile, MHC_D_WEIGHTS, token);
    const float *post = mw_mhc_floats(tile, MHC_D_NEW_POST, token);
    const float *mix = mw_mhc_floats(tile, MHC_D_NEW_MIX, token);
    for (int64_t i = 0; i < n; i++) {
        const double sum = (pre ? pre[i] : 0.0) + (through_w ? through_w[i] : 0.0);
        out[i] = sum * logistic(logits[i]) * logistic(-logits[i]);
        if (post)
            out[n + i] = 2.0 * post[i] * logistic(logits[n + i]) * logistic(-logits[n + i]);
    }
    if (mix)
        mix_logits_backward(tile, logits + 2 * n, mix, out + 2 * n);
}

static void write_product_gradient(const mw_mhc_tile *tile, int64_t token, const float *z,
                                   const double *dz)
{
    const int64_t logits = tile->shape.logits;
    const double width = (double)(tile->shape.streams * tile->shape.hidden);
    double along_z = 0;
    double largest = 0;
    for (int64_t k = 0; k < logits; k++) {
        along_z += dz[k] * z[k];
        largest = fabs(dz[k]) > largest ? fabs(dz[k]) : largest;
    }
    const double whole = z[logits];
    const bool defers =
        !isnan(whole) && (mw_mhc_leaves_range(largest, largest * whole) ||
                          mw_mhc_leaves_range(along_z / width, along_z / width * whole * whole));
    const double scale = defers ? 1 : whole;
    float *d_product = mw_mhc_at(tile, MHC_D_PRODUCT, token, 0);
    for (int64_t k = 0; k < logits; k++)
        d_product[k] = (float)(dz[k] * scale);
    d_product[logits] = (float)(-along_z * scale * scale / width);
    *(float *)mw_mhc_at(tile, MHC_PENDING, token, 0) = defers ? z[logits] : 1;
}

mw_status mw_mhc_mixes_backward(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    const mw_mhc_shape *shape = &tile.shape;
    scales by;
    read_scales(&tile, &by);
    for (int64_t t = tile.first; t < tile.end; t++) {
        const float *z = mw_mhc_at(&tile, MHC_SAVED, t, 0);
        double logits[MHC_MAX_LOGITS] = {0};
        double d[MHC_MAX_LOGITS] = {0};
        find_logits(shape, &by, z, logits);
        logits_backward(&tile, t, logits, d);
        float *d_logits = mw_mhc_at(&tile, MHC_D_LOGITS, t, 0);
        for (int64_t k = 0; k < shape->logits; k++) {
            d_logits[k] = (float)d[k];
            d[k] *= by.alpha[kind_of(shape, k)];
        }
        write_product_gradient(&tile, t, z, d);
    }
    return MW_OK;
}

static void write_sums(const mw_mhc_tile *tile, mw_mhc_port port, const double *sums, int64_t count)
{
    const mw_row out = mw_mhc_row(tile, port, 0, 0);
    float narrow[MHC_MAX_LOGITS];
    for (int64_t k = 0; k < count; k++)
        narrow[k] = (float)sums[k];
    if (out.data)
        tile->kernels->convert(narrow, MW_FLOAT32, count, out.data, out.dtype);
}

mw_status mw_mhc_alpha_bias_gradients(const mw_task *task)
{
    mw_mhc_tile tile;
    MW_TRY(mw_mhc_open(task, &tile));
    double alpha[3] = {0};
    double bias[MHC_MAX_LOGITS] = {0};
    for (int64_t t = 0; t < tile.end; t++) {
        const float *d = mw_mhc_at(&tile, MHC_D_LOGITS, t, 0);
        const float *z = mw_mhc_at(&tile, MHC_SAVED, t, 0);
        for (int64_t k = 0; k < tile.shape.logits; k++) {
            alpha[kind_of(&tile.shape, k)] += (double)d[k] * z[k];
            bias[k] += d[k];
        }
    }
    write_sums(&tile, MHC_D_ALPHA, alpha, kinds(&tile.shape));
    write_sums(&tile, MHC_D_BIAS, bias, tile.shape.logits);
    return MW_OK;
}
