/* Whether a group can be used, how it breaks, and the one loop in which its calls wait. */
#include <stdio.h>
#include <string.h>

#include "shmem/group.h"

mw_status mw_group_check_open(const mw_shmem *group)
{
    if (!group)
        return mw_fail(MW_ERROR_ARGUMENT, "the group is null");
    if (group->phase != MW_PHASE_OPEN)
        return mw_fail(MW_ERROR_STATE, "the group is closed");
    if (group->epoch != mw_process_epoch)
        return mw_fail(MW_ERROR_STATE,
                       "the group belongs to the process that forked this one; open another");
    return MW_OK;
}

const mw_failure *mw_group_verdict(const mw_shmem *group)
{
    int by = group->control->broken_by;
    return by ? &group->peers[by - 1].control->verdict : NULL;
}

mw_status mw_group_complain(const mw_shmem *group)
{
    MW_TRY(mw_group_check_open(group));
    const mw_failure *verdict = mw_group_verdict(group);
    if (!verdict)
        return MW_OK;
    return mw_fail(verdict->status, "the group is broken: %.*s", MW_MESSAGE_BYTES - 1,
                   verdict->message);
}

void mw_group_adopt_verdict(mw_shmem *group, const mw_failure *verdict)
{
    mw_control *control = group->control;
    pthread_mutex_lock(&group->verdict_lock);
    if (!control->broken_by) {
        control->verdict = *verdict;
        int unbroken = 0;
        atomic_compare_exchange_strong(&control->broken_by, &unbroken, group->rank + 1);
    }
    pthread_mutex_unlock(&group->verdict_lock);
    mw_eventcount_notify(&control->eventcount);
}

void mw_group_spread_verdict(mw_shmem *group)
{
    for (int rank = 0; rank < group->ranks && group->control->broken_by; rank++)
        group->peers[rank].transport->tell(group, rank);
}

void mw_group_break(mw_shmem *group, const char *reason)
{
    if (!group || group->phase != MW_PHASE_OPEN || group->epoch != mw_process_epoch ||
        group->control->broken_by)
        return;
    mw_failure verdict = {.status = MW_ERROR_PEER};
    snprintf(verdict.message, sizeof verdict.message, "rank %d gave up: %s", group->rank,
             reason ? reason : "no reason given");
    mw_group_adopt_verdict(group, &verdict);
    mw_group_spread_verdict(group);
}

static mw_presence presence_of(mw_shmem *group, int rank)
{
    return group->peers[rank].transport->presence(group, rank);
}

static const char *fate(mw_presence presence)
{
    static const char *const fates[] = {"is present", "closed the group", "exited", "died",
                                        "died or cannot be reached"};
    return fates[presence];
}

mw_status mw_group_check_rank(mw_shmem *group, int rank)
{
    MW_TRY(mw_group_check(group));
    mw_presence presence = presence_of(group, rank);
    if (presence == MW_PRESENT)
        return MW_OK;
    /* A rank that leaves a broken group says why first. */
    MW_TRY(mw_group_check(group));
    /* One that has died is the likelier cause of another's leaving. */
    for (int other = 0; other < group->ranks && presence < MW_DIED; other++) {
        mw_presence its = presence_of(group, other);
        if (its >= MW_DIED)
            return mw_fail(MW_ERROR_PEER, "rank %d %s, and rank %d %s", other, fate(its), rank,
                           fate(presence));
    }
    return mw_fail(MW_ERROR_PEER, "rank %d %s", rank, fate(presence));
}

static mw_status check_awaited_ranks(mw_shmem *group, const mw_awaited *awaited)
{
    int departed = 0;
    for (int rank = 0; rank < group->ranks; rank++) {
        if (rank == group->rank || (awaited->needs && !awaited->needs(awaited->context, rank)))
            continue;
        mw_presence presence = presence_of(group, rank);
        if (presence == MW_PRESENT)
            continue;
        /* What it sent before it left may have arrived since the last look. */
        if (awaited->needs ? awaited->needs(awaited->context, rank)
                           : presence >= MW_DIED || ++departed == group->ranks - 1)
            return mw_group_check_rank(group, rank);
    }
    return MW_OK;
}

static bool is_any(void *context, int rank)
{
    (void)context;
    (void)rank;
    return true;
}

static mw_needs_rank *needs_of(const mw_awaited *awaited)
{
    return awaited->needs ? awaited->needs : is_any;
}

static mw_status give_up(mw_shmem *group, const mw_awaited *awaited, mw_status status)
{
    char what[256];
    awaited->describe(awaited->context, what, sizeof what);
    mw_rank_list missing = {0};
    for (int rank = 0; rank < group->ranks && awaited->needs; rank++)
        if (awaited->needs(awaited->context, rank))
            mw_rank_list_add(&missing, rank);
    const char *whom = awaited->needs ? mw_rank_list_text(&missing) : "any rank";
    if (status == MW_ERROR_TIMEOUT)
        mw_fail(status, "waited %g s for %s %s", group->timeout, whom, what);
    else if (status == MW_ERROR_CANCELLED)
        mw_fail(status, "cancelled while waiting for %s %s", whom, what);
    else if (!group->control->broken_by)
        mw_fail(status, "%s (seen %s)", mw_last_error(), what);
    if (status == MW_ERROR_TIMEOUT)
        mw_group_blame(group, needs_of(awaited), awaited->context, MW_ANY_RANK);
    mw_group_break(group, mw_last_error());
    return status;
}

mw_status mw_group_await(mw_shmem *group, const mw_awaited *awaited)
{
    mw_status status = MW_OK;
    mw_waiter waiter = mw_waiter_begin(&group->control->eventcount);
    while (status == MW_OK && !awaited->done(awaited->context)) {
        status = mw_group_check(group);
        if (status != MW_OK || !mw_waiter_pause(&waiter))
            continue;
        mw_group_show_wait(group, needs_of(awaited), awaited->context);
        if (group->cancel.poll && group->cancel.poll(group->cancel.context))
            status = MW_ERROR_CANCELLED;
        else
            status = check_awaited_ranks(group, awaited);
        if (status == MW_OK && (double)(waiter.ticked - waiter.began) * 1e-9 >= group->timeout)
            status = MW_ERROR_TIMEOUT;
    }
    mw_waiter_end(&waiter);
    if (status == MW_OK || (status != MW_ERROR_CANCELLED && awaited->done(awaited->context)))
        return MW_OK;
    return give_up(group, awaited, status);
}

mw_eventcount *mw_group_eventcount(mw_shmem *group)
{
    return &group->control->eventcount;
}

double mw_group_timeout(const mw_shmem *group)
{
    return group->timeout;
}
