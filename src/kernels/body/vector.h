/* The vector layer under the kernels' one body. A header of sets/ defines these, includes this
 * header, and defines the functions that are only declared here:
 *
 *     LANES                   floats in a vector: 4, 8 or 16
 *     DOT_ROWS, DOT_COLUMNS   the register tile of dot.h: 4 or 6, by at most 4
 *     STRIP_ROWS              the rows of the register tile of strip.h: 4, 6 or 8 */
#ifndef MW_KERNELS_BODY_VECTOR_H
#define MW_KERNELS_BODY_VECTOR_H

#include <stdint.h>
#include <string.h>

#include "kernels/body/tuning.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels need a little-endian CPU."
#endif

/* Constant arguments of an INLINE function specialise it, and its UNROLLED loops then leave arrays
 * of vectors in registers. Under sanitizers or emulation that would take minutes to compile, so
 * MW_COMPACT_KERNELS leaves both to the compiler. The results are the same. */
#if defined(MW_COMPACT_KERNELS)
#define INLINE static inline
#define UNROLLED
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#endif

/* Keeps the compiler from replacing a loop's pointer by a base and an index. With an index, an
 * operand in memory takes an Intel core one more slot to issue. */
#define KEEP_POINTER(pointer) __asm__("" : "+r"(pointer))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t vbits __attribute__((vector_size(4 * LANES)));
typedef int32_t vmask __attribute__((vector_size(4 * LANES))); /* What a comparison yields. */
typedef float loose_vec __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef float quad __attribute__((vector_size(16)));
typedef int32_t quad_indices __attribute__((vector_size(16)));

typedef struct pair {
    vec half[2];
} pair;

/* a * b + sum, fused where the set can. */
INLINE vec vec_fma(vec a, vec b, vec sum);

/* bfloat16 has its own order: whichever a pair of it widens to most cheaply. A NaN to be stored
 * must be quiet, as every result of arithmetic is. */
INLINE pair pair_load_bf16(const void *from);
INLINE void pair_store_bf16(void *to, pair p);
INLINE pair pair_to_bf16_order(pair p);
INLINE pair pair_from_bf16_order(pair p);

INLINE vec vec_load_f16(const void *from);
INLINE void vec_store_f16(void *to, vec v);

/* The sum of each vector's lanes, all four in the same order. */
INLINE quad vec_totals(vec a, vec b, vec c, vec d);

#define FOUR_LANES(f, i) f(i), f((i) + 1), f((i) + 2), f((i) + 3)
#if LANES == 4
#define EACH_LANE(f) FOUR_LANES(f, 0)
#elif LANES == 8
#define EACH_LANE(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4)
#else
#define EACH_LANE(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4), FOUR_LANES(f, 8), FOUR_LANES(f, 12)
#endif

/* Picks lanes of a and b laid end to end. */
#ifdef __clang__
#define PICK(indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(indices, a, b, ...) __builtin_shuffle(a, b, (indices){__VA_ARGS__})
#endif
#define SHUFFLE(a, b, source) PICK(vmask, a, b, EACH_LANE(source))
#define LANE_EVEN(i) (2 * (i))
#define LANE_ODD(i) (2 * (i) + 1)
#define LANE_ZIP_LOW(i) ((i) / 2 + (i) % 2 * LANES)
#define LANE_ZIP_HIGH(i) (LANE_ZIP_LOW(i) + LANES / 2)

/* The even elements, and then the odd ones. */
INLINE pair pair_unzip(pair p)
{
    return (pair){
        {SHUFFLE(p.half[0], p.half[1], LANE_EVEN), SHUFFLE(p.half[0], p.half[1], LANE_ODD)}};
}

INLINE pair pair_zip(pair p)
{
    return (pair){{SHUFFLE(p.half[0], p.half[1], LANE_ZIP_LOW),
                   SHUFFLE(p.half[0], p.half[1], LANE_ZIP_HIGH)}};
}

INLINE void square_transpose(vec square[LANES])
{
    UNROLLED
    for (int level = 0; level < (LANES == 16 ? 4 : LANES == 8 ? 3 : 2); level++) {
        pair zipped[LANES / 2];
        UNROLLED
        for (int i = 0; i < LANES / 2; i++)
            zipped[i] = pair_zip((pair){{square[i], square[LANES / 2 + i]}});
        UNROLLED
        for (int i = 0; i < LANES; i++)
            square[i] = zipped[i / 2].half[i % 2];
    }
}

INLINE void quad_transpose(quad q[4])
{
    quad front[] = {PICK(quad_indices, q[0], q[1], 0, 4, 1, 5),
                    PICK(quad_indices, q[2], q[3], 0, 4, 1, 5)};
    quad back[] = {PICK(quad_indices, q[0], q[1], 2, 6, 3, 7),
                   PICK(quad_indices, q[2], q[3], 2, 6, 3, 7)};
    q[0] = PICK(quad_indices, front[0], front[1], 0, 1, 4, 5);
    q[1] = PICK(quad_indices, front[0], front[1], 2, 3, 6, 7);
    q[2] = PICK(quad_indices, back[0], back[1], 0, 1, 4, 5);
    q[3] = PICK(quad_indices, back[0], back[1], 2, 3, 6, 7);
}

INLINE vec vec_load(const void *from)
{
    return *(const loose_vec *)from;
}

INLINE void vec_store(void *to, vec v)
{
    *(loose_vec *)to = v;
}

INLINE vec vec_splat(float value)
{
#define LANE_VALUE(i) value
    return (vec){EACH_LANE(LANE_VALUE)};
#undef LANE_VALUE
}

INLINE vec vec_select(vmask where, vec yes, vec no)
{
    return (vec)(((vmask)yes & where) | ((vmask)no & ~where));
}

INLINE vec vec_abs(vec v)
{
    return (vec)((vbits)v & 0x7fffffff);
}

INLINE vmask vec_is_number(vec v)
{
    return v == v; // NOLINT(misc-redundant-expression): false for a NaN
}

INLINE float vec_total(vec v)
{
    return vec_totals(v, v, v, v)[0];
}

/* Asks for a line that is needed a while from now. The address is a number because it may lie
 * outside every object, which a prefetch does not mind. */
INLINE void prefetch(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, 3);
}

/* The same for a line that is needed so much later that it would not stay in L1. */
INLINE void prefetch_far(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, FAR_LOCALITY);
}

#endif
