/* A graph under construction. It already holds the image's records. */
#ifndef MW_GRAPH_BUILDER_H
#define MW_GRAPH_BUILDER_H

#include "base/array.h"
#include "base/error.h"
#include "graph/format.h"
#include "graph/names.h"

enum {
    /* The compiler keeps a bit for each pair of stages. */
    MW_MAX_STAGES = 1 << 14,
    /* Each costs a launch a cache line, and a bit that workers scan. */
    MW_MAX_RUNS = 1 << 22,
    /* More than a group can have, so that a plan can show what it would be like. */
    MW_MAX_GRAPH_RANKS = 1 << 20,
    MW_MAX_TENSORS = 1 << 16
};

typedef struct mw_order {
    int32_t before, after;
} mw_order;

typedef enum mw_traffic {
    MW_TRAFFIC_NONE,
    MW_TRAFFIC_SENT,
    MW_TRAFFIC_CLOSED /* A stage uses this rank's copy, so no more may arrive. */
} mw_traffic;

struct mw_graph {
    mw_image header;
    mw_array tensors; /* mw_image_tensor. `parts` is 0 while a tensor has no cut. */
    mw_array traffic; /* mw_traffic, for each tensor */
    mw_array stages;  /* mw_image_stage */
    mw_array accesses;
    mw_array expectations;
    mw_array orders;
    mw_names names;
    uint64_t terms; /* A hash. */
    mw_array blob;
    int64_t runs;
    mw_tensor headers; /* What mw_graph_agree returned. */
    int32_t agreement; /* The stage that compares the headers. */
    bool has_across;
    bool closed;
    mw_failure failure;
};

static inline mw_image_tensor *mw_builder_tensor(const mw_graph *graph, mw_tensor tensor)
{
    return (mw_image_tensor *)graph->tensors.data + tensor;
}

static inline const char *mw_builder_text(const mw_graph *graph, int32_t offset)
{
    return (const char *)graph->blob.data + offset;
}

/* Whether the graph exists, has not failed, and takes more. */
bool mw_builder_is_open(mw_graph *graph);

/* Keeps a failure, saying that it concerns the `kind` named `name`. Returns whether all is well. */
bool mw_builder_keep(mw_graph *graph, mw_status status, const char *kind, const char *name);

/* Adds bytes, or a string that may be null, to the blob. */
mw_status mw_builder_bytes(mw_graph *graph, const void *data, size_t bytes, int32_t *offset);
mw_status mw_builder_string(mw_graph *graph, const char *text, int32_t *offset);

/* Adds a name to the blob, in the current scope, unless a tensor or a stage has it: `kind` says
 * which. `name` does not lie in the blob. */
mw_status mw_builder_name(mw_graph *graph, mw_name_kind kind, const char *name, int32_t *offset);

/* Null is the empty record. */
mw_status mw_builder_append_tensor(mw_graph *graph, const mw_image_tensor *tensor);

/* Fails unless `tensor` exists or is none. `what` is its use. */
mw_status mw_builder_check_tensor(const mw_graph *graph, mw_tensor tensor, const char *what);

/* Adds the stages that are still implied, settles the cuts, and sorts the orders by `after`. */
mw_status mw_builder_close(mw_graph *graph);

#endif
