/* Included ahead of the runtime's own sources, so that they run on the simulated cores: each atomic
 * access, wait and thread goes through cores.c. Outside a simulation they do what they always do.
 */
#ifndef BENCH_REPLAY_HOOKS_H
#define BENCH_REPLAY_HOOKS_H

#include <pthread.h>
#include <stdatomic.h>

#define mw_eventcount_wake replay_wake
#define mw_waiter_pause replay_pause
#define mw_launch_execute replay_execute
#define pthread_create replay_create
#define pthread_join replay_join
#define pthread_self replay_self
#define pthread_setname_np(thread, name) (void)0

#include "replay/threads.h"

#define REPLAY_AT(address, access) (replay_touch((const void *)(address), REPLAY_##access), address)

/* What stdatomic.h expands to. A macro does not expand within itself, so each ends as the builtin.
 * NOLINTBEGIN(bugprone-reserved-identifier) */
#ifdef __clang__
#define __c11_atomic_load(p, ...) __c11_atomic_load(REPLAY_AT(p, LOAD), __VA_ARGS__)
#define __c11_atomic_store(p, ...) __c11_atomic_store(REPLAY_AT(p, STORE), __VA_ARGS__)
#define __c11_atomic_exchange(p, ...) __c11_atomic_exchange(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __c11_atomic_fetch_add(p, ...) __c11_atomic_fetch_add(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __c11_atomic_fetch_sub(p, ...) __c11_atomic_fetch_sub(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __c11_atomic_fetch_and(p, ...) __c11_atomic_fetch_and(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __c11_atomic_fetch_or(p, ...) __c11_atomic_fetch_or(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __c11_atomic_compare_exchange_weak(p, ...)                                                 \
    __c11_atomic_compare_exchange_weak(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __c11_atomic_compare_exchange_strong(p, ...)                                               \
    __c11_atomic_compare_exchange_strong(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#endif
#define __atomic_load(p, ...) __atomic_load(REPLAY_AT(p, LOAD), __VA_ARGS__)
#define __atomic_load_n(p, ...) __atomic_load_n(REPLAY_AT(p, LOAD), __VA_ARGS__)
#define __atomic_store(p, ...) __atomic_store(REPLAY_AT(p, STORE), __VA_ARGS__)
#define __atomic_store_n(p, ...) __atomic_store_n(REPLAY_AT(p, STORE), __VA_ARGS__)
#define __atomic_exchange(p, ...) __atomic_exchange(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __atomic_fetch_add(p, ...) __atomic_fetch_add(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __atomic_fetch_sub(p, ...) __atomic_fetch_sub(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __atomic_fetch_and(p, ...) __atomic_fetch_and(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __atomic_fetch_or(p, ...) __atomic_fetch_or(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __atomic_compare_exchange(p, ...)                                                          \
    __atomic_compare_exchange(REPLAY_AT(p, UPDATE), __VA_ARGS__)
#define __atomic_compare_exchange_n(p, ...)                                                        \
    __atomic_compare_exchange_n(REPLAY_AT(p, UPDATE), __VA_ARGS__)
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
