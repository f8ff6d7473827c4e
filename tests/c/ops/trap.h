/* Sees or holds up a launch from outside, by the memory that it touches. */
#ifndef TESTS_OPS_TRAP_H
#define TESTS_OPS_TRAP_H

#include <stdint.h>

/* The first thread to touch these whole pages calls `sprung`, from a signal handler, and then goes
 * on as if nothing had happened. A process has one trap at a time. */
void trap_set(void *pages, int64_t bytes, void (*sprung)(void));

#endif
