/* When room has gone unused for long enough to give it back. Time is counted in a workspace's
 * successful calls, so ranks that see the same demands decide alike. */
#ifndef MW_RUNTIME_DEMAND_H
#define MW_RUNTIME_DEMAND_H

#include <stdbool.h>
#include <stdint.h>

#include "base/sizes.h"

enum {
    /* Calls that room may go unused at first. */
    MW_FIRST_WAIT = 512,
    /* A call uses room if it needs more than one part in so many. */
    MW_USED_PART = 4,
    /* Less room than this is not worth watching. */
    MW_LITTLE_BYTES = 256 << 10,
    MW_LITTLE_ROWS = 64
};

/* What calls have needed of one buffer or capacity, in its own unit. All zero at first. */
typedef struct mw_demand {
    int64_t used_at;
    int64_t peak;     /* The most that a call has needed since. */
    int64_t most;     /* The most that any call has needed of this room. */
    uint64_t user;    /* The serial number of the first program that needed so much. */
    int64_t reserved; /* What the caller asked to have. */
} mw_demand;

/* How long such room is kept. If what went back is needed again, the wait becomes twice the time
 * between those two uses, so a loop of any period soon keeps what it needs. All zero at first. */
typedef struct mw_keeping {
    int64_t wait;
    int64_t returned, returned_used_at;
} mw_keeping;

static inline void mw_demand_note(mw_demand *demand, mw_keeping *keeping, int64_t needed,
                                  int64_t room, int64_t now, uint64_t user)
{
    if (keeping->returned && needed > keeping->returned / MW_USED_PART) {
        keeping->wait = mw_max(keeping->wait, 2 * (now - keeping->returned_used_at));
        keeping->returned = 0;
    }
    if (needed > demand->most) {
        demand->most = needed;
        demand->user = user;
    }
    bool uses = needed > room / MW_USED_PART;
    demand->used_at = uses ? now : demand->used_at;
    demand->peak = uses ? 0 : mw_max(demand->peak, needed);
}

/* The room that would do for recent calls, if `room` has long gone unused. Otherwise `room`. */
static inline int64_t mw_demand_room(const mw_demand *demand, const mw_keeping *keeping,
                                     int64_t room, int64_t now)
{
    if (now - demand->used_at <= mw_max(keeping->wait, MW_FIRST_WAIT))
        return room;
    /* Twice the peak leaves the rest in use, and spares a size that drifts from growing again. */
    int64_t enough = mw_max(2 * demand->peak, demand->reserved);
    return enough <= room / 2 ? enough : room;
}

/* Call it when `room` has been cut to what mw_demand_room gave. */
static inline void mw_demand_return(mw_demand *demand, mw_keeping *keeping, int64_t room,
                                    int64_t now)
{
    keeping->returned = room;
    keeping->returned_used_at = demand->used_at;
    *demand = (mw_demand){.used_at = now, .reserved = demand->reserved};
}

/* The room to keep now that `user` is gone. It changes nothing that ranks must agree on. */
static inline int64_t mw_demand_without(mw_demand *demand, int64_t room, uint64_t user)
{
    if (demand->user != user)
        return room;
    demand->most = 0;
    return mw_max(demand->peak, demand->reserved);
}

#endif
