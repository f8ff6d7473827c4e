/* The kernels for packed weights. Python's tests hold the decoded values to other programs'. */
#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "cases.h"
#include "formats/format.h"
#include "formats/table.h"
#include "formats/weight.h"
#include "kernels/sets.h"
#include "values.h"

#define LIST(dtype, ...) dtype,
static const mw_dtype formats[] = {MW_PACKED_FORMATS(LIST)};

enum {
    FORMATS = sizeof formats / sizeof *formats
};

typedef struct matrix {
    mw_weight weight;
    int64_t outputs, inputs;
    float *values;
} matrix;

static uint8_t *draw_bytes(int64_t count)
{
    uint8_t *bytes = (uint8_t *)guarded(mw_divide_up(count, 2), MW_FLOAT16) + count % 2;
    for (int64_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)draw(0, 255);
    return bytes;
}

static mw_scales draw_scales(const mw_format *format, int64_t outputs, int64_t inputs)
{
    mw_scales scales = {NULL, draw(0, 3) ? draw_dtype() : MW_E8M0, draw(0, 1) ? 1 : draw(2, 40),
                        draw(0, 3) ? format->group * (draw(0, 1) ? 1 : draw(2, 5)) : inputs};
    int64_t count =
        mw_divide_up(outputs, scales.block_outputs) * mw_divide_up(inputs, scales.block_inputs);
    uint8_t *bytes = scales.dtype == MW_E8M0 ? draw_bytes(count) : NULL;
    for (int64_t i = 0; bytes && i < count; i++)
        bytes[i] = (uint8_t)draw(120, 130);
    scales.data = bytes ? bytes : draw_matrix(1, count, 0, scales.dtype);
    return scales;
}

static float *decode(const mw_packed_kernels *packed, const matrix *m)
{
    float *values = guarded_room((size_t)mw_round_up(m->outputs * m->inputs * 4, MW_CACHE_LINE));
    packed->decode(&m->weight, m->inputs, NULL, m->outputs, values,
                   guarded_room(packed->scratch_bytes));
    return values;
}

/* With `is_tame`, blocks whose values are huge or no numbers are cleared. */
static matrix draw_packed(mw_dtype dtype, bool is_tame)
{
    const mw_format *format = mw_format_find(dtype);
    matrix m = {.outputs = draw_size(50),
                .inputs = format->block * draw(1, (draw(0, 1) ? 1100 : 300) / format->block)};
    const int64_t blocks = m.outputs * m.inputs / format->block;
    uint8_t *bytes = draw_bytes(blocks * format->block_bytes);
    m.weight = (mw_weight){bytes, dtype};
    if (format->has_scales)
        m.weight.scales = draw_scales(format, m.outputs, m.inputs);
    CHECK(mw_weight_resolve(&m.weight, (mw_weight_shape){1, m.outputs, m.inputs}, false) == MW_OK,
          "%s", mw_last_error());
    m.values = decode(&mw_packed_generic, &m);
    for (int64_t block = 0; block < blocks && is_tame; block++) {
        bool is_wild = false;
        for (int64_t i = 0; i < format->block; i++)
            is_wild |= !(fabsf(m.values[block * format->block + i]) < 1e9F);
        if (is_wild)
            memset(bytes + block * format->block_bytes, 0, (size_t)format->block_bytes);
    }
    if (is_tame)
        m.values = decode(&mw_packed_generic, &m);
    return m;
}

void every_set_decodes_alike(const mw_kernels *kernels)
{
    for (int round = 0; round < 3 * FORMATS; round++) {
        const matrix m = draw_packed(formats[round % FORMATS], false);
        const int64_t rows[] = {m.outputs - 1, 0, m.outputs / 2};
        const float *all = decode(kernels->packed, &m);
        float *some = guarded(3 * m.inputs, MW_FLOAT32);
        kernels->packed->decode(&m.weight, m.inputs, rows, 3, some,
                                guarded_room(kernels->scratch_bytes));
        for (int64_t i = 0; i < (m.outputs + 3) * m.inputs; i++) {
            const int64_t extra = i - m.outputs * m.inputs;
            const double got = extra < 0 ? all[i] : get(some, MW_FLOAT32, extra);
            const float wanted =
                m.values[extra < 0 ? i : rows[extra / m.inputs] * m.inputs + extra % m.inputs];
            CHECK(got == wanted || (isnan(got) && isnan(wanted)), "round %d, element %ld", round,
                  (long)i);
        }
        release_guarded();
    }
}

static void run(const mw_kernels *kernels, const mw_microkernel *kernel, mw_product *p,
                const mw_rows *in)
{
    void *packed = guarded_room(kernels->packed_bytes(p->rows, p->k_size));
    p->out_stride = p->columns + draw(0, 1) * 3;
    p->out = guarded((p->rows - 1) * p->out_stride + p->columns, MW_FLOAT32);
    kernel->pack(p, in, packed);
    kernel->multiply(p, packed, guarded_room(kernels->scratch_bytes));
    check_gaps(p->out, p->rows, p->columns, p->out_stride, MW_FLOAT32);
}

static void check_cuts(const mw_kernels *kernels, const mw_microkernel *kernel,
                       const mw_product *whole, const mw_rows *in)
{
    for (int cut = 0; cut < 3; cut++) {
        const int64_t row = draw(0, whole->rows - 1);
        const mw_rows part_in = rows_from(*in, row, 0);
        mw_product part = *whole;
        part.first_column = draw(0, whole->columns - 1);
        part.rows = cut ? draw(1, whole->rows - row) : 1;
        part.columns = draw(1, whole->columns - part.first_column);
        if (whole->weights)
            part.weights =
                at(whole->weights, MW_BFLOAT16,
                   part.first_column * (kernel->form == MW_FORM_DOT ? part.weight_stride : 1));
        run(kernels, kernel, &part, &part_in);
        for (int64_t r = 0; r < part.rows; r++)
            CHECK(memcmp(
                      at(part.out, MW_FLOAT32, r * part.out_stride),
                      at(whole->out, MW_FLOAT32, (row + r) * whole->out_stride + part.first_column),
                      (size_t)part.columns * sizeof(float)) == 0,
                  "%s: row %ld differs", mw_dtype_name(whole->weight_dtype), (long)(row + r));
    }
}

/* A row of the input as the kernel rounds it, which is within half a step. */
static double *rounded_row(const mw_kernels *kernels, const mw_microkernel *kernel,
                           const mw_rows *in, int64_t row, int64_t count)
{
    double *values = guarded_room((size_t)mw_round_up(count * 8, MW_CACHE_LINE));
    float *floats = guarded_room((size_t)mw_round_up(count * 4, MW_CACHE_LINE));
    mw_int8_block *blocks = guarded_room((size_t)mw_int8_blocks(count) * sizeof *blocks);
    for (int64_t k = 0; k < count; k++)
        values[k] = floats[k] = (float)rows_get(in, row, k);
    kernels->packed->quantize(floats, MW_FLOAT32, count, blocks);
    for (int64_t k = 0; k < count && kernel->precision; k++) {
        const mw_int8_block *block = &blocks[k / MW_INT8_BLOCK];
        const double nearest = (double)block->scale * block->values[k % MW_INT8_BLOCK];
        CHECK(fabs(nearest - values[k]) <= 0.5001 * block->scale, "%g became %g", values[k],
              nearest);
        values[k] =
            kernel->precision == MW_PRECISION_INT8 ? nearest : rounded(values[k], MW_BFLOAT16);
    }
    return values;
}

static void check_product(const mw_kernels *kernels, const mw_microkernel *kernel, const matrix *m,
                          mw_product p)
{
    const bool is_dot = kernel->form == MW_FORM_DOT;
    p.rows = draw(1, 13);
    p.k_size = is_dot ? m->inputs : m->outputs;
    p.columns = is_dot ? m->outputs : m->inputs;
    p.weight_dtype = m->weight.dtype;
    const mw_rows in = draw_rows(p.rows, p.k_size);
    run(kernels, kernel, &p, &in);
    for (int64_t r = 0; r < p.rows; r += 3) {
        const double *x = rounded_row(kernels, kernel, &in, r, p.k_size);
        for (int64_t n = 0; n < p.columns; n++) {
            double sum = 0;
            double size = 1e-30;
            for (int64_t k = 0; k < p.k_size; k++) {
                const double term =
                    x[k] * m->values[is_dot ? n * m->inputs + k : k * m->inputs + n];
                sum += term;
                size += fabs(term);
            }
            const double got = get(p.out, MW_FLOAT32, r * p.out_stride + n);
            CHECK(fabs(got - sum) <= 2e-6 * size, "%s [%ld][%ld]: %g, not %g",
                  mw_dtype_name(p.weight_dtype), (long)r, (long)n, got, sum);
        }
    }
    check_cuts(kernels, kernel, &p, &in);
}

void packed_products_match_float64_and_keep_their_bits(const mw_kernels *kernels)
{
    for (int round = 0; round < 2 * FORMATS; round++) {
        const matrix m = draw_packed(formats[round % FORMATS], true);
        for (int way = 0; way < 3; way++)
            check_product(kernels,
                          mw_microkernel_find(kernels, m.weight.dtype, (mw_form)(way / 2),
                                              way ? MW_PRECISION_FLOAT32 : MW_PRECISION_INT8),
                          &m, (mw_product){.matrix = &m.weight, .matrix_inputs = m.inputs});
        release_guarded();
    }
    for (int round = 0; round < 20 && kernels->bfloat16; round++) {
        matrix m = {.weight.dtype = MW_BFLOAT16,
                    .outputs = draw_size(round % 2 ? 600 : 70),
                    .inputs = draw_size(round % 2 ? 70 : 600)};
        const void *data = draw_matrix(m.outputs, m.inputs, m.inputs, MW_BFLOAT16);
        m.values = guarded_room((size_t)mw_round_up(m.outputs * m.inputs * 4, MW_CACHE_LINE));
        kernels->convert(data, MW_BFLOAT16, m.outputs * m.inputs, m.values, MW_FLOAT32);
        check_product(kernels, &kernels->bfloat16[round % 2], &m,
                      (mw_product){.weights = data, .weight_stride = m.inputs});
        release_guarded();
    }
}

/* Every code at an end of its range, against activations at full scale. */
void sums_of_16_bits_never_saturate(const mw_kernels *kernels)
{
    static const uint8_t fills[] = {0x80, 0x7f, 0xff, 0x77, 0x00};
    float x[256];
    for (int round = 0; round < FORMATS * 10; round++) {
        const mw_format *format = mw_format_find(formats[round / 10]);
        uint8_t block[272];
        const float one = 1;
        memset(block, fills[round % 5], sizeof block);
        matrix m = {{block, formats[round / 10]}, 1, 256};
        /* Whichever bytes are a scale, it must be finite. */
        static const int64_t places[] = {0, 2, 80, 82, 108, 208};
        for (int64_t first = 0; first < 256 / format->block && !format->has_scales; first++)
            for (size_t i = 0; i < sizeof places / sizeof *places; i++)
                if (places[i] + 2 <= format->block_bytes)
                    memset(block + first * format->block_bytes + places[i], 0x70, 2);
        if (format->has_scales)
            m.weight.scales = (mw_scales){&one, MW_FLOAT32, 1, 256};
        CHECK(mw_weight_resolve(&m.weight, (mw_weight_shape){1, 1, 256}, false) == MW_OK,
              "no weight");
        m.values = decode(&mw_packed_generic, &m);
        double sum = 0;
        double size = 0;
        for (int k = 0; k < 256; k++) {
            x[k] = round % 10 < 5 ? 127 : -127;
            sum += x[k] * m.values[k];
            size += fabs((double)x[k] * m.values[k]);
        }
        mw_product p = {.rows = 1 + round % 2, .k_size = 256, .columns = 1, .matrix = &m.weight};
        run(kernels, mw_microkernel_find(kernels, m.weight.dtype, MW_FORM_DOT, MW_PRECISION_INT8),
            &p, &(mw_rows){.base = x});
        const double got = get(p.out, MW_FLOAT32, 0);
        CHECK(isnan(sum) || fabs(got - sum) <= 1e-5 * size, "%s: %g, not %g", format->name, got,
              sum);
        release_guarded();
    }
}
