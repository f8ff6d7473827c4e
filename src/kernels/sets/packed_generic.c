#include "kernels/sets/generic.h"

#define PACKED_TABLE mw_packed_generic
#define INT8_ROWS 3
#define IS_SIGNED(bits) 1
#define DOT_WORDS(bits) 1
#include "kernels/packed/bytes.h"

INLINE vbits load_quads(const lanes *from, int row, int64_t offset)
{
    return (vbits)vec_load(lane_at(from, 0, row, offset));
}

static vbits pick_bytes(vbits table, vbits indices)
{
    vbytes picked = (vbytes)indices;
    for (int i = 0; i < 16; i++)
        picked[i] = picked[i] < 16 ? ((vbytes)table)[picked[i]] : 0;
    return (vbits)picked;
}

INLINE vmask vec_max_signed(vmask a, vmask b)
{
    return (vmask)vec_select(a > b, (vec)a, (vec)b);
}

/* Two products fit 16 bits. */
INLINE vmask dot_words(int count, int bits, vmask sums, const vbits *codes, const int8_t *in,
                       bool is_shared)
{
    (void)is_shared;
    typedef int16_t shorts __attribute__((vector_size(16)));
    typedef uint16_t bit_pairs __attribute__((vector_size(16)));
    (void)count;
    (void)bits;
    const bit_pairs weights = (bit_pairs)*codes;
    const bit_pairs values = (bit_pairs)splat_word(in);
    const bit_pairs even =
        (bit_pairs)(((shorts)(weights << 8) >> 8) * ((shorts)(values << 8) >> 8));
    const bit_pairs odd = (bit_pairs)(((shorts)weights >> 8) * ((shorts)values >> 8));
    const vbits pairs = (vbits)(even + odd);
    return sums + ((vmask)(pairs << 16) >> 16) + ((vmask)pairs >> 16);
}

#include "kernels/packed/table.h"
