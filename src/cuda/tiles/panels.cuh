/* A panel is one step's part of a 16-bit operand in shared memory: PLACES rows or columns by TERMS
 * terms. Its lines run as they do in global memory, in chunks of one run. */
#ifndef MW_CUDA_TILES_PANELS_CUH
#define MW_CUDA_TILES_PANELS_CUH

#include "cuda/tiles/product.cuh"

namespace mw_tiles
{

constexpr int FRAGMENT = 16;     /* A matrix load takes so many places by so many terms. */
constexpr int BANKED_CHUNKS = 8; /* So many chunks cover all banks once. */
constexpr int ELEMENT_BYTES = 2;

/* Whether asynchronous copies can bring all of `source`, with terms that an int can count. */
MW_INLINE bool can_copy(const operand &source, int64_t k_size)
{
    return source.is_aligned && k_size < INT32_MAX / 2 &&
           (source.is_across ? source.size.count : k_size) % RUN == 0;
}

MW_OUTLINE uint4 load_chunk(const operand &source, int64_t k_size, int place, int64_t term)
{
    stretch from = find_run(source, k_size, place, term);
    uint32_t pairs[RUN / 2] = {};
    MW_UNROLL
    for (int i = 0; i < RUN; i++)
        if (i < from.count)
            pairs[i / 2] |= (uint32_t)mw_load_anywhere<uint16_t>(from.line, from.index + i)
                            << i % 2 * 16;
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

/* A thread's part in filling a panel, step by step, and in loading it. All that lies outside the
 * operand becomes zero. Lines that lie across may only have a table with MAY_GATHER. */
template <int PLACES, int TERMS, bool IS_ACROSS, bool MAY_GATHER> class panel
{
    static constexpr int LINES = IS_ACROSS ? TERMS : PLACES;
    static constexpr int CHUNKS = (IS_ACROSS ? PLACES : TERMS) / RUN;
    static constexpr int LINE_BYTES = CHUNKS * CHUNK_BYTES;
    static constexpr int LINES_IN_BANKS = CHUNKS < BANKED_CHUNKS ? BANKED_CHUNKS / CHUNKS : 1;
    static constexpr int MIXED_CHUNKS = BANKED_CHUNKS / LINES_IN_BANKS;

    /* Neighbouring threads copy neighbouring chunks, up to 128 bytes of a line or as needed. */
    static constexpr int LINE_THREADS =
        LINES * MIXED_CHUNKS < MW_THREADS ? MW_THREADS / LINES : MIXED_CHUNKS;
    static constexpr int LINE_STEP = MW_THREADS / LINE_THREADS;
    static constexpr int OWN_LINES = LINES / LINE_STEP;
    static constexpr int OWN_CHUNKS = CHUNKS / LINE_THREADS;
    static constexpr int OWN_PLACES = IS_ACROSS ? OWN_CHUNKS : OWN_LINES;
    static constexpr int PLACE_STEP = IS_ACROSS ? LINE_THREADS * RUN : LINE_STEP;
    static constexpr int TERM_STEP = IS_ACROSS ? LINE_STEP : LINE_THREADS * RUN;
    static_assert(OWN_LINES * OWN_CHUNKS * MW_THREADS == LINES * CHUNKS);

  public:
    static constexpr int BYTES = LINES * LINE_BYTES;

    /* Prepares the copies of the places from `first` on. */
    MW_DEVICE void begin(const operand &source, int k_size, int first)
    {
        const mw_rows rows = source.lines;
        MW_UNROLL
        for (int i = 0; i < OWN_PLACES; i++) {
            spot place = locate(source.size, first + own_place() + i * PLACE_STEP);
            limits[i] = place.count ? k_size - own_term() : 0;
            if constexpr (IS_ACROSS)
                offsets[i] = (unsigned)(rows.first + place.index) * ELEMENT_BYTES;
            else
                lines[i] = line_at(rows, place.index) + (rows.first + own_term()) * ELEMENT_BYTES;
        }
        if constexpr (IS_ACROSS) {
            MW_UNROLL
            for (int i = 0; i < OWN_LINES; i++)
                lines[i] = line_at(rows, locate_term(k_size, own_term() + i * TERM_STEP).index);
            step_bytes = rows.stride * TERMS * ELEMENT_BYTES;
            table = rows.table;
            table_limit = table ? k_size - own_term() : 0;
        }
    }

    /* Begins to copy the next step, whose terms begin at `term`. It needs can_copy. */
    MW_DEVICE void copy(char *memory, int term)
    {
        MW_UNROLL
        for (int i = 0; i < OWN_LINES; i++) {
            MW_UNROLL
            for (int j = 0; j < OWN_CHUNKS; j++)
                mw_copy_async(own_chunk_at(memory, i, j),
                              lines[i] + (IS_ACROSS ? offsets[j] : j * LINE_THREADS * CHUNK_BYTES),
                              term + (IS_ACROSS ? i : j) * TERM_STEP < limits[IS_ACROSS ? j : i]);
            lines[i] += IS_ACROSS ? step_bytes : (int64_t)TERMS * ELEMENT_BYTES;
            /* A table is read a step early, which hides its latency. */
            int next = term + TERMS + i * TERM_STEP;
            if (IS_ACROSS && MAY_GATHER && next < table_limit)
                lines[i] = (const char *)table[(unsigned)(own_term() + next)];
        }
    }

    /* Fills a step at once, from any operand. */
    static MW_DEVICE void fill(char *memory, const operand &source, int64_t k_size, int first,
                               int64_t term)
    {
        MW_UNROLL
        for (int at = 0; at < OWN_LINES * OWN_CHUNKS; at++) {
            int i = at / OWN_CHUNKS;
            int j = at % OWN_CHUNKS;
            int place = own_place() + (IS_ACROSS ? j : i) * PLACE_STEP;
            int within = own_term() + (IS_ACROSS ? i : j) * TERM_STEP;
            *(uint4 *)own_chunk_at(memory, i, j) =
                load_chunk(source, k_size, first + place, term + within);
        }
    }

    /* Loads the fragment at (`first` + `place`, `term`), as a matrix instruction's first operand,
     * or as two of its second. `first` and `place` have no bit in common. */
    template <bool IS_LEFT>
    static MW_DEVICE void load(uint32_t (&to)[4], const char *memory, int first, int place,
                               int term)
    {
        int matrix = lane() / RUN;
        int lane_place = first + (IS_LEFT ? matrix % 2 : matrix / 2) * RUN;
        int lane_term = (IS_LEFT ? matrix / 2 : matrix % 2) * RUN;
        int own = IS_ACROSS ? offset_of(lane_term + lane() % RUN, lane_place / RUN)
                            : offset_of(lane_place + lane() % RUN, lane_term / RUN);
        /* Where this part is constant, it becomes the instruction's offset. */
        int chunk = (IS_ACROSS ? place : term) / RUN;
        int line = IS_ACROSS ? term : place;
        mw_matrix_load<IS_ACROSS>(to, memory + ((own ^ chunk * CHUNK_BYTES) + line * LINE_BYTES));
    }

  private:
    /* A matrix load reads the same chunk of eight lines, which this puts into different banks. */
    static MW_DEVICE int offset_of(unsigned line, unsigned chunk)
    {
        return (int)(line * LINE_BYTES +
                     (chunk ^ line / LINES_IN_BANKS % MIXED_CHUNKS) * CHUNK_BYTES);
    }

    static MW_DEVICE int own_line()
    {
        return (int)((unsigned)mw_thread() / LINE_THREADS);
    }

    static MW_DEVICE int own_chunk()
    {
        return (int)((unsigned)mw_thread() % LINE_THREADS);
    }

    static MW_DEVICE int own_place()
    {
        return IS_ACROSS ? own_chunk() * RUN : own_line();
    }

    static MW_DEVICE int own_term()
    {
        return IS_ACROSS ? own_line() : own_chunk() * RUN;
    }

    static MW_DEVICE char *own_chunk_at(char *memory, int i, int j)
    {
        return memory + offset_of(own_line(), own_chunk()) +
               (i * LINE_STEP * LINE_BYTES + j * LINE_THREADS * CHUNK_BYTES);
    }

    const char *lines[OWN_LINES] = {};
    int limits[OWN_PLACES] = {}; /* The terms from this thread's first on; 0 beyond the places. */

    /* For lines that lie across. */
    unsigned offsets[OWN_CHUNKS] = {};
    int64_t step_bytes = 0;
    const void *const *table = NULL;
    int table_limit = 0;
};

} // namespace mw_tiles

#endif
