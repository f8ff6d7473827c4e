/* The floating-point modes of workers: round to nearest, keep denormals, trap on nothing. */
#ifndef MW_RUNTIME_FLOATS_H
#define MW_RUNTIME_FLOATS_H

#if defined(__x86_64__)
#include <xmmintrin.h>

typedef unsigned mw_float_modes;

static inline mw_float_modes mw_floats_set(void)
{
    mw_float_modes before = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK);
    return before;
}

static inline void mw_floats_restore(const mw_float_modes *before)
{
    _mm_setcsr(*before);
}
#else
#include <fenv.h>

typedef fenv_t mw_float_modes;

static inline mw_float_modes mw_floats_set(void)
{
    mw_float_modes before;
    fegetenv(&before);
    fesetenv(FE_DFL_ENV);
    return before;
}

static inline void mw_floats_restore(const mw_float_modes *before)
{
    fesetenv(before);
}
#endif

#endif
