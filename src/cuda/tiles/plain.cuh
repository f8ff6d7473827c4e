/* Products of any two dtypes, in fp32 arithmetic. A pass sums all rows by the columns of one patch,
 * and each warp has one patch of it. */
#ifndef MW_CUDA_TILES_PLAIN_CUH
#define MW_CUDA_TILES_PLAIN_CUH

#include "cuda/tiles/product.cuh"

namespace mw_tiles
{

struct plain {
    static constexpr int ROWS = MW_WARPS * PATCH_ROWS, COLUMNS = PATCH_COLUMNS;
    /* Terms are summed by step, steps by batch, and then the batches, so that the error stays
     * small over millions of terms. */
    static constexpr int TERMS = 32, BATCH = 64 * TERMS;
    static_assert(ROWS == COLUMNS && ROWS * TERMS == MW_THREADS * RUN);

    struct memory {
        float left[TERMS][ROWS], right[TERMS][COLUMNS];
        char patches[MW_WARPS][patch::BYTES];
    };

    /* A thread's run of each panel begins here. */
    struct share {
        int place, term;
    };

    /* Of a thread: two columns of its warp's patch. */
    struct sums {
        float at[PATCH_ROWS][2];
    };
};

MW_INLINE plain::share share_of(const operand &source)
{
    constexpr int RUNS = plain::ROWS / RUN;
    int thread = mw_thread();
    return source.is_across ? plain::share{thread % RUNS * RUN, thread / RUNS}
                            : plain::share{thread % plain::ROWS, thread / plain::ROWS * RUN};
}

MW_INLINE run fetch(const operand &source, int64_t k_size, int first_place, int64_t first_term)
{
    plain::share own = share_of(source);
    stretch from = find_run(source, k_size, first_place + own.place, first_term + own.term);
    return load_run(from.line, source.lines.dtype, from.index, from.count);
}

MW_INLINE void spread(const operand &source, const run &values, float (*to)[plain::ROWS])
{
    plain::share own = share_of(source);
    if (source.is_across) {
        *(float4 *)&to[own.term][own.place] = half_of(values, 0);
        *(float4 *)&to[own.term][own.place + RUN / 2] = half_of(values, 1);
        return;
    }
    MW_UNROLL
    for (int i = 0; i < RUN; i++)
        to[own.term + i][own.place] = values.at[i];
}

MW_INLINE plain::sums sum_step(const plain::memory *memory, int terms)
{
    plain::sums sums = {};
    int row = warp() * PATCH_ROWS;
    int column = 2 * lane();
    for (int term = 0; term < terms; term++) {
        const auto *rows = (const float4 *)&memory->left[term][row];
        run left = join(rows[0], rows[1]);
        float2 right = *(const float2 *)&memory->right[term][column];
        MW_UNROLL
        for (int i = 0; i < PATCH_ROWS; i++) {
            sums.at[i][0] = fmaf(left.at[i], right.x, sums.at[i][0]);
            sums.at[i][1] = fmaf(left.at[i], right.y, sums.at[i][1]);
        }
    }
    return sums;
}

MW_INLINE void add_sums(plain::sums &to, const plain::sums &from)
{
    MW_UNROLL
    for (int i = 0; i < 2 * PATCH_ROWS; i++)
        to.at[i / 2][i % 2] += from.at[i / 2][i % 2];
}

MW_INLINE plain::sums sum_pass(const product &job, plain::memory *memory, int column, bool has_rows)
{
    plain::sums total = {};
    plain::sums batch = {};
    run left = {};
    run right = {};
    /* Each step is fetched before the one ahead of it is summed. */
    for (int64_t term = -plain::TERMS; term < job.k_size; term += plain::TERMS) {
        int64_t next = term + plain::TERMS;
        if (term >= 0) {
            mw_barrier();
            spread(job.left, left, memory->left);
            spread(job.right, right, memory->right);
            mw_barrier();
        }
        if (next < job.k_size) {
            left = fetch(job.left, job.k_size, 0, next);
            right = fetch(job.right, job.k_size, column, next);
        }
        if (term < 0 || !has_rows)
            continue;
        add_sums(batch, sum_step(memory, (int)mw_min(plain::TERMS, job.k_size - term)));
        if (next % plain::BATCH == 0 || next >= job.k_size) {
            add_sums(total, batch);
            batch = {};
        }
    }
    return total;
}

template <typename Output>
MW_OUTLINE void multiply_plainly(const product &job, const Output &output)
{
    auto *memory = (plain::memory *)mw_shared_memory();
    patch to = {memory->patches[warp()], warp() * PATCH_ROWS, 0};
    bool has_rows = to.row < job.left.size.count;
    for (; to.column < span_of(job.right.size); to.column += plain::COLUMNS) {
        plain::sums sums = sum_pass(job, memory, to.column, has_rows);
        if (!has_rows)
            continue;
        MW_UNROLL
        for (int i = 0; i < PATCH_ROWS; i++)
            to.put(i, 2 * lane(), sums.at[i][0], sums.at[i][1]);
        mw_warp_barrier();
        output.write(to);
    }
}

} // namespace mw_tiles

#endif
