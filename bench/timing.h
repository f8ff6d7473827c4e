/* What the benchmarks of whole launches share. */
#ifndef BENCH_TIMING_H
#define BENCH_TIMING_H

#include <stdio.h>
#include <stdlib.h>

#include "megaweave/program.h"

static inline void require(mw_status status)
{
    if (status != MW_OK) {
        fprintf(stderr, "%s\n", mw_last_error());
        exit(1);
    }
}

/* Destroys the graph. */
static inline mw_program *program_from(mw_workspace *workspace, mw_graph *graph)
{
    mw_image *image = NULL;
    mw_program *program = NULL;
    require(mw_graph_compile(graph, &image));
    require(mw_program_create(workspace, image, &program));
    mw_image_destroy(image);
    mw_graph_destroy(graph);
    return program;
}

static inline int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Sorts the values. */
static inline double median(double *values, int count)
{
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return values[count / 2];
}

#endif
