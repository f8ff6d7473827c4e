#include "diagnostics/prepared.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "diagnostics/adapters.h"

static mw_operand_use default_use(const mw_image_tensor *tensor, const mw_image_access *access,
                                  bool is_output)
{
    bool is_own = !mw_tensor_is_callers(tensor);
    bool happens =
        is_output ? access->mode == MW_WRITE || access->mode == MW_UPDATE : mw_access_reads(access);
    /* Nothing says which rows of a scattered tensor are valid, or of one that is sized by a mark
     * alone. Bytes are structs, unless the caller gives so many rows of them as it likes. */
    if (!happens || !access->tensor || access->implied || tensor->scattered ||
        (tensor->capacity && !tensor->bounds) ||
        (tensor->dtype == MW_BYTE && (is_own || tensor->rows)))
        return MW_OPERAND_HIDDEN;
    bool is_table = is_own && (tensor->dtype == MW_INT32 || tensor->dtype == MW_INT64);
    bool may_be_stale = !is_output && access->mode == MW_UPDATE;
    return is_table || may_be_stale || tensor->symmetric ? MW_OPERAND_AUXILIARY : MW_OPERAND_VALUES;
}

/* An adapter may not show what the stage does not declare, since that would race with others. */
static mw_status bind_operand(const mw_sections *image, const mw_image_stage *stage,
                              const mw_image_access *access, bool is_output, mw_operand *operand)
{
    const mw_image_tensor *tensor = &image->tensors[access->tensor];
    *operand = (mw_operand){.stage = image->blob + stage->name,
                            .task = image->blob + stage->task,
                            .params = image->blob + stage->params,
                            .tensor = access->tensor,
                            .is_output = is_output,
                            .use = default_use(tensor, access, is_output),
                            .name = image->blob + tensor->name};
    const mw_adapter *adapter = mw_adapter_find(operand->task);
    if (!adapter || !access->tensor || access->implied || access->mode == MW_SEND ||
        access->mode == (is_output ? MW_READ : MW_WRITE))
        return MW_OK;
    mw_operand bound = *operand;
    mw_status status = adapter->bind(&bound);
    if (status != MW_OK)
        return mw_fail(status, "the adapter of stage \"%s\" failed: %s", operand->stage,
                       mw_last_error());
    operand->use = bound.use;
    operand->name = bound.name;
    if (bound.points_to > 0 && bound.points_to < image->image->tensors.count &&
        bound.name == image->blob + tensor->name)
        operand->name = image->blob + image->tensors[bound.points_to].name;
    operand->columns = bound.columns;
    operand->points_to = bound.points_to;
    operand->materialize = bound.materialize;
    return MW_OK;
}

static mw_status check_operand(const mw_program *program, const mw_operand *operand)
{
    const mw_image_tensor *tensor = &program->sections.tensors[operand->tensor];
    const mw_view *view = &program->views[operand->tensor];
    const char *fault = NULL;
    if (!operand->name || (unsigned)operand->use > MW_OPERAND_HIDDEN)
        fault = "no name, or an unknown use";
    else if (operand->columns < 0 ||
             (view->data && !operand->points_to && operand->columns > view->columns))
        fault = "more columns than the launch gives it";
    else if (operand->points_to < 0 || operand->points_to >= program->image->tensors.count ||
             (operand->points_to && (tensor->dtype != MW_INT64 || tensor->columns != 1)))
        fault = "addresses that it cannot hold";
    else if (operand->materialize && (mw_tensor_is_read_only(tensor) || !tensor->columns ||
                                      tensor->dtype == MW_ANY_DTYPE || tensor->symmetric))
        fault = "memory, although it is no private output of a known shape";
    return fault ? mw_fail(MW_ERROR_ARGUMENT, "the adapter of stage \"%s\" gives \"%s\" %s",
                           operand->stage, program->sections.blob + tensor->name, fault)
                 : MW_OK;
}

static mw_status bind_operands(const mw_program *program, mw_prepared *prepared)
{
    const mw_sections *image = &prepared->image;
    for (int64_t s = 0; s < image->image->stages.count; s++) {
        const mw_image_stage *stage = &image->stages[s];
        for (int64_t i = 2 * stage->first_access; i < 2 * (stage->first_access + stage->accesses);
             i++) {
            MW_TRY(
                bind_operand(image, stage, &image->accesses[i / 2], i % 2, &prepared->operands[i]));
            MW_TRY(check_operand(program, &prepared->operands[i]));
        }
    }
    return MW_OK;
}

/* Records name a task by its run alone, so each run must have one stage and one place. */
static mw_status check_runs(const mw_sections *image)
{
    int64_t runs = image->image->runs.count;
    for (int32_t number = 0; number < runs; number++) {
        const mw_image_run *run = &image->runs[number];
        bool has_stage = run->stage >= 0 && run->stage < image->image->stages.count;
        int64_t group = has_stage ? number - image->stages[run->stage].first_run : -1;
        if (group < 0 || group >= image->stages[run->stage].groups)
            return mw_fail(MW_ERROR_ARGUMENT, "task %d belongs to no stage", number);
        if (image->image->queue.count != runs || run->position < 0 || run->position >= runs ||
            image->queue[run->position] != number)
            return mw_fail(MW_ERROR_ARGUMENT, "task %d is not queued exactly once", number);
    }
    return MW_OK;
}

static mw_status check_ports(const mw_program *program, const mw_sections *image)
{
    for (mw_tensor number = 1; number < image->image->tensors.count; number++) {
        const mw_image_tensor *port = &image->tensors[number];
        const mw_view *view = &program->views[number];
        if (view->data && !mw_tensor_is_weight(port) &&
            ((port->dtype != MW_ANY_DTYPE && view->dtype != (mw_dtype)port->dtype) ||
             (port->columns && view->columns != port->columns) ||
             (port->rows && view->rows != port->rows)))
            return mw_fail(MW_ERROR_ARGUMENT, "port \"%s\" disagrees with the launch's argument",
                           image->blob + port->name);
    }
    return MW_OK;
}

static void split_name(mw_prepared *prepared)
{
    char *last = strrchr(prepared->kernel, ' ');
    bool is_backward = last && strcmp(last, " backward") == 0;
    prepared->direction = is_backward ? "backward" : "forward";
    if (last && strcmp(last + 1, prepared->direction) == 0)
        *last = '\0';
}

static mw_status build(const mw_program *program, mw_prepared *prepared)
{
    prepared->serial = program->serial;
    prepared->rank = program->workspace->rank;
    if (program->workspace->device < 0)
        strcpy(prepared->device, MW_CPU_NAME);
    else
        snprintf(prepared->device, sizeof prepared->device, "cuda:%d", program->workspace->device);
    MW_TRY(mw_image_copy(program->image, &prepared->images[MW_MODE_NORMAL]));
    prepared->image = mw_image_sections(prepared->images[MW_MODE_NORMAL]);
    prepared->kernel = strdup(mw_prepared_text(prepared, program->image->name));
    prepared->label = strdup(program->label ? program->label : "");
    prepared->operands = calloc(2 * (size_t)program->image->accesses.count + 1, sizeof(mw_operand));
    if (!prepared->kernel || !prepared->label || !prepared->operands)
        return mw_fail(MW_ERROR_MEMORY, "out of memory for a program's metadata");
    split_name(prepared);
    MW_TRY(check_runs(&prepared->image));
    MW_TRY(check_ports(program, &prepared->image));
    return bind_operands(program, prepared);
}

mw_status mw_prepare(mw_program *program, mw_image_mode mode)
{
    if (!program->prepared) {
        mw_prepared *made = calloc(1, sizeof *made);
        if (!made)
            return mw_fail(MW_ERROR_MEMORY, "out of memory for a program's metadata");
        made->users = 1;
        mw_status status = build(program, made);
        if (status != MW_OK) {
            mw_prepared_release(made);
            return status;
        }
        program->prepared = made;
        program->release_prepared = mw_prepared_release;
    }
    mw_image **images = program->prepared->images;
    if (!images[mode]) {
        MW_TRY(mw_image_copy(images[MW_MODE_NORMAL], &images[mode]));
        images[mode]->mode = (int32_t)mode;
    }
    return MW_OK;
}

mw_prepared *mw_prepared_retain(mw_prepared *prepared)
{
    prepared->users++;
    return prepared;
}

void mw_prepared_release(mw_prepared *prepared)
{
    if (--prepared->users)
        return;
    for (int mode = 0; mode < MW_MODES; mode++)
        mw_image_destroy(prepared->images[mode]);
    free(prepared->kernel);
    free(prepared->label);
    free(prepared->operands);
    free(prepared);
}

const char *mw_prepared_owner(const mw_prepared *prepared, int32_t run, char text[MW_OWNER_BYTES])
{
    const mw_image_stage *stage = run < 0 ? NULL : mw_prepared_stage(prepared, run);
    if (!stage || !stage->owner)
        return NULL;
    snprintf(text, MW_OWNER_BYTES, "%.*s %" PRId64, MW_OWNER_BYTES - 24,
             mw_prepared_text(prepared, stage->owner), stage->first_owner + run - stage->first_run);
    return text;
}
