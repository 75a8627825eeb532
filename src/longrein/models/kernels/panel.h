// Vectors of the CPU's own width, and the inner loop of a matrix product.

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__clang__) || !defined(__AVX2__)
#error "The kernels need GCC, whose OpenMP threads are torch's own, and an x86 CPU with AVX2."
#endif

#ifdef __AVX512F__
#define NATIVE_LANES 16
#else
#define NATIVE_LANES 8
#endif
#ifndef LANES  // the tests also take the other width
#define LANES NATIVE_LANES
#endif

// A panel's sums, HEIGHT rows of VECTORS vectors, fill most of the registers.
enum { VECTORS = 3, TILE = VECTORS * LANES, HEIGHT = LANES == 16 ? 8 : 4, MOST_HEIGHT = 8 };

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define AT(pointer) (*(Floats *)(pointer))
#define ALIGNED __attribute__((aligned(64)))
#define INLINE static inline __attribute__((always_inline))

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

// GCC would load a vector again for each row that it multiplies, which costs a third of the speed.
INLINE Floats in_register(Floats vector) {
#if LANES <= NATIVE_LANES
    __asm__("" : "+v"(vector));
#endif
    return vector;
}

// c [rows, columns] is set to, or raised by, a [rows, depth] times b [depth, columns].
typedef struct {
    const float *a, *b;
    float *c;
    int64_t depth, a_row, a_step, stride;  // b's and c's rows are `stride` apart
    bool adds;
    // What is needed next is prefetched from here on, `pace` bytes a step, so that memory and arithmetic overlap.
    const char *ahead;
    int64_t pace;
} Product;

// Computes these rows and vectors of c. `height` and `vectors` must be constants, so that the sums stay in registers.
INLINE void panel(Product *p, int64_t row, int height, int vector, int vectors) {
    const float *a = p->a + row * p->a_row, *b = p->b + vector * LANES;
    float *c = p->c + row * p->stride + vector * LANES;
    Floats sums[MOST_HEIGHT][VECTORS];
    for (int r = 0; r < height; r++)
        for (int v = 0; v < vectors; v++) sums[r][v] = p->adds ? AT(c + r * p->stride + v * LANES) : (Floats){};
    for (int64_t k = 0; k < p->depth; k++, a += p->a_step, b += p->stride, p->ahead += p->pace) {
        __builtin_prefetch(p->ahead, 0, 2);
        Floats loaded[VECTORS];
        for (int v = 0; v < vectors; v++) loaded[v] = in_register(AT(b + v * LANES));
        for (int r = 0; r < height; r++)
            for (int v = 0; v < vectors; v++) sums[r][v] += a[r * p->a_row] * loaded[v];
    }
    for (int r = 0; r < height; r++)
        for (int v = 0; v < vectors; v++) AT(c + r * p->stride + v * LANES) = sums[r][v];
}
