/* The graph itself, and its tensors. */
#include "graph/builder.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "base/structs.h"

mw_status mw_builder_bytes(mw_graph *graph, const void *data, size_t bytes, int32_t *offset)
{
    *offset = 0;
    if (bytes == 0)
        return MW_OK;
    if (!data)
        return mw_fail(MW_ERROR_ARGUMENT, "%zu bytes of parameters are at a null pointer", bytes);
    if (bytes > (size_t)(INT32_MAX - 8 - graph->blob.count))
        return mw_fail(MW_ERROR_ARGUMENT, "names and parameters exceed 2 GiB");
    MW_TRY(mw_array_append(&graph->blob, NULL, -graph->blob.count & 7, 1));
    *offset = (int32_t)graph->blob.count;
    return mw_array_append(&graph->blob, data, (int64_t)bytes, 1);
}

mw_status mw_builder_string(mw_graph *graph, const char *text, int32_t *offset)
{
    return mw_builder_bytes(graph, text, text && *text ? strlen(text) + 1 : 0, offset);
}

bool mw_builder_keep(mw_graph *graph, mw_status status, const char *kind, const char *name)
{
    if (status != MW_OK && graph->failure.status == MW_OK) {
        if (name)
            mw_fail(status, "%s \"%s\": %s", kind, name, mw_last_error());
        mw_failure_keep(&graph->failure, status);
    }
    return graph->failure.status == MW_OK;
}

bool mw_builder_is_open(mw_graph *graph)
{
    if (graph && graph->closed)
        mw_builder_keep(graph, mw_fail(MW_ERROR_STATE, "the graph is already compiled"), "", NULL);
    return graph && graph->failure.status == MW_OK;
}

void mw_graph_refuse(mw_graph *graph, const char *message)
{
    mw_graph_require(graph, mw_fail(MW_ERROR_ARGUMENT, "%s", message ? message : ""));
}

void mw_graph_require(mw_graph *graph, mw_status status)
{
    if (status != MW_OK && mw_builder_is_open(graph))
        mw_builder_keep(graph, status, "", NULL);
}

static mw_status append_tensor(mw_graph *graph, const mw_image_tensor *tensor)
{
    MW_TRY(mw_array_append(&graph->traffic, NULL, 1, sizeof(mw_traffic)));
    return mw_array_append(&graph->tensors, tensor, 1, sizeof *tensor);
}

static mw_status begin(mw_graph *graph, const char *name)
{
    MW_TRY(mw_array_append(&graph->blob, NULL, 8, 1));
    MW_TRY(append_tensor(graph, NULL));
    return mw_builder_string(graph, name, &graph->header.name);
}

mw_status mw_graph_create(const char *name, int ranks, mw_graph **graph)
{
    if (!graph || !name || !*name)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_graph_create needs a name and a place for the graph");
    *graph = NULL;
    if (ranks < 1)
        return mw_fail(MW_ERROR_ARGUMENT, "a graph needs at least 1 rank, not %d", ranks);
    if (ranks > MW_MAX_GRAPH_RANKS)
        return mw_fail(MW_ERROR_ARGUMENT, "a graph has at most %d ranks, not %d",
                       MW_MAX_GRAPH_RANKS, ranks);
    mw_graph *made = calloc(1, sizeof *made);
    if (!made)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a graph");
    made->header.ranks = ranks;
    mw_status status = begin(made, name);
    if (status == MW_OK)
        *graph = made;
    else
        mw_graph_destroy(made);
    return status;
}

void mw_graph_destroy(mw_graph *graph)
{
    if (!graph)
        return;
    free(graph->tensors.data);
    free(graph->traffic.data);
    free(graph->stages.data);
    free(graph->accesses.data);
    free(graph->orders.data);
    free(graph->blob.data);
    free(graph);
}

int mw_graph_ranks(const mw_graph *graph)
{
    return graph ? graph->header.ranks : 0;
}

mw_status mw_builder_check_tensor(const mw_graph *graph, mw_tensor tensor, const char *what)
{
    if (tensor < 0 || tensor >= graph->tensors.count)
        return mw_fail(MW_ERROR_ARGUMENT, "%s is tensor %d, which does not exist", what, tensor);
    return MW_OK;
}

static mw_status check_shape(const mw_tensor_spec *spec)
{
    if (spec->rows < 0 || spec->columns < 0 || spec->factor < 0 || spec->grain < 0)
        return mw_fail(MW_ERROR_ARGUMENT, "rows, columns, factor and grain cannot be negative");
    if (spec->dtype != MW_ANY_DTYPE && !mw_dtype_size(spec->dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "dtype %d is unknown", (int)spec->dtype);
    if (spec->role == MW_ROLE_INPUT || spec->role == MW_ROLE_OUTPUT) {
        if (spec->capacity)
            return mw_fail(MW_ERROR_ARGUMENT, "the caller's tensors cannot have a capacity");
        return MW_OK;
    }
    if (spec->role != MW_ROLE_SCRATCH && spec->role != MW_ROLE_SAVED)
        return mw_fail(MW_ERROR_ARGUMENT, "role %d is unknown", (int)spec->role);
    if (!spec->columns || !(spec->rows || spec->capacity || spec->like))
        return mw_fail(MW_ERROR_ARGUMENT, "the workspace needs its columns, and its rows, a "
                                          "capacity or a tensor that it is like");
    if (spec->dtype == MW_ANY_DTYPE && !spec->like)
        return mw_fail(MW_ERROR_ARGUMENT, "it needs a dtype, or a tensor that it is like");
    return MW_OK;
}

static mw_status check_tensor(const mw_graph *graph, const mw_tensor_spec *spec)
{
    if (!spec->name || !*spec->name)
        return mw_fail(MW_ERROR_ARGUMENT, "a tensor needs a name");
    if (graph->tensors.count >= MW_MAX_TENSORS)
        return mw_fail(MW_ERROR_ARGUMENT, "a graph has fewer than %d tensors", MW_MAX_TENSORS);
    for (mw_tensor other = 1; other < graph->tensors.count; other++)
        if (strcmp(mw_builder_text(graph, mw_builder_tensor(graph, other)->name), spec->name) == 0)
            return mw_fail(MW_ERROR_ARGUMENT, "another tensor has that name");
    MW_TRY(check_shape(spec));
    MW_TRY(mw_builder_check_tensor(graph, spec->like, "`like`"));
    MW_TRY(mw_builder_check_tensor(graph, spec->bounds, "`bounds`"));
    MW_TRY(mw_builder_check_tensor(graph, spec->expected, "`expected`"));
    if (spec->parts < 0 || spec->parts > MW_MAX_RUNS)
        return mw_fail(MW_ERROR_ARGUMENT, "it has %" PRId64 " parts; the limit is %d", spec->parts,
                       MW_MAX_RUNS);
    if ((spec->bounds || spec->scattered || spec->expected) && !spec->parts)
        return mw_fail(MW_ERROR_ARGUMENT, "`bounds`, `scattered` and `expected` need `parts`");
    if (spec->expected && !spec->symmetric)
        return mw_fail(MW_ERROR_ARGUMENT, "only a symmetric tensor can have `expected`");
    if (spec->symmetric && spec->role != MW_ROLE_SCRATCH)
        return mw_fail(MW_ERROR_ARGUMENT, "a symmetric tensor must be scratch");
    return MW_OK;
}

static mw_status add_tensor(mw_graph *graph, const mw_tensor_spec *spec)
{
    MW_TRY(check_tensor(graph, spec));
    mw_image_tensor tensor = {
        .rows = spec->rows,
        .columns = spec->columns,
        .factor = mw_max(1, spec->factor),
        .parts = spec->parts,
        .grain = mw_max(1, spec->grain),
        .role = (int32_t)spec->role,
        .dtype = (int32_t)spec->dtype,
        .like = spec->like,
        .bounds = spec->bounds,
        .expected = spec->expected,
        .scattered = spec->scattered != 0,
        .optional = spec->optional != 0,
        .symmetric = spec->symmetric != 0,
    };
    MW_TRY(mw_builder_string(graph, spec->name, &tensor.name));
    MW_TRY(mw_builder_string(graph, spec->rows ? NULL : spec->capacity, &tensor.capacity));
    return append_tensor(graph, &tensor);
}

mw_tensor mw_graph_tensor(mw_graph *graph, const mw_tensor_spec *given)
{
    if (!mw_builder_is_open(graph))
        return 0;
    mw_tensor_spec spec;
    mw_status status = mw_struct_read("mw_tensor_spec", given, sizeof spec, &spec);
    /* A spec from mw_graph_tensor_spec points into the blob, which is about to move. */
    char *name = spec.name ? strdup(spec.name) : NULL;
    char *capacity = spec.capacity ? strdup(spec.capacity) : NULL;
    if ((spec.name && !name) || (spec.capacity && !capacity))
        status = mw_fail(MW_ERROR_MEMORY, "out of memory for a tensor's name");
    spec.name = name;
    spec.capacity = capacity;
    if (status == MW_OK)
        status = add_tensor(graph, &spec);
    bool added = mw_builder_keep(graph, status, "tensor", name);
    free(name);
    free(capacity);
    return added ? (mw_tensor)graph->tensors.count - 1 : 0;
}

mw_status mw_graph_tensor_spec(const mw_graph *graph, mw_tensor tensor, mw_tensor_spec *spec)
{
    if (!graph || tensor < 1 || tensor >= graph->tensors.count)
        return mw_fail(MW_ERROR_ARGUMENT, "the graph has no tensor %d", tensor);
    const mw_image_tensor *record = mw_builder_tensor(graph, tensor);
    mw_tensor_spec ours = {
        .name = mw_builder_text(graph, record->name),
        .role = (mw_role)record->role,
        .dtype = (mw_dtype)record->dtype,
        .rows = record->rows,
        .columns = record->columns,
        .capacity = record->capacity ? mw_builder_text(graph, record->capacity) : NULL,
        .like = record->like,
        .factor = record->factor,
        .parts = record->parts,
        .grain = record->grain,
        .bounds = record->bounds,
        .scattered = record->scattered,
        .optional = record->optional,
        .symmetric = record->symmetric,
        .expected = record->expected,
    };
    return mw_struct_write("mw_tensor_spec", &ours, sizeof ours, spec);
}
