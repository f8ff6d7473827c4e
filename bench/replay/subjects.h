/* The operators that are replayed, in bf16, through their public calls. */
#ifndef BENCH_REPLAY_SUBJECTS_H
#define BENCH_REPLAY_SUBJECTS_H

#include <stdbool.h>

#include "megaweave/megaweave.h"

typedef enum subject_kind {
    SUBJECT_EXPERTS,
    SUBJECT_GATE,
    SUBJECT_BLOCK, /* With a shared expert of twice the intermediate size. */
    SUBJECT_MHC,
    SUBJECT_STEP
} subject_kind;

typedef struct subject_shape {
    const char *name;
    int64_t hidden, intermediate, experts, top_k;
} subject_shape;

typedef struct subject_spec {
    subject_kind kind;
    const subject_shape *shape;
    int64_t tokens;
    bool is_skewed;
    mw_layout layout;
} subject_spec;

typedef struct subject subject;

subject *subject_create(mw_workspace *workspace, const subject_spec *spec);
void subject_destroy(subject *s);

/* Draws other ids for the experts. */
void subject_route(subject *s);

/* Each pass reads another copy of the weights, which is not in the cache. A backward pass follows
 * a forward pass. */
void subject_pass(subject *s, bool is_backward, int workers);

/* Of the last pass's output, or its gradient of the input. */
uint64_t subject_hash(const subject *s);

#endif
