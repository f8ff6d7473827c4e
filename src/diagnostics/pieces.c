#include "diagnostics/pieces.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "diagnostics/checksum.h"

static double from_float16(uint64_t bits)
{
    int exponent = (int)(bits >> 10 & 31);
    double fraction = (double)(bits & 1023);
    double size =
        exponent ? (1024 + fraction) * (double)(1U << exponent) * 0x1p-25 : fraction * 0x1p-24;
    if (exponent == 31)
        size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

/* All supported machines are little-endian, as safetensors is. */
static double read_element(const char *at, mw_dtype dtype, uint64_t *bits)
{
    uint16_t half = 0;
    uint32_t word = 0;
    float single = 0;
    switch (dtype) {
    case MW_BYTE:
        return (double)(*bits = (unsigned char)*at);
    case MW_INT64:
        memcpy(bits, at, 8);
        return (double)(int64_t)*bits;
    case MW_FLOAT16:
    case MW_BFLOAT16:
        memcpy(&half, at, 2);
        *bits = half;
        word = (uint32_t)half << 16;
        break;
    default:
        memcpy(&word, at, 4);
        *bits = word;
    }
    memcpy(&single, &word, 4);
    if (dtype == MW_FLOAT16)
        return from_float16(half);
    return dtype == MW_INT32 ? (double)(int32_t)word : single;
}

static void add_sighting(mw_sighting *to, mw_sighting added)
{
    if (added.count &&
        (!to->count || added.row < to->row || (added.row == to->row && added.column < to->column)))
        *to = (mw_sighting){to->count, added.row, added.column};
    to->count += added.count;
}

static void add_statistics(mw_statistics *to, const mw_statistics *added)
{
    if (added->finite) {
        to->least = to->finite ? fmin(to->least, added->least) : added->least;
        to->most = to->finite ? fmax(to->most, added->most) : added->most;
    }
    to->finite += added->finite;
    to->sum += added->sum;
    to->checksum = (to->checksum + added->checksum) % MW_CHECKSUM_PRIME;
    add_sighting(&to->nans, added->nans);
    add_sighting(&to->infinities, added->infinities);
}

static void measure_row(mw_piece *piece, const char *at, int64_t row)
{
    size_t size = mw_dtype_size(piece->dtype);
    mw_statistics found = {.least = INFINITY, .most = -INFINITY};
    mw_checksum_sum terms = 0;
    int64_t end = piece->region.column + piece->region.columns;
    for (int64_t column = piece->region.column; column < end; column++, at += size) {
        uint64_t bits = 0;
        double value = read_element(at, piece->dtype, &bits);
        terms += mw_checksum_term(bits, column);
        if (!isfinite(value)) {
            add_sighting(isnan(value) ? &found.nans : &found.infinities,
                         (mw_sighting){1, row, column});
            continue;
        }
        found.finite++;
        found.sum += value;
        found.least = value < found.least ? value : found.least;
        found.most = value > found.most ? value : found.most;
    }
    found.checksum = mw_checksum_of_row(terms, row);
    add_statistics(&piece->statistics, &found);
}

static mw_status fetch(mw_workspace *workspace, void *target, const void *source, size_t bytes)
{
    if (workspace->backend->read)
        return workspace->backend->read(workspace, target, source, bytes);
    memcpy(target, source, bytes);
    return MW_OK;
}

/* A row that is given no `copy` is measured where it lies. */
static mw_status take_row(mw_workspace *workspace, mw_piece *piece, const mw_view *view,
                          bool is_indirect, int64_t index, char *copy)
{
    int64_t size = (int64_t)mw_dtype_size(piece->dtype);
    const char *row =
        (const char *)view->data + index * view->stride * (int64_t)mw_dtype_size(view->dtype);
    if (is_indirect)
        MW_TRY(fetch(workspace, (void *)&row, row, sizeof row));
    row += piece->region.column * size;
    if (copy)
        MW_TRY(fetch(workspace, copy, row, (size_t)(piece->region.columns * size)));
    measure_row(piece, copy ? copy : row, index);
    return MW_OK;
}

mw_status mw_piece_fill(mw_workspace *workspace, mw_piece *piece, const mw_view *view,
                        bool is_indirect)
{
    int64_t row_bytes = piece->region.columns * (int64_t)mw_dtype_size(piece->dtype);
    char *spare = NULL;
    if (!piece->data && workspace->backend->read && !(spare = malloc((size_t)row_bytes)))
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a row of \"%s\"", piece->name);
    mw_status status = MW_OK;
    for (int64_t i = 0; i < piece->region.rows && status == MW_OK; i++)
        status = take_row(workspace, piece, view, is_indirect, piece->region.row + i,
                          piece->data ? (char *)piece->data + i * row_bytes : spare);
    free(spare);
    return status;
}

void mw_piece_drop_data(mw_piece *piece)
{
    free(piece->data);
    piece->data = NULL;
}

static int compare_pieces(const void *left, const void *right)
{
    const mw_piece *a = left;
    const mw_piece *b = right;
    const int64_t keys[][2] = {{a->stage, b->stage},
                               {a->is_output, b->is_output},
                               {a->whole, b->whole},
                               {a->run, b->run},
                               {a->tile, b->tile},
                               {a->region.row, b->region.row},
                               {a->region.column, b->region.column}};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    return 0;
}

static mw_region enclose(mw_region a, mw_region b)
{
    mw_region box = {.row = mw_min(a.row, b.row), .column = mw_min(a.column, b.column)};
    box.rows = mw_max(a.row + a.rows, b.row + b.rows) - box.row;
    box.columns = mw_max(a.column + a.columns, b.column + b.columns) - box.column;
    return box;
}

static void paste(const mw_piece *from, const mw_piece *to)
{
    int64_t size = (int64_t)mw_dtype_size(to->dtype);
    int64_t corner = (from->region.row - to->region.row) * to->region.columns +
                     from->region.column - to->region.column;
    for (int64_t i = 0; i < from->region.rows; i++)
        memcpy((char *)to->data + (corner + i * to->region.columns) * size,
               (const char *)from->data + i * from->region.columns * size,
               (size_t)(from->region.columns * size));
}

/* Leaves the result in the first piece, and the others without data. */
static mw_status join(mw_piece *first, mw_piece *end)
{
    mw_piece joined = *first;
    if (end - first == 1)
        return MW_OK;
    for (const mw_piece *piece = first + 1; piece < end; piece++) {
        joined.region = enclose(joined.region, piece->region);
        add_statistics(&joined.statistics, &piece->statistics);
    }
    if (joined.is_stored && !(joined.data = calloc(1, (size_t)mw_piece_bytes(&joined))))
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a copy of \"%s\"", joined.name);
    for (mw_piece *piece = first; piece < end && joined.is_stored; piece++) {
        paste(piece, &joined);
        mw_piece_drop_data(piece);
    }
    *first = joined;
    return MW_OK;
}

mw_status mw_pieces_arrange(mw_array *pieces, bool joins)
{
    mw_piece *all = pieces->data;
    if (pieces->count)
        qsort(all, (size_t)pieces->count, sizeof *all, compare_pieces);
    int64_t kept = 0;
    for (int64_t first = 0, end = 0; joins && first < pieces->count; first = end) {
        while (end < pieces->count && all[end].whole == all[first].whole &&
               all[end].run == all[first].run)
            end++;
        MW_TRY(join(all + first, all + end));
        mw_piece joined = all[first];
        all[first].data = NULL;
        all[kept++] = joined;
    }
    pieces->count = joins ? kept : pieces->count;
    return MW_OK;
}
