#ifndef MW_TESTS_SUPPORT_VERIFY_H
#define MW_TESTS_SUPPORT_VERIFY_H

#include "graph/verify.h"

/* For an image that a test has damaged after it was compiled. */
static inline mw_status verify_image(const mw_image *image)
{
    mw_index index;
    mw_status status = mw_index_build(image, &index);
    if (status == MW_OK)
        status = mw_verify(&index);
    mw_index_release(&index);
    return status;
}

#endif
