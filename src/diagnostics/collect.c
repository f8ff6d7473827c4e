/* At both levels, what a stage writes is copied tile by tile before the tile signals. So it is kept
 * even if a later stage overwrites it, and only valid rows are. */
#include "diagnostics/collect.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/binding.h"
#include "runtime/regions.h"

static bool is_kernel_level(const mw_collection *c)
{
    return c->options->level == MW_DUMP_KERNEL;
}

/* Under the lock. */
static void give_up(mw_collection *c, mw_status status)
{
    if (c->failure.status == MW_OK)
        mw_failure_keep(&c->failure, status);
}

/* Under the lock. False after a failure. */
static bool afford(mw_collection *c, int64_t bytes)
{
    c->held = mw_plus(c->held, bytes);
    if (c->held > c->options->memory_budget)
        give_up(c, mw_fail(MW_ERROR_MEMORY,
                           "it needs more than the memory budget of %" PRId64
                           " bytes; raise that, or narrow the filters",
                           c->options->memory_budget));
    return c->failure.status == MW_OK;
}

/* Under the lock. Null after a failure. */
static void *allocate(mw_collection *c, int64_t bytes)
{
    void *data = afford(c, bytes) ? malloc((size_t)bytes) : NULL;
    if (!data)
        give_up(c, mw_fail(MW_ERROR_MEMORY, "out of memory for %" PRId64 " bytes", bytes));
    return data;
}

/* Cuts a region down to the valid rows and columns. */
static mw_region clip(const mw_launch *launch, mw_tensor number, const mw_operand *operand,
                      mw_region region)
{
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    const mw_view *views = launch->tables;
    mw_range rows = {0, views[number].data ? views[number].rows : 0};
    int64_t columns = views[number].columns;
    if (tensor->bounds && views[tensor->bounds].data)
        rows =
            (mw_range){mw_max(0, mw_table_read(&views[tensor->bounds], 0, 0)),
                       mw_min(rows.end, mw_table_read(&views[tensor->bounds], tensor->parts, 0))};
    if (operand->points_to && operand->points_to != number) {
        region.column = 0;
        region.columns = columns = views[operand->points_to].columns;
    }
    if (operand->columns)
        columns = mw_min(columns, operand->columns);
    mw_region valid = {.row = mw_max(region.row, rows.first), .column = mw_max(region.column, 0)};
    valid.rows = mw_min(mw_plus(region.row, region.rows), rows.end) - valid.row;
    valid.columns = mw_min(mw_plus(region.column, region.columns), columns) - valid.column;
    return valid;
}

/* `piece` has its place in the graph, and its region. */
static void take(mw_collection *c, const mw_launch *launch, mw_tensor number,
                 const mw_operand *operand, mw_piece piece)
{
    const mw_view *views = launch->program->views;
    mw_tensor source = operand->points_to ? operand->points_to : number;
    piece.region = clip(launch, number, operand, piece.region);
    if (piece.region.rows <= 0 || piece.region.columns <= 0)
        return;
    piece.name = operand->name;
    piece.is_output = operand->is_output;
    piece.is_auxiliary = operand->use == MW_OPERAND_AUXILIARY;
    piece.dtype = views[source].dtype;
    int64_t bytes = mw_piece_bytes(&piece);

    pthread_mutex_lock(&c->lock);
    c->wholes[piece.whole] = mw_plus(is_kernel_level(c) ? c->wholes[piece.whole] : 0, bytes);
    piece.is_stored = c->wholes[piece.whole] <= c->options->max_tensor_bytes;
    piece.data = piece.is_stored ? allocate(c, bytes) : NULL;
    bool goes_on = piece.data || (!piece.is_stored && c->failure.status == MW_OK);
    pthread_mutex_unlock(&c->lock);
    if (!goes_on)
        return;

    mw_status status = mw_piece_fill(c->workspace, &piece, &views[number], source != number);
    pthread_mutex_lock(&c->lock);
    if (status == MW_OK)
        status = mw_array_append(&c->pieces, &piece, 1, sizeof piece);
    if (status != MW_OK) {
        give_up(c, status);
        free(piece.data);
    }
    pthread_mutex_unlock(&c->lock);
}

static bool is_wanted(const mw_collection *c, int64_t access, bool is_output)
{
    return c->wanted[2 * access + is_output];
}

/* A stage may name a tensor in several accesses. Returns the first, or -1 if an earlier one has the
 * same region as `access`. */
static int find_first(const mw_collection *c, const mw_worker *worker, int access, bool is_output)
{
    const mw_image_access *accesses = worker->launch->image.accesses + worker->stage->first_access;
    mw_region ours = mw_task_region(&worker->task, access);
    int first = access;
    for (int i = access - 1; i >= 0; i--) {
        if (accesses[i].tensor != accesses[access].tensor ||
            !is_wanted(c, worker->stage->first_access + i, is_output))
            continue;
        mw_region theirs = mw_task_region(&worker->task, i);
        if (memcmp(&ours, &theirs, sizeof ours) == 0)
            return -1;
        first = i;
    }
    return first;
}

static void take_tile(mw_probe *probe, const mw_worker *worker, bool has_run)
{
    mw_collection *c = (mw_collection *)probe;
    const mw_image_stage *stage = worker->stage;
    int32_t run = stage->first_run + (int32_t)worker->task.group;
    if ((is_kernel_level(c) && !has_run) ||
        !mw_filters_pass_task(c->filters, c->capture.prepared, run, worker->task.tile))
        return;
    for (int i = 0; i < stage->accesses; i++) {
        int first =
            is_wanted(c, stage->first_access + i, has_run) ? find_first(c, worker, i, has_run) : -1;
        if (first < 0)
            continue;
        const mw_operand *operand =
            mw_prepared_operand(c->capture.prepared, stage->first_access + i, has_run);
        take(c, worker->launch, operand->tensor, operand,
             (mw_piece){.stage = (int32_t)(stage - worker->launch->image.stages),
                        .run = is_kernel_level(c) && !stage->owner ? -1 : run,
                        .tile = is_kernel_level(c) ? -1 : worker->task.tile,
                        .whole = worker->launch->image.image->tensors.count + stage->first_access +
                                 first,
                        .region = mw_task_region(&worker->task, i)});
    }
}

/* Takes a tensor while no worker runs: an owner's share at a time, if the stage cuts it so. */
static void take_tensor(mw_collection *c, const mw_launch *launch, const mw_image_stage *stage,
                        int64_t access, const mw_operand *operand, mw_piece piece)
{
    mw_tensor number = operand->points_to ? operand->points_to : operand->tensor;
    const mw_view *view = &launch->program->views[number];
    bool is_cut = stage->owner && !operand->points_to &&
                  launch->image.accesses[access].span == MW_OWN &&
                  launch->image.tensors[number].parts % stage->groups == 0;
    piece.tile = -1;
    for (int32_t group = 0; view->data && group < (is_cut ? stage->groups : 1); group++) {
        piece.run = is_cut ? stage->first_run + group : -1;
        piece.region = is_cut ? mw_share_rows(launch, stage, number, group)
                              : (mw_region){.rows = view->rows, .columns = view->columns};
        if (mw_filters_pass_task(c->filters, c->capture.prepared, piece.run, -1))
            take(c, launch, number, operand, piece);
    }
}

/* The valid rows of an input with bounds are known only afterwards, and nothing changes it. */
static void take_input(mw_collection *c, const mw_launch *launch, const mw_image_stage *stage,
                       int64_t access, bool has_run)
{
    const mw_operand *operand = mw_prepared_operand(c->capture.prepared, access, false);
    mw_tensor number = operand->points_to ? operand->points_to : operand->tensor;
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    bool is_due = tensor->bounds ? has_run && tensor->role == MW_ROLE_INPUT
                                 : !has_run && mw_tensor_is_callers(tensor);
    if (is_due && is_wanted(c, access, false) && !c->is_taken[number]) {
        c->is_taken[number] = true;
        take_tensor(c, launch, stage, access, operand, (mw_piece){.stage = -1, .whole = number});
    }
    const mw_image_access *record = &launch->image.accesses[access];
    c->is_taken[record->tensor] |= record->mode != MW_READ;
}

/* The kernel level's pieces that are no task's: inputs, and what other ranks have sent. */
static void take_outside(mw_collection *c, const mw_launch *launch, bool has_run)
{
    for (int32_t s = 0; s < launch->image.image->stages.count; s++) {
        const mw_image_stage *stage = &launch->image.stages[s];
        int64_t first = stage->first_access;
        for (int64_t access = first; access < first + stage->accesses; access++)
            take_input(c, launch, stage, access, has_run);
        if (has_run && stage->wait == MW_WAIT_ARRIVAL && is_wanted(c, first, true))
            take_tensor(
                c, launch, stage, first, mw_prepared_operand(c->capture.prepared, first, true),
                (mw_piece){.stage = s, .whole = launch->image.image->tensors.count + first});
    }
}

static void lend(mw_collection *c, mw_launch *launch, mw_tensor number)
{
    const mw_image_tensor *tensor = &launch->image.tensors[number];
    mw_view view = {.dtype = (mw_dtype)tensor->dtype,
                    .rows = mw_binding_rows(launch, number),
                    .columns = tensor->columns,
                    .stride = tensor->columns};
    int64_t bytes = mw_times(mw_times(view.rows, view.columns), (int64_t)mw_dtype_size(view.dtype));
    if (launch->program->views[number].data || view.rows <= 0 || !afford(c, bytes) ||
        mw_array_append(&c->lent, &(mw_pages){0}, 1, sizeof(mw_pages)) != MW_OK)
        return;
    mw_pages *pages = (mw_pages *)c->lent.data + c->lent.count - 1;
    mw_status status = c->workspace->backend->reserve(c->workspace, pages, bytes,
                                                      launch->image.blob + tensor->name);
    view.data = pages->data;
    if (status == MW_OK)
        launch->program->views[number] = view;
    else
        give_up(c, status);
}

static void choose_operands(mw_collection *c, mw_launch *launch)
{
    for (int64_t i = 0; i < 2 * launch->image.image->accesses.count; i++) {
        const mw_operand *operand = &c->capture.prepared->operands[i];
        c->wanted[i] = operand->use != MW_OPERAND_HIDDEN &&
                       mw_filters_pass(c->filters, MW_BY_STAGE, operand->stage) &&
                       mw_filters_pass(c->filters, MW_BY_TENSOR, operand->name) &&
                       mw_filters_pass(c->filters, MW_BY_IO, i % 2 ? "output" : "input");
        if (c->wanted[i] && operand->materialize)
            lend(c, launch, operand->tensor);
    }
}

mw_status mw_collection_begin(const mw_dumper_options *options, const mw_filters *filters,
                              mw_prepared *prepared, mw_launch *launch, mw_collection **made)
{
    size_t tensors = (size_t)launch->image.image->tensors.count;
    size_t accesses = (size_t)launch->image.image->accesses.count;
    mw_collection *c = calloc(1, sizeof *c + (tensors + accesses) * 8 + 2 * accesses + tensors);
    if (!c)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a dump");
    pthread_mutex_init(&c->lock, NULL);
    c->capture.probe.tile = take_tile;
    c->capture.prepared = prepared;
    c->workspace = launch->workspace;
    c->options = options;
    c->filters = filters;
    c->wholes = (int64_t *)(c + 1);
    c->wanted = (bool *)(c->wholes + tensors + accesses);
    c->is_taken = c->wanted + 2 * accesses;
    choose_operands(c, launch);
    if (is_kernel_level(c))
        take_outside(c, launch, false);
    *made = c;
    return MW_OK;
}

mw_status mw_collection_complete(mw_collection *c, const mw_launch *launch)
{
    if (is_kernel_level(c) && launch->outcome == MW_DONE)
        take_outside(c, launch, true);
    MW_TRY(mw_failure_raise(&c->failure));
    /* Which pieces came before their tensor outgrew the cap is a matter of timing. */
    for (int64_t i = 0; i < c->pieces.count && is_kernel_level(c); i++) {
        mw_piece *piece = (mw_piece *)c->pieces.data + i;
        piece->is_stored = c->wholes[piece->whole] <= c->options->max_tensor_bytes;
        if (!piece->is_stored)
            mw_piece_drop_data(piece);
    }
    return mw_pieces_arrange(&c->pieces, is_kernel_level(c));
}

void mw_collection_destroy(mw_collection *c)
{
    for (int64_t i = 0; i < c->pieces.count; i++)
        mw_piece_drop_data((mw_piece *)c->pieces.data + i);
    for (int64_t i = 0; i < c->lent.count; i++)
        c->workspace->backend->release(c->workspace, (mw_pages *)c->lent.data + i);
    free(c->pieces.data);
    free(c->lent.data);
    pthread_mutex_destroy(&c->lock);
    free(c);
}
