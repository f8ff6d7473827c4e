/* Which instruction set runs. This file is compiled for the architecture's baseline. */
#include <pthread.h>
#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "kernels/sets.h"
#include "megaweave/version.h"

#ifdef __x86_64__
#include <cpuid.h>

enum {
    STATE_AVX = 0x06,
    STATE_AVX512 = 0xe6
};

/* Whether the CPU has AVX with FMA and F16C and these features of leaf 7, and the operating system
 * saves these registers. */
static bool x86_has(unsigned features, unsigned state)
{
    const unsigned basic = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned a = 0;
    unsigned b = 0;
    unsigned c = 0;
    unsigned d = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic)
        return false;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & features) != features)
        return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & state) == state;
}
#endif

mw_status mw_kernels_find(const char *name, const mw_kernels **kernels)
{
    /* Best first. A set that cannot run here has no table. */
    struct {
        const char *name;
        const mw_kernels *table;
    } sets[] = {{"avx512", NULL}, {"avx2", NULL}, {"neon", NULL}, {"generic", &mw_kernels_generic}};
#if defined(__x86_64__)
    sets[0].table = x86_has(bit_AVX2 | bit_AVX512F, STATE_AVX512) ? &mw_kernels_avx512 : NULL;
    sets[1].table = x86_has(bit_AVX2, STATE_AVX) ? &mw_kernels_avx2 : NULL;
#elif defined(__aarch64__)
    sets[2].table = &mw_kernels_neon;
#endif
    for (size_t i = 0; i < sizeof sets / sizeof *sets; i++) {
        if (name ? strcmp(name, sets[i].name) != 0 : !sets[i].table)
            continue;
        if (!sets[i].table)
            return mw_fail(MW_ERROR_UNSUPPORTED, "MEGAWEAVE_ISA is \"%s\", which this CPU lacks",
                           name);
        *kernels = sets[i].table;
        return MW_OK;
    }
    return mw_fail(MW_ERROR_ARGUMENT,
                   "MEGAWEAVE_ISA is \"%s\"; it must be generic, avx2, avx512 or neon", name);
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
