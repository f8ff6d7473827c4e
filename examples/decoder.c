/* A small language model as one launch from token ids to logits, on any number of ranks:
 *
 *     mwrun -n 2 decoder
 *
 * Each rank reads a slice of every matrix. It decodes greedily, and checks the logits against
 * float64, and against the bits of one prefill of the same tokens. */
#include <stdio.h>
#include <stdlib.h>

#include <megaweave/megaweave.h>

#include "decoder_model.h"

#define SPEC(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

enum {
    MAX_BOUND = 16 * LAYERS
};

typedef struct model {
    mw_graph *graph;
    int rank, ranks;
    mw_tensor ids, positions, slots, angles, logits;
    /* The weights and the caches, which are bound once. */
    mw_argument bound[MAX_BOUND];
    mw_weight weights[MAX_BOUND];
    int count;
    float frequencies[HEAD_SIZE / 2];
    float caches[LAYERS][KEY_HEADS * TOKENS * 2 * HEAD_SIZE];
} model;

static void check(mw_status status)
{
    if (status != MW_OK) {
        fprintf(stderr, "decoder: %s\n", mw_last_error());
        exit(1);
    }
}

/* This rank's rows of the matrices [experts, rows, columns], in multiples of `grain`. */
static mw_tensor weight(model *m, const float *values, int64_t experts, int64_t rows,
                        int64_t columns, int64_t grain)
{
    char name[32];
    snprintf(name, sizeof name, "weight %d", m->count);
    const mw_slice own = mw_slice_of(rows, grain, m->rank, m->ranks);
    mw_tensor tensor =
        mw_graph_tensor(m->graph, SPEC(mw_tensor_spec, .name = name, .role = MW_ROLE_WEIGHT,
                                       .rows = own.count, .columns = columns, .experts = experts));
    m->weights[m->count] = (mw_weight){.data = values + own.first * columns,
                                       .dtype = MW_FLOAT32,
                                       .strides = {rows * columns, columns, 1}};
    m->bound[m->count] = (mw_argument){.tensor = tensor, .weight = &m->weights[m->count]};
    m->count++;
    return tensor;
}

/* All ranks get all its outputs. */
static mw_tensor linear(model *m, const char *name, mw_tensor in, const float *values,
                        int64_t outputs, mw_tensor addend)
{
    return mw_graph_linear(m->graph,
                           SPEC(mw_linear_spec, .name = name, .in = in, .addend = addend,
                                .sliced_columns = outputs,
                                .weight = weight(m, values, 0, outputs, HIDDEN, MW_SLICE_GRAIN)));
}

/* A rank keeps its own heads. */
static mw_tensor heads(model *m, const char *name, mw_tensor in, const float *values,
                       int64_t outputs)
{
    return mw_graph_linear(
        m->graph, SPEC(mw_linear_spec, .name = name, .in = in,
                       .weight = weight(m, values, 0, outputs, HIDDEN, outputs / KEY_HEADS)));
}

static mw_tensor rotate(const model *m, const char *name, mw_tensor in)
{
    return mw_graph_rope(m->graph, SPEC(mw_rope_spec, .name = name, .in = in, .angles = m->angles,
                                        .head_size = HEAD_SIZE));
}

static mw_tensor attention(model *m, int layer, mw_tensor x)
{
    const layer_weights *w = &weights.layers[layer];
    const int64_t own = mw_slice_of(KEY_HEADS, 1, m->rank, m->ranks).count;
    const int64_t columns = TOKENS * mw_attention_slot_elements(HEAD_SIZE, HEAD_SIZE);
    mw_tensor cache = mw_graph_tensor(
        m->graph, SPEC(mw_tensor_spec, .name = "cache", .role = MW_ROLE_OUTPUT, .rows = own));
    m->bound[m->count++] =
        (mw_argument){.tensor = cache, .view = {.data = m->caches[layer], .columns = columns}};

    mw_tensor n = mw_graph_norm(m->graph, SPEC(mw_norm_spec, .name = "first norm", .in = x));
    mw_tensor q = rotate(m, "queries", heads(m, "q", n, w->q, HIDDEN));
    mw_tensor k = rotate(m, "keys", heads(m, "k", n, w->k, KEYS));
    mw_tensor v = heads(m, "v", n, w->v, KEYS);
    mw_tensor attended = mw_graph_attention(
        m->graph, SPEC(mw_attention_spec, .name = "attention", .queries = q, .keys = k, .values = v,
                       .slots = m->slots, .cache = cache, .heads = own * GROUP, .key_heads = own,
                       .scale = 1 / sqrtf(HEAD_SIZE)));
    attended = mw_graph_all_gather(m->graph, "all heads", attended, HIDDEN, HIDDEN / KEY_HEADS);
    return linear(m, "o", attended, w->o, HIDDEN, x);
}

static mw_tensor experts(model *m, const layer_weights *w, mw_tensor x)
{
    mw_tensor n = mw_graph_norm(m->graph, SPEC(mw_norm_spec, .name = "second norm", .in = x));
    mw_router_outputs routing = mw_graph_router(
        m->graph, SPEC(mw_router_spec, .name = "router", .x = n,
                       .options = SPEC(mw_gate_options, .top_k = 2, .scoring = MW_SCORING_SOFTMAX),
                       .weight = weight(m, w->router, 0, EXPERTS, HIDDEN, EXPERTS)));
    mw_tensor gate = weight(m, w->gate, EXPERTS, INNER, HIDDEN, MW_SLICE_GRAIN);
    mw_tensor up = weight(m, w->up, EXPERTS, INNER, HIDDEN, MW_SLICE_GRAIN);
    mw_tensor down = weight(m, w->down, EXPERTS, HIDDEN, INNER, MW_SLICE_GRAIN);
    return mw_graph_experts(m->graph,
                            SPEC(mw_experts_spec, .name = "experts", .x = n, .ids = routing.ids,
                                 .weights = routing.weights, .gate_up = gate, .up = up,
                                 .down = down, .addend = x, .sliced = 1));
}

static mw_tensor input(const model *m, const char *name, int64_t columns)
{
    return mw_graph_tensor(m->graph, SPEC(mw_tensor_spec, .name = name, .role = MW_ROLE_INPUT,
                                          .dtype = MW_INT64, .columns = columns, .like = m->ids));
}

static mw_image *build(model *m)
{
    check(mw_graph_create("decoder", m->ranks, &m->graph));
    mw_graph_set_rank(m->graph, m->rank);
    m->ids = input(m, "ids", 1);
    m->positions = input(m, "positions", 1);
    m->slots = input(m, "slots", 3);
    check(mw_rope_frequencies(SPEC(mw_rope_options, .pairs = HEAD_SIZE / 2, .theta = THETA),
                              m->frequencies));
    m->angles = mw_graph_angles(
        m->graph, SPEC(mw_angles_spec, .name = "angles", .positions = m->positions,
                       .frequencies = weight(m, m->frequencies, 0, 1, HEAD_SIZE / 2, 1)));
    mw_tensor table = weight(m, weights.table, 0, VOCABULARY, HIDDEN, MW_SLICE_GRAIN);
    mw_tensor x =
        mw_graph_embedding(m->graph, SPEC(mw_embedding_spec, .name = "embedding", .ids = m->ids,
                                          .table = table, .sliced_rows = VOCABULARY));
    for (int layer = 0; layer < LAYERS; layer++) {
        char name[32];
        snprintf(name, sizeof name, "layer %d", layer);
        mw_graph_enter(m->graph, name);
        x = experts(m, &weights.layers[layer], attention(m, layer, x));
        mw_graph_leave(m->graph);
    }
    x = mw_graph_norm(m->graph, SPEC(mw_norm_spec, .name = "last norm", .in = x));
    x = linear(m, "head", x, weights.head, VOCABULARY, 0);
    m->logits = mw_graph_elementwise(
        m->graph, SPEC(mw_elementwise_spec, .name = "logits", .op = MW_COPY, .a = x));
    mw_graph_output(m->graph, m->logits);

    mw_image *image = NULL;
    check(mw_graph_compile(m->graph, &image));
    mw_graph_destroy(m->graph);
    return image;
}

/* Writes the logits of `count` tokens from `first` on. Those before are in the caches. */
static void step(const model *m, mw_program *program, int64_t *ids, int first, int count,
                 float *logits)
{
    int64_t positions[TOKENS];
    int64_t slots[TOKENS][3];
    for (int i = 0; i < count; i++) {
        positions[i] = slots[i][0] = first + i;
        slots[i][1] = 0;
        slots[i][2] = first + i + 1;
    }
    const mw_argument arguments[] = {
        {.tensor = m->ids, .view = {.data = ids + first, .dtype = MW_INT64, .rows = count}},
        {.tensor = m->positions, .view = {.data = positions, .dtype = MW_INT64}},
        {.tensor = m->slots, .view = {.data = slots, .dtype = MW_INT64}},
        {.tensor = m->logits, .view = {.data = logits}}};
    check(mw_program_run(program, SPEC(mw_call, .arguments = arguments, .argument_count = 4)));
}

/* Returns whether all is well. */
static int decode(const model *m, mw_program *program)
{
    static float decoded[TOKENS][VOCABULARY];
    static float prefilled[TOKENS][VOCABULARY];
    int64_t ids[TOKENS + 1] = {1};
    for (int t = 0; t < TOKENS; t++) {
        step(m, program, ids, t, 1, decoded[t]);
        for (int id = 0; id < VOCABULARY; id++)
            ids[t + 1] = decoded[t][id] > decoded[t][ids[t + 1]] ? id : ids[t + 1];
    }
    step(m, program, ids, 0, TOKENS, *prefilled);

    int differences = 0;
    double errors = 0;
    double sizes = 0;
    for (int t = 0; t < TOKENS; t++) {
        double exact[VOCABULARY];
        exact_logits(ids[t], t, exact);
        for (int id = 0; id < VOCABULARY; id++) {
            differences += decoded[t][id] != prefilled[t][id];
            errors += pow(decoded[t][id] - exact[id], 2);
            sizes += pow(exact[id], 2);
        }
    }
    printf("rank %d of %d: tokens %d %d %d ... %d; %.1e from float64; a prefill gives %s bits\n",
           m->rank, m->ranks, (int)ids[1], (int)ids[2], (int)ids[3], (int)ids[TOKENS],
           sqrt(errors / sizes), differences ? "OTHER" : "the same");
    return !differences && sqrt(errors / sizes) <= 1e-5;
}

int main(void)
{
    static model m;
    mw_shmem *group = NULL;
    mw_workspace *workspace = NULL;
    mw_program *program = NULL;
    check(mw_shmem_open_from_environment(NULL, &group));
    m.rank = mw_shmem_rank(group);
    m.ranks = mw_shmem_ranks(group);
    draw_weights();
    mw_image *image = build(&m);
    check(mw_workspace_create(group, &workspace));
    check(mw_program_create(workspace, image, &program));
    check(mw_program_bind(program, m.bound, m.count));

    const int is_right = decode(&m, program);

    mw_program_destroy(program);
    mw_image_destroy(image);
    mw_workspace_destroy(workspace);
    check(mw_shmem_close(group));
    return !is_right;
}
