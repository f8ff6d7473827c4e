/* The process's task types, by name. */
#ifndef MW_RUNTIME_REGISTRY_H
#define MW_RUNTIME_REGISTRY_H

#include "megaweave/task.h"

/* Null if there is none. A type lasts as long as the process. Thread-safe. */
const mw_task_type *mw_registry_find(const char *name);

#endif
