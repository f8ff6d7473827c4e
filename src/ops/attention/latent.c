/* DeepSeek's latent weight, moved from the keys and values to the queries and results. So every
 * head attends over the same cached latents. A tile is one head of some tokens. */
#include <string.h>

#include "formats/weight.h"
#include "kernels/gemm/gemm.h"
#include "ops/attention/attention.h"

enum {
    OUT,
    IN,
    WEIGHT,
    MAX_ROWS = 128
};

typedef struct params {
    mw_latent latent;
    int64_t in_size, out_size; /* A head's. */
    int64_t is_for_queries;
} params;

static mw_status run(const mw_task *task)
{
    const params *p = task->params;
    const mw_latent *latent = &p->latent;
    const mw_view in = mw_task_operand(task, IN);
    const mw_view out = mw_task_operand(task, OUT);
    const mw_weight weight = mw_task_weight(task, WEIGHT);
    const int64_t head = task->piece.column / p->out_size;
    const int64_t first = head * (latent->plain + latent->value);
    mw_gemm_tile gemm = {.in = {.base = in.data, .stride = in.stride, .first = head * p->in_size},
                         .rows = out.rows,
                         .k_size = p->is_for_queries ? latent->plain : latent->rank,
                         .transposed = p->is_for_queries,
                         .room = task->scratch,
                         .precision = latent->precision,
                         .all_columns = latent->rank,
                         .first_term = p->is_for_queries ? first : 0};
    MW_TRY(mw_kernels_get(&gemm.kernels));
    if (!p->is_for_queries)
        return mw_gemm_multiply(
            &gemm, &weight, NULL,
            (mw_gemm_output){out.data, out.stride, first + latent->plain, latent->value});
    for (int64_t row = 0; row < out.rows; row++)
        memcpy((float *)mw_view_row(&out, row) + latent->rank,
               (const float *)mw_view_row(&in, row) + gemm.in.first + latent->plain,
               (size_t)latent->rotated * sizeof(float));
    return mw_gemm_multiply(&gemm, &weight, NULL,
                            (mw_gemm_output){out.data, out.stride, 0, latent->rank});
}

static mw_cut cut(const mw_task *group)
{
    const mw_region out = mw_task_region(group, OUT);
    return (mw_cut){out.rows, out.columns, MAX_ROWS, ((const params *)group->params)->out_size};
}

static double count_elements(const mw_task *task)
{
    const params *p = task->params;
    return (double)(p->latent.rank * (p->is_for_queries ? p->latent.plain : p->latent.value));
}

static double count_flops(const mw_task *task)
{
    return 2 * (double)task->piece.rows * count_elements(task);
}

static double count_bytes(const mw_task *task)
{
    const mw_weight weight = mw_task_weight(task, WEIGHT);
    return mw_weight_element_bytes(&weight) * count_elements(task);
}

mw_status mw_latent_add(mw_graph *graph, const mw_latent *latent, bool is_for_queries, mw_tensor in,
                        mw_tensor *out)
{
    static const mw_task_type type = {sizeof type, "attention.latent", run, NULL, count_flops,
                                      cut,         count_bytes};
    const char *name = is_for_queries ? "latent queries" : "latent values";
    const mw_kernels *kernels = NULL;
    const params p = {*latent, is_for_queries ? latent->plain + latent->rotated : latent->rank,
                      is_for_queries ? latent->rank + latent->rotated : latent->value,
                      is_for_queries};
    MW_TRY(mw_kernels_get(&kernels));
    *out = 0;
    MW_TRY(mw_node_output(graph, name, in, MW_FLOAT32, latent->heads * p.out_size, out));
    const mw_access accesses[] = {
        [OUT] = {*out, MW_WRITE, .row_axis = MW_AXIS_ROWS, .column_axis = MW_AXIS_COLUMNS},
        [IN] = mw_by_rows(in, MW_READ),
        [WEIGHT] = mw_whole(latent->weight)};
    mw_node_stage(graph, &type,
                  (mw_stage_spec){.name = name,
                                  .task_class = MW_CLASS_MATRIX,
                                  .params = &p,
                                  .params_bytes = sizeof p,
                                  .accesses = accesses,
                                  .access_count = WEIGHT + 1,
                                  .groups = 1,
                                  .scratch_bytes = mw_gemm_room(kernels, MAX_ROWS, p.in_size),
                                  .cut = true});
    return MW_OK;
}
