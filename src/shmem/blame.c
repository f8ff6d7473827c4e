/* Who is at fault when a wait runs out. The awaited rank may itself be waiting for another. */
#include <string.h>

#include "base/clock.h"
#include "shmem/transport/remote.h"

/* How long a shown wait counts: many ticks on a busy host, but less than the timeout, within which
 * a rank that has stopped must be seen as such. */
static int64_t lapse_ns(const mw_shmem *group)
{
    return (int64_t)(group->timeout < 2 ? group->timeout * 0.5e9 : 1e9);
}

typedef struct wait {
    mw_shmem *group;
    mw_rank_set awaited;
} wait;

static wait wait_of(mw_shmem *group, mw_needs_rank *needs, void *context)
{
    wait w = {.group = group};
    for (int rank = 0; rank < group->ranks; rank++)
        if (rank != group->rank && needs(context, rank))
            mw_rank_set_add(&w.awaited, rank);
    return w;
}

static void show(void *context)
{
    const wait *w = context;
    for (int word = 0; word * 64 < w->group->ranks; word++)
        w->group->control->awaited[word] = w->awaited.words[word];
    w->group->control->waited_at = mw_now();
}

void mw_group_show_wait(mw_shmem *group, mw_needs_rank *needs, void *context)
{
    wait w = wait_of(group, needs, context);
    show(&w);
}

void mw_group_read_wait(const mw_shmem *group, int rank, mw_rank_set *awaited)
{
    const mw_control *control = group->peers[rank].control;
    bool is_waiting = mw_now() - control->waited_at < lapse_ns(group);
    *awaited = (mw_rank_set){0};
    for (int word = 0; is_waiting && word * 64 < group->ranks; word++)
        awaited->words[word] = control->awaited[word];
}

/* Adds whom `rank` waits for to `reached`, and returns whether there is anybody. */
static bool follow(mw_shmem *group, int rank, mw_rank_set *reached)
{
    mw_rank_set awaited;
    if (mw_is_remote(group, rank))
        mw_remote_read_answer(group, rank, &awaited);
    else
        mw_group_read_wait(group, rank, &awaited);
    uint64_t any = 0;
    for (int word = 0; word * 64 < group->ranks; word++) {
        reached->words[word] |= awaited.words[word];
        any |= awaited.words[word];
    }
    return any;
}

static mw_rank_set find_stuck(mw_shmem *group, mw_rank_set reached)
{
    mw_rank_set stuck = {0};
    mw_rank_set followed = {0};
    mw_rank_set_add(&followed, group->rank);
    for (int rank = 0; rank < group->ranks; rank++) {
        if (!mw_rank_set_has(&reached, rank) || mw_rank_set_has(&followed, rank))
            continue;
        mw_rank_set_add(&followed, rank);
        if (follow(group, rank, &reached))
            rank = -1;
        else if (group->peers[rank].transport->presence(group, rank) == MW_PRESENT)
            mw_rank_set_add(&stuck, rank);
    }
    return stuck;
}

mw_status mw_group_blame(mw_shmem *group, mw_needs_rank *needs, void *context, int named)
{
    mw_failure own;
    mw_failure_keep(&own, MW_ERROR_TIMEOUT);
    wait w = wait_of(group, needs, context);
    if (group->remote)
        mw_remote_survey(group, show, &w);
    mw_rank_set stuck = find_stuck(group, w.awaited);
    mw_rank_list list = {0};
    bool is_named = true;
    for (int rank = 0; rank < group->ranks; rank++) {
        bool has = mw_rank_set_has(&stuck, rank);
        if (has)
            mw_rank_list_add(&list, rank);
        is_named &=
            has == (named == MW_ANY_RANK ? mw_rank_set_has(&w.awaited, rank) : rank == named);
    }
    if (list.count && !is_named)
        return mw_fail(own.status, "held up by %s: %s", mw_rank_list_text(&list), own.message);
    /* A rank that has given up meanwhile shows no wait any longer, but has said why. */
    const mw_failure *verdict = mw_group_verdict(group);
    if (verdict && !list.count)
        return mw_fail(own.status, "%s; %s", own.message, verdict->message);
    return mw_failure_raise(&own);
}
