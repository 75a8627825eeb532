// What norm.c takes. The Python class RmsNorm describes it.

#include "panel.h"

// An operation on fewer numbers takes one thread.
enum { SMALL = 1 << 15 };

// Inputs and outputs are each in bf16 or in fp32, and so are the gradients at them.
typedef struct {
    const float *gains;
    int64_t size, reads_half, writes_half;
    double epsilon;
} Norm;

void normalise(const Norm *norm, const void *inputs, void *outputs, int64_t at);
void rms_norm(const Norm *norm, const void *inputs, void *outputs, int rows, int threads);
