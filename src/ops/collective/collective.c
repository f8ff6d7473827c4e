/* Putting a tensor to all ranks, and summing what they have put. */
#include "kernels/kernels.h"
#include "megaweave/stages.h"
#include "ops/node.h"

enum {
    OURS,
    ALL_RANKS
};

static mw_status run_put(const mw_task *task)
{
    mw_tensor tensor = *(const mw_tensor *)task->params;
    const mw_view views[] = {mw_task_operand(task, OURS), mw_task_operand(task, ALL_RANKS)};
    const mw_view *in = &views[OURS];
    int64_t batch = in->stride == in->columns ? in->rows : 1;
    size_t bytes = (size_t)(batch * in->columns * mw_float_size(in->dtype));
    for (int turn = 1; turn <= task->ranks; turn++)
        for (int64_t row = 0; row < in->rows; row += batch)
            MW_TRY(mw_task_put(task, tensor,
                               mw_view_row(&views[ALL_RANKS], task->rank * in->rows + row),
                               mw_view_row(in, row), bytes, (task->rank + turn) % task->ranks, 0));
    return MW_OK;
}

static mw_status add_put(mw_graph *graph, const char *name, mw_tensor in, mw_tensor *out)
{
    static const mw_task_type type = {.size = sizeof type, .name = "mw.put", .run = run_put};
    mw_tensor_spec spec;
    MW_TRY(mw_node_operand(graph, "in", in, 0, MW_EXPECT_FLOAT, &spec));
    if (spec.bounds || spec.scattered)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" must be cut into equal parts", spec.name);
    /* With rows and grain both multiplied by the ranks, so is each part. */
    int ranks = mw_graph_ranks(graph);
    *out = mw_graph_tensor(graph, &(mw_tensor_spec){.size = sizeof spec,
                                                    .name = name,
                                                    .dtype = spec.dtype,
                                                    .columns = spec.columns,
                                                    .like = in,
                                                    .factor = ranks,
                                                    .parts = mw_max(1, spec.parts),
                                                    .grain = mw_times(spec.grain, ranks),
                                                    .symmetric = true});
    mw_access accesses[] = {
        [OURS] = {.tensor = in}, [ALL_RANKS] = {.tensor = *out, .mode = MW_SEND}};
    mw_node_stage(graph, &type,
                  (mw_stage_spec){.name = name,
                                  .owner = "part",
                                  .task_class = MW_CLASS_COMMUNICATION,
                                  .params = out,
                                  .params_bytes = sizeof *out,
                                  .accesses = accesses,
                                  .access_count = 2,
                                  .groups = spec.parts});
    return MW_OK;
}

mw_tensor mw_graph_put(mw_graph *graph, const char *name, mw_tensor in)
{
    mw_tensor out = 0;
    mw_status status = add_put(graph, name, in, &out);
    return mw_node_finish(graph, name, status, out);
}

/* Its operands are what this rank put, which gives the stage its cut; the output; and all ranks'.
 */
static mw_status run_reduce(const mw_task *task)
{
    const mw_kernels *kernels = NULL;
    mw_view views[] = {mw_task_operand(task, 0), {0}, mw_task_operand(task, 2)};
    MW_TRY(mw_kernels_get(&kernels));
    MW_TRY(mw_node_piece(task, 1, *(const mw_tensor *)task->params, views[0].rows, &views[1]));
    const mw_view *out = &views[1];
    const mw_view *all = &views[2];
    float *sums = task->scratch;
    float *term = sums + out->columns;
    for (int64_t row = 0; row < out->rows; row++) {
        kernels->convert(mw_view_row(all, row), all->dtype, out->columns, sums, MW_FLOAT32);
        for (int rank = 1; rank < task->ranks; rank++) {
            kernels->convert(mw_view_row(all, rank * out->rows + row), all->dtype, out->columns,
                             term, MW_FLOAT32);
            for (int64_t i = 0; i < out->columns; i++)
                sums[i] += term[i];
        }
        kernels->convert(sums, MW_FLOAT32, out->columns, mw_view_row(out, row), out->dtype);
    }
    return MW_OK;
}

static mw_status add_reduce(mw_graph *graph, const char *name, mw_tensor in, mw_tensor *out)
{
    static const mw_task_type type = {.size = sizeof type, .name = "mw.reduce", .run = run_reduce};
    mw_tensor_spec spec;
    MW_TRY(mw_node_operand(graph, "in", in, 0, MW_EXPECT_FLOAT, &spec));
    if (!spec.symmetric || !spec.like || spec.rows || spec.capacity ||
        spec.factor != mw_graph_ranks(graph))
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" is no result of mw_graph_put", spec.name);
    MW_TRY(mw_node_output(graph, name, spec.like, MW_ANY_DTYPE, spec.columns, out));
    mw_access accesses[] = {
        {.tensor = spec.like}, {.tensor = *out, .mode = MW_WRITE}, {.tensor = in}};
    mw_node_stage(graph, &type,
                  (mw_stage_spec){.name = name,
                                  .owner = "part",
                                  .accesses = accesses,
                                  .params = out,
                                  .params_bytes = sizeof *out,
                                  .access_count = 3,
                                  .groups = spec.parts,
                                  .scratch_bytes = 2 * spec.columns * (int64_t)sizeof(float)});
    return MW_OK;
}

mw_tensor mw_graph_reduce(mw_graph *graph, const char *name, mw_tensor in, mw_tensor out)
{
    mw_status status = add_reduce(graph, name, in, &out);
    return mw_node_finish(graph, name, status, out);
}
