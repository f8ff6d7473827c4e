/* The block's public calls. Each binds its three parts' arguments and runs one of two programs. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/structs.h"
#include "ops/block/graph.h"
#include "ops/moe/arguments.h"

enum {
    FORWARD,
    BACKWARD,
    LAYER_TERMS_BYTES = 560,
    CALL_TERMS_BYTES = LAYER_TERMS_BYTES + MOE_CALL_TERMS_BYTES,
    GATE_BITS = MW_BLOCK_WANT_X | MW_BLOCK_WANT_GATE_WEIGHT | MW_BLOCK_WANT_LOGIT_BIAS,
    EXPERT_BITS = MW_BLOCK_WANT_SHARED_GATE_PROJ - MW_BLOCK_WANT_GATE_UP
};

_Static_assert(GATE_BITS == (MW_GATE_WANT_X | MW_GATE_WANT_WEIGHT | MW_GATE_WANT_LOGIT_BIAS),
               "the gate's stages take the block's bits as they are");

struct mw_block {
    mw_block_pass passes[2];
    mw_program *programs[2];
    int default_workers;
    char terms[LAYER_TERMS_BYTES];
};

typedef struct arguments {
    mw_gate_arguments gate;
    mw_moe_arguments routed;
    mw_shared_arguments shared;
    unsigned flags, accumulating; /* For the dense stages. */
    bool is_routing_given;
} arguments;

mw_status mw_block_plan(const mw_block_options *options, int rank, int ranks, int backward,
                        mw_image **image)
{
    if (!options || !image)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_block_plan got a null pointer");
    *image = NULL;
    return mw_block_compile(options, rank, ranks, backward, &(mw_block_pass){0}, image);
}

static mw_status build(mw_workspace *workspace, const mw_block_options *options, mw_block *block)
{
    for (int direction = FORWARD; direction <= BACKWARD; direction++) {
        mw_image *image = NULL;
        MW_TRY(mw_block_compile(options, mw_workspace_rank(workspace),
                                mw_workspace_ranks(workspace), direction, &block->passes[direction],
                                &image));
        MW_TRY(mw_load_once(workspace, image, options->name, &block->programs[direction]));
    }
    const mw_block_pass *pass = &block->passes[FORWARD];
    char *end = block->terms + sizeof block->terms;
    char *at = block->terms;
    mw_moe_write_terms(options->name, &pass->routed.shape, at, (size_t)(end - at));
    at += strlen(at);
    mw_gate_write_terms(&pass->gate.shape, at, (size_t)(end - at));
    at += strlen(at);
    snprintf(at, (size_t)(end - at), "shared_size %" PRId64 "%s\n", pass->shared.size,
             pass->shared.is_gated ? ", gated" : "");
    block->default_workers = mw_default_workers();
    return MW_OK;
}

mw_status mw_block_create(mw_workspace *workspace, const mw_block_options *options,
                          mw_block **block)
{
    if (!workspace || !options || !block)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_block_create got a null pointer");
    *block = calloc(1, sizeof **block);
    if (!*block)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for an MoE block");
    mw_status status = build(workspace, options, *block);
    if (status != MW_OK) {
        mw_block_destroy(*block);
        *block = NULL;
    }
    return status;
}

void mw_block_destroy(mw_block *block)
{
    for (int direction = FORWARD; block && direction <= BACKWARD; direction++)
        mw_program_destroy(block->programs[direction]);
    free(block);
}

static mw_status reserve(mw_block *block, int direction, int64_t tokens, bool keeps)
{
    const mw_block_pass *pass = &block->passes[direction];
    mw_moe_companions companions = {{
        [SHARED_PARTS] = {keeps ? pass->shared.saved : 0},
        {pass->gate.tensors[GATE_WEIGHT]},
        {pass->gate.tensors[GATE_LOGITS]},
        mw_dense_bind_cuts(&pass->dense, NULL),
    }};
    for (int part = 0; part < SHARED_PARTS; part++)
        companions.arguments[part].tensor = pass->shared.parameters[part];
    return mw_moe_reserve_program(&pass->routed, block->programs[direction], block->terms, tokens,
                                  keeps, &companions);
}

mw_status mw_block_reserve(mw_block *block, int64_t tokens, int training)
{
    if (!block)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE block is null");
    MW_TRY(reserve(block, FORWARD, tokens, training != 0));
    return training ? reserve(block, BACKWARD, tokens, false) : MW_OK;
}

static mw_status bind_inputs(const mw_block_pass *pass, const mw_gate_inputs *inputs,
                             const mw_block_experts *given, const mw_gate_routing *routing,
                             arguments *a)
{
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "experts is null");
    mw_block_experts experts;
    MW_TRY(mw_struct_read("mw_block_experts", given, sizeof experts, &experts));
    MW_TRY(mw_gate_bind_inputs(&pass->gate, inputs, routing, &a->gate));
    a->is_routing_given = experts.routing_given;
    a->flags = experts.routing_given ? 0 : GATE_CHOOSES;
    const mw_view *x = &a->gate.by_port[GATE_X].view;
    mw_moe_inputs routed = {.tokens = x->rows,
                            .x = x->data,
                            .x_stride = x->stride,
                            .ids = routing->ids,
                            .routing_weights = routing->weights,
                            .dtype = x->dtype,
                            .ids_dtype = MW_INT64,
                            .layout = experts.layout,
                            .gate_up = experts.gate_up,
                            .down = experts.down,
                            .gate_up_bias = experts.gate_up_bias,
                            .down_bias = experts.down_bias};
    MW_TRY(mw_moe_bind_inputs(&pass->routed, &routed, &a->routed));
    if (!pass->routed.is_backward && !experts.recompute) {
        a->routed.by_port[MOE_SAVED].tensor = pass->routed.tensors[MOE_SAVED];
        a->shared.saved.tensor = pass->shared.saved;
    }
    return mw_shared_bind_parameters(&pass->shared, &experts, &a->shared);
}

static mw_status bind_saved(const mw_block *block, const mw_saved *saved, arguments *a)
{
    const mw_block_pass *forward = &block->passes[FORWARD];
    const mw_block_pass *pass = &block->passes[BACKWARD];
    MW_TRY(mw_moe_bind_saved(&pass->routed, &forward->routed, block->programs[FORWARD], saved,
                             &a->routed));
    a->shared.saved =
        (mw_argument){pass->shared.saved, mw_saved_view(saved, forward->shared.saved)};
    return MW_OK;
}

static mw_status bind_gradients(const mw_block_pass *pass, const mw_block_gradients *given,
                                arguments *a)
{
    if (!given)
        return mw_fail(MW_ERROR_ARGUMENT, "gradients is null");
    mw_block_gradients g;
    MW_TRY(mw_struct_read("mw_block_gradients", given, sizeof g, &g));
    if (g.wanted >= 2 * MW_BLOCK_WANT_SHARED_GATE)
        return mw_fail(MW_ERROR_ARGUMENT, "wanted is %u, which has unknown bits", g.wanted);
    mw_gate_gradients gate = {0, g.wanted & GATE_BITS, g.x, g.gate_weight, g.logit_bias};
    MW_TRY(mw_gate_bind_gradients(&pass->gate, &gate, &a->gate));
    if (g.routing_weights && !a->is_routing_given)
        return mw_fail(MW_ERROR_ARGUMENT, "routing_weights has a gradient only with routing_given");
    if (!g.routing_weights && a->is_routing_given && gate.wanted && a->gate.tokens)
        return mw_fail(MW_ERROR_ARGUMENT, "with routing_given, the gradients of x and of the gate "
                                          "need that of routing_weights, which is null");
    mw_gate_bind_tokens(&pass->gate, GATE_GIVEN_GRADIENT, g.routing_weights, MW_FLOAT32, &a->gate);
    mw_moe_gradients routed = {.wanted = (g.wanted & EXPERT_BITS) / MW_BLOCK_WANT_GATE_UP *
                                         MW_MOE_WANT_GATE_UP,
                               .gate_up = g.gate_up,
                               .down = g.down,
                               .gate_up_bias = g.gate_up_bias,
                               .down_bias = g.down_bias};
    MW_TRY(mw_moe_bind_gradients(&pass->routed, &routed, &a->routed));
    /* These two go to the gate, through the workspace. */
    a->routed.settings.wanted |=
        (g.wanted & MW_BLOCK_WANT_X ? MW_MOE_WANT_X : 0) |
        (gate.wanted || g.routing_weights ? MW_MOE_WANT_ROUTING_WEIGHTS : 0);
    if (g.wanted & MW_BLOCK_WANT_X)
        mw_moe_bind_tokens(&pass->routed, MOE_SUM, NULL, MW_FLOAT32, &a->routed);
    a->flags = mw_shared_flags(g.wanted, a->shared.saved.view.data) |
               (g.routing_weights ? GATE_WANT_GIVEN : 0);
    a->accumulating = a->gate.accumulating;
    return mw_shared_bind_gradients(&pass->shared, &g, &a->accumulating, &a->shared);
}

/* `call` has the options, the place for saved values and any refusal. */
static mw_status run(mw_block *block, int direction, arguments *a, const mw_saved *saved,
                     mw_call call)
{
    const mw_block_pass *pass = &block->passes[direction];
    char terms[CALL_TERMS_BYTES];
    if (pass->routed.shape.ranks > 1) {
        mw_moe_write_call_terms(&pass->routed, block->terms, &a->routed, saved, terms);
        call.terms = terms;
    }
    mw_dense_cuts cuts;
    mw_launch_options options = {0};
    if (call.refusal == MW_OK)
        call.refusal = mw_struct_read("mw_launch_options", call.options, sizeof options, &options);
    mw_dense_cut_all(&pass->dense, a->gate.tokens,
                     options.workers > 0 ? options.workers : block->default_workers, a->flags,
                     a->accumulating, &cuts);
    a->gate.by_port[GATE_PORTS] = mw_dense_bind_cuts(&pass->dense, &cuts);

    mw_argument all[(sizeof a->gate.by_port + sizeof a->routed.by_port + sizeof a->shared) /
                    sizeof(mw_argument)];
    void *end = mempcpy(all, a->gate.by_port, sizeof a->gate.by_port);
    memcpy(mempcpy(end, a->routed.by_port, sizeof a->routed.by_port), &a->shared, sizeof a->shared);
    call.size = sizeof call;
    call.saved_tag = a->gate.tokens;
    call.arguments = all;
    call.argument_count = sizeof all / sizeof *all;
    return mw_program_run(block->programs[direction], &call);
}

mw_status mw_block_forward(mw_block *block, const mw_gate_inputs *inputs,
                           const mw_block_experts *experts, const mw_launch_options *options,
                           void *y, const mw_gate_routing *routing, mw_saved **saved)
{
    if (!block)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE block is null");
    const mw_block_pass *pass = &block->passes[FORWARD];
    arguments a = {0};
    mw_status refusal = bind_inputs(pass, inputs, experts, routing, &a);
    mw_moe_bind_tokens(&pass->routed, MOE_SUM, y, a.gate.dtype, &a.routed);
    return run(block, FORWARD, &a, NULL,
               (mw_call){.options = options, .saved = saved, .refusal = refusal});
}

mw_status mw_block_backward(mw_block *block, const mw_gate_inputs *inputs,
                            const mw_block_experts *experts, const mw_gate_routing *routing,
                            const mw_saved *saved, const void *dy, const float *dlogits,
                            const mw_launch_options *options, const mw_block_gradients *gradients)
{
    if (!block)
        return mw_fail(MW_ERROR_ARGUMENT, "the MoE block is null");
    const mw_block_pass *pass = &block->passes[BACKWARD];
    arguments a = {0};
    mw_status refusal = bind_inputs(pass, inputs, experts, routing, &a);
    mw_moe_bind_tokens(&pass->routed, MOE_DY, dy, a.gate.dtype, &a.routed);
    mw_gate_bind_tokens(&pass->gate, GATE_DLOGITS, dlogits, MW_FLOAT32, &a.gate);
    if (refusal == MW_OK)
        refusal = bind_saved(block, saved, &a);
    if (refusal == MW_OK)
        refusal = bind_gradients(pass, gradients, &a);
    return run(block, BACKWARD, &a, saved, (mw_call){.options = options, .refusal = refusal});
}
