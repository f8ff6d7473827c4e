/* What attention's stages share. */
#ifndef MW_OPS_ATTENTION_ATTENTION_H
#define MW_OPS_ATTENTION_ATTENTION_H

#include "kernels/kernels.h"
#include "megaweave/decoder.h"
#include "ops/node.h"

_Static_assert((int)MW_CACHE_PAGE == (int)MW_PAGE_KEYS, "the kernels read the cache's pages");

typedef struct mw_token_slots {
    int64_t own, first, end;
} mw_token_slots;

/* The parameters of the stages that use the cache. Sizes are a head's. */
typedef struct mw_attention_layer {
    mw_tensor queries, keys, values, slots, cache, sinks, states, out;
    int64_t heads, key_heads, key_size, value_size;
    int64_t window;
    float scale;
} mw_attention_layer;

/* All of it but the queries, the slots and the states, for that head of keys. */
static inline mw_attention mw_attention_head(const mw_task *task, int64_t key_head)
{
    const mw_attention_layer *layer = task->params;
    const mw_view *cache = &task->views[layer->cache];
    return (mw_attention){.pages = mw_view_row(cache, key_head),
                          .dtype = cache->dtype,
                          .key_size = layer->key_size,
                          .value_pitch = mw_round_up(layer->value_size, MW_PAGE_KEYS),
                          .values_in_keys = !layer->values,
                          .scale = layer->scale};
}

/* store.c. It also checks the slots, for the stages after it. */
void mw_attention_add_store(mw_graph *graph, const mw_attention_layer *layer);

/* attend.c. Makes the layer's `states` and `out`. */
mw_status mw_attention_add_attend(mw_graph *graph, mw_attention_layer *layer);

/* latent.c: products of each head with its own rows of the latent weight. */
typedef struct mw_latent {
    mw_tensor weight;
    mw_precision precision;
    int64_t heads;
    int64_t rank;                  /* The latent's elements. */
    int64_t plain, rotated, value; /* A head's: the two parts of its key, and its value. */
} mw_latent;

/* From queries to those that meet the cached keys, or from the weighted latents to values. */
mw_status mw_latent_add(mw_graph *graph, const mw_latent *latent, bool is_for_queries, mw_tensor in,
                        mw_tensor *out);

#endif
