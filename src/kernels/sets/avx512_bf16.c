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

/* One vector of columns from `column` on, and terms from `k` on. */
static void fill(const mw_product *product, int64_t column, int64_t k, int v, pass *p)
{
    const int64_t stride = 2 * product->weight_stride;
    for (int64_t line = 0; line < p->lines; line++, k += LINE) {
        const char *data = element_at(product->weights, MW_BFLOAT16, k);
        const bool is_whole = product->k_size - k >= LINE && column + LANES <= product->columns;
        for (int64_t lane = 0; lane < LANES && !is_whole; lane++) {
            memset(p->tails[lane], 0, 2 * LINE);
            if (column + lane < product->columns)
                memcpy(p->tails[lane], data + (column + lane) * stride,
                       (size_t)mw_min(LINE, product->k_size - k) * 2);
        }
        const lanes from =
            is_whole ? lanes_at(data + column * stride, stride) : lanes_at(p->tails, 2 * LINE);
        vbits words[16];
        fetch_step(&p->ahead);
        load_16_words(from, 0, words);
        UNROLLED
        for (int i = 0; i < 16; i++)
            p->words[16 * line + i][v] = words[i];
    }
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
                    __asm__ volatile("vdpbf16ps %2, %1, %0"
                                     : "+v"(sums[i / 2].half[i % 2])
                                     : "v"(words[i % 2]), "v"(splat_word(in + i / 2 * CHUNK / 2)));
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
