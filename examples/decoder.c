/* A small language model with random weights, as one launch from token ids to logits. It decodes
 * greedily, and checks that one prefill of the same tokens gives the same bits. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <megaweave/megaweave.h>

#define SPEC(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

enum {
    VOCABULARY = 256,
    HIDDEN = 128,
    LAYERS = 3,
    HEADS = 4,
    KEY_HEADS = 2,
    HEAD_SIZE = 32,
    EXPERTS = 8,
    INNER = 64,
    TOKENS = 2 * MW_CACHE_PAGE,
    MAX_BOUND = 16 * LAYERS
};

typedef struct model {
    mw_graph *graph;
    mw_tensor ids, positions, slots, angles, logits;
    /* The weights and the caches, which are bound once. */
    mw_argument bound[MAX_BOUND];
    mw_weight weights[MAX_BOUND];
    void *memory[MAX_BOUND];
    int count;
} model;

static void check(mw_status status)
{
    if (status != MW_OK) {
        fprintf(stderr, "%s\n", mw_last_error());
        exit(1);
    }
}

/* Zeroed memory for the next bound argument. */
static float *allocate(model *m, int64_t floats)
{
    float *values = calloc((size_t)floats, sizeof *values);
    check(values ? MW_OK : mw_fail(MW_ERROR_MEMORY, "out of memory"));
    m->memory[m->count] = values;
    return values;
}

static mw_tensor weight(model *m, const char *name, int64_t experts, int64_t rows, int64_t columns)
{
    const int64_t count = (experts ? experts : 1) * rows * columns;
    float *values = allocate(m, count);
    for (int64_t i = 0; i < count; i++)
        values[i] = sinf((float)(i * i % 100003 + m->count)) / sqrtf((float)columns);
    mw_tensor tensor =
        mw_graph_tensor(m->graph, SPEC(mw_tensor_spec, .name = name, .role = MW_ROLE_WEIGHT,
                                       .rows = rows, .columns = columns, .experts = experts));
    m->weights[m->count] = (mw_weight){.data = values, .dtype = MW_FLOAT32};
    m->bound[m->count] = (mw_argument){.tensor = tensor, .weight = &m->weights[m->count]};
    m->count++;
    return tensor;
}

static mw_tensor linear(model *m, const char *name, mw_tensor in, int64_t outputs, mw_tensor addend)
{
    char weight_name[32];
    snprintf(weight_name, sizeof weight_name, "%s.weight", name);
    return mw_graph_linear(m->graph, SPEC(mw_linear_spec, .name = name, .in = in, .addend = addend,
                                          .weight = weight(m, weight_name, 0, outputs, HIDDEN)));
}

static mw_tensor rotate(const model *m, const char *name, mw_tensor in)
{
    return mw_graph_rope(m->graph, SPEC(mw_rope_spec, .name = name, .in = in, .angles = m->angles,
                                        .head_size = HEAD_SIZE));
}

static mw_tensor attention(model *m, mw_tensor x)
{
    const int64_t keys = (int64_t)KEY_HEADS * HEAD_SIZE;
    const int64_t columns = TOKENS * mw_attention_slot_elements(HEAD_SIZE, HEAD_SIZE);
    mw_tensor cache = mw_graph_tensor(
        m->graph, SPEC(mw_tensor_spec, .name = "cache", .role = MW_ROLE_OUTPUT, .rows = KEY_HEADS));
    m->bound[m->count] = (mw_argument){
        .tensor = cache, .view = {.data = allocate(m, KEY_HEADS * columns), .columns = columns}};
    m->count++;

    mw_tensor n = mw_graph_norm(m->graph, SPEC(mw_norm_spec, .name = "first norm", .in = x));
    mw_tensor q = rotate(m, "queries", linear(m, "q", n, HIDDEN, 0));
    mw_tensor k = rotate(m, "keys", linear(m, "k", n, keys, 0));
    mw_tensor v = linear(m, "v", n, keys, 0);
    mw_tensor attended = mw_graph_attention(
        m->graph, SPEC(mw_attention_spec, .name = "attention", .queries = q, .keys = k, .values = v,
                       .slots = m->slots, .cache = cache, .heads = HEADS, .key_heads = KEY_HEADS,
                       .scale = 1 / sqrtf(HEAD_SIZE)));
    return linear(m, "o", attended, HIDDEN, x);
}

static mw_tensor experts(model *m, mw_tensor x)
{
    mw_tensor n = mw_graph_norm(m->graph, SPEC(mw_norm_spec, .name = "second norm", .in = x));
    mw_router_outputs routing = mw_graph_router(
        m->graph, SPEC(mw_router_spec, .name = "router", .x = n,
                       .options = SPEC(mw_gate_options, .top_k = 2, .scoring = MW_SCORING_SOFTMAX),
                       .weight = weight(m, "router.weight", 0, EXPERTS, HIDDEN)));
    mw_tensor gate_up = weight(m, "gate_up", EXPERTS, 2 * (int64_t)INNER, HIDDEN);
    mw_tensor down = weight(m, "down", EXPERTS, HIDDEN, INNER);
    return mw_graph_experts(m->graph, SPEC(mw_experts_spec, .name = "experts", .x = n,
                                           .ids = routing.ids, .weights = routing.weights,
                                           .gate_up = gate_up, .down = down, .addend = x));
}

static mw_tensor input(const model *m, const char *name, int64_t columns)
{
    return mw_graph_tensor(m->graph, SPEC(mw_tensor_spec, .name = name, .role = MW_ROLE_INPUT,
                                          .dtype = MW_INT64, .columns = columns, .like = m->ids));
}

static mw_image *build(model *m)
{
    check(mw_graph_create("decoder", 1, &m->graph));
    m->ids = input(m, "ids", 1);
    m->positions = input(m, "positions", 1);
    m->slots = input(m, "slots", 3);
    mw_tensor frequencies = weight(m, "frequencies", 0, 1, HEAD_SIZE / 2);
    check(mw_rope_frequencies(SPEC(mw_rope_options, .pairs = HEAD_SIZE / 2, .theta = 10000),
                              m->memory[m->count - 1]));
    m->angles =
        mw_graph_angles(m->graph, SPEC(mw_angles_spec, .name = "angles", .positions = m->positions,
                                       .frequencies = frequencies));
    mw_tensor x =
        mw_graph_embedding(m->graph, SPEC(mw_embedding_spec, .name = "embedding", .ids = m->ids,
                                          .table = weight(m, "table", 0, VOCABULARY, HIDDEN)));
    for (int layer = 0; layer < LAYERS; layer++) {
        char name[32];
        snprintf(name, sizeof name, "layer %d", layer);
        mw_graph_enter(m->graph, name);
        x = experts(m, attention(m, x));
        mw_graph_leave(m->graph);
    }
    x = mw_graph_norm(m->graph, SPEC(mw_norm_spec, .name = "last norm", .in = x));
    m->logits = linear(m, "head", x, VOCABULARY, 0);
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

int main(void)
{
    static model m;
    static float decoded[TOKENS][VOCABULARY];
    static float prefilled[TOKENS][VOCABULARY];
    int64_t ids[TOKENS + 1] = {1};
    mw_workspace *workspace = NULL;
    mw_program *program = NULL;
    mw_image *image = build(&m);
    check(mw_workspace_create(NULL, &workspace));
    check(mw_program_create(workspace, image, &program));
    check(mw_program_bind(program, m.bound, m.count));

    for (int t = 0; t < TOKENS; t++) {
        step(&m, program, ids, t, 1, decoded[t]);
        for (int id = 0; id < VOCABULARY; id++)
            ids[t + 1] = decoded[t][id] > decoded[t][ids[t + 1]] ? id : ids[t + 1];
        printf("%d ", (int)ids[t + 1]);
    }
    step(&m, program, ids, 0, TOKENS, *prefilled);
    int differences = 0;
    for (int i = 0; i < TOKENS * VOCABULARY; i++)
        differences +=
            decoded[i / VOCABULARY][i % VOCABULARY] != prefilled[i / VOCABULARY][i % VOCABULARY];
    printf("\na prefill gives %s\n", differences ? "OTHER bits" : "the same bits");

    mw_program_destroy(program);
    mw_image_destroy(image);
    mw_workspace_destroy(workspace);
    for (int i = 0; i < m.count; i++)
        free(m.memory[i]);
    return differences != 0;
}
