/* Making an image ready for the kernel. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/device.h"
#include "runtime/headers.h"

static int find_task(const char *name)
{
    const mw_cuda_kernel *kernel = mw_cuda_kernel_get();
    if (strcmp(name, MW_TASK_ANNOUNCE) == 0)
        return MW_CUDA_ANNOUNCE;
    if (strcmp(name, MW_TASK_AGREE) == 0)
        return MW_CUDA_AGREE;
    for (int i = 0; i < kernel->task_count; i++)
        if (strcmp(name, kernel->tasks[i]) == 0)
            return MW_CUDA_FIRST_TASK + i;
    return -1;
}

static mw_status find_tasks(const mw_sections *image, mw_loaded *loaded)
{
    for (int64_t s = 0; s < image->image->stages.count; s++) {
        const mw_image_stage *stage = &image->stages[s];
        int task = stage->wait == MW_WAIT_ARRIVAL ? 0 : find_task(image->blob + stage->task);
        if (task < 0)
            return mw_fail(MW_ERROR_UNSUPPORTED,
                           "\"%s\" runs only on the CPU, and the workspace is on a GPU: its stage "
                           "\"%s\" needs task type \"%s\"",
                           image->blob + image->image->name, image->blob + stage->name,
                           image->blob + stage->task);
        if (s < MW_CUDA_MAX_STAGES)
            loaded->tasks[s] = (uint8_t)task;
    }
    return MW_OK;
}

static mw_status check_size(const mw_image *image)
{
    if (image->stages.count <= MW_CUDA_MAX_STAGES && image->tensors.count <= MW_CUDA_MAX_TENSORS)
        return MW_OK;
    return mw_fail(MW_ERROR_UNSUPPORTED,
                   "the graph has %" PRId64 " stages and %" PRId64
                   " tensors; on a GPU the limits are %d and %d",
                   image->stages.count, image->tensors.count - 1, MW_CUDA_MAX_STAGES,
                   MW_CUDA_MAX_TENSORS - 1);
}

/* An input of bytes with a fixed shape is a struct of the caller's. */
static mw_status find_value(const mw_sections *image, mw_loaded *loaded)
{
    for (mw_tensor number = 1; number < image->image->tensors.count; number++) {
        const mw_image_tensor *tensor = &image->tensors[number];
        if (tensor->role != MW_ROLE_INPUT || tensor->dtype != MW_BYTE || tensor->rows != 1 ||
            !tensor->columns)
            continue;
        if (loaded->value || tensor->columns > MW_CUDA_VALUE_BYTES)
            return mw_fail(MW_ERROR_UNSUPPORTED,
                           "\"%s\" cannot go to a GPU: a launch carries one struct of %d bytes",
                           image->blob + tensor->name, MW_CUDA_VALUE_BYTES);
        loaded->value = number;
    }
    return MW_OK;
}

mw_status mw_device_load(mw_program *program)
{
    const mw_device *device = program->workspace->gpu;
    const mw_image *image = program->image;
    mw_loaded *loaded = program->loaded = calloc(1, sizeof *loaded);
    if (!loaded || !(loaded->copies =
                         aligned_alloc(MW_CACHE_LINE, (size_t)mw_tools_bytes(&program->sections))))
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a program");
    MW_TRY(find_tasks(&program->sections, loaded));
    MW_TRY(check_size(image));
    MW_TRY(find_value(&program->sections, loaded));
    void *copy = NULL;
    MW_TRY(mw_device_allocate(device, image->bytes, "a program", &copy));
    loaded->image = copy;
    return mw_device_copy(device, copy, image, (size_t)image->bytes, cudaMemcpyHostToDevice);
}

void mw_device_unload(mw_program *program)
{
    mw_device_free(program->workspace->gpu, program->loaded->image);
    free(program->loaded->copies);
    free(program->loaded);
}
