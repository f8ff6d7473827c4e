#include "formats/weight.h"

#include <inttypes.h>

#include "base/error.h"
#include "base/sizes.h"
#include "formats/format.h"

/* One matrix as it is stored. */
typedef struct stored {
    int64_t rows, columns;
} stored;

static stored stored_as(mw_layout layout, mw_weight_shape shape)
{
    return layout == MW_LAYOUT_OUT_IN ? (stored){shape.outputs, shape.inputs}
                                      : (stored){shape.inputs, shape.outputs};
}

static int64_t extent_of(const mw_weight *weight, stored matrix)
{
    return mw_plus(mw_times(matrix.rows - 1, mw_weight_row_stride(weight)), matrix.columns);
}

static mw_status check_format(const mw_weight *weight, bool needs_float)
{
    const mw_format *format = mw_format_find(weight->dtype);
    if (!format || !format->is_weight || (needs_float && !mw_dtype_is_float(weight->dtype)))
        return mw_fail(MW_ERROR_ARGUMENT, "is %s; it must be float32, bfloat16 or float16",
                       mw_dtype_name(weight->dtype));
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
    stored matrix = stored_as(weight->layout, shape);
    int64_t row = out_in ? given.output : given.input;
    if (is_dense || matrix.rows == 1)
        row = matrix.columns;
    weight->strides = (mw_strides){is_dense ? mw_times(matrix.rows, row) : given.expert,
                                   out_in ? row : 1, out_in ? 1 : row};
    return MW_OK;
}

mw_status mw_weight_resolve(mw_weight *weight, mw_weight_shape shape, bool is_gradient)
{
    MW_TRY(check_format(weight, is_gradient));
    MW_TRY(fill_strides(weight, shape));
    stored matrix = stored_as(weight->layout, shape);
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
                        mw_format_find(weight->dtype)->block_bytes;
    return part;
}

mw_view mw_weight_view(const mw_weight *weight, mw_weight_shape shape, bool by_expert)
{
    stored matrix = stored_as(weight->layout, shape);
    void *data = (void *)weight->data;
    if (by_expert)
        return (mw_view){data, weight->dtype, shape.experts, extent_of(weight, matrix),
                         weight->strides.expert};
    return (mw_view){data, weight->dtype, matrix.rows, matrix.columns,
                     mw_weight_row_stride(weight)};
}
