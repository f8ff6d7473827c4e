/* Attention as a node: checking its tensors, and putting its stages together. */
#include <inttypes.h>
#include <math.h>

#include "megaweave/adapter.h"
#include "ops/attention/attention.h"

int64_t mw_attention_slot_elements(int64_t key_size, int64_t value_size)
{
    return key_size + mw_round_up(value_size, MW_PAGE_KEYS);
}

/* The cache holds other calls' tokens, and the states are not always written. */
static mw_status bind(mw_operand *operand)
{
    const mw_attention_layer *layer = operand->params;
    if (operand->tensor == layer->cache || operand->tensor == layer->states)
        operand->use = MW_OPERAND_HIDDEN;
    return MW_OK;
}

/* Reads the size of each of its heads. */
static mw_status read_heads(mw_graph *graph, const char *use, mw_tensor tensor, mw_tensor slots,
                            int64_t heads, int64_t *size)
{
    mw_tensor_spec spec;
    MW_TRY(mw_node_operand(graph, use, tensor, 0, 0, &spec));
    MW_TRY(mw_node_required(graph, tensor));
    if (spec.columns % heads || spec.bounds)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" needs %" PRId64 " whole heads, and no bounds",
                       spec.name, heads);
    *size = spec.columns / heads;
    return mw_node_rows(graph, use, tensor, slots, MW_FLOAT32, 0);
}

static mw_status check_common(mw_graph *graph, const mw_attention_spec *spec)
{
    mw_tensor_spec cache = {.size = sizeof cache};
    MW_TRY(mw_check_range("heads", spec->heads, 1, MW_MAX_WIDTH));
    MW_TRY(mw_check_range("key_heads", spec->key_heads, 1, spec->latent_weight ? 1 : spec->heads));
    MW_TRY(mw_check_range("window", spec->window, 0, INT32_MAX));
    MW_TRY(mw_check_range("precision", spec->precision, 0, MW_PRECISION_BFLOAT16));
    if (spec->heads % spec->key_heads || !isfinite(spec->scale) || spec->scale == 0)
        return mw_fail(MW_ERROR_ARGUMENT, "it needs a scale, and key_heads that divide its heads");
    MW_TRY(mw_node_required(graph, spec->slots));
    MW_TRY(mw_node_rows(graph, "slots", spec->slots, 0, MW_INT64, 3));
    MW_TRY(mw_node_vector(graph, "sinks", spec->sinks, 0, spec->heads));
    MW_TRY(mw_graph_tensor_spec(graph, spec->cache, &cache));
    if (cache.role != MW_ROLE_OUTPUT || cache.rows != spec->key_heads || cache.optional)
        return mw_fail(MW_ERROR_ARGUMENT, "the cache must be an output with a row for each of the "
                                          "key_heads, and always be there");
    mw_graph_expect(graph, spec->cache, MW_EXPECT_FLOAT, 0);
    return MW_OK;
}

static mw_status read_latent(mw_graph *graph, const mw_attention_spec *spec, int64_t query_size,
                             int64_t key_size, mw_latent *latent)
{
    mw_tensor_spec weight;
    MW_TRY(mw_node_operand(graph, "latent_weight", spec->latent_weight, 0, 0, &weight));
    MW_TRY(mw_node_required(graph, spec->latent_weight));
    *latent = (mw_latent){spec->latent_weight, spec->precision, spec->heads, weight.columns,
                          .rotated = key_size - weight.columns};
    latent->plain = query_size - latent->rotated;
    latent->value = weight.rows / spec->heads - latent->plain;
    if (spec->values || weight.role != MW_ROLE_WEIGHT || weight.experts ||
        weight.rows % spec->heads || latent->rotated < 0 ||
        mw_min(latent->plain, latent->value) < 1)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "\"%s\" is no weight that fits the queries and the keys, "
                       "or there are values too",
                       weight.name);
    return MW_OK;
}

static mw_status add(mw_graph *graph, const mw_attention_spec *spec, mw_tensor *out)
{
    static const char *const tasks[] = {"attention.store", "attention.attend", "attention.merge"};
    mw_attention_layer layer = {spec->queries,
                                spec->keys,
                                spec->values,
                                spec->slots,
                                spec->cache,
                                spec->sinks,
                                .heads = spec->heads,
                                .key_heads = spec->key_heads,
                                .window = spec->window,
                                .scale = spec->scale};
    mw_latent latent = {0};
    int64_t query_size = 0;
    MW_TRY(check_common(graph, spec));
    MW_TRY(read_heads(graph, "queries", spec->queries, spec->slots, spec->heads, &query_size));
    MW_TRY(read_heads(graph, "keys", spec->keys, spec->slots, spec->key_heads, &layer.key_size));
    if (spec->latent_weight) {
        MW_TRY(read_latent(graph, spec, query_size, layer.key_size, &latent));
        MW_TRY(mw_latent_add(graph, &latent, true, spec->queries, &layer.queries));
        layer.value_size = latent.rank;
    } else {
        MW_TRY(mw_check_range("a query's size", query_size, layer.key_size, layer.key_size));
        MW_TRY(read_heads(graph, "values", spec->values, spec->slots, spec->key_heads,
                          &layer.value_size));
    }
    for (size_t i = 0; i < sizeof tasks / sizeof *tasks; i++)
        MW_TRY(mw_adapter_register(&(mw_adapter){sizeof(mw_adapter), tasks[i], bind}));
    mw_attention_add_store(graph, &layer);
    MW_TRY(mw_attention_add_attend(graph, &layer));
    *out = layer.out;
    return spec->latent_weight ? mw_latent_add(graph, &latent, false, layer.out, out) : MW_OK;
}

mw_tensor mw_graph_attention(mw_graph *graph, const mw_attention_spec *given)
{
    mw_attention_spec spec;
    mw_tensor out = 0;
    mw_status status = mw_struct_read("mw_attention_spec", given, sizeof spec, &spec);
    mw_graph_enter(graph, spec.name);
    if (status == MW_OK)
        status = add(graph, &spec, &out);
    out = mw_node_finish(graph, NULL, status, out);
    mw_graph_leave(graph);
    return out;
}
