/* Prefetching the next rows of a matrix while these are worked on. Lanes read across many rows,
 * which no hardware prefetcher follows, so this goes straight through memory instead. */
#ifndef MW_KERNELS_PACKED_FETCH_H
#define MW_KERNELS_PACKED_FETCH_H

#include "kernels/body/pair.h"

typedef struct fetcher {
    uintptr_t at;
    uintptr_t far;  /* From stream to stream. */
    uintptr_t pace; /* How far each step moves. */
} fetcher;

/* Shares `bytes` of each stream out over so many steps. */
INLINE void fetch_spread(fetcher *ahead, int64_t bytes, int64_t steps)
{
    ahead->pace = (uintptr_t)mw_divide_up(bytes, steps);
}

/* One row of activations leaves L1 to the weights, so they can come `near`. */
INLINE void fetch_line(const fetcher *ahead, uintptr_t offset, const bool near)
{
    UNROLLED
    for (uintptr_t stream = 0; stream < PACKED_STREAMS; stream++) {
        if (near)
            prefetch(ahead->at + stream * ahead->far + offset);
        else
            prefetch_far(ahead->at + stream * ahead->far + offset);
    }
}

INLINE void fetch_step(fetcher *ahead)
{
    uintptr_t line = 0;
    do {
        fetch_line(ahead, line, false);
        line += MW_CACHE_LINE;
    } while (line < ahead->pace);
    ahead->at += ahead->pace;
}

/* For what follows the `count` rows from `first` on. */
INLINE fetcher fetch_after(const void *data, int64_t stride, int64_t first, int64_t count)
{
    return (fetcher){(uintptr_t)data + (uintptr_t)((first + count) * stride),
                     (uintptr_t)(count / PACKED_STREAMS * stride)};
}

#endif
