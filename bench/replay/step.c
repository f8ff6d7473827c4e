#include "replay/step.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "timing.h"

#define SPEC(type, ...) (&(type){sizeof(type), __VA_ARGS__})

enum {
    LAYERS = 48,
    HEADS = 32,
    KEY_HEADS = 4,
    HEAD_SIZE = 128,
    CONTEXT = 512,
    CACHE_ELEMENTS = CONTEXT * 2 * HEAD_SIZE,
    MAX_WEIGHTS = 11 * LAYERS + 4
};

enum {
    ID,
    POSITION,
    SLOTS,
    LOGITS,
    CACHES
};

struct step {
    mw_graph *graph;
    mw_program *program;
    const subject_shape *shape;
    void *(*take)(int64_t);
    mw_argument arguments[CACHES + LAYERS], bound[MAX_WEIGHTS];
    mw_weight weights[MAX_WEIGHTS];
    int count;
    uint16_t caches[LAYERS][KEY_HEADS][CACHE_ELEMENTS];
};

static mw_tensor weight(step *s, int64_t experts, int64_t rows, int64_t columns)
{
    char name[16];
    snprintf(name, sizeof name, "weight %d", s->count);
    mw_tensor tensor =
        mw_graph_tensor(s->graph, SPEC(mw_tensor_spec, name, MW_ROLE_WEIGHT, .rows = rows,
                                       .columns = columns, .experts = experts));
    s->weights[s->count] =
        (mw_weight){s->take((experts ? experts : 1) * rows * columns), MW_BFLOAT16};
    s->bound[s->count] = (mw_argument){tensor, .weight = &s->weights[s->count]};
    s->count++;
    return tensor;
}

static mw_tensor norm(step *s, const char *name, mw_tensor x)
{
    return mw_graph_norm(s->graph, SPEC(mw_norm_spec, name, x, weight(s, 0, 1, s->shape->hidden)));
}

static mw_tensor project(step *s, const char *name, mw_tensor x, int64_t outputs)
{
    return mw_graph_linear(s->graph,
                           SPEC(mw_linear_spec, name, x, weight(s, 0, outputs, s->shape->hidden)));
}

static mw_tensor rotate(step *s, const char *name, mw_tensor x, mw_tensor angles)
{
    return mw_graph_rope(s->graph, SPEC(mw_rope_spec, name, x, angles, HEAD_SIZE,
                                        .norm_weight = weight(s, 0, 1, HEAD_SIZE)));
}

static mw_tensor add_layer(step *s, int layer, mw_tensor x, mw_tensor angles)
{
    mw_graph *g = s->graph;
    const subject_shape shape = *s->shape;
    mw_tensor cache = mw_graph_tensor(
        g, SPEC(mw_tensor_spec, "cache", MW_ROLE_OUTPUT, MW_BFLOAT16, KEY_HEADS, CACHE_ELEMENTS));
    s->arguments[CACHES + layer] = (mw_argument){cache, {s->caches[layer], MW_BFLOAT16}};
    mw_tensor h = norm(s, "first norm", x);
    mw_tensor q = project(s, "q", h, (int64_t)HEADS * HEAD_SIZE);
    mw_tensor k = project(s, "k", h, (int64_t)KEY_HEADS * HEAD_SIZE);
    mw_tensor v = project(s, "v", h, (int64_t)KEY_HEADS * HEAD_SIZE);
    q = rotate(s, "queries", q, angles);
    k = rotate(s, "keys", k, angles);
    h = mw_graph_attention(g, SPEC(mw_attention_spec, "attention", q, k, v,
                                   s->arguments[SLOTS].tensor, cache, HEADS, KEY_HEADS, 0.09F));
    mw_tensor o = weight(s, 0, shape.hidden, (int64_t)HEADS * HEAD_SIZE);
    x = mw_graph_linear(g, SPEC(mw_linear_spec, "o", h, o, .addend = x));
    h = norm(s, "second norm", x);
    const mw_router_outputs routing = mw_graph_router(
        g, SPEC(mw_router_spec, "router",
                SPEC(mw_gate_options, .top_k = shape.top_k, .scoring = MW_SCORING_SOFTMAX), h,
                weight(s, 0, shape.experts, shape.hidden)));
    mw_tensor gate_up = weight(s, shape.experts, 2 * shape.intermediate, shape.hidden);
    mw_tensor down = weight(s, shape.experts, shape.hidden, shape.intermediate);
    return mw_graph_experts(g, SPEC(mw_experts_spec, "experts", h, routing.ids, routing.weights,
                                    gate_up, down, .addend = x));
}

static mw_tensor input(step *s, int which, const char *name, int64_t columns)
{
    s->arguments[which].tensor =
        mw_graph_tensor(s->graph, SPEC(mw_tensor_spec, name, MW_ROLE_INPUT, MW_INT64, 0, columns,
                                       .like = s->arguments[ID].tensor));
    return s->arguments[which].tensor;
}

step *step_create(mw_workspace *workspace, const subject_shape *shape, void *(*take)(int64_t))
{
    mw_image *image = NULL;
    step *s = calloc(1, sizeof *s);
    if (!s)
        abort();
    s->shape = shape;
    s->take = take;
    for (int layer = 0; layer < LAYERS; layer++)
        memcpy(s->caches[layer], take(sizeof *s->caches / 2), sizeof *s->caches);
    require(mw_graph_create("step", 1, &s->graph));
    mw_graph *g = s->graph;
    mw_tensor x = input(s, ID, "id", 1);
    mw_tensor angles = input(s, POSITION, "position", 1);
    input(s, SLOTS, "slots", 3);
    x = mw_graph_embedding(
        g, SPEC(mw_embedding_spec, "embedding", x, weight(s, 0, STEP_VOCABULARY, shape->hidden)));
    angles =
        mw_graph_angles(g, SPEC(mw_angles_spec, "angles", angles, weight(s, 0, 1, HEAD_SIZE / 2)));
    for (int layer = 0; layer < LAYERS; layer++) {
        char scope[24];
        snprintf(scope, sizeof scope, "layer %d", layer);
        mw_graph_enter(g, scope);
        x = add_layer(s, layer, x, angles);
        mw_graph_leave(g);
    }
    s->arguments[LOGITS].tensor = project(s, "head", norm(s, "norm", x), STEP_VOCABULARY);
    mw_graph_output(g, s->arguments[LOGITS].tensor);
    require(mw_graph_compile(g, &image));
    require(mw_program_create(workspace, image, &s->program));
    require(mw_program_bind(s->program, s->bound, s->count));
    mw_image_destroy(image);
    mw_graph_destroy(g);
    return s;
}

void step_destroy(step *s)
{
    mw_program_destroy(s ? s->program : NULL);
    free(s);
}

mw_status step_run(step *s, int64_t token, const mw_launch_options *options, float *logits)
{
    int64_t slots[] = {CONTEXT - 1, 0, CONTEXT};
    s->arguments[ID].view = (mw_view){&token, MW_INT64, 1};
    s->arguments[POSITION].view = s->arguments[SLOTS].view = (mw_view){slots, MW_INT64, 1};
    s->arguments[LOGITS].view.data = logits;
    return mw_program_run(s->program, SPEC(mw_call, s->arguments, CACHES + LAYERS, options));
}
