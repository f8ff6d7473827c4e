/* The image's format, which every back end interprets.
 *
 * A header is followed by sections, each an array of one record type at an offset that is a
 * multiple of 8. Strings and parameters are offsets into the blob, where offset 0 is "". Tensors
 * are indexed by their number, so record 0 is empty; stages, runs and events are indexed from 0.
 *
 * A run is one group of one stage: a descriptor that stands for all the group's tiles. It is ready
 * when its event has fired, and when it ends it signals the events of its links. An event fires at
 * its threshold of signals. */
#ifndef MW_GRAPH_FORMAT_H
#define MW_GRAPH_FORMAT_H

#include <stdbool.h>
#include <stdint.h>

#include "base/shared.h"
#include "megaweave/graph.h"

#define MW_IMAGE_MAGIC 0x474d574dU
#define MW_IMAGE_VERSION 2

/* The tasks of the header exchange, which every back end provides. */
#define MW_TASK_ANNOUNCE "mw.announce"
#define MW_TASK_AGREE "mw.agree"

/* It does nothing, and its end tells all ranks that a gathered tensor has been sent. */
#define MW_TASK_SIGNAL "mw.signal"

/* In any but the first, a launch has a diagnostic buffer. */
typedef enum mw_image_mode {
    MW_MODE_NORMAL = 0,
    MW_MODE_PROFILE = 1,
    MW_MODE_DUMP = 2,
    MW_MODES
} mw_image_mode;

/* What a stage needs from other ranks before it is ready. */
typedef enum mw_wait {
    MW_WAIT_NONE = 0,
    MW_WAIT_HEADERS = 1,
    MW_WAIT_ARRIVAL = 2 /* Of its first access's tensor, one part a group. It has no tiles. */
} mw_wait;

typedef struct mw_image_tensor {
    int64_t rows, columns, factor, parts, grain;
    int64_t experts;
    int64_t origin_factor; /* Its rows are so many times those of `origin`, where `like` ends. */
    int32_t origin;
    int32_t slot; /* Scratch shares the memory of this tensor, which may be itself. */
    int32_t across, sharded;
    int32_t name, capacity;
    int32_t role, dtype;
    int32_t like, bounds, expected;
    int32_t scattered, optional, symmetric, gathered;
    int32_t first_signal; /* See mw_tensor_signals. */
    int32_t sends;        /* Without `expected`: the signals that a part gets from each rank. */
} mw_image_tensor;

typedef struct mw_image_access {
    int64_t tile_columns;
    int32_t tensor, mode, span;
    int32_t implied; /* The builder added it, for a table that the runtime reads. */
    int32_t row_axis, column_axis;
} mw_image_access;

/* What only a launch's arguments can settle. See mw_graph_expect. */
typedef struct mw_image_expectation {
    int32_t tensor, rows_of;
    uint32_t traits;
} mw_image_expectation;

typedef struct mw_image_stage {
    int64_t tiles, tile_column, first_owner;
    int32_t name, task, owner, params;
    int32_t task_class, background, own_regions, wait;
    int32_t first_access, accesses;
    int32_t first_run, groups;
    int32_t tile_table;
    int32_t lead;    /* The tensor whose empty parts skip a group, or 0. */
    int32_t signals; /* Each tile signals all ranks, for a send without `expected`. */
    int32_t is_cut;
} mw_image_stage;

typedef struct mw_image_run {
    int32_t stage;
    int32_t position; /* In the queue. */
    int32_t first_link, links;
} mw_image_run;

/* Event 0 is the end of the launch. One with threshold 0 fires at the start. */
typedef struct mw_image_event {
    int32_t threshold;
    int32_t first_run, runs; /* What it makes ready. */
} mw_image_event;

typedef struct mw_image_section {
    int64_t offset, count;
} mw_image_section;

struct mw_image {
    uint32_t magic, version;
    int64_t bytes;
    int32_t mode, name, ranks;
    int32_t rank;    /* -1: any. */
    int32_t note;    /* The tensor that travels with the header, or 0. */
    int64_t signals; /* That each rank keeps for each other rank. */
    int64_t scratch_bytes;
    uint64_t protocol; /* A hash of what must be the same in all ranks' images. */
    mw_image_section tensors, stages, accesses, expectations, blob;
    mw_image_section runs, events;
    mw_image_section links; /* int32 events */
    mw_image_section queue; /* int32 runs: of those that are ready, workers take the first. */
};

/* An image's sections as pointers. */
typedef struct mw_sections {
    const mw_image *image;
    const mw_image_tensor *tensors;
    const mw_image_stage *stages;
    const mw_image_access *accesses;
    const mw_image_run *runs;
    const mw_image_event *events;
    const int32_t *links;
    const int32_t *queue;
    const char *blob;
} mw_sections;

mw_sections mw_image_sections(const mw_image *image);

/* The same in a copy of `image`. The copy is not read, so it may be a device's. */
mw_sections mw_image_sections_at(const mw_image *image, const void *copy);

mw_status mw_image_copy(const mw_image *image, mw_image **copy);

bool mw_stage_sends(const mw_sections *image, const mw_image_stage *stage, mw_tensor tensor);

const mw_image_expectation *mw_image_expectations(const mw_image *image);

/* Checks a dtype against MW_EXPECT_ bits. The error continues a sentence about the tensor. */
mw_status mw_expect_dtype(mw_dtype dtype, unsigned traits);

MW_SHARED bool mw_tensor_is_weight(const mw_image_tensor *tensor)
{
    return tensor->role == MW_ROLE_WEIGHT || tensor->role == MW_ROLE_GRADIENT;
}

MW_SHARED bool mw_tensor_is_read_only(const mw_image_tensor *tensor)
{
    return tensor->role == MW_ROLE_INPUT || tensor->role == MW_ROLE_WEIGHT;
}

MW_SHARED bool mw_tensor_is_callers(const mw_image_tensor *tensor)
{
    return tensor->role != MW_ROLE_SCRATCH && tensor->role != MW_ROLE_SAVED;
}

/* How many of a weight's matrices this rank holds. */
MW_SHARED int64_t mw_tensor_matrices(const mw_image *image, const mw_image_tensor *tensor)
{
    if (!tensor->sharded)
        return tensor->experts ? tensor->experts : 1;
    return tensor->experts * (image->rank + 1) / image->ranks -
           tensor->experts * image->rank / image->ranks;
}

/* Half-open. */
typedef struct mw_range {
    int64_t first, end;
} mw_range;

/* The items of `to` that overlap `range` of `from` items, when both cover the same length. */
MW_SHARED mw_range mw_range_scale(mw_range range, int64_t from, int64_t to)
{
    if (from == to)
        return range;
    return (mw_range){range.first * to / from, (range.end * to + from - 1) / from};
}

/* The parts of `tensor` that a group's access covers. */
MW_SHARED mw_range mw_access_parts(const mw_image_access *access, const mw_image_tensor *tensor,
                                   int64_t group, int64_t groups)
{
    return access->span == MW_ALL
               ? (mw_range){0, tensor->parts}
               : mw_range_scale((mw_range){group, group + 1}, groups, tensor->parts);
}

/* The groups whose access covers any of `parts`. */
MW_SHARED mw_range mw_access_groups(const mw_image_access *access, const mw_image_tensor *tensor,
                                    mw_range parts, int64_t groups)
{
    return access->span == MW_ALL ? (mw_range){0, groups}
                                  : mw_range_scale(parts, tensor->parts, groups);
}

/* How many signals tell of a symmetric tensor's arrival. */
MW_SHARED int64_t mw_tensor_signals(const mw_image_tensor *tensor)
{
    return tensor->expected || tensor->gathered ? 1 : tensor->parts;
}

/* Whether each tile signals for this access. */
MW_SHARED bool mw_access_signals(const mw_image_access *access, const mw_image_tensor *tensor)
{
    return access->mode == MW_SEND && !tensor->expected && (!tensor->gathered || access->implied);
}

/* A send without `expected` may also put to this rank's own copy. */
MW_SHARED bool mw_access_writes(const mw_image_access *access, const mw_image_tensor *tensor)
{
    return access->mode == MW_SEND ? !tensor->expected : access->mode != MW_READ;
}

MW_SHARED bool mw_access_reads(const mw_image_access *access)
{
    return access->mode == MW_READ || access->mode == MW_UPDATE;
}

#endif
