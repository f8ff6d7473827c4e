#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"
#include "graph/verify.h"

static const char *tensor_name(const mw_sections *image, int32_t tensor)
{
    return image->blob + image->tensors[tensor].name;
}

static mw_status check_table(const mw_sections *image, int32_t number, const char *use,
                             int64_t rows, int64_t columns)
{
    const mw_image_tensor *table = &image->tensors[number];
    if (number && (table->dtype != MW_INT64 || table->rows < rows || table->columns < columns ||
                   table->optional || table->role == MW_ROLE_SAVED))
        return mw_fail(MW_ERROR_ARGUMENT,
                       "takes %s from \"%s\", which must always be there, as int64 with at least "
                       "%" PRId64 " fixed rows and %" PRId64 " columns",
                       use, tensor_name(image, number), rows, columns);
    return MW_OK;
}

static mw_status check_extent(const mw_sections *image, const mw_image_stage *stage,
                              const mw_image_access *access)
{
    const mw_image_tensor *tensor = &image->tensors[access->tensor];
    const char *name = tensor_name(image, access->tensor);
    if (access->span == MW_OWN && tensor->parts % stage->groups && stage->groups % tensor->parts)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "has %d groups, which cannot share the %" PRId64 " parts of \"%s\"",
                       stage->groups, tensor->parts, name);
    if (access->tile_columns && tensor->columns && !stage->tile_table &&
        mw_times(stage->tiles - 1, access->tile_columns) >= tensor->columns)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "has tiles outside \"%s\": %" PRId64 " of %" PRId64
                       " columns each, where it has %" PRId64,
                       name, stage->tiles, access->tile_columns, tensor->columns);
    MW_TRY(check_table(image, tensor->bounds, "bounds", tensor->parts + 1, 1));
    return check_table(image, tensor->expected, "thresholds", tensor->parts, image->image->ranks);
}

/* Whether two tiles could touch one place through these accesses to one tensor. */
static bool tiles_collide(const mw_image_stage *stage, const mw_image_tensor *tensor,
                          const mw_image_access *a, const mw_image_access *b)
{
    if (stage->groups > 1 &&
        (a->span == MW_ALL || b->span == MW_ALL || stage->groups > tensor->parts))
        return true;
    if (stage->is_cut)
        return !(a->row_axis || a->column_axis) || a->row_axis != b->row_axis ||
               a->column_axis != b->column_axis;
    bool several = stage->tiles > 1 || stage->tile_table;
    return several && (!a->tile_columns || a->tile_columns != b->tile_columns);
}

static mw_status check_collisions(const mw_sections *image, const mw_image_stage *stage,
                                  const mw_image_access *access)
{
    const mw_image_tensor *tensor = &image->tensors[access->tensor];
    if (stage->own_regions || !mw_access_writes(access, tensor))
        return MW_OK;
    const mw_image_access *other = image->accesses + stage->first_access;
    for (int32_t i = 0; i < stage->accesses; i++, other++)
        if (other->tensor == access->tensor && tiles_collide(stage, tensor, access, other))
            return mw_fail(MW_ERROR_ARGUMENT,
                           "has unordered writes to one place of \"%s\": one tile writes what "
                           "another %s",
                           tensor_name(image, access->tensor),
                           other->mode == MW_READ ? "reads" : "writes");
    return MW_OK;
}

/* How many columns of a tensor an access reaches, as far as the image tells. */
static int64_t reach(const mw_image_stage *stage, const mw_image_access *access,
                     const mw_image_tensor *tensor)
{
    int64_t all = tensor->columns ? tensor->columns : 1;
    if (!access->tile_columns || stage->tile_table || stage->is_cut)
        return all;
    return mw_min(all, mw_times(stage->tiles, access->tile_columns));
}

/* The most columns of a tensor that one of the stages so far writes, and that stage. */
typedef struct written {
    int64_t columns;
    const mw_image_stage *stage;
} written;

static mw_status check_written(const mw_sections *image, const mw_image_stage *stage,
                               const mw_image_access *access, const written *so_far)
{
    const mw_image_tensor *tensor = &image->tensors[access->tensor];
    if (!mw_access_reads(access) || mw_tensor_is_read_only(tensor) ||
        (mw_tensor_is_callers(tensor) && access->mode == MW_UPDATE) ||
        so_far->columns >= reach(stage, access, tensor))
        return MW_OK;
    if (so_far->stage)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "reads columns of \"%s\" that stage \"%s\" does not write",
                       tensor_name(image, access->tensor), image->blob + so_far->stage->name);
    return mw_fail(MW_ERROR_ARGUMENT, "reads \"%s\", and no write precedes that",
                   tensor_name(image, access->tensor));
}

static mw_status check_stage(const mw_sections *image, const mw_image_stage *stage, written *all)
{
    MW_TRY(check_table(image, stage->tile_table, "tile counts", stage->groups,
                       mw_plus(stage->tile_column, 1)));
    const mw_image_access *first = image->accesses + stage->first_access;
    for (const mw_image_access *access = first; access < first + stage->accesses; access++) {
        if (!access->tensor)
            continue;
        MW_TRY(check_extent(image, stage, access));
        MW_TRY(check_collisions(image, stage, access));
        MW_TRY(check_written(image, stage, access, &all[access->tensor]));
    }
    for (const mw_image_access *access = first; access < first + stage->accesses; access++) {
        const mw_image_tensor *tensor = &image->tensors[access->tensor];
        int64_t columns = reach(stage, access, tensor);
        if (mw_access_writes(access, tensor) && columns > all[access->tensor].columns)
            all[access->tensor] = (written){columns, stage};
    }
    return MW_OK;
}

static mw_status check_stages(const mw_index *index)
{
    const mw_sections *image = &index->image;
    mw_array all = {0};
    mw_status status = mw_array_append(&all, NULL, image->image->tensors.count, sizeof(written));
    for (int64_t s = 0; s < image->image->stages.count && status == MW_OK; s++) {
        status = check_stage(image, &image->stages[s], all.data);
        if (status != MW_OK)
            mw_fail(status, "stage \"%s\" %s", image->blob + image->stages[s].name,
                    mw_last_error());
    }
    free(all.data);
    return status;
}

mw_status mw_verify(const mw_index *index)
{
    mw_status status = check_stages(index);
    if (status == MW_OK)
        status = mw_verify_order(index);
    if (status != MW_OK)
        mw_fail(status, "graph \"%s\": %s", index->image.blob + index->image.image->name,
                mw_last_error());
    return status;
}
