/* Stages over all of a rank's tokens, whose tiles each call cuts for its tokens and workers.
 *
 * A stage covers a rectangle, and a tile is a smaller one. Each operand says how its rows and
 * columns follow the tile's, so a task finds its piece with mw_task_operand. The cut changes the
 * speed, and never a result. */
#ifndef MW_OPS_DENSE_DENSE_H
#define MW_OPS_DENSE_DENSE_H

#include "base/error.h"
#include "base/sizes.h"
#include "kernels/kernels.h"
#include "megaweave/gate.h"
#include "ops/common.h"
#include "ops/view.h"

enum {
    /* Sizes up to this can be multiplied in pairs without a check. */
    DENSE_MAX_WIDTH = 1 << 28,
    DENSE_MAX_STAGES = 16,
    DENSE_MAX_OPERANDS = 7,
    DENSE_CONSTANTS_BYTES = 64
};

typedef enum mw_dense_axis {
    DENSE_WHOLE,
    DENSE_ROWS,   /* As the tile's rows. */
    DENSE_COLUMNS /* As the tile's columns. */
} mw_dense_axis;

typedef struct mw_dense_operand {
    mw_tensor tensor; /* One for none keeps its place. */
    mw_access_mode mode;
    mw_dense_axis rows, columns;
} mw_dense_operand;

/* An operand of which a tile has its tokens' rows. */
static inline mw_dense_operand mw_dense_tokens(mw_tensor tensor, mw_access_mode mode)
{
    return (mw_dense_operand){tensor, mode, DENSE_ROWS, DENSE_WHOLE};
}

/* What a stage's cut depends on. Either `rows` or `k_size` is 0, and stands for the tokens. */
typedef struct mw_dense_extent {
    int64_t rows, columns;
    int64_t k_size;                  /* Multiply-adds for each element, or work of that length. */
    int64_t most_rows, most_columns; /* In a tile. 0 columns: they are not cut. */
    unsigned when;                   /* It runs in calls that have one of these flags. 0: always. */
    bool background;
} mw_dense_extent;

/* The stages of one graph. */
typedef struct mw_dense {
    const mw_kernels *kernels;
    mw_tensor cuts; /* An input, which holds an mw_dense_cuts. */
    int count;
    mw_dense_extent extents[DENSE_MAX_STAGES];
} mw_dense;

typedef struct mw_dense_cut {
    int64_t tiles, rows, columns, across;
    int64_t accumulate;
} mw_dense_cut;

typedef struct mw_dense_cuts {
    mw_dense_cut stages[DENSE_MAX_STAGES];
} mw_dense_cuts;

/* For building. The stages that are added take its current `background` and `after`. */
typedef struct mw_dense_builder {
    mw_graph *graph;
    mw_dense *dense;
    bool background;
    mw_tensor after; /* A gradient's stage waits until this tensor has been written. */
} mw_dense_builder;

/* Creates the builder's graph. */
mw_status mw_dense_begin(const char *name, int ranks, mw_dense *dense, mw_dense_builder *builder);

mw_tensor mw_dense_tensor(const mw_dense_builder *builder, const char *name, mw_tensor_spec spec);

/* A caller's matrix, in any dtype. */
static inline mw_tensor_spec mw_dense_matrix(mw_role role, int64_t rows, int64_t columns,
                                             bool optional)
{
    return (mw_tensor_spec){.role = role,
                            .dtype = MW_ANY_DTYPE,
                            .rows = rows,
                            .columns = columns,
                            .optional = optional};
}

static inline mw_tensor_spec mw_dense_by_token(mw_tensor x, mw_role role, mw_dtype dtype,
                                               int64_t columns, bool optional)
{
    return (mw_tensor_spec){
        .role = role, .dtype = dtype, .columns = columns, .like = x, .optional = optional};
}

typedef struct mw_dense_stage {
    const char *name;
    const mw_task_type *type; /* Its `region` is mw_dense_narrow. */
    mw_task_class task_class;
    mw_dense_extent extent;
    mw_dense_operand operands[DENSE_MAX_OPERANDS];
    const void *constants;
    size_t constants_bytes;
    int64_t scratch_bytes;
} mw_dense_stage;

void mw_dense_add(const mw_dense_builder *builder, const mw_dense_stage *stage);

/* out [T, columns] = in [T, k_size] times the weight, plus the bias or the addend, rounded once. */
typedef struct mw_dense_product {
    mw_tensor out, in, weight;
    mw_form form;
    mw_tensor bias;   /* [1, columns] or none. */
    mw_tensor addend; /* float32 [T, columns] or none. It may be `out`. */
    unsigned when;
} mw_dense_product;

void mw_dense_add_product(const mw_dense_builder *builder, const char *name,
                          mw_dense_product product);

/* out [N, K] = the sum over tokens of left [T, N] times right [T, K]. No `left` is ones. */
void mw_dense_add_gradient(const mw_dense_builder *builder, const char *name, mw_tensor out,
                           mw_tensor left, mw_tensor right, unsigned when);

/* For calls. Gradients add to their output if they run for a flag in `accumulating`. Returns the
 * most tiles that a stage has. */
int64_t mw_dense_cut_all(const mw_dense *dense, int64_t tokens, int workers, unsigned flags,
                         unsigned accumulating, mw_dense_cuts *cuts);

static inline mw_argument mw_dense_bind_cuts(const mw_dense *dense, mw_dense_cuts *cuts)
{
    return (mw_argument){dense->cuts, {.data = cuts, .dtype = MW_INT64}};
}

/* Fails unless there is a float dtype. */
mw_status mw_dense_bind_parameter(const char *name, mw_tensor tensor,
                                  const mw_dense_parameter *given, mw_argument *argument);

/* It also fails without data, and adds `flag` to `accumulating` if `given` says so. */
mw_status mw_dense_bind_gradient(const char *name, mw_tensor tensor, const mw_dense_gradient *given,
                                 unsigned flag, unsigned *accumulating, mw_argument *argument);

/* For tasks. */
void mw_dense_narrow(const mw_task *task, int access, mw_tensor tensor, mw_region *region);
const void *mw_dense_constants(const mw_task *task);
const mw_dense_cut *mw_dense_cut_of(const mw_task *task);

#endif
