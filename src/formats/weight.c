#include "formats/weight.h"

#include <inttypes.h>

#include "base/error.h"
#include "base/sizes.h"
#include "formats/format.h"

/* One matrix as it is stored, in elements, or in bytes if it is packed. */
typedef struct stored {
    int64_t rows, columns;
} stored;

static stored stored_as(const mw_weight *weight, mw_weight_shape shape)
{
    const mw_format *format = mw_format_find(weight->dtype);
    if (format->group)
        return (stored){shape.outputs, mw_times(shape.inputs / format->block, format->block_bytes)};
    return weight->layout == MW_LAYOUT_OUT_IN ? (stored){shape.outputs, shape.inputs}
                                              : (stored){shape.inputs, shape.outputs};
}

static int64_t extent_of(const mw_weight *weight, stored matrix)
{
    return mw_plus(mw_times(matrix.rows - 1, mw_weight_row_stride(weight)), matrix.columns);
}

static mw_status check_format(const mw_weight *weight, bool needs_float)
{
    const mw_format *format = mw_format_find(weight->dtype);
    if (!format || (!mw_dtype_is_float(weight->dtype) && (needs_float || !format->group)))
        return mw_fail(MW_ERROR_ARGUMENT, "is %s; it must be float32, bfloat16 or float16%s",
                       mw_dtype_name(weight->dtype), needs_float ? "" : ", or a packed format");
    if (!weight->scales.data != !format->has_scales)
        return mw_fail(MW_ERROR_ARGUMENT, "is %s, which %s scales", format->name,
                       format->has_scales ? "needs" : "takes no");
    if ((unsigned)weight->layout > MW_LAYOUT_IN_OUT)
        return mw_fail(MW_ERROR_ARGUMENT, "has layout %d, which is unknown", (int)weight->layout);
    return MW_OK;
}

static mw_status fill_strides(mw_weight *weight, mw_weight_shape shape)
{
    mw_strides given = weight->strides;
    bool is_dense = !given.expert && !given.output && !given.input;
    if (given.output != given.input)
        weight->layout = given.input == 1 ? MW_LAYOUT_OUT_IN : MW_LAYOUT_IN_OUT;
    if (shape.outputs == 1 && (is_dense || given.input == 1))
        weight->layout = MW_LAYOUT_OUT_IN;
    bool out_in = weight->layout == MW_LAYOUT_OUT_IN;
    if (given.expert < 0 || given.output < 0 || given.input < 0 ||
        (!is_dense && (out_in ? given.input : given.output) != 1))
        return mw_fail(MW_ERROR_ARGUMENT,
                       "has strides (%" PRId64 ", %" PRId64 ", %" PRId64
                       "); none may be negative, and one of the last two must be 1",
                       given.expert, given.output, given.input);
    stored matrix = stored_as(weight, shape);
    int64_t row = out_in ? given.output : given.input;
    if (is_dense || matrix.rows == 1)
        row = matrix.columns;
    weight->strides = (mw_strides){is_dense ? mw_times(matrix.rows, row) : given.expert,
                                   out_in ? row : 1, out_in ? 1 : row};
    return MW_OK;
}

static mw_status resolve_scales(mw_scales *scales, const mw_format *format, mw_weight_shape shape)
{
    mw_strides *strides = &scales->strides;
    if (!mw_dtype_is_float(scales->dtype) && scales->dtype != MW_E8M0)
        return mw_fail(MW_ERROR_ARGUMENT, "has scales of %s; they must be floats or e8m0",
                       mw_dtype_name(scales->dtype));
    if (scales->block_outputs < 1 || scales->block_inputs < 1 ||
        (scales->block_inputs % format->group && scales->block_inputs < shape.inputs))
        return mw_fail(MW_ERROR_ARGUMENT,
                       "has a scale for %" PRId64 " outputs and %" PRId64
                       " inputs; those must be a multiple of %d, or all",
                       scales->block_outputs, scales->block_inputs, format->group);
    int64_t rows = mw_divide_up(shape.outputs, scales->block_outputs);
    int64_t columns = mw_divide_up(shape.inputs, scales->block_inputs);
    if (!strides->expert && !strides->output && !strides->input)
        *strides = (mw_strides){mw_times(rows, columns), columns, 1};
    if (strides->expert < 0 || strides->output < 0 || strides->input != 1 ||
        mw_times(mw_plus(mw_times(strides->expert, shape.experts), mw_times(strides->output, rows)),
                 8) == MW_TOO_LARGE)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "has scales with strides (%" PRId64 ", %" PRId64 ", %" PRId64
                       "); none may be negative or overflow, and the last must be 1",
                       strides->expert, strides->output, strides->input);
    return MW_OK;
}

static mw_status resolve_packed(mw_weight *weight, mw_weight_shape shape)
{
    const mw_format *format = mw_format_find(weight->dtype);
    if (weight->layout != MW_LAYOUT_OUT_IN)
        return mw_fail(MW_ERROR_ARGUMENT, "is %s, which must be laid out [outputs, inputs]",
                       format->name);
    if (shape.inputs % format->block)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "has rows of %" PRId64 ", which are not whole %s blocks of %" PRId64,
                       shape.inputs, format->name, format->block);
    if (weight->strides.output < stored_as(weight, shape).columns)
        return mw_fail(MW_ERROR_ARGUMENT, "has rows of %" PRId64 " bytes, and a stride of %" PRId64,
                       stored_as(weight, shape).columns, weight->strides.output);
    return format->has_scales ? resolve_scales(&weight->scales, format, shape) : MW_OK;
}

mw_status mw_weight_resolve(mw_weight *weight, mw_weight_shape shape, bool is_gradient)
{
    MW_TRY(check_format(weight, is_gradient));
    MW_TRY(fill_strides(weight, shape));
    if (mw_dtype_is_packed(weight->dtype))
        MW_TRY(resolve_packed(weight, shape));
    stored matrix = stored_as(weight, shape);
    int64_t extent = extent_of(weight, matrix);
    if (mw_times(mw_times(mw_max(extent, weight->strides.expert), shape.experts), 8) ==
        MW_TOO_LARGE)
        return mw_fail(MW_ERROR_ARGUMENT, "has a size that overflows 64 bits");
    if (is_gradient && (mw_weight_row_stride(weight) < matrix.columns ||
                        (shape.experts > 1 && weight->strides.expert < extent)))
        return mw_fail(MW_ERROR_ARGUMENT, "has strides by which its rows or experts overlap");
    return MW_OK;
}

mw_weight mw_weight_at(const mw_weight *weight, int64_t expert, int64_t output, int64_t input)
{
    mw_weight part = *weight;
    const mw_strides *strides = &weight->strides;
    if (weight->data)
        part.data = (const char *)weight->data +
                    (expert * strides->expert + output * strides->output + input * strides->input) *
                        mw_max(1, mw_float_size(weight->dtype));
    if (weight->scales.data)
        part.scales.data =
            (const char *)weight->scales.data +
            expert * weight->scales.strides.expert * (int64_t)mw_dtype_size(weight->scales.dtype);
    return part;
}

double mw_weight_element_bytes(const mw_weight *weight)
{
    const mw_format *format = mw_format_find(weight->dtype);
    const mw_scales *scales = &weight->scales;
    double own = format ? (double)format->block_bytes / (double)format->block : 0;
    if (scales->data)
        own += (double)mw_dtype_size(scales->dtype) / (double)scales->block_outputs /
               (double)scales->block_inputs;
    return own;
}

mw_view mw_weight_view(const mw_weight *weight, mw_weight_shape shape, bool by_expert)
{
    stored matrix = stored_as(weight, shape);
    void *data = (void *)weight->data;
    mw_dtype dtype = mw_dtype_is_packed(weight->dtype) ? MW_BYTE : weight->dtype;
    if (by_expert)
        return (mw_view){data, dtype, shape.experts, extent_of(weight, matrix),
                         weight->strides.expert};
    return (mw_view){data, dtype, matrix.rows, matrix.columns, mw_weight_row_stride(weight)};
}
