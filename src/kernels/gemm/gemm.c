#include "kernels/gemm/gemm.h"

#include "base/error.h"
#include "base/sizes.h"
#include "formats/weight.h"

int64_t mw_gemm_room(const mw_kernels *kernels, int64_t rows, int64_t k_size)
{
    return mw_plus((int64_t)kernels->packed_bytes(rows, k_size), (int64_t)kernels->scratch_bytes);
}

mw_status mw_gemm_find(const mw_kernels *kernels, const mw_weight *weight, bool transposed,
                       mw_precision precision, const mw_microkernel **found)
{
    mw_form form =
        (weight->layout == MW_LAYOUT_OUT_IN) != transposed ? MW_FORM_DOT : MW_FORM_BROADCAST;
    *found = mw_microkernel_find(kernels, weight->dtype, form, precision);
    if (*found)
        return MW_OK;
    return mw_fail(MW_ERROR_UNSUPPORTED, "the %s kernels cannot multiply with %s in this direction",
                   kernels->name, mw_dtype_name(weight->dtype));
}

/* A transposed product's rows are gradients, which are never rounded. And few rows would read an
 * in-out weight more slowly through the dot products. */
static mw_precision precision_of(const mw_gemm_tile *tile, const mw_weight *weight)
{
    const bool may_round =
        tile->transposed ? tile->in.dtype == MW_BFLOAT16 : weight->layout == MW_LAYOUT_OUT_IN;
    return tile->precision != MW_PRECISION_BFLOAT16 || may_round ? tile->precision
                                                                 : MW_PRECISION_INT8;
}

mw_status mw_gemm_multiply(mw_gemm_tile *tile, const mw_weight *weight, const mw_weight *bias,
                           mw_gemm_output out)
{
    const mw_microkernel *kernel = NULL;
    MW_TRY(
        mw_gemm_find(tile->kernels, weight, tile->transposed, precision_of(tile, weight), &kernel));
    mw_product product = {.rows = tile->rows,
                          .k_size = tile->k_size,
                          .columns = out.columns,
                          .form = kernel->form,
                          .weight_dtype = weight->dtype,
                          .weight_stride = mw_weight_row_stride(weight),
                          .out = out.data,
                          .out_stride = out.stride,
                          .matrix = weight,
                          .matrix_inputs = tile->transposed ? tile->all_columns : tile->k_size,
                          .first_column = out.first,
                          .first_term = tile->first_term};
    if (mw_dtype_is_float(weight->dtype))
        product.weights = tile->transposed
                              ? mw_weight_at(weight, 0, tile->first_term, out.first).data
                              : mw_weight_at(weight, 0, out.first, 0).data;
    if (bias) {
        product.bias = mw_weight_at(bias, 0, 0, out.first).data;
        product.bias_dtype = bias->dtype;
    }
    if (tile->packed_for != kernel)
        kernel->pack(&product, &tile->in, tile->room);
    tile->packed_for = kernel;
    /* The kernel's scratch follows the rows closely, so that a usual tile touches one huge page. */
    kernel->multiply(&product, tile->room,
                     (char *)tile->room + tile->kernels->packed_bytes(tile->rows, tile->k_size));
    return MW_OK;
}
