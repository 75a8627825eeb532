// An RMS norm and its gradient, each in one pass over the rows.

#include "norm.h"

// Gives the row that starts `at`, divided by its root mean square, and returns the factor.
static float read_row(const Norm *norm, const void *inputs, int64_t at, float *restrict row) {
    int size = norm->size;
    bool is_half = norm->reads_half;
    float squares = 0;
    for (int d = 0; d < size; d++) row[d] = get(inputs, at + d, is_half);
#pragma omp simd reduction(+ : squares)
    for (int d = 0; d < size; d++) squares += row[d] * row[d];
    float scale = 1 / sqrtf(squares / size + (float)norm->epsilon);
    for (int d = 0; d < size; d++) row[d] *= scale;
    return scale;
}

void normalise(const Norm *norm, const void *inputs, void *outputs, int64_t at) {
    const Norm own = *norm;
    float row[own.size];
    read_row(norm, inputs, at, row);
    for (int d = 0; d < own.size; d++) put(outputs, at + d, row[d] * own.gains[d], own.writes_half);
}

void rms_norm(const Norm *norm, const void *inputs, void *outputs, int rows, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * norm->size >= SMALL)
    for (int64_t row = 0; row < rows; row++) normalise(norm, inputs, outputs, row * norm->size);
}

// Each thread adds its rows' share to its own row of at_gains [threads, size].
void rms_norm_backward(const Norm *norm, const void *inputs, const void *at_outputs, void *at_inputs, float *at_gains,
                       int rows, int threads) {
    const Norm own = *norm;
#pragma omp parallel for num_threads(threads)
    for (int64_t part = 0; part < threads; part++)
        for (int64_t r = rows * part / threads; r < rows * (part + 1) / threads; r++) {
            int64_t at = r * own.size;
            float row[own.size], slopes[own.size], scale = read_row(norm, inputs, at, row), along = 0;
            for (int d = 0; d < own.size; d++) slopes[d] = get(at_outputs, at + d, own.writes_half);
#pragma omp simd reduction(+ : along)
            for (int d = 0; d < own.size; d++) {
                at_gains[part * own.size + d] += slopes[d] * row[d];
                along += (slopes[d] *= own.gains[d]) * row[d];
            }
            along /= own.size;
            for (int d = 0; d < own.size; d++)
                put(at_inputs, at + d, (slopes[d] - row[d] * along) * scale, own.reads_half);
        }
}
