/* The MoE layer's tensors, and what all its tasks know.
 *
 * A slot is one of a token's K choices. The token's home rank sorts its slots by expert, and a
 * slot's place in that order is its position. The expert's rank lists the slots that it computes by
 * expert, then source rank, then position, and a slot's place in that list is its row. */
#ifndef MW_OPS_MOE_LAYER_H
#define MW_OPS_MOE_LAYER_H

#include <inttypes.h>

#include "base/error.h"
#include "base/sizes.h"
#include "kernels/kernels.h"
#include "megaweave/moe.h"
#include "megaweave/task.h"
#include "ops/view.h"

typedef enum mw_moe_port {
    /* The caller's. The parameters, and their gradients, are in the order of mw_ffn_part. */
    MOE_NONE,
    MOE_SETTINGS, /* On a GPU, an mw_moe_settings. */
    MOE_X,
    MOE_IDS,
    MOE_ROUTING,
    MOE_W1,
    MOE_W2,
    MOE_B1,
    MOE_B2,
    MOE_UP,
    MOE_UP_BIAS,
    MOE_A1,
    MOE_LAST_PART = MOE_A1 + 3, /* The adapters' four factors. */
    MOE_SUM,                    /* y, or the gradient of x. */
    MOE_DY,
    MOE_ROUTING_GRADIENT,
    MOE_W1_GRADIENT,
    MOE_W2_GRADIENT,
    MOE_B1_GRADIENT,
    MOE_B2_GRADIENT,
    MOE_UP_GRADIENT,
    MOE_UP_BIAS_GRADIENT,
    MOE_A1_GRADIENT,
    MOE_LAST_GRADIENT = MOE_A1_GRADIENT + 3,
    MOE_SAVED, /* For each row, (g, u). */

    /* At home. */
    MOE_ADDEND,      /* Another operator's, if any: float32 [T, H], the last term of MOE_SUM. */
    MOE_POSITIONS,   /* For each slot; -1 if it is masked. */
    MOE_RECORDS,     /* For each position, an mw_moe_record. */
    MOE_STARTS,      /* For each rank and the end, the first position that goes there. */
    MOE_SENT_TOKENS, /* From a rank's first position on: the tokens that travel there, in order. */
    MOE_LAST_SENT,   /* For each token, its latest place in that list. */
    MOE_NOTE,        /* See mw_moe_note_at. */
    MOE_NOTES,       /* All ranks', unless they travel in the headers. */
    MOE_PEERS,       /* For each rank, an mw_moe_peer. */
    MOE_HEADERS,
    MOE_OWN_ROWS, /* For each position that stays at home, its row. */

    /* What other ranks send, and how much of it each part awaits. */
    MOE_RECORDS_IN,
    MOE_X_IN,
    MOE_DY_IN,
    MOE_RESULTS_IN,
    MOE_SCORES_IN,
    MOE_RECORDS_DUE,
    MOE_X_DUE,
    MOE_DY_DUE,
    MOE_RESULTS_DUE,
    MOE_SCORES_DUE,

    /* At the experts. */
    MOE_BOUNDS,   /* For each expert and the end, its first row. */
    MOE_SEGMENTS, /* For each expert and source rank, an mw_moe_segment. */
    MOE_TILES,    /* On a GPU: for each expert and job, the count of tiles. */
    MOE_BLOCKS,   /* Likewise, an mw_moe_block. */
    MOE_COMBINE,  /* Likewise, the count of tiles that sum results, and the tokens in each. */
    /* On a GPU, the tile counts of the stages that spread a large call: for each peer and step of
     * sorting, and for each peer the senders. The rows' listers are the last entry of MOE_COMBINE.
     */
    MOE_SORT_TILES,
    MOE_SEND_TILES,
    MOE_COUNTS, /* For each sorter: its slots of each expert, and its first bad one. */
    MOE_X_ROWS, /* For each row, the address of its token in x or in what arrived. */
    MOE_DY_ROWS,
    MOE_ROW_WEIGHTS,
    MOE_HIDDEN,       /* act(g, u). Backward: weight * act(g, u). */
    MOE_PRE_GRADIENT, /* Of (g, u). */
    MOE_RESULTS,      /* For each row, the expert's output, or its share of the gradient of x. */
    MOE_SCORES,       /* For each row, the gradient of its routing weight. */
    /* In float32, for a GPU's backward pass. A CPU works in place. */
    MOE_HIDDEN_GRADIENT,
    MOE_RECOMPUTED, /* (g, u) */
    MOE_PORTS
} mw_moe_port;

typedef struct mw_moe_shape {
    int64_t hidden, intermediate, experts, top_k;
    int64_t pre; /* The outputs of W1: I or 2I. */
    int64_t first_expert, local_experts;
    mw_activation activation; /* With its defaults filled in. */
    int32_t interleaved, separate_up;
    int32_t adapter_ranks[2];
    float adapter_scales[2];
    mw_precision precision;
    int32_t rank, ranks;           /* Those that share the experts out. */
    int32_t slices;                /* Or the ranks that each have a slice of all experts. */
    int64_t first_column, columns; /* Of y, that this rank computes. */
} mw_moe_shape;

/* The parameters of every stage. */
typedef struct mw_moe_layer {
    mw_moe_shape shape;
    mw_tensor tensors[MOE_PORTS]; /* 0 for a port that this graph lacks. */
    int32_t is_backward, is_on_gpu;
    /* The launch has no other experts, so the notes take its header and can size its buffers by the
     * real routing. Otherwise they are an ordinary send, and the buffers fit the worst case. */
    int32_t has_header;
    int32_t job; /* On a GPU an mw_moe_job or an mw_moe_sorting, and for a stage that sends tokens,
                    the port that it sends. */
} mw_moe_layer;

typedef struct mw_moe_record {
    int64_t token; /* At home its number, and elsewhere its place among those sent there. */
    int32_t expert;
    float weight;
} mw_moe_record;

/* Where a rank's share lies in the tensors that this rank and that one receive. */
typedef struct mw_moe_peer {
    int64_t our_record, our_token, our_result; /* What this rank sends begins here, over there. */
    int64_t their_record, their_token;         /* What that rank sends begins here. */
    int64_t their_records;
    int64_t needs_x;
} mw_moe_peer;

/* The rows of one expert that one rank sent, and where their results go over there. */
typedef struct mw_moe_segment {
    int64_t row, rows, result;
} mw_moe_segment;

/* A rank's note says for each rank how many tokens and slots go there, and whether it needs x. */
enum {
    MOE_NOTE_TOKENS,
    MOE_NOTE_SLOTS,
    MOE_NOTE_NEEDS_X
};

MW_SHARED int64_t mw_moe_note_at(int field, int ranks, int rank)
{
    return (int64_t)field * ranks + rank;
}

MW_SHARED int64_t mw_moe_first_expert(int64_t experts, int ranks, int rank)
{
    return experts * rank / ranks;
}

MW_SHARED mw_status mw_moe_fail_id(const mw_moe_shape *shape, int64_t slot, int64_t id)
{
    return mw_fail(MW_ERROR_ARGUMENT,
                   "token %" PRId64 ", slot %" PRId64 " has id %" PRId64
                   "; an id must be an expert from 0 to %" PRId64 ", or -1 to mask the slot",
                   slot / shape->top_k, slot % shape->top_k, id, shape->experts - 1);
}

/* A rank without experts still has one group, which is always empty. */
MW_SHARED int64_t mw_moe_groups(const mw_moe_shape *shape)
{
    return mw_max(1, shape->local_experts);
}

MW_SHARED const mw_moe_layer *mw_moe_layer_of(const mw_task *task)
{
    return (const mw_moe_layer *)task->params;
}

MW_SHARED int mw_moe_rank(const mw_task *task)
{
    return mw_moe_layer_of(task)->shape.rank;
}

MW_SHARED int mw_moe_ranks(const mw_task *task)
{
    return mw_moe_layer_of(task)->shape.ranks;
}

MW_SHARED const mw_view *mw_moe_view(const mw_task *task, mw_moe_port port)
{
    return &task->views[mw_moe_layer_of(task)->tensors[port]];
}

MW_SHARED void *mw_moe_data(const mw_task *task, mw_moe_port port)
{
    return mw_moe_view(task, port)->data;
}

MW_SHARED int64_t *mw_moe_table(const mw_task *task, mw_moe_port port)
{
    return (int64_t *)mw_moe_data(task, port);
}

MW_SHARED bool mw_moe_has(const mw_task *task, mw_moe_port port)
{
    return mw_task_has(task, mw_moe_layer_of(task)->tensors[port]);
}

/* Whether the slots' results, or their scores, go home in this launch. */
MW_SHARED bool mw_moe_has_results(const mw_task *task)
{
    return mw_moe_has(task, MOE_SUM);
}

MW_SHARED bool mw_moe_has_scores(const mw_task *task)
{
    return mw_moe_has(task, MOE_ROUTING_GRADIENT);
}

/* Whether a backward pass needs the gradient of (g, u) or of the routing weights. */
MW_SHARED bool mw_moe_passes_activation(const mw_task *task)
{
    return mw_moe_has_results(task) || mw_moe_has_scores(task) ||
           mw_moe_has(task, MOE_W1_GRADIENT) || mw_moe_has(task, MOE_B1_GRADIENT) ||
           mw_moe_has(task, MOE_UP_GRADIENT) || mw_moe_has(task, MOE_UP_BIAS_GRADIENT);
}

/* Whether this rank's experts read x in this launch. */
MW_SHARED bool mw_moe_needs_x(const mw_task *task)
{
    const mw_moe_layer *layer = mw_moe_layer_of(task);
    return !layer->is_backward || layer->shape.adapter_ranks[0] ||
           (layer->shape.adapter_ranks[1] && !mw_moe_data(task, MOE_SAVED)) ||
           mw_moe_has(task, MOE_W1_GRADIENT) || mw_moe_has(task, MOE_UP_GRADIENT) ||
           (!mw_moe_data(task, MOE_SAVED) &&
            (mw_moe_passes_activation(task) || mw_moe_has(task, MOE_W2_GRADIENT)));
}

#endif
