/* What combine.c does, by a whole worker: each token's results, summed in slot order. */
#ifndef MW_OPS_MOE_CUDA_COMBINE_CUH
#define MW_OPS_MOE_CUDA_COMBINE_CUH

#include "cuda/task.cuh"
#include "ops/moe/cuda/jobs.h"
#include "ops/moe/cuda/scratch.h"
#include "ops/moe/traffic.h"

namespace mw_moe_cuda
{

struct term {
    const void *row; /* Null for a masked slot. */
    float weight;
};

static_assert(sizeof(term) == MOE_GPU_TERM_BYTES);

/* Tokens in a tile: two tiles for each worker, unless their terms outgrow shared memory. */
MW_INLINE int64_t combined_tokens(const mw_task *task)
{
    int64_t most = MW_CUDA_TILE_BYTES / (mw_moe_layer_of(task)->shape.top_k * MOE_GPU_TERM_BYTES);
    int64_t tokens = mw_moe_view(task, MOE_IDS)->rows;
    return mw_max(1, mw_min(most, mw_divide_up(tokens, 2 * (int64_t)task->workers)));
}

/* COUNT elements that one instruction moves. */
template <typename T, int COUNT> struct alignas(sizeof(T) * COUNT) packet {
    T values[COUNT];
};

/* Results have the dtype of the sum. Each thread sums one packet of a token at a time. */
template <typename T, int COUNT>
MW_INLINE void sum_terms(const mw_view sum, mw_region tokens, const term *terms, int64_t top_k)
{
    constexpr int IN_FLIGHT = 8;
    using piece = packet<T, COUNT>;
    int64_t across = sum.columns / COUNT;
    for (int64_t at = mw_thread(); at < tokens.rows * across; at += MW_THREADS) {
        const term *ours = terms + at / across * top_k;
        int64_t column = at % across;
        float sums[COUNT] = {};
        for (int64_t first = 0; first < top_k; first += IN_FLIGHT) {
            piece read[IN_FLIGHT] = {};
            float weights[IN_FLIGHT] = {};
            MW_UNROLL
            for (int k = 0; k < IN_FLIGHT; k++) {
                if (first + k < top_k && ours[first + k].row) {
                    read[k] = ((const piece *)ours[first + k].row)[column];
                    weights[k] = ours[first + k].weight;
                }
            }
            MW_UNROLL
            for (int k = 0; k < IN_FLIGHT; k++) {
                MW_UNROLL
                for (int i = 0; i < COUNT; i++) {
                    if constexpr (sizeof(T) == 4)
                        sums[i] = fmaf(weights[k], read[k].values[i], sums[i]);
                    else
                        sums[i] = fmaf(weights[k], mw_widen(read[k].values[i], sum.dtype), sums[i]);
                }
            }
        }
        piece result = {};
        MW_UNROLL
        for (int i = 0; i < COUNT; i++) {
            if constexpr (sizeof(T) == 4)
                result.values[i] = sums[i];
            else
                result.values[i] = mw_narrow(sums[i], sum.dtype);
        }
        void *row = mw_view_row(&sum, tokens.row + at / across);
        if constexpr (COUNT == 1)
            mw_store_anywhere(row, column, result.values[0]);
        else
            ((piece *)row)[column] = result;
    }
}

MW_OUTLINE void combine(const mw_task *task)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    int64_t top_k = layer->shape.top_k;
    mw_region tokens = mw_moe_combined_tokens(task);
    const int64_t *positions = mw_moe_table(task, MOE_POSITIONS) + tokens.row * top_k;
    const auto *records = (const mw_moe_record *)mw_moe_data(task, MOE_RECORDS);
    const mw_view *scores = mw_moe_view(task, MOE_ROUTING_GRADIENT);
    auto *terms = (term *)mw_task_memory(task, tokens.rows * top_k * MOE_GPU_TERM_BYTES);
    for (int64_t slot = mw_thread(); slot < tokens.rows * top_k; slot += MW_THREADS) {
        int64_t position = positions[slot];
        terms[slot] = {NULL, 0};
        if (position >= 0 && mw_moe_has_results(task))
            terms[slot] = {mw_moe_find_result(task, position, MOE_RESULTS, MOE_RESULTS_IN),
                           layer->is_backward ? 1 : records[position].weight};
        if (mw_moe_has_scores(task))
            mw_element_store(scores->data, scores->dtype, tokens.row * top_k + slot,
                             mw_moe_find_score(task, position));
    }
    if (!mw_moe_has_results(task))
        return;
    mw_barrier();
    const mw_view *sum = mw_moe_view(task, MOE_SUM);
    bool is_wide =
        mw_is_aligned(sum->data, 16) && sum->columns * mw_float_size(sum->dtype) % 16 == 0;
    if (sum->dtype == MW_FLOAT32 && is_wide)
        sum_terms<float, 4>(*sum, tokens, terms, top_k);
    else if (sum->dtype == MW_FLOAT32)
        sum_terms<float, 1>(*sum, tokens, terms, top_k);
    else if (is_wide)
        sum_terms<uint16_t, 8>(*sum, tokens, terms, top_k);
    else
        sum_terms<uint16_t, 1>(*sum, tokens, terms, top_k);
}

} // namespace mw_moe_cuda

#endif
