#include "ops/linear/tiler.h"

#include <math.h>
#include <string.h>

enum {
    /* With fewer rows than this, a product's time is that of reading its weights. */
    STREAMING_ROWS = 6,
    /* The most rows in a tile. Raising it reads the weights fewer times, and pushes the packed rows
     * out of the cache. With few outputs the time goes into packing, so there are half as many. */
    MAX_ROWS = 256,
    /* Wide layers get fewer rows, down to MIN_ROWS, so that packed rows stay below this. */
    MAX_PACKED_BYTES = 4 << 20,
    MIN_ROWS = 24,
    /* A sum over a vocabulary outgrows the cache with any rows, and gets more of them. */
    LONG_SUM = 1 << 15,
    LONG_PACKED_BYTES = 16 << 20,
    /* The most columns in a tile whose sums pass through scratch. */
    MAX_COLUMNS = 1024,
    /* Tiles for each worker: of the work that is left in a grouped stage, and of all in a dense
     * one. Raising them evens out the end, and packs the same rows more often. */
    TILES_OF_LEFT = 2,
    TILES_A_WORKER = 4,
    /* A product's rows stay together while it makes so few pieces, or such wide ones. */
    MIN_ACROSS = 4,
    WIDE_OUTPUTS = 256,
    TALL_ROWS = 32,
    /* Bytes of each weight row that a tile should read at least, where tiles cut across rows.
     * Memory gives shorter runs a third less, or worse. */
    MIN_RUN_BYTES = 4096,
    /* Multiply-adds in the smallest tile that is worth its fixed costs. */
    MIN_TILE = STREAMING_ROWS << 15,
    /* Workers that can take a tile, one after another, while such a tile runs. More workers get
     * larger tiles, since they would only queue at the scheduler's lines. */
    CLAIMS_A_TILE = 24,
    /* Elements in a tile of element-wise work. */
    VECTOR_TILE = 1 << 15,
    /* Tiles of such work, unless that is under two a worker. They are short, so with more of them
     * the workers queue at the run's counters. */
    VECTOR_TILES = 48,
    GRADIENT_GRAIN = 32
};

/* Multiply-adds. */
typedef struct budget {
    double tile;  /* That a tile should have. */
    double share; /* That each worker will do. */
} budget;

/* Roughly the time of a product with so many rows. */
static double load_of(int64_t rows)
{
    return (double)mw_max(rows, STREAMING_ROWS);
}

static int64_t bound_at(const mw_view *bounds, int64_t row)
{
    int64_t value = 0;
    memcpy(&value, (const char *)bounds->data + row * bounds->stride * 8, sizeof value);
    return value;
}

/* From 0 for two workers towards 1 for many, whose time goes into waiting for single tiles. */
static double crowding(const mw_task *group)
{
    return group->workers > 2 ? 1 - 2.0 / group->workers : 0;
}

/* A grouped stage's tiles shrink as the work runs out. In a crowd, a tile and the one that waits
 * for it must leave a third of the launch to spare. Other groups are taken to be like this one. */
static budget budget_of(const mw_task *group, const mw_tiling *tiling, int64_t rows)
{
    const mw_view *bounds = &group->views[tiling->bounds];
    double total = load_of(rows) * tiling->row_work;
    if (!tiling->bounds)
        return (budget){total * 1.001 / TILES_A_WORKER / group->workers, total / group->workers};
    int64_t end = bound_at(bounds, bounds->rows - 1);
    double each = total / (double)mw_max(rows, 1);
    double left = each * (double)(end - bound_at(bounds, group->group));
    total = each * (double)end;
    if (mw_task_has(group, tiling->trailing))
        left += crowding(group) * total / 3;
    double most = total / (1 + crowding(group) / 2);
    return (budget){(left < most ? left : most) / TILES_OF_LEFT / group->workers,
                    total / group->workers / (1 + crowding(group))};
}

/* Dense background work is cut for one worker too, which must soon be free for what arrives. */
static int64_t count_pieces(const mw_task *group, const mw_tiling *tiling, double tile, double work)
{
    if (group->workers == 1 && (tiling->bounds || !tiling->background))
        return 1;
    double least = (double)MIN_TILE * (double)mw_max(group->workers, CLAIMS_A_TILE) / CLAIMS_A_TILE;
    least *= tiling->bounds ? 1 : 2.001;
    double exact = work / (tile > least ? tile : least);
    int64_t pieces = exact < INT32_MAX ? (int64_t)exact + 1 : INT32_MAX;
    if (tiling->bounds || tiling->background || tile >= least || group->workers <= 2)
        return pieces;
    /* All wait for a short dense product. Its n tiles take n claims and then an nth of the work,
     * and a second round should not be for a few. */
    int64_t quickest = mw_min(group->workers, (int64_t)sqrt(work * CLAIMS_A_TILE / MIN_TILE));
    return mw_max(1, mw_max(quickest, pieces - pieces % group->workers));
}

/* The size of equal pieces of `length`: a multiple of `grain`, unless that exceeds `most`. */
static int64_t piece_size(int64_t length, int64_t pieces, int64_t grain, int64_t most)
{
    pieces = mw_max(pieces, mw_divide_up(length, most));
    return mw_min(most, mw_round_up(mw_divide_up(length, pieces), grain));
}

void mw_limit_tiles(mw_product_shape *shape, bool needs_scratch)
{
    int64_t bytes = shape->k_size < LONG_SUM ? MAX_PACKED_BYTES : LONG_PACKED_BYTES;
    int64_t rows = mw_min(bytes / (shape->k_size * (int64_t)sizeof(float)),
                          shape->columns * shape->halves / 2);
    int64_t columns = needs_scratch ? mw_min(shape->columns, MAX_COLUMNS) : shape->columns;
    shape->max_rows = mw_min(MAX_ROWS, mw_max(MIN_ROWS, rows));
    shape->max_columns = shape->max_columns ? mw_min(shape->max_columns, columns) : columns;
}

/* Tiles of the same columns each read the same weights, and tiles of the same rows each pack them.
 * So it cuts columns while they are wide, rows while they are tall, and then both again. */
mw_cut mw_cut_product(const mw_task *group, const mw_tiling *tiling, const mw_product_shape *shape,
                      int64_t rows, int64_t run_bytes, int64_t grain)
{
    mw_cut cut = {rows, shape->columns};
    if (rows <= 0)
        return cut;
    budget spent = budget_of(group, tiling, rows);
    int64_t outputs = shape->columns * shape->halves;
    rows = piece_size(rows, 1, 1, shape->max_rows);
    double work = load_of(rows) * (double)outputs * (double)shape->k_size;
    int64_t pieces = count_pieces(group, tiling, spent.tile, work);
    /* Short runs are only worth it where a worker would otherwise have nothing to do. */
    if (run_bytes && rows < MIN_ROWS)
        pieces = mw_min(pieces, mw_max(count_pieces(group, tiling, spent.share * 1.001, work),
                                       run_bytes / MIN_RUN_BYTES));
    int64_t wide = mw_max(MIN_ACROSS, outputs / WIDE_OUTPUTS);
    if (pieces > wide && rows / TALL_ROWS > 1) {
        int64_t down = mw_min(mw_divide_up(pieces, wide), rows / TALL_ROWS);
        rows = piece_size(rows, down, 1, shape->max_rows);
        pieces = mw_divide_up(pieces, down);
    }
    cut.tile_columns = piece_size(shape->columns, pieces, grain, shape->max_columns);
    int64_t again = pieces / mw_divide_up(shape->columns, cut.tile_columns);
    cut.tile_rows = again > 1 ? mw_min(rows, piece_size(rows, again, MIN_ROWS, rows)) : rows;
    return cut;
}

/* A tile is one stretch of memory: whole rows of a matrix, or a piece of its only one. But each
 * tile packs all terms of its columns, so a flat matrix with many terms is cut across. */
mw_cut mw_cut_gradient(const mw_task *group, const mw_tiling *tiling, int64_t rows, int64_t columns,
                       int64_t terms)
{
    int64_t pieces = count_pieces(group, tiling, budget_of(group, tiling, terms).tile,
                                  load_of(terms) * load_of(rows) * (double)columns);
    if (rows > 1 && (tiling->bounds || terms < TALL_ROWS || columns < MIN_ACROSS * rows))
        return (mw_cut){rows, columns, piece_size(rows, pieces, MIN_ROWS, rows), columns};
    return (mw_cut){rows, columns, rows, piece_size(columns, pieces, GRADIENT_GRAIN, columns)};
}

mw_cut mw_cut_rows(const mw_task *group, int64_t rows, int64_t elements)
{
    /* A few rows get smaller tiles, if there are workers for them. */
    int64_t least = group->workers > 2 && rows <= group->workers ? VECTOR_TILE / 4 : VECTOR_TILE;
    int64_t each = mw_max(mw_divide_up(least, elements),
                          rows / mw_max(VECTOR_TILES, 2 * (int64_t)group->workers));
    return (mw_cut){rows, 1, each, 1};
}

bool mw_is_one_tile(int64_t rows, int64_t row_work)
{
    return load_of(rows) * (double)row_work < 4.0 * MIN_TILE;
}
