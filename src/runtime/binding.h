/* Giving each tensor of a launch its shape and its memory. */
#ifndef MW_RUNTIME_BINDING_H
#define MW_RUNTIME_BINDING_H

#include "runtime/launch.h"

/* Bytes that the launch's own tensors need. */
typedef struct mw_needs {
    int64_t private_bytes, symmetric_bytes, saved_bytes;
    int saved_tensors;
} mw_needs;

/* The rows that the graph gives a tensor, or -1 if it leaves them to the argument. */
int64_t mw_binding_rows(const mw_launch *launch, mw_tensor number);

/* Checks the arguments against the ports and shapes all views. When `reserving`, data may be null,
 * and arguments raise marks. */
mw_status mw_binding_shape(mw_launch *launch, const mw_call *call, bool reserving, mw_needs *needs);

/* Grows private memory and places the tensors. Symmetric memory must be large enough. If the call
 * wants one, `saved` receives a handle. */
mw_status mw_binding_place(mw_launch *launch, const mw_call *call, const mw_needs *needs,
                           mw_saved **saved);

#endif
