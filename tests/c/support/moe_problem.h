/* An MoE layer's seeded inputs for a global batch, with its results in float64. */
#ifndef TESTS_SUPPORT_MOE_PROBLEM_H
#define TESTS_SUPPORT_MOE_PROBLEM_H

#include <stdbool.h>
#include <stdint.h>

#include "megaweave/moe.h"
#include "support/ranks.h"

typedef struct moe_case moe_case;

/* A row of a table of cases. Whatever is zero takes a small, plain default. */
struct moe_case {
    const char *name;
    int64_t hidden, intermediate, experts, top_k;
    int ranks;
    int64_t tokens[MAX_RANKS]; /* Of each rank. The default holds only if `ranks` is zero too. */
    mw_activation activation;
    bool interleaved;
    bool biased;
    mw_dtype dtype, weight_dtype, bias_dtype, routing_dtype, gradient_dtype;

    /* The id for a token of the global batch. Null: at random, with some masked and repeated. */
    int64_t (*route)(const moe_case *spec, int64_t token, int64_t slot);
    double scale; /* Of x. */
    bool on_grid; /* g and u are integers, or a hair off them with a bias: they hit a clamp. */
    uint64_t seed;

    /* How the tensors lie in memory, which must not change a result. */
    mw_layout layout;
    bool transposed; /* The strides say the opposite of `layout`. */
    bool wide_ids;
    bool mapped;      /* See tensor.h. */
    int64_t padding;  /* Elements after each row of x and of the weights, and after each expert. */
    int64_t misalign; /* Bytes. */
    int64_t spread;   /* Elements added after each token of x and each expert. Implies `mapped`. */
};

/* Each gradient is MOE_D_X + the number of its MW_MOE_WANT_ bit, as each input is from MOE_X. */
typedef enum moe_port {
    MOE_X,
    MOE_ROUTING,
    MOE_GATE_UP,
    MOE_DOWN,
    MOE_GATE_UP_BIAS,
    MOE_DOWN_BIAS,
    MOE_IDS,
    MOE_DY,
    MOE_Y,
    MOE_D_X,
    MOE_D_ROUTING,
    MOE_D_GATE_UP,
    MOE_D_DOWN,
    MOE_D_GATE_UP_BIAS,
    MOE_D_DOWN_BIAS,
    MOE_PORTS
} moe_port;

/* Dense, and for a weight [expert, output, input]. The first axis is split over the ranks. */
typedef struct moe_values {
    const char *name;
    bool by_expert;
    mw_dtype dtype;
    int64_t shape[3];
    double *data; /* Shared with ranks that are forked later. */
} moe_values;

typedef struct moe_problem {
    moe_case spec; /* With its defaults filled in. */
    moe_values ports[MOE_PORTS];
    bool exact; /* The results are to be met to the bit. */
} moe_problem;

/* `spec` with its defaults filled in. */
moe_case moe_case_complete(moe_case spec);

moe_problem moe_problem_create(moe_case spec);
void moe_problem_free(const moe_problem *problem);

/* Adds the layer's results to the ports from MOE_Y on, which are zero at first. */
void moe_reference(const moe_problem *problem);

#endif
