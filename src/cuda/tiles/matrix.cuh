/* Products of two operands of one 16-bit dtype, on the tensor cores.
 *
 * A pass sums all rows by COLUMNS columns, in steps of TERMS terms. Each step's panels lie in one
 * of a ring of stages, which copies fill while earlier ones are multiplied. Every sum takes its
 * terms in order, 16 to an instruction, in one chain, so the shape never changes its bits. */
#ifndef MW_CUDA_TILES_MATRIX_CUH
#define MW_CUDA_TILES_MATRIX_CUH

#include "cuda/tiles/panels.cuh"

namespace mw_tiles
{

/* The most sums that the registers hold. */
struct wide {
    static constexpr int ROWS = 128, COLUMNS = 256, TERMS = 32;
    static constexpr int WARP_ROWS = 64, WARP_COLUMNS = 64;
};

/* For few rows, where the time is that of reading the right operand: 48 KiB of it are under way.
 * Four warps multiply, one on each tensor core. */
struct slim {
    static constexpr int ROWS = 16, COLUMNS = 64, TERMS = 128;
    static constexpr int WARP_ROWS = 16, WARP_COLUMNS = 16;
};

template <typename Shape, bool IS_BFLOAT16, bool LEFT_ACROSS, bool RIGHT_ACROSS> class matrix_tile
{
    using left_panel = panel<Shape::ROWS, Shape::TERMS, LEFT_ACROSS, true>;
    using right_panel = panel<Shape::COLUMNS, Shape::TERMS, RIGHT_ACROSS, LEFT_ACROSS>;

    static constexpr int STAGES = 4;
    static constexpr int STAGE_BYTES = left_panel::BYTES + right_panel::BYTES;
    static constexpr int DOWN = Shape::WARP_ROWS / FRAGMENT;
    static constexpr int ALONG = Shape::WARP_COLUMNS / FRAGMENT;
    static constexpr int WARPS_ALONG = Shape::COLUMNS / Shape::WARP_COLUMNS;
    static constexpr int WARPS_A_PATCH = PATCH_COLUMNS / Shape::WARP_COLUMNS;
    /* In every shape, zeros pad a sum to a multiple of so many terms. */
    static constexpr int TERM_GRAIN = 2 * FRAGMENT;
    static_assert(STAGES * STAGE_BYTES <= MW_CUDA_TILE_BYTES);
    static_assert(MW_WARPS * patch::BYTES <= STAGE_BYTES);

    struct fragments {
        uint32_t left[DOWN][4], right[ALONG][4];
    };

  public:
    /* The first copies of each pass are under way while the pass before it is written. */
    template <typename Output> MW_DEVICE void multiply(const product &job, const Output &output)
    {
        int rows = job.left.size.count;
        int columns = span_of(job.right.size);
        k_size = job.k_size;
        copies_left = can_copy(job.left, k_size);
        copies_right = can_copy(job.right, k_size);
        for (column = 0;; column += Shape::COLUMNS) {
            if (column < columns)
                begin(job);
            if (column > 0)
                write(output, rows, column - Shape::COLUMNS, columns);
            if (column >= columns)
                return;
            sum(job, rows, columns - column);
        }
    }

  private:
    static MW_DEVICE char *stage(unsigned step)
    {
        return mw_shared_memory() + (size_t)(step % STAGES * STAGE_BYTES);
    }

    static MW_DEVICE int own_row()
    {
        return warp() / WARPS_ALONG * Shape::WARP_ROWS;
    }

    static MW_DEVICE int own_column()
    {
        return warp() % WARPS_ALONG * Shape::WARP_COLUMNS;
    }

    MW_DEVICE void fill(const product &job, int64_t step)
    {
        char *memory = stage((unsigned)step);
        int64_t term = step * Shape::TERMS;
        if (term < k_size) {
            if (copies_left)
                left.copy(memory, (int)term);
            else
                left_panel::fill(memory, job.left, k_size, 0, term);
            if (copies_right)
                right.copy(memory + left_panel::BYTES, (int)term);
            else
                right_panel::fill(memory + left_panel::BYTES, job.right, k_size, column, term);
        }
        mw_copy_commit();
    }

    MW_DEVICE void begin(const product &job)
    {
        left.begin(job.left, copies_left ? (int)k_size : 0, 0);
        right.begin(job.right, copies_right ? (int)k_size : 0, column);
        for (int step = 0; step < STAGES - 1; step++)
            fill(job, step);
    }

    /* After it the oldest stage is full, and the one before it is free. */
    static MW_DEVICE void await_stage()
    {
        mw_copy_wait<STAGES - 2>();
        mw_barrier();
    }

    /* This and `add` leave out the fragments beyond `rows`, which is positive. */
    static MW_DEVICE void load(fragments &to, unsigned step, int term, int rows)
    {
        MW_UNROLL
        for (int j = 0; j < ALONG; j++)
            right_panel::template load<false>(to.right[j], stage(step) + left_panel::BYTES,
                                              own_column(), j * FRAGMENT, term);
        MW_UNROLL
        for (int i = 0; i < DOWN; i++)
            if (i == 0 || i * FRAGMENT < rows)
                left_panel::template load<true>(to.left[i], stage(step), own_row(), i * FRAGMENT,
                                                term);
    }

    MW_DEVICE void add(const fragments &from, int rows)
    {
        MW_UNROLL
        for (int i = 0; i < DOWN; i++) {
            if (i > 0 && i * FRAGMENT >= rows)
                break;
            MW_UNROLL
            for (int j = 0; j < 2 * ALONG; j++) {
                const uint32_t *pair = &from.right[j / 2][j % 2 ? 2 : 0];
                mw_matrix_multiply<IS_BFLOAT16>(sums[i][j], from.left[i], pair[0], pair[1]);
            }
        }
    }

    /* For a nearly full tile whose operands can be copied. The loop has no branch, so that the
     * compiler can spread loads and copies among the matrix instructions. It copies zeros beyond
     * the end. */
    MW_DEVICE void sum_fully()
    {
        static_assert(Shape::TERMS == 2 * FRAGMENT);
        fragments even = {};
        fragments odd = {};
        await_stage();
        load(even, 0, 0, Shape::WARP_ROWS);
        for (int step = 0; step * Shape::TERMS < (int)k_size; step++) {
            load(odd, step, FRAGMENT, Shape::WARP_ROWS);
            int ahead = step + STAGES - 1;
            left.copy(stage(ahead), ahead * Shape::TERMS);
            right.copy(stage(ahead) + left_panel::BYTES, ahead * Shape::TERMS);
            mw_copy_commit();
            add(even, Shape::WARP_ROWS);
            await_stage();
            load(even, step + 1, 0, Shape::WARP_ROWS);
            add(odd, Shape::WARP_ROWS);
        }
    }

    template <int COUNT>
    MW_DEVICE void load_and_add(fragments *held, unsigned step, int term, int rows)
    {
        MW_UNROLL
        for (int i = 0; i < COUNT; i++)
            load(held[i], step, term + i * FRAGMENT, rows);
        MW_UNROLL
        for (int i = 0; i < COUNT; i++)
            add(held[i], rows);
    }

    /* For any tile. `rows` are this warp's. */
    MW_DEVICE void sum_partly(const product &job, int rows)
    {
        fragments held[Shape::TERMS / FRAGMENT] = {};
        for (int64_t step = 0; step * Shape::TERMS < k_size; step++) {
            await_stage();
            fill(job, step + STAGES - 1);
            int64_t terms = k_size - step * Shape::TERMS;
            if (rows <= 0)
                continue;
            if (Shape::TERMS == TERM_GRAIN || terms >= Shape::TERMS)
                load_and_add<Shape::TERMS / FRAGMENT>(held, (unsigned)step, 0, rows);
            else
                for (int term = 0; term < terms; term += TERM_GRAIN)
                    load_and_add<TERM_GRAIN / FRAGMENT>(held, (unsigned)step, term, rows);
        }
    }

    MW_DEVICE void sum(const product &job, int rows, int columns)
    {
        MW_UNROLL
        for (int i = 0; i < DOWN * 2 * ALONG * 4; i++)
            sums[i / 4 / (2 * ALONG)][i / 4 % (2 * ALONG)][i % 4] = 0;
        bool is_full = false;
        if constexpr (Shape::TERMS == TERM_GRAIN) {
            is_full = copies_left && copies_right && rows > Shape::ROWS - 2 * FRAGMENT &&
                      columns > Shape::COLUMNS - Shape::WARP_COLUMNS;
            if (is_full)
                sum_fully();
        }
        if (!is_full)
            sum_partly(job, own_column() < columns ? rows - own_row() : 0);
        mw_copy_wait<0>();
        mw_barrier();
    }

    static MW_DEVICE void meet_at_patch()
    {
        if constexpr (WARPS_A_PATCH == 1)
            mw_warp_barrier();
        else
            mw_barrier();
    }

    /* The patches lie in the last stage, which `begin` leaves alone. */
    template <typename Output>
    MW_DEVICE void write(const Output &output, int rows, int first, int columns) const
    {
        int number = warp() / WARPS_A_PATCH;
        int within = own_column() % PATCH_COLUMNS;
        patch to = {stage(STAGES - 1) + (size_t)(number * patch::BYTES), own_row(),
                    first + own_column() - within};
        MW_UNROLL
        for (int i = 0; i < 2 * DOWN; i++, to.row += PATCH_ROWS) {
            bool is_needed = to.row < rows && to.column < columns;
            if (is_needed) {
                MW_UNROLL
                for (int j = 0; j < 2 * ALONG; j++) {
                    const float *pair = &sums[i / 2][j][i % 2 ? 2 : 0];
                    to.put(lane() / 4, within + j * RUN + lane() % 4 * 2, pair[0], pair[1]);
                }
            }
            meet_at_patch();
            if (is_needed && within == 0)
                output.write(to);
            meet_at_patch();
        }
    }

    left_panel left;
    right_panel right;
    int64_t k_size = 0;
    int column = 0; /* The first of the pass. */
    bool copies_left = false, copies_right = false;
    float sums[DOWN][2 * ALONG][4] = {};
};

/* scripts/check_tiles.py finds the compiled forms by this name. */
template <typename Shape, bool IS_BFLOAT16, bool LEFT_ACROSS, bool RIGHT_ACROSS, typename Output>
MW_OUTLINE void multiply_matrices(const product &job, const Output &output)
{
    matrix_tile<Shape, IS_BFLOAT16, LEFT_ACROSS, RIGHT_ACROSS>().multiply(job, output);
}

} // namespace mw_tiles

#endif
