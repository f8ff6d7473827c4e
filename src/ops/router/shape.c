/* A gate's options: checking them, and spelling them out for other ranks. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "ops/router/layer.h"

static mw_status read_groups(const mw_gate_options *options, mw_gate_shape *shape)
{
    int64_t groups = options->groups ? options->groups : 1;
    int64_t top_groups = options->top_groups ? options->top_groups : groups;
    MW_TRY(mw_check_range("groups", groups, 1, shape->experts));
    MW_TRY(mw_check_range("top_groups", top_groups, 1, groups));
    MW_TRY(mw_check_range("group_score", (int)options->group_score, 0, MW_GROUP_MAX));
    int64_t size = shape->experts / groups;
    if (shape->experts % groups)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "%" PRId64 " experts do not make %" PRId64 " equal groups", shape->experts,
                       groups);
    if (top_groups * size < shape->top_k)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "top_k is %" PRId64 ", but %" PRId64 " top_groups hold only %" PRId64
                       " experts",
                       shape->top_k, top_groups, top_groups * size);
    shape->groups = top_groups < groups ? groups : 1;
    shape->top_groups = top_groups < groups ? top_groups : 1;
    shape->group_score = size > 1 && top_groups < groups ? options->group_score : MW_GROUP_MAX;
    return MW_OK;
}

static mw_status read_shape(const mw_gate_options *options, mw_gate_shape *shape)
{
    MW_TRY(mw_check_range("hidden_size", options->hidden_size, 1, MW_MAX_WIDTH));
    MW_TRY(mw_check_range("experts", options->experts, 1, MW_MAX_WIDTH));
    MW_TRY(mw_check_range("top_k", options->top_k, 1, options->experts));
    MW_TRY(mw_check_range("scoring", (int)options->scoring, 0, MW_SCORING_SIGMOID));
    MW_TRY(mw_check_range("normalize", (int)options->normalize, 0, MW_NORMALIZE_NEVER));
    if (!isfinite(options->scaling))
        return mw_fail(MW_ERROR_ARGUMENT, "scaling is %g; it must be finite", options->scaling);
    if (options->epsilon != 0 && !(options->epsilon >= 1e-100 && options->epsilon <= 1))
        return mw_fail(MW_ERROR_ARGUMENT, "epsilon is %g; it must be from 1e-100 to 1",
                       options->epsilon);
    *shape = (mw_gate_shape){
        .hidden = options->hidden_size,
        .experts = options->experts,
        .top_k = options->top_k,
        .scoring = options->scoring,
        .normalizes = options->normalize == MW_NORMALIZE_ALWAYS ||
                      (options->normalize == MW_NORMALIZE_SEVERAL && options->top_k > 1),
        .scaling = options->scaling != 0 ? options->scaling : 1,
        .epsilon = options->epsilon != 0 ? options->epsilon : 1e-20,
    };
    return read_groups(options, shape);
}

static mw_status fill_size(const char *name, int64_t size, int64_t *gates)
{
    if (*gates && size && *gates != size)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "%s is %" PRId64 " in the block and %" PRId64 " in its gate", name, size,
                       *gates);
    *gates = size ? size : *gates;
    return MW_OK;
}

mw_status mw_gate_read_options(const mw_gate_options *given, mw_gate_shape sizes,
                               mw_gate_shape *shape)
{
    mw_gate_options options;
    MW_TRY(mw_struct_read("mw_gate_options", given, sizeof options, &options));
    MW_TRY(fill_size("hidden_size", sizes.hidden, &options.hidden_size));
    MW_TRY(fill_size("experts", sizes.experts, &options.experts));
    MW_TRY(fill_size("top_k", sizes.top_k, &options.top_k));
    return read_shape(&options, shape);
}

void mw_gate_write_terms(const mw_gate_shape *shape, char *terms, size_t bytes)
{
    static const char *const scorings[] = {"sqrtsoftplus", "softmax", "sigmoid"};
    char divisor[32] = "";
    if (shape->normalizes)
        snprintf(divisor, sizeof divisor, " / (sum + %.9g)", shape->epsilon);
    snprintf(terms, bytes, "gate %s%s * %.9g\ngroups %" PRId64 " of %" PRId64 " by %s\n",
             scorings[shape->scoring], divisor, shape->scaling, shape->top_groups, shape->groups,
             shape->group_score == MW_GROUP_MAX ? "max" : "top2");
}
