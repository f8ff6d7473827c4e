/* The kernels' block sizes. Those marked "bits" fix the order of a sum; the others only affect
 * speed. Where two values stand, that for 16 lanes was tuned on a Skylake Xeon and the other on a
 * Zen 3. */
#ifndef MW_KERNELS_BODY_TUNING_H
#define MW_KERNELS_BODY_TUNING_H

#define BY_LANES(sixteen, fewer) (LANES == 16 ? (sixteen) : (fewer))

/* Where prefetch_far leaves a line: 3 is L1, and 2 is L2. */
#define FAR_LOCALITY BY_LANES(2, 3)

/* Bits. Terms that a dot tile sums before it folds its lanes. Raising it folds less often, but a
 * group of inputs must stay in L1 beside the passing weights. */
#define DOT_K_BLOCK ((int64_t)1024)

/* Weights that all groups of inputs pass over. Raising it reloads the inputs less often, but this
 * block and the next must fit in L2. */
#define DOT_BLOCK_BYTES ((int64_t)BY_LANES(72, 144) << 10)
#define DOT_BLOCK_MIN_TILES ((int64_t)BY_LANES(4, 8))
#define DOT_BLOCK_MAX_TILES ((int64_t)32)

/* From so many rows on, the dot form transposes its weights. Raising it saves that cost, but the
 * dot tile is the slower one. */
#define TRANSPOSED_ROWS BY_LANES(42, INT64_MAX)

/* Strips that are transposed at a time. Raising it reloads the inputs less often, but they must
 * stay in L2 beside the next weights. */
#define TRANSPOSED_STRIPS ((int64_t)2)
#define TRANSPOSED_AHEAD_BYTES ((int64_t)2048)

/* How far a single group of inputs prefetches in each stream. Raising it hides more latency, but
 * overtakes the hardware's prefetcher, which fetches more lines at a time. */
#define STREAM_AHEAD_BYTES ((int64_t)384)

/* Bits. Parts of K that the broadcast form reads side by side. Raising it spills a single
 * group's sums less often, but the streams then evict each other from L1. */
#define BROADCAST_STREAMS ((int64_t)4)

/* Rows of each stream that several groups of inputs pass over. Raising it spills their sums less
 * often, but their inputs must stay in L1. */
#define BROADCAST_STEPS ((int64_t)16)

/* The same for so few groups that reading the weights takes much of the time. */
#define BROADCAST_FEW_GROUPS ((int64_t)3)
#define BROADCAST_FEW_TURNS ((int64_t)8)

/* The same for a single group of more than BROADCAST_SHORT_ROWS rows. Shorter ones take one. */
#define BROADCAST_TALL_TURNS ((int64_t)4)
#define BROADCAST_SHORT_ROWS BY_LANES(2, STRIP_ROWS)

/* Whether a tile prefetches the inputs and parked sums of the next. It pays where L2 is slow. */
#define BROADCAST_FETCHES_NEXT BY_LANES(1, 0)

/* Parked sums of the broadcast form. Raising it reads longer runs of each weight row, but crowds
 * the weights out of L2. */
#define BROADCAST_SUMS_BYTES ((int64_t)256 << 10)
#define BROADCAST_MAX_ROWS ((int64_t)256)

/* Rows that a change of layout moves side by side. Raising it makes longer runs on one side, but
 * rows a power of two apart then evict each other from L1. */
#define REORDER_ROWS ((int64_t)4)

/* Bits. Terms of an outer product that are summed in registers. Raising it costs accuracy and
 * narrows the panel. */
#define OUTER_TERMS ((int64_t)256)

/* Bits. Terms whose chunks are summed in fp32; such stretches are then summed in fp64. Raising it
 * costs accuracy. */
#define OUTER_STRETCH (32 * OUTER_TERMS)

/* Output columns that share the packed left operand of a sum with several chunks. Raising it packs
 * less often, and costs scratch. */
#define OUTER_COLUMNS ((int64_t)512)

/* The packed right operand. Raising it writes longer runs of each output row, but it must stay in
 * L2. */
#define OUTER_PANEL_BYTES ((int64_t)256 << 10)

/* Output rows that share a packed panel. Raising it packs less often, and costs scratch. */
#define OUTER_ROWS ((int64_t)528)

/* Bits. Elements of a packed row that are unpacked at a time, and summed in registers against
 * activations in 8 bits. Raising it adds to the output less often, but the panel must stay in L1.
 */
#define PACKED_CHUNK ((int64_t)512)

/* Bits. The same against fp32 activations. */
#define EXACT_TERMS ((int64_t)128)

/* Parts of the next packed rows that are prefetched side by side. */
#define PACKED_STREAMS 4

/* Unpacking a panel takes as long as multiplying it with so many rows. */
#define UNPACKING_ROWS ((int64_t)3)

#endif
