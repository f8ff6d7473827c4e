#include "trap.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "support/check.h"

static struct {
    void *pages;
    size_t bytes;
    void (*_Atomic sprung)(void);
} trap;

static void on_fault(int signal, siginfo_t *info, void *context)
{
    (void)signal;
    (void)context;
    if ((uintptr_t)info->si_addr - (uintptr_t)trap.pages >= trap.bytes)
        abort();
    /* Any later thread faults again and again until the first is done. */
    void (*sprung)(void) = atomic_exchange(&trap.sprung, NULL);
    if (sprung) {
        sprung();
        mprotect(trap.pages, trap.bytes, PROT_READ | PROT_WRITE);
    }
}

void trap_set(void *pages, int64_t bytes, void (*sprung)(void))
{
    trap.pages = pages;
    trap.bytes = (size_t)bytes;
    trap.sprung = sprung;
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    assert_int_equal(sigaction(SIGSEGV, &action, NULL), 0);
    assert_int_equal(mprotect(pages, trap.bytes, PROT_NONE), 0);
}
