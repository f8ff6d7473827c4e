/* One tile of a product: a GEMM, and its epilogue. Scratch holds the GEMM's room, and then the sums
 * that are not final. */
#include "ops/linear/product.h"

#include <math.h>

#include "formats/weight.h"
#include "kernels/gemm/gemm.h"
#include "ops/collective/slices.h"

enum {
    /* Floats between rows of sums in scratch, so that they fall into different cache sets. */
    ROW_PADDING = 16
};

typedef struct operands {
    mw_view out, addend, logits, update;
} operands;

int64_t mw_product_scratch(const mw_kernels *kernels, const mw_product_shape *shape,
                           bool needs_sums)
{
    int64_t row = shape->halves * shape->max_columns + ROW_PADDING;
    return mw_plus(mw_gemm_room(kernels, shape->max_rows, shape->k_size),
                   needs_sums ? (shape->max_rows + 1) * row * (int64_t)sizeof(float) : 0);
}

static bool takes_floats(const mw_view *view)
{
    return view->dtype == MW_FLOAT32 && (uintptr_t)view->data % sizeof(float) == 0;
}

static mw_status multiply(const mw_task *task, mw_gemm_tile *gemm, int access, mw_gemm_output out)
{
    const mw_product_params *p = task->params;
    mw_weight weight = mw_task_weight(task, access);
    mw_weight bias = p->joins_terms ? (mw_weight){0} : mw_task_weight(task, access + 1);
    if (!weight.data)
        return mw_fail(MW_ERROR_ARGUMENT, "a matrix product lacks its weight");
    return mw_gemm_multiply(gemm, &weight, bias.data ? &bias : NULL, out);
}

/* `sums` is where the tile's first row goes. */
static mw_status multiply_all(const mw_task *task, mw_gemm_tile *gemm, mw_gated sums,
                              int64_t stride)
{
    const mw_product_params *p = task->params;
    int64_t first = task->piece.column;
    int64_t count = task->piece.columns;
    if (!sums.gate)
        return multiply(task, gemm, PRODUCT_WEIGHT,
                        (mw_gemm_output){sums.up, stride, first, count});
    if (!p->up_weight && (p->interleaved || count == p->shape.columns))
        return multiply(task, gemm, PRODUCT_WEIGHT,
                        (mw_gemm_output){sums.gate, stride, 2 * first, 2 * count});
    MW_TRY(multiply(task, gemm, PRODUCT_WEIGHT, (mw_gemm_output){sums.gate, stride, first, count}));
    first += p->up_weight ? 0 : p->shape.columns;
    return multiply(task, gemm, p->up_weight ? PRODUCT_UP_WEIGHT : PRODUCT_WEIGHT,
                    (mw_gemm_output){sums.up, stride, first, count});
}

static void add_floats(float *sums, const float *terms, int64_t count)
{
    int64_t i = 0;
    for (; i + 4 <= count; i += 4)
        *(mw_four *)(sums + i) += *(const mw_four *)(terms + i);
    for (; i < count; i++)
        sums[i] += terms[i];
}

/* `terms` is the tile's first, in a row that has all the weight's outputs. */
static void add_terms(const mw_product_params *p, mw_gated sums, int64_t offset, const float *terms)
{
    if (p->joins_terms && sums.gate) {
        for (int64_t i = 0; i < sums.count; i++) {
            sums.gate[offset + i] += terms[2 * i];
            sums.up[offset + i] += terms[2 * i + 1];
        }
        return;
    }
    add_floats((sums.gate ? sums.gate : sums.up) + offset, terms, sums.step * sums.count);
    if (sums.gate && sums.step == 1)
        add_floats(sums.up + offset, terms + p->shape.columns, sums.count);
}

/* What the GEMM has not added. `spare` has room for one row, here and below. */
static void add_late_terms(const mw_task *task, const mw_kernels *kernels, const operands *o,
                           mw_gated sums, int64_t stride, float *spare)
{
    const mw_product_params *p = task->params;
    const mw_weight bias = p->joins_terms ? mw_task_weight(task, PRODUCT_BIAS) : (mw_weight){0};
    const int64_t first = task->piece.column * (p->joins_terms ? 2 : sums.step);
    if (bias.data)
        kernels->convert(mw_weight_at(&bias, 0, 0, first).data, bias.dtype, 2 * sums.count, spare,
                         MW_FLOAT32);
    for (int64_t row = 0; row < task->piece.rows; row++) {
        if (bias.data)
            add_terms(p, sums, row * stride, spare);
        if (o->update.data)
            add_terms(p, sums, row * stride, (const float *)mw_view_row(&o->update, row) + first);
    }
}

static void finish_rows(const mw_task *task, const mw_kernels *kernels, const operands *o,
                        mw_gated sums, int64_t stride, float *spare)
{
    const mw_product_params *p = task->params;
    bool is_plain = p->scale == 1 && !o->logits.data && !o->addend.data;
    mw_blend blend;
    blend.terms = o->addend.data ? 2 : 1;
    blend.outputs = 1;
    blend.weights[0][1] = 1;
    for (int64_t row = 0; row < o->out.rows; row++) {
        void *out = mw_view_row(&o->out, row);
        float *values = sums.up + row * stride;
        if (p->is_activated) {
            mw_gated in = {sums.gate ? sums.gate + row * stride : NULL, values, sums.step,
                           sums.count};
            values = is_plain && takes_floats(&o->out) ? out : spare;
            kernels->activate(&p->activation, &in, values);
        }
        if (is_plain) {
            if ((void *)values != out)
                kernels->convert(values, MW_FLOAT32, sums.count, out, o->out.dtype);
            continue;
        }
        double logit = o->logits.data ? *(const float *)mw_view_row(&o->logits, row) : INFINITY;
        blend.weights[0][0] = (float)(p->scale / (1 + exp(-logit)));
        blend.in[0] = (mw_row){values, MW_FLOAT32};
        if (o->addend.data)
            blend.in[1] = (mw_row){mw_view_row(&o->addend, row), o->addend.dtype};
        blend.out[0] = (mw_row){out, o->out.dtype};
        kernels->blend(&blend, sums.count);
    }
}

static mw_status run(const mw_task *task)
{
    const mw_product_params *p = task->params;
    const int64_t rows = task->piece.rows;
    const int64_t count = task->piece.columns;
    mw_gemm_tile gemm = {.rows = rows,
                         .k_size = p->shape.k_size,
                         .transposed = p->transposed,
                         .room = task->scratch,
                         .precision = p->precision,
                         .all_columns = p->shape.columns * (p->up_weight ? 1 : p->shape.halves)};
    operands o;
    mw_view kept;
    MW_TRY(mw_kernels_get(&gemm.kernels));
    MW_TRY(mw_source_rows(task, p->common.sources[0], PRODUCT_IN, rows, &gemm.in));
    if (p->common.quantized &&
        mw_linear_is_quantized(task, p->common.sources[0].tensor, PRODUCT_WEIGHT)) {
        gemm.in.origin = &task->views[p->common.sources[0].tensor];
        gemm.in.quantized = task->views[p->common.quantized].data;
    }
    MW_TRY(mw_node_piece(task, PRODUCT_OUT, p->out, rows, &o.out));
    MW_TRY(mw_node_piece(task, PRODUCT_GATES, p->pre_activation, rows, &kept));
    MW_TRY(mw_node_piece(task, PRODUCT_ADDEND, p->addend, rows, &o.addend));
    MW_TRY(mw_node_piece(task, PRODUCT_LOGITS, p->row_logits, rows, &o.logits));
    MW_TRY(mw_node_piece(task, PRODUCT_UPDATE, p->update, rows, &o.update));

    /* They follow the packed rows closely, so that a usual tile touches one huge page. */
    float *spare = (float *)((char *)task->scratch + mw_gemm_room(gemm.kernels, rows, gemm.k_size));
    int64_t stride = p->shape.halves * count + ROW_PADDING;
    float *first = spare + stride;
    const mw_view *direct = kept.data ? &kept : NULL;
    if (!p->is_activated && !o.addend.data && takes_floats(&o.out))
        direct = &o.out;
    if (direct) {
        first = direct->data;
        stride = direct->stride;
    }
    mw_gated sums = {NULL, first, 1, count};
    if (p->shape.halves == 2 && p->interleaved)
        sums = (mw_gated){first, first + 1, 2, count};
    else if (p->shape.halves == 2)
        sums = (mw_gated){first, first + (direct ? p->shape.columns : count), 1, count};

    MW_TRY(multiply_all(task, &gemm, sums, stride));
    if (p->joins_terms || p->update)
        add_late_terms(task, gemm.kernels, &o, sums, stride, spare);
    if (o.out.data)
        finish_rows(task, gemm.kernels, &o, sums, stride, spare);
    return p->grains ? mw_slice_send(task, p->out, p->grains, &o.out) : MW_OK;
}

/* Whether the weight's stored rows lie along the product's columns. */
static bool lies_across(const mw_product_params *p, const mw_weight *weight)
{
    return (weight->layout == MW_LAYOUT_OUT_IN) == p->transposed;
}

static mw_cut cut(const mw_task *group)
{
    const mw_product_params *p = group->params;
    const mw_kernels *kernels = NULL;
    const mw_microkernel *kernel = NULL;
    if (!mw_task_has(group, p->out ? p->out : p->pre_activation) ||
        !mw_condition_holds(group, &p->common.when))
        return (mw_cut){0};
    /* If there is no kernel, the first tile says why. */
    mw_weight weight = mw_task_weight(group, PRODUCT_WEIGHT);
    bool has_kernel = mw_kernels_get(&kernels) == MW_OK &&
                      mw_gemm_find(kernels, &weight, p->transposed, p->precision, &kernel) == MW_OK;
    int64_t run_bytes =
        lies_across(p, &weight) ? p->shape.columns * mw_float_size(weight.dtype) : 0;
    return mw_cut_product(group, &p->common.tiling, &p->shape,
                          mw_task_region(group, PRODUCT_IN).rows, run_bytes,
                          has_kernel ? kernel->column_grain : 1);
}

static void narrow(const mw_task *task, int access, mw_tensor tensor, mw_region *region)
{
    const mw_product_params *p = task->params;
    const mw_source *source = &p->common.sources[0];
    if (access == PRODUCT_OUT || access == PRODUCT_ADDEND) {
        region->column += p->first_column;
    } else if (access == PRODUCT_GATES || access == PRODUCT_UPS) {
        int64_t half = access == PRODUCT_UPS && p->shape.halves == 2;
        region->columns = task->piece.columns;
        region->column = p->interleaved ? 2 * task->piece.column + half * region->columns
                                        : task->piece.column + half * p->shape.columns;
    } else if (access == PRODUCT_IN && tensor == source->tensor) {
        region->columns = source->first_column + p->shape.k_size;
    } else if (access == PRODUCT_WEIGHT && !p->common.tiling.bounds && p->shape.halves == 1) {
        mw_weight weight = mw_task_weight(task, access);
        if (lies_across(p, &weight) && !mw_dtype_is_float(weight.dtype))
            return;
        *(lies_across(p, &weight) ? &region->column : &region->row) = task->piece.column;
        *(lies_across(p, &weight) ? &region->columns : &region->rows) = task->piece.columns;
    }
}

static double count_flops(const mw_task *task)
{
    const mw_product_shape *shape = &((const mw_product_params *)task->params)->shape;
    return 2.0 * (double)(task->piece.rows * task->piece.columns * shape->halves) *
           (double)shape->k_size;
}

static double count_bytes(const mw_task *task)
{
    const mw_product_shape *shape = &((const mw_product_params *)task->params)->shape;
    const mw_weight weight = mw_task_weight(task, PRODUCT_WEIGHT);
    return mw_weight_element_bytes(&weight) *
           (double)(task->piece.columns * shape->halves * shape->k_size);
}

const mw_task_type mw_product_task = {
    sizeof(mw_task_type), "linear.product", run, narrow, count_flops, cut, count_bytes};
