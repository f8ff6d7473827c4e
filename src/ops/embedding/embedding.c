/* Rows of a table, by their numbers. */
#include <inttypes.h>

#include "formats/format.h"
#include "formats/weight.h"
#include "kernels/kernels.h"
#include "megaweave/decoder.h"
#include "ops/collective/slices.h"
#include "ops/linear/tiler.h"

enum {
    OUT,
    IDS,
    TABLE
};

enum {
    BATCH = 64
};

typedef struct params {
    mw_tensor table;
    mw_tensor gathered; /* The output, if the table is a slice. */
    float scale;
    int64_t rows; /* Of a weight, whose view may not tell. */
    mw_slice own;
} params;

static mw_status look_up(const mw_task *task, const int64_t *ids, const mw_view *out)
{
    const params *p = task->params;
    const mw_kernels *kernels = NULL;
    const mw_weight table = mw_task_weight(task, TABLE);
    MW_TRY(mw_kernels_get(&kernels));
    const bool is_packed = mw_dtype_is_packed(table.dtype);
    if (is_packed)
        kernels->packed->decode(&table, out->columns, ids, out->rows, out->data, task->scratch);
    else if (!mw_dtype_is_float(table.dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "the table is %s", mw_dtype_name(table.dtype));
    for (int64_t row = 0; row < out->rows; row++) {
        float *values = mw_view_row(out, row);
        if (!is_packed)
            kernels->convert(mw_weight_at(&table, 0, ids[row], 0).data, table.dtype, out->columns,
                             values, MW_FLOAT32);
        for (int64_t i = 0; i < out->columns && p->scale != 1; i++)
            values[i] *= p->scale;
    }
    return MW_OK;
}

/* Each run of tokens whose rows this rank has. */
static mw_status look_up_own(const mw_task *task, const int64_t *ids, const mw_view *out)
{
    const params *p = task->params;
    for (int64_t row = 0; row < out->rows;) {
        int64_t local[BATCH];
        mw_view run = {mw_view_row(out, row), out->dtype, 0, out->columns, out->stride};
        for (; row < out->rows && run.rows < BATCH && ids[row] >= p->own.first &&
               ids[row] - p->own.first < p->own.count;
             row++)
            local[run.rows++] = ids[row] - p->own.first;
        row += !run.rows;
        if (run.rows)
            MW_TRY(look_up(task, local, &run));
        MW_TRY(mw_slice_send(task, p->gathered, mw_slice_grains(p->rows, MW_SLICE_GRAIN), &run));
    }
    return MW_OK;
}

static mw_status run(const mw_task *task)
{
    const params *p = task->params;
    const mw_view out = mw_task_operand(task, OUT);
    const int64_t *ids = mw_task_operand(task, IDS).data;
    const int64_t rows = p->rows ? p->rows : task->views[p->table].rows;
    for (int64_t row = 0; row < out.rows; row++)
        if (ids[row] < 0 || ids[row] >= rows)
            return mw_fail(MW_ERROR_ARGUMENT,
                           "token %" PRId64 " has id %" PRId64 "; the table has %" PRId64 " rows",
                           task->piece.row + row, ids[row], rows);
    return (p->gathered ? look_up_own : look_up)(task, ids, &out);
}

static mw_cut cut(const mw_task *group)
{
    const mw_region out = mw_task_region(group, OUT);
    return mw_cut_rows(group, out.rows, out.columns);
}

static mw_status add(mw_graph *graph, const mw_embedding_spec *spec, mw_tensor *out)
{
    static const mw_task_type type = {sizeof type, "mw.embedding", run, .cut = cut};
    const mw_kernels *kernels = NULL;
    mw_tensor_spec table;
    MW_TRY(mw_kernels_get(&kernels));
    MW_TRY(mw_node_required(graph, spec->ids));
    MW_TRY(mw_node_rows(graph, "ids", spec->ids, 0, MW_INT64, 1));
    MW_TRY(mw_node_operand(graph, "table", spec->table, 0, MW_EXPECT_ROW_MAJOR, &table));
    MW_TRY(mw_node_required(graph, spec->table));
    if (table.experts)
        return mw_fail(MW_ERROR_ARGUMENT, "the table cannot have experts");
    params p = {spec->table, 0, spec->scale != 0 ? spec->scale : 1, table.rows, {0, table.rows}};
    if (spec->sliced_rows) {
        p.rows = spec->sliced_rows;
        MW_TRY(mw_slice_read(graph, p.rows, MW_SLICE_GRAIN, table.rows, &p.own.first));
        MW_TRY(mw_slice_output(graph, spec->name, spec->ids, table.columns, &p.gathered));
        *out = p.gathered;
    }
    MW_TRY(mw_node_output(graph, spec->name, spec->ids, MW_FLOAT32, table.columns, out));
    const mw_access accesses[] = {[OUT] = mw_by_rows(*out, p.gathered ? MW_SEND : MW_WRITE),
                                  [IDS] = mw_by_rows(spec->ids, MW_READ),
                                  [TABLE] = mw_whole(spec->table)};
    mw_node_stage(graph, &type,
                  (mw_stage_spec){.name = spec->name,
                                  .params = &p,
                                  .params_bytes = sizeof p,
                                  .accesses = accesses,
                                  .access_count = TABLE + 1,
                                  .groups = 1,
                                  .scratch_bytes = (int64_t)kernels->scratch_bytes,
                                  .cut = true});
    return MW_OK;
}

mw_tensor mw_graph_embedding(mw_graph *graph, const mw_embedding_spec *given)
{
    mw_embedding_spec spec;
    mw_tensor out = 0;
    mw_status status = mw_struct_read("mw_embedding_spec", given, sizeof spec, &spec);
    if (status == MW_OK)
        status = add(graph, &spec, &out);
    return mw_node_finish(graph, spec.name, status, out);
}
