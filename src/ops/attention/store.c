/* Putting the tokens' keys and values into the cache, a tile for each head. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "ops/attention/attention.h"

#define FLOAT16_OVERFLOW 65520.0F

enum {
    /* Elements to store, below which one tile takes all heads unless many workers wait. */
    MIN_TILE = 1 << 13
};

static mw_status check_slots(const mw_token_slots *slots, int64_t token, int64_t room)
{
    if (mw_min(slots->own, slots->first) >= 0 && slots->own < room && slots->first <= slots->end &&
        slots->end <= room)
        return MW_OK;
    return mw_fail(MW_ERROR_ARGUMENT,
                   "token %" PRId64 " has slot %" PRId64 " and sees %" PRId64 " up to %" PRId64
                   ", but the cache has %" PRId64,
                   token, slots->own, slots->first, slots->end, room);
}

/* Of a tile's heads in keys or values. It would become infinite, and every later token NaN. */
static mw_status check_float16(const mw_task *task, mw_tensor tensor, int64_t size)
{
    const mw_view *view = &task->views[tensor];
    int overflows = 0;
    for (int64_t token = 0; token < view->rows; token++) {
        const float *values = (const float *)mw_view_row(view, token) + task->piece.row * size;
        for (int64_t i = 0; i < task->piece.rows * size; i++)
            overflows |= (fabsf(values[i]) >= FLOAT16_OVERFLOW) & (fabsf(values[i]) < INFINITY);
    }
    if (!overflows)
        return MW_OK;
    return mw_fail(MW_ERROR_ARGUMENT,
                   "a key or value is too large for a float16 cache. A model gets a wider one with "
                   "dtype bfloat16, or with dtype float32 and precision fp32");
}

static void store_head(const mw_task *task, const mw_kernels *kernels, int64_t head, int64_t token,
                       int64_t slot)
{
    const mw_attention_layer *layer = task->params;
    const mw_attention a = mw_attention_head(task, head);
    const int64_t size = mw_float_size(a.dtype);
    const int64_t place = slot % MW_PAGE_KEYS;
    const char *key = task->scratch;
    char *page = (char *)a.pages + slot / MW_PAGE_KEYS * mw_page_elements(&a) * size;
    kernels->convert((const float *)mw_view_row(&task->views[layer->keys], token) +
                         head * a.key_size,
                     MW_FLOAT32, a.key_size, task->scratch, a.dtype);
    for (int64_t i = 0; i < a.key_size && size == 2; i++)
        memcpy(page + (i * MW_PAGE_KEYS + place) * 2, key + 2 * i, 2);
    for (int64_t i = 0; i < a.key_size && size == 4; i++)
        memcpy(page + (i * MW_PAGE_KEYS + place) * 4, key + 4 * i, 4);
    if (layer->values)
        kernels->convert((const float *)mw_view_row(&task->views[layer->values], token) +
                             head * layer->value_size,
                         MW_FLOAT32, layer->value_size,
                         page + (MW_PAGE_KEYS * a.key_size + place * a.value_pitch) * size,
                         a.dtype);
}

static mw_status run(const mw_task *task)
{
    const mw_attention_layer *layer = task->params;
    const mw_kernels *kernels = NULL;
    const mw_view *table = &task->views[layer->slots];
    const mw_token_slots *slots = table->data;
    const mw_attention first = mw_attention_head(task, 0);
    const int64_t room =
        task->views[layer->cache].columns / mw_page_elements(&first) * MW_PAGE_KEYS;
    MW_TRY(mw_kernels_get(&kernels));
    for (int64_t token = 0; token < table->rows; token++)
        MW_TRY(check_slots(&slots[token], token, room));
    if (first.dtype == MW_FLOAT16) {
        MW_TRY(check_float16(task, layer->keys, layer->key_size));
        MW_TRY(check_float16(task, layer->values, layer->value_size));
    }
    for (int64_t head = task->piece.row; head < task->piece.row + task->piece.rows; head++)
        for (int64_t token = 0; token < table->rows; token++)
            store_head(task, kernels, head, token, slots[token].own);
    return MW_OK;
}

static mw_cut cut(const mw_task *group)
{
    const mw_attention_layer *layer = group->params;
    const int64_t each = group->views[layer->slots].rows * layer->key_size;
    const int64_t least = group->workers > 2 * layer->key_heads ? 1 : MIN_TILE;
    return each ? (mw_cut){layer->key_heads, 1, mw_divide_up(least, each), 1} : (mw_cut){0};
}

void mw_attention_add_store(mw_graph *graph, const mw_attention_layer *layer)
{
    static const mw_task_type type = {sizeof type, "attention.store", run, .cut = cut};
    const mw_access accesses[] = {mw_by_rows(layer->cache, MW_UPDATE), mw_whole(layer->keys),
                                  mw_whole(layer->values), mw_whole(layer->slots)};
    mw_node_stage(graph, &type,
                  (mw_stage_spec){.name = "store",
                                  .params = layer,
                                  .params_bytes = sizeof *layer,
                                  .accesses = accesses,
                                  .access_count = 4,
                                  .groups = 1,
                                  .scratch_bytes = layer->key_size * (int64_t)sizeof(float),
                                  .cut = true});
}
