/* The graph itself: its life, its failure, its scopes and its blob. */
#include "graph/builder.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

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

mw_status mw_builder_name(mw_graph *graph, mw_name_kind kind, const char *name, int32_t *offset)
{
    MW_TRY(mw_names_take(&graph->names, kind, name, &name));
    return mw_builder_string(graph, name, offset);
}

bool mw_builder_keep(mw_graph *graph, mw_status status, const char *kind, const char *name)
{
    if (status != MW_OK && graph->failure.status == MW_OK) {
        if (name)
            mw_fail(status, "%s \"%s\": %s", kind, name, mw_last_error());
        if (graph->names.prefix.count)
            mw_fail(status, "in \"%.*s\": %s", (int)graph->names.prefix.count - 1,
                    (const char *)graph->names.prefix.data, mw_last_error());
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

mw_status mw_graph_check(const mw_graph *graph)
{
    return graph ? mw_failure_raise(&graph->failure)
                 : mw_fail(MW_ERROR_ARGUMENT, "the graph is null");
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

mw_status mw_builder_append_tensor(mw_graph *graph, const mw_image_tensor *tensor)
{
    MW_TRY(mw_array_append(&graph->traffic, NULL, 1, sizeof(mw_traffic)));
    return mw_array_append(&graph->tensors, tensor, 1, sizeof *tensor);
}

static mw_status begin(mw_graph *graph, const char *name)
{
    MW_TRY(mw_array_append(&graph->blob, NULL, 8, 1));
    MW_TRY(mw_builder_append_tensor(graph, NULL));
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
    made->header.rank = ranks > 1 ? -1 : 0;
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
    free(graph->expectations.data);
    free(graph->orders.data);
    mw_names_release(&graph->names);
    free(graph->blob.data);
    free(graph);
}

int mw_graph_ranks(const mw_graph *graph)
{
    return graph ? graph->header.ranks : 0;
}

int mw_graph_rank(const mw_graph *graph)
{
    return graph ? graph->header.rank : -1;
}

void mw_graph_set_rank(mw_graph *graph, int rank)
{
    if (!mw_builder_is_open(graph))
        return;
    if (rank < 0 || rank >= graph->header.ranks)
        mw_graph_require(graph, mw_fail(MW_ERROR_ARGUMENT, "there is no rank %d among %d", rank,
                                        graph->header.ranks));
    else if (graph->tensors.count > 1)
        mw_graph_refuse(graph, "a graph's rank must be set before its first tensor");
    else
        graph->header.rank = rank;
}

void mw_graph_enter(mw_graph *graph, const char *scope)
{
    if (mw_builder_is_open(graph))
        mw_graph_require(graph, mw_names_enter(&graph->names, scope));
}

void mw_graph_leave(mw_graph *graph)
{
    if (mw_builder_is_open(graph))
        mw_graph_require(graph, mw_names_leave(&graph->names));
}

void mw_graph_term(mw_graph *graph, const char *text)
{
    if (mw_builder_is_open(graph) && text)
        graph->terms = mw_hash(graph->terms, text, strlen(text) + 1);
}
