#include "runtime/hook.h"

#include "base/clock.h"

_Atomic(const mw_hook *) mw_hook_installed;

mw_record *mw_probe_record(const mw_worker *worker, mw_record_kind kind)
{
    mw_slots *slots = &worker->launch->probe->slots[worker->index];
    if (slots->count == slots->room) {
        slots->dropped++;
        return NULL;
    }
    mw_record *record = &slots->records[slots->count++];
    *record = (mw_record){.kind = kind,
                          .worker = worker->index,
                          .run = worker->stage->first_run + (int32_t)worker->task.group,
                          .tile = worker->task.tile};
    return record;
}

void mw_probe_put(const mw_worker *worker, int64_t began, mw_transfer transfer)
{
    mw_record *record = mw_probe_record(worker, MW_RECORD_PUT);
    if (!record)
        return;
    record->began = began;
    record->ended = mw_now();
    record->transfer = transfer;
}
