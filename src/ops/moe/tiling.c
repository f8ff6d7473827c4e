#include "ops/moe/tiling.h"

enum {
    /* With fewer rows than this, an expert's time is that of reading its weights. */
    STREAMING_ROWS = 6,
    /* The most rows in a tile. Raising it reads a hot expert's weights fewer times, and pushes the
     * packed rows out of the cache. */
    MAX_ROWS = 256,
    /* Wide layers get fewer rows, down to MIN_ROWS, so that packed rows stay below this. */
    MAX_PACKED_BYTES = 4 << 20,
    MIN_ROWS = 24,
    /* The most pairs of gate and up in a tile. Raising it costs scratch. */
    MAX_PAIRS = 1024,
    /* Tiles for each worker, of the work that is left. Raising it evens out the end of a launch,
     * and gathers the same rows more often. */
    TILES_OF_LEFT = 2,
    /* A product's rows stay together while it makes so few pieces, or such wide ones. */
    MIN_ACROSS = 4,
    WIDE_OUTPUTS = 256,
    TALL_ROWS = 32,
    /* Tiles of the sums of results, unless that is under two a worker. They are short, so with more
     * of them the workers queue at the run's counters. */
    COMBINE_TILES = 48,
    /* Bytes of each weight row that a tile should read at least, where tiles cut across rows.
     * Memory gives shorter runs a third less, or worse. */
    MIN_RUN_BYTES = 4096,
    /* Multiply-adds in the smallest tile that is worth its fixed costs. */
    MIN_TILE = STREAMING_ROWS << 15,
    /* Workers that can take a tile, one after another, while such a tile runs. More workers get
     * larger tiles, since they would only queue at the scheduler's lines. */
    TURNS_A_TILE = 24,
    /* Elements in a tile of element-wise work. */
    VECTOR_TILE = 1 << 15
};

int64_t mw_moe_load_of(int64_t rows)
{
    return rows ? mw_max(rows, STREAMING_ROWS) : 0;
}

mw_moe_block mw_moe_largest_block(const mw_moe_shape *shape, mw_moe_job job)
{
    int64_t rows = MAX_PACKED_BYTES / (mw_moe_k_size(shape, job) * (int64_t)sizeof(float));
    int64_t columns = mw_moe_columns(shape, job);
    return (mw_moe_block){mw_min(MAX_ROWS, mw_max(MIN_ROWS, rows)),
                          job == MOE_JOB_GATE_UP ? mw_min(columns, MAX_PAIRS) : columns};
}

/* Into how many tiles to cut so many multiply-adds, if a tile should carry `load`. */
static int64_t count_pieces(const mw_task *task, double load, double work)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    if (task->workers == 1)
        return 1;
    double tile = load * (double)shape->hidden * (double)(shape->pre + shape->intermediate);
    double least = (double)MIN_TILE * (double)mw_max(task->workers, TURNS_A_TILE) / TURNS_A_TILE;
    double pieces = work / (tile > least ? tile : least);
    return pieces < INT32_MAX ? (int64_t)pieces + 1 : INT32_MAX;
}

/* From 0 for two workers towards 1 for many, whose time goes into waiting for single tiles. */
static double crowding(const mw_task *task)
{
    return task->workers > 2 ? 1 - 2.0 / task->workers : 0;
}

/* Tiles shrink as the work runs out, and the gradient of W1 comes after all other jobs. In a crowd,
 * a tile and the one that waits for it must leave a third of the launch to spare. */
static double tile_load(const mw_task *task, mw_moe_job job, const mw_moe_load *load)
{
    double total = (double)load->total;
    double left = (double)load->left;
    if (job != MOE_JOB_W1_GRADIENT && mw_moe_settings_of(task)->wanted & MW_MOE_WANT_GATE_UP)
        left += crowding(task) * total / 3;
    double most = total / (1 + crowding(task) / 2);
    return (left < most ? left : most) / TILES_OF_LEFT / task->workers;
}

/* The bytes of a weight row that lie along the columns of a product, or 0 if rows lie across. */
static int64_t run_bytes(const mw_task *task, mw_moe_job job, int64_t columns)
{
    mw_moe_part part = job == MOE_JOB_DOWN || job == MOE_JOB_BACK_DOWN ? MOE_PART_W2 : MOE_PART_W1;
    bool is_transposed = job == MOE_JOB_BACK_DOWN || job == MOE_JOB_BACK_GATE_UP;
    if (mw_moe_settings_of(task)->parameters[part].out_in != is_transposed)
        return 0;
    return columns * mw_float_size(mw_moe_view(task, MOE_W1 + part)->dtype);
}

/* The size of equal pieces of `length`: a multiple of `grain`, unless that exceeds `most`. */
static int64_t piece_size(int64_t length, int64_t pieces, int64_t grain, int64_t most)
{
    pieces = mw_max(pieces, mw_divide_up(length, most));
    return mw_min(most, mw_round_up(mw_divide_up(length, pieces), grain));
}

/* Tiles of the same columns each read the same weights, and tiles of the same rows each gather
 * them. So it cuts columns while they are wide, rows while they are tall, and then both again. */
static mw_moe_block cut_product(const mw_task *task, mw_moe_job job, mw_moe_block extent,
                                const mw_moe_load *load)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    mw_moe_block most = mw_moe_largest_block(shape, job);
    int64_t outputs = job == MOE_JOB_GATE_UP ? shape->pre : extent.columns;
    int64_t rows = piece_size(extent.rows, 1, 1, most.rows);
    double work = (double)mw_moe_load_of(rows) * (double)(outputs * mw_moe_k_size(shape, job));
    int64_t pieces = count_pieces(task, tile_load(task, job, load), work);
    int64_t run = run_bytes(task, job, extent.columns);
    if (run && rows < MIN_ROWS) {
        /* Short runs are only worth it where a worker would otherwise have nothing to do. */
        double share = (double)load->total / task->workers / (1 + crowding(task));
        pieces = mw_min(pieces, mw_max(count_pieces(task, share, work), run / MIN_RUN_BYTES));
    }
    int64_t wide = mw_max(MIN_ACROSS, outputs / WIDE_OUTPUTS);
    if (pieces > wide && rows / TALL_ROWS > 1) {
        int64_t down = mw_min(mw_divide_up(pieces, wide), rows / TALL_ROWS);
        rows = piece_size(rows, down, 1, most.rows);
        pieces = mw_divide_up(pieces, down);
    }
    int64_t columns =
        piece_size(extent.columns, pieces,
                   mw_moe_settings_of(task)->kernels->microkernels->column_grain, most.columns);
    int64_t again = pieces / mw_divide_up(extent.columns, columns);
    if (again > 1)
        rows = mw_min(rows, piece_size(rows, again, MIN_ROWS, most.rows));
    return (mw_moe_block){rows, columns};
}

/* A tile is one stretch of memory: whole rows of a weight, or a piece of a bias. */
static mw_moe_block cut_gradient(const mw_task *task, mw_moe_job job, mw_moe_block extent,
                                 int64_t terms, const mw_moe_load *load)
{
    int64_t pieces =
        count_pieces(task, tile_load(task, job, load),
                     (double)mw_max(terms, STREAMING_ROWS) *
                         (double)(mw_max(extent.rows, STREAMING_ROWS) * extent.columns));
    if (extent.rows > 1)
        return (mw_moe_block){piece_size(extent.rows, pieces, MIN_ROWS, extent.rows),
                              extent.columns};
    return (mw_moe_block){1,
                          piece_size(extent.columns, pieces,
                                     mw_moe_settings_of(task)->kernels->microkernels->column_grain,
                                     extent.columns)};
}

int64_t mw_moe_cut(const mw_task *task, mw_moe_job job, int64_t rows, const mw_moe_load *load,
                   mw_moe_block *block)
{
    mw_moe_block extent = mw_moe_extent(task, job, rows);
    if (job == MOE_JOB_BACK_ACTIVATION)
        *block = (mw_moe_block){mw_divide_up(VECTOR_TILE, extent.columns), extent.columns};
    else if (job >= MOE_JOB_W1_GRADIENT)
        *block = cut_gradient(task, job, extent, rows, load);
    else
        *block = cut_product(task, job, extent, load);
    return mw_moe_count_tiles(extent, *block);
}

int64_t mw_moe_combine_tokens(const mw_task *task, int64_t tokens)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    /* A few tokens get smaller tiles, if there are workers for them. */
    int64_t least = task->workers > 2 && tokens <= task->workers ? VECTOR_TILE / 4 : VECTOR_TILE;
    return mw_max(mw_divide_up(least, shape->hidden * shape->top_k),
                  tokens / mw_max(COMBINE_TILES, 2 * (int64_t)task->workers));
}
