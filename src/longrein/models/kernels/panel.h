// Vectors of the CPU's own width, and the inner loop of a matrix product.
//
// A product's factors are made of words of 4 bytes. A word is one number in fp32. In a paired product, it is two in
// bf16 that are neighbours in the sum, and one instruction multiplies both. The sums are always in fp32.

#pragma once

#include <immintrin.h>
#include <math.h>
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

// Intel's cores multiply pairs more slowly than fp32, and have AMX for bf16 instead.
#ifndef PAIRS  // the tests also take them on a CPU that has none
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define PAIRS true
#else
#define PAIRS false
#endif
#endif

// A panel's sums, HEIGHT rows of VECTORS vectors, fill most of the registers.
enum { VECTORS = 3, TILE = VECTORS * LANES, HEIGHT = LANES == 16 ? 8 : 4, MOST_HEIGHT = 8 };

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint32_t Word __attribute__((may_alias));
#define AT(pointer) (*(Floats *)(pointer))
#define ALIGNED __attribute__((aligned(64)))
#define INLINE static inline __attribute__((always_inline))

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

INLINE uint32_t bits_of(float number) { return ((union { float number; uint32_t bits; }){number}).bits; }

INLINE float get(const void *numbers, int64_t at, bool is_half) {
    if (!is_half) return ((const float *)numbers)[at];
    return ((union { uint32_t bits; float number; }){(uint32_t)((const uint16_t *)numbers)[at] << 16}).number;
}

INLINE void put(void *numbers, int64_t at, float number, bool is_half) {
    if (is_half) ((uint16_t *)numbers)[at] = (bits_of(number) + 0x8000) >> 16;
    else ((float *)numbers)[at] = number;
}

INLINE Floats where(Ints mask, Floats a, Floats b) { return (Floats)((mask & (Ints)a) | (~mask & (Ints)b)); }

// GCC would compare and blend, which takes three times as long.
INLINE Floats larger(Floats a, Floats b) {
#if LANES == 8
    return _mm256_max_ps(a, b);
#elif NATIVE_LANES == 16
    return _mm512_max_ps(a, b);
#else
    return where(a > b, a, b);
#endif
}

INLINE Ints lane_numbers(void) {
    Ints numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Each lane gets the sum of one of the vectors, which are overwritten.
INLINE Floats sums_of(Floats vectors[LANES]) {
    Ints even = 2 * lane_numbers();
#pragma GCC unroll 4
    for (int count = LANES / 2; count; count /= 2)
#pragma GCC unroll 8
        for (int v = 0; v < count; v++) {
            Floats a = vectors[2 * v], b = vectors[2 * v + 1];
            vectors[v] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
        }
    return vectors[0];
}

INLINE float sum_of(Floats vector) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += vector[lane];
    return sum;
}

// For x up to about 0, to the precision of fp32. What is too small to count is 0, since denormals are slow.
INLINE Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f + 127;
    Floats y = x * (float)M_LOG2E, shifted = y + rounder, f = y - (shifted - rounder);
    Floats power = f * 1.5461444e-4f + 1.3400428e-3f;
    power = ((((power * f + 9.6180567e-3f) * f + 5.5503272e-2f) * f + 0.24022651f) * f + 0.69314721f) * f + 1.0f;
    return (Floats)(~(x < -50.0f) & (Ints)(power * (Floats)((Ints)shifted << 23)));
}

// Each lane gets one number's bits in bf16.
INLINE Bits widened(const void *halves) {
#if LANES == 16 && NATIVE_LANES == 16  // GCC would convert each half of the vector alone
    return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(halves));
#else
    return __builtin_convertvector(*(const Halves *)halves, Bits);
#endif
}
INLINE Bits rounded(Floats vector) { return ((Bits)vector + 0x8000) >> 16; }
INLINE Halves narrowed(Floats vector) { return __builtin_convertvector(rounded(vector), Halves); }
INLINE Floats paired(Bits first, Bits second) { return (Floats)(first | second << 16); }

// Each lane of `sums` is raised by the product of its words in `a` and `b`.
INLINE Floats raised(Floats sums, Floats a, Floats b, bool is_paired) {
    if (!is_paired) return sums + a * b;
#if LANES == 16 && defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    sums += (Floats)((Bits)a << 16) * (Floats)((Bits)b << 16);
    return sums + (Floats)((Bits)a >> 16 << 16) * (Floats)((Bits)b >> 16 << 16);
#endif
}

// GCC would load a vector again for each row that it multiplies, which costs a third of the speed.
INLINE Floats in_register(Floats vector) {
#if LANES <= NATIVE_LANES
    __asm__("" : "+v"(vector));
#endif
    return vector;
}

// c [rows, columns] is set to, or raised by, a [rows, depth] times b [depth, columns]. All sizes are in words.
typedef struct {
    const float *a, *b;
    float *c;
    int64_t depth, a_row, a_step, stride;  // b's and c's rows are `stride` apart
    bool adds;
    // What is needed next is prefetched from here on, `pace` bytes a step, so that memory and arithmetic overlap.
    const char *ahead;
    int64_t pace;
} Product;

// Computes these rows and vectors of c. The last three must be constants, so that the sums stay in registers.
INLINE void panel(Product *p, int64_t row, int vector, int height, int vectors, bool is_paired) {
    const float *a = p->a + row * p->a_row, *b = p->b + vector * LANES;
    float *c = p->c + row * p->stride + vector * LANES;
    Floats sums[MOST_HEIGHT][VECTORS];
    for (int r = 0; r < height; r++)
        for (int v = 0; v < vectors; v++) sums[r][v] = p->adds ? AT(c + r * p->stride + v * LANES) : (Floats){};
    for (int64_t k = 0; k < p->depth; k++, a += p->a_step, b += p->stride, p->ahead += p->pace) {
        __builtin_prefetch(p->ahead, 0, 2);
        Floats loaded[VECTORS];
        for (int v = 0; v < vectors; v++) loaded[v] = in_register(AT(b + v * LANES));
        for (int r = 0; r < height; r++) {
            Floats word = (Floats)((Bits){} + *(const Word *)(a + r * p->a_row));
            for (int v = 0; v < vectors; v++) sums[r][v] = raised(sums[r][v], word, loaded[v], is_paired);
        }
    }
    for (int r = 0; r < height; r++)
        for (int v = 0; v < vectors; v++) AT(c + r * p->stride + v * LANES) = sums[r][v];
}
