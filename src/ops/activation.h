/* An activation as the caller gives it, and as the kernels take it. */
#ifndef MW_OPS_ACTIVATION_H
#define MW_OPS_ACTIVATION_H

#include "megaweave/activation.h"
#include "megaweave/status.h"

/* Checks it, and fills in its defaults. */
mw_status mw_activation_read(mw_activation *activation);

/* Of a kind that has been checked. */
const char *mw_activation_name(mw_activation_kind kind);

#endif
