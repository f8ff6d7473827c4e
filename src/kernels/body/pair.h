/* Loads and stores of any float dtype, two vectors at a time.
 *
 * A pair is in a dtype's own order, which for all but bfloat16 is the plain one. Products bring
 * the small operand into the order of the large one. */
#ifndef MW_KERNELS_BODY_PAIR_H
#define MW_KERNELS_BODY_PAIR_H

#include "base/sizes.h"
#include "kernels/body/vector.h"
#include "kernels/kernels.h"

#define PAIR ((int64_t)2 * LANES)
#define FLOAT_DTYPES 3

/* Calls a copy of an INLINE function that is specialised for its first argument, a float dtype. */
#define FOR_DTYPE(dtype, function, ...)                                                            \
    ((dtype) == MW_FLOAT32    ? function(MW_FLOAT32, __VA_ARGS__)                                  \
     : (dtype) == MW_BFLOAT16 ? function(MW_BFLOAT16, __VA_ARGS__)                                 \
                              : function(MW_FLOAT16, __VA_ARGS__))

INLINE const char *element_at(const void *first, mw_dtype dtype, int64_t index)
{
    return (const char *)first + index * mw_float_size(dtype);
}

INLINE char *place_at(void *first, mw_dtype dtype, int64_t index)
{
    return (char *)first + index * mw_float_size(dtype);
}

INLINE const char *row_at(const mw_rows *rows, int64_t row)
{
    return rows->table ? element_at(rows->table[row], rows->dtype, rows->first)
                       : element_at(rows->base, rows->dtype, row * rows->stride + rows->first);
}

INLINE pair pair_add(pair a, pair b)
{
    return (pair){{a.half[0] + b.half[0], a.half[1] + b.half[1]}};
}

/* From one dtype's own order to another's. */
INLINE pair pair_reorder(pair p, mw_dtype from, mw_dtype to)
{
    if ((from == MW_BFLOAT16) == (to == MW_BFLOAT16))
        return p;
    return to == MW_BFLOAT16 ? pair_to_bf16_order(p) : pair_from_bf16_order(p);
}

INLINE pair pair_load_own(const char *from, mw_dtype dtype)
{
    if (dtype == MW_BFLOAT16)
        return pair_load_bf16(from);
    const char *second = element_at(from, dtype, LANES);
    if (dtype == MW_FLOAT16)
        return (pair){{vec_load_f16(from), vec_load_f16(second)}};
    return (pair){{vec_load(from), vec_load(second)}};
}

INLINE void pair_store_own(char *to, mw_dtype dtype, pair p)
{
    if (dtype == MW_BFLOAT16) {
        pair_store_bf16(to, p);
    } else if (dtype == MW_FLOAT16) {
        vec_store_f16(to, p.half[0]);
        vec_store_f16(place_at(to, dtype, LANES), p.half[1]);
    } else {
        vec_store(to, p.half[0]);
        vec_store(place_at(to, dtype, LANES), p.half[1]);
    }
}

static __attribute__((noinline)) void copy_padded(pair *to, const char *from, int64_t bytes)
{
    memset(to, 0, sizeof *to);
    memcpy(to, from, (size_t)bytes);
}

/* Elements from `index` on, of a row of `count`, in the own order of `order`. Those beyond the row
 * read as zero, so a tail goes through the same arithmetic as the rest. */
INLINE pair pair_load(const void *row, mw_dtype dtype, int64_t index, int64_t count, mw_dtype order)
{
    const char *from = element_at(row, dtype, index);
    pair padded;
    if (__builtin_expect(count - index < PAIR, 0)) {
        copy_padded(&padded, from, (count - index) * mw_float_size(dtype));
        from = (const char *)&padded;
    }
    return pair_reorder(pair_load_own(from, dtype), dtype, order);
}

INLINE void pair_store(void *row, mw_dtype dtype, int64_t index, int64_t count, mw_dtype order,
                       pair p)
{
    char *to = place_at(row, dtype, index);
    const bool is_tail = __builtin_expect(count - index < PAIR, 0);
    char padded[sizeof(pair)];
    pair_store_own(is_tail ? padded : to, dtype, pair_reorder(p, order, dtype));
    if (is_tail)
        memcpy(to, padded, (size_t)((count - index) * mw_float_size(dtype)));
}

#endif
