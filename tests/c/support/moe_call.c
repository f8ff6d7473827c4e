#include "support/moe_call.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "support/check.h"

mw_moe_options moe_case_options(const moe_case *spec)
{
    return (mw_moe_options){.size = sizeof(mw_moe_options),
                            .name = spec->name,
                            .hidden_size = spec->hidden,
                            .intermediate_size = spec->intermediate,
                            .experts = spec->experts,
                            .top_k = spec->top_k,
                            .activation = spec->activation,
                            .interleaved = spec->interleaved};
}

/* The input that has the same shape as `port`. */
static int input_of(int port)
{
    return port >= MOE_D_X ? port - MOE_D_X : port;
}

static bool is_matrix(int port)
{
    return input_of(port) == MOE_GATE_UP || input_of(port) == MOE_DOWN;
}

static void place(moe_call *call, int port, int64_t first, int64_t count)
{
    const moe_case *spec = &call->problem->spec;
    const moe_values *values = &call->problem->ports[port];
    tensor *share = &call->ports[port];
    *share = (tensor){.dtype = values->dtype,
                      .shape = {count, values->shape[1], values->shape[2]},
                      .offset = spec->misalign,
                      .mapped = spec->mapped};
    bool strided = values->by_expert || port == MOE_X;
    int64_t padding = strided ? spec->padding : 0;
    int inner = is_matrix(port) && (spec->layout == MW_LAYOUT_IN_OUT) != spec->transposed ? 1 : 2;
    share->strides[inner] = 1;
    share->strides[3 - inner] = share->shape[inner] + padding;
    share->strides[0] = share->strides[3 - inner] * share->shape[3 - inner] + padding;
    share->strides[0] += strided ? spec->spread : 0;
    tensor_allocate(share);
    call->values[port] = values->data + first * values->shape[1] * values->shape[2];
    for (int64_t i = 0; port < MOE_Y && i < tensor_count(share); i++)
        tensor_set(share, i, call->values[port][i]);
}

static mw_moe_strides strides_of(const moe_call *call, int port)
{
    const moe_case *spec = &call->problem->spec;
    const int64_t *strides = call->ports[port].strides;
    if (!spec->padding && !spec->spread && !spec->transposed)
        return (mw_moe_strides){0};
    return is_matrix(port) ? (mw_moe_strides){strides[0], strides[1], strides[2]}
                           : (mw_moe_strides){.expert = strides[0], .output = 1};
}

static mw_moe_parameter parameter(const moe_call *call, int port)
{
    const tensor *share = &call->ports[port];
    return (mw_moe_parameter){share->data, share->dtype, strides_of(call, port)};
}

static mw_moe_gradient gradient(const moe_call *call, int port)
{
    const tensor *share = &call->ports[port];
    return (mw_moe_gradient){share->data, share->dtype, false, strides_of(call, port)};
}

moe_call moe_call_create(const moe_problem *problem, mw_workspace *workspace, int rank)
{
    const moe_case *spec = &problem->spec;
    moe_call call = {
        .problem = problem,
        .workspace = workspace,
        .launch = {.size = sizeof call.launch, .workers = getenv("MW_TEST_ALL_WORKERS") ? 0 : 2}};
    int64_t first_token = 0;
    for (int before = 0; before < rank; before++)
        first_token += spec->tokens[before];
    int64_t first_expert = rank * spec->experts / spec->ranks;
    int64_t experts = (rank + 1) * spec->experts / spec->ranks - first_expert;
    for (int port = 0; port < MOE_PORTS; port++)
        if (problem->ports[port].by_expert)
            place(&call, port, first_expert, experts);
        else
            place(&call, port, first_token, spec->tokens[rank]);

    call.inputs = (mw_moe_inputs){
        .size = sizeof call.inputs,
        .tokens = spec->tokens[rank],
        .x = call.ports[MOE_X].data,
        .x_stride = spec->padding || spec->spread ? call.ports[MOE_X].strides[0] : 0,
        .ids = call.ports[MOE_IDS].data,
        .routing_weights = call.ports[MOE_ROUTING].data,
        .dtype = spec->dtype,
        .ids_dtype = call.ports[MOE_IDS].dtype,
        .routing_dtype = spec->routing_dtype,
        .layout = spec->layout,
        .gate_up = parameter(&call, MOE_GATE_UP),
        .down = parameter(&call, MOE_DOWN),
        .gate_up_bias = parameter(&call, MOE_GATE_UP_BIAS),
        .down_bias = parameter(&call, MOE_DOWN_BIAS),
    };
    call.gradients = (mw_moe_gradients){
        .size = sizeof call.gradients,
        .wanted = 2 * (spec->biased ? MW_MOE_WANT_DOWN_BIAS : MW_MOE_WANT_DOWN) - 1,
        .x = call.ports[MOE_D_X].data,
        .routing_weights = call.ports[MOE_D_ROUTING].data,
        .gate_up = gradient(&call, MOE_D_GATE_UP),
        .down = gradient(&call, MOE_D_DOWN),
        .gate_up_bias = gradient(&call, MOE_D_GATE_UP_BIAS),
        .down_bias = gradient(&call, MOE_D_DOWN_BIAS),
    };
    mw_moe_options options = moe_case_options(spec);
    assert_ok(mw_moe_create(workspace, &options, &call.moe));
    return call;
}

void moe_call_free(moe_call *call)
{
    mw_moe_saved_release(call->saved);
    mw_moe_destroy(call->moe);
    for (int port = 0; port < MOE_PORTS; port++)
        tensor_free(&call->ports[port]);
}

mw_status moe_call_forward(moe_call *call)
{
    mw_moe_saved_release(call->saved);
    call->saved = NULL;
    mw_status status = mw_moe_forward(call->moe, &call->inputs, &call->launch,
                                      call->ports[MOE_Y].data, &call->saved);
    return back_end_finish(call->workspace, status);
}

mw_status moe_call_backward(moe_call *call)
{
    mw_status status = mw_moe_backward(call->moe, &call->inputs, call->saved,
                                       call->ports[MOE_DY].data, &call->launch, &call->gradients);
    return back_end_finish(call->workspace, status);
}

static double promised_error(mw_dtype dtype)
{
    return dtype == MW_FLOAT32 ? 1e-5 : dtype == MW_FLOAT16 ? 2e-3 : 1e-2;
}

void moe_check_port(const moe_call *call, int port)
{
    const moe_case *spec = &call->problem->spec;
    const tensor *result = &call->ports[port];
    const char *kind = port >= MOE_D_X ? "the gradient of " : "";
    const char *name = call->problem->ports[port].name;
    double error = 0;
    double norm = 0;
    for (int64_t i = 0; i < tensor_count(result); i++) {
        double got = tensor_get(result, i);
        double wanted = call->values[port][i];
        bool other_zero = call->problem->exact && !signbit(got) != !signbit(wanted);
        if (other_zero || (got != wanted && (call->problem->exact || wanted == 0)))
            fail_msg("%s: element %" PRId64 " of %s%s is %a, not %a", spec->name, i, kind, name,
                     got, wanted);
        error += (got - wanted) * (got - wanted);
        norm += wanted * wanted;
    }
    double allowed = fmax(promised_error(spec->dtype), promised_error(result->dtype));
    if (!(sqrt(error) <= allowed * sqrt(norm)))
        fail_msg("%s: %s%s errs by %g, over %g", spec->name, kind, name, sqrt(error / norm),
                 allowed);
}

void moe_check_forward(moe_call *call)
{
    tensor_poison(&call->ports[MOE_Y]);
    assert_ok(moe_call_forward(call));
    moe_check_port(call, MOE_Y);
}

void moe_check_backward(moe_call *call)
{
    for (int port = MOE_D_X; port < MOE_PORTS; port++)
        tensor_poison(&call->ports[port]);
    assert_ok(moe_call_backward(call));
    for (int port = MOE_D_X; port < MOE_PORTS; port++)
        if (call->gradients.wanted >> input_of(port) & 1)
            moe_check_port(call, port);
        else
            assert_true(tensor_is_poison(&call->ports[port]));
}

void moe_check_passes(moe_call *call)
{
    moe_check_forward(call);
    moe_check_backward(call);
}

void moe_poison_outputs(const moe_call *call)
{
    for (int port = MOE_Y; port < MOE_PORTS; port++)
        tensor_poison(&call->ports[port]);
}

void moe_check_untouched(const moe_call *call)
{
    for (int port = 0; port < MOE_Y; port++)
        for (int64_t i = 0; i < tensor_count(&call->ports[port]); i++) {
            double got = tensor_get(&call->ports[port], i);
            assert_true(isnan(got) ? isnan(call->values[port][i]) : got == call->values[port][i]);
        }
    for (int port = MOE_Y; port < MOE_PORTS; port++)
        if (!tensor_is_poison(&call->ports[port]))
            fail_msg("a refused call wrote port %d, %s", port, call->problem->ports[port].name);
}

void moe_keep_outputs(const moe_call *call)
{
    for (int port = MOE_Y; port < MOE_PORTS; port++)
        for (int64_t i = 0; i < tensor_count(&call->ports[port]); i++)
            call->values[port][i] = tensor_get(&call->ports[port], i);
}
