/* Deriving events from what the stages read and write. */
#ifndef MW_GRAPH_EVENTS_H
#define MW_GRAPH_EVENTS_H

#include "graph/builder.h"

/* The image's sections of the same names. The caller frees their data, also after a failure. */
typedef struct mw_wiring {
    mw_array runs, events, links;
} mw_wiring;

/* `graph` is closed. The runs' positions are left zero. */
mw_status mw_events_derive(const mw_graph *graph, mw_wiring *wiring);

#endif
