/* Puts and signals that tasks issue from inside a launch. */
#ifndef MW_RUNTIME_SENDING_H
#define MW_RUNTIME_SENDING_H

#include "runtime/launch.h"

/* Tells all other ranks that the worker's tile has sent all that it had for them. */
mw_status mw_sending_signal_all(const mw_worker *worker);

#endif
