/* The tokens whose squares, or whose powers of the norm's factor, leave the range of fp32 are
 * worked out here, in fp64. That is slow, and no sound model has such tokens. */
#include <math.h>
#include <string.h>

#include "ops/mhc/tasks.h"

/* Columns that are widened at a time. */
#define PIECE ((int64_t)MHC_PHI_TILE)

static void load(const mw_mhc_tile *tile, mw_mhc_port port, int64_t row, int64_t column,
                 int64_t count, float *out)
{
    const mw_row from = mw_mhc_row(tile, port, row, column);
    tile->kernels->convert(from.data, from.dtype, count, out, MW_FLOAT32);
}

static double dot(const float *a, const float *b, int64_t count)
{
    double sum = 0;
    for (int64_t j = 0; j < count; j++)
        sum += (double)a[j] * b[j];
    return sum;
}

void mw_mhc_wide_project(const mw_mhc_tile *tile, int64_t token, double *sums)
{
    const int64_t logits = tile->shape.logits;
    const int64_t width = tile->shape.streams * tile->shape.hidden;
    memset(sums, 0, (size_t)(logits + 1) * sizeof *sums);
    for (int64_t column = 0; column < width; column += PIECE) {
        const int64_t count = mw_min(PIECE, width - column);
        float v[PIECE];
        float phi[PIECE];
        load(tile, MHC_R, token, column, count, v);
        sums[logits] += dot(v, v, count);
        for (int64_t k = 0; k < logits; k++) {
            load(tile, MHC_PHI, k, column, count, phi);
            sums[k] += dot(phi, v, count);
        }
    }
}

static void sum_streams(const mw_mhc_tile *tile, int64_t token, int64_t column, int64_t count,
                        double *w)
{
    const float *weights = mw_mhc_weights(tile, token);
    memset(w, 0, (size_t)count * sizeof *w);
    for (int64_t i = 0; i < tile->shape.streams; i++) {
        float stream[PIECE];
        load(tile, MHC_R, token, i * tile->shape.hidden + column, count, stream);
        for (int64_t j = 0; j < count; j++)
            w[j] += (double)weights[i] * stream[j];
    }
}

double mw_mhc_wide_normalise(const mw_mhc_tile *tile, int64_t token, float *out)
{
    const int64_t hidden = tile->shape.hidden;
    double w[PIECE];
    double squares = 0;
    for (int64_t column = 0; column < hidden; column += PIECE) {
        const int64_t count = mw_min(PIECE, hidden - column);
        sum_streams(tile, token, column, count, w);
        for (int64_t j = 0; j < count; j++)
            squares += w[j] * w[j];
    }
    const double scale = 1 / sqrt(squares / (double)hidden + tile->shape.norm_epsilon);
    for (int64_t column = 0; column < hidden; column += PIECE) {
        const int64_t count = mw_min(PIECE, hidden - column);
        sum_streams(tile, token, column, count, w);
        for (int64_t j = 0; j < count; j++)
            out[column + j] = (float)(w[j] * scale);
    }
    return scale;
}

void mw_mhc_wide_norm_backward(const mw_mhc_tile *tile, int64_t token, const float *d_normalised,
                               float *normalised, float *d_w, double *d_weights)
{
    const int64_t hidden = tile->shape.hidden;
    const double scale = mw_mhc_wide_normalise(tile, token, normalised);
    const double along = dot(normalised, d_normalised, hidden) / (double)hidden;
    for (int64_t column = 0; column < hidden; column += PIECE) {
        const int64_t count = mw_min(PIECE, hidden - column);
        double d[PIECE];
        for (int64_t j = 0; j < count; j++) {
            d[j] = scale * (d_normalised[column + j] - along * normalised[column + j]);
            d_w[column + j] = (float)d[j];
        }
        for (int64_t i = 0; i < tile->shape.streams; i++) {
            float stream[PIECE];
            load(tile, MHC_R, token, i * hidden + column, count, stream);
            for (int64_t j = 0; j < count; j++)
                d_weights[i] += d[j] * stream[j];
        }
    }
}

void mw_mhc_wide_project_backward(const mw_mhc_tile *tile, int64_t token, int64_t place,
                                  int64_t columns, float *sum)
{
    const double along = mw_mhc_floats(tile, MHC_D_PRODUCT, token)[tile->shape.logits];
    const double factor = mw_mhc_pending_factor(tile, token);
    for (int64_t column = 0; column < columns; column += PIECE) {
        const int64_t count = mw_min(PIECE, columns - column);
        float v[PIECE];
        load(tile, MHC_R, token, place + column, count, v);
        for (int64_t j = 0; j < count; j++)
            sum[column + j] = (float)(factor * (sum[column + j] + along * factor * v[j]));
    }
}

int64_t mw_mhc_wide_phi_scratch(const mw_mhc_shape *shape)
{
    return shape->logits * PIECE * (int64_t)sizeof(double);
}

void mw_mhc_wide_phi_gradient(const mw_mhc_tile *tile, int64_t column, int64_t columns)
{
    const int64_t logits = tile->shape.logits;
    double *sums = memset(tile->task->scratch, 0, (size_t)mw_mhc_wide_phi_scratch(&tile->shape));
    float row[PIECE];
    for (int64_t t = 0; t < tile->end; t++) {
        const float *d = mw_mhc_floats(tile, MHC_D_PRODUCT, t);
        const double factor = mw_mhc_pending_factor(tile, t);
        load(tile, MHC_R, t, column, columns, row);
        for (int64_t k = 0; k < logits; k++)
            for (int64_t j = 0; j < columns; j++)
                sums[k * PIECE + j] += factor * d[k] * row[j];
    }
    for (int64_t k = 0; k < logits; k++) {
        const mw_row out = mw_mhc_row(tile, MHC_D_PHI, k, column);
        for (int64_t j = 0; j < columns; j++)
            row[j] = (float)sums[k * PIECE + j];
        tile->kernels->convert(row, MW_FLOAT32, columns, out.data, out.dtype);
    }
}
