/* A whole model's step of decoding, with Qwen3-30B-A3B's attention, layers and vocabulary. */
#ifndef BENCH_REPLAY_STEP_H
#define BENCH_REPLAY_STEP_H

#include "replay/subjects.h"

enum {
    STEP_VOCABULARY = 151936
};

typedef struct step step;

/* `take` gives so many bf16 values. */
step *step_create(mw_workspace *workspace, const subject_shape *shape,
                  void *(*take)(int64_t elements));
void step_destroy(step *s);

mw_status step_run(step *s, int64_t token, const mw_launch_options *options, float *logits);

#endif
