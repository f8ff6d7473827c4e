/* The small language model of decoder.c: its random weights, and its logits in float64. */
#ifndef DECODER_MODEL_H
#define DECODER_MODEL_H

#include <math.h>
#include <stdint.h>
#include <string.h>

enum {
    VOCABULARY = 256,
    HIDDEN = 128,
    LAYERS = 3,
    KEY_HEADS = 2,
    GROUP = 2, /* Heads of queries for each head of keys. */
    HEAD_SIZE = 32,
    KEYS = KEY_HEADS * HEAD_SIZE,
    EXPERTS = 8,
    INNER = 64,
    TOKENS = 64,
    THETA = 10000
};

typedef struct layer_weights {
    float q[HIDDEN * HIDDEN], k[KEYS * HIDDEN], v[KEYS * HIDDEN], o[HIDDEN * HIDDEN];
    float router[EXPERTS * HIDDEN];
    float gate[EXPERTS * INNER * HIDDEN], up[EXPERTS * INNER * HIDDEN];
    float down[EXPERTS * HIDDEN * INNER];
} layer_weights;

static union {
    struct {
        float table[VOCABULARY * HIDDEN], head[VOCABULARY * HIDDEN];
        layer_weights layers[LAYERS];
    };
    float all[sizeof(layer_weights) / sizeof(float) * LAYERS + 2L * VOCABULARY * HIDDEN];
} weights;

static void draw_weights(void)
{
    uint32_t state = 1;
    for (size_t i = 0; i < sizeof weights.all / sizeof *weights.all; i++) {
        state = state * 1664525 + 1013904223;
        weights.all[i] = ((float)(state >> 8) / (1 << 24) - 0.5F) / 3;
    }
}

static void add_product(const float *matrix, int rows, int columns, const double *in, double *out)
{
    for (int i = 0; i < rows * columns; i++)
        out[i / columns] += matrix[i] * in[i % columns];
}

static void normalise(const double *in, double *out)
{
    double squares = 0;
    for (int i = 0; i < HIDDEN; i++)
        squares += in[i] * in[i];
    for (int i = 0; i < HIDDEN; i++)
        out[i] = in[i] / sqrt(squares / HIDDEN + 1e-6);
}

static void turn(double *heads, int count, int position)
{
    for (double *head = heads; head < heads + count; head += HEAD_SIZE)
        for (int i = 0; i < HEAD_SIZE / 2; i++) {
            const double angle = position * pow(THETA, -2.0 * i / HEAD_SIZE);
            const double a = head[i];
            const double b = head[i + HEAD_SIZE / 2];
            head[i] = a * cos(angle) - b * sin(angle);
            head[i + HEAD_SIZE / 2] = b * cos(angle) + a * sin(angle);
        }
}

static void add_attention(int layer, int position, double *x)
{
    static double keys[LAYERS][TOKENS][KEYS], values[LAYERS][TOKENS][KEYS];
    const layer_weights *w = &weights.layers[layer];
    double n[HIDDEN], q[HIDDEN] = {0}, attended[HIDDEN] = {0};
    normalise(x, n);
    add_product(w->q, HIDDEN, HIDDEN, n, q);
    add_product(w->k, KEYS, HIDDEN, n, keys[layer][position]);
    add_product(w->v, KEYS, HIDDEN, n, values[layer][position]);
    turn(q, HIDDEN, position);
    turn(keys[layer][position], KEYS, position);
    for (int head = 0; head < HIDDEN; head += HEAD_SIZE) {
        const int key = head / HEAD_SIZE / GROUP * HEAD_SIZE;
        double sum = 0;
        for (int seen = 0; seen <= position; seen++) {
            double score = 0;
            for (int i = 0; i < HEAD_SIZE; i++)
                score += q[head + i] * keys[layer][seen][key + i] / sqrt(HEAD_SIZE);
            sum += exp(score);
            for (int i = 0; i < HEAD_SIZE; i++)
                attended[head + i] += exp(score) * values[layer][seen][key + i];
        }
        for (int i = 0; i < HEAD_SIZE; i++)
            attended[head + i] /= sum;
    }
    add_product(w->o, HIDDEN, HIDDEN, attended, x);
}

/* The two best, weighted by the softmax of their logits. */
static void add_experts(const layer_weights *w, double *x)
{
    double n[HIDDEN], logits[EXPERTS] = {0};
    int best[2] = {0, -1};
    normalise(x, n);
    add_product(w->router, EXPERTS, HIDDEN, n, logits);
    for (int e = 0; e < EXPERTS; e++)
        best[0] = logits[e] > logits[best[0]] ? e : best[0];
    for (int e = 0; e < EXPERTS; e++)
        best[1] = e != best[0] && (best[1] < 0 || logits[e] > logits[best[1]]) ? e : best[1];
    for (int slot = 0; slot < 2; slot++) {
        const int first = best[slot] * INNER * HIDDEN;
        const double share = 1 / (1 + exp(logits[best[!slot]] - logits[best[slot]]));
        double gate[INNER] = {0}, up[INNER] = {0};
        add_product(w->gate + first, INNER, HIDDEN, n, gate);
        add_product(w->up + first, INNER, HIDDEN, n, up);
        for (int i = 0; i < INNER; i++)
            up[i] *= share * gate[i] / (1 + exp(-gate[i]));
        add_product(w->down + first, HIDDEN, INNER, up, x);
    }
}

/* Call it once for each position, in order. */
static void exact_logits(int64_t id, int position, double *logits)
{
    double x[HIDDEN];
    for (int i = 0; i < HIDDEN; i++)
        x[i] = weights.table[id * HIDDEN + i];
    for (int layer = 0; layer < LAYERS; layer++) {
        add_attention(layer, position, x);
        add_experts(&weights.layers[layer], x);
    }
    normalise(x, x);
    memset(logits, 0, VOCABULARY * sizeof *logits);
    add_product(weights.head, VOCABULARY, HIDDEN, x, logits);
}

#endif
