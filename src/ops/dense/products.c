/* Products of tokens with a weight, the gradients of weights, and the arguments of both. */
#include <string.h>

#include "ops/dense/dense.h"

enum {
    /* A product's tile has about half as many rows as the weight has outputs, within these. With
     * few outputs, the time goes into gathering rows, and those should stay in the cache. */
    MIN_ROWS = 24,
    MAX_ROWS = 192,
    MAX_PACKED_BYTES = 4 << 20,
    /* Raising it gathers the same rows fewer times, and costs scratch. */
    MAX_COLUMNS = 1024
};

enum {
    OUT,
    IN,
    WEIGHT,
    BIAS,
    ADDEND,
    LEFT = IN,
    RIGHT = WEIGHT
};

static mw_rows rows_of(const mw_view *view)
{
    return (mw_rows){.base = view->data, .stride = view->stride, .dtype = view->dtype};
}

/* Scratch holds the kernel's own, the packed rows, and then results that are not final. */
static mw_status run_product(const mw_task *task)
{
    const mw_kernels *kernels = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    mw_view out = mw_task_operand(task, OUT);
    mw_view in = mw_task_operand(task, IN);
    mw_view weight = mw_task_operand(task, WEIGHT);
    mw_view bias = mw_task_operand(task, BIAS);
    mw_view addend = mw_task_operand(task, ADDEND);
    char *packed = (char *)task->scratch + kernels->scratch_bytes;
    float *spare = (float *)(packed + kernels->packed_bytes(in.rows, in.columns));
    bool is_final = out.dtype == MW_FLOAT32 && !addend.data;
    mw_product product = {.rows = out.rows,
                          .k_size = in.columns,
                          .columns = out.columns,
                          .form = *(const mw_form *)mw_dense_constants(task),
                          .weight_dtype = weight.dtype,
                          .weights = weight.data,
                          .weight_stride = weight.stride,
                          .bias = bias.data,
                          .bias_dtype = bias.dtype,
                          .out = is_final ? out.data : spare,
                          .out_stride = is_final ? out.stride : out.columns};
    mw_rows rows = rows_of(&in);
    mw_microkernel_find(kernels, product.weight_dtype, product.form)->pack(&product, &rows, packed);
    mw_microkernel_find(kernels, product.weight_dtype, product.form)
        ->multiply(&product, packed, task->scratch);
    for (int64_t row = 0; row < out.rows && !is_final; row++) {
        float *sum = spare + row * out.columns;
        if (addend.data) {
            const float *terms[] = {mw_view_row(&addend, row), sum};
            sum = spare + out.rows * out.columns;
            kernels->sum_rows(terms, (const float[]){1, 1}, 2, out.columns, sum, MW_FLOAT32);
        }
        kernels->convert(sum, MW_FLOAT32, out.columns, mw_view_row(&out, row), out.dtype);
    }
    return MW_OK;
}

static double count_product(const mw_task *task)
{
    mw_region out = mw_task_region(task, OUT);
    return 2.0 * (double)(out.rows * out.columns) * (double)mw_task_region(task, IN).columns;
}

static mw_status run_gradient(const mw_task *task)
{
    static const float one = 1;
    const mw_kernels *kernels = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    mw_view out = mw_task_operand(task, OUT);
    mw_view left = mw_task_operand(task, LEFT);
    mw_view right = mw_task_operand(task, RIGHT);
    mw_outer outer = {.terms = right.rows,
                      .rows = out.rows,
                      .columns = out.columns,
                      .left = left.data ? rows_of(&left) : (mw_rows){.base = &one},
                      .right = rows_of(&right),
                      .out = out.data,
                      .out_dtype = out.dtype,
                      .out_stride = out.stride,
                      .accumulate = mw_dense_cut_of(task)->accumulate};
    if (outer.terms)
        kernels->outer(&outer, task->scratch);
    for (int64_t row = 0; row < out.rows && !outer.terms && !outer.accumulate; row++)
        memset(mw_view_row(&out, row), 0, (size_t)(out.columns * mw_float_size(out.dtype)));
    return MW_OK;
}

static double count_gradient(const mw_task *task)
{
    mw_region out = mw_task_region(task, OUT);
    return 2.0 * (double)(out.rows * out.columns) * (double)mw_task_region(task, RIGHT).rows;
}

static const mw_task_type product_type = {sizeof(mw_task_type), "dense.product", run_product,
                                          mw_dense_narrow, count_product};
static const mw_task_type gradient_type = {sizeof(mw_task_type), "dense.gradient", run_gradient,
                                           mw_dense_narrow, count_gradient};

/* In a graph that has failed, tensors are none, and any size will do. */
static mw_tensor_spec spec_of(const mw_dense_builder *builder, mw_tensor tensor)
{
    mw_tensor_spec spec = {.size = sizeof spec, .name = "", .rows = 1, .columns = 1};
    if (tensor)
        mw_graph_tensor_spec(builder->graph, tensor, &spec);
    return spec;
}

void mw_dense_add_product(const mw_dense_builder *builder, const char *name,
                          mw_dense_product product)
{
    const mw_kernels *kernels = builder->dense->kernels;
    int64_t columns = spec_of(builder, product.out).columns;
    int64_t k_size = spec_of(builder, product.in).columns;
    int64_t fitting = MAX_PACKED_BYTES / (k_size * (int64_t)sizeof(float));
    int64_t rows = mw_max(MIN_ROWS, mw_min(mw_min(MAX_ROWS, fitting), columns / 2));
    bool is_dot = product.form == MW_FORM_DOT;
    mw_dense_stage stage = {
        .name = name,
        .type = &product_type,
        .task_class = MW_CLASS_MATRIX,
        .extent = {0, columns, k_size, rows, MAX_COLUMNS, .when = product.when},
        .operands = {[OUT] = {product.out, MW_WRITE, DENSE_ROWS, DENSE_COLUMNS},
                     [IN] = {product.in, MW_READ, DENSE_ROWS, DENSE_WHOLE},
                     [WEIGHT] = {product.weight, MW_READ, is_dot ? DENSE_COLUMNS : DENSE_WHOLE,
                                 is_dot ? DENSE_WHOLE : DENSE_COLUMNS},
                     [BIAS] = {product.bias, MW_READ, DENSE_WHOLE, DENSE_COLUMNS},
                     [ADDEND] = {product.addend, MW_READ, DENSE_ROWS, DENSE_COLUMNS}},
        .constants = &product.form,
        .constants_bytes = sizeof product.form,
        .scratch_bytes = (int64_t)(kernels->scratch_bytes + kernels->packed_bytes(rows, k_size)) +
                         (rows + 1) * mw_min(columns, MAX_COLUMNS) * (int64_t)sizeof(float)};
    mw_dense_add(builder, &stage);
}

void mw_dense_add_gradient(const mw_dense_builder *builder, const char *name, mw_tensor out,
                           mw_tensor left, mw_tensor right, unsigned when)
{
    mw_tensor_spec spec = spec_of(builder, out);
    mw_dense_stage stage = {
        .name = name,
        .type = &gradient_type,
        .task_class = spec.rows > 1 ? MW_CLASS_MATRIX : MW_CLASS_VECTOR,
        .extent = {spec.rows, spec.columns, .most_columns = spec.columns, .when = when},
        .operands = {[OUT] = {out, MW_UPDATE, DENSE_ROWS, DENSE_COLUMNS},
                     [LEFT] = {left, MW_READ, DENSE_WHOLE, DENSE_ROWS},
                     [RIGHT] = {right, MW_READ, DENSE_WHOLE, DENSE_COLUMNS},
                     {builder->after, MW_READ, DENSE_WHOLE, DENSE_WHOLE}},
        .scratch_bytes = (int64_t)builder->dense->kernels->scratch_bytes};
    mw_dense_add(builder, &stage);
}

mw_status mw_dense_bind_parameter(const char *name, mw_tensor tensor,
                                  const mw_dense_parameter *given, mw_argument *argument)
{
    *argument = (mw_argument){
        tensor, {.data = (void *)given->data, .dtype = given->dtype, .stride = given->stride}};
    return mw_check_float(name, given->dtype);
}

mw_status mw_dense_bind_gradient(const char *name, mw_tensor tensor, const mw_dense_gradient *given,
                                 unsigned flag, unsigned *accumulating, mw_argument *argument)
{
    if (!tensor || !given->data)
        return mw_fail(MW_ERROR_ARGUMENT, "the gradient of %s is wanted, and %s", name,
                       tensor ? "is null" : "there is no such parameter");
    *argument = (mw_argument){tensor, {.data = given->data, .dtype = given->dtype}};
    *accumulating |= given->accumulate ? flag : 0;
    if (mw_check_float(name, given->dtype) != MW_OK)
        return mw_fail(MW_ERROR_ARGUMENT, "the gradient of %s", mw_last_error());
    return MW_OK;
}
