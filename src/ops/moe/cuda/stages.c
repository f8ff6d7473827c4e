/* A GPU's products and gradients as the host sees them: their stages, and for the tools what each
 * tile touches. */
#include "ops/moe/cuda/jobs.h"
#include "ops/moe/cuda/scratch.h"
#include "ops/moe/node.h"

typedef mw_moe_stage stage;

static mw_status refuse(const mw_task *task)
{
    (void)task;
    return mw_fail(MW_ERROR_UNSUPPORTED, "a GPU's task has reached the CPU");
}

/* The tiles write scattered entries of tables, which the tools do not show. */
static void narrow_to_nothing(const mw_task *task, int access, mw_tensor tensor, mw_region *region)
{
    (void)task;
    (void)access;
    (void)tensor;
    *region = (mw_region){0};
}

void mw_moe_add_gpu_sorting(mw_graph *graph, mw_moe_layer *layer)
{
    static const mw_task_type type = {sizeof type, "moe.sort", refuse, narrow_to_nothing};
    const stage stages[] = {
        [MOE_SORT_COUNT] = {"count slots", &type, .writes = {MOE_COUNTS}, .reads = {MOE_IDS},
                            .gpu_scratch_bytes = mw_moe_gpu_route_bytes(&layer->shape)},
        [MOE_SORT_SUM] = {"sum counts", &type, .updates = {MOE_COUNTS, MOE_STARTS},
                          .reads = {MOE_IDS}},
        [MOE_SORT_PLACE] = {"place slots", &type, .updates = {MOE_POSITIONS, MOE_RECORDS},
                            .reads = {MOE_COUNTS, MOE_IDS, MOE_ROUTING},
                            .gpu_scratch_bytes = mw_moe_gpu_route_bytes(&layer->shape)},
        [MOE_SORT_LIST] = {"list tokens", &type,
                           .updates = {MOE_RECORDS, MOE_SENT_TOKENS, MOE_NOTE},
                           .reads = {MOE_POSITIONS, MOE_STARTS}}};
    for (int job = 0; job < MOE_SORTINGS - (layer->shape.ranks == 1); job++)
        mw_moe_add_spread(graph, layer, job, job == MOE_SORT_LIST ? layer->shape.ranks : 1,
                          MOE_SORT_TILES, stages[job]);
}

void mw_moe_add_gpu_listing(mw_graph *graph, mw_moe_layer *layer)
{
    static const mw_task_type type = {sizeof type, "moe.list_rows", refuse, narrow_to_nothing};
    mw_moe_add_spread(graph, layer, MOE_LISTERS, 1, MOE_COMBINE,
                      (stage){"list rows", &type,
                              .updates = {MOE_X_ROWS, MOE_DY_ROWS, MOE_ROW_WEIGHTS, MOE_OWN_ROWS},
                              .reads = {MOE_BOUNDS, MOE_SEGMENTS, MOE_RECORDS, MOE_RECORDS_IN,
                                        MOE_STARTS, MOE_PEERS}});
}

/* Accesses 0 and 1 of the gate and up product are the two halves of (g, u). */
static void narrow_product(const mw_task *task, int access, mw_tensor tensor, mw_region *region)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    mw_moe_tile tile = mw_moe_tile_of(task);
    mw_region ours = {tile.expert_row + tile.row, tile.rows, tile.column, tile.columns};
    if (layer->job == MOE_JOB_GATE_UP && access < 2) {
        if (layer->shape.interleaved)
            ours.column += tile.column + access * tile.columns;
        else if (layer->shape.pre != layer->shape.intermediate)
            ours.column += access * layer->shape.intermediate;
    } else if (tensor == layer->tensors[mw_moe_product_of(layer->job).in]) {
        ours.column = 0;
        ours.columns =
            mw_min(region->columns, mw_moe_k_size(&layer->shape, (mw_moe_job)layer->job));
    } else if (tensor != layer->tensors[mw_moe_product_of(layer->job).out]) {
        return;
    }
    *region = ours;
}

static double count_product(const mw_task *task)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    mw_moe_tile tile = mw_moe_tile_of(task);
    int64_t halves =
        layer->job == MOE_JOB_GATE_UP ? layer->shape.pre / layer->shape.intermediate : 1;
    return 2.0 * (double)(tile.rows * tile.columns * halves) *
           (double)mw_moe_k_size(&layer->shape, (mw_moe_job)layer->job);
}

static void narrow_back_activation(const mw_task *task, int access, mw_tensor tensor,
                                   mw_region *region)
{
    static const mw_moe_port by_row[] = {MOE_HIDDEN,     MOE_PRE_GRADIENT,   MOE_SAVED,
                                         MOE_SCORES,     MOE_ROW_WEIGHTS,    MOE_DY_ROWS,
                                         MOE_RECOMPUTED, MOE_HIDDEN_GRADIENT};
    (void)access;
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    mw_moe_tile tile = mw_moe_tile_of(task);
    for (size_t i = 0; i < sizeof by_row / sizeof *by_row; i++)
        if (tensor == layer->tensors[by_row[i]])
            *region = (mw_region){tile.expert_row + tile.row, tile.rows, 0,
                                  tensor == layer->tensors[MOE_HIDDEN] ? layer->shape.intermediate
                                                                       : region->columns};
}

static mw_moe_part part_of(const mw_task *task)
{
    return (mw_moe_part)(mw_moe_layer_of(task)->job - MOE_JOB_W1_GRADIENT);
}

static void narrow_parameter_gradient(const mw_task *task, int access, mw_tensor tensor,
                                      mw_region *region)
{
    (void)access;
    if (tensor != mw_moe_layer_of(task)->tensors[MOE_W1_GRADIENT + part_of(task)])
        return;
    int64_t stride = mw_moe_settings_of(task)->gradients[part_of(task)].row_stride;
    mw_moe_tile tile = mw_moe_tile_of(task);
    region->column = tile.row * stride + tile.column;
    region->columns = (tile.rows - 1) * stride + tile.columns;
}

static double count_gradient(const mw_task *task)
{
    mw_moe_tile tile = mw_moe_tile_of(task);
    return 2.0 * (double)tile.expert_rows * (double)(tile.rows * tile.columns);
}

static void add_product(mw_graph *graph, mw_moe_layer *layer, mw_moe_job job, stage s)
{
    static const mw_task_type types[] = {
        {sizeof(mw_task_type), "moe.product", refuse, narrow_product, count_product},
        {sizeof(mw_task_type), "moe.gate_up", refuse, narrow_product, count_product}};
    s.type = &types[job == MOE_JOB_GATE_UP];
    s.task_class = MW_CLASS_MATRIX;
    mw_moe_add_by_expert(graph, layer, (int)job, s);
}

static void add_gradient(mw_graph *graph, mw_moe_layer *layer, mw_moe_part part, stage s)
{
    static const mw_task_type type = {sizeof type, "moe.parameter_gradient", refuse,
                                      narrow_parameter_gradient, count_gradient};
    s.type = &type;
    s.task_class = part < MOE_PART_B1 ? MW_CLASS_MATRIX : MW_CLASS_VECTOR;
    s.updates[0] = MOE_W1_GRADIENT + part;
    s.background = part != MOE_PART_W2;
    mw_moe_add_by_expert(graph, layer, MOE_JOB_W1_GRADIENT + (int)part, s);
}

static void add_backward(mw_graph *graph, mw_moe_layer *layer)
{
    static const mw_task_type activation = {sizeof activation, "moe.back_activation", refuse,
                                            narrow_back_activation};
    add_product(graph, layer, MOE_JOB_GATE_UP,
                (stage){"recompute gate_up", .writes = {MOE_RECOMPUTED, MOE_RECOMPUTED},
                        .reads = {MOE_X_ROWS, MOE_X, MOE_X_IN, MOE_W1, MOE_B1}});
    add_product(graph, layer, MOE_JOB_BACK_DOWN,
                (stage){"back down", .writes = {MOE_HIDDEN_GRADIENT},
                        .reads = {MOE_DY_ROWS, MOE_DY, MOE_DY_IN, MOE_W2}});
    mw_moe_add_by_expert(
        graph, layer, MOE_JOB_BACK_ACTIVATION,
        (stage){"back activation", &activation,
                .writes = {MOE_SCORES, MOE_HIDDEN, MOE_PRE_GRADIENT},
                .reads = {MOE_SAVED, MOE_ROW_WEIGHTS, MOE_DY_ROWS, MOE_DY, MOE_DY_IN, MOE_B2,
                          MOE_HIDDEN_GRADIENT, MOE_RECOMPUTED}});
    add_gradient(graph, layer, MOE_PART_W2,
                 (stage){"down gradient", .reads = {MOE_HIDDEN, MOE_DY_ROWS, MOE_DY, MOE_DY_IN}});
    add_product(
        graph, layer, MOE_JOB_BACK_GATE_UP,
        (stage){"back gate_up", .writes = {MOE_RESULTS}, .reads = {MOE_PRE_GRADIENT, MOE_W1}});
}

void mw_moe_add_gpu_products(mw_graph *graph, mw_moe_layer *layer)
{
    if (layer->is_backward) {
        add_backward(graph, layer);
        return;
    }
    add_product(graph, layer, MOE_JOB_GATE_UP,
                (stage){"gate_up", .writes = {MOE_SAVED, MOE_SAVED, MOE_HIDDEN},
                        .reads = {MOE_X_ROWS, MOE_X, MOE_X_IN, MOE_W1, MOE_B1}});
    add_product(graph, layer, MOE_JOB_DOWN,
                (stage){"down", .writes = {MOE_RESULTS}, .reads = {MOE_HIDDEN, MOE_W2, MOE_B2}});
}

void mw_moe_add_gpu_late_gradients(mw_graph *graph, mw_moe_layer *layer)
{
    add_gradient(graph, layer, MOE_PART_B1,
                 (stage){"gate_up bias gradient", .reads = {MOE_PRE_GRADIENT}});
    add_gradient(
        graph, layer, MOE_PART_B2,
        (stage){"down bias gradient", .reads = {MOE_ROW_WEIGHTS, MOE_DY_ROWS, MOE_DY, MOE_DY_IN}});
    add_gradient(
        graph, layer, MOE_PART_W1,
        (stage){"gate_up gradient", .reads = {MOE_PRE_GRADIENT, MOE_X_ROWS, MOE_X, MOE_X_IN}});
}
