#include "shmem/bootstrap/exit_statuses.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/environment.h"
#include "shmem/ranks.h"

mw_status mw_exit_statuses_check(const mw_bootstrap *bootstrap)
{
    const char *path = mw_environment("MEGAWEAVE_EXIT_STATUSES");
    const char *job = mw_environment("MEGAWEAVE_JOB");
    int fd = path && job ? open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC) : -1;
    if (fd < 0)
        return MW_OK;
    char roll[MW_JOB_NAME_BYTES + MW_MAX_RANKS + 1];
    ssize_t bytes = pread(fd, roll, sizeof roll, 0);
    close(fd);
    if (bytes != MW_JOB_NAME_BYTES + bootstrap->count || strncmp(job, roll, MW_JOB_NAME_BYTES) != 0)
        return MW_OK;
    mw_rank_list ended = {0};
    for (int rank = 0; rank < bootstrap->count; rank++)
        if (roll[MW_JOB_NAME_BYTES + rank] && rank != bootstrap->index &&
            bootstrap->sockets[rank] < 0)
            mw_rank_list_add(&ended, rank);
    if (!ended.count)
        return MW_OK;
    return mw_fail(MW_ERROR_PEER, "%s ended before the group had formed",
                   mw_rank_list_text(&ended));
}
