/* Four floats at a time, which every CPU has. Nothing is fused, so all get the same bits. */
#ifndef MW_OPS_ROUTER_LANES_H
#define MW_OPS_ROUTER_LANES_H

#include <math.h>
#include <stdint.h>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

enum {
    GATE_LANES = 4
};

typedef float mw_lanes __attribute__((vector_size(16), may_alias));
typedef int32_t mw_lane_mask __attribute__((vector_size(16)));

static inline mw_lanes mw_lanes_of(float value)
{
    return (mw_lanes){value, value, value, value};
}

static inline mw_lanes mw_lanes_select(mw_lane_mask mask, mw_lanes yes, mw_lanes no)
{
    return (mw_lanes)((mask & (mw_lane_mask)yes) | (~mask & (mw_lane_mask)no));
}

/* `b` where either is a NaN. */
static inline mw_lanes mw_lanes_max(mw_lanes a, mw_lanes b)
{
#ifdef __SSE__
    return _mm_max_ps(a, b);
#else
    return mw_lanes_select(a > b, a, b);
#endif
}

static inline mw_lanes mw_lanes_sqrt(mw_lanes a)
{
#ifdef __SSE__
    return _mm_sqrt_ps(a);
#else
    return (mw_lanes){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])};
#endif
}

/* `a` holds no NaN. */
static inline float mw_lanes_largest(mw_lanes a)
{
    a = mw_lanes_max(a, (mw_lanes){a[2], a[3], a[0], a[1]});
    return a[0] > a[1] ? a[0] : a[1];
}

#endif
