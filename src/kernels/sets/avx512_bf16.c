/* Products of bfloat16 weights with activations that are rounded to bfloat16. As for packed
 * weights, a lane is a column of the product, and a word holds two terms. Denormals count as zero.
 *
 * Packed inputs are [chunk][row][term]. */
#include "kernels/sets/avx512.h"

#define HAS_VNNI
#include "kernels/sets/x86_bytes.h"

#include "kernels/body/groups.h"
#include "kernels/body/sums.h"
#include "kernels/packed/fetch.h"
#include "kernels/sets.h"

/* Bits. Terms that are summed in registers. Their weights must stay in L1. */
#define CHUNK ((int64_t)256)
/* Terms in 64 bytes. */
#define LINE ((int64_t)32)

#define STREAM_ROWS 4

_Static_assert(CHUNK * 2 <= MW_INT8_PADDING * sizeof(float), "packed_bytes has room for a chunk");

typedef struct pass {
    vbits words[CHUNK / 2][2];
    pair sums[STRIP_ROWS];
    char tails[LANES][2 * LINE];
    int64_t lines;
    fetcher ahead;
} pass;

static void pack(const mw_product *product, const mw_rows *in, void *packed)
{
    for (int64_t r = 0; r < product->rows; r++) {
        for (int64_t k = 0; k < product->k_size; k += PAIR) {
            pair p = pair_load(row_at(in, r), in->dtype, k, product->k_size, MW_BFLOAT16);
            pair_store_bf16(
                place_at(packed, MW_BFLOAT16, (k / CHUNK * product->rows + r) * CHUNK + k % CHUNK),
                p);
        }
    }
}

/* A line of terms from `k` on, in one vector of columns from `column` on. */
INLINE lanes line_at(const mw_product *product, int64_t column, int64_t k, pass *p)
{
    const int64_t stride = 2 * product->weight_stride;
    const char *data = element_at(product->weights, MW_BFLOAT16, k);
    if (product->k_size - k >= LINE && column + LANES <= product->columns)
        return lanes_at(data + column * stride, stride);
    memset(p->tails, 0, sizeof p->tails);
    for (int64_t lane = 0; lane < mw_min(LANES, product->columns - column); lane++)
        memcpy(p->tails[lane], data + (column + lane) * stride,
               (size_t)mw_min(LINE, product->k_size - k) * 2);
    return lanes_at(p->tails, 2 * LINE);
}

static void fill(const mw_product *product, int64_t column, int64_t k, int v, pass *p)
{
    for (int64_t line = 0; line < p->lines; line++, k += LINE) {
        vbits words[16];
        fetch_step(&p->ahead);
        load_16_words(line_at(product, column, k, p), 0, words);
        UNROLLED
        for (int i = 0; i < 16; i++)
            p->words[16 * line + i][v] = words[i];
    }
}

INLINE void add_word(vec *sum, vbits words, const uint32_t *in)
{
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(*sum) : "v"(words), "v"(splat_word(in)));
}

/* So few rows keep pace with memory, and multiply the words as they come. */
INLINE void stream(const int rows, const mw_product *product, const uint32_t *in, int64_t column,
                   int64_t k, pass *p)
{
    fetcher ahead = p->ahead;
    vec sums[STREAM_ROWS][2] = {0};
    for (int64_t line = 0; line < p->lines; line++, k += LINE, in += 16) {
        UNROLLED
        for (int v = 0; v < 2; v++) {
            vbits words[16];
            UNROLLED
            for (int i = 0; i < LANES / PACKED_STREAMS; i++, ahead.at += MW_CACHE_LINE)
                fetch_line(&ahead, 0, false);
            load_16_words(line_at(product, column + v * LANES, k, p), 0, words);
            UNROLLED
            for (int i = 0; i < 16; i++) {
                UNROLLED
                for (int r = 0; r < STREAM_ROWS; r++)
                    if (r < rows)
                        add_word(&sums[r][v], words[i], in + r * CHUNK / 2 + i);
            }
        }
    }
    p->ahead.at = ahead.at;
    for (int r = 0; r < rows; r++)
        p->sums[r] = (pair){{sums[r][0], sums[r][1]}};
}

INLINE void tile(const int rows, const uint32_t *in, pass *p)
{
    fetcher ahead = p->ahead;
    pair sums[STRIP_ROWS];
    UNROLLED
    for (int r = 0; r < STRIP_ROWS; r++)
        sums[r].half[0] = sums[r].half[1] = vec_splat(0);
    const vbits *words = *p->words;
    uintptr_t next = (uintptr_t)(in + rows * CHUNK / 2);
    for (int64_t line = p->lines; line > 0; line--) {
        fetch_step(&ahead);
        UNROLLED
        for (int r = 0; r < STRIP_ROWS; r++, next += MW_CACHE_LINE)
            prefetch(next);
        for (const uint32_t *end = in + 16; in < end; in++, words += 2) {
            UNROLLED
            for (int i = 0; i < 2 * STRIP_ROWS; i++)
                if (i / 2 < rows)
                    add_word(&sums[i / 2].half[i % 2], words[i % 2], in + i / 2 * CHUNK / 2);
        }
    }
    p->ahead.at = ahead.at;
    UNROLLED
    for (int r = 0; r < STRIP_ROWS; r++)
        if (r < rows)
            p->sums[r] = (pair){{sums[r].half[0], sums[r].half[1]}};
}

#define DEFINE_TILE(rows)                                                                          \
    static void tile_##rows(const uint32_t *in, pass *p)                                           \
    {                                                                                              \
        tile(rows, in, p);                                                                         \
    }
#define LIST_TILE(rows) tile_##rows,

UP_TO(STRIP_ROWS, DEFINE_TILE)

static void (*const tiles[])(const uint32_t *, pass *) = {UP_TO(STRIP_ROWS, LIST_TILE)};

#define DEFINE_STREAM(rows)                                                                        \
    static void stream_##rows(const mw_product *product, const uint32_t *in, int64_t column,       \
                              int64_t k, pass *p)                                                  \
    {                                                                                              \
        stream(rows, product, in, column, k, p);                                                   \
    }
#define LIST_STREAM(rows) stream_##rows,

UP_TO(STREAM_ROWS, DEFINE_STREAM)

static void (*const streams[])(const mw_product *, const uint32_t *, int64_t, int64_t,
                               pass *) = {UP_TO(STREAM_ROWS, LIST_STREAM)};

/* All rows, with the words of `p`. */
static void add_chunk(const mw_product *product, const void *packed, int64_t column, int64_t k,
                      pass *p)
{
    const groups all = groups_of(product->rows, STRIP_ROWS);
    for (int64_t group = 0, row = 0; group < all.count; group++) {
        const int64_t rows = group_rows(all, group);
        if (rows < 1 || rows > STRIP_ROWS)
            __builtin_unreachable();
        tiles[rows - 1]((const uint32_t *)packed + (k * product->rows + row * CHUNK) / 2, p);
        add_sums(product, p->sums, row, rows, column, product->columns, k == 0);
        row += rows;
    }
}

static int64_t lines_from(const mw_product *product, int64_t k)
{
    return mw_divide_up(mw_min(CHUNK, product->k_size - k), LINE);
}

static void multiply_dot(const mw_product *product, const void *packed, void *scratch)
{
    const int64_t stride = 2 * product->weight_stride;
    const int64_t bytes = 2 * LINE * PAIR / PACKED_STREAMS;
    const int64_t early = bytes * UNPACKING_ROWS / (UNPACKING_ROWS + product->rows);
    pass *p = scratch;
    for (int64_t column = 0; column < product->columns; column += PAIR) {
        p->ahead = fetch_after(product->weights, stride, column, PAIR);
        for (int64_t k = 0; k < product->k_size; k += CHUNK) {
            p->lines = lines_from(product, k);
            if (product->rows <= STREAM_ROWS) {
                const uint32_t *in = (const uint32_t *)packed + k * product->rows / 2;
                streams[product->rows - 1](product, in, column, k, p);
                add_sums(product, p->sums, 0, product->rows, column, product->columns, k == 0);
                continue;
            }
            fetch_spread(&p->ahead, early, 2);
            fill(product, column, k, 0, p);
            fill(product, column + LANES, k, 1, p);
            fetch_spread(&p->ahead, bytes - early, groups_of(product->rows, STRIP_ROWS).count);
            add_chunk(product, packed, column, k, p);
        }
    }
    add_bias(product);
}

/* Each term is a row of the weight, so two rows are woven into words. */
static void fill_across(const mw_product *product, int64_t column, int64_t k, pass *p)
{
    const int64_t stride = 2 * product->weight_stride;
    const __mmask32 mask = ~0U >> (PAIR - mw_min(PAIR, product->columns - column));
    const __m512i first = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11);
    const __m512i second = _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15);
    const int64_t next = column + PAIR < product->columns ? 2 * PAIR : CHUNK * stride - 2 * column;
    for (int64_t word = 0; word < p->lines * LINE / 2; word++) {
        __m512i terms[2] = {0};
        for (int i = 0; i < 2 && k < product->k_size; i++, k++) {
            const char *row = element_at(product->weights, MW_BFLOAT16, column) + k * stride;
            terms[i] = _mm512_maskz_loadu_epi16(mask, row);
            prefetch_far((uintptr_t)row + (uintptr_t)next);
        }
        const __m512i low = _mm512_unpacklo_epi16(terms[0], terms[1]);
        const __m512i high = _mm512_unpackhi_epi16(terms[0], terms[1]);
        p->words[word][0] = (vbits)_mm512_permutex2var_epi64(low, first, high);
        p->words[word][1] = (vbits)_mm512_permutex2var_epi64(low, second, high);
    }
}

static void multiply_across(const mw_product *product, const void *packed, void *scratch)
{
    pass *p = scratch;
    p->ahead = (fetcher){(uintptr_t)packed};
    for (int64_t k = 0; k < product->k_size; k += CHUNK) {
        p->lines = lines_from(product, k);
        for (int64_t column = 0; column < product->columns; column += PAIR) {
            fill_across(product, column, k, p);
            add_chunk(product, packed, column, k, p);
        }
    }
    add_bias(product);
}

const mw_microkernel mw_microkernels_avx512_bf16[] = {
    {MW_BFLOAT16, MW_FORM_DOT, 32, pack, multiply_dot, MW_PRECISION_BFLOAT16},
    {MW_BFLOAT16, MW_FORM_BROADCAST, 32, pack, multiply_across, MW_PRECISION_BFLOAT16}};
