#ifndef MW_BASE_CLOCK_H
#define MW_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline int64_t mw_clock_read(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Nanoseconds on a clock that never steps, and that all processes of a host share. */
static inline int64_t mw_now(void)
{
    return mw_clock_read(CLOCK_MONOTONIC);
}

/* The same to within a few milliseconds, and several times as fast. */
static inline int64_t mw_now_coarse(void)
{
    return mw_clock_read(CLOCK_MONOTONIC_COARSE);
}

#endif
