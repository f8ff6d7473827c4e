/* A boundary's forward pass for one token, in float64. */
#ifndef TESTS_OPS_MHC_REFERENCE_H
#define TESTS_OPS_MHC_REFERENCE_H

#include "megaweave/mhc.h"

enum {
    Y,
    X,
    PRE,
    POST,
    MIX,
    PHI,
    ALPHA,
    BIAS,
    GAMMA,
    INPUTS
};
enum {
    R,
    NEW_PRE,
    NEW_POST,
    NEW_MIX,
    BLOCK_INPUT,
    OUTPUTS
};

/* `options` has no defaults left in it. `rounding` is added to R before its further use. */
void mhc_reference(const mw_mhc_options *options, double *const in[INPUTS], const double *rounding,
                   double *const out[OUTPUTS]);

#endif
