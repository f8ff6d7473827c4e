/* The products of an expert's rows with its weights, forward and backward. Scratch holds the
 * packed rows, then the kernel's own, and then (g, u) if they are not kept. */
#include "ops/moe/tasks.h"
#include "ops/moe/tiling.h"

enum {
    /* Floats between rows of (g, u) in scratch, so that they fall into different cache sets. */
    ROW_PADDING = 16
};

int64_t mw_moe_product_scratch(const mw_moe_shape *shape, const mw_kernels *kernels, mw_moe_job job)
{
    mw_moe_block block = mw_moe_largest_block(shape, job);
    size_t bytes =
        kernels->scratch_bytes + kernels->packed_bytes(block.rows, mw_moe_k_size(shape, job));
    int64_t pre = job == MOE_JOB_GATE_UP ? block.rows * (2 * block.columns + ROW_PADDING) : 0;
    return (int64_t)bytes + pre * (int64_t)sizeof(float);
}

/* It follows the rows closely, so that the usual tile touches a single huge page. */
static char *kernel_scratch(const mw_task *task, const mw_product *product)
{
    return (char *)task->scratch +
           mw_moe_settings_of(task)->kernels->packed_bytes(product->rows, product->k_size);
}

/* Gathers the tile's rows, and describes their product with all of the expert's weights. */
static mw_product pack(const mw_task *task, const mw_moe_tile *tile)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    const mw_moe_settings *settings = mw_moe_settings_of(task);
    mw_moe_part part = mw_moe_product_of(layer->job).weight;
    const mw_moe_matrix *matrix = &settings->parameters[part];
    const mw_view *weights = mw_moe_view(task, MOE_W1 + part);
    mw_product product = {
        .rows = tile->rows,
        .k_size = mw_moe_k_size(&layer->shape, (mw_moe_job)layer->job),
        .form = matrix->out_in != mw_moe_product_of(layer->job).is_transposed ? MW_FORM_DOT
                                                                              : MW_FORM_BROADCAST,
        .weight_dtype = weights->dtype,
        .weights = mw_moe_expert_data(weights, matrix, task->group, 0),
        .weight_stride = matrix->row_stride,
    };
    if (!mw_moe_product_of(layer->job).is_transposed) {
        const mw_view *bias = mw_moe_view(task, MOE_B1 + part);
        product.bias =
            mw_moe_expert_data(bias, &settings->parameters[MOE_PART_B1 + part], task->group, 0);
        product.bias_dtype = bias->dtype;
    }
    mw_rows rows =
        mw_moe_rows(task, mw_moe_product_of(layer->job).in, tile->expert_row + tile->row, 0);
    mw_microkernel_find(settings->kernels, product.weight_dtype, product.form)
        ->pack(&product, &rows, task->scratch);
    return product;
}

/* Multiplies the packed rows with `columns` outputs of `product`, from `first` on. */
static void multiply(const mw_task *task, mw_product product, int64_t first, int64_t columns,
                     float *out, int64_t out_stride)
{
    int64_t offset = product.form == MW_FORM_DOT ? first * product.weight_stride : first;
    product.weights = (const char *)product.weights + offset * mw_float_size(product.weight_dtype);
    if (product.bias)
        product.bias = (const char *)product.bias + first * mw_float_size(product.bias_dtype);
    product.columns = columns;
    product.out = out;
    product.out_stride = out_stride;
    mw_microkernel_find(mw_moe_settings_of(task)->kernels, product.weight_dtype, product.form)
        ->multiply(&product, task->scratch, kernel_scratch(task, &product));
}

static mw_status run_product(const mw_task *task)
{
    mw_moe_tile tile = mw_moe_tile_of(task);
    const mw_view *out = mw_moe_view(task, mw_moe_product_of(mw_moe_layer_of(task)->job).out);
    float *first = mw_view_row(out, tile.expert_row + tile.row);
    multiply(task, pack(task, &tile), tile.column, tile.columns, first + tile.column, out->stride);
    return MW_OK;
}

static mw_status run_gate_up(const mw_task *task)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    const mw_moe_shape *shape = &layer->shape;
    const mw_kernels *kernels = mw_moe_settings_of(task)->kernels;
    mw_moe_tile tile = mw_moe_tile_of(task);
    int64_t row = tile.expert_row + tile.row;
    mw_product product = pack(task, &tile);

    const mw_view *kept = mw_moe_view(task, mw_moe_kept_port(task));
    char *spare = kernel_scratch(task, &product) + kernels->scratch_bytes;
    int64_t stride = kept->data ? kept->stride : 2 * tile.columns + ROW_PADDING;
    mw_gated pre = kept->data ? mw_moe_gated(shape, mw_view_row(kept, row), shape->intermediate,
                                             tile.column, tile.columns)
                              : mw_moe_gated(shape, (float *)spare, tile.columns, 0, tile.columns);
    if (!pre.gate) {
        multiply(task, product, tile.column, tile.columns, pre.up, stride);
    } else if (pre.step == 2 || tile.columns == shape->intermediate) {
        multiply(task, product, 2 * tile.column, 2 * tile.columns, pre.gate, stride);
    } else {
        multiply(task, product, tile.column, tile.columns, pre.gate, stride);
        multiply(task, product, shape->intermediate + tile.column, tile.columns, pre.up, stride);
    }
    for (int64_t i = 0; i < tile.rows && !layer->is_backward; i++) {
        mw_gated in = {pre.gate ? pre.gate + i * stride : NULL, pre.up + i * stride, pre.step,
                       pre.count};
        float *out = mw_view_row(mw_moe_view(task, MOE_HIDDEN), row + i);
        kernels->activate(&shape->activation, &in, out + tile.column);
    }
    return MW_OK;
}

/* Accesses 0 and 1 of the gate and up product are the two halves of (g, u). */
static void narrow(const mw_task *task, int access, mw_tensor tensor, mw_region *region)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    mw_moe_tile tile = mw_moe_tile_of(task);
    mw_region ours = {tile.expert_row + tile.row, tile.rows, tile.column, tile.columns};
    if (layer->job == MOE_JOB_GATE_UP && access < 2) {
        if (layer->shape.interleaved)
            ours.column += tile.column + access * tile.columns;
        else if (layer->shape.pre != layer->shape.intermediate)
            ours.column += access * layer->shape.intermediate;
    } else if (tensor == layer->tensors[mw_moe_product_of(layer->job).in]) {
        ours.column = 0;
        ours.columns =
            mw_min(region->columns, mw_moe_k_size(&layer->shape, (mw_moe_job)layer->job));
    } else if (tensor != layer->tensors[mw_moe_product_of(layer->job).out]) {
        return;
    }
    *region = ours;
}

static double count_flops(const mw_task *task)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    mw_moe_tile tile = mw_moe_tile_of(task);
    int64_t halves =
        layer->job == MOE_JOB_GATE_UP ? layer->shape.pre / layer->shape.intermediate : 1;
    return 2.0 * (double)(tile.rows * tile.columns * halves) *
           (double)mw_moe_k_size(&layer->shape, (mw_moe_job)layer->job);
}

const mw_task_type mw_moe_task_gate_up = {sizeof(mw_task_type), "moe.gate_up", run_gate_up, narrow,
                                          count_flops};
const mw_task_type mw_moe_task_product = {sizeof(mw_task_type), "moe.product", run_product, narrow,
                                          count_flops};
