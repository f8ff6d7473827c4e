/* Usage: two_jobs FOLDER TAG. Prints the tags that a rank gathers from its group.
 *
 * Jobs a and b, of two ranks each, keep in step through files in FOLDER. First rank 0 of a and rank
 * 1 of b look for a group while their own peers hold back. Then each job forms one. Any other job
 * does only that. OWN_RANK names the launcher's variable for the rank. */
#include <megaweave/shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void tell(char tag, const char *event)
{
    char name[32];
    snprintf(name, sizeof name, "%c-%s", tag, event);
    FILE *file = fopen(name, "w");
    if (!file || fclose(file))
        exit(2);
}

static void await(const char *name)
{
    while (access(name, F_OK))
        usleep(5000);
}

static mw_status gather(char tag, double seconds)
{
    mw_shmem_options options = {.size = sizeof options, .timeout = seconds};
    mw_shmem *group = NULL;
    char tags[8] = "";
    mw_status status = mw_shmem_open_from_environment(&options, &group);
    if (status == MW_OK)
        status = mw_shmem_all_gather(group, tags, &tag, 1);
    if (status == MW_OK)
        printf("%d:%s\n", mw_shmem_rank(group), tags);
    mw_shmem_close(group);
    return status;
}

int main(int argc, char **argv)
{
    alarm(100);
    if (argc != 3 || chdir(argv[1]))
        return 2;
    char tag = argv[2][0];
    if (tag == 'a' || tag == 'b') {
        const char *variable = getenv("OWN_RANK");
        const char *rank = variable ? getenv(variable) : NULL;
        if (rank && *rank - '0' == tag - 'a') {
            tell(tag, "ready");
            await(tag == 'a' ? "b-ready" : "a-ready");
            gather(tag, 0.3);
            tell(tag, "tried");
        }
        await("a-tried");
        await("b-tried");
    }
    /* The jobs may have the same port. */
    if (tag == 'b')
        await("a-done");
    mw_status status = gather(tag, 60);
    if (status != MW_OK)
        fprintf(stderr, "%s\n", mw_last_error());
    tell(tag, "done");
    return status != MW_OK;
}
