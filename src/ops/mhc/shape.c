/* A boundary's options, checked and with their defaults. */
#include <math.h>

#include "ops/mhc/boundary.h"

enum {
    /* Each round takes scratch. */
    MAX_ROUNDS = 1 << 16
};

static mw_status read_count(const char *name, int64_t value, int64_t fallback, int most,
                            int64_t *to)
{
    *to = value ? value : fallback;
    return mw_check_range(name, *to, 1, most);
}

static mw_status read_epsilon(const char *name, float value, float *to)
{
    *to = value == 0 ? 1e-6F : value;
    if (!(*to > 0) || isinf(*to))
        return mw_fail(MW_ERROR_ARGUMENT, "%s is %g; it must be positive and finite", name, value);
    return MW_OK;
}

mw_status mw_mhc_read_shape(const mw_mhc_options *options, mw_mhc_shape *shape)
{
    *shape = (mw_mhc_shape){.unshifted = options->unshifted != 0, .last = options->last != 0};
    MW_TRY(read_count("hidden_size", options->hidden_size, 0, MW_MAX_WIDTH, &shape->hidden));
    MW_TRY(read_count("streams", options->streams, 4, MHC_MAX_STREAMS, &shape->streams));
    MW_TRY(read_count("sinkhorn_rounds", options->sinkhorn_rounds, 20, MAX_ROUNDS, &shape->rounds));
    MW_TRY(read_epsilon("epsilon", options->epsilon, &shape->epsilon));
    MW_TRY(read_epsilon("norm_epsilon", options->norm_epsilon, &shape->norm_epsilon));
    shape->logits = shape->streams * (shape->last ? shape->unshifted : 2 + shape->streams);
    return MW_OK;
}
