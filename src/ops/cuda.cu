/* The kernel: the GPU's workers, joined with the operators' tasks. They are one translation unit,
 * so that the compiler sees every call and shares out the registers. */
#include "cuda/hardware.cuh"

#include "cuda/worker.cuh"
#include "ops/moe/cuda/exchange.cuh"
#include "ops/moe/cuda/plan.cuh"
#include "ops/moe/cuda/route.cuh"
#include "ops/moe/cuda/spoil.cuh"

/* In the order of the switch below. */
static const char *const task_names[] = {
    "moe.route",   "moe.match",   "moe.send_records",    "moe.send_tokens",        "moe.plan",
    "moe.gate_up", "moe.product", "moe.back_activation", "moe.parameter_gradient", "moe.return",
    "moe.combine", "moe.sort",    "moe.list_rows"};

MW_INLINE void run_task(int number, const mw_task *task)
{
    switch (number) {
    case 0:
        return mw_moe_cuda::route(task);
    case 1:
        return mw_moe_cuda::match(task);
    case 2:
        return mw_moe_cuda::send_records(task);
    case 3:
        return mw_moe_cuda::send_tokens(task);
    case 4:
        return mw_moe_cuda::plan(task);
    case 5:
        return mw_moe_cuda::gate_up(task);
    case 6:
        return mw_moe_cuda::product(task);
    case 7:
        return mw_moe_cuda::back_activation(task);
    case 8:
        return mw_moe_cuda::parameter_gradient(task);
    case 9:
        return mw_moe_cuda::return_results(task);
    case 10:
        return mw_moe_cuda::combine(task);
    case 11:
        return mw_moe_cuda::sort(task);
    default:
        return mw_moe_cuda::list_rows(task);
    }
}

MW_KERNEL(mw_kernel, mw_cuda_launch, launch)
{
    mw_work(
        &launch, [](int number, const mw_task *task) { run_task(number, task); },
        [](const mw_task *task, bool loses_sums) { mw_moe_cuda::spoil(task, loses_sums); });
}

const mw_cuda_kernel *mw_cuda_kernel_get(void)
{
    static const mw_cuda_kernel kernel = {(const void *)mw_kernel, task_names,
                                          sizeof task_names / sizeof *task_names};
    return &kernel;
}
