#include "ops/block/graph.h"

#include <inttypes.h>

#include "base/structs.h"
#include "ops/moe/arguments.h"
#include "ops/moe/graph.h"

static mw_status fill_size(const char *name, int64_t size, int64_t *gates)
{
    if (*gates && *gates != size)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "%s is %" PRId64 " in the block and %" PRId64 " in its gate", name, size,
                       *gates);
    *gates = size;
    return MW_OK;
}

static mw_status read_gate(const mw_block_options *options, mw_gate_shape *shape)
{
    mw_gate_options gate;
    MW_TRY(mw_struct_read("mw_gate_options", options->gate, sizeof gate, &gate));
    MW_TRY(fill_size("hidden_size", options->hidden_size, &gate.hidden_size));
    MW_TRY(fill_size("experts", options->experts, &gate.experts));
    MW_TRY(fill_size("top_k", options->top_k, &gate.top_k));
    return mw_gate_read_shape(&gate, shape);
}

static mw_status read_options(const mw_block_options *given, int rank, int ranks,
                              mw_block_pass *pass)
{
    mw_block_options options;
    MW_TRY(mw_struct_read("mw_block_options", given, sizeof options, &options));
    mw_moe_options routed = {.hidden_size = options.hidden_size,
                             .intermediate_size = options.intermediate_size,
                             .experts = options.experts,
                             .top_k = options.top_k,
                             .activation = options.activation,
                             .interleaved = options.interleaved};
    MW_TRY(mw_moe_read_shape(&routed, rank, ranks, &pass->routed.shape));
    MW_TRY(read_gate(&options, &pass->gate.shape));
    if (options.shared_size < (options.shared_gate != 0) || options.shared_size > DENSE_MAX_WIDTH)
        return mw_fail(MW_ERROR_ARGUMENT, "shared_size is %" PRId64 "; it must be from %s to %d",
                       options.shared_size, options.shared_gate ? "1, with a shared gate," : "0",
                       DENSE_MAX_WIDTH);
    pass->shared = (mw_shared){.hidden = options.hidden_size,
                               .size = options.shared_size,
                               .activation = pass->routed.shape.activation,
                               .is_gated = options.shared_gate};
    return MW_OK;
}

/* Backward, the experts' sum stays in float32, for the gate to add its own term. It is there only
 * if the gradient of x is wanted. */
static void add_tensors(const mw_dense_builder *builder, mw_block_pass *pass)
{
    const mw_tensor *gate = pass->gate.tensors;
    mw_tensor *routed = pass->routed.tensors;
    mw_gate_add_tensors(builder, pass->routed.is_backward, true, &pass->gate);
    routed[MOE_X] = pass->shared.x = gate[GATE_X];
    routed[MOE_IDS] = gate[GATE_IDS];
    routed[MOE_ROUTING] = gate[GATE_WEIGHTS];
    routed[MOE_ROUTING_GRADIENT] = gate[GATE_DWEIGHTS];
    if (pass->routed.is_backward)
        routed[MOE_SUM] = mw_dense_tensor(builder, "experts' x gradient",
                                          mw_dense_by_token(gate[GATE_X], MW_ROLE_SCRATCH,
                                                            MW_FLOAT32, pass->shared.hidden, true));
    mw_moe_add_tensors(builder->graph, &pass->routed);
    pass->shared.dy = routed[MOE_DY];
}

static void add_stages(const mw_dense_builder *builder, mw_block_pass *pass)
{
    mw_tensor *routed = pass->routed.tensors;
    mw_dense_builder background = *builder;
    background.background = true;
    /* A launch that lacks room is repeated, so nothing may be added to before that is known. */
    background.after = routed[pass->routed.shape.ranks > 1 ? MOE_PEERS : MOE_BOUNDS];
    if (!pass->routed.is_backward)
        mw_gate_add_forward(builder, &pass->gate);
    mw_shared_add_result(&background, &pass->shared);
    routed[MOE_ADDEND] = pass->shared.result;
    mw_moe_add_stages(builder->graph, pass->dense.kernels, &pass->routed);
    mw_shared_add_gradients(&background, &pass->shared);
    if (pass->routed.is_backward)
        mw_gate_add_backward(builder, &pass->gate, routed[MOE_SUM]);
}

mw_status mw_block_compile(const mw_block_options *options, int rank, int ranks, bool is_backward,
                           mw_block_pass *pass, mw_image **image)
{
    mw_dense_builder builder;
    MW_TRY(read_options(options, rank, ranks, pass));
    pass->routed.is_backward = is_backward;
    MW_TRY(mw_dense_begin(is_backward ? "block backward" : "block forward", ranks, &pass->dense,
                          &builder));
    add_tensors(&builder, pass);
    add_stages(&builder, pass);
    return mw_compile_once(builder.graph, image);
}
