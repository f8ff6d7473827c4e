#include "shmem/layouts.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

layout all_layouts[3] = {LAYOUT_LOCAL, LAYOUT_UCX, LAYOUT_MIXED};

static layout chosen;
static bool wants_group;
static void (*chosen_body)(test_rank *self);

/* Asks in a child, since UCX may start threads. */
static bool has_ucx(void)
{
    static int status = -1;
    if (status < 0) {
        pid_t child = fork();
        if (child == 0)
            _exit(mw_shmem_probe("ucx", NULL, 0) != MW_OK);
        assert_int_equal(waitpid(child, &status, 0), child);
    }
    return status == 0;
}

static void begin_rank(test_rank *self)
{
    bool afar = chosen == LAYOUT_UCX || (chosen == LAYOUT_MIXED && self->rank == self->ranks - 1);
    setenv("MEGAWEAVE_TRANSPORT", afar ? "ucx" : "auto", 1);
    if (wants_group)
        self->group = ranks_open_group(self, 0, self->ranks);
    chosen_body(self);
}

void layout_run(void **state, test_ranks plan, void (*body)(test_rank *self))
{
    chosen = *state ? *(const layout *)*state : LAYOUT_LOCAL;
    if (chosen != LAYOUT_LOCAL && !has_ucx()) {
        print_message("needs UCX\n");
        skip();
    }
    chosen_body = body;
    wants_group = !plan.no_group;
    plan.no_group = true;
    ranks_run(plan, begin_rank);
}

void *allocate_block(const test_rank *self, size_t bytes)
{
    void *block = NULL;
    assert_ok(mw_shmem_alloc(self->group, bytes, 0, &block));
    return block;
}

int count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

int count_heap_mappings(void)
{
    FILE *file = fopen("/proc/self/maps", "re");
    assert_non_null(file);
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, file);)
        count += strstr(line, "memfd:megaweave") != NULL;
    fclose(file);
    return count;
}

double seconds_since(int64_t start)
{
    return (double)(mw_now() - start) * 1e-9;
}
