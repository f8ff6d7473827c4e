#include "diagnostics/filters.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    TEXT_BYTES = 2 * MW_OWNER_BYTES + 8,
    LIST_BYTES = 3000
};

typedef struct pattern {
    char *text;
    atomic_bool has_matched;
    bool is_reported;
} pattern;

mw_status mw_filters_read(const mw_dumper_options *options, mw_filters *filters)
{
    const char *const *lists[MW_FACETS] = {options->kernels, options->directions, options->ranks,
                                           options->stages,  options->tensors,    options->io,
                                           options->tasks,   options->owners};
    for (int facet = 0; facet < MW_FACETS; facet++) {
        mw_array *patterns = &filters->patterns[facet];
        if (lists[facet] && !*lists[facet])
            return mw_fail(MW_ERROR_ARGUMENT, "a filter is empty, so nothing could pass it");
        for (const char *const *text = lists[facet]; text && *text; text++) {
            MW_TRY(mw_array_append(patterns, NULL, 1, sizeof(pattern)));
            if (!(((pattern *)patterns->data)[patterns->count - 1].text = strdup(*text)))
                return mw_fail(MW_ERROR_MEMORY, "out of memory for a filter");
        }
    }
    return MW_OK;
}

void mw_filters_free(mw_filters *filters)
{
    for (int facet = 0; facet < MW_FACETS; facet++) {
        for (int64_t i = 0; i < filters->patterns[facet].count; i++)
            free(((pattern *)filters->patterns[facet].data)[i].text);
        for (int64_t i = 0; i < filters->names[facet].count; i++)
            free(((char **)filters->names[facet].data)[i]);
        free(filters->patterns[facet].data);
        free(filters->names[facet].data);
    }
    free(filters->surveyed.data);
}

/* A name matches itself, whatever characters it has. */
bool mw_filters_pass(const mw_filters *filters, mw_facet facet, const char *name)
{
    bool passes = !filters->patterns[facet].count;
    for (int64_t i = 0; name && i < filters->patterns[facet].count; i++) {
        pattern *each = (pattern *)filters->patterns[facet].data + i;
        if (strcmp(each->text, name) == 0 || fnmatch(each->text, name, 0) == 0) {
            each->has_matched = true;
            passes = true;
        }
    }
    return passes;
}

static bool pass_either(const mw_filters *filters, mw_facet facet, const char *one,
                        const char *other)
{
    bool passes = mw_filters_pass(filters, facet, one);
    return mw_filters_pass(filters, facet, other) || passes;
}

static bool pass_number(const mw_filters *filters, mw_facet facet, int64_t number)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, number);
    return mw_filters_pass(filters, facet, number < 0 ? NULL : text);
}

bool mw_filters_pass_task(const mw_filters *filters, const mw_prepared *prepared, int32_t run,
                          int64_t tile)
{
    char text[MW_OWNER_BYTES];
    snprintf(text, sizeof text, "%d.%" PRId64, run, tile);
    bool passes = mw_filters_pass(filters, MW_BY_TASK, tile < 0 ? NULL : text);
    passes = pass_number(filters, MW_BY_TASK, run) || passes;
    const char *owner = mw_prepared_owner(prepared, run, text);
    return pass_either(filters, MW_BY_OWNER, owner, owner ? strrchr(owner, ' ') + 1 : NULL) &&
           passes;
}

/* A name that finds no memory is only missing from a warning. */
static void list(mw_filters *filters, mw_facet facet, const char *name)
{
    mw_array *names = &filters->names[facet];
    if (!filters->patterns[facet].count || !*name)
        return;
    for (int64_t i = 0; i < names->count; i++)
        if (strcmp(((char **)names->data)[i], name) == 0)
            return;
    char *copy = strdup(name);
    if (copy && mw_array_append(names, (const void *)&copy, 1, sizeof copy) != MW_OK)
        free(copy);
}

static void offer(mw_filters *filters, mw_facet facet, const char *name)
{
    mw_filters_pass(filters, facet, name);
    list(filters, facet, name);
}

static void list_range(mw_filters *filters, mw_facet facet, const char *prefix, int64_t first,
                       int64_t count)
{
    char text[TEXT_BYTES];
    int length = snprintf(text, sizeof text, "%.*s%s%" PRId64, MW_OWNER_BYTES, prefix,
                          *prefix ? " " : "", first);
    if (count > 1)
        snprintf(text + length, sizeof text - (size_t)length, " to %" PRId64, first + count - 1);
    list(filters, facet, text);
}

static void survey_stage(mw_filters *filters, const mw_prepared *prepared,
                         const mw_image_stage *stage)
{
    offer(filters, MW_BY_STAGE, mw_prepared_text(prepared, stage->name));
    for (int64_t i = 0; i < 2 * stage->accesses; i++) {
        const mw_operand *operand =
            mw_prepared_operand(prepared, stage->first_access + i / 2, i % 2);
        if (operand->use != MW_OPERAND_HIDDEN)
            offer(filters, MW_BY_TENSOR, operand->name);
    }
    for (int32_t group = 0; group < stage->groups; group++)
        mw_filters_pass_task(filters, prepared, stage->first_run + group, -1);
    if (stage->owner)
        list_range(filters, MW_BY_OWNER, mw_prepared_text(prepared, stage->owner),
                   stage->first_owner, stage->groups);
}

static bool is_new(mw_filters *filters, const mw_prepared *prepared)
{
    for (int64_t i = filters->surveyed.count - 1; i >= 0; i--)
        if (((uint64_t *)filters->surveyed.data)[i] == prepared->serial)
            return false;
    mw_array_append(&filters->surveyed, &prepared->serial, 1, sizeof prepared->serial);
    return true;
}

bool mw_filters_survey(mw_filters *filters, const mw_prepared *prepared, int rank, int ranks)
{
    const mw_image *image = prepared->image.image;
    if (is_new(filters, prepared)) {
        list(filters, MW_BY_KERNEL, prepared->kernel);
        list(filters, MW_BY_KERNEL, prepared->label);
        list(filters, MW_BY_DIRECTION, prepared->direction);
        offer(filters, MW_BY_IO, "input");
        offer(filters, MW_BY_IO, "output");
        list_range(filters, MW_BY_TASK, "", 0, image->runs.count);
        list_range(filters, MW_BY_RANK, "", 0, ranks);
        for (int other = 0; other < mw_min(ranks, UINT16_MAX); other++)
            pass_number(filters, MW_BY_RANK, other);
        for (int64_t s = 0; s < image->stages.count; s++)
            survey_stage(filters, prepared, &prepared->image.stages[s]);
    }
    bool passes = pass_either(filters, MW_BY_KERNEL, prepared->kernel,
                              *prepared->label ? prepared->label : NULL);
    passes =
        mw_filters_pass(filters, MW_BY_KERNEL, mw_prepared_text(prepared, image->name)) || passes;
    passes = mw_filters_pass(filters, MW_BY_DIRECTION, prepared->direction) && passes;
    return pass_number(filters, MW_BY_RANK, rank) && passes;
}

static void warn_of(const mw_filters *filters, mw_facet facet, const char *text,
                    const mw_session *session)
{
    static const char *const facets[] = {"kernel", "direction", "rank", "stage",
                                         "tensor", "io",        "task", "owner"};
    char names[LIST_BYTES] = "none";
    size_t length = 0;
    for (int64_t i = 0; i < filters->names[facet].count && length < sizeof names; i++)
        length += (size_t)snprintf(names + length, sizeof names - length, "%s%s", i ? ", " : "",
                                   ((char **)filters->names[facet].data)[i]);
    mw_session_warn(session, "the dump's %s filter \"%.200s\" matches nothing; this rank has: %s",
                    facets[facet], text, names);
}

bool mw_filters_report(mw_filters *filters, const mw_session *session)
{
    bool found = false;
    for (int facet = 0; facet < MW_FACETS; facet++) {
        for (int64_t i = 0; i < filters->patterns[facet].count; i++) {
            pattern *each = (pattern *)filters->patterns[facet].data + i;
            if (each->has_matched)
                continue;
            if (!each->is_reported)
                warn_of(filters, (mw_facet)facet, each->text, session);
            found = each->is_reported = true;
        }
    }
    return found;
}
