/* Making an image ready to run. */
#include <stdlib.h>
#include <string.h>

#include "runtime/arguments.h"
#include "runtime/capacity.h"
#include "runtime/headers.h"
#include "runtime/registry.h"
#include "runtime/saved.h"
#include "runtime/shrink.h"

static mw_status find_types(mw_program *program)
{
    const mw_sections *image = &program->sections;
    for (int64_t s = 0; s < image->image->stages.count; s++) {
        const mw_image_stage *stage = &image->stages[s];
        const char *name = image->blob + stage->task;
        if (stage->wait == MW_WAIT_ARRIVAL)
            continue;
        const mw_task_type *type = mw_headers_task(name);
        program->types[s] = type = type ? type : mw_registry_find(name);
        if (!type || (stage->own_regions && !type->region) || (stage->is_cut && !type->cut))
            return mw_fail(MW_ERROR_ARGUMENT, "stage \"%s\" needs task type \"%s\", which %s",
                           image->blob + stage->name, name,
                           type ? "has no `region`, or no `cut`" : "is not registered");
    }
    return MW_OK;
}

static mw_status join_workspace(mw_program *program)
{
    const mw_sections *image = &program->sections;
    mw_workspace *workspace = program->workspace;
    MW_TRY(mw_workspace_lock(workspace));
    mw_status status = workspace->backend->load ? workspace->backend->load(program) : MW_OK;
    for (mw_tensor t = 1; t < image->image->tensors.count && status == MW_OK; t++) {
        program->ports[t].bound.view.dtype = MW_ANY_DTYPE;
        if (!image->tensors[t].capacity)
            continue;
        status = mw_workspace_mark(workspace, image->blob + image->tensors[t].capacity,
                                   &program->marks[t]);
        if (status == MW_OK)
            status = mw_capacity_demand(program, t);
    }
    mw_workspace_unlock(workspace);
    return status;
}

static mw_status prepare(mw_program *program, const mw_image *image)
{
    static _Atomic uint64_t serials;
    MW_TRY(mw_image_copy(image, &program->image));
    if (image->ranks != program->workspace->ranks)
        return mw_fail(MW_ERROR_ARGUMENT, "the graph is for %d ranks, and the workspace has %d",
                       image->ranks, program->workspace->ranks);
    if (image->rank >= 0 && image->rank != program->workspace->rank)
        return mw_fail(MW_ERROR_ARGUMENT, "the graph is for rank %d, and the workspace has rank %d",
                       image->rank, program->workspace->rank);
    program->sections = mw_image_sections(program->image);
    program->serial = ++serials;
    program->types = (const mw_task_type **)calloc((size_t)image->stages.count + 1, sizeof(void *));
    program->marks = calloc((size_t)image->tensors.count, sizeof *program->marks);
    program->views = calloc((size_t)image->tensors.count, sizeof *program->views);
    program->ports = calloc((size_t)image->tensors.count, sizeof *program->ports);
    if (!program->types || !program->marks || !program->views || !program->ports)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a program");
    MW_TRY(find_types(program));
    return join_workspace(program);
}

mw_status mw_program_create(mw_workspace *workspace, const mw_image *image, mw_program **program)
{
    if (!workspace || !program)
        return mw_fail(MW_ERROR_ARGUMENT, "mw_program_create got a null pointer");
    *program = NULL;
    mw_program *made = calloc(1, sizeof *made);
    if (!made)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a program");
    made->workspace = workspace;
    mw_workspace_retain(workspace);
    mw_status status = prepare(made, image);
    if (status == MW_OK)
        *program = made;
    else
        mw_program_destroy(made);
    return status;
}

void mw_program_destroy(mw_program *program)
{
    if (!program)
        return;
    if (program->prepared)
        program->release_prepared(program->prepared);
    if (program->loaded)
        program->workspace->backend->unload(program);
    mw_shrink_without(program);
    mw_workspace_release(program->workspace);
    free(program->label);
    mw_image_destroy(program->image);
    free((void *)program->types);
    free(program->marks);
    free(program->views);
    free(program->ports);
    free(program);
}

mw_status mw_program_label(mw_program *program, const char *label)
{
    if (!program || program->label)
        return mw_fail(MW_ERROR_ARGUMENT, "the program is null, or has a label already");
    if (label && !(program->label = strdup(label)))
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a program's label");
    return MW_OK;
}

const mw_image *mw_program_image(const mw_program *program)
{
    return program ? program->image : NULL;
}

int mw_saved_is_from(const mw_saved *saved, const mw_program *program)
{
    return saved && program && saved->program == program->serial;
}
