#include "runtime/capacity.h"

#include <inttypes.h>

#include "runtime/arguments.h"

mw_status mw_capacity_demand(mw_program *program, mw_tensor number)
{
    mw_demanded ours = {program->marks[number], program->sections.tensors[number].across};
    if (!ours.across && program->workspace->device >= 0)
        ours.across = MW_ACROSS_SUM;
    if (!ours.across)
        return MW_OK;
    int at = 0;
    while (at < program->demand_count &&
           (program->demands[at].mark != ours.mark || program->demands[at].across != ours.across))
        at++;
    if (at == MW_MAX_DEMANDS)
        return mw_fail(MW_ERROR_ARGUMENT, "a graph knows the room of at most %d capacities ahead",
                       MW_MAX_DEMANDS);
    program->demands[at] = ours;
    program->demand_count += at == program->demand_count;
    program->ports[number].demand = at + 1;
    return MW_OK;
}

void mw_capacity_tell(const mw_launch *launch, int64_t *rows)
{
    const mw_program *program = launch->program;
    for (int i = 0; i < program->demand_count; i++)
        rows[i] = 0;
    for (mw_tensor number = 1; program->demand_count && number < program->image->tensors.count;
         number++) {
        const mw_image_tensor *tensor = &launch->image.tensors[number];
        int32_t at = program->ports[number].demand - 1;
        if (at >= 0)
            rows[at] =
                mw_max(rows[at], mw_times(program->views[tensor->like].rows, tensor->factor));
    }
}

bool mw_capacity_fits(const mw_launch *launch, const int64_t *totals)
{
    bool fits = true;
    for (int i = 0; i < launch->program->demand_count; i++) {
        mw_mark *mark = (mw_mark *)launch->workspace->marks.data + launch->program->demands[i].mark;
        fits &= totals[i] <= mark->placed;
        mark->asked = mw_max(mark->asked, totals[i]);
        /* The worst case is generous already, so only a size that rises slowly gets more. */
        if (totals[i] > mark->rows)
            mark->rows = mw_max(totals[i], mw_plus(mark->placed, mark->placed / 4));
    }
    return fits;
}

/* Else this rank could begin its next step while the ranks are still in this one. */
static bool follows_agreement(const mw_sections *image, const mw_image_stage *stage)
{
    const mw_image_stage *agree = image->stages;
    while (agree->wait != MW_WAIT_HEADERS)
        agree++;
    for (int32_t i = stage->first_access; i < stage->first_access + stage->accesses; i++)
        if (image->accesses[i].tensor == image->accesses[agree->first_access].tensor)
            return true;
    return false;
}

static int deny_room(const mw_worker *worker, mw_tensor tensor, int64_t rows, const char *why)
{
    mw_launch_end(worker->launch, MW_FAILED,
                  mw_fail(MW_ERROR_ARGUMENT,
                          "stage \"%s\" asks for %" PRId64 " rows of tensor %d, %s",
                          worker->launch->image.blob + worker->stage->name, rows, tensor, why));
    return 0;
}

static void raise_to(int64_t *value, int64_t wanted) // NOLINT(readability-non-const-parameter)
{
    int64_t seen = __atomic_load_n(value, __ATOMIC_RELAXED);
    while (seen < wanted && !__atomic_compare_exchange_n(value, &seen, wanted, true,
                                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

int mw_task_has_room(const mw_task *task, mw_tensor tensor, int64_t rows)
{
    mw_worker *worker = mw_worker_of(task);
    const mw_launch *launch = worker->launch;
    if (tensor < 1 || tensor >= launch->image.image->tensors.count)
        return deny_room(worker, tensor, rows, "which does not exist");
    if (!launch->image.tensors[tensor].capacity)
        return rows <= task->views[tensor].rows ||
               deny_room(worker, tensor, rows, "which has fewer and no capacity");
    mw_mark *mark = mw_mark_of(launch, tensor);
    raise_to(&mark->asked, rows);
    if (rows <= mark->placed)
        return worker->verdict != MW_LACKS_ROOM;
    if (task->ranks > 1 && !follows_agreement(&launch->image, worker->stage))
        return deny_room(worker, tensor, rows, "and so must read the result of mw_graph_agree");
    /* Routing varies from call to call, and each growth costs a launch and fresh pages. */
    raise_to(&mark->rows, mw_plus(rows, rows / 4));
    worker->verdict = MW_LACKS_ROOM;
    return 0;
}
