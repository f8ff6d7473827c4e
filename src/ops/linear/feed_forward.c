#include "ops/linear/feed_forward.h"

#include <stdio.h>

mw_linear_options mw_ffn_options(const mw_ffn *ffn, mw_source first, mw_source second)
{
    int64_t matrices = ffn->activation.kind == MW_RELU2 ? 2 : 3;
    double work = (double)(matrices * ffn->hidden_size) * (double)ffn->intermediate_size;
    mw_tiling tiling = {.row_work = work / (double)mw_max(1, ffn->slices),
                        .trailing = ffn->gradients[FFN_GATE_UP],
                        .background = ffn->background};
    return (mw_linear_options){.common = {tiling, {first, second}},
                               .is_wider = true,
                               .first_expert = ffn->first_expert,
                               .after = ffn->after};
}

static mw_linear_options reading(const mw_ffn *ffn, mw_source in)
{
    return mw_ffn_options(ffn, in, (mw_source){0});
}

static mw_alias alias_of(const mw_ffn *ffn, const char *name)
{
    mw_alias alias = {ffn->hidden, (int32_t)ffn->intermediate_size};
    snprintf(alias.name, sizeof alias.name, "%s", name);
    return alias;
}

static mw_linear_spec gate_up_of(const mw_ffn *ffn, const char *name, mw_tensor pre_activation)
{
    return (mw_linear_spec){.name = name,
                            .weight = ffn->weights[FFN_GATE_UP],
                            .bias = ffn->weights[FFN_GATE_UP_BIAS],
                            .activation = &ffn->activation,
                            .interleaved = ffn->interleaved,
                            .up_weight = ffn->weights[FFN_UP],
                            .up_bias = ffn->weights[FFN_UP_BIAS],
                            .pre_activation = pre_activation,
                            .precision = ffn->precision};
}

mw_status mw_ffn_add_forward(mw_graph *graph, const mw_ffn *ffn)
{
    mw_linear_spec gate_up = gate_up_of(ffn, "gate_up", ffn->saved);
    gate_up.out = ffn->hidden;
    gate_up.sliced_columns = ffn->slices ? ffn->intermediate_size : 0;
    gate_up.row_logits = ffn->row_logits;
    mw_linear_options options = reading(ffn, ffn->x);
    options.rounds_once = true;
    MW_TRY(mw_ffn_add_adapter(graph, ffn, FFN_GATE_UP_A, ffn->x, &(mw_tensor){0}, &options.update));
    MW_TRY(mw_linear_add(graph, &gate_up, options));
    mw_linear_spec down = {.name = "down",
                           .weight = ffn->weights[FFN_DOWN],
                           .bias = ffn->weights[FFN_DOWN_BIAS],
                           .out = ffn->result,
                           .precision = ffn->precision};
    down.addend = ffn->weights[FFN_DOWN_A] ? ffn->result : 0;
    MW_TRY(mw_ffn_add_adapter(graph, ffn, FFN_DOWN_A, (mw_source){gate_up.out}, &(mw_tensor){0},
                              &down.addend));
    return mw_linear_add(graph, &down, reading(ffn, (mw_source){gate_up.out}));
}

static mw_status add_transposed(mw_graph *graph, const char *name, mw_tensor weight, mw_tensor out,
                                mw_tensor addend, mw_linear_options options)
{
    mw_linear_spec spec = {
        .name = name, .weight = weight, .out = out, .transposed = true, .addend = addend};
    return weight ? mw_linear_add(graph, &spec, options) : MW_OK;
}

/* The gradients of the up outputs, where they have a weight of their own. */
static mw_source ups_of(const mw_ffn *ffn)
{
    return (mw_source){ffn->pre_gradient, .first_column = (int32_t)ffn->intermediate_size};
}

mw_status mw_ffn_add_backward(mw_graph *graph, const mw_ffn *ffn)
{
    const mw_tensor *gradients = ffn->gradients;
    const mw_source pre_gradient = {ffn->pre_gradient};
    mw_condition passes_activation = {{ffn->wants_x, ffn->wants_scores, gradients[FFN_GATE_UP],
                                       gradients[FFN_GATE_UP_BIAS], gradients[FFN_UP],
                                       gradients[FFN_UP_BIAS]}};
    mw_condition needs_activation = passes_activation;
    needs_activation.any[MW_MAX_CONDITIONS - 1] = gradients[FFN_DOWN];
    if (ffn->weights[FFN_GATE_UP_A] || ffn->weights[FFN_DOWN_A])
        passes_activation = needs_activation = (mw_condition){0};
    mw_tensor low = 0;
    mw_tensor low_gradient = 0;

    mw_linear_spec again = gate_up_of(ffn, "recompute gate_up", ffn->pre_gradient);
    mw_linear_options options = reading(ffn, ffn->x);
    options.only_pre_activation = true;
    options.common.output = (mw_alias){ffn->pre_gradient, 0, "pre-activation"};
    options.common.when = needs_activation;
    options.common.when.unless = ffn->saved;
    MW_TRY(mw_ffn_add_adapter(graph, ffn, FFN_GATE_UP_A, ffn->x, &low, &options.update));
    MW_TRY(mw_linear_add(graph, &again, options));

    options = reading(ffn, ffn->dy);
    options.common.output = alias_of(ffn, "hidden gradient");
    options.common.when = passes_activation;
    MW_TRY(add_transposed(graph, "back down", ffn->weights[FFN_DOWN], ffn->hidden, 0, options));
    MW_TRY(mw_ffn_add_adapter_backward(graph, ffn, FFN_DOWN_A, ffn->dy, ffn->hidden,
                                       passes_activation, &low_gradient));

    options.common.input = options.common.output;
    options.common.output = alias_of(ffn, "weighted hidden");
    options.common.when = needs_activation;
    mw_ffn_add_activation_gradient(graph, ffn, options.common, passes_activation);

    options = mw_ffn_options(ffn, ffn->dy, (mw_source){ffn->hidden});
    options.common.input = alias_of(ffn, "weighted hidden");
    MW_TRY(mw_linear_add_gradient(graph, "down gradient", gradients[FFN_DOWN], options));
    MW_TRY(mw_ffn_add_adapter_gradients(graph, ffn, FFN_DOWN_A, (mw_source){ffn->hidden}, ffn->dy,
                                        0, low_gradient));

    options = reading(ffn, pre_gradient);
    options.common.when = (mw_condition){{ffn->wants_x}};
    MW_TRY(
        add_transposed(graph, "back gate_up", ffn->weights[FFN_GATE_UP], ffn->result, 0, options));
    options.common.sources[0] = ups_of(ffn);
    MW_TRY(
        add_transposed(graph, "back up", ffn->weights[FFN_UP], ffn->result, ffn->result, options));
    low_gradient = 0;
    MW_TRY(mw_ffn_add_adapter_backward(graph, ffn, FFN_GATE_UP_A, pre_gradient, ffn->result,
                                       options.common.when, &low_gradient));
    return mw_ffn_add_adapter_gradients(graph, ffn, FFN_GATE_UP_A, ffn->x, pre_gradient, low,
                                        low_gradient);
}

mw_status mw_ffn_add_late_gradients(mw_graph *graph, const mw_ffn *ffn)
{
    const mw_source gates = {ffn->pre_gradient};
    const struct {
        const char *name;
        mw_ffn_part part;
        mw_source outputs, inputs;
    } all[] = {{"gate_up bias gradient", FFN_GATE_UP_BIAS, {0}, gates},
               {"up bias gradient", FFN_UP_BIAS, {0}, ups_of(ffn)},
               {"down bias gradient", FFN_DOWN_BIAS, {ffn->row_weights}, ffn->dy},
               {"gate_up gradient", FFN_GATE_UP, gates, ffn->x},
               {"up gradient", FFN_UP, ups_of(ffn), ffn->x}};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
        mw_linear_options options = mw_ffn_options(ffn, all[i].outputs, all[i].inputs);
        options.common.tiling.background = true;
        if (all[i].part == FFN_GATE_UP)
            options.common.tiling.trailing = 0;
        MW_TRY(mw_linear_add_gradient(graph, all[i].name, ffn->gradients[all[i].part], options));
    }
    return MW_OK;
}
