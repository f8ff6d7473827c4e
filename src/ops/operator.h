/* A built-in operator behind its handle: two programs, and the arguments of a call. */
#ifndef MW_OPS_OPERATOR_H
#define MW_OPS_OPERATOR_H

#include "megaweave/program.h"
#include "ops/node.h"

enum {
    MW_FORWARD,
    MW_BACKWARD,
    MW_MAX_ARGUMENTS = 48
};

/* Which of an operator's graphs to build. */
typedef struct mw_variant {
    int rank, ranks;
    bool is_backward, is_on_gpu;
} mw_variant;

typedef struct mw_operator_type {
    const char *name; /* As in mw_<name>_create. */
    size_t options_bytes;
    size_t label_offset; /* Of the name in its options. */
    size_t pass_bytes;
    bool is_collective;
    /* Adds the nodes, and notes in `pass`, which is all zero, what a call needs to know. */
    mw_status (*build)(mw_graph *graph, const void *options, mw_variant variant, void *pass);
} mw_operator_type;

/* What each operator's opaque handle points to. */
typedef struct mw_operator {
    mw_program *programs[2];
    void *passes[2];
} mw_operator;

mw_status mw_operator_plan(const mw_operator_type *type, const void *options, mw_variant variant,
                           mw_image **image);

/* `handle` is the address of a pointer. */
mw_status mw_operator_create(const mw_operator_type *type, mw_workspace *workspace,
                             const void *options, void *handle);
void mw_operator_destroy(void *handle);

/* A call's arguments. It points into itself, so it cannot be copied. */
typedef struct mw_binder {
    int64_t tokens;
    int count;
    mw_argument arguments[MW_MAX_ARGUMENTS];
    mw_weight weights[MW_MAX_ARGUMENTS];
} mw_binder;

static inline void mw_binder_begin(mw_binder *binder)
{
    binder->tokens = 0;
    binder->count = 0;
}

/* These three do nothing for no tensor. */
void mw_bind_view(mw_binder *binder, mw_tensor tensor, mw_view view);
void mw_bind_weight(mw_binder *binder, mw_tensor tensor, const mw_weight *weight, bool accumulate);

/* A dense row for each token. For optional scratch, it only says that it is there. */
static inline void mw_bind_tokens(mw_binder *binder, mw_tensor tensor, const void *data,
                                  mw_dtype dtype)
{
    mw_bind_view(binder, tensor, (mw_view){(void *)data, dtype, binder->tokens});
}

/* Fills in the rest of `call`. */
static inline mw_call *mw_call_with(const mw_binder *binder, mw_call *call)
{
    call->size = sizeof *call;
    call->arguments = binder->arguments;
    call->argument_count = binder->count;
    return call;
}

#endif
