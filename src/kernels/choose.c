/* Which instruction set runs. This file is compiled for the architecture's baseline. */
#include <pthread.h>
#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "kernels/sets.h"
#include "megaweave/version.h"

enum {
    AVX512_BF16,
    AVX512_VNNI,
    AVX512,
    AVX2_VNNI,
    AVX2,
    NEON_I8MM,
    NEON_DOTPROD,
    NEON,
    GENERIC,
    SETS
};

const char *const mw_set_names[] = {"avx512_bf16", "avx512_vnni",  "avx512", "avx2_vnni", "avx2",
                                    "neon_i8mm",   "neon_dotprod", "neon",   "generic",   NULL};

/* One that cannot run here has no name. */
static mw_kernels sets[SETS];

static void offer(int set, const mw_kernels *floats, const mw_packed_kernels *packed)
{
    sets[set] = *floats;
    sets[set].name = mw_set_names[set];
    sets[set].packed = packed;
    if (packed->scratch_bytes > floats->scratch_bytes)
        sets[set].scratch_bytes = packed->scratch_bytes;
}

#if defined(__x86_64__)
#include <cpuid.h>

enum {
    /* The registers that the operating system must save. */
    STATE_AVX = 0x06,
    STATE_AVX512 = 0xe6,
    /* In eax of leaf 7.1. */
    HAS_AVX_VNNI = 1 << 4,
    HAS_AVX512_BF16 = 1 << 5
};

typedef struct leaf {
    unsigned a, b, c, d;
} leaf;

static leaf ask(unsigned number, unsigned part)
{
    leaf found = {0};
    __get_cpuid_count(number, part, &found.a, &found.b, &found.c, &found.d);
    return found;
}

static bool has_all(unsigned bits, unsigned wanted)
{
    return (bits & wanted) == wanted;
}

static void offer_native(void)
{
    const leaf features = ask(7, 0);
    const unsigned later = features.a ? ask(7, 1).a : 0;
    unsigned state = 0;
    if (!has_all(ask(1, 0).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return;
    __asm__ volatile("xgetbv" : "=a"(state) : "c"(0) : "edx");
    if (!has_all(state, STATE_AVX) || !has_all(features.b, bit_AVX2))
        return;
    offer(AVX2, &mw_kernels_avx2, &mw_packed_avx2);
    if (later & HAS_AVX_VNNI)
        offer(AVX2_VNNI, &mw_kernels_avx2, &mw_packed_avx2_vnni);
    if (!has_all(state, STATE_AVX512) || !has_all(features.b, bit_AVX512F | bit_AVX512BW))
        return;
    offer(AVX512, &mw_kernels_avx512, &mw_packed_avx512);
    if (!has_all(features.c, bit_AVX512VNNI))
        return;
    offer(AVX512_VNNI, &mw_kernels_avx512, &mw_packed_avx512_vnni);
    if (later & HAS_AVX512_BF16) {
        offer(AVX512_BF16, &mw_kernels_avx512, &mw_packed_avx512_vnni);
        sets[AVX512_BF16].bfloat16 = mw_microkernels_avx512_bf16;
    }
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

static void offer_native(void)
{
    offer(NEON, &mw_kernels_neon, &mw_packed_neon);
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP))
        return;
    offer(NEON_DOTPROD, &mw_kernels_neon, &mw_packed_neon_dotprod);
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM)
        offer(NEON_I8MM, &mw_kernels_neon, &mw_packed_neon_i8mm);
}
#else
static void offer_native(void)
{
}
#endif

static void offer_all(void)
{
    offer(GENERIC, &mw_kernels_generic, &mw_packed_generic);
    offer_native();
}

mw_status mw_kernels_find(const char *name, const mw_kernels **kernels)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, offer_all);
    for (int set = 0; set < SETS; set++) {
        if (name ? strcmp(name, mw_set_names[set]) != 0 : !sets[set].name)
            continue;
        if (!sets[set].name)
            return mw_fail(MW_ERROR_UNSUPPORTED, "MEGAWEAVE_ISA is \"%s\", which this CPU lacks",
                           name);
        *kernels = &sets[set];
        return MW_OK;
    }
    return mw_fail(MW_ERROR_ARGUMENT,
                   "MEGAWEAVE_ISA is \"%s\"; it must be generic, avx2, avx2_vnni, avx512, "
                   "avx512_vnni, avx512_bf16, neon, neon_dotprod or neon_i8mm",
                   name);
}

const mw_microkernel *mw_microkernel_find(const mw_kernels *kernels, mw_dtype weights, mw_form form,
                                          mw_precision precision)
{
    if (precision == MW_PRECISION_BFLOAT16 && weights == MW_BFLOAT16 && kernels->bfloat16)
        return &kernels->bfloat16[form];
    const mw_microkernel *at =
        weights <= MW_FLOAT16 ? kernels->microkernels : kernels->packed->microkernels;
    for (; at->multiply; at++)
        if (at->weights == weights && at->form == form &&
            (!at->precision || precision != MW_PRECISION_FLOAT32))
            return at;
    return NULL;
}

static const mw_kernels *chosen;
static mw_failure refusal;

static void choose(void)
{
    mw_status status = mw_kernels_find(mw_environment("MEGAWEAVE_ISA"), &chosen);
    if (status != MW_OK)
        mw_failure_keep(&refusal, status);
}

mw_status mw_kernels_get(const mw_kernels **kernels)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    *kernels = chosen;
    return chosen ? MW_OK : mw_failure_raise(&refusal);
}

mw_status mw_instruction_set(const char **name)
{
    if (!name)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_instruction_set: name is null");
    const mw_kernels *kernels = NULL;
    MW_TRY(mw_kernels_get(&kernels));
    *name = kernels->name;
    return MW_OK;
}
