/* Telling the dumper what an operator's tensors really hold. A graph needs no adapter: without one,
 * a dump shows what the stages declare, under the tensors' names. */
#ifndef MEGAWEAVE_ADAPTER_H
#define MEGAWEAVE_ADAPTER_H

#include <stddef.h>
#include <stdint.h>

#include "megaweave/graph.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum mw_operand_use {
    MW_OPERAND_VALUES = 0,
    /* Dumped, but neither compared nor searched for a NaN, since it may be stale or depend on the
     * number of workers or ranks. */
    MW_OPERAND_AUXILIARY = 1,
    MW_OPERAND_HIDDEN = 2
} mw_operand_use;

/* One access of a stage, before its task runs or after. The library fills it in. */
typedef struct mw_operand {
    const char *stage;
    const char *task;
    const void *params; /* The stage's. */
    mw_tensor tensor;
    int is_output;

    /* An adapter may change the rest. */
    mw_operand_use use;
    const char *name; /* It must last as long as the process, or lie in `params`. */
    int64_t columns;  /* Only so many of the first columns are valid. 0: all. */

    /* The tensor is int64 [any, 1] and holds addresses, and the operand is the rows that they point
     * to, which have the dtype and the columns of this other tensor, and by default its name. */
    mw_tensor points_to;

    /* For an output that the launch may leave without memory, being optional or saved: the dumper
     * lends it some. The task's results must be the same either way. */
    int materialize;
} mw_operand;

typedef struct mw_adapter {
    size_t size;        /* sizeof(mw_adapter) */
    const char *prefix; /* It serves the stages whose task type's name begins so, in any graph. */

    /* Called once a program for each operand, when a tool first captures that program. A failure
     * is a warning: the launch runs uncaptured, and the next one tries again. It runs on the
     * thread that launches, so on several at once for different workspaces. The library owns
     * `operand`, which lasts for the call. */
    mw_status (*bind)(mw_operand *operand);
} mw_adapter;

/* Copies `adapter` into the process's table, for good. Of two that fit a stage, the one with the
 * longer prefix serves it. Registering the same again does nothing. Thread-safe. `bind` must stay
 * loaded as long as the process. */
MW_API mw_status mw_adapter_register(const mw_adapter *adapter);

#ifdef __cplusplus
}
#endif
#endif
