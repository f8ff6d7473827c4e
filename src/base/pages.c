#include "base/pages.h"

#include <inttypes.h>
#include <stddef.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/machine.h"
#include "base/sizes.h"

enum {
    /* Smaller buffers are not worth reading the kernel's figures for. */
    CHECKED_FROM = 4 << 20
};

mw_status mw_memory_check(int64_t bytes, const char *what)
{
    if (bytes == MW_TOO_LARGE)
        return mw_fail(MW_ERROR_MEMORY, "the size of %s overflows 64 bits", what);
    int64_t available = bytes < CHECKED_FROM ? bytes : mw_machine_free_bytes();
    if (bytes > available)
        return mw_fail(MW_ERROR_MEMORY,
                       "out of memory: %" PRId64 " bytes are needed for %s, and %" PRId64
                       " are available",
                       bytes, what, available);
    return MW_OK;
}

mw_status mw_pages_reserve(mw_pages *pages, int64_t bytes, const char *what)
{
    if (bytes <= pages->bytes)
        return MW_OK;
    mw_pages_release(pages);
    MW_TRY(mw_memory_check(bytes, what));
    int64_t page = sysconf(_SC_PAGESIZE);
    bytes = mw_round_up(bytes, page);
    int64_t slack = bytes >= MW_HUGE_PAGE ? MW_HUGE_PAGE : 0;
    char *mapped = mmap(NULL, (size_t)mw_plus(bytes, slack), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return mw_fail(MW_ERROR_MEMORY, "out of memory: cannot map %" PRId64 " bytes for %s: %m",
                       bytes, what);
    if (slack) {
        int64_t head = (int64_t)(-(uintptr_t)mapped % MW_HUGE_PAGE);
        if (head)
            munmap(mapped, (size_t)head);
        mapped += head;
        munmap(mapped + bytes, (size_t)(slack - head));
        madvise(mapped, (size_t)bytes, MADV_HUGEPAGE);
    }
    *pages = (mw_pages){.data = mapped, .bytes = bytes};
    return MW_OK;
}

void mw_pages_expect(const mw_pages *pages, int64_t bytes)
{
    /* One small page there is enough, and leaves huge ones for what comes after. */
    int64_t end = bytes - bytes % sysconf(_SC_PAGESIZE);
    if (end < pages->bytes)
        madvise((char *)pages->data + end, 1, MADV_NOHUGEPAGE);
}

void mw_pages_cut(mw_pages *pages, int64_t bytes)
{
    bytes = mw_round_up(bytes, sysconf(_SC_PAGESIZE));
    if (!bytes)
        mw_pages_release(pages);
    else if (bytes < pages->bytes &&
             munmap((char *)pages->data + bytes, (size_t)(pages->bytes - bytes)) == 0)
        pages->bytes = bytes;
}

void mw_pages_release(mw_pages *pages)
{
    if (pages->data)
        munmap(pages->data, (size_t)pages->bytes);
    *pages = (mw_pages){0};
}
