#include "ops/block/shared.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    /* The gradients that pass through the activation. */
    WANT_ANY = MW_BLOCK_WANT_X | MW_BLOCK_WANT_SHARED_GATE_PROJ | MW_BLOCK_WANT_SHARED_UP_PROJ |
               MW_BLOCK_WANT_SHARED_DOWN_PROJ | MW_BLOCK_WANT_SHARED_GATE,
    RECOMPUTE = 1 << 30,
    /* The activation of one value takes about as long as so many multiply-adds. */
    ACTIVATION_WORK = 64
};

/* The operands of both activation tasks. */
enum {
    INNER,
    GATE_VALUES,
    UP_VALUES,
    SAVED,
    X,
    GATE_WEIGHT,
    DLOGIT,
    OPERANDS
};

static const char *const names[] = {"shared_gate_proj", "shared_up_proj", "shared_down_proj",
                                    "shared_gate"};

static unsigned want(int part)
{
    return (unsigned)MW_BLOCK_WANT_SHARED_GATE_PROJ << part;
}

static void find_operands(const mw_task *task, mw_view *views)
{
    for (int i = 0; i < OPERANDS; i++)
        views[i] = mw_task_operand(task, i);
}

/* Without a shared gate it is infinite, so that its sigmoid is 1. */
static double logit_of(const mw_kernels *kernels, const mw_view *views, int64_t token)
{
    const mw_view *w = &views[GATE_WEIGHT];
    return w->data ? kernels->dot(mw_view_row(&views[X], token), views[X].dtype, w->data, w->dtype,
                                  w->columns)
                   : INFINITY;
}

static mw_gated values_of(const mw_view *views, int64_t token)
{
    float *gate = views[GATE_VALUES].data ? mw_view_row(&views[GATE_VALUES], token) : NULL;
    return (mw_gated){gate, mw_view_row(&views[UP_VALUES], token), 1, views[INNER].columns};
}

static mw_gated saved_of(const mw_view *views, int64_t token)
{
    float *row = mw_view_row(&views[SAVED], token);
    int64_t count = views[INNER].columns;
    return (mw_gated){row, row + views[SAVED].columns - count, 1, count};
}

static mw_status activate(const mw_task *task)
{
    const mw_kernels *kernels = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    mw_view views[OPERANDS];
    find_operands(task, views);
    for (int64_t token = 0; token < views[INNER].rows; token++) {
        mw_gated values = values_of(views, token);
        float *inner = mw_view_row(&views[INNER], token);
        kernels->activate(mw_dense_constants(task), &values, inner);
        float scale = (float)(1 / (1 + exp(-logit_of(kernels, views, token))));
        for (int64_t i = 0; i < values.count && views[GATE_WEIGHT].data; i++)
            inner[i] *= scale;
        if (!views[SAVED].data)
            continue;
        mw_gated saved = saved_of(views, token);
        memcpy(saved.up, values.up, (size_t)values.count * sizeof(float));
        if (values.gate)
            memcpy(saved.gate, values.gate, (size_t)values.count * sizeof(float));
    }
    return MW_OK;
}

static mw_status activate_backward(const mw_task *task)
{
    const mw_kernels *kernels = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    mw_view views[OPERANDS];
    find_operands(task, views);
    for (int64_t token = 0; token < views[INNER].rows; token++) {
        mw_gated gradient = values_of(views, token);
        mw_gated values = views[SAVED].data ? saved_of(views, token) : gradient;
        double logit = logit_of(kernels, views, token);
        double scale = 1 / (1 + exp(-logit));
        float dscale = kernels->activate_backward(mw_dense_constants(task), &values, (float)scale,
                                                  mw_view_row(&views[INNER], token), &gradient);
        if (views[DLOGIT].data)
            ((float *)views[DLOGIT].data)[token] = (float)(dscale * scale / (1 + exp(logit)));
    }
    return MW_OK;
}

static const mw_task_type activation_types[] = {
    {sizeof(mw_task_type), "block.activation", activate, .region = mw_dense_narrow},
    {sizeof(mw_task_type), "block.back_activation", activate_backward, .region = mw_dense_narrow}};

static bool has_part(const mw_shared *shared, int part)
{
    return part == SHARED_GATE ? shared->is_gated
                               : part != SHARED_GATE_PROJ || shared->activation.kind != MW_RELU2;
}

static mw_tensor add_scratch(const mw_dense_builder *b, const mw_shared *shared, const char *name,
                             int64_t columns)
{
    return mw_dense_tensor(
        b, name, mw_dense_by_token(shared->x, MW_ROLE_SCRATCH, MW_FLOAT32, columns, false));
}

typedef struct label {
    char text[48];
} label;

static label label_of(const char *prefix, int part, const char *suffix)
{
    label made;
    snprintf(made.text, sizeof made.text, "%s%s%s", prefix, names[part], suffix);
    return made;
}

static void add_tensors(const mw_dense_builder *b, mw_shared *shared)
{
    const int64_t rows[] = {shared->size, shared->size, shared->hidden, 1};
    for (int part = 0; part < SHARED_PARTS; part++) {
        if (!has_part(shared, part))
            continue;
        int64_t columns = part == SHARED_DOWN_PROJ ? shared->size : shared->hidden;
        shared->parameters[part] = mw_dense_tensor(
            b, names[part], mw_dense_matrix(MW_ROLE_INPUT, rows[part], columns, false));
        if (shared->dy)
            shared->gradients[part] =
                mw_dense_tensor(b, label_of("", part, " gradient").text,
                                mw_dense_matrix(MW_ROLE_OUTPUT, rows[part], columns, true));
        if (part <= SHARED_UP_PROJ)
            shared->pre[part] =
                add_scratch(b, shared, label_of("", part, " values").text, shared->size);
    }
    shared->saved = mw_dense_tensor(
        b, "shared pre-activation",
        mw_dense_by_token(shared->x, shared->dy ? MW_ROLE_INPUT : MW_ROLE_SAVED, MW_FLOAT32,
                          shared->size * (1 + has_part(shared, SHARED_GATE_PROJ)), true));
    shared->inner = add_scratch(b, shared, "shared hidden", shared->size);
    shared->result = add_scratch(b, shared, "shared result", shared->hidden);
    if (shared->dy && shared->is_gated)
        shared->dlogit = add_scratch(b, shared, "shared logit gradient", 1);
}

static void add_activation(const mw_dense_builder *b, const mw_shared *shared)
{
    bool back = shared->dy;
    mw_access_mode values = back ? MW_UPDATE : MW_READ;
    mw_dense_stage stage = {
        .name = back ? "back shared activation" : "shared activation",
        .type = &activation_types[back],
        .extent = {.columns = shared->size, .k_size = ACTIVATION_WORK, .when = back ? WANT_ANY : 0},
        .operands = {[INNER] = mw_dense_tokens(shared->inner, back ? MW_UPDATE : MW_WRITE),
                     [GATE_VALUES] = mw_dense_tokens(shared->pre[SHARED_GATE_PROJ], values),
                     [UP_VALUES] = mw_dense_tokens(shared->pre[SHARED_UP_PROJ], values),
                     [SAVED] = mw_dense_tokens(shared->saved, back ? MW_READ : MW_WRITE),
                     [X] = mw_dense_tokens(shared->x, MW_READ),
                     [GATE_WEIGHT] = {.tensor = shared->parameters[SHARED_GATE]},
                     [DLOGIT] = mw_dense_tokens(shared->dlogit, MW_WRITE)},
        .constants = &shared->activation,
        .constants_bytes = sizeof shared->activation};
    mw_dense_add(b, &stage);
}

/* The gradient of what a part puts out. */
static mw_tensor outgoing(const mw_shared *shared, int part)
{
    const mw_tensor tensors[] = {shared->pre[0], shared->pre[1], shared->dy, shared->dlogit};
    return tensors[part];
}

static void add_backward(const mw_dense_builder *b, const mw_shared *shared)
{
    mw_dense_add_product(b, "back shared_down_proj",
                         (mw_dense_product){shared->inner, shared->dy,
                                            shared->parameters[SHARED_DOWN_PROJ], MW_FORM_BROADCAST,
                                            .when = WANT_ANY});
    add_activation(b, shared);
    mw_tensor sum = 0;
    for (int part = 0; part < SHARED_PARTS; part++) {
        if (part == SHARED_DOWN_PROJ || !has_part(shared, part))
            continue;
        mw_dense_add_product(b, label_of("back ", part, "").text,
                             (mw_dense_product){shared->result, outgoing(shared, part),
                                                shared->parameters[part], MW_FORM_BROADCAST,
                                                .addend = sum, .when = MW_BLOCK_WANT_X});
        sum = shared->result;
    }
}

void mw_shared_add_result(const mw_dense_builder *b, mw_shared *shared)
{
    if (!shared->size)
        return;
    add_tensors(b, shared);
    for (int part = SHARED_GATE_PROJ; part <= SHARED_UP_PROJ; part++)
        if (has_part(shared, part))
            mw_dense_add_product(b, label_of(shared->dy ? "recompute " : "", part, "").text,
                                 (mw_dense_product){shared->pre[part], shared->x,
                                                    shared->parameters[part], MW_FORM_DOT,
                                                    .when = shared->dy ? RECOMPUTE : 0});
    if (shared->dy) {
        add_backward(b, shared);
        return;
    }
    add_activation(b, shared);
    mw_dense_add_product(b, names[SHARED_DOWN_PROJ],
                         (mw_dense_product){shared->result, shared->inner,
                                            shared->parameters[SHARED_DOWN_PROJ],
                                            .form = MW_FORM_DOT});
}

void mw_shared_add_gradients(const mw_dense_builder *b, const mw_shared *shared)
{
    for (int part = 0; part < SHARED_PARTS; part++)
        if (shared->gradients[part])
            mw_dense_add_gradient(b, label_of("", part, " gradient").text, shared->gradients[part],
                                  outgoing(shared, part),
                                  part == SHARED_DOWN_PROJ ? shared->inner : shared->x, want(part));
}

unsigned mw_shared_flags(unsigned wanted, bool has_saved)
{
    return wanted | (wanted & WANT_ANY && !has_saved ? RECOMPUTE : 0);
}

mw_status mw_shared_bind_parameters(const mw_shared *shared, const mw_block_experts *experts,
                                    mw_shared_arguments *arguments)
{
    const mw_dense_parameter *given[] = {&experts->shared_gate_proj, &experts->shared_up_proj,
                                         &experts->shared_down_proj, &experts->shared_gate};
    for (int part = 0; part < SHARED_PARTS; part++) {
        if (given[part]->data && !shared->parameters[part])
            return mw_fail(MW_ERROR_ARGUMENT, "%s is given, but the block's options have none",
                           names[part]);
        MW_TRY(mw_dense_bind_parameter(names[part], shared->parameters[part], given[part],
                                       &arguments->parameters[part]));
    }
    return MW_OK;
}

mw_status mw_shared_bind_gradients(const mw_shared *shared, const mw_block_gradients *gradients,
                                   unsigned *accumulating, mw_shared_arguments *arguments)
{
    const mw_dense_gradient *given[] = {&gradients->shared_gate_proj, &gradients->shared_up_proj,
                                        &gradients->shared_down_proj, &gradients->shared_gate};
    for (int part = 0; part < SHARED_PARTS; part++)
        if (gradients->wanted & want(part))
            MW_TRY(mw_dense_bind_gradient(names[part], shared->gradients[part], given[part],
                                          want(part), accumulating, &arguments->gradients[part]));
    return MW_OK;
}
