/* Large private buffers, on huge pages where the system gives them. */
#ifndef MW_BASE_PAGES_H
#define MW_BASE_PAGES_H

#include <stdint.h>

#include "megaweave/status.h"

enum {
    MW_HUGE_PAGE = 2 << 20
};

/* All zero when empty. */
typedef struct mw_pages {
    void *data;
    int64_t bytes;
} mw_pages;

/* Makes room for at least `bytes`. Growing drops the contents, and a failure leaves the buffer
 * empty. `what` names it in the error. */
mw_status mw_pages_reserve(mw_pages *pages, int64_t bytes, const char *what);

/* Expects only the first `bytes` to be used, so that no huge page reaches beyond them. */
void mw_pages_expect(const mw_pages *pages, int64_t bytes);

/* Gives back the pages beyond the first `bytes`. The rest stays where it is. */
void mw_pages_cut(mw_pages *pages, int64_t bytes);

void mw_pages_release(mw_pages *pages);

/* Fails with MW_ERROR_MEMORY if `bytes` overflowed, or if touching them would exhaust memory. */
mw_status mw_memory_check(int64_t bytes, const char *what);

#endif
