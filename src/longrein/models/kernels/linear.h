// What linear.c takes. The Python class Linear describes it.

#include "panel.h"

// `tiles` is [tiles, depth, TILE] words. If it is gated, each tile of the gate comes before that of the same columns.
// With `is_half`, inputs, tiles and outputs are in bf16, and otherwise in fp32. The bias is always in fp32.
typedef struct {
    const float *tiles, *bias;
    int64_t depth, columns, is_gated, is_half;
} Linear;

void linear(const Linear *layer, const float *inputs, const void *residual, void *outputs, int rows, int threads);
