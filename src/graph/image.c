#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "graph/format.h"

mw_sections mw_image_sections_at(const mw_image *image, const void *copy)
{
    const char *bytes = copy;
    return (mw_sections){
        .image = copy,
        .tensors = (const mw_image_tensor *)(bytes + image->tensors.offset),
        .stages = (const mw_image_stage *)(bytes + image->stages.offset),
        .accesses = (const mw_image_access *)(bytes + image->accesses.offset),
        .runs = (const mw_image_run *)(bytes + image->runs.offset),
        .events = (const mw_image_event *)(bytes + image->events.offset),
        .links = (const int32_t *)(bytes + image->links.offset),
        .queue = (const int32_t *)(bytes + image->queue.offset),
        .blob = bytes + image->blob.offset,
    };
}

mw_sections mw_image_sections(const mw_image *image)
{
    return mw_image_sections_at(image, image);
}

const mw_image_expectation *mw_image_expectations(const mw_image *image)
{
    return (const mw_image_expectation *)((const char *)image + image->expectations.offset);
}

mw_status mw_expect_dtype(mw_dtype dtype, unsigned traits)
{
    if (traits & MW_EXPECT_FLOAT && !mw_dtype_is_float(dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "is %s, and must be a float dtype", mw_dtype_name(dtype));
    if (traits & MW_EXPECT_INDEX && dtype != MW_INT32 && dtype != MW_INT64)
        return mw_fail(MW_ERROR_ARGUMENT, "is %s, and must be int32 or int64",
                       mw_dtype_name(dtype));
    return MW_OK;
}

bool mw_stage_sends(const mw_sections *image, const mw_image_stage *stage, mw_tensor tensor)
{
    const mw_image_access *access = image->accesses + stage->first_access;
    for (int32_t i = 0; i < stage->accesses && tensor; i++, access++)
        if (access->tensor == tensor && access->mode == MW_SEND)
            return true;
    return false;
}

mw_status mw_image_copy(const mw_image *image, mw_image **copy)
{
    if (!image || image->magic != MW_IMAGE_MAGIC || image->version != MW_IMAGE_VERSION)
        return mw_fail(MW_ERROR_ARGUMENT, "the image is null, or not one of format version %d",
                       MW_IMAGE_VERSION);
    *copy = malloc((size_t)image->bytes);
    if (!*copy)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a copy of an image");
    memcpy(*copy, image, (size_t)image->bytes);
    return MW_OK;
}

void mw_image_destroy(mw_image *image)
{
    free(image);
}
