/* The primitives against sources that share nothing with them: the fragment layouts of CUTLASS, and
 * the conversions that the toolkit has for the host. */
#include <bit>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <math.h>

#include "cuda/launch.h"
#include "device.h"
#include "probe.h"
#include "support/random.h"

enum {
    NARROW_VALUES = 1 << 16,
    VALUES = 6 * NARROW_VALUES
};

static probe given;

static void run_probe()
{
    void *arguments[] = {&given};
    assert_cuda(
        cudaLaunchKernel(probe_kernel(), 1, MW_THREADS, arguments, 32 * MW_THREADS, nullptr));
    assert_cuda(cudaDeviceSynchronize());
}

static int allocate(void **)
{
    assert_cuda(cudaMallocManaged((void **)&given.threads, MW_THREADS * sizeof(probe_thread)));
    assert_cuda(cudaMallocManaged((void **)&given.values, VALUES * sizeof(probe_value)));
    uint64_t state = 1;
    for (int thread = 0; thread < MW_THREADS; thread++) {
        given.threads[thread] = {.exists = thread % 3 == 0};
        for (uint32_t &word : given.threads[thread].row)
            word = random_bits(&state);
    }
    return 0;
}

static void copies_without_a_source_give_zeros(void **)
{
    run_probe();
    for (int thread = 0; thread < MW_THREADS; thread++) {
        const probe_thread &own = given.threads[thread];
        for (int i = 0; i < 4; i++)
            assert_int_equal(own.copied[i], own.exists ? own.row[i] : 0);
    }
}

static bool bit_of(const uint32_t *words, int bit)
{
    return words[bit / 32] >> bit % 32 & 1;
}

/* CuTe's layouts take a lane and a bit of its row or registers to a bit of the matrices. */
template <typename Instruction, int FORM> static void check_load(void **)
{
    using traits = cute::Copy_Traits<Instruction>;
    run_probe();
    for (const probe_thread *warp = given.threads; warp < given.threads + MW_THREADS; warp += 32) {
        bool matrices[32 * 128] = {};
        for (int lane = 0; lane < 32; lane++)
            for (int bit = 0; bit < 128; bit++)
                matrices[typename traits::SrcLayout()(lane, bit)] = bit_of(warp[lane].row, bit);
        for (int lane = 0; lane < 32; lane++)
            for (int bit = 0; bit < 128; bit++)
                assert_int_equal(bit_of(warp[lane].loaded[FORM], bit),
                                 matrices[typename traits::DstLayout()(lane, bit)]);
    }
}

/* Here they take a lane and one of its values to an index in M x K, N x K or M x N, with the first
 * axis running fastest. Small integers make every sum exact. */
template <typename Instruction, int FORM> static void check_product(void **)
{
    using traits = cute::MMA_Traits<Instruction>;
    auto pair = [](const float *matrix, auto layout, int lane, int word) -> uint32_t {
        typename traits::ValTypeA low(matrix[layout(lane, 2 * word)]);
        typename traits::ValTypeA high(matrix[layout(lane, 2 * word + 1)]);
        return low.raw() | (uint32_t)high.raw() << 16;
    };
    float numbers[16 * 16 + 8 * 16 + 16 * 8];
    uint64_t state = 2;
    for (float &number : numbers)
        number = (float)(random_below(&state, 201) - 100);
    float *a = numbers;
    float *b = a + 16 * 16;
    float *c = b + 8 * 16;
    for (int thread = 0; thread < MW_THREADS; thread++)
        for (int i = 0; i < 4; i++) {
            probe_thread &own = given.threads[thread];
            own.a[FORM][i] = pair(a, typename traits::ALayout(), thread % 32, i);
            own.b[FORM][i % 2] = pair(b, typename traits::BLayout(), thread % 32, i % 2);
            own.sums[FORM][i] = c[typename traits::CLayout()(thread % 32, i)];
        }
    run_probe();
    for (int k = 0; k < 16; k++)
        for (int at = 0; at < 16 * 8; at++)
            c[at] += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
    for (int thread = 0; thread < MW_THREADS; thread++)
        for (int i = 0; i < 4; i++)
            assert_true(given.threads[thread].sums[FORM][i] ==
                        c[typename traits::CLayout()(thread % 32, i)]);
}

static float widen(bool is_bfloat16, uint16_t bits)
{
    return is_bfloat16 ? __bfloat162float(__ushort_as_bfloat16(bits))
                       : __half2float(__ushort_as_half(bits));
}

static void check_same(float got, float wanted)
{
    if (!isnan(got) || !isnan(wanted))
        assert_int_equal(std::bit_cast<uint32_t>(got), std::bit_cast<uint32_t>(wanted));
}

/* Every 16-bit value is widened. What is narrowed is each tie between two, and its neighbours. */
static void conversions_round_as_the_toolkit_does(void **)
{
    for (int i = 0; i < VALUES; i++) {
        auto bits = (uint16_t)i;
        bool is_bfloat16 = i / NARROW_VALUES % 2;
        float below = widen(is_bfloat16, bits & ~1);
        float step = widen(is_bfloat16, bits | 1) - below;
        auto tie = std::bit_cast<uint32_t>(widen(is_bfloat16, bits) + step / 2);
        given.values[i] = {std::bit_cast<float>(tie + i / (2 * NARROW_VALUES) - 1), bits};
    }
    given.value_count = VALUES;
    run_probe();
    given.value_count = 0;
    for (const probe_value *at = given.values; at < given.values + VALUES; at++) {
        check_same(at->from_float16, widen(false, at->narrow));
        check_same(at->from_bfloat16, widen(true, at->narrow));
        check_same(widen(false, at->to_float16), __half2float(__float2half_rn(at->wide)));
        check_same(widen(true, at->to_bfloat16), __bfloat162float(__float2bfloat16_rn(at->wide)));
        assert_int_equal(at->to_float16_pair, 0x3c000000 | at->to_float16);
        assert_int_equal(at->to_bfloat16_pair, 0x3f800000 | at->to_bfloat16);
    }
}

int main()
{
    const CMUnitTest tests[] = {
        cmocka_unit_test(copies_without_a_source_give_zeros),
        {"ldmatrix", check_load<cute::SM75_U32x4_LDSM_N, 0>},
        {"ldmatrix.trans", check_load<cute::SM75_U16x8_LDSM_T, 1>},
        {"mma in float16", check_product<cute::SM80_16x8x16_F32F16F16F32_TN, 0>},
        {"mma in bfloat16", check_product<cute::SM80_16x8x16_F32BF16BF16F32_TN, 1>},
        cmocka_unit_test(conversions_round_as_the_toolkit_does),
    };
    return cmocka_run_group_tests(tests, allocate, nullptr);
}
