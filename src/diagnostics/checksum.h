/* A piece's checksum: the sum over its elements of term(bits, column) * BASE^row, modulo a prime.
 * As a sum it does not depend on tiles, and a reader moves a rank's rows to their place in the
 * batch with one product. Zeros add nothing. The readers have the same in _checksum.py. */
#ifndef MW_DIAGNOSTICS_CHECKSUM_H
#define MW_DIAGNOSTICS_CHECKSUM_H

#include <stdint.h>

#define MW_CHECKSUM_PRIME ((UINT64_C(1) << 61) - 1)
#define MW_CHECKSUM_BASE UINT64_C(0x13c6ef372fe94f83)
#define MW_CHECKSUM_MIX UINT64_C(0x9e3779b97f4a7c15)

__extension__ typedef unsigned __int128 mw_checksum_sum;

static inline uint64_t mw_checksum_term(uint64_t bits, int64_t column)
{
    bits *= MW_CHECKSUM_MIX;
    bits = (bits ^ bits >> 32) * (2 * (uint64_t)column + 1);
    bits = (bits ^ bits >> 29) * MW_CHECKSUM_MIX;
    return bits ^ bits >> 32;
}

static inline uint64_t mw_checksum_of_row(mw_checksum_sum terms, int64_t row)
{
    mw_checksum_sum result = terms % MW_CHECKSUM_PRIME;
    for (mw_checksum_sum power = MW_CHECKSUM_BASE; row; row /= 2) {
        if (row % 2)
            result = result * power % MW_CHECKSUM_PRIME;
        power = power * power % MW_CHECKSUM_PRIME;
    }
    return (uint64_t)result;
}

#endif
