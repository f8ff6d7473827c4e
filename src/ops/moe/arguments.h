/* From the public structs to a launch's arguments. Errors name the field at fault. */
#ifndef MW_OPS_MOE_ARGUMENTS_H
#define MW_OPS_MOE_ARGUMENTS_H

#include "ops/moe/layer.h"

/* It points into itself, so it cannot be copied. Unused arguments are for no tensor. */
typedef struct mw_moe_arguments {
    mw_moe_settings settings;
    mw_argument by_port[MOE_SAVED + 1];
    mw_dtype dtype, routing_dtype;
    mw_layout layout;
    int64_t tokens;
} mw_moe_arguments;

mw_status mw_moe_read_shape(const mw_moe_options *options, int rank, int ranks,
                            mw_moe_shape *shape);

/* Writes what ranks must agree on in a layer, as an mw_call's terms. */
void mw_moe_write_terms(const char *name, const mw_moe_shape *shape, char *terms, size_t bytes);

enum {
    MOE_CALL_TERMS_BYTES = 200
};

/* Writes `layer_terms`, and then at most MOE_CALL_TERMS_BYTES on what they must agree in a call. */
void mw_moe_write_call_terms(const mw_moe_layer *layer, const char *layer_terms,
                             const mw_moe_arguments *arguments, const mw_moe_saved *saved,
                             char *terms);

/* Sets the argument of a port to a dense row for each token. */
void mw_moe_bind_tokens(const mw_moe_layer *layer, mw_moe_port port, const void *data,
                        mw_dtype dtype, mw_moe_arguments *arguments);

/* `arguments` is all zero at first, and takes the inputs before the gradients. */
mw_status mw_moe_bind_inputs(const mw_moe_layer *layer, const mw_moe_inputs *inputs,
                             mw_moe_arguments *arguments);
mw_status mw_moe_bind_gradients(const mw_moe_layer *layer, const mw_moe_gradients *gradients,
                                mw_moe_arguments *arguments);

/* `saved` is null, or must be from `program`, which is that of `forward`. */
mw_status mw_moe_bind_saved(const mw_moe_layer *layer, const mw_moe_layer *forward,
                            const mw_program *program, const mw_moe_saved *saved,
                            mw_moe_arguments *arguments);

enum {
    MOE_MAX_COMPANIONS = 8
};

/* The shapes of what a graph takes beside the layer's tensors. Unused ones are for no tensor. */
typedef struct mw_moe_companions {
    mw_argument arguments[MOE_MAX_COMPANIONS];
} mw_moe_companions;

/* Collective. Reserves for `program`, whose graph holds `layer`. With `keeps`, the pass saves its
 * pre-activation values. `companions` may be null. */
mw_status mw_moe_reserve_program(const mw_moe_layer *layer, mw_program *program,
                                 const char *layer_terms, int64_t tokens, bool keeps,
                                 const mw_moe_companions *companions);

#endif
