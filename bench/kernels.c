/* The kernels alone against the floor: whole experts, one to a thread at a time, with weights that
 * stream from ordinary pages. This is the tool for tuning src/kernels/body/tuning.h.
 *
 *     bench_kernels [WORD...]
 *
 * A word is a shape, a job or a dtype to keep, a number of rows an expert, or an instruction set.
 * Several sets are interleaved and printed side by side. */
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/sizes.h"
#include "floor.h"
#include "kernels/sets.h"

#define POOL_BYTES ((int64_t)768 << 20)

enum {
    ROUNDS = 9,
    MAX_WORDS = 16,
    MAX_ROWS = 1024,
    WIDEST = 2048
};

typedef enum job {
    DOT,
    BROADCAST,
    OUTER
} job;

static const char *const shape_names[] = {"granite", "qwen"};
static const char *const job_names[] = {"dot", "broadcast", "outer"};
static const char *const dtype_names[] = {"fp32", "bf16"};

typedef struct setting {
    int64_t hidden;
    int64_t intermediate;
    job job;
    mw_dtype dtype;
    int64_t rows;
} setting;

/* A thread's own buffers. The first three hold MAX_ROWS by WIDEST floats. */
typedef struct room {
    float *x;
    float *wide;
    float *narrow;
    void *packed;
    void *scratch;
} room;

static room *rooms;
static char *pool;
static int64_t pool_offset;

static void *allocate(int64_t bytes)
{
    void *memory = aligned_alloc(MW_CACHE_LINE, (size_t)bytes);
    if (!memory) {
        fprintf(stderr, "bench_kernels: out of memory\n");
        exit(1);
    }
    /* Small positive numbers in each dtype. */
    return memset(memory, 0x3c, (size_t)bytes);
}

/* The next bytes of the pool, which have long left the caches. */
static char *cold(int64_t bytes)
{
    if (pool_offset + bytes > POOL_BYTES)
        pool_offset = 0;
    pool_offset += bytes;
    return pool + pool_offset - bytes;
}

static void forward(const mw_kernels *kernels, setting s, const char *weights, room r)
{
    const int64_t h = s.hidden;
    const int64_t i = s.intermediate;
    const int64_t size = mw_float_size(s.dtype);
    const bool dot = s.job == DOT;
    mw_product p = {.rows = s.rows,
                    .k_size = h,
                    .columns = 2 * i,
                    .form = dot ? MW_FORM_DOT : MW_FORM_BROADCAST,
                    .weight_dtype = s.dtype,
                    .weights = weights,
                    .out = r.wide,
                    .weight_stride = dot ? h : 2 * i,
                    .out_stride = 2 * i};
    mw_microkernel_find(kernels, p.weight_dtype, p.form, MW_PRECISION_FLOAT32)
        ->pack(&p, &(mw_rows){.base = r.x, .stride = h, .dtype = s.dtype}, r.packed);
    mw_microkernel_find(kernels, p.weight_dtype, p.form, MW_PRECISION_FLOAT32)
        ->multiply(&p, r.packed, r.scratch);
    for (int64_t row = 0; row < s.rows; row++)
        kernels->activate(&(mw_activation){.limit = INFINITY},
                          &(mw_gated){r.wide + 2 * row * i, r.wide + (2 * row + 1) * i, 1, i},
                          r.narrow + row * i);
    p.k_size = i;
    p.columns = p.out_stride = h;
    p.weights = weights + 2 * i * h * size;
    p.weight_stride = dot ? i : h;
    mw_microkernel_find(kernels, p.weight_dtype, p.form, MW_PRECISION_FLOAT32)
        ->pack(&p, &(mw_rows){.base = r.narrow, .stride = i}, r.packed);
    mw_microkernel_find(kernels, p.weight_dtype, p.form, MW_PRECISION_FLOAT32)
        ->multiply(&p, r.packed, r.scratch);
}

static void add_gradients(const mw_kernels *kernels, setting s, char *weights, room r)
{
    const int64_t h = s.hidden;
    const int64_t i = s.intermediate;
    const mw_rows x = {.base = r.x, .stride = h, .dtype = s.dtype};
    const mw_rows inner = {.base = r.x, .stride = 2 * i};
    char *down = weights + 2 * i * h * mw_float_size(s.dtype);
    kernels->outer(&(mw_outer){s.rows, 2 * i, h, inner, x, weights, s.dtype, h, true}, r.scratch);
    kernels->outer(&(mw_outer){s.rows, h, i, x, inner, down, s.dtype, i, true}, r.scratch);
}

static int64_t expert_bytes(setting s)
{
    return 3 * s.hidden * s.intermediate * mw_float_size(s.dtype);
}

static void run_expert(const mw_kernels *kernels, setting s, char *weights)
{
    (s.job == OUTER ? add_gradients(kernels, s, weights, rooms[omp_get_thread_num()])
                    : forward(kernels, s, weights, rooms[omp_get_thread_num()]));
}

/* All inputs are equal, so every result has a closed form. */
static bool is_right(const mw_kernels *kernels, setting s)
{
    char *weights = memset(cold(expert_bytes(s)), 0x3c, (size_t)expert_bytes(s));
    float value = 0;
    float got = 0;
    kernels->convert(weights, s.dtype, 1, &value, MW_FLOAT32);
    run_expert(kernels, s, weights);
    const double g = (double)s.hidden * value * value;
    double want = g / (1 + exp(-g)) * g * (double)s.intermediate * value;
    got = rooms[0].wide[s.rows * s.hidden - 1];
    if (s.job == OUTER) {
        want = value + (double)s.rows * value * rooms[0].x[0];
        kernels->convert(weights, s.dtype, 1, &got, MW_FLOAT32);
    }
    return fabs(got / want - 1) < 4e-3;
}

/* The wait for the last thread is left out, as it is no fault of the kernels. */
static double seconds_an_expert(const mw_kernels *kernels, setting s, int64_t experts)
{
    char *weights = cold(experts * expert_bytes(s));
    int64_t busy = 0;
#pragma omp parallel for schedule(dynamic) reduction(+ : busy)
    for (int64_t e = 0; e < experts; e++) {
        const int64_t start = mw_now();
        run_expert(kernels, s, weights + e * expert_bytes(s));
        busy += mw_now() - start;
    }
    return (double)busy * 1e-9 / (double)(experts * omp_get_max_threads());
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double values[ROUNDS])
{
    qsort(values, ROUNDS, sizeof *values, by_value);
    return values[ROUNDS / 2];
}

static double read_rate(int pattern)
{
    const int64_t bytes = (int64_t)32 << 20;
    return bench_read_rate(omp_get_max_threads(), pattern, cold(bytes), bytes);
}

static int fastest_pattern(void)
{
    int best = 0;
    double best_rate = 0;
    printf("GB/s of each way of reading:");
    for (int pattern = 0; pattern < bench_read_patterns(); pattern++) {
        double rates[ROUNDS];
        for (int round = 0; round < ROUNDS; round++)
            rates[round] = read_rate(pattern);
        printf(" %.1f", median(rates) * 1e-9);
        if (median(rates) > best_rate) {
            best_rate = median(rates);
            best = pattern;
        }
    }
    printf("\n");
    return best;
}

/* A gradient's bytes count twice: they are read and written. */
static void measure(const mw_kernels **sets, int set_count, setting s, int pattern)
{
    const int threads = omp_get_max_threads();
    const double flops = 6.0 * (double)(s.rows * s.hidden * s.intermediate);
    const double bytes = (double)expert_bytes(s) * (s.job == OUTER ? 2 : 1);
    const int64_t experts = mw_min(threads * (1 + (int64_t)fmin(4e8 / flops, 4e7 / bytes)),
                                   POOL_BYTES / 2 / expert_bytes(s));
    double flop_rates[ROUNDS];
    double read_rates[ROUNDS];
    double shares[MAX_WORDS][ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        read_rates[round] = read_rate(pattern);
        flop_rates[round] = bench_flop_rate(threads, 1e8 * threads);
        const double floor = fmax(flops / flop_rates[round], bytes / read_rates[round]);
        for (int set = 0; set < set_count; set++)
            shares[set][round] = floor / seconds_an_expert(sets[set], s, experts);
    }
    printf(" %4ld rows (%3.0f GFLOP/s, %2.0f GB/s)", (long)s.rows, median(flop_rates) * 1e-9,
           median(read_rates) * 1e-9);
    for (int set = 0; set < set_count; set++) {
        if (!is_right(sets[set], s)) {
            fprintf(stderr, "bench_kernels: %s gives a wrong result\n", sets[set]->name);
            exit(1);
        }
        printf(" %3.0f%%", 100 * median(shares[set]));
    }
    printf("\n");
}

/* Sets the bit of `word` among `names`, if it is one of them. */
static bool pick(const char *word, const char *const *names, int count, unsigned *picked)
{
    for (int i = 0; i < count; i++) {
        if (strcmp(word, names[i]) == 0) {
            *picked |= 1U << i;
            return true;
        }
    }
    return false;
}

static bool is_picked(unsigned picked, int i)
{
    return !picked || picked >> i & 1;
}

static void make_rooms(const mw_kernels **sets, int set_count)
{
    const int64_t bytes = (int64_t)sizeof(float) * MAX_ROWS * WIDEST;
    int64_t scratch = 0;
    for (int set = 0; set < set_count; set++)
        scratch = mw_max(scratch, (int64_t)sets[set]->scratch_bytes);
    pool = allocate(POOL_BYTES);
    rooms = allocate(mw_round_up(omp_get_max_threads() * (int64_t)sizeof *rooms, MW_CACHE_LINE));
    for (int thread = 0; thread < omp_get_max_threads(); thread++)
        rooms[thread] = (room){allocate(bytes), allocate(bytes), allocate(bytes), allocate(bytes),
                               allocate(scratch)};
}

int main(int argc, char **argv)
{
    const mw_kernels *sets[MAX_WORDS];
    int64_t rows[MAX_WORDS] = {1, 2, 4, 32, 128};
    int set_count = 0;
    int row_count = 0;
    unsigned shapes = 0;
    unsigned jobs = 0;
    unsigned dtypes = 0;
    for (char **word = argv + 1; word < argv + argc; word++) {
        const int64_t number = strtol(*word, NULL, 10);
        if (pick(*word, shape_names, 2, &shapes) || pick(*word, job_names, 3, &jobs) ||
            pick(*word, dtype_names, 2, &dtypes))
            continue;
        if (number > 0 && number <= MAX_ROWS && row_count < MAX_WORDS) {
            rows[row_count++] = number;
        } else if (set_count == MAX_WORDS || mw_kernels_find(*word, &sets[set_count++]) != MW_OK) {
            fprintf(stderr, "bench_kernels: cannot use \"%s\"; see bench/kernels.c\n", *word);
            return 2;
        }
    }
    if (!set_count && mw_kernels_get(&sets[set_count++]) != MW_OK) {
        fprintf(stderr, "bench_kernels: %s\n", mw_last_error());
        return 1;
    }
    make_rooms(sets, set_count);
    /* New threads may share a core until the scheduler spreads them. */
    for (int64_t start = mw_now(); mw_now() - start < 1500000000;)
        bench_flop_rate(omp_get_max_threads(), 1e9);
    const int pattern = fastest_pattern();
    for (int i = 0; i < 12; i++) {
        const int job_index = i / 4;
        const int shape = i / 2 % 2;
        const int dtype = i % 2;
        if (!is_picked(jobs, job_index) || !is_picked(shapes, shape) || !is_picked(dtypes, dtype))
            continue;
        for (int r = 0; r < (row_count ? row_count : 5); r++) {
            printf("%-9s %-7s %s", job_names[job_index], shape_names[shape], dtype_names[dtype]);
            const setting s = {shape ? 2048 : 1024, shape ? 768 : 512, (job)job_index,
                               (mw_dtype)dtype, rows[r]};
            measure(sets, set_count, s, pattern);
        }
    }
    return 0;
}
