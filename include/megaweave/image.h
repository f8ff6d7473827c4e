/* A compiled graph: one flat array of bytes without pointers. It never changes, so any threads may
 * share it. */
#ifndef MEGAWEAVE_IMAGE_H
#define MEGAWEAVE_IMAGE_H

#include "megaweave/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mw_image mw_image;

/* Takes null. */
MW_API void mw_image_destroy(mw_image *image);

#ifdef __cplusplus
}
#endif
#endif
