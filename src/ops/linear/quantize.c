/* Rounding a product's input to 8 bits, once for all its experts and tiles. */
#include <stdio.h>

#include "formats/format.h"
#include "megaweave/adapter.h"
#include "ops/linear/linear.h"

enum {
    /* Fewer rows take a tile less time than waiting for this stage would. */
    MIN_ROWS = 16
};

enum {
    OUT,
    IN,
    WEIGHT
};

typedef struct params {
    mw_tensor in;
} params;

bool mw_linear_is_quantized(const mw_task *task, mw_tensor in, int weight_access)
{
    if (task->views[in].rows < MIN_ROWS)
        return false;
    mw_dtype format = mw_task_weight(task, weight_access).dtype;
    return mw_dtype_is_packed(format) && !mw_format_find(format)->is_e4m3;
}

static mw_status run(const mw_task *task)
{
    const mw_kernels *kernels = NULL;
    const mw_view in = mw_task_operand(task, IN);
    mw_int8_block *out = mw_task_operand(task, OUT).data;
    MW_TRY(mw_kernels_get(&kernels));
    for (int64_t row = 0; row < in.rows; row++, out += mw_int8_blocks(in.columns))
        kernels->packed->quantize(mw_view_row(&in, row), in.dtype, in.columns, out);
    return MW_OK;
}

static mw_cut cut(const mw_task *group)
{
    const mw_tensor in = ((const params *)group->params)->in;
    if (!mw_linear_is_quantized(group, in, WEIGHT))
        return (mw_cut){0};
    return mw_cut_rows(group, group->views[in].rows, group->views[in].columns);
}

static mw_status hide(mw_operand *operand)
{
    operand->use = MW_OPERAND_HIDDEN;
    return MW_OK;
}

mw_tensor mw_linear_add_quantize(mw_graph *graph, const char *name, mw_tensor in, int64_t columns,
                                 mw_tensor weight)
{
    static const mw_task_type type = {sizeof type, "mw.quantize", run, .cut = cut};
    char own[MW_MESSAGE_BYTES];
    snprintf(own, sizeof own, "%s.quantize", name ? name : "");
    mw_tensor_spec spec = mw_like(in, MW_ROLE_SCRATCH, MW_BYTE,
                                  mw_int8_blocks(columns) * (int64_t)sizeof(mw_int8_block));
    spec.parts = 1;
    const mw_tensor out = mw_node_tensor(graph, own, spec);
    const mw_access accesses[] = {[OUT] = mw_by_rows(out, MW_WRITE),
                                  [IN] = {in, MW_READ, MW_ALL, .row_axis = MW_AXIS_ROWS},
                                  [WEIGHT] = mw_whole(weight)};
    mw_graph_require(graph,
                     mw_adapter_register(&(mw_adapter){sizeof(mw_adapter), type.name, hide}));
    mw_node_stage(graph, &type,
                  (mw_stage_spec){.name = own,
                                  .params = &(params){in},
                                  .params_bytes = sizeof(params),
                                  .accesses = accesses,
                                  .access_count = WEIGHT + 1,
                                  .groups = 1,
                                  .cut = true});
    return out;
}
