/* Usage: bench_replay [-s] [-t NANOSECONDS] [-r ROUNDS] [TEXT...]
 *
 * Prints how launches would scale to 16 and 64 workers, on simulated cores, and how close that
 * simulation comes to real launches of one and two. It takes the rows whose names begin with one of
 * the texts, or all. -s adds each row's stages, -t sets the cost of moving a cache line, and -r the
 * rounds. */
#include <stddef.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/sizes.h"
#include "replay/costs.h"
#include "replay/replay.h"
#include "replay/subjects.h"
#include "runtime/workspace.h"
#include "timing.h"

enum {
    MAX_ROUNDS = 41,
    NAME_BYTES = 48
};

/* The first three are only for rows that check the simulation. */
typedef enum contender {
    REAL_1,
    REAL_2,
    SIMULATED_2,
    SIMULATED_1,
    SIMULATED_16,
    SIMULATED_64,
    CONTENDERS
} contender;

static const int workers_of[CONTENDERS] = {1, 2, 2, 1, 16, 64};

typedef struct row {
    subject_spec spec;
    int rounds;
    bool is_checked;
    bool is_forward_only;
} row;

static const subject_shape granite = {"granite", 1024, 512, 32, 8};
static const subject_shape qwen = {"qwen", 2048, 768, 128, 8};
static const subject_shape mhc = {"4096", 4096};

/* The largest weights come first, so that their pool is filled once. */
static const row rows[] = {
    {{SUBJECT_STEP, &qwen, 1}, 3, .is_checked = true, .is_forward_only = true},
    {{SUBJECT_EXPERTS, &qwen, 1}, 7, .is_checked = true},
    {{SUBJECT_EXPERTS, &qwen, 16}, 3},
    {{SUBJECT_EXPERTS, &qwen, 16, .is_skewed = true}, 3},
    {{SUBJECT_EXPERTS, &qwen, 512}, 3},
    {{SUBJECT_EXPERTS, &qwen, 512, .is_skewed = true}, 3},
    {{SUBJECT_EXPERTS, &granite, 1}, 11, .is_checked = true},
    {{SUBJECT_EXPERTS, &granite, 1, .layout = MW_LAYOUT_IN_OUT}, 7},
    {{SUBJECT_EXPERTS, &granite, 16}, 5, .is_checked = true},
    {{SUBJECT_EXPERTS, &granite, 16, .is_skewed = true}, 5},
    {{SUBJECT_EXPERTS, &granite, 512}, 3, .is_checked = true},
    {{SUBJECT_EXPERTS, &granite, 512, .is_skewed = true}, 3},
    {{SUBJECT_EXPERTS, &granite, 4096}, 1, .is_forward_only = true},
    {{SUBJECT_BLOCK, &granite, 1}, 7},
    {{SUBJECT_BLOCK, &granite, 512}, 3},
    {{SUBJECT_GATE, &qwen, 1}, 7},
    {{SUBJECT_GATE, &qwen, 512}, 5},
    {{SUBJECT_MHC, &mhc, 1}, 7},
    {{SUBJECT_MHC, &mhc, 512}, 3},
};

enum {
    ROWS = sizeof rows / sizeof *rows
};

/* Its report's `span` and `alone` include the call around the launch. */
typedef struct samples {
    char name[NAME_BYTES];
    int rounds;
    bool is_checked;
    replay_report (*reports)[CONTENDERS];
} samples;

static replay_costs costs;

static replay_report run_once(subject *s, bool is_backward, contender who)
{
    replay_report report = {0};
    if (who >= SIMULATED_2)
        replay_next(&costs, NULL, &report);
    int64_t began = mw_now();
    subject_pass(s, is_backward, workers_of[who]);
    int64_t around = mw_now() - began - report.real;
    report.span += around;
    report.alone += around;
    return report;
}

/* The contenders take turns on the same routing, and must give the same bits. */
static void measure(mw_workspace *workspace, const row *r, samples *passes)
{
    int count = r->is_forward_only ? 1 : 2;
    contender first = r->is_checked ? REAL_1 : SIMULATED_1;
    subject *s = subject_create(workspace, &r->spec);
    subject_route(s);
    for (int pass = 0; pass < count; pass++)
        run_once(s, pass, SIMULATED_64);
    for (int round = 0; round < passes->rounds; round++) {
        uint64_t hashes[2] = {0};
        subject_route(s);
        for (contender who = first; who < CONTENDERS; who++) {
            for (int pass = 0; pass < count; pass++) {
                passes[pass].reports[round][who] = run_once(s, pass, who);
                if (who != first && hashes[pass] != subject_hash(s))
                    require(mw_fail(MW_ERROR_MISMATCH, "%s has other bits on %d workers",
                                    passes[pass].name, workers_of[who]));
                hashes[pass] = subject_hash(s);
            }
        }
    }
    subject_destroy(s);
}

static double field(const replay_report *report, size_t offset)
{
    return (double)*(const int64_t *)((const char *)report + offset);
}

/* The median over the rounds of one contender's field, divided by another's. */
static double ratio(const samples *s, contender a, size_t a_field, contender b, size_t b_field)
{
    double values[MAX_ROUNDS];
    for (int i = 0; i < s->rounds; i++)
        values[i] = field(&s->reports[i][a], a_field) / field(&s->reports[i][b], b_field);
    return median(values, s->rounds);
}

#define SPAN offsetof(replay_report, span)
#define WORK offsetof(replay_report, work)

/* The round with the median span. */
static const replay_report *typical(const samples *s, contender who)
{
    double spans[MAX_ROUNDS];
    for (int i = 0; i < s->rounds; i++)
        spans[i] = (double)s->reports[i][who].span;
    double middle = median(spans, s->rounds);
    int round = 0;
    while ((double)s->reports[round][who].span != middle)
        round++;
    return &s->reports[round][who];
}

static double microseconds(int64_t nanoseconds)
{
    return (double)nanoseconds * 1e-3;
}

static void print_scaling(const samples *s)
{
    printf("| %-40s | %8.0f |", s->name, microseconds(typical(s, SIMULATED_1)->span));
    for (contender who = SIMULATED_16; who < CONTENDERS; who++)
        printf(" %4.1fx | %3.0f%% | %+4.0f%% |", ratio(s, SIMULATED_1, SPAN, who, SPAN),
               100 * ratio(s, who, WORK, who, SPAN) / workers_of[who],
               100 * ratio(s, who, WORK, SIMULATED_1, WORK) - 100);
    const replay_report *most = typical(s, SIMULATED_64);
    printf(" %6.0f | %5.0f |\n", microseconds(most->span), microseconds(most->alone));
}

static void print_traffic(const samples *s)
{
    const replay_report *report = typical(s, SIMULATED_64);
    int hottest = 0;
    printf("| %-40s | %5lld |", s->name, (long long)report->tiles);
    for (int kind = 0; kind < REPLAY_LINE_KINDS; kind++) {
        const replay_traffic *traffic = &report->traffic[kind];
        printf(" %5lld/%-5lld |", (long long)traffic->writes, (long long)traffic->reads);
        hottest = traffic->most > report->traffic[hottest].most ? kind : hottest;
    }
    printf(" %5lld | %3.0f%% %s |\n", (long long)report->wakes,
           100 * (double)(report->traffic[hottest].most * costs.transfer) / (double)report->span,
           replay_line_names[hottest]);
}

static void print_check(const samples *s)
{
    if (s->is_checked)
        printf("| %-40s | %8.0f | %.2f | %8.0f | %.2f |\n", s->name,
               microseconds(typical(s, REAL_1)->span), ratio(s, SIMULATED_1, SPAN, REAL_1, SPAN),
               microseconds(typical(s, REAL_2)->span), ratio(s, SIMULATED_2, SPAN, REAL_2, SPAN));
}

static void print_stages(const samples *s)
{
    const replay_report *report = typical(s, SIMULATED_64);
    for (int i = 0; i < REPLAY_MAX_STAGES; i++) {
        const replay_stage *stage = &report->stages[i];
        if (stage->tiles)
            printf("| %-40s | %-26s | %5lld | %8.1f | %8.1f | %7.1f | %8.0f | %8.0f |\n", s->name,
                   stage->name, (long long)stage->tiles, microseconds(stage->began),
                   microseconds(stage->ended), microseconds(stage->longest),
                   microseconds(stage->work),
                   microseconds(typical(s, SIMULATED_1)->stages[i].work));
    }
}

static void print_table(const char *title, const char *columns, void (*print)(const samples *),
                        const samples *all, int count)
{
    printf("\n%s\n\n| Pass | %s |\n|---|---|", title, columns);
    for (const char *bar = columns; (bar = strchr(bar, '|')); bar++)
        printf("---|");
    printf("\n");
    for (int i = 0; i < count; i++)
        print(&all[i]);
}

static void write_name(const subject_spec *spec, bool is_backward, char *name)
{
    static const char *const kinds[] = {"experts", "gate", "block", "mHC", "step"};
    snprintf(name, NAME_BYTES, "%s %s T=%lld%s%s, %s", kinds[spec->kind], spec->shape->name,
             (long long)spec->tokens, spec->is_skewed ? " skewed" : "",
             spec->layout == MW_LAYOUT_IN_OUT ? " in_out" : "",
             is_backward ? "backward" : "forward");
}

static bool is_chosen(const subject_spec *spec, char *const *texts)
{
    char name[NAME_BYTES];
    write_name(spec, false, name);
    bool chosen = !*texts;
    for (; *texts; texts++)
        chosen |= strncmp(name, *texts, strlen(*texts)) == 0;
    return chosen;
}

static int measure_rows(char *const *texts, int rounds, samples *all)
{
    static replay_report reports[2 * ROWS][MAX_ROUNDS][CONTENDERS];
    int count = 0;
    mw_workspace *workspace = NULL;
    require(mw_workspace_create(NULL, &workspace));
    /* Left to itself, the system often wakes the second worker on the first one's core. */
    replay_move_to(1);
    mw_pool_run(&workspace->pool, 2, replay_nothing, NULL);
    replay_move_to(0);
    for (const row *r = rows; r < rows + ROWS; r++) {
        if (!is_chosen(&r->spec, texts))
            continue;
        samples *passes = &all[count];
        for (int pass = 0; pass < (r->is_forward_only ? 1 : 2); pass++, count++) {
            all[count] = (samples){"", rounds ? rounds : r->rounds, r->is_checked, reports[count]};
            write_name(&r->spec, pass, all[count].name);
        }
        measure(workspace, r, passes);
    }
    mw_workspace_destroy(workspace);
    return count;
}

int main(int argc, char **argv)
{
    bool with_stages = false;
    int64_t transfer = 0;
    int64_t rounds = 0;
    for (int option = 0; (option = getopt(argc, argv, "st:r:")) != -1;) {
        if (option == '?')
            return 2;
        if (option == 's')
            with_stages = true;
        else
            *(option == 't' ? &transfer : &rounds) = mw_max(1, strtoll(optarg, NULL, 10));
    }
    costs = replay_measure_costs(transfer);
    printf(
        "\nCosts in ns: a cache line's transfer %lld, a system call %lld, waking a sleeper %lld, "
        "and until it runs %lld\n",
        (long long)costs.transfer, (long long)costs.syscall, (long long)costs.wake,
        (long long)costs.rise);
    samples all[2 * ROWS];
    int count = measure_rows(argv + optind, (int)mw_min(rounds, MAX_ROUNDS), all);
    if (!count)
        require(mw_fail(MW_ERROR_ARGUMENT, "no row's name begins with \"%s\"", argv[optind]));
    print_table("SIMULATED scaling, bf16",
                "1 worker, µs | 16 workers | Busy | Extra work | 64 workers | Busy | Extra work | "
                "µs | Serial, µs",
                print_scaling, all, count);
    print_table("SIMULATED transfers of shared cache lines on 64 workers, for writes/reads",
                "Tiles | Ready bits | Runs | Events | Eventcount | Launch | Pool | Wakes | "
                "Busiest line, share of the time",
                print_traffic, all, count);
    print_table(
        "The simulation against real launches",
        "1 worker, real µs | Simulated over real | 2 workers, real µs | Simulated over real",
        print_check, all, count);
    if (with_stages)
        print_table("SIMULATED stages on 64 workers, in µs",
                    "Stage | Tiles | Began | Ended | Longest | Work | Work of one worker",
                    print_stages, all, count);
    return 0;
}
