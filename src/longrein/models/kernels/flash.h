// What flash.c takes. The Python class Flash describes it.

#include "panel.h"

// A tensor [heads, tokens, size], with its strides in elements. An element has 4 bytes in fp32, and 2 in bf16.
typedef struct {
    const char *data;
    int64_t head, token, bytes;
} Heads;

// The queries from `first` to `stop` have these `count` keys on their paths, from position `depth` on.
typedef struct {
    int64_t first, stop, depth, count, offset;
} Segment;

typedef struct {
    const Segment *segments;
    const int64_t *slots, *positions;
    int64_t segment_count, queries, key_heads, group, size, window, takes_few;
    double scale;
} Layout;

INLINE const char *address(const Heads *heads, int64_t head, int64_t token) {
    return heads->data + (head * heads->head + token * heads->token) * heads->bytes;
}

void flash_forward(const Layout *layout, const Heads *inputs, float *output, float *logsumexp, int parts, int threads);
