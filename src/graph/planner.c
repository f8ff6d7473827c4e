#include "graph/planner.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

typedef struct slot {
    mw_tensor first, last; /* Its tenants. */
    int64_t width;         /* The most of theirs. */
} slot;

static bool is_over(const mw_index *index, mw_tensor tensor, int64_t stage)
{
    for (int32_t use = index->last_use[tensor]; use != MW_NO_USE; use = index->previous_use[use])
        if (!mw_index_precedes(index, index->stage_of[use], stage))
            return false;
    return true;
}

static bool is_yet_to_come(const mw_index *index, mw_tensor tensor, int64_t stage)
{
    for (int32_t use = index->last_use[tensor]; use != MW_NO_USE; use = index->previous_use[use])
        if (!mw_index_precedes(index, stage, index->stage_of[use]))
            return false;
    return true;
}

/* Whether `stage` waits for every rank to send what it sends only once it is done with `tensor`. */
static bool clears(const mw_index *index, int64_t stage, mw_tensor tensor)
{
    const mw_sections *image = &index->image;
    const mw_image_stage *record = &image->stages[stage];
    if (record->wait != MW_WAIT_ARRIVAL ||
        image->tensors[image->accesses[record->first_access].tensor].expected)
        return false;
    int32_t use = index->previous_use[record->first_access];
    return use != MW_NO_USE && image->accesses[use].mode == MW_SEND &&
           is_over(index, tensor, index->stage_of[use]);
}

bool mw_may_follow(const mw_index *index, mw_tensor last, mw_tensor next)
{
    const mw_image_tensor *tensors = index->image.tensors;
    if (tensors[last].symmetric != tensors[next].symmetric)
        return false;
    for (int32_t use = index->last_use[next]; use != MW_NO_USE; use = index->previous_use[use])
        if (!is_over(index, last, index->stage_of[use]))
            return false;
    if (!tensors[next].symmetric)
        return true;
    /* Other ranks put to it, so they must all know that this rank is done with the last. */
    for (int64_t stage = index->stage_of[index->last_use[last]] + 1;
         stage < index->stage_of[index->last_use[next]]; stage++)
        if (clears(index, stage, last) && is_yet_to_come(index, next, stage))
            return true;
    return false;
}

/* Bytes for each row of its origin, or as far as the image tells. */
static int64_t width_of(const mw_image_tensor *tensor)
{
    int64_t size = tensor->dtype == MW_ANY_DTYPE ? 4 : (int64_t)mw_dtype_size(tensor->dtype);
    return mw_times(mw_times(tensor->columns, size),
                    tensor->rows ? tensor->rows : tensor->origin_factor);
}

/* Whether their sizes rise and fall together, so that sharing wastes little. */
static bool are_alike(const mw_sections *image, const mw_image_tensor *a, const mw_image_tensor *b)
{
    if (a->capacity || b->capacity)
        return a->capacity && b->capacity &&
               strcmp(image->blob + a->capacity, image->blob + b->capacity) == 0;
    return a->rows || b->rows ? a->rows && b->rows : a->origin == b->origin;
}

/* The narrowest that is wide enough, or else the widest. */
static bool fits_better(const slot *one, const slot *other, int64_t width)
{
    if ((one->width >= width) != (other->width >= width))
        return one->width >= width;
    return one->width >= width ? one->width < other->width : one->width > other->width;
}

static mw_status place(const mw_index *index, mw_image_tensor *tensors, mw_tensor number,
                       mw_array *slots)
{
    int64_t width = width_of(&tensors[number]);
    slot *best = NULL;
    for (int64_t i = 0; i < slots->count; i++) {
        slot *each = (slot *)slots->data + i;
        if (are_alike(&index->image, &tensors[each->first], &tensors[number]) &&
            (!best || fits_better(each, best, width)) && mw_may_follow(index, each->last, number))
            best = each;
    }
    if (!best)
        return mw_array_append(slots, &(slot){number, number, width}, 1, sizeof(slot));
    best->last = number;
    best->width = mw_max(best->width, width);
    tensors[number].slot = best->first;
    return MW_OK;
}

/* The tools read the tables of cuts and thresholds when a launch is over. Ranks must plan their
 * symmetric tensors alike, which only `across` and `gathered` promise. */
static mw_status plan(const mw_index *index, mw_image_tensor *tensors, bool *is_kept,
                      mw_array *slots)
{
    const mw_image *image = index->image.image;
    for (mw_tensor number = 0; number < image->tensors.count; number++) {
        const mw_image_tensor *tensor = &tensors[number];
        is_kept[number] = tensor->role != MW_ROLE_SCRATCH ||
                          (tensor->symmetric && !tensor->across && !tensor->gathered);
        is_kept[0] = is_kept[tensor->bounds] = is_kept[tensor->expected] = true;
    }
    for (int64_t use = 0; use < image->accesses.count; use++) {
        mw_tensor number = index->image.accesses[use].tensor;
        if (index->previous_use[use] == MW_NO_USE && !is_kept[number])
            MW_TRY(place(index, tensors, number, slots));
    }
    return MW_OK;
}

mw_status mw_plan_memory(const mw_index *index, mw_image_tensor *tensors)
{
    mw_array is_kept = {0};
    mw_array slots = {0};
    MW_TRY(mw_array_append(&is_kept, NULL, index->image.image->tensors.count, sizeof(bool)));
    mw_status status = plan(index, tensors, is_kept.data, &slots);
    free(is_kept.data);
    free(slots.data);
    return status;
}
