#include "ops/moe/cuda/jobs.h"
#include "ops/moe/cuda/scratch.h"
#include "ops/moe/node.h"

typedef struct adder {
    mw_graph *graph;
    mw_moe_layer *layer;
} adder;

static void add(const adder *a, mw_moe_port port, const char *name, mw_tensor_spec spec)
{
    if (!a->layer->tensors[port])
        a->layer->tensors[port] = mw_node_tensor(a->graph, name, spec);
}

static mw_tensor_spec table(int64_t rows, int64_t columns)
{
    return (mw_tensor_spec){.dtype = MW_INT64, .rows = rows, .columns = columns};
}

/* A row for each token, or for each of its slots. */
static mw_tensor_spec by_token(const adder *a, mw_dtype dtype, int64_t columns)
{
    return mw_like(a->layer->tensors[MOE_X], MW_ROLE_SCRATCH, dtype, columns);
}

static mw_tensor_spec by_slot(const adder *a, mw_dtype dtype, int64_t columns)
{
    mw_tensor_spec spec = by_token(a, dtype, columns);
    spec.factor = a->layer->shape.top_k;
    return spec;
}

/* What sizes a tensor on several ranks. All MoE layers of a workspace share the marks. */
typedef enum room {
    ROOM_ROWS,
    ROOM_RECORDS,
    ROOM_TOKENS,
    ROOM_RESULTS
} room;

static void give_room(const adder *a, room kind, mw_tensor_spec *spec)
{
    static const char *const routed[] = {"moe rows", "moe records", "moe tokens", "moe results"};
    static const char *const worst[] = {"all slots", "all slots", "all tokens", "own slots"};
    if (a->layer->shape.ranks == 1)
        return;
    spec->capacity = a->layer->has_header ? routed[kind] : worst[kind];
    if (!a->layer->has_header)
        spec->across = kind == ROOM_RESULTS ? MW_ACROSS_MAX : MW_ACROSS_SUM;
}

/* A row for each slot that this rank computes, cut by expert. */
static mw_tensor_spec by_row(const adder *a, mw_dtype dtype, int64_t columns)
{
    mw_tensor_spec spec = by_slot(a, dtype, columns);
    give_room(a, ROOM_ROWS, &spec);
    spec.parts = mw_moe_groups(&a->layer->shape);
    spec.bounds = a->layer->tensors[MOE_BOUNDS];
    return spec;
}

/* Of what passes from product to product. Tensor cores take it straight from memory, so on a GPU it
 * is that of x. */
static mw_dtype passing_dtype(const adder *a)
{
    return a->layer->is_on_gpu ? MW_ANY_DTYPE : MW_FLOAT32;
}

static void add_tables(const adder *a)
{
    const mw_moe_shape *shape = &a->layer->shape;
    int64_t groups = mw_moe_groups(shape);
    add(a, MOE_POSITIONS, "positions", by_token(a, MW_INT64, shape->top_k));
    add(a, MOE_RECORDS, "records", by_slot(a, MW_BYTE, sizeof(mw_moe_record)));
    add(a, MOE_STARTS, "rank starts", table(shape->ranks + 1, 1));
    add(a, MOE_OWN_ROWS, "own rows", by_slot(a, MW_INT64, 1));
    add(a, MOE_BOUNDS, "expert bounds", table(groups + 1, 1));
    if (!a->layer->is_on_gpu)
        return;
    add(a, MOE_TILES, "tile counts", table(groups, MOE_JOBS));
    add(a, MOE_BLOCKS, "tile sizes", table(groups, MOE_JOBS * sizeof(mw_moe_block) / 8));
    add(a, MOE_COMBINE, "combine tiles", table(1, 3));
    add(a, MOE_SORT_TILES, "sorting tiles", table(shape->ranks, MOE_SORTINGS));
    add(a, MOE_COUNTS, "slot counts",
        table((int64_t)MOE_GPU_SORT_TILES * MOE_GPU_SORTERS, shape->experts + 1));
    if (shape->ranks > 1)
        add(a, MOE_SEND_TILES, "sending tiles", table(shape->ranks - 1, 1));
}

static void add_rows(const adder *a)
{
    const mw_moe_shape *shape = &a->layer->shape;
    mw_tensor_spec saved = mw_optional(by_row(a, MW_FLOAT32, shape->pre));
    saved.role = MW_ROLE_SAVED;
    if (a->layer->is_backward) {
        saved.role = MW_ROLE_INPUT;
        saved.capacity = NULL;
        saved.like = 0;
    }
    if (a->layer->has_header)
        add(a, MOE_SAVED, "pre-activation", saved);
    add(a, MOE_X_ROWS, "x addresses", by_row(a, MW_INT64, 1));
    add(a, MOE_RESULTS, "results", by_row(a, passing_dtype(a), shape->columns));
    /* The backward pass is done with an expert's hidden values before it writes its results. */
    if (a->layer->is_backward && shape->intermediate <= shape->hidden)
        a->layer->tensors[MOE_HIDDEN] = a->layer->tensors[MOE_RESULTS];
    if (!shape->slices)
        add(a, MOE_HIDDEN, "hidden", by_row(a, passing_dtype(a), shape->intermediate));
    if (!a->layer->is_backward)
        return;
    add(a, MOE_DY_ROWS, "dy addresses", by_row(a, MW_INT64, 1));
    add(a, MOE_ROW_WEIGHTS, "row weights", by_row(a, MW_FLOAT32, 1));
    add(a, MOE_PRE_GRADIENT, "pre-activation gradient", by_row(a, passing_dtype(a), shape->pre));
    add(a, MOE_SCORES, "scores", by_row(a, MW_FLOAT32, 1));
    if (!a->layer->is_on_gpu)
        return;
    add(a, MOE_HIDDEN_GRADIENT, "hidden gradient", by_row(a, MW_FLOAT32, shape->intermediate));
    add(a, MOE_RECOMPUTED, "recomputed pre-activation", by_row(a, MW_FLOAT32, shape->pre));
}

/* Tokens are awaited expert by expert, and all else as a whole. */
static void add_received(const adder *a)
{
    const mw_moe_shape *shape = &a->layer->shape;
    int64_t groups = mw_moe_groups(shape);
    const struct {
        const char *name, *due;
        room kind;
        mw_dtype dtype;
        bool is_backward;
        int64_t columns, parts;
    } received[] = {
        {"peers' records", "records due", ROOM_RECORDS, MW_BYTE, false, sizeof(mw_moe_record), 1},
        {"peers' x", "x due", ROOM_TOKENS, MW_ANY_DTYPE, false, shape->hidden, groups},
        {"peers' dy", "dy due", ROOM_TOKENS, MW_ANY_DTYPE, true, shape->hidden, groups},
        {"peers' results", "results due", ROOM_RESULTS, passing_dtype(a), false, shape->hidden, 1},
        {"peers' scores", "scores due", ROOM_RESULTS, MW_FLOAT32, true, 1, 1},
    };
    for (int i = 0; i < (int)(sizeof received / sizeof *received); i++) {
        if (received[i].is_backward && !a->layer->is_backward)
            continue;
        add(a, MOE_RECORDS_DUE + i, received[i].due, table(received[i].parts, shape->ranks));
        mw_tensor_spec spec = by_token(a, received[i].dtype, received[i].columns);
        spec.factor = received[i].kind == ROOM_TOKENS ? 1 : shape->top_k; /* The worst case. */
        give_room(a, received[i].kind, &spec);
        spec.parts = received[i].parts;
        spec.scattered = spec.symmetric = true;
        spec.expected = a->layer->tensors[MOE_RECORDS_DUE + i];
        add(a, MOE_RECORDS_IN + i, received[i].name, spec);
    }
}

void mw_moe_add_tensors(mw_graph *graph, mw_moe_layer *layer)
{
    const adder a = {graph, layer};
    int64_t ranks = layer->shape.ranks;
    add_tables(&a);
    add_rows(&a);
    if (ranks == 1)
        return;
    add(&a, MOE_SENT_TOKENS, "sent tokens", by_slot(&a, MW_INT64, 1));
    add(&a, MOE_LAST_SENT, "last sent", by_token(&a, MW_INT64, 1));
    add(&a, MOE_NOTE, "note", table(1, 2 * ranks + 1));
    mw_tensor_spec notes = table(ranks, 2 * ranks + 1);
    notes.symmetric = true;
    if (!layer->has_header)
        add(&a, MOE_NOTES, "counts", notes);
    add(&a, MOE_PEERS, "peers", table(ranks, sizeof(mw_moe_peer) / 8));
    add(&a, MOE_SEGMENTS, "segments",
        table(mw_moe_groups(&layer->shape), ranks * (int64_t)sizeof(mw_moe_segment) / 8));
    add_received(&a);
}
