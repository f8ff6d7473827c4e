/* Copying, adding, multiplying and activating. */
#include "megaweave/stages.h"
#include "ops/activation.h"
#include "ops/rows.h"

enum {
    SECOND = ROWS_OUT + 1
};

typedef struct params {
    mw_rows_params rows;
    mw_elementwise_op op;
    mw_activation activation;
} params;

static mw_row row_of(const mw_view *view, int64_t row)
{
    return (mw_row){mw_view_row(view, row), view->dtype};
}

static mw_status run(const mw_task *task)
{
    const params *p = task->params;
    const mw_kernels *kernels = NULL;
    mw_view views[ROWS_OPERANDS];
    MW_TRY(mw_rows_operands(task, views, &kernels));
    int64_t count = p->rows.columns;
    float *a = task->scratch;
    float *b = a + count;
    float *result = p->op == MW_COPY ? a : b + count;
    mw_gated gated = {.gate = a, .up = views[SECOND].data ? b : a, .step = 1, .count = count};
    mw_blend sum = {.terms = 2, .outputs = 1, .weights = {{1, 1}}};
    for (int64_t row = 0; row < task->piece.rows; row++) {
        if (p->op == MW_ADD) {
            sum.in[0] = row_of(&views[ROWS_IN], row);
            sum.in[1] = row_of(&views[SECOND], row);
            sum.out[0] = row_of(&views[ROWS_OUT], row);
            kernels->blend(&sum, count);
            continue;
        }
        mw_rows_load(kernels, &views[ROWS_IN], row, a);
        mw_rows_load(kernels, &views[SECOND], row, b);
        if (p->op == MW_ACTIVATE)
            kernels->activate(&p->activation, &gated, result);
        else if (p->op == MW_MULTIPLY)
            kernels->times((mw_row){a}, (mw_row){b}, 1, false, count, (mw_row){result});
        mw_rows_store(kernels, result, &views[ROWS_OUT], row);
    }
    return MW_OK;
}

static mw_status add(mw_graph *graph, const mw_elementwise_spec *spec, params *p)
{
    static const mw_task_type type = {sizeof type, "mw.elementwise", run, .cut = mw_rows_cut};
    if ((unsigned)spec->op > MW_ACTIVATE)
        return mw_fail(MW_ERROR_ARGUMENT, "op %d is unknown", (int)spec->op);
    MW_TRY(mw_activation_read(&p->activation));
    bool takes_two = p->op == MW_ACTIVATE ? p->activation.kind != MW_RELU2 : p->op != MW_COPY;
    MW_TRY(mw_node_operand(graph, "a", spec->a, 0, 0, &(mw_tensor_spec){0}));
    if (takes_two)
        MW_TRY(mw_node_operand(graph, "b", spec->b, 0, 0, &(mw_tensor_spec){0}));
    else if (spec->b)
        return mw_fail(MW_ERROR_ARGUMENT, "its op takes no `b`");
    p->rows.by_row = 2 + takes_two;
    return mw_rows_add(graph, spec->name, &type, &p->rows, sizeof *p);
}

mw_tensor mw_graph_elementwise(mw_graph *graph, const mw_elementwise_spec *given)
{
    mw_elementwise_spec spec;
    mw_status status = mw_struct_read("mw_elementwise_spec", given, sizeof spec, &spec);
    params p = {{{spec.a, spec.out, spec.b}}, spec.op, spec.activation};
    if (status == MW_OK)
        status = add(graph, &spec, &p);
    return mw_node_finish(graph, spec.name, status, p.rows.tensors[ROWS_OUT]);
}
