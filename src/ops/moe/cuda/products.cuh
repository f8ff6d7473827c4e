/* The products of an expert's rows with its weights, forward and backward. */
#ifndef MW_OPS_MOE_CUDA_PRODUCTS_CUH
#define MW_OPS_MOE_CUDA_PRODUCTS_CUH

#include "cuda/task.cuh"
#include "cuda/tiles/multiply.cuh"
#include "ops/moe/cuda/jobs.h"
#include "ops/moe/cuda/output.cuh"

namespace mw_moe_cuda
{

/* Whether `data`, and every multiple of `step` elements from there, suits asynchronous copies. */
MW_INLINE bool steps_are_aligned(const void *data, mw_dtype dtype, int64_t step)
{
    return mw_is_aligned(data, mw_tiles::CHUNK_BYTES) &&
           step * mw_float_size(dtype) % mw_tiles::CHUNK_BYTES == 0;
}

MW_INLINE bool rows_are_aligned(const mw_task *task, mw_moe_port port)
{
    const mw_view *view = mw_moe_view(task, port);
    return steps_are_aligned(view->data, view->dtype, view->stride);
}

/* The rows of `port` from `row` and `column` on, which is a multiple of a run. */
MW_INLINE mw_tiles::operand rows_operand(const mw_task *task, mw_moe_port port, int64_t row,
                                         int64_t column, int64_t count, bool is_across)
{
    bool is_aligned = false;
    if (port == MOE_X_ROWS)
        is_aligned = rows_are_aligned(task, MOE_X) && rows_are_aligned(task, MOE_X_IN);
    else if (port == MOE_DY_ROWS)
        is_aligned = rows_are_aligned(task, MOE_DY) && rows_are_aligned(task, MOE_DY_IN);
    else
        is_aligned = rows_are_aligned(task, port);
    return {mw_moe_rows(task, port, row, column), {(int)count, 0}, is_across, is_aligned};
}

MW_INLINE target rows_target(const mw_task *task, mw_moe_port port, int64_t row, int64_t column)
{
    const mw_view *view = mw_moe_view(task, port);
    if (!view->data)
        return {};
    return {(char *)mw_view_row(view, row) + column * mw_float_size(view->dtype), view->stride,
            view->dtype};
}

/* Multiplies the tile's rows with the outputs `out.columns` of the job's weights, from `first` on,
 * and adds their bias. */
MW_INLINE void multiply_rows(const mw_task *task, const mw_moe_tile &tile, int64_t first,
                             output &out)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    const mw_moe_matrix *matrices = mw_moe_settings_of(task)->parameters;
    mw_moe_product ports = mw_moe_product_of(layer->job);
    if (!ports.is_transposed) {
        const mw_view *bias = mw_moe_view(task, (mw_moe_port)(MOE_B1 + (int)ports.weight));
        const mw_moe_matrix *vector = &matrices[MOE_PART_B1 + ports.weight];
        out.addend = {mw_moe_expert_data(bias, vector, task->group, first), 0, bias->dtype};
    }
    const mw_view *weights = mw_moe_view(task, (mw_moe_port)(MOE_W1 + (int)ports.weight));
    const mw_moe_matrix *matrix = &matrices[ports.weight];
    bool is_across = matrix->out_in == ports.is_transposed;
    const void *data = mw_moe_expert_data(weights, matrix, task->group,
                                          is_across ? first : first * matrix->row_stride);
    bool is_aligned = steps_are_aligned(data, weights->dtype, matrix->row_stride) &&
                      steps_are_aligned(data, weights->dtype, is_across ? out.columns.second : 0);
    mw_tiles::multiply(
        {rows_operand(task, ports.in, tile.expert_row + tile.row, 0, tile.rows, false),
         {{NULL, data, matrix->row_stride, 0, weights->dtype}, out.columns, is_across, is_aligned},
         mw_moe_k_size(&layer->shape, (mw_moe_job)layer->job)},
        out);
}

MW_OUTLINE void product(const mw_task *task)
{
    mw_moe_tile tile = mw_moe_tile_of(task);
    output out = {(int)tile.rows, {(int)tile.columns, 0}};
    out.sums = rows_target(task, mw_moe_product_of(mw_moe_layer_of(task)->job).out,
                           tile.expert_row + tile.row, tile.column);
    multiply_rows(task, tile, tile.column, out);
}

MW_OUTLINE void gate_up(const mw_task *task)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    const mw_moe_shape *shape = &layer->shape;
    mw_moe_tile tile = mw_moe_tile_of(task);
    int64_t row = tile.expert_row + tile.row;
    int64_t step = shape->interleaved ? 2 : 1;
    int64_t second = shape->interleaved ? 0 : shape->pre - shape->intermediate;
    output out = {(int)tile.rows, {(int)(step * tile.columns), (int)second}};
    out.sums = rows_target(task, mw_moe_kept_port(task), row, step * tile.column);
    if (!layer->is_backward)
        out.activated = rows_target(task, MOE_HIDDEN, row, tile.column);
    out.activation = shape->activation;
    out.is_interleaved = shape->interleaved;
    multiply_rows(task, tile, step * tile.column, out);
}

} // namespace mw_moe_cuda

#endif
