/* Checked launches: what the verifier could not know, tested just before each tile runs. */
#ifndef MW_RUNTIME_CHECKER_H
#define MW_RUNTIME_CHECKER_H

#include "runtime/launch.h"

typedef struct mw_checker mw_checker;

mw_status mw_checker_create(mw_checker **checker);

/* Takes null. */
void mw_checker_destroy(mw_checker *checker);

/* Fails if a region of the worker's tile leaves its group's share or its tensor, or collides with
 * one of another tile of the stage. Thread-safe. */
mw_status mw_checker_admit(const mw_worker *worker);

#endif
