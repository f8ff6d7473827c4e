/* Usage: mwrun -n 2 overlap TOKENS [WORKERS]
 *
 * The MoE forward graph as it is, and with a barrier after each stage, at the granite shape with
 * TOKENS a rank and skewed routing. Prints the milliseconds of each, and the median of their
 * ratios. */
#include <string.h>

#include "base/clock.h"
#include "graph/format.h"
#include "ops/moe/arguments.h"
#include "routing.h"
#include "timing.h"

enum {
    HIDDEN = 1024,
    INTERMEDIATE = 512,
    EXPERTS = 32,
    TOP_K = 8,
    WARM_UP = 4,
    ROUNDS = 41
};

typedef struct contender {
    mw_moe_layer layer;
    mw_program *program;
    void *y;
    double times[ROUNDS];
} contender;

static unsigned short seed[3];
static mw_launch_options launch = {.size = sizeof launch};

/* With a barrier after each of the first `barriers` stages. */
static void build(mw_workspace *workspace, const mw_moe_shape *shape, int64_t barriers,
                  contender *c)
{
    mw_graph *graph = NULL;
    mw_stage senders[MOE_SENDERS];
    require(mw_graph_create("overlap", shape->ranks, &graph));
    mw_graph_set_rank(graph, shape->rank);
    c->layer = (mw_moe_layer){*shape, .has_header = true};
    mw_moe_add_callers(graph, &c->layer);
    mw_moe_add_routing(graph, &c->layer, senders);
    require(mw_moe_add_experts(graph, &c->layer, senders));
    for (mw_stage stage = 1; stage <= barriers; stage++)
        mw_graph_order(graph, stage, stage + 1);
    c->program = program_from(workspace, graph);
}

/* Small bfloat16 values of both signs. */
static uint16_t *random_values(int64_t count)
{
    uint16_t *values = count ? malloc((size_t)count * sizeof *values) : NULL;
    if (!values) {
        fprintf(stderr, "cannot allocate %lld values\n", (long long)count);
        exit(1);
    }
    for (int64_t i = 0; i < count; i++)
        values[i] = (uint16_t)(0x3c00 | (nrand48(seed) & 0x81ff));
    return values;
}

static double time_once(mw_shmem *group, const mw_moe_inputs *inputs, const contender *c)
{
    const mw_tensor *tensors = c->layer.tensors;
    mw_moe_call ours = {.binder.tokens = inputs->tokens, .inputs = *inputs};
    require(mw_moe_bind_weights(&c->layer, &ours));
    mw_bind_tokens(&ours.binder, tensors[MOE_X], inputs->x, inputs->dtype);
    mw_bind_tokens(&ours.binder, tensors[MOE_IDS], inputs->ids, inputs->ids_dtype);
    mw_bind_tokens(&ours.binder, tensors[MOE_ROUTING], inputs->routing_weights, inputs->dtype);
    mw_bind_tokens(&ours.binder, tensors[MOE_SUM], c->y, inputs->dtype);
    mw_call call = {.options = &launch};
    mw_call_with(&ours.binder, &call);
    require(mw_shmem_barrier(group));
    int64_t start = mw_now();
    require(mw_program_run(c->program, &call));
    require(mw_shmem_barrier(group));
    return (double)(mw_now() - start) * 1e-6;
}

static void compare(mw_shmem *group, const mw_moe_inputs *inputs, contender *both)
{
    double ratios[ROUNDS];
    for (int round = -WARM_UP; round < ROUNDS; round++) {
        int at = round < 0 ? 0 : round;
        draw_ids((int32_t *)inputs->ids, inputs->tokens, TOP_K, EXPERTS, true, seed);
        for (int turn = 0; turn < 2; turn++) {
            contender *c = &both[(turn + at) % 2];
            c->times[at] = time_once(group, inputs, c);
        }
        if (memcmp(both[0].y, both[1].y, (size_t)inputs->tokens * HIDDEN * 2) != 0)
            require(mw_fail(MW_ERROR_MISMATCH, "the two graphs give different results"));
        ratios[at] = both[1].times[at] / both[0].times[at];
    }
    if (mw_shmem_rank(group) == 0)
        printf("%.3f %.3f %.3f\n", median(both[0].times, ROUNDS), median(both[1].times, ROUNDS),
               median(ratios, ROUNDS));
}

int main(int argc, char **argv)
{
    int64_t tokens = argc > 1 ? strtoll(argv[1], NULL, 10) : 0;
    launch.workers = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0;
    require(tokens > 0 ? MW_OK : mw_fail(MW_ERROR_ARGUMENT, "usage: overlap TOKENS [WORKERS]"));
    mw_shmem *group = NULL;
    mw_workspace *workspace = NULL;
    mw_moe_shape shape;
    mw_moe_options options = {.hidden_size = HIDDEN,
                              .intermediate_size = INTERMEDIATE,
                              .experts = EXPERTS,
                              .top_k = TOP_K};
    require(mw_shmem_open_from_environment(NULL, &group));
    require(mw_workspace_create(group, &workspace));
    require(mw_moe_read_shape(&options, mw_shmem_rank(group), mw_shmem_ranks(group), &shape));
    seed[2] = (unsigned short)shape.rank;
    contender both[2] = {{.y = random_values(tokens * HIDDEN)},
                         {.y = random_values(tokens * HIDDEN)}};
    build(workspace, &shape, 0, &both[0]);
    build(workspace, &shape, mw_program_image(both[0].program)->stages.count - 1, &both[1]);

    int64_t matrix = shape.local_experts * HIDDEN * INTERMEDIATE;
    void *memory[] = {random_values(tokens * HIDDEN), random_values(tokens * TOP_K * 2),
                      random_values(tokens * TOP_K), random_values(2 * matrix),
                      random_values(matrix)};
    compare(group,
            &(mw_moe_inputs){.tokens = tokens,
                             .x = memory[0],
                             .ids = memory[1],
                             .routing_weights = memory[2],
                             .dtype = MW_BFLOAT16,
                             .ids_dtype = MW_INT32,
                             .routing_dtype = MW_BFLOAT16,
                             .gate_up = {.data = memory[3], .dtype = MW_BFLOAT16},
                             .down = {.data = memory[4], .dtype = MW_BFLOAT16}},
            both);
    for (size_t i = 0; i < sizeof memory / sizeof *memory; i++)
        free(memory[i]);
    for (int i = 0; i < 2; i++) {
        free(both[i].y);
        mw_program_destroy(both[i].program);
    }
    mw_workspace_destroy(workspace);
    require(mw_shmem_close(group));
    return 0;
}
