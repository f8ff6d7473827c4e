/* What route.c does, as a counting sort in which each warp takes one stretch of the slots, so that
 * equal ids keep their order. One worker does all of a small call, and a large one takes stages. */
#ifndef MW_OPS_MOE_CUDA_ROUTE_CUH
#define MW_OPS_MOE_CUDA_ROUTE_CUH

#include "cuda/task.cuh"
#include "ops/moe/cuda/scratch.h"
#include "ops/moe/listing.h"

namespace mw_moe_cuda
{

static_assert((int)MOE_GPU_SORTERS == (int)MW_WARPS);

MW_INLINE int64_t read_id(const mw_view *ids, int64_t slot)
{
    return ids->dtype == MW_INT64 ? mw_load_anywhere<int64_t>(ids->data, slot)
                                  : mw_load_anywhere<int32_t>(ids->data, slot);
}

constexpr int SLOTS_IN_FLIGHT = 8;

/* Reads one element in each MW_WARP, from `first` on. Beyond `end` it converts a zero. The loads
 * have no branch or conversion between them, which would make each wait for the one before. */
template <typename T, typename Value, typename Convert>
MW_INLINE void read_slots(const void *array, int64_t first, int64_t end, Convert convert,
                          Value (&values)[SLOTS_IN_FLIGHT])
{
    T read[SLOTS_IN_FLIGHT] = {};
    auto read_all = [&](auto load) {
        MW_UNROLL
        for (int64_t i = 0; i < SLOTS_IN_FLIGHT; i++)
            if (first + i * MW_WARP < end)
                read[i] = load(first + i * MW_WARP);
    };
    if (mw_is_aligned(array, sizeof(T)))
        read_all([=](int64_t slot) { return ((const T *)array)[slot]; });
    else
        read_all([=](int64_t slot) { return mw_load_anywhere<T>(array, slot); });
    MW_UNROLL
    for (int i = 0; i < SLOTS_IN_FLIGHT; i++)
        values[i] = convert(read[i]);
}

/* Takes this warp's slots in order, and counts each in next[id]. With PLACES, the count so far is
 * the slot's position. Returns this thread's first slot with a bad id, or -1. */
template <bool PLACES> MW_INLINE int64_t pass_slots(const mw_task *task, int64_t *next)
{
    const mw_moe_shape shape = mw_moe_layer_of(task)->shape;
    const mw_view ids = *mw_moe_view(task, MOE_IDS);
    const mw_view routing = *mw_moe_view(task, MOE_ROUTING);
    int64_t *positions = mw_moe_table(task, MOE_POSITIONS);
    auto *records = (mw_moe_record *)mw_moe_data(task, MOE_RECORDS);
    int64_t slots = ids.rows * shape.top_k;
    int64_t each = mw_round_up(mw_divide_up(slots, task->tiles * MW_WARPS), MW_WARP);
    int64_t first = (task->tile * MW_WARPS + mw_thread() / MW_WARP) * each;
    int64_t end = mw_min(slots, first + each);
    int lane = mw_thread() % MW_WARP;
    int64_t bad = -1;
    auto same = [](auto value) { return value; };
    auto widen = [&](uint16_t bits) { return mw_widen(bits, routing.dtype); };
    for (; first < end; first += (int64_t)SLOTS_IN_FLIGHT * MW_WARP) {
        int64_t read[SLOTS_IN_FLIGHT];
        float weights[SLOTS_IN_FLIGHT];
        if (ids.dtype == MW_INT64)
            read_slots<int64_t>(ids.data, first + lane, end, same, read);
        else
            read_slots<int32_t>(ids.data, first + lane, end, same, read);
        if (PLACES && routing.dtype == MW_FLOAT32)
            read_slots<float>(routing.data, first + lane, end, same, weights);
        else if (PLACES)
            read_slots<uint16_t>(routing.data, first + lane, end, widen, weights);
        MW_UNROLL
        for (int64_t i = 0; i < SLOTS_IN_FLIGHT; i++) {
            int64_t slot = first + i * MW_WARP + lane;
            if (slot - lane >= end)
                break;
            bool is_bad = read[i] < -1 || read[i] >= shape.experts;
            bad = bad < 0 && is_bad ? slot : bad;
            int32_t id = is_bad || slot >= end ? -1 : (int32_t)read[i];
            uint32_t alike = mw_match(id);
            int64_t position = id < 0 ? -1 : next[id] + mw_count_bits(alike & ((1U << lane) - 1));
            mw_warp_barrier();
            if (id >= 0 && alike >> lane == 1)
                next[id] = position + 1;
            mw_warp_barrier();
            if (PLACES && slot < end)
                positions[slot] = position;
            if (PLACES && id >= 0)
                records[position] = {slot / shape.top_k, id, weights[i]};
        }
    }
    return bad;
}

/* Returns whether any thread has a bad slot. The error names the first, as on a CPU. */
MW_INLINE bool refuse_ids(const mw_task *task, int64_t bad)
{
    int64_t count = 0;
    mw_scan(bad >= 0, &count);
    if (!count)
        return false;
    auto *slots = (int64_t *)mw_shared_memory();
    slots[mw_thread()] = bad < 0 ? INT64_MAX : bad;
    mw_barrier();
    if (mw_thread() == 0) {
        for (int i = 1; i < MW_THREADS; i++)
            slots[0] = mw_min(slots[0], slots[i]);
        mw_moe_fail_id(&mw_moe_layer_of(task)->shape, slots[0],
                       read_id(mw_moe_view(task, MOE_IDS), slots[0]));
    }
    return true;
}

/* Turns counts[sorter][expert] into first positions, and notes where each rank's begin. */
MW_INLINE void sum_counts(const mw_task *task, int64_t *counts, int64_t sorters, int64_t pitch)
{
    int64_t experts = mw_moe_layer_of(task)->shape.experts;
    int64_t total = 0;
    for (int64_t first = 0; first < experts; first += MW_THREADS) {
        int64_t expert = first + mw_thread();
        int64_t sum = 0;
        for (int64_t sorter = 0; sorter < sorters && expert < experts; sorter++)
            sum += counts[sorter * pitch + expert];
        int64_t position = mw_scan(sum, &total);
        for (int64_t sorter = 0; sorter < sorters && expert < experts; sorter++) {
            int64_t count = counts[sorter * pitch + expert];
            counts[sorter * pitch + expert] = position;
            position += count;
        }
    }
    mw_barrier();
    if (mw_thread() <= task->ranks)
        mw_moe_table(task, MOE_STARTS)[mw_thread()] =
            mw_thread() < task->ranks
                ? counts[mw_moe_first_expert(experts, task->ranks, mw_thread())]
                : total;
    mw_barrier();
}

/* Lists the tokens that travel to a rank, each at the first of its positions from `first` to `end`.
 * Returns their count. */
MW_INLINE int64_t list_tokens(const mw_task *task, int64_t first, int64_t end)
{
    int64_t top_k = mw_moe_layer_of(task)->shape.top_k;
    const int64_t *positions = mw_moe_table(task, MOE_POSITIONS);
    auto *records = (mw_moe_record *)mw_moe_data(task, MOE_RECORDS);
    int64_t tokens = 0;
    for (int64_t from = first; from < end; from += MW_THREADS) {
        int64_t position = from + mw_thread();
        int64_t token = position < end ? records[position].token : 0;
        int64_t earliest = position;
        for (int64_t k = 0; k < top_k && position < end; k++) {
            int64_t other = positions[token * top_k + k];
            earliest = other >= first ? mw_min(earliest, other) : earliest;
        }
        bool is_new = position < end && earliest == position;
        int64_t place = mw_scan(is_new, &tokens);
        if (is_new) {
            mw_moe_table(task, MOE_SENT_TOKENS)[first + place] = token;
            records[position].token = place;
        }
        mw_barrier();
        if (earliest < position)
            records[position].token = records[earliest].token;
    }
    return tokens;
}

MW_INLINE void note_rank(const mw_task *task, int rank)
{
    const int64_t *starts = mw_moe_table(task, MOE_STARTS);
    int64_t tokens = rank == task->rank ? 0 : list_tokens(task, starts[rank], starts[rank + 1]);
    if (mw_thread() == 0)
        mw_moe_write_note(task, rank, tokens);
}

/* This warp's counts, which begin as a copy of `from`, or at zero. */
MW_INLINE int64_t *own_counts(const mw_task *task, const int64_t *from)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    auto *counts = (int64_t *)mw_task_memory(task, mw_moe_gpu_route_bytes(shape));
    int64_t *next = counts + mw_thread() / MW_WARP * shape->experts;
    for (int64_t expert = mw_thread() % MW_WARP; expert < shape->experts; expert += MW_WARP)
        next[expert] = from ? from[expert] : 0;
    mw_warp_barrier();
    return next;
}

MW_OUTLINE void route(const mw_task *task)
{
    const mw_moe_shape *shape = &mw_moe_layer_of(task)->shape;
    int64_t slots = mw_moe_view(task, MOE_IDS)->rows * shape->top_k;
    int64_t tiles = mw_min(mw_divide_up(slots, MOE_GPU_STRETCH), MOE_GPU_SORT_TILES);
    if (int at = mw_thread(); at < task->ranks * MOE_SORTINGS)
        mw_moe_table(task, MOE_SORT_TILES)[at] =
            tiles < 2 ? 0 : (at == MOE_SORT_COUNT || at == MOE_SORT_PLACE ? tiles : 1);
    if (tiles > 1)
        return;
    int64_t *next = own_counts(task, NULL);
    if (refuse_ids(task, pass_slots<false>(task, next)))
        return;
    sum_counts(task, next - mw_thread() / MW_WARP * shape->experts, MW_WARPS, shape->experts);
    pass_slots<true>(task, next);
    if (task->ranks == 1)
        return;
    mw_barrier();
    for (int rank = 0; rank < task->ranks; rank++)
        note_rank(task, rank);
}

MW_INLINE void count_slots(const mw_task *task, int64_t *row, int64_t experts)
{
    int lane = mw_thread() % MW_WARP;
    int64_t *next = own_counts(task, NULL);
    int64_t bad = pass_slots<false>(task, next);
    bad = bad < 0 ? INT64_MAX : bad;
    for (int distance = 1; distance < MW_WARP; distance *= 2)
        bad = mw_min(bad, mw_shuffle(bad, lane ^ distance));
    mw_warp_barrier();
    for (int64_t expert = lane; expert < experts; expert += MW_WARP)
        row[expert] = next[expert];
    if (lane == 0)
        row[experts] = bad == INT64_MAX ? -1 : bad;
}

static_assert(MOE_GPU_SORT_TILES * MOE_GPU_SORTERS <= MW_THREADS);

MW_OUTLINE void sort(const mw_task *task)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    int64_t experts = layer->shape.experts;
    int64_t *counts = mw_moe_table(task, MOE_COUNTS);
    int64_t *row = counts + (task->tile * MW_WARPS + mw_thread() / MW_WARP) * (experts + 1);
    int64_t sorters = mw_moe_table(task, MOE_SORT_TILES)[MOE_SORT_COUNT] * MW_WARPS;
    if (layer->job == MOE_SORT_COUNT)
        count_slots(task, row, experts);
    else if (layer->job == MOE_SORT_PLACE)
        pass_slots<true>(task, own_counts(task, row));
    else if (layer->job == MOE_SORT_LIST)
        note_rank(task, (int)task->group);
    else if (!refuse_ids(task, mw_thread() < sorters ? counts[mw_thread() * (experts + 1) + experts]
                                                     : -1))
        sum_counts(task, counts, sorters, experts + 1);
}

} // namespace mw_moe_cuda

#endif
