// The products of a linear layer, with one factor laid out in tiles of columns.

#include "linear.h"

// ROWS inputs are multiplied by DEPTH words of a tile at a time, which fit the nearest caches. BAND words of each tile
// are laid out at a time.
enum { ROWS = 192, DEPTH = 768, BAND = 32 };

int tile_size(void) { return TILE; }
int has_pairs(void) { return PAIRS; }

// A matrix's numbers, with its strides in them. One of the strides is 1.
typedef struct {
    const void *numbers;
    int64_t depth, columns, step, column, is_half;
} Matrix;

INLINE uint32_t word_at(const Matrix *matrix, int64_t at, int64_t step, bool has_next, bool is_paired) {
    uint32_t first = bits_of(get(matrix->numbers, at, matrix->is_half));
    if (!is_paired) return first;
    uint32_t second = has_next ? bits_of(get(matrix->numbers, at + step, matrix->is_half)) : 0;
    return (first + 0x8000) >> 16 | ((second + 0x8000) & 0xffff0000);
}

// Both loops read the matrix along its memory. What lies past its edges is 0.
INLINE void pack_band(Matrix matrix, int64_t column, int64_t word, int words, Word *band, bool is_paired) {
    int width = least(TILE, matrix.columns - column), whole = least(words, (matrix.depth >> is_paired) - word);
    int64_t first = (word << is_paired) * matrix.step + column * matrix.column, next = matrix.step << is_paired;
    if (width < TILE) memset(band, 0, sizeof(Word) * words * TILE);
    if (matrix.column == 1)
        for (int k = 0; k < whole; k++)
            for (int c = 0; c < width; c++)
                band[k * TILE + c] = word_at(&matrix, first + k * next + c, matrix.step, true, is_paired);
    else
        for (int c = 0; c < width; c++) {
            uint32_t own[BAND];
            for (int k = 0; k < whole; k++)
                own[k] = word_at(&matrix, first + c * matrix.column + (k << is_paired), 1, true, is_paired);
            for (int k = 0; k < whole; k++) band[k * TILE + c] = own[k];
        }
    for (int c = 0; c < width && whole < words; c++)
        band[whole * TILE + c] = word_at(&matrix, first + whole * next + c * matrix.column, 0, false, is_paired);
}

// Lays a matrix [depth, columns] out as `tiles`.
void pack(const Matrix *matrix, Word *tiles, int is_paired, int threads) {
    int64_t depth = (matrix->depth + is_paired) >> is_paired, bands = (depth + BAND - 1) / BAND;
    int64_t count = (matrix->columns + TILE - 1) / TILE;
#pragma omp parallel for num_threads(threads)
    for (int64_t n = 0; n < count * bands; n++) {
        int64_t tile = matrix->column == 1 ? n % count : n / bands;
        int64_t word = BAND * (matrix->column == 1 ? n / count : n % bands);
        Word *band = tiles + (tile * depth + word) * TILE;
        if (is_paired) pack_band(*matrix, tile * TILE, word, least(BAND, depth - word), band, true);
        else pack_band(*matrix, tile * TILE, word, least(BAND, depth - word), band, false);
    }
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
    for (int at = 0; layer->bias && at < rows * TILE; at += LANES)
        AT(sums + at) += AT(layer->bias + tile * TILE + at % TILE);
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

INLINE void multiply_tiles(const float *left, const float *right, int depth, float *sums, bool is_paired) {
    for (int64_t k = 0; k < depth; k += DEPTH) {
        int64_t part = least(DEPTH, depth - k);
        Product p = {left + k * TILE, right + k * TILE, sums, part, 1, TILE, TILE, k > 0,
                     (const char *)(right + (k + part) * TILE), HEIGHT * sizeof(float)};
        for (int row = 0; row < TILE; row += HEIGHT) panel(&p, row, 0, HEIGHT, VECTORS, is_paired);
    }
}

// `gradient` [left's columns, right's columns] is raised by the product of the first's transpose with the second.
void add_gradient(const Linear *left, const Linear *right, float *gradient, int threads) {
    int64_t rows = left->columns, columns = right->columns, depth = left->depth;
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
    for (int64_t row = 0; row < rows; row += TILE)
        for (int64_t column = 0; column < columns; column += TILE) {
            float sums[TILE * TILE] ALIGNED, *corner = gradient + row * columns + column;
            int height = least(TILE, rows - row), width = least(TILE, columns - column);
            for (int r = 0; r < height; r++)
                for (int c = 0; c < width; c += 16) __builtin_prefetch(corner + r * columns + c, 1, 2);
            const float *tiles[] = {left->tiles + row * depth, right->tiles + column * depth};
            if (left->is_half) multiply_tiles(tiles[0], tiles[1], depth, sums, true);
            else multiply_tiles(tiles[0], tiles[1], depth, sums, false);
            for (int r = 0; r < height; r++)
                for (int c = 0; c < width; c++) corner[r * columns + c] += sums[r * TILE + c];
        }
}
