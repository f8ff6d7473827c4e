/* libshmem.so, called as host code for CANN SHMEM calls it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "shmem/cann/cann.h"
#include "shmem/layouts.h"

cann_set_tls aclshmemx_set_conf_store_tls, shmem_set_conf_store_tls;
cann_get_id aclshmemx_get_uniqueid;
cann_attributes_from_id aclshmemx_set_attr_uniqueid_args;
cann_init aclshmemx_init_attr;
cann_legacy_get_id shmem_get_uniqueid;
cann_legacy_default_attributes shmem_set_attr;
cann_legacy_init shmem_set_attr_uniqueid_args;
cann_malloc aclshmem_malloc, shmem_malloc;
cann_free aclshmem_free, shmem_free;
cann_ptr aclshmem_ptr, shmem_ptr;
cann_finalize aclshmem_finalize, shmem_finalize;

enum {
    HEAP = 1 << 20
};

static struct {
    cann_id current;
    cann_legacy_id legacy;
} * ids;

static void use_heap(const test_rank *self, cann_malloc allocate, cann_ptr ptr, cann_free release)
{
    for (int round = 0; round < 3; round++) {
        int *own = allocate(HEAP);
        assert_non_null(own);
        for (int rank = 0; rank < self->ranks; rank++)
            ((int *)ptr(own, rank))[self->rank] = 10 * rank + self->rank;
        ranks_meet(self);
        for (int rank = 0; rank < self->ranks; rank++)
            assert_int_equal(own[rank], 10 * self->rank + rank);
        release(own);
    }
}

RANKS_TEST(the_current_generation_works_with_either_flag, .ranks = 3, .no_group = true)
{
    setenv("MEGAWEAVE_SHMEM_LIBRARY", "/nowhere/libshmem.so", 1);
    for (int flags = 1; flags <= 8; flags += 7) {
        assert_int_equal(aclshmemx_set_conf_store_tls(false, NULL, 0), 0);
        if (self->rank == 0)
            assert_int_equal(aclshmemx_get_uniqueid(&ids->current), 0);
        ranks_meet(self);
        cann_id id = ids->current;
        assert_int_equal(id.version, 0x10088);
        /* Exactly as long as the shortest version, so that ASan sees a step beyond it. */
        cann_attributes *attributes = calloc(1, 112);
        assert_int_equal(aclshmemx_set_attr_uniqueid_args(self->rank, 3, HEAP, &id, attributes), 0);
        memset(attributes->ip_port, 0xAB, sizeof attributes->ip_port);
        assert_int_equal(aclshmemx_init_attr(flags, attributes), 0);
        assert_int_equal(aclshmemx_init_attr(flags, attributes), -4);
        free(attributes);
        use_heap(self, aclshmem_malloc, aclshmem_ptr, aclshmem_free);
        assert_null(aclshmem_malloc(HEAP + 1));
        assert_int_equal(aclshmem_finalize(), 0);
    }
}

RANKS_TEST(the_legacy_generation_works, .ranks = 2, .no_group = true)
{
    assert_int_equal(shmem_set_conf_store_tls(false, NULL, 0), 0);
    if (self->rank == 0)
        assert_int_equal(shmem_get_uniqueid(&ids->legacy), 0);
    ranks_meet(self);
    assert_int_equal(ids->legacy.version, 0x10040);
    cann_legacy_attributes *attributes = NULL;
    assert_int_equal(shmem_set_attr(self->rank, 2, HEAP, NULL, &attributes), 0);
    assert_int_equal(shmem_set_attr_uniqueid_args(self->rank, 2, &ids->legacy, attributes), 0);
    use_heap(self, shmem_malloc, shmem_ptr, shmem_free);
    assert_int_equal(shmem_finalize(), 0);
}

static cann_attributes at_an_address(const test_rank *self, cann_id *id)
{
    cann_attributes attributes = {self->rank, 2, .heap_bytes = HEAP, .id = id};
    snprintf(attributes.ip_port, sizeof attributes.ip_port, "tcp://127.0.0.1:%d",
             1 + getppid() % 65535);
    return attributes;
}

RANKS_TEST(an_address_comes_before_any_id, .ranks = 2, .no_group = true)
{
    cann_id blank = {0};
    cann_id placeholder = {CANN_ID_VERSION, self->rank, 2};
    cann_id own;
    assert_int_equal(aclshmemx_get_uniqueid(&own), 0);
    void *const given[] = {NULL, &blank, &placeholder, &own};
    for (size_t i = 0; i < COUNT_OF(given); i++) {
        cann_attributes attributes = at_an_address(self, given[i]);
        assert_int_equal(aclshmemx_init_attr(1, &attributes), 0);
        use_heap(self, aclshmem_malloc, aclshmem_ptr, aclshmem_free);
        assert_int_equal(aclshmem_finalize(), 0);
    }
    cann_attributes attributes = at_an_address(self, &placeholder);
    assert_int_equal(aclshmemx_init_attr(8, &attributes), -2);
}

RANKS_TEST(an_empty_block_is_null_and_takes_no_room, .ranks = 2, .no_group = true)
{
    cann_attributes attributes = at_an_address(self, NULL);
    assert_int_equal(aclshmemx_init_attr(1, &attributes), 0);
    assert_null(aclshmem_malloc(0));
    use_heap(self, aclshmem_malloc, aclshmem_ptr, aclshmem_free);
    assert_int_equal(aclshmem_finalize(), 0);
}

RANKS_TEST(the_callers_timeouts_hold, .ranks = 2, .no_group = true)
{
    cann_id id = {0};
    cann_attributes attributes = at_an_address(self, NULL);
    const cann_options options = {.init_timeout = 3000, .control_timeout = 1};
    attributes.options = options;
    assert_int_equal(aclshmemx_set_attr_uniqueid_args(self->rank, 2, HEAP, &id, &attributes), 0);
    assert_memory_equal(&attributes.options, &options, sizeof options);
    assert_int_equal(aclshmemx_init_attr(1, &attributes), 0);
    /* Under any other timeout, this would outlast the test. */
    if (self->rank == 0)
        assert_null(aclshmem_malloc(8));
    ranks_meet(self);
    aclshmem_finalize();
}

RANKS_TEST(failures_have_their_results, .ranks = 1, .no_group = true)
{
    cann_id id;
    cann_attributes attributes = {0};
    assert_int_equal(aclshmem_finalize(), 0);
    assert_null(aclshmem_malloc(8));
    assert_null(aclshmem_ptr(self, 0));
    assert_int_equal(aclshmemx_get_uniqueid(NULL), -1);
    assert_int_equal(aclshmemx_get_uniqueid(&id), 0);
    assert_int_equal(aclshmemx_set_attr_uniqueid_args(2, 2, HEAP, &id, &attributes), -2);
    assert_int_equal(aclshmemx_set_attr_uniqueid_args(0, 2, HEAP, &id, &attributes), 0);
    assert_int_equal(aclshmemx_init_attr(2, &attributes), -1);
    assert_int_equal(aclshmemx_set_conf_store_tls(true, "keys", 4), -2);
    assert_int_equal(aclshmemx_init_attr(8, &attributes), -2);
    assert_int_equal(aclshmemx_set_conf_store_tls(false, NULL, 0), 0);
    attributes.options.init_timeout = 1;
    assert_int_equal(aclshmemx_init_attr(8, &attributes), -7);
    id.version = 0x10040;
    assert_int_equal(aclshmemx_init_attr(8, &attributes), -2);
}

static void the_two_libraries_keep_their_names_apart(void **state)
{
    (void)state;
    void *ours = dlopen(MEGAWEAVE_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    void *compat = dlopen("libshmem.so", RTLD_NOW | RTLD_NOLOAD);
    assert_true(ours && dlsym(ours, "mw_shmem_open") && !dlsym(ours, "shmem_malloc"));
    assert_true(compat && dlsym(compat, "shmem_malloc") && !dlsym(compat, "mw_shmem_open"));
}

int main(void)
{
    ids = shared_allocate(sizeof *ids);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_current_generation_works_with_either_flag),
        cmocka_unit_test(the_legacy_generation_works),
        cmocka_unit_test(an_address_comes_before_any_id),
        cmocka_unit_test(an_empty_block_is_null_and_takes_no_room),
        cmocka_unit_test(the_callers_timeouts_hold),
        cmocka_unit_test(failures_have_their_results),
        cmocka_unit_test(the_two_libraries_keep_their_names_apart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
