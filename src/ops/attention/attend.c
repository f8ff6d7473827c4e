/* Attending over the cache. A tile is some tokens and some heads that share a head of keys.
 *
 * The order of sums is fixed. Chunk c of a sequence belongs to split c % SPLITS. A split merges its
 * chunks in order, and the splits are merged in order after the sink. With few tokens each split is
 * a tile of its own, and a second stage merges them. */
#include <math.h>
#include <string.h>

#include "ops/attention/attention.h"

enum {
    SPLITS = 16, /* Bits. */
    MAX_SPLIT_TOKENS = 4,
    /* Queries in a tile. Raising it reads the cache fewer times, and evens out the end less. */
    MAX_ROWS = 64,
    MIN_HEADS = 2,
    TILES_A_WORKER = 4
};

enum {
    OUT,
    STATES
};

/* Queries of one sequence, and where their states are. */
typedef struct batch {
    mw_attention attention;
    int64_t first[MAX_ROWS], end[MAX_ROWS];
    int64_t origin, lowest, highest; /* The sequence's first slot, and all that any row sees. */
    int64_t token, tokens, head, heads;
    float *totals, *room;
} batch;

static int64_t state_pitch(const mw_attention_layer *layer)
{
    return mw_round_up(layer->value_size, MW_PAGE_KEYS) + MW_STATE_TAIL;
}

static int64_t first_seen(const mw_attention_layer *layer, const mw_token_slots *slots)
{
    return layer->window ? mw_max(slots->first, slots->own - layer->window + 1) : slots->first;
}

/* The most up to `limit` that divide a group of heads. */
static int64_t heads_a_tile(const mw_attention_layer *layer, int64_t limit)
{
    int64_t heads = mw_max(1, mw_min(layer->heads / layer->key_heads, limit));
    while (layer->heads / layer->key_heads % heads)
        heads--;
    return heads;
}

/* How many splits are tiles of their own in this launch, or 0. The others have no keys. */
static int64_t count_splits(const mw_task *task)
{
    const mw_attention_layer *layer = task->params;
    const mw_view *table = &task->views[layer->slots];
    const mw_token_slots *slots = table->data;
    int64_t seen = 0;
    int64_t chunks = 0;
    if (task->workers == 1 || table->rows > MAX_SPLIT_TOKENS ||
        table->rows * (layer->heads / heads_a_tile(layer, MAX_ROWS)) >=
            (int64_t)TILES_A_WORKER * task->workers)
        return 0;
    for (int64_t token = 0; token < table->rows; token++) {
        seen = mw_max(seen, slots[token].end - first_seen(layer, &slots[token]));
        chunks = mw_max(chunks, mw_divide_up(slots[token].end - slots[token].first, MW_CHUNK_KEYS));
    }
    return seen > MW_CHUNK_KEYS ? mw_min(chunks, SPLITS) : 0;
}

static void clear_states(float *states, int64_t rows, int64_t pitch)
{
    memset(states, 0, (size_t)(rows * pitch) * sizeof *states);
    for (int64_t row = 0; row < rows; row++)
        states[(row + 1) * pitch - MW_STATE_TAIL] = -INFINITY;
}

static void begin_total(const mw_task *task, const mw_kernels *kernels, int64_t head, float *state)
{
    const mw_attention_layer *layer = task->params;
    const mw_view *sinks = &task->views[layer->sinks];
    float *tail = state + state_pitch(layer) - MW_STATE_TAIL;
    clear_states(state, 1, state_pitch(layer));
    if (!sinks->data)
        return;
    kernels->convert((const char *)sinks->data + head * mw_float_size(sinks->dtype), sinks->dtype,
                     1, tail, MW_FLOAT32);
    tail[1] = 1;
}

/* A token that sees nothing gets zeros. */
static void write_result(const mw_task *task, const mw_kernels *kernels, int64_t token,
                         int64_t head, const float *state)
{
    const mw_attention_layer *layer = task->params;
    const float sum = state[state_pitch(layer) - MW_STATE_TAIL + 1];
    const float factor = sum == 0 ? 0 : 1 / sum;
    float *out = mw_view_row(&task->views[layer->out], token);
    kernels->sum_rows(&state, &factor, 1, layer->value_size, out + head * layer->value_size,
                      MW_FLOAT32);
}

/* Takes the tile's tokens from `b->token` on, while they are of one sequence. */
static void gather(const mw_task *task, batch *b, float *queries)
{
    const mw_attention_layer *layer = task->params;
    const mw_token_slots *slots = (const mw_token_slots *)task->views[layer->slots].data + b->token;
    const int64_t left = task->piece.row + task->piece.rows - b->token;
    const int64_t floats = b->heads * layer->key_size;
    b->origin = slots->first;
    b->lowest = INT64_MAX;
    b->highest = 0;
    for (b->tokens = 0; b->tokens < left && slots->first == b->origin; b->tokens++, slots++) {
        const float *row = mw_view_row(&task->views[layer->queries], b->token + b->tokens);
        memcpy(queries + b->tokens * floats, row + b->head * layer->key_size,
               (size_t)floats * sizeof *row);
        for (int64_t r = b->tokens * b->heads; r < (b->tokens + 1) * b->heads; r++) {
            b->first[r] = first_seen(layer, slots);
            b->end[r] = slots->end;
        }
        b->lowest = mw_min(b->lowest, first_seen(layer, slots));
        b->highest = mw_max(b->highest, slots->end);
    }
    b->attention.rows = b->tokens * b->heads;
}

/* Returns whether it has any keys. The states are only cleared if it does. */
static bool attend_split(const mw_kernels *kernels, batch *b, int64_t split)
{
    mw_attention *a = &b->attention;
    bool has_keys = false;
    for (a->chunk = b->origin + split * MW_CHUNK_KEYS; a->chunk < b->highest;
         a->chunk += (int64_t)SPLITS * MW_CHUNK_KEYS) {
        if (a->chunk + MW_CHUNK_KEYS <= b->lowest)
            continue;
        if (!has_keys)
            clear_states(a->states, a->rows, a->value_pitch + MW_STATE_TAIL);
        has_keys = true;
        kernels->attend(a, b->room);
    }
    return has_keys;
}

static void attend_whole(const mw_task *task, const mw_kernels *kernels, batch *b)
{
    const mw_attention *a = &b->attention;
    const int64_t pitch = a->value_pitch + MW_STATE_TAIL;
    for (int64_t r = 0; r < a->rows; r++)
        begin_total(task, kernels, b->head + r % b->heads, b->totals + r * pitch);
    for (int64_t split = 0; split < SPLITS; split++) {
        if (!attend_split(kernels, b, split))
            continue;
        for (int64_t r = 0; r < a->rows; r++)
            kernels->merge(b->totals + r * pitch, a->states + r * pitch, a->value_pitch);
    }
    for (int64_t r = 0; r < a->rows; r++)
        write_result(task, kernels, b->token + r / b->heads, b->head + r % b->heads,
                     b->totals + r * pitch);
}

/* The states are [token][split][head], which are the tiles' rows and columns. */
static float *state_of(const mw_task *task, int64_t token, int64_t column)
{
    const mw_attention_layer *layer = task->params;
    return (float *)mw_view_row(&task->views[layer->states], token) + column * state_pitch(layer);
}

static mw_status run(const mw_task *task)
{
    const mw_attention_layer *layer = task->params;
    const mw_kernels *kernels = NULL;
    const int64_t pitch = state_pitch(layer);
    float *queries = task->scratch;
    batch b;
    MW_TRY(mw_kernels_get(&kernels));
    b.head = task->piece.column % layer->heads;
    b.heads = task->piece.columns;
    b.attention = mw_attention_head(task, b.head / (layer->heads / layer->key_heads));
    b.attention.queries = queries;
    b.attention.first = b.first;
    b.attention.end = b.end;
    b.attention.states = queries + MAX_ROWS * layer->key_size;
    b.totals = b.attention.states + MAX_ROWS * pitch;
    b.room = b.totals + MAX_ROWS * pitch;
    for (b.token = task->piece.row; b.token < task->piece.row + task->piece.rows;
         b.token += b.tokens) {
        gather(task, &b, queries);
        if (!count_splits(task)) {
            attend_whole(task, kernels, &b);
            continue;
        }
        b.attention.states = state_of(task, b.token, task->piece.column);
        if (!attend_split(kernels, &b, task->piece.column / layer->heads))
            clear_states(b.attention.states, b.heads, pitch);
    }
    return MW_OK;
}

static mw_cut cut(const mw_task *group)
{
    const mw_attention_layer *layer = group->params;
    const int64_t tokens = group->views[layer->slots].rows;
    const int64_t splits = count_splits(group);
    /* Fewer heads read the same keys more often, which only pays if a worker would be idle. */
    const int64_t each = tokens * layer->heads * mw_max(1, splits) / group->workers;
    const int64_t heads = heads_a_tile(layer, mw_min(MAX_ROWS, mw_max(MIN_HEADS, each)));
    const int64_t even =
        tokens * (layer->heads / heads) / ((int64_t)TILES_A_WORKER * group->workers);
    return (mw_cut){tokens, layer->heads * mw_max(1, splits),
                    splits ? 1 : mw_max(1, mw_min(even, MAX_ROWS / heads)), heads};
}

static void narrow(const mw_task *task, int access, mw_tensor tensor, mw_region *region)
{
    const mw_attention_layer *layer = task->params;
    const int64_t width = access == OUT ? layer->value_size : state_pitch(layer);
    (void)tensor;
    if (access > STATES)
        return;
    *region = (mw_region){task->piece.row, task->piece.rows, task->piece.column * width,
                          task->piece.columns * width};
    if ((access == STATES) != (count_splits(task) > 0))
        *region = (mw_region){0};
}

/* The keys that the tile's tokens see: in all, or with those of one sequence counted once. */
static double count_keys(const mw_task *task, bool in_all)
{
    const mw_attention_layer *layer = task->params;
    const mw_token_slots *slots = task->views[layer->slots].data;
    int64_t keys = 0;
    for (int64_t token = task->piece.row; token < task->piece.row + task->piece.rows; token++) {
        const int64_t seen = mw_max(0, slots[token].end - first_seen(layer, &slots[token]));
        const bool is_new =
            token == task->piece.row || slots[token].first != slots[token - 1].first;
        keys = in_all || is_new ? keys + seen : keys + 1;
    }
    return (double)keys / (double)mw_max(1, count_splits(task));
}

static double count_flops(const mw_task *task)
{
    const mw_attention_layer *layer = task->params;
    return 2 * count_keys(task, true) *
           (double)(task->piece.columns * (layer->key_size + layer->value_size));
}

static double count_bytes(const mw_task *task)
{
    const mw_attention a = mw_attention_head(task, 0);
    return count_keys(task, false) * (double)(mw_page_elements(&a) * mw_float_size(a.dtype)) /
           MW_PAGE_KEYS;
}

static mw_status run_merge(const mw_task *task)
{
    const mw_attention_layer *layer = task->params;
    const mw_kernels *kernels = NULL;
    const int64_t splits = count_splits(task);
    float *total = task->scratch;
    MW_TRY(mw_kernels_get(&kernels));
    for (int64_t i = 0; i < task->piece.columns; i += layer->value_size) {
        const int64_t head = (task->piece.column + i) / layer->value_size;
        begin_total(task, kernels, head, total);
        for (int64_t split = 0; split < splits; split++)
            kernels->merge(total, state_of(task, task->piece.row, split * layer->heads + head),
                           state_pitch(layer) - MW_STATE_TAIL);
        write_result(task, kernels, task->piece.row, head, total);
    }
    return MW_OK;
}

static mw_cut cut_merge(const mw_task *group)
{
    const mw_attention_layer *layer = group->params;
    const int64_t tokens = count_splits(group) ? group->views[layer->slots].rows : 0;
    const int64_t heads = mw_max(8, mw_divide_up(layer->heads, group->workers));
    return (mw_cut){tokens, layer->heads * layer->value_size, 1, heads * layer->value_size};
}

mw_status mw_attention_add_attend(mw_graph *graph, mw_attention_layer *layer)
{
    static const mw_task_type attend = {sizeof attend, "attention.attend", run, narrow, count_flops,
                                        cut,           count_bytes};
    static const mw_task_type merge = {sizeof merge, "attention.merge", run_merge,
                                       .cut = cut_merge};
    const int64_t pitch = state_pitch(layer);
    MW_TRY(mw_node_output(graph, "attended", layer->slots, MW_FLOAT32,
                          layer->heads * layer->value_size, &layer->out));
    layer->states = mw_node_tensor(
        graph, "states",
        (mw_tensor_spec){.rows = MAX_SPLIT_TOKENS, .columns = SPLITS * layer->heads * pitch});
    mw_access accesses[] = {[OUT] = {layer->out, MW_WRITE}, [STATES] = {layer->states, MW_WRITE},
                            mw_whole(layer->slots),         mw_whole(layer->sinks),
                            mw_whole(layer->queries),       mw_whole(layer->cache)};
    const int64_t floats = MAX_ROWS * (layer->key_size + 3 * pitch) +
                           (layer->values ? 0 : (MW_CHUNK_KEYS + MW_PAGE_KEYS) * pitch);
    mw_stage_spec stage = {.name = "attend",
                           .task_class = MW_CLASS_MATRIX,
                           .params = layer,
                           .params_bytes = sizeof *layer,
                           .accesses = accesses,
                           .access_count = 6,
                           .groups = 1,
                           .own_regions = true,
                           .scratch_bytes = floats * (int64_t)sizeof(float),
                           .cut = true};
    mw_node_stage(graph, &attend, stage);
    accesses[OUT] = (mw_access){layer->out, MW_UPDATE, .row_axis = MW_AXIS_ROWS,
                                .column_axis = MW_AXIS_COLUMNS};
    accesses[STATES] = mw_whole(layer->states);
    stage.name = "merge";
    stage.task_class = MW_CLASS_VECTOR;
    stage.access_count = 4;
    stage.own_regions = false;
    mw_node_stage(graph, &merge, stage);
    return MW_OK;
}
