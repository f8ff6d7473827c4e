/* The loop that every block of the kernel runs: claim a ready task, run it, signal.
 *
 * Thread 0 talks to the scheduler, and the worker's barriers extend its acquires and releases to
 * the other threads. Those join in where an event or a peer releases many runs at once. */
#ifndef MW_CUDA_WORKER_CUH
#define MW_CUDA_WORKER_CUH

#include "cuda/headers.cuh"
#include "runtime/scheduler.h"

enum mw_seeking {
    MW_SEEK_CLAIMED,
    MW_SEEK_ENDED,
    MW_SEEK_POLL
};

MW_INLINE void mw_act_on(mw_scheduler_update *update)
{
    mw_scheduler_propagate(&mw_this_worker()->scheduler, update);
    if (update->is_done)
        mw_set_if_zero(&mw_this_worker()->launch->control->outcome, MW_DONE);
}

MW_OUTLINE void mw_join(const mw_cuda_launch *launch)
{
    mw_gpu_worker *worker = mw_this_worker();
    int thread = mw_thread();
    if (thread < MW_CUDA_MAX_TENSORS) {
        worker->views[thread] = launch->views[thread];
        if (thread && thread == launch->value_tensor)
            worker->views[thread].data = (void *)launch->value;
    }
    if (thread == 0) {
        worker->launch = launch;
        worker->scheduler = launch->scheduler;
        worker->scheduler.views = worker->views;
        worker->task = {};
        worker->task.views = worker->views;
        worker->task.workers = mw_blocks();
        worker->task.rank = launch->scheduler.rank;
        worker->task.ranks = launch->scheduler.ranks;
        if (launch->scratch_stride)
            worker->task.scratch = launch->scratch + mw_block() * launch->scratch_stride;
        if (worker->task.ranks > 1) {
            worker->scheduler.headers = &mw_header_at(worker->task.rank, 0)->number;
            worker->scheduler.header_stride = sizeof(mw_cuda_header) / 8;
        }
        worker->seed = (uint64_t)launch->scheduler.shuffle << 20 | (uint64_t)mw_block();
        worker->status = MW_OK;
        if (mw_slots *slots = mw_own_slots())
            slots->idle_since = mw_now();
    }
    mw_barrier();
    /* Blocks begin in any order, and some only when others have ended. */
    bool is_first =
        mw_ask_first_thread([&] { return !mw_add_relaxed(&launch->control->joined, 1); });
    if (is_first && !launch->control->is_broken) {
        mw_scheduler_update update = mw_no_update();
        mw_scheduler_start(&worker->scheduler, thread, MW_THREADS, &update);
        mw_act_on(&update);
    }
}

/* Each thread looks at some places of the queue for a parked run whose signals have come. */
MW_INLINE void mw_poll()
{
    const mw_scheduler *scheduler = &mw_this_worker()->scheduler;
    mw_scheduler_update update = mw_no_update();
    for (int64_t at = mw_thread(); at < scheduler->words * 64; at += MW_THREADS)
        if (mw_load_acquire(&scheduler->parked.words[at / 64]) >> at % 64 & 1)
            mw_scheduler_unpark(scheduler, at, &update);
    mw_act_on(&update);
}

MW_INLINE void mw_take(const mw_claim *claim)
{
    mw_gpu_worker *worker = mw_this_worker();
    const mw_image_stage *stage = mw_scheduler_stage(&worker->scheduler, claim->run);
    worker->run = claim->run;
    worker->task.params = worker->scheduler.image.blob + stage->params;
    worker->task.group = claim->run - stage->first_run;
    worker->task.tile = claim->tile;
    worker->task.tiles = claim->tiles;
}

/* Thread 0 waits for a task, but comes back while there are parked runs for all threads to poll. */
MW_INLINE mw_seeking mw_seek(mw_wait_clock *clock, bool has_polled)
{
    mw_gpu_worker *worker = mw_this_worker();
    const mw_scheduler *scheduler = &worker->scheduler;
    auto lacks = [&](int rank, mw_shortfall *shortfall) {
        return mw_scheduler_awaits(scheduler, rank, shortfall);
    };
    for (mw_claim claim = {};; has_polled = false) {
        if (mw_load_relaxed(&worker->launch->control->outcome) != MW_RUNNING)
            return MW_SEEK_ENDED;
        if (!has_polled && scheduler->ranks > 1 && mw_load_relaxed(&scheduler->waits->parked))
            return MW_SEEK_POLL;
        if (mw_scheduler_claim(scheduler, &worker->seed, &claim)) {
            mw_take(&claim);
            if (worker->launch->visits && !mw_visit_host(false))
                return MW_SEEK_ENDED;
            worker->record = worker->launch->slots ? mw_begin_record(MW_RECORD_TASK) : NULL;
            return MW_SEEK_CLAIMED;
        }
        mw_keep_waiting(clock, lacks);
        mw_pause(100);
    }
}

/* Returns the kind of the task that the worker has claimed, or -1 if the launch has ended. */
MW_OUTLINE int mw_next_task()
{
    const mw_gpu_worker *worker = mw_this_worker();
    mw_wait_clock clock = {};
    for (bool has_polled = false;; has_polled = true) {
        int32_t found = mw_ask_first_thread([&] { return mw_seek(&clock, has_polled); });
        if (found == MW_SEEK_ENDED)
            return -1;
        if (found == MW_SEEK_CLAIMED)
            return worker->launch->tasks[worker->scheduler.image.runs[worker->run].stage];
        mw_poll();
    }
}

/* Thread 0 ends the tile. Returns whether that has ended its run. */
MW_INLINE bool mw_end_tile(int kind)
{
    const mw_gpu_worker *worker = mw_this_worker();
    const mw_task *task = &worker->task;
    bool goes_on = kind != MW_CUDA_AGREE || mw_agree(task);
    if (worker->record)
        worker->record->ended = mw_now();
    if (worker->status != MW_OK) {
        bool is_refusal = task->ranks > 1 && !mw_load_relaxed(&worker->launch->control->announced);
        if (!is_refusal || mw_refuse(task))
            mw_end_in_fault(is_refusal ? MW_FAILED_TOGETHER : MW_FAILED, MW_CUDA_FAULT_TASK,
                            task->rank, worker->message);
        return false;
    }
    return goes_on && (!worker->launch->visits || mw_visit_host(true)) &&
           mw_scheduler_finish(&worker->scheduler, worker->run, task->tiles);
}

MW_OUTLINE void mw_end_task(int kind)
{
    const mw_gpu_worker *worker = mw_this_worker();
    const mw_scheduler *scheduler = &worker->scheduler;
    if (mw_ask_first_thread([&] { return mw_end_tile(kind); })) {
        const mw_image_run *run = &scheduler->image.runs[worker->run];
        mw_scheduler_update update = mw_no_update();
        for (int32_t i = run->first_link; i < run->first_link + run->links; i++) {
            int32_t event = scheduler->image.links[i];
            if (mw_ask_first_thread([&] { return mw_scheduler_signal(scheduler, event); }))
                mw_scheduler_fire(scheduler, event, worker->run, mw_thread(), MW_THREADS, &update);
        }
        mw_act_on(&update);
    }
    if (mw_thread() == 0 && worker->launch->slots) {
        mw_own_slots()->idle_since = mw_now();
        if (worker->record)
            worker->record->signalled = mw_own_slots()->idle_since;
    }
}

/* Thread 0 of the last worker tells the host, and makes the control block ready for the next. */
MW_INLINE void mw_report(const mw_cuda_launch *launch)
{
    mw_cuda_control *control = launch->control;
    mw_cuda_board *board = launch->board;
    bool has_failed = control->outcome == MW_FAILED || control->outcome == MW_FAILED_TOGETHER;
    if (has_failed && !mw_signal_load(&board->failed)) {
        board->fault = control->fault;
        mw_signal_store(&board->failed, launch->number);
    }
    if (launch->scheduler.ranks > 1) {
        control->is_broken |= control->outcome == MW_FAILED;
        mw_signal_store(&board->sent_bytes, control->sent_bytes);
    }
    mw_signal_store(&board->outcome, control->is_broken ? MW_FAILED : control->outcome);
    control->outcome = MW_RUNNING;
    control->left = control->joined = control->announced = 0;
    mw_signal_store(&board->finished, launch->number);
}

template <typename Spoil> MW_INLINE void mw_leave(Spoil spoil)
{
    mw_gpu_worker *worker = mw_this_worker();
    const mw_cuda_launch *launch = worker->launch;
    if (!mw_ask_first_thread(
            [&] { return mw_add_acq_rel(&launch->control->left, 1) == mw_blocks() - 1; }))
        return;
    if (launch->control->outcome != MW_DONE) {
        const mw_sections *image = &worker->scheduler.image;
        for (int64_t i = mw_thread(); i < launch->cleared_bytes / 8; i += MW_THREADS)
            ((uint64_t *)launch->scheduler.waits)[i] = 0;
        if (mw_thread() == 0)
            worker->task.params =
                image->blob + image->stages[image->image->stages.count - 1].params;
        mw_barrier();
        /* A refusal comes before all products. On one rank, it is a task's verdict on an input. */
        const mw_cuda_control *control = launch->control;
        bool is_refused = control->outcome == MW_FAILED_TOGETHER ||
                          (control->outcome == MW_FAILED && worker->task.ranks == 1 &&
                           control->fault.kind == MW_CUDA_FAULT_TASK &&
                           control->fault.status == MW_ERROR_ARGUMENT);
        spoil(&worker->task, !is_refused);
    }
    mw_barrier();
    if (mw_thread() == 0)
        mw_report(launch);
}

/* A kernel's whole body. `run(number, task)` runs a task of the kernel's own list. After a
 * failure, `spoil(task, loses_sums)` fills the outputs with NaN, and has the last stage's
 * parameters. */
template <typename Run, typename Spoil>
MW_INLINE void mw_work(const mw_cuda_launch *launch, Run run, Spoil spoil)
{
    mw_join(launch);
    if (!launch->control->is_broken) {
        for (int kind = mw_next_task(); kind >= 0; kind = mw_next_task()) {
            if (kind == MW_CUDA_ANNOUNCE)
                mw_announce(&mw_this_worker()->task);
            else if (kind >= MW_CUDA_FIRST_TASK)
                run(kind - MW_CUDA_FIRST_TASK, &mw_this_worker()->task);
            mw_end_task(kind);
        }
    }
    mw_leave(spoil);
}

#endif
