/* The process's adapters. */
#ifndef MW_DIAGNOSTICS_ADAPTERS_H
#define MW_DIAGNOSTICS_ADAPTERS_H

#include "megaweave/adapter.h"

/* The one that serves a task type, or null. Thread-safe. */
const mw_adapter *mw_adapter_find(const char *task);

#endif
