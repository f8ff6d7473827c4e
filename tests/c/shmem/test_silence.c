/* Whom the ranks name when time runs out while their group forms. It does so for all at about the
 * same moment, so the first rank that is missed need not be the silent one. */
#include <string.h>

#include "base/error.h"
#include "shmem/bootstrap/bootstrap.h"
#include "shmem/layouts.h"

#define TIMEOUT 0.05
/* Long enough for the others' time to run out. */
#define DELAY 0.2

static mw_shmem_id *shared_id;

/* All have come, and the next wait is brief. */
static mw_bootstrap meet(const test_rank *self)
{
    if (self->rank == 0)
        assert_ok(mw_shmem_id_create(shared_id));
    ranks_meet(self);
    mw_endpoint endpoint;
    assert_ok(mw_id_read(shared_id, &endpoint));
    mw_bootstrap bootstrap = {self->rank, self->ranks,
                              .deadline = mw_deadline_begin(60, (mw_cancel){0})};
    assert_ok(mw_bootstrap_open(&bootstrap, &endpoint));
    ranks_meet(self);
    bootstrap.deadline = mw_deadline_begin(TIMEOUT, (mw_cancel){0});
    return bootstrap;
}

static void part(const test_rank *self, mw_bootstrap *bootstrap)
{
    ranks_meet(self);
    mw_bootstrap_close(bootstrap);
}

static mw_status gather(mw_bootstrap *bootstrap, mw_status status)
{
    return mw_bootstrap_gather(bootstrap, status, NULL, 0, NULL);
}

/* As a rank does that has been in a wait of its own. */
static mw_status gather_late(mw_bootstrap *bootstrap, mw_status status, const char *cause)
{
    sleep_seconds(DELAY);
    return gather(bootstrap, status == MW_OK ? MW_OK : mw_fail(status, "%s", cause));
}

RANKS_TEST(a_message_that_has_begun_is_read_to_its_end, .ranks = 2, .no_group = true)
{
    static const char cause[] = "rank 2 did not join";
    mw_bootstrap bootstrap = meet(self);
    if (self->rank == 0) {
        uint32_t header[] = {MW_ERROR_TIMEOUT, strlen(cause)};
        assert_int_equal(send(bootstrap.sockets[1], header, sizeof header, 0), sizeof header);
        sleep_seconds(DELAY);
        assert_int_equal(send(bootstrap.sockets[1], cause, strlen(cause), 0), strlen(cause));
    } else {
        assert_fails(gather(&bootstrap, MW_OK), MW_ERROR_TIMEOUT, cause);
    }
    part(self, &bootstrap);
}

RANKS_TEST(the_members_hear_why_the_hub_was_late, .ranks = 2, .no_group = true)
{
    static const mw_status causes[] = {MW_ERROR_TIMEOUT, MW_ERROR_PEER};
    for (size_t i = 0; i < COUNT_OF(causes); i++) {
        mw_bootstrap bootstrap = meet(self);
        assert_fails(self->rank == 0 ? gather_late(&bootstrap, causes[i], "waited for rank 2")
                                     : gather(&bootstrap, MW_OK),
                     causes[i], "waited for rank 2");
        part(self, &bootstrap);
    }
}

RANKS_TEST(a_member_that_waits_for_another_is_not_blamed, .ranks = 4, .no_group = true)
{
    mw_bootstrap bootstrap = meet(self);
    if (self->rank != 2)
        assert_fails(self->rank == 1
                         ? gather_late(&bootstrap, MW_ERROR_TIMEOUT, "waited for rank 2")
                         : gather(&bootstrap, MW_OK),
                     MW_ERROR_TIMEOUT, "waited for rank 2");
    part(self, &bootstrap);
}

RANKS_TEST(a_silent_member_is_named_before_a_late_one, .ranks = 4, .no_group = true)
{
    mw_bootstrap bootstrap = meet(self);
    if (self->rank != 2)
        assert_fails(self->rank == 1 ? gather_late(&bootstrap, MW_OK, NULL)
                                     : gather(&bootstrap, MW_OK),
                     MW_ERROR_TIMEOUT, "rank 2 did not answer");
    part(self, &bootstrap);
}

RANKS_TEST(a_silent_hub_is_named_before_those_that_it_holds_up, .ranks = 3, .no_group = true)
{
    mw_bootstrap bootstrap = meet(self);
    if (self->rank != 0)
        assert_fails(self->rank == 1
                         ? gather_late(&bootstrap, MW_ERROR_TIMEOUT, "waited for rank 2")
                         : gather(&bootstrap, MW_OK),
                     MW_ERROR_TIMEOUT, "rank 0 did not answer");
    part(self, &bootstrap);
}

static int stand_still(void *context)
{
    (void)context;
    sleep_seconds(1.2);
    return 0;
}

RANKS_TEST(a_hub_that_stood_still_says_so, .ranks = 1, .no_group = true)
{
    assert_ok(mw_shmem_id_create(shared_id));
    mw_shmem_options options = {.size = sizeof options, .timeout = 1, .cancel = {stand_still}};
    assert_fails(mw_shmem_open(shared_id, 0, 2, &options, &self->group), MW_ERROR_TIMEOUT,
                 "rank 1 did not join", "rank 0, which admits them, stood still");
}

int main(void)
{
    shared_id = shared_allocate(sizeof *shared_id);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_that_has_begun_is_read_to_its_end),
        cmocka_unit_test(the_members_hear_why_the_hub_was_late),
        cmocka_unit_test(a_member_that_waits_for_another_is_not_blamed),
        cmocka_unit_test(a_silent_member_is_named_before_a_late_one),
        cmocka_unit_test(a_silent_hub_is_named_before_those_that_it_holds_up),
        cmocka_unit_test(a_hub_that_stood_still_says_so),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
