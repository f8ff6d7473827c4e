/* The current scope of a graph, and the names that are taken. */
#ifndef MW_GRAPH_NAMES_H
#define MW_GRAPH_NAMES_H

#include "base/array.h"

typedef enum mw_name_kind {
    MW_NAME_OF_TENSOR,
    MW_NAME_OF_STAGE
} mw_name_kind;

/* All zero when empty. */
typedef struct mw_names {
    mw_array prefix;  /* Characters, without a final zero. */
    mw_array lengths; /* int64: of the prefix outside each scope that is open. */
    void *taken[2];   /* A search tree for each kind. */
} mw_names;

mw_status mw_names_enter(mw_names *names, const char *scope);
mw_status mw_names_leave(mw_names *names);

/* `whole` receives the name with its scope, which lasts as long as `names`. */
mw_status mw_names_take(mw_names *names, mw_name_kind kind, const char *name, const char **whole);

void mw_names_release(mw_names *names);

#endif
