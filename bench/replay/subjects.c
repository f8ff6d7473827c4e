#include "replay/subjects.h"

#include <string.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/sizes.h"
#include "replay/step.h"
#include "routing.h"
#include "timing.h"

enum {
    /* The weights repeat after so many bytes, so all their copies give the same results. */
    PERIOD = 1 << 20,
    MIN_POOL_BYTES = 768 << 20,
    MAX_BUFFERS = 24,
    STREAMS = 4,
    MIXES = STREAMS * (STREAMS + 2)
};

struct subject {
    subject_spec spec;
    mw_moe *moe;
    mw_gate *gate;
    mw_block *block;
    mw_mhc *mhc;
    step *step;
    mw_saved *saved;
    void *x, *dy, *result;
    int32_t *ids;
    float *floats[8]; /* Each has a row of values for each token. */
    void *streams[3];
    void *buffers[MAX_BUFFERS];
    int buffer_count;
};

/* Weights and their gradients, for all subjects. */
static struct {
    char *weights, *gradients;
    int64_t bytes, next;
} pool;

static unsigned short seed[3];

static void *allocate(int64_t bytes)
{
    void *data = aligned_alloc(MW_CACHE_LINE, (size_t)mw_round_up(bytes, MW_CACHE_LINE));
    if (!data)
        require(mw_fail(MW_ERROR_MEMORY, "cannot allocate %lld bytes", (long long)bytes));
    return data;
}

/* Small values of both signs, in bfloat16 and in float32. */
static void *fill(void *data, int64_t bytes)
{
    unsigned short fixed[3] = {1};
    for (int64_t i = 0; i < mw_min(bytes, PERIOD) / 2; i++)
        ((uint16_t *)data)[i] = (uint16_t)(0x3c00 | (nrand48(fixed) & 0x81ff));
    for (int64_t at = PERIOD; at < bytes; at += PERIOD)
        memcpy((char *)data + at, data, (size_t)mw_min(PERIOD, bytes - at));
    return data;
}

static void *by_token(subject *s, int64_t row_bytes)
{
    int64_t bytes = s->spec.tokens * row_bytes;
    return s->buffers[s->buffer_count++] = fill(allocate(bytes), bytes);
}

/* Where the next weight of so many elements begins in the pool. */
static int64_t take(int64_t elements)
{
    int64_t bytes = mw_round_up(2 * elements, PERIOD);
    int64_t at = pool.next + bytes > pool.bytes ? 0 : pool.next;
    pool.next = at + bytes;
    return at;
}

static void grow_pool(const subject_shape *shape)
{
    int64_t bytes = 2 * (3 * shape->hidden * shape->intermediate * shape->experts);
    if (mw_max(bytes, MIN_POOL_BYTES) <= pool.bytes)
        return;
    free(pool.weights);
    free(pool.gradients);
    pool.bytes = mw_max(bytes, MIN_POOL_BYTES);
    pool.weights = fill(allocate(pool.bytes), pool.bytes);
    pool.gradients = fill(allocate(pool.bytes), pool.bytes);
}

static mw_dense_parameter dense(int64_t elements, mw_dense_gradient *gradient)
{
    int64_t at = take(elements);
    *gradient = (mw_dense_gradient){pool.gradients + at, MW_BFLOAT16, 1};
    return (mw_dense_parameter){pool.weights + at, MW_BFLOAT16};
}

static mw_moe_parameter routed(const subject *s, int matrices, mw_moe_gradient *gradient)
{
    const subject_shape *shape = s->spec.shape;
    int64_t at = take(matrices * shape->experts * shape->hidden * shape->intermediate);
    *gradient = (mw_moe_gradient){pool.gradients + at, MW_BFLOAT16, 1};
    return (mw_moe_parameter){pool.weights + at, MW_BFLOAT16};
}

static mw_status pass_experts(subject *s, bool is_backward, const mw_launch_options *options)
{
    mw_moe_gradients gradients = {.size = sizeof gradients,
                                  .wanted = MW_MOE_WANT_X | MW_MOE_WANT_ROUTING_WEIGHTS |
                                            MW_MOE_WANT_GATE_UP | MW_MOE_WANT_DOWN,
                                  .x = s->result,
                                  .routing_weights = s->floats[1]};
    mw_moe_inputs inputs = {.size = sizeof inputs,
                            .tokens = s->spec.tokens,
                            .x = s->x,
                            .ids = s->ids,
                            .routing_weights = s->floats[0],
                            .dtype = MW_BFLOAT16,
                            .ids_dtype = MW_INT32,
                            .layout = s->spec.layout};
    inputs.gate_up = routed(s, 2, &gradients.gate_up);
    inputs.down = routed(s, 1, &gradients.down);
    return is_backward ? mw_moe_backward(s->moe, &inputs, s->saved, s->dy, options, &gradients)
                       : mw_moe_forward(s->moe, &inputs, options, s->result, &s->saved);
}

static mw_gate_inputs gate_inputs(const subject *s, mw_dense_gradient *gradient)
{
    return (mw_gate_inputs){.size = sizeof(mw_gate_inputs),
                            .tokens = s->spec.tokens,
                            .x = s->x,
                            .dtype = MW_BFLOAT16,
                            .weight =
                                dense(s->spec.shape->experts * s->spec.shape->hidden, gradient)};
}

static mw_status pass_gate(subject *s, bool is_backward, const mw_launch_options *options)
{
    mw_gate_gradients gradients = {sizeof gradients, MW_GATE_WANT_X | MW_GATE_WANT_WEIGHT,
                                   s->result};
    mw_gate_inputs inputs = gate_inputs(s, &gradients.weight);
    mw_gate_routing routing = {s->floats[0], s->floats[1], (int64_t *)s->ids};
    if (is_backward)
        return mw_gate_backward(s->gate, &inputs, &routing, NULL, s->floats[2], options,
                                &gradients);
    routing.weights = s->result;
    return mw_gate_forward(s->gate, &inputs, options, &routing);
}

static mw_status pass_block(subject *s, bool is_backward, const mw_launch_options *options)
{
    int64_t shared = 2 * s->spec.shape->intermediate * s->spec.shape->hidden;
    mw_block_gradients gradients = {
        sizeof gradients,
        MW_BLOCK_WANT_X | MW_BLOCK_WANT_GATE_WEIGHT | MW_BLOCK_WANT_GATE_UP | MW_BLOCK_WANT_DOWN |
            MW_BLOCK_WANT_SHARED_GATE_PROJ | MW_BLOCK_WANT_SHARED_UP_PROJ |
            MW_BLOCK_WANT_SHARED_DOWN_PROJ,
        s->result};
    mw_gate_inputs inputs = gate_inputs(s, &gradients.gate_weight);
    mw_gate_routing routing = {s->floats[0], s->floats[1], (int64_t *)s->ids};
    mw_block_experts experts = {sizeof experts, s->spec.layout};
    experts.gate_up = routed(s, 2, &gradients.gate_up);
    experts.down = routed(s, 1, &gradients.down);
    experts.shared_gate_proj = dense(shared, &gradients.shared_gate_proj);
    experts.shared_up_proj = dense(shared, &gradients.shared_up_proj);
    experts.shared_down_proj = dense(shared, &gradients.shared_down_proj);
    return is_backward ? mw_block_backward(s->block, &inputs, &experts, &routing, s->saved, s->dy,
                                           NULL, options, &gradients)
                       : mw_block_forward(s->block, &inputs, &experts, options, s->result, &routing,
                                          &s->saved);
}

static mw_mhc_parameter mhc_parameter(int64_t elements, void **gradient)
{
    int64_t at = take(elements);
    *gradient = pool.gradients + at;
    return (mw_mhc_parameter){pool.weights + at, MW_BFLOAT16};
}

static mw_status pass_mhc(subject *s, bool is_backward, const mw_launch_options *options)
{
    float *const *f = s->floats;
    int64_t hidden = s->spec.shape->hidden;
    mw_mhc_gradients gradients = {sizeof gradients, s->result, s->streams[2], f[5], f[6], f[7]};
    mw_mhc_inputs inputs = {sizeof inputs, s->spec.tokens, MW_BFLOAT16, 0,   s->x,
                            s->streams[0], f[0],           f[0],        f[0]};
    inputs.phi = mhc_parameter(MIXES * STREAMS * hidden, &gradients.phi);
    inputs.alpha = mhc_parameter(3, &gradients.alpha);
    inputs.bias = mhc_parameter(MIXES, &gradients.bias);
    inputs.norm_weight = mhc_parameter(hidden, &gradients.norm_weight);
    mw_mhc_outputs outputs = {sizeof outputs, s->streams[1], f[1], f[2], f[3], s->result, f[4]};
    mw_mhc_outputs given = {sizeof given, s->streams[0], f[0], f[0], f[0], s->dy};
    return is_backward ? mw_mhc_backward(s->mhc, &inputs, &outputs, &given, options, &gradients)
                       : mw_mhc_forward(s->mhc, &inputs, options, &outputs);
}

static void *step_weight(int64_t elements)
{
    return pool.weights + take(elements);
}

static mw_status pass_step(subject *s, bool is_backward, const mw_launch_options *options)
{
    (void)is_backward;
    return step_run(s->step, s->ids[0], options, s->result);
}

void subject_pass(subject *s, bool is_backward, int workers)
{
    static mw_status (*const passes[])(subject *, bool, const mw_launch_options *) = {
        pass_experts, pass_gate, pass_block, pass_mhc, pass_step};
    if (!is_backward) {
        mw_saved_release(s->saved);
        s->saved = NULL;
    }
    mw_launch_options options = {.size = sizeof options, .workers = workers};
    require(passes[s->spec.kind](s, is_backward, &options));
}

static mw_status create_operator(mw_workspace *workspace, subject *s)
{
    subject_shape shape = *s->spec.shape;
    mw_moe_options moe = {sizeof moe,         NULL,          shape.hidden,
                          shape.intermediate, shape.experts, shape.top_k};
    mw_gate_options gate = {sizeof gate, shape.hidden, shape.experts, shape.top_k};
    mw_block_options block = {sizeof block,  NULL,        shape.hidden,          shape.intermediate,
                              shape.experts, shape.top_k, 2 * shape.intermediate};
    mw_mhc_options mhc = {sizeof mhc, shape.hidden, STREAMS};
    switch (s->spec.kind) {
    case SUBJECT_EXPERTS:
        return mw_moe_create(workspace, &moe, &s->moe);
    case SUBJECT_GATE:
        return mw_gate_create(workspace, &gate, &s->gate);
    case SUBJECT_BLOCK:
        return mw_block_create(workspace, &block, &s->block);
    case SUBJECT_STEP:
        s->step = step_create(workspace, s->spec.shape, step_weight);
        return MW_OK;
    default:
        return mw_mhc_create(workspace, &mhc, &s->mhc);
    }
}

subject *subject_create(mw_workspace *workspace, const subject_spec *spec)
{
    const subject_shape *shape = spec->shape;
    subject *s = allocate(sizeof *s);
    *s = (subject){.spec = *spec};
    grow_pool(shape);
    s->x = by_token(s, 2 * shape->hidden);
    s->dy = by_token(s, 2 * shape->hidden);
    s->result = by_token(s, spec->kind == SUBJECT_STEP ? 4L * STEP_VOCABULARY : 2 * shape->hidden);
    s->ids = by_token(s, 8 * mw_max(1, shape->top_k));
    for (size_t i = 0; i < sizeof s->floats / sizeof *s->floats; i++)
        s->floats[i] = by_token(s, 4 * mw_max(shape->experts, MIXES + 1));
    for (size_t i = 0; i < sizeof s->streams / sizeof *s->streams && spec->kind == SUBJECT_MHC; i++)
        s->streams[i] = by_token(s, 2 * shape->hidden * STREAMS);
    require(create_operator(workspace, s));
    return s;
}

void subject_destroy(subject *s)
{
    mw_saved_release(s->saved);
    mw_moe_destroy(s->moe);
    mw_gate_destroy(s->gate);
    mw_block_destroy(s->block);
    mw_mhc_destroy(s->mhc);
    step_destroy(s->step);
    for (int i = 0; i < s->buffer_count; i++)
        free(s->buffers[i]);
    free(s);
}

void subject_route(subject *s)
{
    const subject_shape *shape = s->spec.shape;
    draw_ids(s->ids, s->spec.tokens, shape->top_k, shape->experts, s->spec.is_skewed, seed);
    scatter_ids(s->ids, s->spec.tokens * shape->top_k, shape->experts);
}

uint64_t subject_hash(const subject *s)
{
    const subject_shape *shape = s->spec.shape;
    int64_t row_bytes = s->spec.kind == SUBJECT_GATE ? 4 * shape->top_k : 2 * shape->hidden;
    return mw_hash(MW_HASH_START, s->result, (size_t)(s->spec.tokens * row_bytes));
}
