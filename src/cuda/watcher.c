/* A kernel cannot see that another rank has died, and the caller may be anywhere meanwhile, even in
 * cudaStreamSynchronize. So a thread looks at the group for it, and sleeps between launches.
 *
 * A rank waits for its own launches before it closes the group or exits. So, as on the CPU, one
 * that is no longer present has sent all that it ever will. */
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "cuda/device.h"

/* How long an exit waits for launches. Other ranks lose what those have yet to send. */
#define EXIT_NS 10000000000

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static mw_device *watched;

/* Returns whether the launches up to `number` have ended, or never will. */
static bool look(mw_device *device, uint64_t number)
{
    const mw_workspace *workspace = device->workspace;
    bool has_ended = mw_board_read(&device->board->finished) >= number;
    /* A kernel that crashed tells the board nothing. */
    bool is_lost = !has_ended && device->launched >= number &&
                   mw_device_poll(device, device->done, &has_ended) != MW_OK;
    if (is_lost)
        mw_group_break(workspace->group, mw_last_error());
    mw_device_note_fault(device);
    uint64_t gone = 0;
    for (int rank = 0; rank < workspace->ranks && !has_ended; rank++)
        if (rank != workspace->rank && mw_group_check_rank(workspace->group, rank) != MW_OK)
            gone |= (uint64_t)1 << rank;
    if (gone)
        __atomic_store_n(&device->board->gone, gone, __ATOMIC_RELEASE);
    return has_ended || is_lost;
}

static void *watch(void *argument)
{
    mw_device *device = argument;
    mw_watcher *watcher = &device->watcher;
    while (!watcher->quits) {
        mw_waiter waiter = mw_waiter_begin(&watcher->has_work);
        waiter.is_untimed = true;
        while (!watcher->quits && device->begun <= watcher->ended)
            mw_waiter_pause(&waiter);
        mw_waiter_end(&waiter);
        waiter = mw_waiter_begin(&watcher->must_quit);
        while (!watcher->quits && !mw_waiter_pause(&waiter))
            continue;
        mw_waiter_end(&waiter);
        uint64_t number = device->begun;
        if (number > watcher->ended && look(device, number))
            watcher->ended = number;
    }
    return NULL;
}

/* Under the list's lock. */
static void dismiss(mw_device **link, int64_t timeout_ns)
{
    mw_device *device = *link;
    mw_watcher *watcher = &device->watcher;
    uint64_t number = device->launched;
    for (int64_t began = mw_now(); mw_board_read(&device->board->finished) < number &&
                                   watcher->ended < number && mw_now() - began < timeout_ns;)
        mw_device_rest(mw_now() - began);
    watcher->quits = true;
    mw_eventcount_notify(&watcher->has_work);
    mw_eventcount_notify(&watcher->must_quit);
    pthread_join(watcher->thread, NULL);
    /* The other ranks are to hear of a failure before they see this one leave. */
    mw_device_note_fault(device);
    *link = watcher->next;
}

/* Those of `group`, or with null all of them. */
static void dismiss_all(mw_shmem *group)
{
    pthread_mutex_lock(&list_lock);
    for (mw_device **link = &watched; *link;) {
        int64_t timeout_ns = (*link)->timeout_ns;
        if (!group || (*link)->workspace->group == group)
            dismiss(link, group ? timeout_ns : mw_min(timeout_ns, EXIT_NS));
        else
            link = &(*link)->watcher.next;
    }
    pthread_mutex_unlock(&list_lock);
}

static void dismiss_at_exit(void)
{
    dismiss_all(NULL);
}

static void forget_all(void)
{
    pthread_mutex_init(&list_lock, NULL);
    watched = NULL;
}

/* CUDA is in use by now, so the exit comes here before it takes CUDA down. */
static void add_handlers(void)
{
    atexit(dismiss_at_exit);
    pthread_atfork(NULL, NULL, forget_all);
}

mw_status mw_watcher_start(mw_device *device)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_handlers);
    MW_TRY(mw_thread_start("megaweave-watch", watch, device, &device->watcher.thread));
    pthread_mutex_lock(&list_lock);
    device->watcher.next = watched;
    watched = device;
    pthread_mutex_unlock(&list_lock);
    mw_group_before_leaving(device->workspace->group, dismiss_all);
    return MW_OK;
}

void mw_watcher_end(mw_device *device)
{
    pthread_mutex_lock(&list_lock);
    mw_device **link = &watched;
    while (*link && *link != device)
        link = &(*link)->watcher.next;
    if (*link)
        dismiss(link, device->timeout_ns);
    pthread_mutex_unlock(&list_lock);
}
