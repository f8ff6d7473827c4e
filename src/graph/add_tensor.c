/* Adding tensors, and saying more about them later. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "base/structs.h"
#include "graph/builder.h"

mw_status mw_builder_check_tensor(const mw_graph *graph, mw_tensor tensor, const char *what)
{
    if (tensor < 0 || tensor >= graph->tensors.count)
        return mw_fail(MW_ERROR_ARGUMENT, "%s is tensor %d, which does not exist", what, tensor);
    return MW_OK;
}

static mw_status check_weight(const mw_graph *graph, const mw_tensor_spec *spec)
{
    if (spec->rows < 1 || spec->columns < 1 || spec->experts < 0 || spec->experts > MW_MAX_RUNS)
        return mw_fail(MW_ERROR_ARGUMENT, "a weight needs rows, columns, and at most %d experts",
                       MW_MAX_RUNS);
    if (spec->capacity || spec->like || spec->bounds || spec->scattered)
        return mw_fail(MW_ERROR_ARGUMENT, "a weight has a fixed shape, and is cut by its experts");
    if (spec->sharded && (!spec->experts || graph->header.rank < 0))
        return mw_fail(MW_ERROR_ARGUMENT, "a sharded weight needs experts, and mw_graph_set_rank");
    return MW_OK;
}

static mw_status check_shape(const mw_graph *graph, const mw_tensor_spec *spec)
{
    if (spec->role == MW_ROLE_WEIGHT || spec->role == MW_ROLE_GRADIENT)
        return check_weight(graph, spec);
    if (spec->experts || spec->sharded)
        return mw_fail(MW_ERROR_ARGUMENT, "only a weight or a gradient has experts");
    if (spec->rows < 0 || spec->columns < 0 || spec->factor < 0 || spec->grain < 0)
        return mw_fail(MW_ERROR_ARGUMENT, "rows, columns, factor and grain cannot be negative");
    if (spec->dtype != MW_ANY_DTYPE && !mw_dtype_size(spec->dtype))
        return mw_fail(MW_ERROR_ARGUMENT, "dtype %d is unknown", (int)spec->dtype);
    if (spec->role == MW_ROLE_INPUT || spec->role == MW_ROLE_OUTPUT) {
        if (spec->capacity)
            return mw_fail(MW_ERROR_ARGUMENT, "the caller's tensors cannot have a capacity");
        return MW_OK;
    }
    if (spec->role != MW_ROLE_SCRATCH && spec->role != MW_ROLE_SAVED)
        return mw_fail(MW_ERROR_ARGUMENT, "role %d is unknown", (int)spec->role);
    if (!spec->columns || !(spec->rows || spec->capacity || spec->like))
        return mw_fail(MW_ERROR_ARGUMENT, "the workspace needs its columns, and its rows, a "
                                          "capacity or a tensor that it is like");
    if (spec->dtype == MW_ANY_DTYPE && !spec->like)
        return mw_fail(MW_ERROR_ARGUMENT, "it needs a dtype, or a tensor that it is like");
    return MW_OK;
}

static mw_status check_tensor(const mw_graph *graph, const mw_tensor_spec *spec)
{
    if (!spec->name || !*spec->name)
        return mw_fail(MW_ERROR_ARGUMENT, "a tensor needs a name");
    if (graph->tensors.count >= MW_MAX_TENSORS)
        return mw_fail(MW_ERROR_ARGUMENT, "a graph has fewer than %d tensors", MW_MAX_TENSORS);
    MW_TRY(check_shape(graph, spec));
    MW_TRY(mw_builder_check_tensor(graph, spec->like, "`like`"));
    MW_TRY(mw_builder_check_tensor(graph, spec->bounds, "`bounds`"));
    MW_TRY(mw_builder_check_tensor(graph, spec->expected, "`expected`"));
    if (spec->parts < 0 || spec->parts > MW_MAX_RUNS)
        return mw_fail(MW_ERROR_ARGUMENT, "it has %" PRId64 " parts; the limit is %d", spec->parts,
                       MW_MAX_RUNS);
    if ((spec->bounds || spec->scattered || spec->expected) && !spec->parts)
        return mw_fail(MW_ERROR_ARGUMENT, "`bounds`, `scattered` and `expected` need `parts`");
    if ((unsigned)spec->across > MW_ACROSS_MAX ||
        (spec->across && (!spec->capacity || !spec->like || spec->rows)))
        return mw_fail(MW_ERROR_ARGUMENT, "`across` is unknown, or lacks `capacity` or `like`");
    if (spec->expected && !spec->symmetric)
        return mw_fail(MW_ERROR_ARGUMENT, "only a symmetric tensor can have `expected`");
    if (spec->gathered && (!spec->symmetric || spec->expected))
        return mw_fail(MW_ERROR_ARGUMENT, "a gathered tensor is symmetric, without `expected`");
    if (spec->symmetric && spec->role != MW_ROLE_SCRATCH)
        return mw_fail(MW_ERROR_ARGUMENT, "a symmetric tensor must be scratch");
    return MW_OK;
}

static mw_status add_tensor(mw_graph *graph, const mw_tensor_spec *spec)
{
    MW_TRY(check_tensor(graph, spec));
    mw_image_tensor tensor = {
        .rows = spec->rows,
        .columns = spec->columns,
        .factor = mw_max(1, spec->factor),
        .parts = spec->parts,
        .grain = mw_max(1, spec->grain),
        .role = (int32_t)spec->role,
        .dtype = (int32_t)spec->dtype,
        .like = spec->like,
        .bounds = spec->bounds,
        .expected = spec->expected,
        .scattered = spec->scattered != 0,
        .optional = spec->optional != 0,
        .symmetric = spec->symmetric != 0,
        .gathered = spec->gathered != 0,
        .across = (int32_t)spec->across,
        .experts = spec->experts,
        .sharded = spec->sharded != 0,
        .origin = (int32_t)graph->tensors.count,
        .origin_factor = 1,
        .slot = (int32_t)graph->tensors.count,
    };
    if (spec->like && !spec->rows && !spec->capacity) {
        const mw_image_tensor *like = mw_builder_tensor(graph, spec->like);
        tensor.origin = like->origin;
        tensor.origin_factor = mw_times(like->origin_factor, tensor.factor);
    }
    if (mw_tensor_is_weight(&tensor)) {
        tensor.dtype = MW_ANY_DTYPE;
        tensor.parts = mw_max(1, mw_tensor_matrices(&graph->header, &tensor));
    }
    graph->has_across |= spec->across != MW_ACROSS_NONE;
    MW_TRY(mw_builder_name(graph, MW_NAME_OF_TENSOR, spec->name, &tensor.name));
    MW_TRY(mw_builder_string(graph, spec->rows ? NULL : spec->capacity, &tensor.capacity));
    return mw_builder_append_tensor(graph, &tensor);
}

mw_tensor mw_graph_tensor(mw_graph *graph, const mw_tensor_spec *given)
{
    if (!mw_builder_is_open(graph))
        return 0;
    mw_tensor_spec spec;
    mw_status status = mw_struct_read("mw_tensor_spec", given, sizeof spec, &spec);
    /* A spec from mw_graph_tensor_spec points into the blob, which is about to move. */
    char *name = spec.name ? strdup(spec.name) : NULL;
    char *capacity = spec.capacity ? strdup(spec.capacity) : NULL;
    if ((spec.name && !name) || (spec.capacity && !capacity))
        status = mw_fail(MW_ERROR_MEMORY, "out of memory for a tensor's name");
    spec.name = name;
    spec.capacity = capacity;
    if (status == MW_OK)
        status = add_tensor(graph, &spec);
    bool added = mw_builder_keep(graph, status, "tensor", name);
    free(name);
    free(capacity);
    return added ? (mw_tensor)graph->tensors.count - 1 : 0;
}

mw_status mw_graph_tensor_spec(const mw_graph *graph, mw_tensor tensor, mw_tensor_spec *spec)
{
    if (!graph || tensor < 1 || tensor >= graph->tensors.count)
        return mw_fail(MW_ERROR_ARGUMENT, "the graph has no tensor %d", tensor);
    const mw_image_tensor *record = mw_builder_tensor(graph, tensor);
    mw_tensor_spec ours = {
        .name = mw_builder_text(graph, record->name),
        .role = (mw_role)record->role,
        .dtype = (mw_dtype)record->dtype,
        .rows = record->rows,
        .columns = record->columns,
        .capacity = record->capacity ? mw_builder_text(graph, record->capacity) : NULL,
        .like = record->like,
        .factor = record->factor,
        .parts = record->parts,
        .grain = record->grain,
        .bounds = record->bounds,
        .scattered = record->scattered,
        .optional = record->optional,
        .symmetric = record->symmetric,
        .expected = record->expected,
        .gathered = record->gathered,
        .across = (mw_across)record->across,
        .experts = record->experts,
        .sharded = record->sharded,
    };
    return mw_struct_write("mw_tensor_spec", &ours, sizeof ours, spec);
}

static mw_status cut(mw_graph *graph, mw_tensor number, int64_t parts, int64_t grain)
{
    MW_TRY(mw_builder_check_tensor(graph, number, "what is cut"));
    mw_image_tensor *tensor = mw_builder_tensor(graph, number);
    if (!number || parts < 1 || parts > MW_MAX_RUNS || grain < 1)
        return mw_fail(MW_ERROR_ARGUMENT, "a cut needs a tensor, 1 to %d parts, and a grain",
                       MW_MAX_RUNS);
    if (tensor->parts &&
        (tensor->parts != parts || tensor->grain != grain || tensor->bounds || tensor->scattered))
        return mw_fail(MW_ERROR_ARGUMENT,
                       "\"%s\" needs %" PRId64 " parts with a grain of %" PRId64
                       ", and has another cut",
                       mw_builder_text(graph, tensor->name), parts, grain);
    tensor->parts = parts;
    tensor->grain = grain;
    return MW_OK;
}

void mw_graph_cut(mw_graph *graph, mw_tensor tensor, int64_t parts, int64_t grain)
{
    if (mw_builder_is_open(graph))
        mw_graph_require(graph, cut(graph, tensor, parts, grain));
}

static bool have_equal_rows(const mw_image_tensor *a, const mw_image_tensor *b)
{
    return (a->origin == b->origin && a->origin_factor == b->origin_factor) ||
           (a->rows && a->rows == b->rows);
}

/* What the graph already shows is settled here, and costs a launch nothing. */
static mw_status expect(mw_graph *graph, mw_image_expectation wanted)
{
    MW_TRY(mw_builder_check_tensor(graph, wanted.tensor, "what is expected"));
    MW_TRY(mw_builder_check_tensor(graph, wanted.rows_of, "`rows_of`"));
    const mw_image_tensor *tensor = mw_builder_tensor(graph, wanted.tensor);
    if (tensor->dtype != MW_ANY_DTYPE) {
        if (mw_expect_dtype((mw_dtype)tensor->dtype, wanted.traits) != MW_OK)
            return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" %s", mw_builder_text(graph, tensor->name),
                           mw_last_error());
        wanted.traits &= ~(unsigned)(MW_EXPECT_FLOAT | MW_EXPECT_INDEX);
    }
    if (!mw_tensor_is_callers(tensor))
        wanted.traits &= ~(unsigned)(MW_EXPECT_DENSE | MW_EXPECT_ALIGNED);
    if (!mw_tensor_is_weight(tensor))
        wanted.traits &= ~(unsigned)MW_EXPECT_ROW_MAJOR;
    if (have_equal_rows(tensor, mw_builder_tensor(graph, wanted.rows_of)))
        wanted.rows_of = 0;
    return wanted.traits || wanted.rows_of
               ? mw_array_append(&graph->expectations, &wanted, 1, sizeof wanted)
               : MW_OK;
}

void mw_graph_expect(mw_graph *graph, mw_tensor tensor, unsigned traits, mw_tensor rows_of)
{
    if (tensor && mw_builder_is_open(graph))
        mw_graph_require(graph, expect(graph, (mw_image_expectation){tensor, rows_of, traits}));
}

static mw_status make_output(mw_graph *graph, mw_tensor number)
{
    MW_TRY(mw_builder_check_tensor(graph, number, "an output"));
    mw_image_tensor *tensor = mw_builder_tensor(graph, number);
    if (!number || tensor->role != MW_ROLE_SCRATCH || tensor->symmetric || tensor->capacity)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" cannot become an output: copy it first",
                       mw_builder_text(graph, tensor->name));
    tensor->role = MW_ROLE_OUTPUT;
    unsigned floats = tensor->dtype == MW_ANY_DTYPE ? MW_EXPECT_FLOAT : 0;
    return expect(graph,
                  (mw_image_expectation){number, 0, MW_EXPECT_DENSE | MW_EXPECT_ALIGNED | floats});
}

void mw_graph_output(mw_graph *graph, mw_tensor tensor)
{
    if (mw_builder_is_open(graph))
        mw_graph_require(graph, make_output(graph, tensor));
}
