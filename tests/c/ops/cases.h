/* The cases of the MoE layer that every back end must get right. */
#ifndef TESTS_OPS_CASES_H
#define TESTS_OPS_CASES_H

#include <stddef.h>

#include "support/moe_problem.h"

/* Shorthands for the fields of a moe_case. */
#define ON(count, ...) .ranks = (count), .tokens = {__VA_ARGS__}
#define SIZES(h, i, e, k) .hidden = (h), .intermediate = (i), .experts = (e), .top_k = (k)
#define ALL_IN(type)                                                                               \
    .dtype = (type), .weight_dtype = (type), .bias_dtype = (type), .routing_dtype = (type),        \
    .gradient_dtype = (type)
#define IN_OUT .layout = MW_LAYOUT_IN_OUT

enum {
    MAX_CASES = 256
};

/* Returns their count. Each has a name of its own. */
size_t moe_cases(const moe_case **cases);

/* Routings. Slot k of every token goes to expert k, or round the experts without a mask. */
int64_t route_by_slot(const moe_case *spec, int64_t token, int64_t slot);
int64_t route_evenly(const moe_case *spec, int64_t token, int64_t slot);

/* For 8 tokens, K = 1 and 4 experts: they get 3, 0, 5 and 0 rows. */
int64_t route_with_gaps(const moe_case *spec, int64_t token, int64_t slot);

#endif
