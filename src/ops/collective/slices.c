#include "ops/collective/slices.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "kernels/kernels.h"
#include "ops/linear/tiler.h"

int32_t mw_slice_grains(int64_t count, int64_t grain)
{
    return (int32_t)mw_max(1, count / grain);
}

static int64_t first_grain(int64_t grains, int rank, int ranks)
{
    return grains * rank / ranks;
}

mw_slice mw_slice_of(int64_t count, int64_t grain, int rank, int ranks)
{
    if (count < 1 || count > INT32_MAX || grain < 1 || rank < 0 || rank >= ranks)
        return (mw_slice){0};
    const int64_t grains = mw_slice_grains(count, grain);
    const int64_t first = first_grain(grains, rank, ranks);
    const int64_t end = mw_max(first + 1, first_grain(grains, rank + 1, ranks));
    return (mw_slice){first * grain, (end == grains ? count : end * grain) - first * grain};
}

mw_status mw_slice_read(mw_graph *graph, int64_t count, int64_t grain, int64_t own, int64_t *first)
{
    const mw_kernels *kernels = NULL;
    const int rank = mw_graph_rank(graph);
    if (rank < 0)
        return mw_fail(MW_ERROR_ARGUMENT, "a graph with slices needs mw_graph_set_rank");
    const mw_slice slice = mw_slice_of(count, grain, rank, mw_graph_ranks(graph));
    if (slice.count != own)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "the slice of rank %d has %" PRId64 " of %" PRId64 " outputs, not %" PRId64,
                       rank, slice.count, count, own);
    *first = slice.first;
    /* Other kernels could round a router's logits differently, and choose other experts. */
    char term[96];
    MW_TRY(mw_kernels_get(&kernels));
    snprintf(term, sizeof term, "%" PRId64 " %" PRId64 " %s", count, grain, kernels->name);
    mw_graph_term(graph, term);
    return MW_OK;
}

mw_status mw_slice_output(mw_graph *graph, const char *name, mw_tensor like, int64_t columns,
                          mw_tensor *out)
{
    mw_tensor_spec rows;
    if (*out)
        return mw_fail(MW_ERROR_ARGUMENT, "a node with slices makes its own output");
    MW_TRY(mw_node_operand(graph, "in", like, 0, 0, &rows));
    mw_tensor_spec spec = mw_like(like, MW_ROLE_SCRATCH, MW_FLOAT32, columns);
    spec.rows = rows.rows;
    spec.bounds = rows.bounds;
    spec.parts = rows.bounds ? rows.parts : 1;
    spec.symmetric = spec.gathered = true;
    *out = mw_node_tensor(graph, name, spec);
    return MW_OK;
}

/* Several ranks may have one slice. The first of them sends it, and not to the others, whose tiles
 * may hold sums there that are not final. */
mw_status mw_slice_send(const mw_task *task, mw_tensor tensor, int64_t grains, const mw_view *piece)
{
    const int64_t own = first_grain(grains, task->rank, task->ranks);
    if (task->rank && first_grain(grains, task->rank - 1, task->ranks) == own)
        return MW_OK;
    for (int turn = 1; turn < task->ranks; turn++) {
        const int peer = (task->rank + turn) % task->ranks;
        if (first_grain(grains, peer, task->ranks) == own)
            continue;
        for (int64_t row = 0; row < piece->rows; row++)
            MW_TRY(mw_task_put(task, tensor, mw_view_row(piece, row), mw_view_row(piece, row),
                               (size_t)piece->columns * sizeof(float), peer, 0));
    }
    return MW_OK;
}

enum {
    OUT,
    IN
};

/* The columns of the wider operand that the other one has. */
typedef struct params {
    mw_slice columns;
    mw_tensor out;
    int32_t grains; /* 0 unless it gathers. */
} params;

static mw_status run(const mw_task *task)
{
    const params *p = task->params;
    const mw_view out = mw_task_operand(task, OUT);
    const mw_view in = mw_task_operand(task, IN);
    for (int64_t row = 0; row < out.rows; row++)
        memcpy(mw_view_row(&out, row), mw_view_row(&in, row), (size_t)out.columns * sizeof(float));
    return p->grains ? mw_slice_send(task, p->out, p->grains, &out) : MW_OK;
}

static void narrow(const mw_task *task, int access, mw_tensor tensor, mw_region *region)
{
    const params *p = task->params;
    (void)tensor;
    region->column = access == (p->grains ? OUT : IN) ? p->columns.first : 0;
    region->columns = p->columns.count;
}

static mw_cut cut(const mw_task *group)
{
    const params *p = group->params;
    return mw_cut_rows(group, group->views[p->out].rows, p->columns.count);
}

static void add_stage(mw_graph *graph, const char *name, mw_tensor in, const params *p)
{
    static const mw_task_type type = {sizeof type, "mw.columns", run, narrow, .cut = cut};
    const mw_access accesses[] = {
        [OUT] = mw_by_rows(p->out, p->grains ? MW_SEND : MW_WRITE), [IN] = mw_by_rows(in, MW_READ)};
    mw_node_stage(
        graph, &type,
        (mw_stage_spec){.name = name,
                        .task_class = p->grains ? MW_CLASS_COMMUNICATION : MW_CLASS_VECTOR,
                        .params = p,
                        .params_bytes = sizeof *p,
                        .accesses = accesses,
                        .access_count = IN + 1,
                        .groups = 1,
                        .own_regions = true,
                        .cut = true});
}

static mw_status read_input(mw_graph *graph, mw_tensor in, mw_tensor_spec *spec)
{
    MW_TRY(mw_node_operand(graph, "in", in, 0, 0, spec));
    MW_TRY(mw_node_required(graph, in));
    return mw_node_rows(graph, "in", in, 0, MW_FLOAT32, 0);
}

static mw_status add_gather(mw_graph *graph, const char *name, mw_tensor in, int64_t columns,
                            int64_t grain, params *p)
{
    mw_tensor_spec spec;
    MW_TRY(read_input(graph, in, &spec));
    p->columns.count = spec.columns;
    MW_TRY(mw_slice_read(graph, columns, grain, spec.columns, &p->columns.first));
    p->grains = mw_slice_grains(columns, grain);
    MW_TRY(mw_slice_output(graph, name, in, columns, &p->out));
    add_stage(graph, name, in, p);
    return MW_OK;
}

mw_tensor mw_graph_all_gather(mw_graph *graph, const char *name, mw_tensor in, int64_t columns,
                              int64_t grain)
{
    params p = {0};
    mw_status status = add_gather(graph, name, in, columns, grain, &p);
    return mw_node_finish(graph, name, status, p.out);
}

static mw_status add_columns(mw_graph *graph, const char *name, mw_tensor in, params *p)
{
    mw_tensor_spec spec;
    MW_TRY(read_input(graph, in, &spec));
    MW_TRY(mw_check_range("the first column", p->columns.first, 0, spec.columns - 1));
    MW_TRY(mw_check_range("the columns", p->columns.count, 1, spec.columns - p->columns.first));
    MW_TRY(mw_node_output(graph, name, in, MW_FLOAT32, p->columns.count, &p->out));
    add_stage(graph, name, in, p);
    return MW_OK;
}

mw_tensor mw_graph_columns(mw_graph *graph, const char *name, mw_tensor in, const mw_slice *columns)
{
    params p = {columns ? *columns : (mw_slice){0}};
    mw_status status = add_columns(graph, name, in, &p);
    return mw_node_finish(graph, name, status, p.out);
}
