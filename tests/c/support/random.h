/* Seeded numbers that are the same on every machine. The state is the seed at first. */
#ifndef TESTS_SUPPORT_RANDOM_H
#define TESTS_SUPPORT_RANDOM_H

#include <stdint.h>

/* Knuth's 64-bit congruential generator. Its low bits are weak, so it yields the high half. */
static inline uint32_t random_bits(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

/* In [0, bound), for a bound below 2^32. */
static inline int64_t random_below(uint64_t *state, int64_t bound)
{
    return (int64_t)(random_bits(state) * (uint64_t)bound >> 32);
}

/* Uniform, with mean 0 and variance 1. */
static inline double random_unit(uint64_t *state)
{
    return (random_bits(state) * 0x1p-31 - 1) * 1.7320508075688772;
}

#endif
