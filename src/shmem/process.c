#include "shmem/process.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "shmem/bootstrap/siphash.h"

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

unsigned mw_process_epoch;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static mw_array kept; /* A bool for each descriptor. */

static bool *is_kept(int fd)
{
    return (bool *)kept.data + fd;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void in_child(void)
{
    mw_process_epoch++;
    for (int fd = 0; fd < kept.count; fd++) {
        if (*is_kept(fd))
            close(fd);
        *is_kept(fd) = false;
    }
    mw_process_unlock();
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, mw_process_unlock, in_child);
}

void mw_process_lock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&lock);
}

void mw_process_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

int mw_descriptor_keep(int fd)
{
    if (fd < 0)
        return -1;
    mw_process_lock();
    bool fits =
        fd < kept.count || mw_array_append(&kept, NULL, fd + 1 - kept.count, sizeof(bool)) == MW_OK;
    if (fits)
        *is_kept(fd) = true;
    mw_process_unlock();
    if (fits)
        return fd;
    close(fd);
    errno = ENOMEM;
    return -1;
}

void mw_descriptor_close(int *fd)
{
    if (*fd < 0)
        return;
    mw_process_lock();
    *is_kept(*fd) = false;
    close(*fd);
    mw_process_unlock();
    *fd = -1;
}

mw_status mw_lifeline_open(int *watched, int *held)
{
    *held = -1;
    *watched = mw_descriptor_keep((int)syscall(SYS_pidfd_open, getpid(), 0));
    if (*watched >= 0)
        return MW_OK;
    /* Old kernels and some sandboxes have no descriptors for processes. */
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return mw_fail_errno("cannot make a pipe");
    *watched = mw_descriptor_keep(ends[0]);
    *held = mw_descriptor_keep(ends[1]);
    return *watched < 0 || *held < 0 ? mw_fail_errno("cannot keep a pipe") : MW_OK;
}

bool mw_lifeline_ended(int watched)
{
    struct pollfd entry = {.fd = watched, .events = POLLIN};
    return poll(&entry, 1, 0) > 0;
}

mw_status mw_host_identity(uint64_t *identity)
{
    char name[256] = "";
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    /* The host's name stands in only where all of its processes need that. */
    if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        return mw_fail_errno("cannot tell which host this is");
    if (fd < 0 || read(fd, name, sizeof name - 1) <= 0)
        gethostname(name, sizeof name - 1);
    if (fd >= 0)
        close(fd);
    struct stat network;
    mw_key place = {{stat("/proc/self/ns/net", &network) ? 0 : network.st_ino, geteuid()}};
    *identity = mw_siphash(place, name, strlen(name));
    return MW_OK;
}

mw_status mw_random(void *data, size_t bytes)
{
    while (getrandom(data, bytes, 0) != (ssize_t)bytes)
        if (errno != EINTR)
            return mw_fail_errno("cannot get random bytes");
    return MW_OK;
}
