/* How mwrun shares processors out, on machines that this one is not. */
#include <stdbool.h>

#include "base/cores.h"
#include "support/check.h"

static cpu cpus[MW_MAX_CPUS];

static int build_machine(const int *cores, int nodes, int threads)
{
    int count = 0;
    for (int node = 0; node < nodes; node++)
        for (int i = 0; i < cores[node] * threads; i++, count++)
            cpus[count] = (cpu){node, count / threads, count};
    return count;
}

static void check_machine(const int *cores, int nodes, int threads)
{
    int count = build_machine(cores, nodes, threads);
    for (int ranks = 1; ranks <= 2 * count + 1; ranks++) {
        int users[64] = {0};
        for (int rank = 0; rank < ranks; rank++) {
            share own = mw_cores_share(cpus, count, rank, ranks);
            int end = own.first + own.count;
            assert_true(own.count > 0 && own.first >= 0 && end <= count);
            bool whole = (own.first == 0 || cpus[own.first - 1].node != cpus[own.first].node) &&
                         (end == count || cpus[end].node != cpus[end - 1].node);
            assert_true(whole || cpus[own.first].node == cpus[end - 1].node);
            for (int i = own.first; i < end; i++)
                users[i]++;
        }
        for (int i = 0; i < count; i++)
            assert_in_range(users[i], 1, ranks <= count ? 1 : 3);
    }
}

static void shares_cover_the_machine_and_keep_nodes_whole(void **state)
{
    (void)state;
    for (int threads = 1; threads <= 2; threads++) {
        check_machine((const int[]){1}, 1, threads);
        check_machine((const int[]){7}, 1, threads);
        check_machine((const int[]){8, 8}, 2, threads);
        check_machine((const int[]){1, 1, 1}, 3, threads);
        check_machine((const int[]){2, 9, 1, 4}, 4, threads);
    }
}

static void even_machines_give_even_shares_of_whole_cores(void **state)
{
    (void)state;
    int count = build_machine((const int[]){6, 6}, 2, 2);
    for (int rank = 0; rank < 4; rank++) {
        share own = mw_cores_share(cpus, count, rank, 4);
        assert_true(own.first == 6 * rank && own.count == 6);
    }
    for (int rank = 0; rank < 8; rank++)
        assert_int_equal(mw_cores_share(cpus, count, rank, 8).first % 2, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shares_cover_the_machine_and_keep_nodes_whole),
        cmocka_unit_test(even_machines_give_even_shares_of_whole_cores),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
