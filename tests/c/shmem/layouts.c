#include "shmem/layouts.h"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

layout all_layouts[LAYOUTS] = {LAYOUT_LOCAL, LAYOUT_UCX, LAYOUT_MIXED, LAYOUT_HOSTS,
                               LAYOUT_BRIDGED};

static layout chosen;
static bool wants_group;
static void (*chosen_body)(test_rank *self);

static pid_t *founders; /* Of the two namespaces. Shared with the ranks. */

/* Asks in a child, so that this process stays as it is. */
static bool holds_in_child(bool (*question)(void))
{
    int status = -1;
    pid_t child = fork();
    if (child == 0)
        _exit(!question());
    assert_int_equal(waitpid(child, &status, 0), child);
    return status == 0;
}

static bool has_ucx(void)
{
    return mw_shmem_probe("ucx", NULL, 0) == MW_OK;
}

static bool run_ip(const char *arguments)
{
    char command[256];
    snprintf(command, sizeof command, "PATH=$PATH:/usr/sbin:/sbin ip %s", arguments);
    return system(command) == 0; // NOLINT(cert-env33-c): the text is this file's own.
}

/* UCX finds devices in /sys, which shows those of the namespace that it was mounted in. */
static bool mount_own_sys(void)
{
    return unshare(CLONE_NEWNS) == 0 &&
           mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("sysfs", "/sys", "sysfs", MS_RDONLY, NULL) == 0;
}

static bool has_namespaces(void)
{
    return unshare(CLONE_NEWNET) == 0 && mount_own_sys() &&
           run_ip("link add one type veth peer name other") &&
           (chosen != LAYOUT_BRIDGED || run_ip("link add span type bridge"));
}

void layout_require(void **state)
{
    static bool required[LAYOUTS] = {[LAYOUT_LOCAL] = true};
    chosen = *state ? *(const layout *)*state : LAYOUT_LOCAL;
    if (!required[chosen] && !holds_in_child(has_ucx)) {
        print_message("needs UCX\n");
        skip();
    }
    if (!required[chosen] && chosen >= LAYOUT_HOSTS && !holds_in_child(has_namespaces)) {
        print_message("machine: cannot make network namespaces or their links\n");
        skip();
    }
    required[chosen] = true;
}

/* The namespaces have no names, so they end with the ranks. */
static void move_to_host(const test_rank *self)
{
    char text[128];
    if (self->rank < 2) {
        assert_int_equal(unshare(CLONE_NEWNET), 0);
        founders[self->rank] = getpid();
    }
    ranks_meet(self);
    if (self->rank == 0) {
        snprintf(text, sizeof text, "link add wire type veth peer name wire netns %d", founders[1]);
        assert_true(run_ip(text));
    } else if (self->rank >= 2) {
        snprintf(text, sizeof text, "/proc/%d/ns/net", founders[self->rank % 2]);
        int fd = open(text, O_RDONLY | O_CLOEXEC);
        assert_int_equal(setns(fd, CLONE_NEWNET), 0);
        close(fd);
    }
    ranks_meet(self);
    if (self->rank < 2) {
        const char *device = chosen == LAYOUT_BRIDGED ? "span" : "wire";
        if (chosen == LAYOUT_BRIDGED)
            assert_true(run_ip("link add span up type bridge") &&
                        run_ip("link set wire master span"));
        snprintf(text, sizeof text, "address add 10.77.0.%d/24 dev %s", self->rank + 1, device);
        assert_true(run_ip(text) && run_ip("link set wire up") && run_ip("link set lo up"));
        /* UCX passes over a link that is not running yet. */
        snprintf(text, sizeof text, "link show %s | grep -q 'state UP'", device);
        while (!run_ip(text))
            sleep_seconds(0.02);
    }
    assert_true(mount_own_sys());
    ranks_meet(self);
    setenv("MEGAWEAVE_ENDPOINT", FIRST_HOST ":7000", 1);
}

layout layout_of_test(void)
{
    return chosen;
}

void layout_cut_link(void)
{
    assert_int_equal(chosen, LAYOUT_HOSTS);
    assert_true(run_ip("link set wire down"));
}

static void begin_rank(test_rank *self)
{
    bool afar = chosen == LAYOUT_UCX || (chosen == LAYOUT_MIXED && self->rank == self->ranks - 1);
    setenv("MEGAWEAVE_TRANSPORT", afar ? "ucx" : "auto", 1);
    if (chosen >= LAYOUT_HOSTS)
        move_to_host(self);
    if (wants_group)
        self->group = ranks_open_group(self, 0, self->ranks);
    chosen_body(self);
}

void layout_run(void **state, test_ranks plan, void (*body)(test_rank *self))
{
    layout_require(state);
    chosen_body = body;
    wants_group = !plan.no_group;
    plan.no_group = true;
    founders = shared_allocate(2 * sizeof *founders);
    ranks_run(plan, begin_rank);
    shared_free(founders, 2 * sizeof *founders);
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
