/* A layer's options: checking them, and spelling them out for other ranks. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "ops/activation.h"
#include "ops/moe/node.h"

enum {
    /* An image has a descriptor for each local expert and stage. */
    MAX_EXPERTS = 1 << 18,
    NAME_BYTES_SHOWN = 120
};

mw_status mw_moe_read_shape(const mw_moe_options *options, int rank, int ranks, mw_moe_shape *shape)
{
    if (rank < 0 || rank >= ranks)
        return mw_fail(MW_ERROR_ARGUMENT, "there is no rank %d among %d", rank, ranks);
    MW_TRY(mw_check_range("hidden_size", options->hidden_size, 1, MW_MAX_WIDTH));
    MW_TRY(mw_check_range("intermediate_size", options->intermediate_size, 1, MW_MAX_WIDTH));
    MW_TRY(mw_check_range("experts", options->experts, 1, MAX_EXPERTS));
    MW_TRY(mw_check_range("top_k", options->top_k, 1, MW_MAX_WIDTH));
    bool has_gate = options->activation.kind != MW_RELU2;
    MW_TRY(mw_check_range("precision", options->precision, 0, MW_PRECISION_BFLOAT16));
    if (options->separate_up && (!has_gate || options->interleaved))
        return mw_fail(MW_ERROR_ARGUMENT,
                       "a separate up weight needs an activation with a gate, not interleaved");
    for (int i = 0; i < 2; i++)
        MW_TRY(mw_check_range("an adapter's rank", options->adapter_ranks[i], 0, MW_MAX_WIDTH));
    int64_t first = mw_moe_first_expert(options->experts, ranks, rank);
    *shape = (mw_moe_shape){
        .hidden = options->hidden_size,
        .intermediate = options->intermediate_size,
        .experts = options->experts,
        .top_k = options->top_k,
        .pre = options->intermediate_size * (has_gate ? 2 : 1),
        .first_expert = first,
        .local_experts = mw_moe_first_expert(options->experts, ranks, rank + 1) - first,
        .activation = options->activation,
        .interleaved = options->interleaved && has_gate,
        .separate_up = options->separate_up != 0,
        .adapter_ranks = {(int32_t)options->adapter_ranks[0], (int32_t)options->adapter_ranks[1]},
        .precision = options->precision,
        .rank = rank,
        .ranks = ranks,
        .columns = options->hidden_size,
    };
    return mw_activation_read(&shape->activation);
}

void mw_moe_write_terms(const char *name, const mw_moe_shape *shape, char *terms, size_t bytes)
{
    name = name ? name : "";
    char hash[32] = "";
    if (strlen(name) > NAME_BYTES_SHOWN)
        snprintf(hash, sizeof hash, "... (hash %" PRIx64 ")",
                 mw_hash(MW_HASH_START, name, strlen(name)));
    static const char *const precisions[] = {"int8", "fp32", "int8", "bf16"};
    const mw_activation *activation = &shape->activation;
    snprintf(
        terms, bytes,
        "layer \"%.*s\"%s\nhidden_size %" PRId64 "\nintermediate_size %" PRId64 "\nexperts %" PRId64
        "\ntop_k %" PRId64
        "\nactivation %s\nlimit %.9g\nalpha %.9g\nup_limit %.9g\ninterleaved %d\nprecision %s\n"
        "adapter ranks %d %d\n",
        NAME_BYTES_SHOWN, name, hash, shape->hidden, shape->intermediate, shape->experts,
        shape->top_k, mw_activation_name(activation->kind), activation->limit, activation->alpha,
        activation->up_limit, shape->interleaved, precisions[shape->precision],
        shape->adapter_ranks[0], shape->adapter_ranks[1]);
}
