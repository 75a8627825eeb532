// A whole decoder layer of Llama's form, for inference. The Python classes in layer.py describe the arguments.

#include "flash.h"
#include "linear.h"
#include "norm.h"

// A layer that has no norms for its heads has null gains for them.
typedef struct {
    Linear to_heads, from_heads, up, down;
    Norm first_norm, second_norm, query_norm, key_norm;
} Layer;

// What the layers of one pass share. The keys and values of row sources[n] go to slots[n] of the cache.
typedef struct {
    Layout layout;
    const float *cosines, *sines;
    const int64_t *sources, *slots;
    float *scratch[3];
    int64_t stores, parts;
} Pass;

// RoPE, in place, on the head that starts `at`.
static void rotate(const Pass *pass, int64_t row, void *heads, int64_t at, bool is_half) {
    int size = pass->layout.size, half = size / 2;
    const float *cosines = pass->cosines + row * size, *sines = pass->sines + row * size;
    float own[size], turned[size];
    for (int d = 0; d < size; d++) own[d] = get(heads, at + d, is_half);
    for (int d = 0; d < half; d++) turned[d] = -own[half + d], turned[half + d] = own[d];
    for (int d = 0; d < size; d++) put(heads, at + d, own[d] * cosines[d] + turned[d] * sines[d], is_half);
}

// A row of `heads` has its query heads, key heads and value heads. `stored` are the layer's cached keys and values.
static void attend(const Layer *layer, const Pass *pass, const Heads *stored, void *heads, void *mixed, int threads) {
    const Layout *layout = &pass->layout;
    int64_t size = layout->size, keys = layout->key_heads, queries = keys * layout->group, rows = layout->queries;
    bool is_half = layer->down.is_half, is_large = rows * queries * size >= SMALL;
    Heads inputs[] = {{heads, size, layer->to_heads.columns, stored->bytes}, stored[0], stored[1]};
#pragma omp parallel for num_threads(threads) if (is_large)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t head = 0, at = row * inputs->token; head < queries + keys; head++, at += size) {
            const Norm *norm = head < queries ? &layer->query_norm : &layer->key_norm;
            if (norm->gains) normalise(norm, heads, heads, at);
            rotate(pass, row, heads, at, is_half);
        }
#pragma omp parallel for num_threads(threads) if (is_large)
    for (int64_t head = 0; head < 2 * keys; head++)
        for (int64_t n = 0; n < pass->stores; n++)
            memcpy((char *)address(&stored[head / keys], head % keys, pass->slots[n]),
                   address(inputs, queries + head, pass->sources[n]), size * stored->bytes);
    float *output = pass->scratch[2];
    flash_forward(layout, inputs, output, mixed, pass->parts, threads);  // The logsumexp is not needed.
#pragma omp parallel for num_threads(threads) if (is_large)
    for (int64_t at = 0; at < rows * queries * size; at++) put(mixed, at, output[at], is_half);
}

// It changes `hidden` [rows, columns] in place.
void decoder_layer(const Layer *layer, const Pass *pass, const Heads *stored, void *hidden, int threads) {
    float *narrow = pass->scratch[0], *wide = pass->scratch[1];
    int rows = pass->layout.queries;
    rms_norm(&layer->first_norm, hidden, narrow, rows, threads);
    linear(&layer->to_heads, narrow, NULL, wide, rows, threads);
    attend(layer, pass, stored, wide, narrow, threads);
    linear(&layer->from_heads, narrow, hidden, hidden, rows, threads);
    rms_norm(&layer->second_norm, hidden, narrow, rows, threads);
    linear(&layer->up, narrow, NULL, wide, rows, threads);
    linear(&layer->down, wide, hidden, hidden, rows, threads);
}
