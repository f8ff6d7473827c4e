/* What plan.c does, by a whole worker, and then by all for the rows' lists. A cell
 * is the rows of one expert that one rank sent, and cells are in the order of the rows. */
#ifndef MW_OPS_MOE_CUDA_PLAN_CUH
#define MW_OPS_MOE_CUDA_PLAN_CUH

#include "cuda/task.cuh"
#include "ops/moe/cuda/arithmetic.cuh"
#include "ops/moe/cuda/combine.cuh"
#include "ops/moe/listing.h"
#include "ops/moe/traffic.h"

namespace mw_moe_cuda
{

/* For each cell, and for those of one more expert. */
struct cells {
    int64_t *records; /* Its first, among its rank's. */
    int64_t *rows;    /* Its first. */
};

/* The first of a rank's records whose expert is not below `expert`. */
MW_INLINE int64_t find_expert(const mw_moe_source *source, int64_t expert)
{
    int64_t low = 0;
    for (int64_t high = source->count; low < high;) {
        int64_t middle = low + (high - low) / 2;
        if (source->records[middle].expert < expert)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

MW_INLINE void find_cells(const mw_task *task, cells found)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    int ranks = task->ranks;
    int count = (int)mw_moe_groups(shape) * ranks;
    for (int cell = mw_thread(); cell < count + ranks; cell += MW_THREADS) {
        mw_moe_source source = mw_moe_source_of(task, cell % ranks);
        found.records[cell] = find_expert(&source, shape->first_expert + cell / ranks);
    }
    mw_barrier();
    int64_t total = 0;
    for (int first = 0; first <= count; first += MW_THREADS) {
        int cell = first + mw_thread();
        int64_t rows = cell < count ? found.records[cell + ranks] - found.records[cell] : 0;
        int64_t row = mw_scan(rows, &total);
        if (cell <= count)
            found.rows[cell] = row;
        if (cell <= count && cell % ranks == 0)
            mw_moe_table(task, MOE_BOUNDS)[cell / ranks] = row;
        if (cell >= count || ranks == 1)
            continue;
        /* Several workers send a rank's tokens, in no order, so an expert waits for them all. */
        int from = cell % ranks;
        int64_t tokens =
            rows && from != task->rank ? mw_moe_noted(task, MOE_NOTE_TOKENS, from, task->rank) : 0;
        int64_t result = mw_moe_source_of(task, from).first_result + found.records[cell];
        mw_moe_list_segment(task, cell, {row, rows, result}, tokens);
    }
    mw_barrier();
}

/* Lists a cell's rows, from its first `record` on. */
MW_INLINE void list_cell(const mw_moe_source *source, int64_t record, int64_t row, int64_t rows)
{
    constexpr int IN_FLIGHT = 4;
    for (int64_t first = mw_thread(); first < rows; first += (int64_t)IN_FLIGHT * MW_THREADS) {
        mw_moe_record read[IN_FLIGHT] = {};
        MW_UNROLL
        for (int64_t i = 0; i < IN_FLIGHT; i++)
            if (first + i * MW_THREADS < rows)
                // NOLINTNEXTLINE(*NonNullParamChecker): a source with rows has records.
                read[i] = source->records[record + first + i * MW_THREADS];
        MW_UNROLL
        for (int64_t i = 0; i < IN_FLIGHT; i++)
            if (int64_t at = first + i * MW_THREADS; at < rows)
                mw_moe_list_row(source, read[i], record + at, row + at);
    }
}

MW_OUTLINE void list_rows(const mw_task *task)
{
    const int64_t *bounds = mw_moe_table(task, MOE_BOUNDS);
    const auto *segments = (const mw_moe_segment *)mw_moe_data(task, MOE_SEGMENTS);
    int64_t count = mw_moe_groups(&mw_moe_layer_of(task)->shape) * task->ranks;
    for (int64_t cell = task->tile; cell < count; cell += task->tiles) {
        const mw_moe_source source = mw_moe_source_of(task, (int)(cell % task->ranks));
        const mw_moe_segment own =
            segments ? segments[cell]
                     : mw_moe_segment{bounds[cell], bounds[cell + 1] - bounds[cell], bounds[cell]};
        list_cell(&source, own.result - source.first_result, own.row, own.rows);
    }
}

MW_INLINE void cut_experts(const mw_task *task, cells found)
{
    int64_t groups = mw_moe_groups(&mw_moe_layer_of(task)->shape);
    auto rows_of = [&](int64_t group) {
        return found.rows[(group + 1) * task->ranks] - found.rows[group * task->ranks];
    };
    int64_t ours = 0;
    int64_t busy_experts = 0;
    for (int64_t group = mw_thread(); group < groups; group += MW_THREADS)
        ours += rows_of(group) > 0;
    mw_scan(ours, &busy_experts);
    unsigned busy_jobs = mw_moe_busy_jobs(task);
    unsigned idle_jobs = mw_moe_idle_jobs(task, busy_jobs);
    int64_t *tiles = mw_moe_table(task, MOE_TILES);
    auto *blocks = (mw_moe_block *)mw_moe_data(task, MOE_BLOCKS);
    for (int64_t at = mw_thread(); at < groups * MOE_JOBS; at += MW_THREADS) {
        auto job = (mw_moe_job)(at % MOE_JOBS);
        int64_t rows = rows_of(at / MOE_JOBS);
        const int64_t *own = found.rows + at / MOE_JOBS * task->ranks + task->rank;
        if ((rows ? busy_jobs : idle_jobs) >> job & 1) {
            mw_moe_block extent = mw_moe_extent(task, job, rows);
            mw_moe_block block = blocks[at] = cut(task, job, extent, rows, busy_experts);
            tiles[at] = mw_moe_count_tiles(extent, block);
        } else {
            tiles[at] = job == MOE_JOB_RETURN && own[1] - own[0] < rows;
        }
    }
}

MW_OUTLINE void plan(const mw_task *task)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    int64_t bytes = mw_moe_gpu_plan_bytes(shape);
    auto *memory = (int64_t *)mw_task_memory(task, bytes);
    cells found = {memory, memory + bytes / 16};
    find_cells(task, found);
    int count = (int)mw_moe_groups(shape) * task->ranks;
    cut_experts(task, found);
    if (mw_thread() != 0)
        return;
    mw_moe_cut_combine(task, combined_tokens(task));
    mw_moe_table(task, MOE_COMBINE)[MOE_LISTERS] = mw_min(count, task->workers);
}

} // namespace mw_moe_cuda

#endif
