#include "stress/workloads.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/hash.h"
#include "support/check.h"
#include "support/random.h"

enum {
    H = 24,
    I = 16,
    E = 5,
    K = 2,
    STREAMS = 2,
    LOGITS = STREAMS * (STREAMS + 2),
    /* No parameter has more elements, and no token more inputs or results. */
    MAX_WEIGHTS = E * 2 * I * H,
    MAX_BY_TOKEN = 8 * H
};

#define SPEC(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

static bool is_to_repeat(job *j, mw_status status)
{
    if (status == MW_OK)
        return false;
    if (!j->recover)
        assert_ok(status);
    j->abandoned = !j->recover || !j->recover(j, status);
    return !j->abandoned;
}

#define STEP(call)                                                                                 \
    for (bool go = !j->abandoned; go; go = is_to_repeat(j, (call)))                                \
    continue

static float *take(job *j, int64_t count)
{
    float *start = j->results + j->used;
    j->used += count + count % 2;
    assert_true(j->used <= j->room);
    return memset(start, 0, (size_t)(count + count % 2) * sizeof *start);
}

static mw_gate_routing take_routing(job *j)
{
    mw_gate_routing routing = {take(j, j->tokens * E)};
    routing.weights = take(j, j->tokens * K);
    routing.ids = (int64_t *)take(j, j->tokens * K * 2);
    return routing;
}

static void run_layer(job *j, int64_t rank)
{
    const mw_moe_options *options = SPEC(mw_moe_options, "layer", .hidden_size = H,
                                         .intermediate_size = I, E, K, .adapter_ranks = {0, rank});
    const mw_moe_parameter factor = {rank ? j->values : NULL};
    const mw_moe_inputs *inputs =
        SPEC(mw_moe_inputs, j->tokens, j->values, .ids = j->ids, .routing_weights = j->values,
             .ids_dtype = MW_INT64, .gate_up = {j->values}, .down = {j->values}, .down_a = factor,
             .down_b = factor);
    mw_moe_gradients gradients = {sizeof gradients, MW_MOE_WANT_X | MW_MOE_WANT_DOWN,
                                  take(j, j->tokens * H)};
    gradients.down.data = take(j, MAX_WEIGHTS);
    float *y = take(j, j->tokens * H);
    mw_moe *moe = NULL;
    mw_saved *saved = NULL;
    STEP(mw_moe_create(j->workspace, options, &moe));
    STEP(mw_moe_reserve(moe, 1, 1));
    STEP(mw_moe_forward(moe, inputs, &j->launch, y, &saved));
    STEP(mw_moe_backward(moe, inputs, saved, j->values, &j->launch, &gradients));
    mw_moe_saved_release(saved);
    mw_moe_destroy(moe);
}

static void run_experts(job *j)
{
    run_layer(j, 0);
}

static void run_adapters(job *j)
{
    run_layer(j, 3);
}

static void run_gate(job *j)
{
    const mw_gate_options *options = SPEC(mw_gate_options, H, E, K);
    const mw_gate_inputs *inputs =
        SPEC(mw_gate_inputs, j->tokens, j->values, .weight = {j->values + 1});
    mw_gate_routing routing = take_routing(j);
    mw_gate_gradients gradients = {sizeof gradients, MW_GATE_WANT_X | MW_GATE_WANT_WEIGHT,
                                   take(j, j->tokens * H)};
    gradients.weight.data = take(j, MAX_WEIGHTS);
    mw_gate *gate = NULL;
    mw_image *image = NULL;
    STEP(mw_gate_plan(options, 1, &image));
    STEP(mw_gate_create(j->workspace, options, &gate));
    STEP(mw_gate_forward(gate, inputs, &j->launch, &routing));
    STEP(mw_gate_backward(gate, inputs, &routing, j->values, j->values, &j->launch, &gradients));
    mw_gate_destroy(gate);
    mw_image_destroy(image);
}

static void run_block(job *j)
{
    const mw_block_options *options =
        SPEC(mw_block_options, "block", H, I, E, K, .shared_size = I, .shared_gate = 1);
    const mw_gate_inputs *inputs =
        SPEC(mw_gate_inputs, j->tokens, j->values, .weight = {j->values + 1});
    const mw_block_experts *experts =
        SPEC(mw_block_experts, .gate_up = {j->values}, .down = {j->values},
             .shared_gate_proj = {j->values}, .shared_up_proj = {j->values},
             .shared_down_proj = {j->values}, .shared_gate = {j->values});
    mw_gate_routing routing = take_routing(j);
    mw_block_gradients gradients = {sizeof gradients, MW_BLOCK_WANT_X | MW_BLOCK_WANT_GATE_UP,
                                    take(j, j->tokens * H)};
    gradients.gate_up.data = take(j, MAX_WEIGHTS);
    float *y = take(j, j->tokens * H);
    mw_block *block = NULL;
    mw_saved *saved = NULL;
    STEP(mw_block_create(j->workspace, options, &block));
    STEP(mw_block_forward(block, inputs, experts, &j->launch, y, &routing, &saved));
    STEP(mw_block_backward(block, inputs, experts, &routing, saved, j->values, NULL, &j->launch,
                           &gradients));
    mw_saved_release(saved);
    mw_block_destroy(block);
}

static void run_mhc(job *j)
{
    const float *v = j->values;
    const mw_mhc_inputs *inputs = SPEC(mw_mhc_inputs, j->tokens, .block_output = v, v, v, v, v,
                                       .phi = {v}, .alpha = {v}, .bias = {v}, .norm_weight = {v});
    mw_mhc_outputs outputs = {sizeof outputs, take(j, j->tokens * STREAMS * H)};
    outputs.pre = take(j, j->tokens * STREAMS);
    outputs.post = take(j, j->tokens * STREAMS);
    outputs.mix = take(j, j->tokens * STREAMS * STREAMS);
    outputs.block_input = take(j, j->tokens * H);
    outputs.saved = take(j, j->tokens * (LOGITS + 1));
    mw_mhc_gradients gradients = {sizeof gradients, take(j, j->tokens * H)};
    gradients.phi = take(j, MAX_WEIGHTS);
    mw_mhc *mhc = NULL;
    STEP(mw_mhc_create(j->workspace, SPEC(mw_mhc_options, H, STREAMS), &mhc));
    STEP(mw_mhc_forward(mhc, inputs, &j->launch, &outputs));
    STEP(mw_mhc_backward(mhc, inputs, &outputs, &outputs, &j->launch, &gradients));
    mw_mhc_destroy(mhc);
}

/* Its tensors 1, 2 and 3 are x, the weight and y. */
static mw_status build_graph(int ranks, mw_image **image)
{
    mw_graph *g = NULL;
    mw_status status = mw_graph_create("sum", ranks, &g);
    if (status != MW_OK)
        return status;
    mw_tensor x =
        mw_graph_tensor(g, SPEC(mw_tensor_spec, "x", MW_ROLE_INPUT, .columns = H, .parts = 4));
    mw_tensor weight =
        mw_graph_tensor(g, SPEC(mw_tensor_spec, "weight", MW_ROLE_INPUT, .rows = I, .columns = H));
    mw_tensor y =
        mw_graph_tensor(g, SPEC(mw_tensor_spec, "y", MW_ROLE_OUTPUT, .columns = I, .like = x));
    mw_tensor z = mw_graph_norm(g, SPEC(mw_norm_spec, "norm", x));
    z = mw_graph_matmul(g, SPEC(mw_matmul_spec, "product", z, weight));
    z = mw_graph_elementwise(g, SPEC(mw_elementwise_spec, "square", MW_MULTIPLY, z, z));
    mw_graph_reduce(g, "reduce", mw_graph_put(g, "put", z), y);
    status = mw_graph_compile(g, image);
    mw_graph_destroy(g);
    return status;
}

static void run_graph(job *j)
{
    const mw_argument arguments[] = {
        {1, {j->values, .rows = j->tokens}}, {2, {j->values}}, {3, {take(j, j->tokens * I)}}};
    const mw_call *call = SPEC(mw_call, arguments, 3, &j->launch);
    char *text = (char *)take(j, MAX_WEIGHTS);
    mw_image *image = NULL;
    mw_program *program = NULL;
    /* On several ranks, the failure of a check would break the group. */
    j->launch.checked = !j->group;
    STEP(build_graph(mw_shmem_ranks(j->group), &image));
    STEP(mw_image_describe(image, MW_PLAN_GRAPHVIZ, text, MAX_WEIGHTS, NULL));
    STEP(mw_image_describe(image, MW_PLAN_TEXT, text, MAX_WEIGHTS, NULL));
    STEP(mw_program_create(j->workspace, image, &program));
    STEP(mw_program_label(program, "label"));
    STEP(mw_program_reserve(program, call));
    STEP(mw_program_run(program, call));
    mw_program_destroy(program);
    mw_image_destroy(image);
}

enum {
    MODEL_IDS = 1,
    MODEL_SLOTS,
    MODEL_CACHE,
    MODEL_WEIGHTS,
    MODEL_Y = MODEL_WEIGHTS + 6,
    MODEL_WIDTH = 32 /* Of a head, and of all else. */
};

/* Every node of a language model, in slices. */
static mw_status build_model(int rank, int ranks, mw_image **image)
{
    const int64_t own = mw_slice_of(MODEL_WIDTH, MW_SLICE_GRAIN, rank, ranks).count;
    const int64_t shapes[][3] = {{0, own, MODEL_WIDTH},     {0, 1, MODEL_WIDTH / 2},
                                 {0, own, MODEL_WIDTH},     {0, K, MODEL_WIDTH},
                                 {K, 2 * own, MODEL_WIDTH}, {K, own, MODEL_WIDTH}};
    const mw_tensor w = MODEL_WEIGHTS;
    mw_graph *g = NULL;
    mw_status status = mw_graph_create("model", ranks, &g);
    if (status != MW_OK)
        return status;
    mw_graph_set_rank(g, rank);
    mw_graph_tensor(g, SPEC(mw_tensor_spec, "ids", MW_ROLE_INPUT, MW_INT64, .columns = 1));
    mw_graph_tensor(
        g, SPEC(mw_tensor_spec, "slots", MW_ROLE_INPUT, MW_INT64, .columns = 3, .like = MODEL_IDS));
    mw_graph_tensor(g, SPEC(mw_tensor_spec, "cache", MW_ROLE_OUTPUT, .rows = 1));
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        mw_graph_tensor(g, SPEC(mw_tensor_spec, (char[]){'w', (char)('0' + i), 0}, MW_ROLE_WEIGHT,
                                .rows = shapes[i][1], .columns = shapes[i][2],
                                .experts = shapes[i][0]));
    mw_graph_tensor(
        g, SPEC(mw_tensor_spec, "y", MW_ROLE_OUTPUT, .columns = MODEL_WIDTH, .like = MODEL_IDS));
    mw_tensor x = mw_graph_embedding(
        g, SPEC(mw_embedding_spec, "table", MODEL_IDS, w, .sliced_rows = MODEL_WIDTH));
    mw_tensor h = mw_graph_angles(g, SPEC(mw_angles_spec, "angles", MODEL_IDS, w + 1));
    h = mw_graph_rope(g, SPEC(mw_rope_spec, "rope", x, h, MODEL_WIDTH));
    h = mw_graph_attention(
        g, SPEC(mw_attention_spec, "attention", h, h, x, MODEL_SLOTS, MODEL_CACHE, 1, 1, 1));
    x = mw_graph_linear(g, SPEC(mw_linear_spec, "dense", h, w + 2, .sliced_columns = MODEL_WIDTH));
    const mw_router_outputs routing = mw_graph_router(
        g, SPEC(mw_router_spec, "router", SPEC(mw_gate_options, .top_k = 1), x, w + 3));
    x = mw_graph_experts(g, SPEC(mw_experts_spec, "experts", x, routing.ids, routing.weights, w + 4,
                                 w + 5, .sliced = 1));
    mw_graph_elementwise(g, SPEC(mw_elementwise_spec, "copy", MW_COPY, x, .out = MODEL_Y));
    status = mw_graph_compile(g, image);
    mw_graph_destroy(g);
    return status;
}

static void run_model(job *j)
{
    const int64_t tokens = j->tokens < MW_CACHE_PAGE ? j->tokens : MW_CACHE_PAGE;
    const int64_t columns = MW_CACHE_PAGE * mw_attention_slot_elements(MODEL_WIDTH, MODEL_WIDTH);
    const mw_weight weight = {j->values};
    int64_t slots[MW_CACHE_PAGE][3] = {0};
    mw_argument arguments[MODEL_Y] = {{MODEL_IDS, {j->ids, MW_INT64, tokens}},
                                      {MODEL_SLOTS, {slots, MW_INT64}},
                                      {MODEL_CACHE, {take(j, columns), .columns = columns}},
                                      [MODEL_Y - 1] = {MODEL_Y, {take(j, tokens * MODEL_WIDTH)}}};
    for (int64_t t = 0; t < tokens; t++)
        slots[t][2] = (slots[t][0] = t) + 1;
    for (mw_tensor w = MODEL_WEIGHTS; w < MODEL_Y; w++)
        arguments[w - 1] = (mw_argument){w, .weight = &weight};
    mw_image *image = NULL;
    mw_program *program = NULL;
    STEP(build_model(mw_shmem_rank(j->group), mw_shmem_ranks(j->group), &image));
    STEP(mw_program_create(j->workspace, image, &program));
    STEP(mw_program_bind(program, arguments + MODEL_WEIGHTS - 1, MODEL_Y - MODEL_WEIGHTS));
    arguments[MODEL_WEIGHTS - 1] = arguments[MODEL_Y - 1];
    STEP(mw_program_run(program, SPEC(mw_call, arguments, MODEL_WEIGHTS, &j->launch)));
    mw_program_destroy(program);
    mw_image_destroy(image);
}

static void count_warning(void *context, const char *message)
{
    assert_true(*message);
    ++*(int *)context;
}

/* What a session misses, it warns of. */
static void run_captured(job *j, mw_session *session, const int *warnings)
{
    mw_session_stats stats = {.size = sizeof stats};
    run_experts(j);
    STEP(mw_session_step(session));
    mw_session_stop(session);
    STEP(mw_session_query(session, &stats));
    assert_true(j->abandoned || stats.launches >= 2 || *warnings);
}

static void run_profiler(job *j)
{
    int warnings = 0;
    char path[256];
    snprintf(path, sizeof path, "%s/trace%d.json", j->folder, mw_shmem_rank(j->group));
    mw_session *session = NULL;
    STEP(mw_profiler_start(
        SPEC(mw_session_options, .on_warning = count_warning, .context = &warnings), NULL,
        &session));
    run_captured(j, session, &warnings);
    STEP(mw_profiler_export(session, path));
    assert_true(j->abandoned || unlink(path) == 0);
    mw_session_destroy(session);
}

static void run_dumper(job *j)
{
    static const char *const stages[] = {"gate_up", "*down", NULL};
    int warnings = 0;
    mw_session *session = NULL;
    STEP(
        mw_dumper_start(SPEC(mw_session_options, .on_warning = count_warning, .context = &warnings),
                        SPEC(mw_dumper_options, j->folder, .stages = stages), &session));
    run_captured(j, session, &warnings);
    const char *manifest = mw_dumper_manifest(session);
    assert_true(j->abandoned || (manifest ? access(manifest, R_OK) == 0 : warnings));
    mw_session_destroy(session);
}

static void run_shmem(job *j)
{
    /* Enough blocks for their list to grow. */
    void *blocks[20] = {0};
    size_t bytes = MAX_WEIGHTS;
    mw_shmem *group = j->group;
    int ranks = mw_shmem_ranks(group);
    int next = (mw_shmem_rank(group) + 1) % ranks;
    float *fetched = take(j, MAX_WEIGHTS);
    float *gathered = take(j, 4 * MAX_WEIGHTS);
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        STEP(mw_shmem_alloc(group, bytes, 0, &blocks[i]));
    STEP(
        mw_shmem_put_signal(group, blocks[1], j->values, bytes, blocks[0], 1, MW_SIGNAL_SET, next));
    STEP(mw_shmem_wait(group, blocks[0], MW_COMPARE_EQ, 1, MW_ANY_RANK, NULL));
    STEP(mw_shmem_quiet(group));
    STEP(mw_shmem_barrier(group));
    STEP(mw_shmem_get(group, fetched, blocks[1], bytes, next));
    STEP(mw_shmem_all_gather(group, gathered, j->values + next, bytes));
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        STEP(mw_shmem_free(group, blocks[i]));
}

const workload workloads[WORKLOADS] = {
    {"experts", run_experts, true},   {"gate", run_gate},
    {"block", run_block, true},       {"mhc", run_mhc},
    {"graph", run_graph, true},       {"model", run_model, true},
    {"adapters", run_adapters, true}, {"profiler", run_profiler, true},
    {"dumper", run_dumper, true},     {"shmem", run_shmem, true}};

void job_prepare(job *j)
{
    uint64_t state = 1;
    int64_t count = j->tokens * STREAMS * H + 2 * MAX_WEIGHTS;
    j->room = j->tokens * MAX_BY_TOKEN + 5 * MAX_WEIGHTS;
    j->values = malloc((size_t)count * sizeof *j->values);
    j->ids = malloc((size_t)j->tokens * K * sizeof *j->ids);
    j->results = malloc((size_t)j->room * sizeof *j->results);
    assert_true(j->values && j->ids && j->results);
    for (int64_t i = 0; j->values && i < count; i++)
        j->values[i] = (float)random_unit(&state) / 4;
    for (int64_t i = 0; j->ids && i < j->tokens * K; i++)
        j->ids[i] = random_below(&state, E);
    for (int64_t i = 0; j->results && i < j->room; i++)
        j->results[i] = 1;
}

void job_free(job *j)
{
    free(j->values);
    free(j->ids);
    free(j->results);
}

uint64_t job_run(job *j, const workload *what)
{
    j->used = 0;
    j->abandoned = false;
    j->workspace = NULL;
    j->launch = (mw_launch_options){.size = sizeof j->launch, .workers = j->workers};
    STEP(mw_workspace_create(j->group, &j->workspace));
    what->run(j);
    STEP(mw_workspace_trim(j->workspace));
    mw_workspace_destroy(j->workspace);
    return mw_hash(MW_HASH_START, j->results, (size_t)j->used * sizeof *j->results);
}
