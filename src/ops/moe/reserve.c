/* Growing the workspace ahead of the passes, for any graph that holds the layer. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "ops/moe/arguments.h"

enum {
    OWN_ARGUMENTS = 11,
    TERMS_BYTES = 800
};

static void list_arguments(const mw_moe_layer *layer, int64_t tokens, bool keeps, mw_argument *all)
{
    int64_t others = layer->shape.ranks - 1;
    int64_t slots = mw_times(mw_max(0, tokens), layer->shape.top_k);
    /* Even routing is only even on average. */
    int64_t rows = mw_plus(mw_plus(slots, slots / 4), mw_min(slots, 64));
    mw_view by_token = {.rows = tokens};
    const mw_argument own[OWN_ARGUMENTS] = {
        {layer->tensors[MOE_SETTINGS], {.dtype = MW_BYTE}},
        {layer->tensors[MOE_X], by_token},
        {layer->tensors[MOE_IDS], {.dtype = MW_INT64, .rows = tokens}},
        {layer->tensors[MOE_ROUTING], by_token},
        {layer->tensors[MOE_SUM], by_token},
        {layer->tensors[MOE_DY], by_token},
        {keeps ? layer->tensors[MOE_SAVED] : 0, {0}},
        {layer->tensors[MOE_RESULTS], {.rows = rows}},
        {layer->tensors[MOE_RECORDS_IN], {.rows = rows}},
        {layer->tensors[MOE_X_IN], {.rows = mw_min(rows, mw_times(mw_max(0, tokens), others))}},
        {layer->tensors[MOE_RESULTS_IN], {.rows = slots}},
    };
    memcpy(all, own, sizeof own);
}

mw_status mw_moe_reserve_program(const mw_moe_layer *layer, mw_program *program,
                                 const char *layer_terms, int64_t tokens, bool keeps,
                                 const mw_moe_companions *companions)
{
    mw_argument all[OWN_ARGUMENTS + MOE_MAX_COMPANIONS] = {0};
    list_arguments(layer, tokens, keeps, all);
    if (companions)
        memcpy(all + OWN_ARGUMENTS, companions, sizeof *companions);
    char terms[TERMS_BYTES];
    snprintf(terms, sizeof terms, "%stokens %" PRId64 "\ntraining %d", layer_terms, tokens, keeps);
    mw_saved *saved = NULL;
    mw_call call = {.size = sizeof call,
                    .arguments = all,
                    .argument_count = sizeof all / sizeof *all,
                    .terms = terms,
                    .saved = keeps ? &saved : NULL};
    if (tokens < 0)
        call.refusal = mw_fail(MW_ERROR_ARGUMENT, "cannot reserve for %" PRId64 " tokens", tokens);
    mw_status status = mw_program_reserve(program, &call);
    mw_saved_release(saved);
    return status;
}
