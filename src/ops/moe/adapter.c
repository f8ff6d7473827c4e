/* What the layer's tensors hold, for the dumper. */
#include <string.h>

#include "megaweave/adapter.h"
#include "ops/moe/cuda/jobs.h"
#include "ops/moe/node.h"

static bool runs(const mw_operand *operand, const char *task)
{
    return strcmp(operand->task, task) == 0;
}

/* Where two ports share a tensor, this is the first. */
static mw_moe_port port_of(const mw_moe_layer *layer, mw_tensor tensor)
{
    for (int port = MOE_SETTINGS; port < MOE_PORTS; port++)
        if (layer->tensors[port] == tensor)
            return (mw_moe_port)port;
    return MOE_NONE;
}

/* A GPU's backward pass keeps three things in turn in one tensor. */
static void bind_hidden(const mw_moe_layer *layer, mw_operand *operand)
{
    bool is_weighted = runs(operand, "moe.parameter_gradient") ||
                       (runs(operand, "moe.back_activation") && operand->is_output);
    if (is_weighted || layer->job == MOE_JOB_BACK_DOWN || layer->job == MOE_JOB_BACK_ACTIVATION) {
        operand->name = is_weighted ? "weighted hidden" : "hidden gradient";
        operand->columns = layer->shape.intermediate;
    }
}

/* An expert finds its tokens through addresses, at home or among what has arrived. */
static void bind_tokens(const mw_moe_layer *layer, mw_moe_port port, mw_operand *operand)
{
    operand->use = operand->is_output ? MW_OPERAND_HIDDEN : MW_OPERAND_VALUES;
    operand->points_to = layer->tensors[port == MOE_X_ROWS ? MOE_X : MOE_DY];
}

static mw_status bind(mw_operand *operand)
{
    const mw_moe_layer *layer = operand->params;
    mw_moe_port port = port_of(layer, operand->tensor);
    bool sends = runs(operand, "moe.send_tokens");
    switch (port) {
    case MOE_X:
    case MOE_DY:
        operand->use = sends ? MW_OPERAND_VALUES : MW_OPERAND_HIDDEN;
        break;
    case MOE_X_ROWS:
    case MOE_DY_ROWS:
        bind_tokens(layer, port, operand);
        break;
    case MOE_IDS:
        operand->use = MW_OPERAND_VALUES;
        break;
    case MOE_SAVED:
        operand->materialize = operand->is_output;
        break;
    case MOE_PRE_GRADIENT:
    case MOE_RECOMPUTED:
        if (runs(operand, "moe.gate_up"))
            operand->name = "pre-activation";
        break;
    case MOE_POSITIONS:
        /* In a large call, later stages write them. */
        if (layer->is_on_gpu && operand->is_output)
            operand->use = MW_OPERAND_HIDDEN;
        break;
    case MOE_ROW_WEIGHTS:
        /* On a GPU a later stage writes them. The stages that read them show them. */
        if (operand->is_output)
            operand->use = MW_OPERAND_HIDDEN;
        break;
    case MOE_BOUNDS:
        break;
    case MOE_HIDDEN:
        if (layer->is_backward && layer->is_on_gpu)
            bind_hidden(layer, operand);
        break;
    default:
        /* The tables, most of which are only partly filled. */
        if (port > MOE_SAVED && port < MOE_X_ROWS)
            operand->use = MW_OPERAND_HIDDEN;
    }
    if (runs(operand, "moe.sort") || runs(operand, "moe.list_rows"))
        operand->use = MW_OPERAND_HIDDEN;
    /* These stages declare results and scores, whichever of them the caller wants computed. */
    if (layer->is_backward && port >= MOE_HIDDEN &&
        (runs(operand, "moe.combine") || runs(operand, "moe.return")))
        operand->use = MW_OPERAND_AUXILIARY;
    return MW_OK;
}

mw_status mw_moe_register_adapter(void)
{
    return mw_adapter_register(&(mw_adapter){sizeof(mw_adapter), "moe.", bind});
}
