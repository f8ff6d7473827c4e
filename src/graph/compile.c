/* From a graph to its image: signals, events, memory, the queue's order, and one array of bytes. */
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/sizes.h"
#include "graph/events.h"
#include "graph/planner.h"
#include "graph/verify.h"

/* How far a stage's groups trail those of the stage before, as a share of all groups. Lowering it
 * finishes groups earlier and keeps their data in cache; raising it leaves more independent work
 * for the end of the launch, when workers would else wait for the last chain. */
#define STAGE_LAG 0.25

typedef struct ranking {
    int32_t tier, run;
    double key;
} ranking;

static void count_sends(mw_graph *graph)
{
    for (mw_tensor tensor = 1; tensor < graph->tensors.count; tensor++)
        mw_builder_tensor(graph, tensor)->sends = 0;
    for (int64_t s = 0; s < graph->stages.count; s++) {
        const mw_image_stage *stage = (const mw_image_stage *)graph->stages.data + s;
        const mw_image_access *accesses = graph->accesses.data;
        for (int32_t i = stage->first_access; i < stage->first_access + stage->accesses; i++) {
            mw_image_tensor *tensor = mw_builder_tensor(graph, accesses[i].tensor);
            if (!accesses[i].tensor || !mw_access_signals(&accesses[i], tensor))
                continue;
            mw_range groups =
                mw_access_groups(&accesses[i], tensor, (mw_range){0, 1}, stage->groups);
            int64_t sends = mw_plus(tensor->sends, mw_times(groups.end, stage->tiles));
            tensor->sends = (int32_t)mw_min(sends, INT32_MAX);
        }
    }
}

/* Numbers the signals, and hashes what other ranks rely on. */
static void place_signals(mw_graph *graph)
{
    mw_image *header = &graph->header;
    const char *name = mw_builder_text(graph, header->name);
    header->protocol = mw_hash(MW_HASH_START ^ graph->terms, name, strlen(name));
    header->signals = 0;
    for (mw_tensor number = 1; number < graph->tensors.count; number++) {
        mw_image_tensor *tensor = mw_builder_tensor(graph, number);
        if (!tensor->symmetric)
            continue;
        int64_t signals = mw_tensor_signals(tensor);
        tensor->first_signal = (int32_t)header->signals;
        header->signals += signals;
        name = mw_builder_text(graph, tensor->name);
        header->protocol = mw_hash(header->protocol, name, strlen(name));
        header->protocol = mw_hash_number(header->protocol, signals);
        header->protocol = mw_hash_number(header->protocol, tensor->sends);
        header->protocol = mw_hash_number(header->protocol, tensor->grain);
    }
}

static int compare_rankings(const void *left, const void *right)
{
    const ranking *a = left;
    const ranking *b = right;
    if (a->tier != b->tier)
        return a->tier - b->tier;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return a->run - b->run;
}

/* Communication comes first, in the graph's order, and background work last. */
static mw_status order_queue(const mw_graph *graph, mw_image_run *runs, mw_array *queue)
{
    mw_array all = {0};
    MW_TRY(mw_array_append(queue, NULL, graph->runs, sizeof(int32_t)));
    MW_TRY(mw_array_append(&all, NULL, graph->runs + 1, sizeof(ranking)));
    ranking *rankings = all.data;
    int matrices = 0;
    for (int64_t s = 0; s < graph->stages.count; s++) {
        const mw_image_stage *stage = (const mw_image_stage *)graph->stages.data + s;
        bool urgent = stage->task_class == MW_CLASS_COMMUNICATION;
        matrices += stage->task_class == MW_CLASS_MATRIX;
        for (int32_t group = 0; group < stage->groups; group++)
            rankings[stage->first_run + group] =
                (ranking){.tier = stage->background ? 2 : !urgent,
                          .run = stage->first_run + group,
                          .key = urgent ? 0 : (double)group / stage->groups + STAGE_LAG * matrices};
    }
    qsort(rankings, (size_t)graph->runs, sizeof *rankings, compare_rankings);
    for (int32_t position = 0; position < graph->runs; position++) {
        ((int32_t *)queue->data)[position] = rankings[position].run;
        runs[rankings[position].run].position = position;
    }
    free(rankings);
    return MW_OK;
}

static mw_status flatten(const mw_graph *graph, const mw_wiring *wiring, const mw_array *queue,
                         mw_image **image)
{
    mw_image header = graph->header;
    const struct {
        mw_image_section *section;
        const mw_array *array;
        size_t item_bytes;
    } pieces[] = {
        {&header.tensors, &graph->tensors, sizeof(mw_image_tensor)},
        {&header.stages, &graph->stages, sizeof(mw_image_stage)},
        {&header.accesses, &graph->accesses, sizeof(mw_image_access)},
        {&header.expectations, &graph->expectations, sizeof(mw_image_expectation)},
        {&header.blob, &graph->blob, 1},
        {&header.runs, &wiring->runs, sizeof(mw_image_run)},
        {&header.events, &wiring->events, sizeof(mw_image_event)},
        {&header.links, &wiring->links, sizeof(int32_t)},
        {&header.queue, queue, sizeof(int32_t)},
    };
    size_t count = sizeof pieces / sizeof *pieces;
    header.magic = MW_IMAGE_MAGIC;
    header.version = MW_IMAGE_VERSION;
    header.bytes = sizeof header;
    for (size_t i = 0; i < count; i++) {
        *pieces[i].section = (mw_image_section){header.bytes, pieces[i].array->count};
        header.bytes += mw_round_up(pieces[i].array->count * (int64_t)pieces[i].item_bytes, 8);
    }
    *image = calloc(1, (size_t)header.bytes);
    if (!*image)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for an image");
    **image = header;
    for (size_t i = 0; i < count; i++)
        if (pieces[i].array->count)
            memcpy((char *)*image + pieces[i].section->offset, pieces[i].array->data,
                   (size_t)pieces[i].array->count * pieces[i].item_bytes);
    return MW_OK;
}

static mw_status plan_and_verify(mw_image *image)
{
    mw_index index;
    mw_status status = mw_index_build(image, &index);
    if (status == MW_OK)
        status = mw_plan_memory(&index, (mw_image_tensor *)index.image.tensors);
    if (status == MW_OK)
        status = mw_verify(&index);
    mw_index_release(&index);
    return status;
}

mw_status mw_graph_compile(mw_graph *graph, mw_image **image)
{
    if (!graph || !image)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_graph_compile got a null pointer");
    *image = NULL;
    MW_TRY(mw_builder_close(graph));
    count_sends(graph);
    place_signals(graph);
    mw_wiring wiring = {0};
    mw_array queue = {0};
    mw_status status = mw_events_derive(graph, &wiring);
    if (status == MW_OK)
        status = order_queue(graph, wiring.runs.data, &queue);
    if (status == MW_OK)
        status = flatten(graph, &wiring, &queue, image);
    if (status == MW_OK)
        status = plan_and_verify(*image);
    free(wiring.runs.data);
    free(wiring.events.data);
    free(wiring.links.data);
    free(queue.data);
    if (status != MW_OK) {
        free(*image);
        *image = NULL;
    }
    return status;
}
