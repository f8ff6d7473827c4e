#include "runtime/checker.h"

#include <inttypes.h>
#include <stdlib.h>

#include "runtime/regions.h"

typedef struct touch {
    const mw_image_stage *stage;
    int64_t group, tile;
    mw_region region;
    bool writes;
} touch;

struct mw_checker {
    pthread_mutex_t lock;
    mw_array tensors; /* For each, an mw_array of the touches of the stages that write it. */
};

mw_status mw_checker_create(mw_checker **checker)
{
    *checker = calloc(1, sizeof **checker);
    if (!*checker)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a checked launch");
    pthread_mutex_init(&(*checker)->lock, NULL);
    return MW_OK;
}

void mw_checker_destroy(mw_checker *checker)
{
    if (!checker)
        return;
    for (int64_t i = 0; i < checker->tensors.count; i++)
        free(((mw_array *)checker->tensors.data)[i].data);
    free(checker->tensors.data);
    pthread_mutex_destroy(&checker->lock);
    free(checker);
}

static bool contains(mw_region outer, mw_region inner)
{
    return inner.rows >= 0 && inner.columns >= 0 &&
           (!inner.rows || !inner.columns ||
            (inner.row >= outer.row && inner.rows <= outer.row + outer.rows - inner.row &&
             inner.column >= outer.column &&
             inner.columns <= outer.column + outer.columns - inner.column));
}

static bool overlap(mw_region a, mw_region b)
{
    return mw_max(a.row, b.row) < mw_min(a.row + a.rows, b.row + b.rows) &&
           mw_max(a.column, b.column) < mw_min(a.column + a.columns, b.column + b.columns);
}

static mw_status fail_outside(mw_region region, const char *what, const char *name)
{
    return mw_fail(MW_ERROR_ARGUMENT,
                   "touches %" PRId64 " rows from %" PRId64 " and %" PRId64 " columns from %" PRId64
                   ", outside %s\"%s\"",
                   region.rows, region.row, region.columns, region.column, what, name);
}

static mw_status record(mw_checker *checker, mw_tensor tensor, const touch *ours, const char *name)
{
    MW_TRY(mw_array_append(&checker->tensors, NULL, mw_max(0, tensor + 1 - checker->tensors.count),
                           sizeof(mw_array)));
    mw_array *touches = (mw_array *)checker->tensors.data + tensor;
    for (int64_t i = 0; i < touches->count; i++) {
        const touch *theirs = (const touch *)touches->data + i;
        if (theirs->stage == ours->stage && (theirs->writes || ours->writes) &&
            (theirs->group != ours->group || theirs->tile != ours->tile) &&
            overlap(theirs->region, ours->region))
            return mw_fail(MW_ERROR_ARGUMENT,
                           "and tile %" PRId64 " of group %" PRId64
                           " have unordered writes to one place of \"%s\"",
                           theirs->tile, theirs->group, name);
    }
    return mw_array_append(touches, ours, 1, sizeof *ours);
}

static bool stage_writes(const mw_sections *image, const mw_image_stage *stage, mw_tensor tensor)
{
    const mw_image_access *access = image->accesses + stage->first_access;
    for (int32_t i = 0; i < stage->accesses; i++, access++)
        if (access->tensor == tensor && mw_access_writes(access, &image->tensors[tensor]))
            return true;
    return false;
}

static mw_status admit_access(const mw_worker *worker, int index)
{
    const mw_sections *image = &worker->launch->image;
    const mw_image_access *access = &image->accesses[worker->stage->first_access + index];
    const mw_image_tensor *tensor = &image->tensors[access->tensor];
    const mw_view *view = &worker->task.views[access->tensor];
    const char *name = image->blob + tensor->name;
    if (!view->data)
        return MW_OK;
    mw_region share = mw_access_share(worker, access);
    if (!contains((mw_region){.rows = view->rows, .columns = view->columns}, share))
        return fail_outside(share, "", name);
    touch ours = {worker->stage, worker->task.group, worker->task.tile,
                  mw_task_region(&worker->task, index), mw_access_writes(access, tensor)};
    if (!contains(share, ours.region))
        return fail_outside(ours.region, "its share of ", name);
    if (!stage_writes(image, worker->stage, access->tensor))
        return MW_OK;
    mw_checker *checker = worker->launch->checker;
    pthread_mutex_lock(&checker->lock);
    mw_status status = record(checker, access->tensor, &ours, name);
    pthread_mutex_unlock(&checker->lock);
    return status;
}

mw_status mw_checker_admit(const mw_worker *worker)
{
    for (int i = 0; i < worker->stage->accesses; i++) {
        mw_status status = admit_access(worker, i);
        if (status != MW_OK)
            return mw_fail(status, "tile %" PRId64 " of group %" PRId64 " of stage \"%s\" %s",
                           worker->task.tile, worker->task.group,
                           worker->launch->image.blob + worker->stage->name, mw_last_error());
    }
    return MW_OK;
}
