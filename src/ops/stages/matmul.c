#include "ops/stages/common.h"

#include "base/structs.h"

enum {
    DEFAULT_TILE_COLUMNS = 256,
    /* Rows that are packed at a time. Raising it reads the weights fewer times, and costs cache. */
    BLOCK_ROWS = 128
};

enum {
    IN,
    OUT,
    WEIGHT,
    BIAS,
    OPERANDS
};

/* Scratch holds the kernel's own, the packed rows, and the sums where `out` cannot take them. */
static mw_status run(const mw_task *task)
{
    const mw_kernels *kernels = NULL;
    mw_view views[OPERANDS];
    MW_TRY(mw_stages_operands(task, OPERANDS, 2, views, &kernels));
    const mw_view *out = &views[OUT];
    if (!views[WEIGHT].data)
        return mw_fail(MW_ERROR_ARGUMENT, "a matrix product lacks its weight");
    bool in_out = *(const int *)task->params;
    int64_t first = mw_task_region(task, OUT).column;
    char *packed = (char *)task->scratch + kernels->scratch_bytes;
    float *sums = (float *)(packed + kernels->packed_bytes(BLOCK_ROWS, views[IN].columns));
    bool is_direct = out->dtype == MW_FLOAT32 && (uintptr_t)out->data % sizeof(float) == 0;
    for (int64_t row = 0; row < out->rows; row += BLOCK_ROWS) {
        mw_product product = {
            .rows = mw_min(BLOCK_ROWS, out->rows - row),
            .k_size = views[IN].columns,
            .columns = out->columns,
            .form = in_out ? MW_FORM_BROADCAST : MW_FORM_DOT,
            .weight_dtype = views[WEIGHT].dtype,
            .weights = mw_view_row(&views[WEIGHT], in_out ? 0 : first),
            .weight_stride = views[WEIGHT].stride,
            .bias = views[BIAS].data,
            .bias_dtype = views[BIAS].dtype,
            .out = is_direct ? mw_view_row(out, row) : sums,
            .out_stride = is_direct ? out->stride : out->columns,
        };
        mw_rows in = {.base = mw_view_row(&views[IN], row),
                      .stride = views[IN].stride,
                      .dtype = views[IN].dtype};
        mw_microkernel_find(kernels, product.weight_dtype, product.form)
            ->pack(&product, &in, packed);
        mw_microkernel_find(kernels, product.weight_dtype, product.form)
            ->multiply(&product, packed, task->scratch);
        for (int64_t i = 0; i < product.rows && !is_direct; i++)
            kernels->convert(sums + i * out->columns, MW_FLOAT32, out->columns,
                             mw_view_row(out, row + i), out->dtype);
    }
    return MW_OK;
}

static double count_flops(const mw_task *task)
{
    mw_region out = mw_task_region(task, OUT);
    return 2.0 * (double)(out.rows * out.columns) * (double)mw_task_region(task, IN).columns;
}

static mw_status add(mw_graph *graph, mw_matmul_spec *spec)
{
    static const mw_task_type type = {
        .size = sizeof type, .name = "mw.matmul", .run = run, .flops = count_flops};
    const mw_kernels *kernels = NULL;
    mw_tensor_spec in;
    mw_tensor_spec weight;
    MW_TRY(mw_kernels_get(&kernels));
    MW_TRY(mw_stages_operand(graph, "weight", spec->weight, 0, &weight));
    if (!weight.rows || spec->tile_columns < 0)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "it needs a weight of fixed rows, and tiles of some width");
    int64_t outputs = spec->in_out ? weight.columns : weight.rows;
    MW_TRY(
        mw_stages_operand(graph, "in", spec->in, spec->in_out ? weight.rows : weight.columns, &in));
    MW_TRY(mw_stages_vector(graph, "bias", spec->bias, outputs));
    int64_t k_size = in.columns;
    if (spec->out == spec->in)
        return mw_fail(MW_ERROR_ARGUMENT, "a product cannot overwrite its input");
    MW_TRY(mw_stages_output(graph, spec->name, spec->in, outputs, &spec->out));
    int64_t width = mw_min(outputs, spec->tile_columns ? spec->tile_columns : DEFAULT_TILE_COLUMNS);
    mw_access accesses[] = {
        [IN] = {.tensor = spec->in},
        [OUT] = {spec->out, MW_WRITE, MW_OWN, width},
        [WEIGHT] = {spec->weight, MW_READ, MW_ALL, spec->in_out ? width : 0},
        [BIAS] = {spec->bias, MW_READ, MW_ALL, width},
    };
    size_t scratch = kernels->scratch_bytes + kernels->packed_bytes(BLOCK_ROWS, k_size);
    return mw_stages_add(graph, &type,
                         (mw_stage_spec){.name = spec->name,
                                         .task_class = MW_CLASS_MATRIX,
                                         .params = &spec->in_out,
                                         .params_bytes = sizeof spec->in_out,
                                         .accesses = accesses,
                                         .access_count = OPERANDS,
                                         .scratch_bytes = mw_plus(
                                             (int64_t)scratch, mw_times(width, BLOCK_ROWS * 4L))});
}

mw_tensor mw_graph_matmul(mw_graph *graph, const mw_matmul_spec *given)
{
    mw_matmul_spec spec;
    mw_status status = mw_struct_read("mw_matmul_spec", given, sizeof spec, &spec);
    if (status == MW_OK)
        status = add(graph, &spec);
    return mw_stages_finish(graph, spec.name, status, spec.out);
}
