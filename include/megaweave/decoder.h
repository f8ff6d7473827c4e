/* The nodes that a language model has beside those of nodes.h, whose rules they follow. */
#ifndef MEGAWEAVE_DECODER_H
#define MEGAWEAVE_DECODER_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/graph.h"
#include "megaweave/weight.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out[t] = scale * table[ids[t]]. An id outside the table fails the launch. */
typedef struct mw_embedding_spec {
    size_t size; /* sizeof(mw_embedding_spec) */
    const char *name;
    mw_tensor ids;   /* int64 [T, 1] */
    mw_tensor table; /* A weight in any format, or another tensor of floats. */
    float scale;     /* 0: 1. */
    /* If not 0, the rows of the whole table, of which `table` has this rank's slice. See slices.h.
     */
    int64_t sliced_rows;
} mw_embedding_spec;

/* Rotary frequencies. Pair i has theta^(-i / pairs), which each kind of scaling changes. */
typedef enum mw_rope_scaling {
    MW_ROPE_PLAIN = 0,
    MW_ROPE_LINEAR = 1,
    MW_ROPE_YARN = 2,
    MW_ROPE_LLAMA3 = 3
} mw_rope_scaling;

typedef struct mw_rope_options {
    size_t size; /* sizeof(mw_rope_options) */
    int64_t pairs;
    double theta;
    mw_rope_scaling scaling;
    double factor;
    double original_context; /* For YaRN and Llama 3, as are the next two. */
    double slow_turns;       /* A pair with fewer in that context is scaled in full. 0: 1. */
    double fast_turns;       /* One with more is left alone. 0: 32 for YaRN, and 4 for Llama 3. */
    int exact_range;         /* YaRN does not round the range of pairs between the two. */
} mw_rope_options;

/* For each token, `scale` times the cosines and then the sines of position * frequency. All layers
 * share them. */
typedef struct mw_angles_spec {
    size_t size; /* sizeof(mw_angles_spec) */
    const char *name;
    mw_tensor positions;   /* int64 [T, 1] */
    mw_tensor frequencies; /* [1, pairs] */
    float scale;           /* 0: 1. */
} mw_angles_spec;

/* Prepares each head of queries or keys: an RMS norm, a clamp and a rotation, each if it is given.
 * The rotated pairs come out with all their first elements before their second ones. */
typedef struct mw_rope_spec {
    size_t size; /* sizeof(mw_rope_spec) */
    const char *name;
    mw_tensor in;
    mw_tensor angles;
    int64_t head_size;
    int64_t first;         /* A head's first element that is rotated. */
    int interleaved;       /* A pair is two neighbours, and not an element of each half. */
    mw_tensor norm_weight; /* One row. It norms as many of a head's first elements as it has. */
    float epsilon;         /* 0: 1e-6. */
    float limit;
} mw_rope_spec;

enum {
    MW_CACHE_PAGE = 32
};

/* Stores each token's key and value in a cache, and then attends over that.
 *
 * A token's row of `slots` is (own, first, end): it is stored at slot `own`, and sees those from
 * `first` up to `end`, or with a `window` only those after own - window. Sequences are ranges of
 * slots. A token's bits depend on its distance from `first`, and not on where that is.
 *
 * The cache is the caller's, in a float dtype, with a row for each head of keys. A row is pages of
 * MW_CACHE_PAGE slots, and mw_attention_slot_elements for each slot. A page has its keys as
 * [element][slot], and then its values as [slot][element], padded to a multiple of MW_CACHE_PAGE
 * elements. A key or value that is too large for a float16 cache fails the launch.
 *
 * With a `latent_weight`, it is DeepSeek's form. `keys` is the latent and then the rotated part of
 * the one key, and there are no `values`. The weight has for each head the rest of its key, and
 * then its value, as outputs of the latent. Only `keys` is cached. */
typedef struct mw_attention_spec {
    size_t size;                     /* sizeof(mw_attention_spec) */
    const char *name;                /* Its scope. */
    mw_tensor queries, keys, values; /* float32, and a row for each token. */
    mw_tensor slots;                 /* int64 [T, 3] */
    mw_tensor cache;                 /* Of MW_ROLE_OUTPUT, with open columns. */
    int64_t heads, key_heads;
    float scale;
    int64_t window;
    mw_tensor sinks; /* [1, heads], or 0: a score for a key without a value. */
    mw_tensor latent_weight;
    mw_precision precision; /* For that weight. */
} mw_attention_spec;

MW_API mw_tensor mw_graph_embedding(mw_graph *graph, const mw_embedding_spec *spec);
MW_API mw_tensor mw_graph_angles(mw_graph *graph, const mw_angles_spec *spec);
MW_API mw_tensor mw_graph_rope(mw_graph *graph, const mw_rope_spec *spec);
MW_API mw_tensor mw_graph_attention(mw_graph *graph, const mw_attention_spec *spec);

/* Writes `pairs` of them. */
MW_API mw_status mw_rope_frequencies(const mw_rope_options *options, float *frequencies);

/* For one head. The latent form has a `value_size` of 0. */
MW_API int64_t mw_attention_slot_elements(int64_t key_size, int64_t value_size);

#ifdef __cplusplus
}
#endif
#endif
