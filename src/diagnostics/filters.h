/* The dumper's filters, which remember what they have been offered. */
#ifndef MW_DIAGNOSTICS_FILTERS_H
#define MW_DIAGNOSTICS_FILTERS_H

#include "diagnostics/session.h"

/* In the order of mw_dumper_options. */
typedef enum mw_facet {
    MW_BY_KERNEL,
    MW_BY_DIRECTION,
    MW_BY_RANK,
    MW_BY_STAGE,
    MW_BY_TENSOR,
    MW_BY_IO,
    MW_BY_TASK,
    MW_BY_OWNER,
    MW_FACETS
} mw_facet;

typedef struct mw_filters {
    mw_array patterns[MW_FACETS];
    mw_array names[MW_FACETS]; /* char *: those that exist. */
    mw_array surveyed;         /* uint64: programs' serials. */
} mw_filters;

mw_status mw_filters_read(const mw_dumper_options *options, mw_filters *filters);
void mw_filters_free(mw_filters *filters);

/* Whether `name`, which may be null, passes. Thread-safe, like the next. */
bool mw_filters_pass(const mw_filters *filters, mw_facet facet, const char *name);

/* Whether a tile passes those for tasks and owners. `run` and `tile` may be -1 for none. */
bool mw_filters_pass_task(const mw_filters *filters, const mw_prepared *prepared, int32_t run,
                          int64_t tile);

/* Learns a program's names. Returns whether its launches pass, on that rank of so many. */
bool mw_filters_survey(mw_filters *filters, const mw_prepared *prepared, int rank, int ranks);

/* Warns once of each pattern that nothing has matched. Returns whether there is any such. */
bool mw_filters_report(mw_filters *filters, const mw_session *session);

#endif
