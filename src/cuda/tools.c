/* A launch with a probe. The tools and the task types' `region` and `flops` are the CPU's code, so
 * the host gives them copies of what they read: the tables, the counters and the records. */
#include <string.h>

#include "base/clock.h"
#include "cuda/device.h"
#include "runtime/hook.h"
#include "runtime/watch.h"

static int64_t table_bytes(const mw_image_tensor *tensor)
{
    return tensor->role == MW_ROLE_SCRATCH && tensor->dtype == MW_INT64
               ? tensor->rows * tensor->columns * 8
               : 0;
}

static int64_t state_bytes(const mw_image *image)
{
    return image->runs.count * (int64_t)sizeof(mw_run_state);
}

static int64_t signal_bytes(const mw_image *image)
{
    return image->ranks * image->signals * 8;
}

/* The runs' states come first, then the signals, and then the tables. */
int64_t mw_tools_bytes(const mw_sections *image)
{
    int64_t bytes = state_bytes(image->image) + signal_bytes(image->image);
    for (mw_tensor number = 1; number < image->image->tensors.count; number++)
        bytes += table_bytes(&image->tensors[number]);
    return mw_round_up(bytes + 1, MW_CACHE_LINE);
}

static void place_copies(mw_launch *launch)
{
    const mw_image *image = launch->image.image;
    mw_loaded *loaded = launch->program->loaded;
    char *at = memset(loaded->copies, 0, (size_t)mw_tools_bytes(&launch->image));
    /* The tools ask it only what was wanted of a signal, so those can stay zero. */
    launch->scheduler = (mw_scheduler){.image = launch->image,
                                       .views = loaded->tables,
                                       .rank = launch->workspace->rank,
                                       .ranks = launch->workspace->ranks,
                                       .runs = (mw_run_state *)at,
                                       .signals = (uint64_t *)(at + state_bytes(image)),
                                       .signal_stride = image->signals};
    at += state_bytes(image) + signal_bytes(image);
    for (mw_tensor number = 1; number < image->tensors.count; number++) {
        int64_t bytes = table_bytes(&launch->image.tensors[number]);
        loaded->tables[number] = launch->program->views[number];
        if (bytes && loaded->tables[number].data)
            loaded->tables[number].data = at;
        at += bytes;
    }
    launch->tables = loaded->tables;
}

static mw_status fetch(const mw_launch *launch, void *target, const void *source, int64_t bytes)
{
    return bytes ? mw_device_copy(launch->workspace->gpu, target, source, (size_t)bytes,
                                  cudaMemcpyDeviceToHost)
                 : MW_OK;
}

/* Does nothing for a tensor that is no table. */
static mw_status fetch_table(const mw_launch *launch, mw_tensor number)
{
    const void *source = launch->program->views[number].data;
    return fetch(launch, launch->tables[number].data, source,
                 source ? table_bytes(&launch->image.tensors[number]) : 0);
}

/* The workspace's `records` are laid out as the probe's memory is, from its slots on. */
static void *on_device(const mw_launch *launch, const void *part)
{
    return (char *)launch->workspace->records.data +
           ((const char *)part - (const char *)launch->probe->slots);
}

mw_status mw_tools_prepare(mw_launch *launch, mw_cuda_launch *parameter)
{
    const mw_device *device = launch->workspace->gpu;
    const mw_probe *probe = launch->probe;
    place_copies(launch);
    if (!mw_launch_is_profiled(launch)) {
        parameter->visits =
            memset(device->visits, 0, (size_t)launch->options.workers * sizeof *device->visits);
        return MW_OK;
    }
    parameter->slots = on_device(launch, probe->slots);
    parameter->scheduler.notes = on_device(launch, probe->notes);
    for (int i = 0; i < launch->options.workers; i++) {
        mw_slots slots = {.records = on_device(launch, probe->slots[i].records),
                          .room = probe->slots[i].room};
        MW_TRY(mw_device_copy(device, parameter->slots + i, &slots, sizeof slots,
                              cudaMemcpyHostToDevice));
    }
    return mw_device_clear(device, parameter->scheduler.notes,
                           (size_t)launch->image.image->runs.count * sizeof(mw_run_note));
}

/* The CPU's worker that stands for a block's. */
static mw_worker stand_in(mw_launch *launch, int index, int32_t run, int64_t tile, int64_t tiles)
{
    const mw_image_stage *stage = &launch->image.stages[launch->image.runs[run].stage];
    return (mw_worker){.task = {.views = launch->tables,
                                .params = launch->image.blob + stage->params,
                                .group = run - stage->first_run,
                                .tile = tile,
                                .tiles = tiles,
                                .workers = launch->options.workers,
                                .rank = launch->workspace->rank,
                                .ranks = launch->workspace->ranks},
                       .launch = launch,
                       .stage = stage,
                       .index = index};
}

/* Other blocks may be writing any table but those that the stage reads or is bounded by. */
static mw_status serve(mw_launch *launch, int index, const mw_cuda_visit *visit)
{
    mw_worker worker = stand_in(launch, index, visit->run, visit->tile, visit->tiles);
    const mw_image_access *accesses = launch->image.accesses + worker.stage->first_access;
    uint64_t tables = 0;
    for (int32_t i = 0; i < worker.stage->accesses; i++) {
        tables |= (uint64_t)(accesses[i].mode == MW_READ) << accesses[i].tensor;
        tables |= (uint64_t)1 << launch->image.tensors[accesses[i].tensor].bounds;
    }
    for (; tables; tables &= tables - 1)
        MW_TRY(fetch_table(launch, mw_lowest_bit(tables)));
    launch->probe->tile(launch->probe, &worker, visit->has_run);
    return MW_OK;
}

static mw_status serve_all(mw_launch *launch, mw_cuda_visit *visits, int64_t *last_served)
{
    for (int i = 0; i < launch->options.workers; i++) {
        uint64_t asked = mw_board_read(&visits[i].asked);
        if (asked == visits[i].answered)
            continue;
        MW_TRY(serve(launch, i, &visits[i]));
        __atomic_store_n(&visits[i].answered, asked, __ATOMIC_RELEASE);
        *last_served = mw_now();
    }
    return MW_OK;
}

/* A profiled launch gets no sleep, since the moment at which it ends ties the two clocks. */
static mw_status await_end(mw_launch *launch, const mw_cuda_launch *parameter)
{
    const mw_device *device = launch->workspace->gpu;
    int64_t looked = mw_now();
    int64_t last_served = looked;
    while (mw_board_read(&device->board->finished) < parameter->number) {
        if (parameter->visits)
            MW_TRY(serve_all(launch, parameter->visits, &last_served));
        int64_t now = mw_now();
        if (now - looked >= MW_TICK_NS) {
            bool has_ended = false;
            looked = now;
            MW_TRY(mw_device_poll(device, device->done, &has_ended));
            MW_TRY(mw_watch_cancel(&launch->options.cancel));
        }
        mw_device_rest(parameter->visits ? now - last_served : 0);
    }
    return MW_OK;
}

/* Returns the device's last time in `latest`. */
static mw_status fetch_records(const mw_launch *launch, const mw_cuda_launch *parameter,
                               int64_t *latest)
{
    const mw_probe *probe = launch->probe;
    int64_t runs = launch->image.image->runs.count;
    MW_TRY(fetch(launch, launch->scheduler.runs, parameter->scheduler.runs,
                 state_bytes(launch->image.image)));
    MW_TRY(fetch(launch, probe->notes, parameter->scheduler.notes,
                 runs * (int64_t)sizeof(mw_run_note)));
    for (int64_t run = 0; run < runs; run++)
        *latest = mw_max(*latest, probe->notes[run].landed);
    for (int i = 0; i < launch->options.workers; i++) {
        mw_slots theirs;
        MW_TRY(fetch(launch, &theirs, parameter->slots + i, sizeof theirs));
        MW_TRY(fetch(launch, probe->slots[i].records, theirs.records,
                     theirs.count * (int64_t)sizeof(mw_record)));
        probe->slots[i].count = theirs.count;
        probe->slots[i].dropped = theirs.dropped;
        *latest = mw_max(*latest, theirs.idle_since);
    }
    return MW_OK;
}

static void complete_record(mw_launch *launch, mw_record *record, int64_t shift, int64_t began)
{
    record->began = mw_max(began, record->began + shift);
    record->ended = mw_max(record->began, record->ended + shift);
    if (record->kind != MW_RECORD_TASK)
        return;
    record->waited = mw_max(began, record->waited + shift);
    record->signalled = mw_max(record->ended, record->signalled + shift);
    mw_worker worker = stand_in(launch, record->worker, record->run, record->tile,
                                launch->scheduler.runs[record->run].tiles);
    const mw_task_type *type = launch->program->types[worker.stage - launch->image.stages];
    record->flops = type->flops ? type->flops(&worker.task) : 0;
}

/* The device's last time becomes `ended`, which is late by as long as the host took to learn it. */
static mw_status complete_profile(mw_launch *launch, const mw_cuda_launch *parameter, int64_t ended)
{
    const mw_probe *probe = launch->probe;
    int64_t began = probe->slots[0].idle_since;
    int64_t latest = 0;
    mw_status status = fetch_records(launch, parameter, &latest);
    int64_t shift = ended - latest;
    for (int64_t run = 0; run < launch->image.image->runs.count; run++) {
        mw_run_note *note = &probe->notes[run];
        note->parked = note->parked ? mw_max(began, note->parked + shift) : 0;
        note->landed = note->landed ? mw_max(began, note->landed + shift) : 0;
    }
    for (const mw_slots *slots = probe->slots; slots < probe->slots + launch->options.workers;
         slots++)
        for (int64_t i = 0; i < slots->count; i++)
            complete_record(launch, &slots->records[i], shift, began);
    return status;
}

mw_status mw_tools_attend(mw_launch *launch, const mw_cuda_launch *parameter)
{
    mw_device *device = launch->workspace->gpu;
    mw_status status = await_end(launch, parameter);
    int64_t ended = mw_now();
    if (status != MW_OK) {
        mw_failure failure;
        mw_failure_keep(&failure, status);
        mw_device_stop(device);
        return mw_failure_raise(&failure);
    }
    MW_TRY(mw_device_wait(device, device->done, NULL));
    for (mw_tensor number = 1; number < launch->image.image->tensors.count; number++)
        MW_TRY(fetch_table(launch, number));
    return parameter->slots ? complete_profile(launch, parameter, ended) : MW_OK;
}
