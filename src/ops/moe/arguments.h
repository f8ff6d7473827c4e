/* The experts behind moe.h and block.h: the caller's tensors, and a call's arguments and terms.
 * Errors name the field at fault. */
#ifndef MW_OPS_MOE_ARGUMENTS_H
#define MW_OPS_MOE_ARGUMENTS_H

#include "ops/moe/cuda/jobs.h"
#include "ops/moe/node.h"
#include "ops/operator.h"

enum {
    MOE_LAYER_TERMS_BYTES = 560
};

typedef struct mw_moe_pass {
    mw_moe_layer layer;
    int64_t wave_tokens;
    char terms[MOE_LAYER_TERMS_BYTES];
} mw_moe_pass;

typedef struct mw_moe_call {
    mw_binder binder;
    mw_moe_settings settings; /* For a GPU. */
    mw_moe_inputs inputs;     /* A checked copy. */
    unsigned wanted;          /* MW_MOE_WANT_ bits. */
    const mw_saved *saved;
} mw_moe_call;

static inline void mw_moe_call_begin(mw_moe_call *call)
{
    mw_binder_begin(&call->binder);
    call->inputs.tokens = call->wanted = 0;
    call->inputs.dtype = MW_FLOAT32;
    call->inputs.x = NULL;
    call->saved = NULL;
}

/* Reads the options. A token needs `other_bytes` of the workspace for other nodes. */
mw_status mw_moe_begin_pass(const mw_moe_options *options, mw_variant variant, int64_t other_bytes,
                            mw_moe_pass *pass);

/* Adds the caller's tensors that the layer does not have yet. */
void mw_moe_add_callers(mw_graph *graph, mw_moe_layer *layer);

/* These bind the weights of `call->inputs`, the saved values, and the weights' gradients. `saved`
 * is null, or must be from the operator's forward program. */
mw_status mw_moe_bind_weights(const mw_moe_layer *layer, mw_moe_call *call);
mw_status mw_moe_bind_saved(const mw_operator *passes, const mw_saved *saved, mw_moe_call *call);
mw_status mw_moe_bind_gradients(const mw_moe_layer *layer, const mw_moe_gradients *gradients,
                                mw_moe_call *call);

/* Fails for a bad id that the first wave would not meet, so that a refused call writes nothing. */
mw_status mw_moe_check_later_ids(const mw_moe_pass *pass, const mw_moe_inputs *inputs);

/* Collective. Each pass of the operator begins with an mw_moe_pass. `launch` has the options, the
 * place for saved values and any refusal. */
mw_status mw_moe_run(const mw_operator *passes, int direction, const mw_moe_call *call,
                     mw_call launch);

/* Collective. `bind_others`, or null, adds the shapes of what other nodes take. */
mw_status mw_moe_reserve_passes(const mw_operator *passes, int64_t tokens, bool training,
                                void (*bind_others)(const void *pass, bool keeps,
                                                    mw_binder *binder));

#endif
