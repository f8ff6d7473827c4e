/* A tensor-parallel feed-forward block in one launch: y = x + down(silu(gate(n)) * up(n)), where
 * n = norm(x). Each rank holds a slice of the three weights. Run it with `mwrun -n 2`. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <megaweave/megaweave.h>

/* A struct of the interface, with its size filled in. */
#define SPEC(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

enum {
    TOKENS = 200,
    HIDDEN = 256,
    INNER = 720 /* On all ranks together. */
};

static float x[TOKENS][HIDDEN], y[TOKENS][HIDDEN], weights[3][INNER][HIDDEN];

static void check(mw_status status)
{
    if (status != MW_OK) {
        fprintf(stderr, "%s\n", mw_last_error());
        exit(1);
    }
}

/* A task of our own. Its operands are its tile of each tensor, in the order of the accesses. */
static mw_status add_residual(const mw_task *task)
{
    mw_view sum = mw_task_operand(task, 0);
    mw_view in = mw_task_operand(task, 1);
    mw_view out = mw_task_operand(task, 2);
    for (int64_t row = 0; row < out.rows; row++) {
        for (int64_t i = 0; i < out.columns; i++) {
            float value =
                ((float *)sum.data)[row * sum.stride + i] + ((float *)in.data)[row * in.stride + i];
            if (!isfinite(value))
                return mw_fail(MW_ERROR_ARGUMENT, "part %d is not finite", (int)task->group);
            ((float *)out.data)[row * out.stride + i] = value;
        }
    }
    return MW_OK;
}

/* Fills `arguments` with x, the slices of the weights, and y. */
static mw_image *build(int rank, int ranks, mw_argument *arguments)
{
    mw_graph *g = NULL;
    check(mw_graph_create("feed-forward", ranks, &g));

    /* Only x is cut by hand. The cut passes from stage to stage. */
    mw_tensor in = mw_graph_tensor(g, SPEC(mw_tensor_spec, .name = "x", .role = MW_ROLE_INPUT,
                                           .columns = HIDDEN, .parts = 8, .grain = 4));
    mw_tensor out = mw_graph_tensor(g, SPEC(mw_tensor_spec, .name = "y", .role = MW_ROLE_OUTPUT,
                                            .columns = HIDDEN, .like = in));
    arguments[3] = (mw_argument){in, {.data = x, .rows = TOKENS}};
    arguments[4] = (mw_argument){out, {.data = y}};
    const char *names[] = {"gate weight", "up weight", "down weight"};
    int first = INNER * rank / ranks;
    int rows = INNER * (rank + 1) / ranks - first;
    mw_tensor w[3];
    for (int i = 0; i < 3; i++) {
        w[i] = mw_graph_tensor(g, SPEC(mw_tensor_spec, .name = names[i], .role = MW_ROLE_INPUT,
                                       .rows = rows, .columns = HIDDEN));
        arguments[i] = (mw_argument){w[i], {.data = weights[i][first]}};
    }

    mw_tensor n = mw_graph_norm(g, SPEC(mw_norm_spec, .name = "norm", .in = in));
    mw_tensor a = mw_graph_matmul(g, SPEC(mw_matmul_spec, .name = "gate", .in = n, .weight = w[0]));
    mw_tensor b = mw_graph_matmul(g, SPEC(mw_matmul_spec, .name = "up", .in = n, .weight = w[1]));
    mw_tensor hidden = mw_graph_elementwise(
        g, SPEC(mw_elementwise_spec, .name = "swiglu", .op = MW_ACTIVATE, .a = a, .b = b));
    mw_tensor partial = mw_graph_matmul(
        g, SPEC(mw_matmul_spec, .name = "down", .in = hidden, .weight = w[2], .in_out = 1));

    /* Part 0 travels, and is summed, while the later parts still multiply. */
    mw_tensor sum = mw_graph_reduce(g, "sum", mw_graph_put(g, "partials", partial), 0);

    check(mw_task_register(SPEC(mw_task_type, .name = "add residual", .run = add_residual)));
    mw_access accesses[] = {{.tensor = sum}, {.tensor = in}, {.tensor = out, .mode = MW_WRITE}};
    mw_graph_stage(g, SPEC(mw_stage_spec, .name = "residual", .task = "add residual",
                           .accesses = accesses, .access_count = 3));

    mw_image *image = NULL;
    check(mw_graph_compile(g, &image));
    mw_graph_destroy(g);
    return image;
}

/* The relative error of one token's output, against float64. */
static double error_of(int token)
{
    double exact[HIDDEN] = {0};
    double scale = 0;
    for (int h = 0; h < HIDDEN; h++)
        scale += (double)x[token][h] * x[token][h] / HIDDEN;
    for (int i = 0; i < INNER; i++) {
        double pre[2] = {0};
        for (int h = 0; h < 2 * HIDDEN; h++)
            pre[h % 2] += x[token][h / 2] / sqrt(scale + 1e-6) * weights[h % 2][i][h / 2];
        for (int h = 0; h < HIDDEN; h++)
            exact[h] += pre[0] / (1 + exp(-pre[0])) * pre[1] * weights[2][i][h];
    }
    double error = 0;
    double norm = 0;
    for (int h = 0; h < HIDDEN; h++) {
        error = hypot(error, x[token][h] + exact[h] - y[token][h]);
        norm = hypot(norm, x[token][h] + exact[h]);
    }
    return error / norm;
}

int main(void)
{
    for (int i = 0; i < TOKENS * HIDDEN; i++)
        x[i / HIDDEN][i % HIDDEN] = sinf((float)i * 1.3F);
    for (int i = 0; i < 3 * INNER * HIDDEN; i++)
        weights[i % 3][i / 3 / HIDDEN][i / 3 % HIDDEN] = sinf((float)i * (float)i) / 8;

    mw_shmem *group = NULL;
    mw_workspace *workspace = NULL;
    mw_program *program = NULL;
    mw_argument arguments[5];
    check(mw_shmem_open_from_environment(NULL, &group));
    check(mw_workspace_create(group, &workspace));
    mw_image *image = build(mw_shmem_rank(group), mw_shmem_ranks(group), arguments);
    check(mw_program_create(workspace, image, &program));
    check(mw_program_run(program, SPEC(mw_call, .arguments = arguments, .argument_count = 5)));

    double error = error_of(0) + error_of(TOKENS - 1);
    printf("rank %d: error %.1e, %s\n", mw_shmem_rank(group), error, error < 1e-5 ? "ok" : "WRONG");
    mw_program_destroy(program);
    mw_image_destroy(image);
    mw_workspace_destroy(workspace);
    check(mw_shmem_close(group));
    return error < 1e-5 ? 0 : 1;
}
