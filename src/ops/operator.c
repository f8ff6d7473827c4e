#include "ops/operator.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    NAME_BYTES = 48,
    OPTIONS_WORDS = 32
};

static mw_status compile(const mw_operator_type *type, const void *given, mw_variant variant,
                         void *pass, mw_image **image)
{
    char name[NAME_BYTES];
    int64_t options[OPTIONS_WORDS];
    mw_graph *graph = NULL;
    snprintf(name, sizeof name, "mw_%s_options", type->name);
    MW_TRY(mw_struct_read(name, given, type->options_bytes, options));
    if (variant.rank < 0 || variant.rank >= variant.ranks)
        return mw_fail(MW_ERROR_ARGUMENT, "there is no rank %d among %d", variant.rank,
                       variant.ranks);
    snprintf(name, sizeof name, "%s %s", type->name, variant.is_backward ? "backward" : "forward");
    MW_TRY(mw_graph_create(name, variant.ranks, &graph));
    mw_graph_set_rank(graph, variant.rank);
    mw_graph_require(graph, type->build(graph, options, variant, pass));
    mw_status status = mw_graph_compile(graph, image);
    mw_graph_destroy(graph);
    return status;
}

mw_status mw_operator_plan(const mw_operator_type *type, const void *options, mw_variant variant,
                           mw_image **image)
{
    if (!options || !image)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_%s_plan got null options or no place for the image",
                       type->name);
    *image = NULL;
    void *pass = calloc(1, type->pass_bytes);
    mw_status status = pass ? compile(type, options, variant, pass, image)
                            : mw_fail(MW_ERROR_MEMORY, "out of memory for a plan");
    free(pass);
    return status;
}

static mw_status load(const mw_operator_type *type, mw_workspace *workspace, const void *options,
                      int direction, mw_operator *made)
{
    mw_variant variant = {mw_workspace_rank(workspace), mw_workspace_ranks(workspace), direction,
                          mw_workspace_device(workspace) >= 0};
    mw_image *image = NULL;
    const char *label = NULL;
    made->passes[direction] = (char *)(made + 1) + (size_t)direction * type->pass_bytes;
    MW_TRY(compile(type, options, variant, made->passes[direction], &image));
    mw_status status = mw_program_create(workspace, image, &made->programs[direction]);
    mw_image_destroy(image);
    memcpy((void *)&label, (const char *)options + type->label_offset, sizeof label);
    return status == MW_OK ? mw_program_label(made->programs[direction], label) : status;
}

mw_status mw_operator_create(const mw_operator_type *type, mw_workspace *workspace,
                             const void *options, void *handle)
{
    if (!workspace || !options || !handle)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_%s_create got a null workspace, options or handle",
                       type->name);
    memset(handle, 0, sizeof(void *));
    if (!type->is_collective && mw_workspace_ranks(workspace) > 1)
        return mw_fail(MW_ERROR_ARGUMENT,
                       "mw_%s_create needs a workspace without a group, and this one has %d ranks",
                       type->name, mw_workspace_ranks(workspace));
    mw_operator *made = calloc(1, sizeof *made + 2 * type->pass_bytes);
    if (!made)
        return mw_fail(MW_ERROR_MEMORY, "out of memory in mw_%s_create", type->name);
    mw_status status = load(type, workspace, options, MW_FORWARD, made);
    if (status == MW_OK)
        status = load(type, workspace, options, MW_BACKWARD, made);
    if (status == MW_OK)
        memcpy(handle, (const void *)&made, sizeof(void *));
    else
        mw_operator_destroy(made);
    return status;
}

void mw_operator_destroy(void *handle)
{
    mw_operator *ours = handle;
    if (!ours)
        return;
    mw_program_destroy(ours->programs[MW_FORWARD]);
    mw_program_destroy(ours->programs[MW_BACKWARD]);
    free(ours);
}

void mw_bind_view(mw_binder *binder, mw_tensor tensor, mw_view view)
{
    if (tensor)
        binder->arguments[binder->count++] = (mw_argument){tensor, view};
}

void mw_bind_weight(mw_binder *binder, mw_tensor tensor, const mw_weight *weight, bool accumulate)
{
    if (!tensor)
        return;
    binder->weights[binder->count] = *weight;
    binder->arguments[binder->count] =
        (mw_argument){tensor, .weight = &binder->weights[binder->count], .accumulate = accumulate};
    binder->count++;
}
