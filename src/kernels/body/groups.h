/* Cutting rows into groups for a register tile. */
#ifndef MW_KERNELS_BODY_GROUPS_H
#define MW_KERNELS_BODY_GROUPS_H

#include "base/sizes.h"
#include "kernels/body/vector.h"

/* Sizes differ by at most one, since a group of one or two rows cannot keep the FMA units busy. */
typedef struct groups {
    int64_t count;
    int64_t small; /* Rows of a small group. */
    int64_t large; /* So many groups come first and have one row more. */
} groups;

INLINE groups groups_of(int64_t rows, int64_t most)
{
    int64_t count = mw_divide_up(rows, most);
    return (groups){count, rows / count, rows % count};
}

INLINE int64_t group_rows(groups all, int64_t group)
{
    return all.small + (group < all.large);
}

/* Each tile function exists once for every number of rows up to its tile's. */
#define UP_TO_3(f) f(1) f(2) f(3)
#define UP_TO_4(f) UP_TO_3(f) f(4)
#define UP_TO_6(f) UP_TO_4(f) f(5) f(6)
#define UP_TO_8(f) UP_TO_6(f) f(7) f(8)
#define UP_TO_NUMBER(most, f) UP_TO_##most(f)
#define UP_TO(most, f) UP_TO_NUMBER(most, f)

#endif
