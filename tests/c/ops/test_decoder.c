/* Attention and rotary frequencies, against float64. */
#include <math.h>
#include <stdlib.h>

#include "support/graphs.h"

enum {
    TOKENS = 600,
    FIRST = 7, /* The sequence begins in the middle of a page. */
    SLOTS = 20 * MW_CACHE_PAGE,
    HEADS = 6,
    MAX_ROW = HEADS * 72
};

typedef struct form {
    int64_t key_heads, key_size, value_size, window;
    mw_dtype dtype;
    bool has_sinks;
} form;

typedef struct layer {
    form form;
    mw_program *program;
    mw_tensor in[3], slots, cache, sinks, out;
    mw_view memory;
} layer;

static float inputs[3][TOKENS * MAX_ROW];
static float sinks[HEADS] = {3, -1, 0, 9, 2, -40};

static layer layer_of(mw_workspace *workspace, form f)
{
    const char *const names[] = {"q", "k", "v"};
    const int64_t columns[] = {HEADS * f.key_size, f.key_heads * f.key_size,
                               f.key_heads * f.value_size};
    mw_graph *g = new_graph(1);
    layer l = {f};
    l.slots = TENSOR(g, "slots", .role = MW_ROLE_INPUT, .dtype = MW_INT64, .columns = 3);
    for (int i = 0; i < 3; i++)
        l.in[i] =
            TENSOR(g, names[i], .role = MW_ROLE_INPUT, .columns = columns[i], .like = l.slots);
    l.cache = TENSOR(g, "cache", .role = MW_ROLE_OUTPUT, .dtype = f.dtype, .rows = f.key_heads);
    if (f.has_sinks)
        l.sinks = TENSOR(g, "sinks", .role = MW_ROLE_WEIGHT, .rows = 1, .columns = HEADS);
    l.out = mw_graph_attention(g, SPEC(mw_attention_spec, "attention", l.in[0], l.in[1], l.in[2],
                                       l.slots, l.cache, HEADS, f.key_heads, .scale = 0.3F,
                                       .window = f.window, .sinks = l.sinks));
    mw_graph_output(g, l.out);
    l.program = program_of(workspace, g);
    const int64_t row = SLOTS * mw_attention_slot_elements(f.key_size, f.value_size);
    l.memory = (mw_view){calloc((size_t)(f.key_heads * row), mw_dtype_size(f.dtype)), f.dtype,
                         .columns = row};
    return l;
}

static mw_status attend(const layer *l, int64_t first_slot, int first, int count, int workers,
                        float *out)
{
    static int64_t slots[TOKENS][3];
    for (int i = 0; i < count; i++) {
        slots[i][0] = first_slot + first + i;
        slots[i][1] = first_slot;
        slots[i][2] = slots[i][0] + 1;
    }
    const form f = l->form;
    return mw_program_run(
        l->program, SPEC(mw_call,
                         ARGUMENTS({l->slots, {slots, MW_INT64, count}},
                                   {l->in[0], {inputs[0] + first * f.key_size * HEADS}},
                                   {l->in[1], {inputs[1] + first * f.key_size * f.key_heads}},
                                   {l->in[2], {inputs[2] + first * f.value_size * f.key_heads}},
                                   {l->cache, l->memory}, {l->sinks, {sinks}},
                                   {l->out, {out + first * f.value_size * HEADS}}),
                         .options = SPEC(mw_launch_options, .workers = workers, .checked = 1)));
}

static void check_head(form f, int64_t token, int64_t head, const float *actual)
{
    const int64_t key_head = head / (HEADS / f.key_heads);
    double sums[MAX_ROW] = {0};
    double total = f.has_sinks ? exp((double)sinks[head]) : 0;
    for (int64_t t = f.window && token >= f.window ? token - f.window + 1 : 0; t <= token; t++) {
        double score = 0;
        for (int64_t i = 0; i < f.key_size; i++)
            score += (double)inputs[0][(token * HEADS + head) * f.key_size + i] *
                     inputs[1][(t * f.key_heads + key_head) * f.key_size + i];
        total += exp(0.3 * score);
        for (int64_t i = 0; i < f.value_size; i++)
            sums[i] +=
                exp(0.3 * score) * inputs[2][(t * f.key_heads + key_head) * f.value_size + i];
    }
    for (int64_t i = 0; i < f.value_size; i++)
        assert_true(fabs(actual[(token * HEADS + head) * f.value_size + i] - sums[i] / total) <
                    1e-5);
}

static void attention_is_accurate_and_has_the_same_bits_in_any_calls(void **state)
{
    static const form forms[] = {{2, 64, 64, 0, MW_FLOAT32, false},
                                 {6, 10, 72, 0, MW_BFLOAT16, true},
                                 {1, 33, 5, 290, MW_FLOAT16, true}};
    static const int counts[] = {1, 2, 250, 1, 1, 4, 260, 1, 3, 77};
    static float whole[TOKENS * MAX_ROW];
    static float in_steps[TOKENS * MAX_ROW];
    mw_workspace *workspace = NULL;
    (void)state;
    /* Sixteenths, which a cache of any dtype holds exactly. */
    for (int i = 0; i < 3 * TOKENS * MAX_ROW; i++)
        inputs[i % 3][i / 3] = roundf(24 * sinf((float)i * (float)i)) / 16;
    assert_ok(mw_workspace_create(NULL, &workspace));
    for (size_t f = 0; f < COUNT_OF(forms); f++) {
        layer l = layer_of(workspace, forms[f]);
        assert_ok(attend(&l, 0, 0, TOKENS, 2, whole));
        for (int i = 0, first = 0; first < TOKENS; first += counts[i++])
            assert_ok(attend(&l, FIRST, first, counts[i], 1 + i % 5, in_steps));
        assert_memory_equal(whole, in_steps, sizeof whole);
        for (int token = 0; token < TOKENS; token += 37)
            check_head(forms[f], token, token % HEADS, whole);
        assert_fails(attend(&l, SLOTS, 0, 1, 1, whole), MW_ERROR_ARGUMENT, "the cache has 640");
        mw_program_destroy(l.program);
        free(l.memory.data);
    }
    mw_workspace_destroy(workspace);
}

/* The share of a pair's frequency that scaling by 4 leaves, with 32 pairs and a theta of 10,000. */
static double share_left(mw_rope_scaling scaling, int exact_range, int pair)
{
    float frequencies[32];
    assert_ok(mw_rope_frequencies(
        SPEC(mw_rope_options, 32, 1e4, scaling, 4, 4096, .exact_range = exact_range), frequencies));
    return frequencies[pair] / pow(1e4, -pair / 32.0);
}

static void frequencies_follow_each_scaling(void **state)
{
    /* The pairs with 32 turns and with one. */
    const double low = 8 * log10(4096 / (64 * M_PI));
    const double high = 8 * log10(4096 / (2 * M_PI));
    const double turns = 4096 * pow(1e4, -20 / 32.0) / (2 * M_PI);
    const double cases[][2] = {
        {share_left(MW_ROPE_PLAIN, 0, 31), 1},
        {share_left(MW_ROPE_LINEAR, 0, 3), 0.25},
        {share_left(MW_ROPE_YARN, 0, 10), 1},
        {share_left(MW_ROPE_YARN, 0, 15), 1 - 0.75 * 5 / 13},
        {share_left(MW_ROPE_YARN, 1, 15), 1 - 0.75 * (15 - low) / (high - low)},
        {share_left(MW_ROPE_LLAMA3, 0, 20), 0.25 + 0.75 * (turns - 1) / 3},
        {share_left(MW_ROPE_LLAMA3, 0, 31), 0.25}};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_true(fabs(cases[i][0] - cases[i][1]) < 1e-6);
    assert_fails(mw_rope_frequencies(SPEC(mw_rope_options, 1, 1), &(float){0}), MW_ERROR_ARGUMENT,
                 "theta above 1");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_is_accurate_and_has_the_same_bits_in_any_calls),
        cmocka_unit_test(frequencies_follow_each_scaling)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
