#include "reference.h"

#include <math.h>
#include <stdbool.h>

static double inverse_rms(const double *v, int64_t count, double epsilon)
{
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += v[i] * v[i];
    return 1 / sqrt(squares / (double)count + epsilon);
}

static void divide_lines(double *a, int n, bool columns, double epsilon)
{
    for (int line = 0; line < n; line++) {
        double sum = epsilon;
        for (int i = 0; i < n; i++)
            sum += a[columns ? i * n + line : line * n + i];
        for (int i = 0; i < n; i++)
            a[columns ? i * n + line : line * n + i] /= sum;
    }
}

static void next_mixes(const mw_mhc_options *options, double *const in[INPUTS],
                       double *const out[OUTPUTS])
{
    const int n = (int)options->streams;
    const int64_t width = n * options->hidden_size;
    const double scale = inverse_rms(out[R], width, options->norm_epsilon);
    for (int k = 0; k < n * (options->last ? 1 : 2 + n); k++) {
        double z = 0;
        for (int64_t i = 0; i < width; i++)
            z += in[PHI][k * width + i] * out[R][i] * scale;
        const double e = exp(in[ALPHA][k < 2 * n ? k / n : 2] * z + in[BIAS][k]);
        if (k < n)
            out[NEW_PRE][k] = e / (1 + e) + options->epsilon;
        else if (k < 2 * n)
            out[NEW_POST][k - n] = 2 * e / (1 + e);
        else
            out[NEW_MIX][k - 2 * n] = e;
    }
    if (options->last)
        return;
    divide_lines(out[NEW_MIX], n, false, 0);
    for (int i = 0; i < n * n; i++)
        out[NEW_MIX][i] += options->epsilon;
    for (int round = 0; round < options->sinkhorn_rounds; round++) {
        if (round)
            divide_lines(out[NEW_MIX], n, false, options->epsilon);
        divide_lines(out[NEW_MIX], n, true, options->epsilon);
    }
}

void mhc_reference(const mw_mhc_options *options, double *const in[INPUTS], const double *rounding,
                   double *const out[OUTPUTS])
{
    const int n = (int)options->streams;
    const int64_t hidden = options->hidden_size;
    for (int i = 0; i < n; i++) {
        for (int64_t h = 0; h < hidden; h++) {
            double sum = in[POST][i] * in[Y][h] + rounding[i * hidden + h];
            for (int j = 0; j < n; j++)
                sum += in[MIX][j * n + i] * in[X][j * hidden + h];
            out[R][i * hidden + h] = sum;
        }
    }
    if (!options->last || options->unshifted)
        next_mixes(options, in, out);
    const double *pre = options->unshifted ? out[NEW_PRE] : in[PRE];
    double *w = out[BLOCK_INPUT];
    for (int64_t h = 0; h < hidden; h++) {
        w[h] = 0;
        for (int i = 0; i < n; i++)
            w[h] += pre[i] * out[R][i * hidden + h];
    }
    const double scale = inverse_rms(w, hidden, options->norm_epsilon);
    for (int64_t h = 0; h < hidden; h++)
        w[h] *= scale * in[GAMMA][h];
}
