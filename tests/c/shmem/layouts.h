/* Runs a test's ranks over each transport, and over a mix of them. */
#ifndef TESTS_SHMEM_LAYOUTS_H
#define TESTS_SHMEM_LAYOUTS_H

#include "support/check.h"
#include "support/ranks.h"

typedef enum layout {
    LAYOUT_LOCAL,
    LAYOUT_UCX,   /* Over loopback. */
    LAYOUT_MIXED, /* The last rank is reached over UCX, and the others share memory. */
    /* Even ranks are in one new network namespace, at FIRST_HOST, and odd ranks in another. */
    LAYOUT_HOSTS,
    LAYOUT_BRIDGED, /* The same, with each host's address on a bridge. */
    LAYOUTS
} layout;

#define FIRST_HOST "10.77.0.1"

extern layout all_layouts[LAYOUTS];

/* A cmocka test whose state points to a layout, once for each. */
#define ON_LAYOUT(test, which, suffix)                                                             \
    {                                                                                              \
        .name = #test suffix, .test_func = (test), .initial_state = &all_layouts[which]            \
    }
#define ON_TRANSPORTS(test)                                                                        \
    ON_LAYOUT(test, LAYOUT_LOCAL, ", local"), ON_LAYOUT(test, LAYOUT_UCX, ", ucx")
#define ON_HOSTS(test) ON_LAYOUT(test, LAYOUT_HOSTS, ", two hosts")
#define ON_LAYOUTS(test)                                                                           \
    ON_TRANSPORTS(test), ON_LAYOUT(test, LAYOUT_MIXED, ", mixed"), ON_HOSTS(test)

/* Skips the test if this machine cannot have the layout in `state`. */
void layout_require(void **state);

/* ranks_run on that layout. */
void layout_run(void **state, test_ranks plan, void (*body)(test_rank *self));

/* Defines a test that is just a body for some ranks. */
#define RANKS_TEST(name, ...)                                                                      \
    static void name##_body(test_rank *self);                                                      \
    static void name(void **state)                                                                 \
    {                                                                                              \
        layout_run(state, (test_ranks){__VA_ARGS__}, name##_body);                                 \
    }                                                                                              \
    static void name##_body(test_rank *self)

layout layout_of_test(void);

/* Takes this host's end of the link between the two hosts down. */
void layout_cut_link(void);

void *allocate_block(const test_rank *self, size_t bytes);

/* The process's open descriptors, and its mappings of memory files. */
int count_descriptors(void);
int count_heap_mappings(void);

#endif
