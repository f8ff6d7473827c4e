#include "ops/moe/arguments.h"

#include <stdio.h>
#include <string.h>

#include "formats/format.h"
#include "formats/weight.h"
#include "ops/linear/feed_forward.h"
#include "ops/moe/tasks.h"

enum {
    WAVE_BYTES = 360 << 20,
    /* With fewer rows an expert, products lose speed. */
    WAVE_EXPERT_ROWS = 128,
    TERMS_BYTES = MOE_LAYER_TERMS_BYTES + 240
};

static const char *const part_names[] = {"gate_up", "down",    "gate_up_bias", "down_bias",
                                         "up",      "up_bias", "gate_up_a",    "gate_up_b",
                                         "down_a",  "down_b"};

static int64_t default_wave(const mw_moe_shape *shape, int64_t other_bytes)
{
    int64_t floats = shape->top_k * (shape->hidden + shape->intermediate);
    floats += shape->adapter_ranks[0] ? shape->top_k * shape->pre : 0;
    /* What is received, and the slack of the marks. */
    if (shape->ranks > 1)
        floats += floats / 4 + (shape->top_k + mw_min(shape->top_k, shape->ranks)) * shape->hidden;
    return mw_max(WAVE_BYTES / mw_plus(mw_times(floats, sizeof(float)), other_bytes),
                  mw_divide_up(WAVE_EXPERT_ROWS * shape->experts, shape->top_k * shape->ranks));
}

mw_status mw_moe_begin_pass(const mw_moe_options *options, mw_variant variant, int64_t other_bytes,
                            mw_moe_pass *pass)
{
    mw_moe_layer *layer = &pass->layer;
    MW_TRY(mw_moe_read_shape(options, variant.rank, variant.ranks, &layer->shape));
    MW_TRY(mw_check_count("wave_tokens", options->wave_tokens));
    if (variant.is_on_gpu &&
        (options->separate_up || options->adapter_ranks[0] || options->adapter_ranks[1]))
        return mw_fail(MW_ERROR_UNSUPPORTED,
                       "the CUDA back end takes no separate up weight, and no adapters");
    layer->is_backward = variant.is_backward;
    layer->is_on_gpu = variant.is_on_gpu;
    layer->has_header = true;
    pass->wave_tokens =
        options->wave_tokens ? options->wave_tokens : default_wave(&layer->shape, other_bytes);
    mw_moe_write_terms(options->name, &layer->shape, pass->terms, sizeof pass->terms);
    return MW_OK;
}

static bool has_part(const mw_moe_shape *shape, int part)
{
    if (part >= FFN_GATE_UP_A)
        return shape->adapter_ranks[part >= FFN_DOWN_A];
    return part < FFN_UP || shape->separate_up;
}

static bool is_bias(int part)
{
    return part == FFN_GATE_UP_BIAS || part == FFN_DOWN_BIAS || part == FFN_UP_BIAS;
}

static mw_weight_shape shape_of(const mw_moe_shape *shape, int part)
{
    const int64_t first = shape->separate_up ? shape->intermediate : shape->pre;
    const int64_t hidden = shape->hidden;
    const int32_t *ranks = shape->adapter_ranks;
    const int64_t sizes[FFN_PARTS][2] = {{first, hidden},
                                         {hidden, shape->intermediate},
                                         {1, first},
                                         {1, hidden},
                                         {first, hidden},
                                         {1, first},
                                         {ranks[0], hidden},
                                         {shape->pre, ranks[0]},
                                         {ranks[1], shape->intermediate},
                                         {hidden, ranks[1]}};
    return (mw_weight_shape){shape->local_experts, sizes[part][0], sizes[part][1]};
}

static void add(mw_graph *graph, mw_moe_layer *layer, int port, const char *name,
                mw_tensor_spec spec)
{
    if (!layer->tensors[port])
        layer->tensors[port] = mw_node_tensor(graph, name, spec);
}

static void add_parts(mw_graph *graph, mw_moe_layer *layer, mw_role role)
{
    static const char *const names[][FFN_PARTS] = {
        {"gate_up", "down", "gate_up bias", "down bias", "up", "up bias", "gate_up A", "gate_up B",
         "down A", "down B"},
        {"gate_up gradient", "down gradient", "gate_up bias gradient", "down bias gradient",
         "up gradient", "up bias gradient", "gate_up A gradient", "gate_up B gradient",
         "down A gradient", "down B gradient"}};
    bool is_gradient = role == MW_ROLE_GRADIENT;
    for (int part = 0; part < FFN_PARTS; part++) {
        if (!has_part(&layer->shape, part))
            continue;
        mw_weight_shape shape = shape_of(&layer->shape, part);
        mw_tensor_spec spec = mw_matrix(role, shape.outputs, shape.inputs);
        spec.experts = layer->shape.experts;
        spec.sharded = true;
        spec.optional = is_gradient || is_bias(part);
        add(graph, layer, (is_gradient ? MOE_W1_GRADIENT : MOE_W1) + part, names[is_gradient][part],
            spec);
    }
}

void mw_moe_add_callers(mw_graph *graph, mw_moe_layer *layer)
{
    const mw_moe_shape *shape = &layer->shape;
    mw_tensor_spec settings = mw_matrix(MW_ROLE_INPUT, 1, sizeof(mw_moe_settings));
    settings.dtype = MW_BYTE;
    if (layer->is_on_gpu)
        add(graph, layer, MOE_SETTINGS, "settings", settings);
    add(graph, layer, MOE_X, "x", mw_matrix(MW_ROLE_INPUT, 0, shape->hidden));
    mw_tensor_spec token =
        mw_like(layer->tensors[MOE_X], MW_ROLE_INPUT, MW_ANY_DTYPE, shape->hidden);
    mw_tensor_spec slots =
        mw_like(layer->tensors[MOE_X], MW_ROLE_INPUT, MW_ANY_DTYPE, shape->top_k);
    add(graph, layer, MOE_IDS, "ids", slots);
    add(graph, layer, MOE_ROUTING, "routing_weights", slots);
    add_parts(graph, layer, MW_ROLE_WEIGHT);
    if (layer->is_backward)
        add(graph, layer, MOE_DY, "dy", token);
    token.role = slots.role = MW_ROLE_OUTPUT;
    if (!layer->is_backward) {
        add(graph, layer, MOE_SUM, "y", token);
        return;
    }
    add(graph, layer, MOE_SUM, "x gradient", mw_optional(token));
    add(graph, layer, MOE_ROUTING_GRADIENT, "routing_weights gradient", mw_optional(slots));
    add_parts(graph, layer, MW_ROLE_GRADIENT);
}

static mw_moe_matrix describe_for_gpu(mw_weight weight, mw_weight_shape shape, int part,
                                      bool accumulate)
{
    mw_view matrix = mw_weight_view(&weight, shape, false);
    return (mw_moe_matrix){weight.strides.expert,
                           matrix.stride,
                           matrix.rows,
                           matrix.columns,
                           part < MOE_PART_B1 && weight.layout == MW_LAYOUT_OUT_IN,
                           accumulate};
}

static mw_status bind_part(const mw_moe_layer *layer, int port, mw_weight weight, bool accumulate,
                           mw_moe_call *call)
{
    bool is_gradient = port >= MOE_W1_GRADIENT;
    int part = port - (is_gradient ? MOE_W1_GRADIENT : MOE_W1);
    mw_strides given = weight.strides;
    if (!has_part(&layer->shape, part))
        return weight.data ? mw_fail(MW_ERROR_ARGUMENT, "needs a layer with %s",
                                     part < FFN_GATE_UP_A ? "`separate_up`" : "an adapter's rank")
                           : MW_OK;
    if (!weight.data && !is_gradient && is_bias(part))
        return MW_OK;
    if (!weight.data && layer->shape.local_experts)
        return mw_fail(MW_ERROR_ARGUMENT, "is null, and this rank holds %" PRId64 " experts",
                       layer->shape.local_experts);
    if (is_bias(part) && (given.expert || given.output) && given.output != 1)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "has strides (%" PRId64 ", %" PRId64 "); that of the outputs must be 1",
                       given.expert, given.output);
    if (is_bias(part))
        weight.strides = (mw_strides){given.expert, 0, given.output};
    else if (call->inputs.layout && part < FFN_GATE_UP_A)
        weight.layout = call->inputs.layout;
    if (layer->is_on_gpu && mw_dtype_is_packed(weight.dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "is %s, and the CUDA back end reads no packed weights",
                       mw_dtype_name(weight.dtype));
    if (weight.data && layer->shape.local_experts)
        MW_TRY(mw_weight_resolve(&weight, shape_of(&layer->shape, part), is_gradient));
    mw_bind_weight(&call->binder, layer->tensors[port], &weight, accumulate);
    if (layer->is_on_gpu && layer->shape.local_experts)
        (is_gradient ? call->settings.gradients : call->settings.parameters)[part] =
            describe_for_gpu(weight, shape_of(&layer->shape, part), part, accumulate);
    return MW_OK;
}

mw_status mw_moe_bind_weights(const mw_moe_layer *layer, mw_moe_call *call)
{
    const mw_moe_inputs *inputs = &call->inputs;
    const mw_weight *parts[] = {&inputs->gate_up,   &inputs->down,      &inputs->gate_up_bias,
                                &inputs->down_bias, &inputs->up,        &inputs->up_bias,
                                &inputs->gate_up_a, &inputs->gate_up_b, &inputs->down_a,
                                &inputs->down_b};
    if ((unsigned)inputs->layout > MW_LAYOUT_IN_OUT)
        return mw_fail(MW_ERROR_ARGUMENT, "layout %d is unknown", (int)inputs->layout);
    if (layer->is_on_gpu)
        call->settings = (mw_moe_settings){0};
    mw_bind_view(&call->binder, layer->tensors[MOE_SETTINGS], (mw_view){&call->settings, MW_BYTE});
    for (int part = 0; part < FFN_PARTS; part++)
        if (bind_part(layer, MOE_W1 + part, *parts[part], false, call) != MW_OK)
            return mw_fail(MW_ERROR_ARGUMENT, "%s %s", part_names[part], mw_last_error());
    if (!layer->is_backward && !inputs->recompute)
        mw_bind_view(&call->binder, layer->tensors[MOE_SAVED], (mw_view){0});
    return MW_OK;
}

mw_status mw_moe_bind_saved(const mw_operator *passes, const mw_saved *saved, mw_moe_call *call)
{
    const mw_moe_layer *forward = passes->passes[MW_FORWARD];
    const mw_moe_layer *backward = passes->passes[MW_BACKWARD];
    if (saved && !mw_saved_is_from(saved, passes->programs[MW_FORWARD]))
        return mw_fail(MW_ERROR_ARGUMENT, "the saved values are from another layer");
    if (saved && mw_saved_tag(saved) != call->binder.tokens)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "tokens is %" PRId64 ", and the saved values are for %" PRId64,
                       call->binder.tokens, mw_saved_tag(saved));
    call->saved = saved;
    mw_bind_view(&call->binder, backward->tensors[MOE_SAVED],
                 mw_saved_view(saved, forward->tensors[MOE_SAVED]));
    return MW_OK;
}

mw_status mw_moe_bind_gradients(const mw_moe_layer *layer, const mw_moe_gradients *gradients,
                                mw_moe_call *call)
{
    const mw_moe_gradient *parts[] = {
        &gradients->gate_up, &gradients->down,    &gradients->gate_up_bias, &gradients->down_bias,
        &gradients->up,      &gradients->up_bias, &gradients->gate_up_a,    &gradients->gate_up_b,
        &gradients->down_a,  &gradients->down_b};
    const mw_layout layouts[FFN_PARTS] = {
        call->inputs.gate_up.layout,       call->inputs.down.layout,
        [FFN_UP] = call->inputs.up.layout, [FFN_GATE_UP_A] = call->inputs.gate_up_a.layout,
        call->inputs.gate_up_b.layout,     call->inputs.down_a.layout,
        call->inputs.down_b.layout};
    unsigned known = MW_MOE_WANT_X | MW_MOE_WANT_ROUTING_WEIGHTS;
    for (int part = 0; part < FFN_PARTS; part++)
        known |= has_part(&layer->shape, part) ? (unsigned)MW_MOE_WANT_GATE_UP << part : 0;
    if (gradients->wanted & ~known)
        return mw_fail(MW_ERROR_ARGUMENT, "wanted is %u, which has unknown bits",
                       gradients->wanted);
    call->wanted = gradients->wanted;
    for (int part = 0; part < FFN_PARTS; part++) {
        mw_weight place = {parts[part]->data, parts[part]->dtype, parts[part]->strides,
                           layouts[part]};
        if (call->wanted & (unsigned)MW_MOE_WANT_GATE_UP << part &&
            bind_part(layer, MOE_W1_GRADIENT + part, place, parts[part]->accumulate, call) != MW_OK)
            return mw_fail(MW_ERROR_ARGUMENT, "the gradient of %s %s", part_names[part],
                           mw_last_error());
    }
    return MW_OK;
}

mw_status mw_moe_check_later_ids(const mw_moe_pass *pass, const mw_moe_inputs *inputs)
{
    const mw_moe_shape *shape = &pass->layer.shape;
    const mw_view ids = {(void *)inputs->ids, inputs->ids_dtype};
    int64_t slots = mw_times(inputs->tokens, shape->top_k);
    if (inputs->tokens <= pass->wave_tokens || pass->layer.is_on_gpu || !inputs->ids ||
        mw_times(slots, 8) == MW_TOO_LARGE)
        return MW_OK;
    for (int64_t slot = 0; slot < slots; slot++) {
        int64_t id = mw_moe_read_id(&ids, slot);
        if (id < -1 || id >= shape->experts)
            return mw_moe_fail_id(shape, slot, id);
    }
    return MW_OK;
}

static void write_backward_terms(char *end, const mw_moe_call *call)
{
    end = stpcpy(end, "\nwanted gradients (");
    end = stpcpy(end, call->wanted & MW_MOE_WANT_X ? " x" : "");
    end = stpcpy(end, call->wanted & MW_MOE_WANT_ROUTING_WEIGHTS ? " routing_weights" : "");
    for (int part = 0; part < FFN_PARTS; part++)
        if (call->wanted & (unsigned)MW_MOE_WANT_GATE_UP << part)
            end = stpcpy(stpcpy(end, " "), part_names[part]);
    end = stpcpy(end, " )\n");
    if (call->saved)
        snprintf(end, 64, "the values saved by forward pass %" PRId64,
                 mw_saved_launch(call->saved));
    else
        stpcpy(end, "no saved values");
}

mw_status mw_moe_run(const mw_operator *passes, int direction, const mw_moe_call *call,
                     mw_call launch)
{
    const mw_moe_pass *pass = passes->passes[direction];
    char terms[TERMS_BYTES];
    if (pass->layer.shape.ranks > 1) {
        char *end = stpcpy(stpcpy(terms, pass->terms), "dtype ");
        end = stpcpy(end, mw_dtype_name(call->inputs.dtype));
        if (direction == MW_BACKWARD)
            write_backward_terms(end, call);
        launch.terms = terms;
    }
    if (direction == MW_FORWARD) {
        launch.saved_tag = call->binder.tokens;
        launch.wave_tensor = pass->layer.tensors[MOE_X];
        launch.wave_rows = pass->wave_tokens;
    }
    return mw_program_run(passes->programs[direction], mw_call_with(&call->binder, &launch));
}

static void bind_shapes(const mw_moe_layer *layer, bool keeps, mw_binder *binder)
{
    const mw_tensor *tensors = layer->tensors;
    int64_t tokens = mw_max(0, binder->tokens);
    int64_t slots = mw_times(tokens, layer->shape.top_k);
    /* Even routing is only even on average. */
    int64_t rows = mw_plus(mw_plus(slots, slots / 4), mw_min(slots, 64));
    int64_t received = mw_min(rows, mw_times(tokens, layer->shape.ranks - 1));
    const mw_moe_port by_token[] = {MOE_X, MOE_ROUTING, MOE_SUM, MOE_DY};
    for (size_t i = 0; i < sizeof by_token / sizeof *by_token; i++)
        mw_bind_tokens(binder, tensors[by_token[i]], NULL, MW_FLOAT32);
    mw_bind_tokens(binder, tensors[MOE_IDS], NULL, MW_INT64);
    mw_bind_view(binder, tensors[MOE_SETTINGS], (mw_view){.dtype = MW_BYTE});
    mw_bind_view(binder, keeps ? tensors[MOE_SAVED] : 0, (mw_view){0});
    mw_bind_view(binder, tensors[MOE_RESULTS], (mw_view){.rows = rows});
    mw_bind_view(binder, tensors[MOE_RECORDS_IN], (mw_view){.rows = rows});
    mw_bind_view(binder, tensors[MOE_X_IN], (mw_view){.rows = received});
    mw_bind_view(binder, tensors[MOE_RESULTS_IN], (mw_view){.rows = slots});
}

mw_status mw_moe_reserve_passes(const mw_operator *passes, int64_t tokens, bool training,
                                void (*bind_others)(const void *pass, bool keeps,
                                                    mw_binder *binder))
{
    for (int direction = MW_FORWARD; direction <= training; direction++) {
        const mw_moe_pass *pass = passes->passes[direction];
        bool keeps = training && direction == MW_FORWARD;
        mw_binder binder;
        mw_binder_begin(&binder);
        binder.tokens =
            training || pass->layer.is_on_gpu ? tokens : mw_min(tokens, pass->wave_tokens);
        bind_shapes(&pass->layer, keeps, &binder);
        if (bind_others)
            bind_others(pass, keeps, &binder);

        char terms[TERMS_BYTES];
        snprintf(terms, sizeof terms, "%stokens %" PRId64 "\ntraining %d", pass->terms, tokens,
                 keeps);
        mw_saved *saved = NULL;
        mw_call call = {.terms = terms, .saved = keeps ? &saved : NULL};
        if (tokens < 0)
            call.refusal =
                mw_fail(MW_ERROR_ARGUMENT, "cannot reserve for %" PRId64 " tokens", tokens);
        mw_status status =
            mw_program_reserve(passes->programs[direction], mw_call_with(&binder, &call));
        mw_saved_release(saved);
        MW_TRY(status);
    }
    return MW_OK;
}
