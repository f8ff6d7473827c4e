/* The gate's tensors and stages. */
#include "ops/router/tasks.h"

enum {
    /* Scoring and ranking one expert takes about as long as so many multiply-adds. */
    EXPERT_WORK = 256
};

static void add_forward_tensors(const mw_dense_builder *b, mw_gate_layer *layer)
{
    mw_tensor *tensors = layer->tensors;
    mw_tensor_spec vector = mw_dense_matrix(MW_ROLE_INPUT, 1, layer->shape.experts, true);
    tensors[GATE_LOGIT_BIAS] = mw_dense_tensor(b, "logit_bias", vector);
    tensors[GATE_BIAS] = mw_dense_tensor(b, "bias", vector);
    tensors[GATE_BIAS_VL] = mw_dense_tensor(b, "bias_vl", vector);
    tensors[GATE_MASK] = mw_dense_tensor(
        b, "image_mask", mw_dense_by_token(tensors[GATE_X], MW_ROLE_INPUT, MW_BYTE, 1, true));
}

static void add_backward_tensors(const mw_dense_builder *b, bool is_inner, mw_gate_layer *layer)
{
    const mw_gate_shape *shape = &layer->shape;
    mw_tensor *tensors = layer->tensors;
    mw_tensor x = tensors[GATE_X];
    tensors[GATE_DLOGITS] = mw_dense_tensor(
        b, "dlogits", mw_dense_by_token(x, MW_ROLE_INPUT, MW_FLOAT32, shape->experts, true));
    tensors[GATE_DWEIGHTS] =
        mw_dense_tensor(b, "dweights",
                        mw_dense_by_token(x, is_inner ? MW_ROLE_SCRATCH : MW_ROLE_INPUT, MW_FLOAT32,
                                          shape->top_k, !is_inner));
    if (is_inner)
        tensors[GATE_GIVEN_GRADIENT] =
            mw_dense_tensor(b, "given weights gradient",
                            mw_dense_by_token(x, MW_ROLE_OUTPUT, MW_FLOAT32, shape->top_k, true));
    tensors[GATE_X_GRADIENT] = mw_dense_tensor(
        b, "x gradient", mw_dense_by_token(x, MW_ROLE_OUTPUT, MW_ANY_DTYPE, shape->hidden, true));
    tensors[GATE_WEIGHT_GRADIENT] =
        mw_dense_tensor(b, "gate weight gradient",
                        mw_dense_matrix(MW_ROLE_OUTPUT, shape->experts, shape->hidden, true));
    tensors[GATE_LOGIT_BIAS_GRADIENT] = mw_dense_tensor(
        b, "logit_bias gradient", mw_dense_matrix(MW_ROLE_OUTPUT, 1, shape->experts, true));
}

void mw_gate_add_tensors(const mw_dense_builder *b, bool is_backward, bool is_inner,
                         mw_gate_layer *layer)
{
    const mw_gate_shape *shape = &layer->shape;
    mw_tensor *tensors = layer->tensors;
    mw_role role = is_backward ? MW_ROLE_INPUT : MW_ROLE_OUTPUT;
    mw_tensor x = tensors[GATE_X] =
        mw_dense_tensor(b, "x", mw_dense_matrix(MW_ROLE_INPUT, 0, shape->hidden, false));
    tensors[GATE_WEIGHT] = mw_dense_tensor(
        b, "gate weight", mw_dense_matrix(MW_ROLE_INPUT, shape->experts, shape->hidden, false));
    tensors[GATE_LOGITS] =
        mw_dense_tensor(b, "logits", mw_dense_by_token(x, role, MW_FLOAT32, shape->experts, false));
    tensors[GATE_IDS] =
        mw_dense_tensor(b, "ids", mw_dense_by_token(x, role, MW_INT64, shape->top_k, false));
    if (!is_backward || is_inner)
        tensors[GATE_WEIGHTS] = mw_dense_tensor(
            b, "weights", mw_dense_by_token(x, role, MW_FLOAT32, shape->top_k, false));
    if (is_backward)
        add_backward_tensors(b, is_inner, layer);
    else
        add_forward_tensors(b, layer);
}

void mw_gate_add_forward(const mw_dense_builder *b, const mw_gate_layer *layer)
{
    const mw_tensor *tensors = layer->tensors;
    mw_dense_add_product(b, "logits",
                         (mw_dense_product){tensors[GATE_LOGITS], tensors[GATE_X],
                                            tensors[GATE_WEIGHT], MW_FORM_DOT,
                                            .bias = tensors[GATE_LOGIT_BIAS]});
    mw_dense_stage choose = {
        .name = "choose",
        .type = &mw_gate_task_choose,
        .extent = {.columns = layer->shape.experts, .k_size = EXPERT_WORK, .when = GATE_CHOOSES},
        .operands = {[CHOOSE_WEIGHTS] = mw_dense_tokens(tensors[GATE_WEIGHTS], MW_WRITE),
                     [CHOOSE_IDS] = mw_dense_tokens(tensors[GATE_IDS], MW_WRITE),
                     [CHOOSE_LOGITS] = mw_dense_tokens(tensors[GATE_LOGITS], MW_READ),
                     [CHOOSE_BIAS] = {.tensor = tensors[GATE_BIAS]},
                     [CHOOSE_BIAS_VL] = {.tensor = tensors[GATE_BIAS_VL]},
                     [CHOOSE_MASK] = mw_dense_tokens(tensors[GATE_MASK], MW_READ)},
        .constants = &layer->shape,
        .constants_bytes = sizeof layer->shape,
        .scratch_bytes = mw_gate_choose_scratch(&layer->shape)};
    mw_dense_add(b, &choose);
}

void mw_gate_add_backward(const mw_dense_builder *b, const mw_gate_layer *layer, mw_tensor addend)
{
    const mw_tensor *tensors = layer->tensors;
    int64_t experts = layer->shape.experts;
    mw_tensor total = mw_dense_tensor(
        b, "logits gradient",
        mw_dense_by_token(tensors[GATE_X], MW_ROLE_SCRATCH, MW_FLOAT32, experts, false));
    mw_dense_stage back = {
        .name = "back choose",
        .type = &mw_gate_task_back_choose,
        .extent = {.columns = experts,
                   .k_size = EXPERT_WORK,
                   .when = MW_GATE_WANT_X | MW_GATE_WANT_WEIGHT | MW_GATE_WANT_LOGIT_BIAS |
                           GATE_WANT_GIVEN},
        .operands = {[BACK_TOTAL] = mw_dense_tokens(total, MW_WRITE),
                     [BACK_LOGITS] = mw_dense_tokens(tensors[GATE_LOGITS], MW_READ),
                     [BACK_IDS] = mw_dense_tokens(tensors[GATE_IDS], MW_READ),
                     [BACK_DLOGITS] = mw_dense_tokens(tensors[GATE_DLOGITS], MW_READ),
                     [BACK_DWEIGHTS] = mw_dense_tokens(tensors[GATE_DWEIGHTS], MW_READ)},
        .constants = &layer->shape,
        .constants_bytes = sizeof layer->shape,
        .scratch_bytes = mw_gate_padded(&layer->shape) * (int64_t)sizeof(float)};
    if (tensors[GATE_GIVEN_GRADIENT])
        back.operands[BACK_GIVEN] = mw_dense_tokens(tensors[GATE_GIVEN_GRADIENT], MW_WRITE);
    mw_dense_add(b, &back);
    mw_dense_add_product(b, "back logits",
                         (mw_dense_product){tensors[GATE_X_GRADIENT], total, tensors[GATE_WEIGHT],
                                            MW_FORM_BROADCAST, .addend = addend,
                                            .when = MW_GATE_WANT_X});
    mw_dense_add_gradient(b, "gate weight gradient", tensors[GATE_WEIGHT_GRADIENT], total,
                          tensors[GATE_X], MW_GATE_WANT_WEIGHT);
    mw_dense_add_gradient(b, "logit_bias gradient", tensors[GATE_LOGIT_BIAS_GRADIENT], 0, total,
                          MW_GATE_WANT_LOGIT_BIAS);
}
