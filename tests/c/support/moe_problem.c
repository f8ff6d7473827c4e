#include "support/moe_problem.h"

#include <math.h>

#include "support/random.h"
#include "support/tensor.h"

static int64_t or_else(int64_t value, int64_t otherwise)
{
    return value ? value : otherwise;
}

moe_case moe_case_complete(moe_case spec)
{
    spec.name = spec.name ? spec.name : "layer";
    spec.hidden = or_else(spec.hidden, 37);
    spec.intermediate = or_else(spec.intermediate, 21);
    spec.experts = or_else(spec.experts, 5);
    spec.top_k = or_else(spec.top_k, 3);
    if (!spec.ranks) {
        spec.ranks = 1;
        spec.tokens[0] = or_else(spec.tokens[0], 29);
    }
    spec.scale = spec.scale > 0 ? spec.scale : 1;
    spec.mapped |= spec.spread > 0;
    return spec;
}

static int64_t count_of(const moe_values *values)
{
    return values->shape[0] * values->shape[1] * values->shape[2];
}

static void describe(moe_problem *problem)
{
    const moe_case *spec = &problem->spec;
    int64_t tokens = 0;
    for (int rank = 0; rank < spec->ranks; rank++)
        tokens += spec->tokens[rank];
    int64_t experts = spec->experts;
    int64_t hidden = spec->hidden;
    int64_t wide = spec->intermediate * (spec->activation.kind == MW_RELU2 ? 1 : 2);
    int64_t biases = spec->biased ? 1 : 0;
    const moe_values ports[] = {
        {"x", false, spec->dtype, {tokens, 1, hidden}, NULL},
        {"routing_weights", false, spec->routing_dtype, {tokens, 1, spec->top_k}, NULL},
        {"gate_up", true, spec->weight_dtype, {experts, wide, hidden}, NULL},
        {"down", true, spec->weight_dtype, {experts, hidden, spec->intermediate}, NULL},
        {"gate_up_bias", true, spec->bias_dtype, {experts, biases, wide}, NULL},
        {"down_bias", true, spec->bias_dtype, {experts, biases, hidden}, NULL},
        {"ids", false, spec->wide_ids ? MW_INT64 : MW_INT32, {tokens, 1, spec->top_k}, NULL},
        {"dy", false, spec->dtype, {tokens, 1, hidden}, NULL},
        {"y", false, spec->dtype, {tokens, 1, hidden}, NULL},
    };
    for (int port = 0; port < MOE_PORTS; port++) {
        moe_values *values = &problem->ports[port];
        *values = ports[port < MOE_D_X ? port : port - MOE_D_X];
        if (port >= MOE_D_GATE_UP)
            values->dtype = spec->gradient_dtype;
        values->data = shared_allocate((size_t)count_of(values) * sizeof(double));
    }
}

static double draw(const moe_case *spec, int port, uint64_t *state)
{
    double unit = random_unit(state);
    switch (port) {
    case MOE_X:
        return spec->on_grid ? round(unit / 2) : unit * spec->scale;
    case MOE_ROUTING:
        return 0.5 + unit / 2;
    case MOE_GATE_UP:
        return spec->on_grid ? round(unit / 2) : unit / sqrt((double)spec->hidden);
    case MOE_DOWN:
        return unit / sqrt((double)spec->intermediate);
    case MOE_GATE_UP_BIAS:
        return spec->on_grid ? round(unit / 2) * 0x1p-12 : unit / 2;
    default:
        return unit;
    }
}

static void route(const moe_problem *problem, uint64_t *state)
{
    const moe_case *spec = &problem->spec;
    for (int64_t i = 0; i < count_of(&problem->ports[MOE_IDS]); i++) {
        int64_t id = random_below(state, 8) ? random_below(state, spec->experts) : -1;
        if (spec->route)
            id = spec->route(spec, i / spec->top_k, i % spec->top_k);
        problem->ports[MOE_IDS].data[i] = (double)id;
        /* A masked slot adds nothing, whatever its weight. */
        if (id < 0)
            problem->ports[MOE_ROUTING].data[i] = i % 2 ? NAN : INFINITY;
    }
}

moe_problem moe_problem_create(moe_case spec)
{
    moe_problem problem = {.spec = moe_case_complete(spec)};
    describe(&problem);
    uint64_t state = spec.seed + 1;
    for (int port = 0; port < MOE_Y; port++) {
        const moe_values *values = &problem.ports[port];
        for (int64_t i = 0; port != MOE_IDS && i < count_of(values); i++)
            values->data[i] = dtype_round(values->dtype, draw(&problem.spec, port, &state));
    }
    route(&problem, &state);
    moe_reference(&problem);
    return problem;
}

void moe_problem_free(const moe_problem *problem)
{
    for (int port = 0; port < MOE_PORTS; port++)
        shared_free(problem->ports[port].data,
                    (size_t)count_of(&problem->ports[port]) * sizeof(double));
}
