#include "warp.h"

#include <bit>
#include <math.h>

#include "state.h"

namespace host
{

void warp_barrier(site where)
{
    auto order = [](void *const *) {
        current->warps[thread_index() / LANES].ordered = ++current->time;
    };
    meet(nullptr, order, where);
}

struct exchange {
    uint64_t value;
    int lane;
    uint64_t result;
};

static void shuffle_lanes(void *const *lanes)
{
    for (int lane = 0; lane < LANES; lane++) {
        auto *own = (exchange *)lanes[lane];
        own->result = ((exchange *)lanes[own->lane & (LANES - 1)])->value;
    }
}

uint64_t shuffle(uint64_t value, int lane, site where)
{
    exchange own = {value, lane};
    meet(&own, shuffle_lanes, where);
    return own.result;
}

static void match_lanes(void *const *lanes)
{
    for (int lane = 0; lane < LANES; lane++) {
        auto *own = (exchange *)lanes[lane];
        for (int other = 0; other < LANES; other++)
            own->result |= (uint64_t)(((exchange *)lanes[other])->value == own->value) << other;
    }
}

uint32_t match(int32_t value, site where)
{
    exchange own = {(uint32_t)value};
    meet(&own, match_lanes, where);
    return own.result;
}

float from_bfloat16(uint16_t bits)
{
    return std::bit_cast<float>((uint32_t)bits << 16);
}

float from_float16(uint16_t bits)
{
    uint32_t size = bits & 0x7fff;
    float value = size < 0x400
                      ? (float)size * 0x1p-24F
                      : std::bit_cast<float>((size + (size < 0x7c00 ? 0x1c000 : 0x38000)) << 13);
    return bits >> 15 ? -value : value;
}

uint16_t to_bfloat16(float value)
{
    auto bits = std::bit_cast<uint32_t>(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint16_t to_float16(float value)
{
    if (isnan(value))
        return 0x7fff;
    float size = fminf(fabsf(value), 65536);
    int exponent = size < 0x1p-14F ? -14 : ilogbf(size);
    int bits = (exponent + 14) * 1024 + (int)rintf(ldexpf(size, 10 - exponent));
    return signbit(value) ? bits | 0x8000 : bits;
}

static void check_row(const void *address, space wanted, site where)
{
    if ((uintptr_t)address % sizeof(row))
        report("%p is not aligned to 16 bytes, at %s:%d", address, where.file, where.line);
    if (!address || space_of(address, sizeof(row)) != wanted)
        report("%p is not in %s memory, at %s:%d", address,
               wanted == space::shared ? "shared" : "global", where.file, where.line);
}

void check_shared_row(const void *address, site where)
{
    check_row(address, space::shared, where);
}

void check_copy(const void *to, const void *from, bool exists, site where)
{
    check_row(to, space::shared, where);
    if (exists || (uintptr_t)from % sizeof(row))
        check_row(from, space::global, where);
}

void begin_copy(row *to, row data)
{
    thread *own = current->running;
    if (own->begun - own->landed == MAX_COPIES)
        report("it has more copies under way than the host form can hold");
    current->copies[own->begun++ % MAX_COPIES][own->index] = {data, to, own->groups};
}

void commit_copies()
{
    current->running->groups++;
}

row *next_copy(int pending, row *data)
{
    thread *own = current->running;
    if (own->landed == own->begun) {
        own->landed = own->begun = 0;
        return nullptr;
    }
    const copy &oldest = current->copies[own->landed % MAX_COPIES][own->index];
    if (oldest.group >= own->groups - pending)
        return nullptr;
    own->landed++;
    *data = oldest.data;
    return oldest.to;
}

/* The layouts below are the PTX manual's: lane 4 g + t holds elements 2 t and 2 t + 1 of row g of
 * each 8 x 8 matrix, and the first of them is the lower half of a register. */

static uint16_t half_of(const uint32_t *words, int index)
{
    return words[index / 2] >> index % 2 * 16;
}

struct load {
    row given, result;
};

template <bool TRANSPOSED> static void load_lanes(void *const *lanes)
{
    for (int matrix = 0; matrix < 4; matrix++) {
        auto element = [&](int r, int column) -> uint32_t {
            const load *holder = (load *)lanes[8 * matrix + (TRANSPOSED ? column : r)];
            return half_of(holder->given.words, TRANSPOSED ? r : column);
        };
        for (int lane = 0; lane < LANES; lane++)
            ((load *)lanes[lane])->result.words[matrix] =
                element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}

row load_matrices(row own, bool is_transposed, site where)
{
    load operands = {own};
    meet(&operands, is_transposed ? load_lanes<true> : load_lanes<false>, where);
    return operands.result;
}

struct product {
    float *sums;
    const uint32_t *a;
    uint32_t b[2];
};

/* As on tensor cores, the bits depend on which terms share an instruction. They are not the same
 * bits: the hardware keeps more of each term, and truncates. */
template <float (*WIDEN)(uint16_t)> static void multiply_lanes(void *const *lanes)
{
    using four = float __attribute__((vector_size(16)));
    float a[16][16];
    four b[16][2];
    four c[16][2];
    for (int lane = 0; lane < LANES; lane++) {
        const product *own = (product *)lanes[lane];
        int g = lane / 4;
        int pair = lane % 4 * 2;
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            a[g + (i & 2) * 4][pair + (i & 1) + (i & 4) * 2] = WIDEN(half_of(own->a, i));
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            b[pair + (i & 1) + (i & 2) * 4][g / 4][g % 4] = WIDEN(half_of(own->b, i));
    }
    for (int m = 0; m < 16; m++) {
        four left = {};
        four right = {};
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++) {
            left += a[m][k] * b[k][0];
            right += a[m][k] * b[k][1];
        }
        c[m][0] = left;
        c[m][1] = right;
    }
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 4; i++) {
            int n = lane % 4 * 2 + (i & 1);
            ((product *)lanes[lane])->sums[i] += c[lane / 4 + (i & 2) * 4][n / 4][n % 4];
        }
}

void multiply_matrices(float *sums, const uint32_t *a, uint32_t b0, uint32_t b1, bool is_bfloat16,
                       site where)
{
    product own = {sums, a, {b0, b1}};
    meet(&own, is_bfloat16 ? multiply_lanes<from_bfloat16> : multiply_lanes<from_float16>, where);
}

} // namespace host
