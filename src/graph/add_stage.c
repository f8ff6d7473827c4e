/* Adding stages: the caller's, and those that communication implies. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "base/structs.h"
#include "graph/builder.h"

static mw_traffic *traffic_of(const mw_graph *graph, mw_tensor tensor)
{
    return (mw_traffic *)graph->traffic.data + tensor;
}

static const char *name_of(const mw_graph *graph, mw_tensor tensor)
{
    return mw_builder_text(graph, mw_builder_tensor(graph, tensor)->name);
}

static mw_status check_access(const mw_graph *graph, const mw_access *access)
{
    MW_TRY(mw_builder_check_tensor(graph, access->tensor, "an access"));
    if (!access->tensor)
        return MW_OK;
    const mw_image_tensor *tensor = mw_builder_tensor(graph, access->tensor);
    const char *name = name_of(graph, access->tensor);
    if ((unsigned)access->mode > MW_SEND || (unsigned)access->span > MW_ALL ||
        access->tile_columns < 0 || (unsigned)access->row_axis > MW_AXIS_COLUMNS ||
        (unsigned)access->column_axis > MW_AXIS_COLUMNS)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "its access to \"%s\" has a bad mode, span, width or axis", name);
    if (access->mode != MW_READ && mw_tensor_is_read_only(tensor))
        return mw_fail(MW_ERROR_ARGUMENT, "it writes the input \"%s\"", name);
    if (access->mode == MW_SEND && !tensor->symmetric)
        return mw_fail(MW_ERROR_ARGUMENT, "it sends to \"%s\", which is not symmetric", name);
    if (access->mode == MW_SEND && *traffic_of(graph, access->tensor) == MW_TRAFFIC_CLOSED)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "it sends to \"%s\", which other ranks may still be reading or writing",
                       name);
    return MW_OK;
}

static mw_status check_stage(const mw_graph *graph, const mw_stage_spec *spec)
{
    if (!spec->name || !*spec->name || !spec->task || !*spec->task)
        return mw_fail(MW_ERROR_ARGUMENT, "a stage needs a name and a task type");
    if (spec->groups < 0 || spec->tiles < 0 || spec->tile_column < 0 || spec->scratch_bytes < 0)
        return mw_fail(MW_ERROR_ARGUMENT, "groups, tiles and sizes cannot be negative");
    if (spec->cut && (spec->tiles || spec->tile_table))
        return mw_fail(MW_ERROR_ARGUMENT, "it is `cut`, and so takes no count of tiles");
    if ((unsigned)spec->task_class > MW_CLASS_COMMUNICATION)
        return mw_fail(MW_ERROR_ARGUMENT, "class %d is unknown", (int)spec->task_class);
    if (spec->access_count < 0 || (spec->access_count && !spec->accesses))
        return mw_fail(MW_ERROR_ARGUMENT, "its %d accesses are missing", spec->access_count);
    for (int i = 0; i < spec->access_count; i++)
        MW_TRY(check_access(graph, &spec->accesses[i]));
    return mw_builder_check_tensor(graph, spec->tile_table, "`tile_table`");
}

/* The first tensor with a cut, of which the stage uses its own share. */
static mw_tensor find_lead(const mw_graph *graph, const mw_stage_spec *spec)
{
    for (int i = 0; i < spec->access_count; i++)
        if (spec->accesses[i].span == MW_OWN &&
            mw_builder_tensor(graph, spec->accesses[i].tensor)->parts)
            return spec->accesses[i].tensor;
    return 0;
}

/* Whether two tensors have the same rows, as far as the graph tells. A table with a row for each
 * group does not. */
static bool have_same_rows(const mw_image_tensor *tensor, const mw_image_tensor *lead,
                           int64_t groups)
{
    if (tensor->rows && lead->rows)
        return tensor->rows == lead->rows;
    return tensor->rows != groups && tensor->factor == lead->factor;
}

/* How many rows a tensor has for each of the lead's, or 0 if they do not correspond. */
static int64_t rows_for_each(const mw_image_tensor *tensor, const mw_image_tensor *lead,
                             int64_t groups)
{
    int64_t ours = tensor->origin_factor;
    int64_t theirs = lead->origin_factor;
    if (tensor->origin != lead->origin)
        return have_same_rows(tensor, lead, groups);
    return ours % theirs || (lead->bounds && ours != theirs) ? 0 : ours / theirs;
}

/* Gives a tensor without a cut the stage's, at the lead's rows if they correspond. */
static void hand_cut_on(const mw_graph *graph, mw_tensor to, mw_tensor from, int64_t groups)
{
    mw_image_tensor *tensor = mw_builder_tensor(graph, to);
    const mw_image_tensor *lead = mw_builder_tensor(graph, from);
    if (tensor->parts || groups == 1)
        return;
    tensor->parts = groups;
    int64_t each = rows_for_each(tensor, lead, groups);
    if (lead->parts >= groups && !lead->scattered && each) {
        tensor->parts = lead->parts;
        tensor->grain = mw_times(lead->grain, each);
        tensor->bounds = lead->bounds;
    }
}

static mw_status append_access(mw_graph *graph, const mw_access *access, bool implied)
{
    mw_image_access record = {.tile_columns = access->tile_columns,
                              .tensor = access->tensor,
                              .mode = (int32_t)access->mode,
                              .span = (int32_t)access->span,
                              .implied = implied,
                              .row_axis = (int32_t)access->row_axis,
                              .column_axis = (int32_t)access->column_axis};
    return mw_array_append(&graph->accesses, &record, 1, sizeof record);
}

static mw_status imply_read(mw_graph *graph, const mw_image_stage *stage, mw_tensor tensor)
{
    const mw_image_access *accesses = graph->accesses.data;
    for (int64_t i = stage->first_access; i < graph->accesses.count; i++)
        if (accesses[i].tensor == tensor && accesses[i].implied)
            return MW_OK;
    mw_access read = {.tensor = tensor, .span = MW_ALL};
    return tensor ? append_access(graph, &read, true) : MW_OK;
}

/* Nothing travels before the headers agree, and they also settle the room that is known ahead. */
static bool needs_headers(const mw_graph *graph, const mw_access *access)
{
    return access->tensor &&
           (access->mode == MW_SEND ||
            (graph->header.ranks > 1 && mw_builder_tensor(graph, access->tensor)->across));
}

static const char signal_task[] = MW_TASK_SIGNAL;

static mw_status append_accesses(mw_graph *graph, const mw_stage_spec *spec, mw_tensor lead,
                                 mw_image_stage *stage)
{
    stage->first_access = (int32_t)graph->accesses.count;
    const bool is_signal = spec->task == signal_task;
    for (int i = 0; i < spec->access_count; i++)
        MW_TRY(append_access(graph, &spec->accesses[i], is_signal));
    for (int i = 0; i < spec->access_count; i++) {
        const mw_access *access = &spec->accesses[i];
        if (!access->tensor)
            continue;
        const mw_image_tensor *tensor = mw_builder_tensor(graph, access->tensor);
        if (access->span == MW_OWN) {
            hand_cut_on(graph, access->tensor, lead, stage->groups);
            MW_TRY(imply_read(graph, stage, tensor->bounds));
        }
        if (access->mode == MW_SEND) {
            *traffic_of(graph, access->tensor) = is_signal ? MW_TRAFFIC_CLOSED : MW_TRAFFIC_SENT;
            stage->signals |= !tensor->expected && (!tensor->gathered || is_signal);
        }
        if (needs_headers(graph, access))
            MW_TRY(imply_read(graph, stage, graph->headers));
    }
    MW_TRY(imply_read(graph, stage, stage->tile_table));
    stage->accesses = (int32_t)graph->accesses.count - stage->first_access;
    return MW_OK;
}

static mw_status count_tiles(const mw_graph *graph, const mw_stage_spec *spec, int64_t *tiles)
{
    *tiles = spec->tiles;
    for (int i = 0; i < spec->access_count && !*tiles && !spec->tile_table; i++) {
        const mw_access *access = &spec->accesses[i];
        if (!access->tensor || !access->tile_columns)
            continue;
        int64_t columns = mw_builder_tensor(graph, access->tensor)->columns;
        if (!columns)
            return mw_fail(MW_ERROR_ARGUMENT, "it needs `tiles`, since \"%s\" has no fixed columns",
                           name_of(graph, access->tensor));
        *tiles = mw_divide_up(columns, access->tile_columns);
    }
    *tiles = mw_max(1, *tiles);
    return MW_OK;
}

static mw_status append_stage(mw_graph *graph, const mw_stage_spec *spec, mw_wait wait)
{
    mw_tensor lead = find_lead(graph, spec);
    int64_t groups = spec->groups ? spec->groups : mw_max(1, mw_builder_tensor(graph, lead)->parts);
    if (graph->stages.count >= MW_MAX_STAGES || groups > MW_MAX_RUNS - graph->runs)
        return mw_fail(MW_ERROR_ARGUMENT, "a graph has at most %d stages, and %d groups in all",
                       MW_MAX_STAGES, MW_MAX_RUNS);
    mw_image_stage stage = {
        .tile_column = spec->tile_column,
        .first_owner = spec->first_owner,
        .task_class = (int32_t)spec->task_class,
        .background = spec->background != 0,
        .own_regions = spec->own_regions != 0,
        .is_cut = spec->cut != 0,
        .wait = (int32_t)wait,
        .first_run = (int32_t)graph->runs,
        .groups = (int32_t)groups,
        .tile_table = spec->tile_table,
    };
    if (wait != MW_WAIT_ARRIVAL)
        MW_TRY(count_tiles(graph, spec, &stage.tiles));
    MW_TRY(append_accesses(graph, spec, lead, &stage));
    if (stage.signals && (stage.tile_table || stage.is_cut))
        return mw_fail(MW_ERROR_ARGUMENT, "its tile counts are data, so a tensor that it sends to "
                                          "needs `expected` or `gathered`");
    /* Other ranks count on the signals of every group. */
    stage.lead = spec->groups || stage.signals || stage.tile_table ? 0 : lead;
    MW_TRY(mw_builder_name(graph, MW_NAME_OF_STAGE, spec->name, &stage.name));
    MW_TRY(mw_builder_string(graph, spec->task, &stage.task));
    MW_TRY(mw_builder_string(graph, spec->owner, &stage.owner));
    MW_TRY(mw_builder_bytes(graph, spec->params, spec->params_bytes, &stage.params));
    graph->header.scratch_bytes = mw_max(graph->header.scratch_bytes, spec->scratch_bytes);
    graph->runs += groups;
    return mw_array_append(&graph->stages, &stage, 1, sizeof stage);
}

static mw_status check_note(const mw_graph *graph, mw_tensor note)
{
    MW_TRY(mw_builder_check_tensor(graph, note, "the note"));
    const mw_image_tensor *tensor = mw_builder_tensor(graph, note);
    int64_t bytes = mw_times(mw_times(tensor->rows, tensor->columns),
                             (int64_t)mw_dtype_size((mw_dtype)tensor->dtype));
    int64_t most = 16 * (int64_t)graph->header.ranks + 256;
    if (note && (!bytes || bytes > most || tensor->role != MW_ROLE_SCRATCH))
        return mw_fail(MW_ERROR_ARGUMENT,
                       "the note \"%s\" must be scratch, of a fixed size up to %" PRId64 " bytes",
                       name_of(graph, note), most);
    return MW_OK;
}

/* Adds implied stages, whose names do not depend on the scope that happens to be open. */
static mw_status unscoped(mw_status (*add)(mw_graph *, mw_tensor), mw_graph *graph,
                          mw_tensor tensor)
{
    int64_t length = graph->names.prefix.count;
    graph->names.prefix.count = 0;
    mw_status status = add(graph, tensor);
    graph->names.prefix.count = length;
    return status;
}

/* The tensor "headers" holds nothing. It stands for the headers in dependencies. */
static mw_status add_agreement(mw_graph *graph, mw_tensor note)
{
    if (graph->headers)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_graph_agree must come once, before the first send");
    MW_TRY(check_note(graph, note));
    mw_tensor_spec headers = {
        .size = sizeof headers, .name = "headers", .dtype = MW_BYTE, .rows = 1, .columns = 1};
    graph->headers = mw_graph_tensor(graph, &headers);
    MW_TRY(mw_failure_raise(&graph->failure));
    graph->header.note = note;
    mw_access accesses[] = {{.tensor = graph->headers, .mode = MW_WRITE, .span = MW_ALL},
                            {.tensor = note, .span = MW_ALL}};
    mw_stage_spec spec = {.name = "announce",
                          .task = MW_TASK_ANNOUNCE,
                          .task_class = MW_CLASS_COMMUNICATION,
                          .accesses = accesses,
                          .access_count = 2};
    MW_TRY(append_stage(graph, &spec, MW_WAIT_NONE));
    spec.name = "agree";
    spec.task = MW_TASK_AGREE;
    spec.access_count = 1;
    graph->agreement = (int32_t)graph->stages.count;
    return append_stage(graph, &spec, MW_WAIT_HEADERS);
}

static mw_status append_arrival(mw_graph *graph, mw_tensor tensor)
{
    mw_image_tensor *record = mw_builder_tensor(graph, tensor);
    record->parts = mw_max(1, record->parts);
    const char *whole = name_of(graph, tensor);
    const char *slash = strrchr(whole, '/');
    int scope = slash ? (int)(slash + 1 - whole) : 0;
    char name[MW_MESSAGE_BYTES];
    char signal_name[MW_MESSAGE_BYTES];
    snprintf(name, sizeof name, "%.*sawait %s", scope, whole, whole + scope);
    snprintf(signal_name, sizeof signal_name, "%.*ssignal %s", scope, whole, whole + scope);
    mw_access accesses[] = {{tensor, MW_WRITE, record->gathered ? MW_ALL : MW_OWN},
                            {.tensor = record->expected, .span = MW_ALL},
                            {.tensor = graph->headers, .span = MW_ALL}};
    mw_stage_spec spec = {.name = name,
                          .task_class = MW_CLASS_COMMUNICATION,
                          .accesses = accesses,
                          .access_count = 3,
                          .groups = record->gathered ? 1 : record->parts};
    const mw_stage_spec signal = {.name = signal_name,
                                  .task = signal_task,
                                  .task_class = MW_CLASS_COMMUNICATION,
                                  .accesses = &(mw_access){tensor, MW_SEND, MW_ALL},
                                  .access_count = 1,
                                  .groups = 1};
    if (record->gathered)
        MW_TRY(append_stage(graph, &signal, MW_WAIT_NONE));
    return append_stage(graph, &spec, MW_WAIT_ARRIVAL);
}

/* The thresholds may have been sent too, and are then awaited first. */
static mw_status add_arrival(mw_graph *graph, mw_tensor tensor)
{
    while (*traffic_of(graph, tensor) == MW_TRAFFIC_SENT) {
        mw_tensor first = tensor;
        while (*traffic_of(graph, mw_builder_tensor(graph, first)->expected) == MW_TRAFFIC_SENT)
            first = mw_builder_tensor(graph, first)->expected;
        *traffic_of(graph, first) = MW_TRAFFIC_CLOSED;
        MW_TRY(unscoped(append_arrival, graph, first));
    }
    if (tensor)
        *traffic_of(graph, tensor) = MW_TRAFFIC_CLOSED;
    return MW_OK;
}

static mw_status add_stage(mw_graph *graph, const mw_stage_spec *spec)
{
    MW_TRY(check_stage(graph, spec));
    for (int i = 0; i < spec->access_count; i++) {
        const mw_access *access = &spec->accesses[i];
        if (access->span == MW_OWN)
            MW_TRY(add_arrival(graph, mw_builder_tensor(graph, access->tensor)->bounds));
        if (needs_headers(graph, access) && !graph->headers)
            MW_TRY(unscoped(add_agreement, graph, 0));
        if (access->mode != MW_SEND)
            MW_TRY(add_arrival(graph, access->tensor));
    }
    MW_TRY(add_arrival(graph, spec->tile_table));
    return append_stage(graph, spec, MW_WAIT_NONE);
}

mw_stage mw_graph_stage(mw_graph *graph, const mw_stage_spec *given)
{
    if (!mw_builder_is_open(graph))
        return 0;
    mw_stage_spec spec;
    mw_status status = mw_struct_read("mw_stage_spec", given, sizeof spec, &spec);
    if (status == MW_OK)
        status = add_stage(graph, &spec);
    return mw_builder_keep(graph, status, "stage", spec.name) ? (mw_stage)graph->stages.count : 0;
}

mw_tensor mw_graph_agree(mw_graph *graph, mw_tensor note)
{
    if (!mw_builder_is_open(graph) ||
        !mw_builder_keep(graph, unscoped(add_agreement, graph, note), "", NULL))
        return 0;
    return graph->headers;
}

void mw_graph_order(mw_graph *graph, mw_stage before, mw_stage after)
{
    if (!mw_builder_is_open(graph))
        return;
    mw_order order = {.before = before - 1, .after = after - 1};
    mw_status status = mw_min(before, after) < 1 || mw_max(before, after) > graph->stages.count
                           ? mw_fail(MW_ERROR_ARGUMENT, "cannot order stages %d and %d of %" PRId64,
                                     before, after, graph->stages.count)
                           : mw_array_append(&graph->orders, &order, 1, sizeof order);
    mw_builder_keep(graph, status, "", NULL);
}

/* A launch that lacks room starts again, so it may add to nothing of the caller's before then. */
static mw_status hold_back_updates(mw_graph *graph)
{
    for (int32_t s = 0; s < graph->stages.count; s++) {
        const mw_image_stage *stage = (const mw_image_stage *)graph->stages.data + s;
        const mw_image_access *access =
            (mw_image_access *)graph->accesses.data + stage->first_access;
        for (int32_t i = 0; i < stage->accesses; i++, access++)
            if (access->mode == MW_UPDATE &&
                mw_tensor_is_callers(mw_builder_tensor(graph, access->tensor)))
                MW_TRY(mw_array_append(&graph->orders, &(mw_order){graph->agreement, s}, 1,
                                       sizeof(mw_order)));
    }
    return MW_OK;
}

static int compare_orders(const void *a, const void *b)
{
    const mw_order *left = a;
    const mw_order *right = b;
    return left->after != right->after ? left->after - right->after : left->before - right->before;
}

mw_status mw_builder_close(mw_graph *graph)
{
    MW_TRY(mw_failure_raise(&graph->failure));
    if (graph->closed)
        return MW_OK;
    mw_status status = MW_OK;
    if (graph->header.ranks > 1 && !graph->headers)
        status = unscoped(add_agreement, graph, 0);
    if (status == MW_OK && graph->header.ranks > 1 && graph->has_across)
        status = hold_back_updates(graph);
    if (graph->orders.count)
        qsort(graph->orders.data, (size_t)graph->orders.count, sizeof(mw_order), compare_orders);
    /* What nobody reads is still awaited, or it could land in the next launch. */
    for (mw_tensor tensor = 1; tensor < graph->tensors.count && status == MW_OK; tensor++)
        status = add_arrival(graph, tensor);
    for (mw_tensor tensor = 0; tensor < graph->tensors.count; tensor++)
        mw_builder_tensor(graph, tensor)->parts =
            mw_max(1, mw_builder_tensor(graph, tensor)->parts);
    graph->closed = true;
    mw_builder_keep(graph, status, "", NULL);
    return status;
}
