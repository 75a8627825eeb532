// A linear layer, and a whole decoder layer of Llama's form, for inference.
// The Python classes in layer.py describe the arguments. With `is_half`, inputs, weights and outputs are in bf16, and
// otherwise in fp32. Biases and gains are always in fp32.

#include "flash.h"

// ROWS inputs are multiplied by DEPTH words of a tile of the weights at a time, which fit the nearest caches.
// An operation on fewer than SMALL numbers takes one thread.
enum { ROWS = 192, DEPTH = 768, SMALL = 1 << 15 };

// `tiles` is [tiles, depth, TILE] words. If it is gated, each tile of the gate comes before that of the same columns.
typedef struct {
    const float *tiles, *bias;
    int64_t depth, columns, is_gated, is_half;
} Linear;

// A layer that has no norms for its heads has null gains for them.
typedef struct {
    Linear to_heads, from_heads, up, down;
    const float *first_gains, *second_gains, *query_gains, *key_gains;
    double epsilon;
} Layer;

// What the layers of one pass share. The keys and values of row sources[n] go to slots[n] of the cache.
typedef struct {
    Layout layout;
    const float *cosines, *sines;
    const int64_t *sources, *slots;
    float *scratch[3];
    int64_t stores, parts;
} Pass;

int tile_size(void) { return TILE; }
int has_pairs(void) { return PAIRS; }

INLINE float get(const void *numbers, int64_t at, bool is_half) {
    if (!is_half) return ((const float *)numbers)[at];
    return ((union { uint32_t bits; float number; }){(uint32_t)((const uint16_t *)numbers)[at] << 16}).number;
}

INLINE void put(void *numbers, int64_t at, float number, bool is_half) {
    if (is_half) ((uint16_t *)numbers)[at] = (((union { float number; uint32_t bits; }){number}).bits + 0x8000) >> 16;
    else ((float *)numbers)[at] = number;
}

INLINE void panels(const float *inputs, int rows, int depth, const float *weights, float *sums, bool is_paired) {
    int passes = (rows + HEIGHT - 1) / HEIGHT;
    for (int64_t k = 0, row; k < depth; k += DEPTH) {
        int64_t part = least(DEPTH, depth - k);
        Product p = {inputs + k, weights + k * TILE, sums, part, depth, 1, TILE, k > 0,
                     (const char *)(weights + (k + part) * TILE), (TILE * sizeof(float) + passes - 1) / passes};
        for (row = 0; row + HEIGHT <= rows; row += HEIGHT) panel(&p, row, 0, HEIGHT, VECTORS, is_paired);
        if (row + 4 <= rows) panel(&p, row, 0, 4, VECTORS, is_paired), row += 4;
        if (row + 2 <= rows) panel(&p, row, 0, 2, VECTORS, is_paired), row += 2;
        if (row < rows) panel(&p, row, 0, 1, VECTORS, is_paired);
    }
}

// sums [rows, TILE] is the product with one tile. The weights stream from memory once, while it multiplies.
static void multiply(const Linear *layer, const float *inputs, int rows, int64_t tile, float *sums) {
    const float *weights = layer->tiles + tile * layer->depth * TILE;
    if (layer->is_half) panels(inputs, rows, layer->depth, weights, sums, true);
    else panels(inputs, rows, layer->depth, weights, sums, false);
    for (int at = 0; layer->bias && at < rows * TILE; at += LANES) AT(sums + at) += AT(layer->bias + tile * TILE + at % TILE);
}

INLINE Floats silu(Floats x) {
    Floats small = exponential(-larger(x, -x));
    return where(x > 0, x, x * small) / (1 + small);
}

// inputs [rows, depth] give outputs [rows, columns], to which `residual` is added unless it is null.
void linear(const Linear *layer, const float *inputs, const void *residual, void *outputs, int rows, int threads) {
    int64_t columns = layer->columns;
    bool is_half = layer->is_half;
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
    for (int64_t column = 0; column < columns; column += TILE)
        for (int64_t first = 0; first < rows; first += ROWS) {
            float sums[ROWS * TILE] ALIGNED, ups[ROWS * TILE] ALIGNED;
            int count = least(ROWS, rows - first), width = least(TILE, columns - column);
            int64_t tile = column / TILE << layer->is_gated;
            multiply(layer, inputs + first * layer->depth, count, tile, sums);
            if (layer->is_gated) {
                multiply(layer, inputs + first * layer->depth, count, tile + 1, ups);
                for (int at = 0; at < count * TILE; at += LANES) AT(sums + at) = silu(AT(sums + at)) * AT(ups + at);
            }
            for (int64_t r = 0, at = first * columns + column; r < count; r++, at += columns) {
                float *own = sums + r * TILE;
                if (residual)
                    for (int c = 0; c < width; c++) own[c] += get(residual, at + c, is_half);
                for (int c = 0; c < width; c++) put(outputs, at + c, own[c], is_half);
            }
        }
}

// The `size` numbers from `at` on are divided by their root mean square, and multiplied by the gains.
static void normalise(const Layer *layer, const float *gains, int size, const void *inputs, void *outputs, int64_t at) {
    bool is_half = layer->down.is_half;
    float numbers[size], squares = 0;
    for (int d = 0; d < size; d++) numbers[d] = get(inputs, at + d, is_half);
#pragma omp simd reduction(+ : squares)
    for (int d = 0; d < size; d++) squares += numbers[d] * numbers[d];
    float scale = 1 / sqrtf(squares / size + (float)layer->epsilon);
    for (int d = 0; d < size; d++) put(outputs, at + d, numbers[d] * scale * gains[d], is_half);
}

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
            const float *gains = head < queries ? layer->query_gains : layer->key_gains;
            if (gains) normalise(layer, gains, size, heads, heads, at);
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

static void rms_norm(const Layer *layer, const float *gains, const void *inputs, void *outputs, int rows, int threads) {
    int64_t size = layer->down.columns;
#pragma omp parallel for num_threads(threads) if (rows * size >= SMALL)
    for (int64_t row = 0; row < rows; row++) normalise(layer, gains, size, inputs, outputs, row * size);
}

// It changes `hidden` [rows, columns] in place.
void decoder_layer(const Layer *layer, const Pass *pass, const Heads *stored, void *hidden, int threads) {
    float *narrow = pass->scratch[0], *wide = pass->scratch[1];
    int rows = pass->layout.queries;
    rms_norm(layer, layer->first_gains, hidden, narrow, rows, threads);
    linear(&layer->to_heads, narrow, NULL, wide, rows, threads);
    attend(layer, pass, stored, wide, narrow, threads);
    linear(&layer->from_heads, narrow, hidden, hidden, rows, threads);
    rms_norm(layer, layer->second_gains, hidden, narrow, rows, threads);
    linear(&layer->up, narrow, NULL, wide, rows, threads);
    linear(&layer->down, wide, hidden, hidden, rows, threads);
}
