/* The gradient of a weight or a bias: a sum of outer products over a group's rows. */
#include <string.h>

#include "formats/weight.h"
#include "ops/linear/linear.h"

enum {
    OUT,
    OUTPUTS, /* The source along the weight's outputs. */
    INPUTS = OUTPUTS + MW_SOURCE_ACCESSES,
    AFTER = INPUTS + MW_SOURCE_ACCESSES,
    ACCESSES
};

typedef struct params {
    mw_linear_common common;
    int64_t outputs, inputs;
    mw_tensor out;
} params;

static mw_status run(const mw_task *task)
{
    const params *p = task->params;
    const mw_region *piece = &task->piece;
    const mw_kernels *kernels = NULL;
    mw_weight whole = mw_task_weight(task, OUT);
    bool out_in = whole.layout == MW_LAYOUT_OUT_IN;
    mw_outer outer = {.terms = mw_task_region(task, INPUTS).rows,
                      .rows = piece->rows,
                      .columns = piece->columns,
                      .out = (void *)mw_weight_at(&whole, 0, out_in ? piece->row : piece->column,
                                                  out_in ? piece->column : piece->row)
                                 .data,
                      .out_dtype = whole.dtype,
                      .out_stride = mw_weight_row_stride(&whole),
                      .accumulate = mw_task_accumulates(task, OUT)};
    if (!outer.terms) {
        int64_t size = mw_float_size(whole.dtype);
        for (int64_t i = 0; i < outer.rows; i++)
            memset((char *)outer.out + i * outer.out_stride * size, 0,
                   (size_t)(outer.columns * size));
        return MW_OK;
    }
    MW_TRY(mw_kernels_get(&kernels));
    MW_TRY(mw_source_rows(task, p->common.sources[0], OUTPUTS, outer.terms,
                          out_in ? &outer.left : &outer.right));
    MW_TRY(mw_source_rows(task, p->common.sources[1], INPUTS, outer.terms,
                          out_in ? &outer.right : &outer.left));
    outer.left.first += piece->row;
    outer.right.first += piece->column;
    kernels->outer(&outer, task->scratch);
    return MW_OK;
}

/* An expert without rows only has its gradient to clear, unless that is added to. */
static mw_cut cut(const mw_task *group)
{
    const params *p = group->params;
    if (!group->views[p->out].data)
        return (mw_cut){0};
    int64_t terms = mw_task_region(group, INPUTS).rows;
    if (terms < 0 || (!terms && mw_task_accumulates(group, OUT)))
        return (mw_cut){terms, 1};
    bool out_in = mw_task_weight(group, OUT).layout == MW_LAYOUT_OUT_IN;
    return mw_cut_gradient(group, &p->common.tiling, out_in ? p->outputs : p->inputs,
                           out_in ? p->inputs : p->outputs, terms);
}

static void narrow(const mw_task *task, int access, mw_tensor tensor, mw_region *region)
{
    (void)tensor;
    const mw_region *piece = &task->piece;
    if (access != OUT)
        return;
    if (!((const params *)task->params)->common.tiling.bounds) {
        *region = *piece;
        return;
    }
    mw_weight whole = mw_task_weight(task, OUT);
    region->column = piece->row * mw_weight_row_stride(&whole) + piece->column;
    region->columns = (piece->rows - 1) * mw_weight_row_stride(&whole) + piece->columns;
}

static double count_flops(const mw_task *task)
{
    return 2.0 * (double)mw_task_region(task, INPUTS).rows *
           (double)(task->piece.rows * task->piece.columns);
}

mw_status mw_linear_add_gradient(mw_graph *graph, const char *name, mw_tensor out,
                                 mw_linear_options options)
{
    static const mw_task_type type = {sizeof type, "linear.gradient", run,
                                      narrow,      count_flops,       cut};
    const mw_kernels *kernels = NULL;
    const mw_source *sources = options.common.sources;
    mw_tensor_spec spec;
    if (!out)
        return MW_OK;
    MW_TRY(mw_kernels_get(&kernels));
    MW_TRY(mw_node_operand(graph, name, out, 0, 0, &spec));
    if (spec.role != MW_ROLE_GRADIENT || !sources[1].tensor)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "\"%s\" must be of MW_ROLE_GRADIENT, and needs its inputs", spec.name);
    params p = {options.common, spec.rows, spec.columns, out};
    mw_tiling *tiling = &p.common.tiling;
    mw_access accesses[ACCESSES] = {[OUT] = {out, MW_UPDATE}, [AFTER] = mw_whole(options.after)};
    MW_TRY(mw_linear_bounds(graph, mw_source_index(sources[1]), &spec, &tiling->bounds));
    MW_TRY(mw_source_declare(graph, sources[0], p.outputs, options.is_wider, MW_AXIS_WHOLE,
                             accesses + OUTPUTS));
    MW_TRY(mw_source_declare(graph, sources[1], p.inputs, options.is_wider, MW_AXIS_WHOLE,
                             accesses + INPUTS));
    if (!tiling->bounds || tiling->row_work == 0)
        tiling->row_work = (double)p.outputs * (double)p.inputs;
    mw_linear_stage(graph, &type, options.first_expert,
                    (mw_stage_spec){.name = name,
                                    .task_class = p.outputs > 1 ? MW_CLASS_MATRIX : MW_CLASS_VECTOR,
                                    .params = &p,
                                    .params_bytes = sizeof p,
                                    .accesses = accesses,
                                    .access_count = ACCESSES,
                                    .groups = spec.parts,
                                    .scratch_bytes = (int64_t)kernels->scratch_bytes});
    return MW_OK;
}

static mw_status add_gradients(mw_graph *graph, const mw_linear_gradient_spec *spec)
{
    mw_tensor_spec bias = {.rows = 1};
    MW_TRY(mw_node_operand(graph, "dy", spec->dy, 0, MW_EXPECT_FLOAT, &(mw_tensor_spec){0}));
    if (spec->bias)
        MW_TRY(mw_node_operand(graph, "bias", spec->bias, 0, MW_EXPECT_ROW_MAJOR, &bias));
    MW_TRY(mw_check_range("the rows of a bias", bias.rows, 1, 1));
    mw_graph_expect(graph, spec->in, 0, spec->dy);
    MW_TRY(mw_linear_add_gradient(graph, "weight gradient", spec->weight,
                                  (mw_linear_options){.common.sources = {{spec->dy}, {spec->in}}}));
    return mw_linear_add_gradient(graph, "bias gradient", spec->bias,
                                  (mw_linear_options){.common.sources = {{0}, {spec->dy}}});
}

void mw_graph_linear_gradient(mw_graph *graph, const mw_linear_gradient_spec *given)
{
    mw_linear_gradient_spec spec;
    mw_status status = mw_struct_read("mw_linear_gradient_spec", given, sizeof spec, &spec);
    mw_graph_enter(graph, spec.name);
    mw_graph_require(graph, status == MW_OK ? add_gradients(graph, &spec) : status);
    mw_graph_leave(graph);
}
