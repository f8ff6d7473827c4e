/* How many ranks there can be, sets of them, and naming several in a message: "rank 2", or "rank 2,
 * rank 5 and 7 more". */
#ifndef MW_SHMEM_RANKS_H
#define MW_SHMEM_RANKS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum {
    /* In a group. The mailbox grows with the square of this. */
    MW_MAX_RANKS = 4096,
    MW_NAMED_RANKS = 8
};

typedef struct mw_rank_set {
    uint64_t words[MW_MAX_RANKS / 64];
} mw_rank_set;

static inline void mw_rank_set_add(mw_rank_set *set, int rank)
{
    set->words[rank / 64] |= (uint64_t)1 << rank % 64;
}

static inline bool mw_rank_set_has(const mw_rank_set *set, int rank)
{
    return set->words[rank / 64] >> rank % 64 & 1;
}

/* All zero when empty. */
typedef struct mw_rank_list {
    int count;
    size_t length;
    char text[20 * (MW_NAMED_RANKS + 1)];
} mw_rank_list;

static inline void mw_rank_list_add(mw_rank_list *list, int rank)
{
    char *end = list->text + list->length;
    size_t room = sizeof list->text - list->length;
    if (++list->count > MW_NAMED_RANKS)
        snprintf(end, room, " and %d more", list->count - MW_NAMED_RANKS);
    else
        list->length += (size_t)snprintf(end, room, "%srank %d", list->length ? ", " : "", rank);
}

static inline const char *mw_rank_list_text(const mw_rank_list *list)
{
    return list->count ? list->text : "no rank";
}

#endif
