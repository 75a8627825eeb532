// FlashAttention for CPUs, over paths that share prefixes. The Python class Flash describes the arguments.
//
// A tile of queries lies along the lanes of a few vectors, and keys are broadcast to them. So keys are read in the
// layout in which they are stored, and a softmax needs no sum across lanes. Keys in bf16 are multiplied in pairs
// if the CPU has those, and then the other factors are rounded to bf16, as on a GPU. All else is in fp32.

#include "flash.h"

// The keys that a tile takes at a time, and the chunks in a row that go to one thread where threads share a tile.
enum { CHUNK = 64, DEALT = 4 };
// So few rows would leave most lanes idle.
enum { FEW = 4 };

// A row is one query head of one query. A tile holds consecutive rows of one key head.
typedef struct {
    const Layout *layout;
    int64_t head, first, rows;
    int width;  // a head's size, padded to whole vectors of words
    bool is_paired;
} Tile;

// Some keys of a segment, and the rows and vectors of a tile that may see them.
typedef struct {
    int64_t segment, depth, end, clear;  // every lane sees the segment's keys before the position `clear`
    const int64_t *slots;
    int count, padded, lane, vectors, row, rows;
    bool is_dense;  // its slots are consecutive, and need no padding
    int32_t positions[TILE];  // of each lane's query, or -1 if the segment is not on its path
} Chunk;

// `rows` is a multiple of MOST_HEIGHT.
INLINE void panels(Product p, int rows, int vectors, bool is_paired) {
    int vector = 0;
    for (; vectors - vector >= 3 && vectors - vector != 4; vector += 3)
        for (int row = 0; row < rows; row += HEIGHT) panel(&p, row, vector, HEIGHT, 3, is_paired);
    for (; vectors - vector >= 2; vector += 2)
        for (int row = 0; row < rows; row += HEIGHT) panel(&p, row, vector, HEIGHT, 2, is_paired);
    if (vector < vectors)
        for (int row = 0; row < rows; row += MOST_HEIGHT) panel(&p, row, vector, MOST_HEIGHT, 1, is_paired);
}

INLINE void multiply(const Tile *tile, Product product, int rows, int vectors) {
    if (tile->is_paired) panels(product, rows, vectors, true);
    else panels(product, rows, vectors, false);
}

// The words that hold this many numbers of a sum.
INLINE int64_t words(const Tile *tile, int64_t numbers) { return tile->is_paired ? (numbers + 1) / 2 : numbers; }

// Pairs each even row with the next, or with zeros. `to` may be `from`, and the rows of both are `stride` apart.
INLINE void pair_rows(const float *from, float *to, int rows, int vectors, int stride) {
    for (int r = 0; r < rows; r += 2)
        for (int at = 0; at < vectors * LANES; at += LANES) {
            Bits second = r + 1 < rows ? rounded(AT(from + (r + 1) * stride + at)) : (Bits){};
            AT(to + r / 2 * stride + at) = paired(rounded(AT(from + r * stride + at)), second);
        }
}

INLINE void read_head(const Heads *from, int64_t head, int64_t token, int size, int width, float *restrict to) {
    const char *at = address(from, head, token);
    if (from->bytes == sizeof(float)) memcpy(to, at, size * sizeof(float));
    else for (int d = 0; d < size; d++) memcpy(to + d, &(uint32_t){(uint32_t)((uint16_t *)at)[d] << 16}, sizeof(float));
    for (int d = size; d < width; d++) to[d] = 0;
}

// Gives the tile's rows as `rows` [TILE, width] and as `lanes` [width, TILE].
static void read_tile(const Tile *tile, const Heads *from, float *rows, float *lanes) {
    int group = tile->layout->group, width = tile->width;
    memset(rows, 0, sizeof(float) * TILE * width);
    memset(lanes, 0, sizeof(float) * TILE * width);
    for (int64_t r = 0, row = tile->first; r < tile->rows; r++, row++) {
        read_head(from, tile->head * group + row % group, row / group, tile->layout->size, width, rows + r * width);
        for (int d = 0; d < width; d++) lanes[d * TILE + r] = rows[r * width + d];
    }
    if (tile->is_paired) pair_rows(lanes, lanes, width, VECTORS, TILE);
}

// The place of a tile's row in an array [queries, heads].
INLINE int64_t place(const Tile *tile, int r) {
    int64_t group = tile->layout->group, row = tile->first + r;
    return (row / group * tile->layout->key_heads + tile->head) * group + row % group;
}

// The chunk's keys or values [padded, width], where they are stored if they have that form there, or else in `spare`.
static const float *read_chunk(const Tile *tile, const Chunk *chunk, const Heads *from, float *spare) {
    int size = tile->layout->size, width = tile->width, row = words(tile, width);
    if (chunk->is_dense && from->bytes * width == row * sizeof(float) && from->token == width && size == width)
        return (const float *)address(from, tile->head, chunk->slots[0]);
    if (tile->is_paired && size < width) memset(spare, 0, sizeof(float) * chunk->padded * row);
    for (int k = 0; k < chunk->padded; k++) {
        int64_t slot = chunk->slots[least(k, chunk->count - 1)];
        if (tile->is_paired) memcpy(spare + k * row, address(from, tile->head, slot), size * from->bytes);
        else read_head(from, tile->head, slot, size, width, spare + k * width);
    }
    return spare;
}

// A product over the chunk should prefetch as many keys or values, and so this many bytes in each of its steps.
INLINE int64_t pace(const Tile *tile, const Chunk *chunk, const Heads *next) {
    return (tile->is_paired ? sizeof(float) : next->bytes) * (chunk->vectors == 1 ? MOST_HEIGHT : HEIGHT);
}

// Moves on to the next keys that some row of the tile sees. Start with a chunk of zeros.
static bool next_chunk(const Tile *tile, Chunk *chunk) {
    const Layout *layout = tile->layout;
    chunk->depth += chunk->count, chunk->slots += chunk->count;
    while (chunk->depth >= chunk->end) {
        if (chunk->segment == layout->segment_count) return false;
        const Segment *segment = &layout->segments[chunk->segment++];
        int64_t low = most(segment->first * layout->group - tile->first, 0), nearest = INT32_MAX, farthest = -1;
        int64_t high = least(segment->stop * layout->group - tile->first, tile->rows);
        if (low >= high) continue;
        for (int r = 0; r < TILE; r++) chunk->positions[r] = -1;
        for (int r = low; r < high; r++) {
            chunk->positions[r] = layout->positions[(tile->first + r) / layout->group];
            nearest = least(nearest, chunk->positions[r]), farthest = most(farthest, chunk->positions[r]);
        }
        chunk->row = low, chunk->rows = high - low;
        chunk->lane = low / LANES * LANES, chunk->vectors = (round_up(high, LANES) - chunk->lane) / LANES;
        chunk->depth = most(segment->depth, nearest - layout->window + 1);
        chunk->end = least(segment->depth + segment->count, farthest + 1);
        bool fills_lanes = low % LANES == 0 && high % LANES == 0;
        chunk->clear = fills_lanes && farthest - chunk->depth < layout->window ? nearest + 1 : 0;
        chunk->slots = layout->slots + segment->offset + chunk->depth - segment->depth;
    }
    chunk->count = least(CHUNK, chunk->end - chunk->depth), chunk->padded = round_up(chunk->count, LANES);
    int64_t gaps = chunk->padded - chunk->count;
    for (int k = 0; k < chunk->count; k++) gaps |= chunk->slots[k] - chunk->slots[0] - k;
    chunk->is_dense = !gaps;
    return true;
}

// Sets the chunk's scores [count, TILE] to minus infinity in the lanes that do not see their key.
static void mask(const Tile *tile, const Chunk *chunk, float *scores) {
    for (int lane = chunk->lane; lane < chunk->lane + chunk->vectors * LANES; lane += LANES) {
        Ints positions = *(Ints *)(chunk->positions + lane) - (int32_t)chunk->depth;
        uint32_t window = tile->layout->window;
        for (int k = most(chunk->clear - chunk->depth, 0); k < chunk->count; k++) {
            float *own = scores + k * TILE + lane;
            AT(own) = where((Bits)(positions - k) < window, AT(own), (Floats){} - INFINITY);
        }
    }
}

// by_key [padded, TILE] is `rows` [padded, width] times `lanes` [width, TILE].
// It prefetches the chunk's part of `next`.
static void multiply_by_key(const Tile *tile, const Chunk *chunk, const float *rows, const float *lanes, float *by_key,
                            const Heads *next) {
    int depth = words(tile, tile->width);
    multiply(tile, (Product){rows, lanes + chunk->lane, by_key + chunk->lane, depth, depth, 1, TILE, false,
                             address(next, tile->head, chunk->slots[0]), pace(tile, chunk, next)},
             chunk->padded, chunk->vectors);
}

// Pairs each even one of a chunk's keys or values with the next.
static const float *pair_chunk(const Tile *tile, const Chunk *chunk, const float *rows, float *pairs) {
    for (int k = 0, width = tile->width; k < chunk->count; k += 2)
        for (int d = 0; d < width; d += LANES) {
            const uint16_t *first = (const uint16_t *)rows + k * width + d;
            AT(pairs + k / 2 * width + d) = paired(widened(first), widened(first + width));
        }
    return pairs;
}

// `lanes` [width, TILE] is raised by the sum of `rows` [count, width], weighted by by_key [count, TILE].
// It prefetches the part of `next` that follows the chunk's.
static void add_weighted(const Tile *tile, const Chunk *chunk, const float *rows, const float *by_key, float *lanes,
                         const Heads *next) {
    int width = tile->width, depth = words(tile, chunk->count);
    float row_pairs[CHUNK / 2 * width] ALIGNED, weight_pairs[CHUNK / 2 * TILE] ALIGNED;
    if (tile->is_paired) {
        pair_rows(by_key + chunk->lane, weight_pairs + chunk->lane, chunk->count, chunk->vectors, TILE);
        rows = pair_chunk(tile, chunk, rows, row_pairs), by_key = weight_pairs;
    }
    multiply(tile, (Product){rows, by_key + chunk->lane, lanes + chunk->lane, depth, 1, width, TILE, true,
                             address(next, tile->head, chunk->slots[chunk->count - 1] + 1), pace(tile, chunk, next)},
             width, chunk->vectors);
}

// Each key's slot of `stored` [slots, size] is raised by the sum of the tile's `rows`, weighted by by_key.
static void add_to_keys(const Tile *tile, const Chunk *chunk, const float *by_key, const float *rows, float *stored) {
    int width = tile->width, size = tile->layout->size, lane = words(tile, chunk->lane);
    float sums[CHUNK * width] ALIGNED, pairs[CHUNK * TILE / 2] ALIGNED, *first = stored + chunk->slots[0] * size;
    if (tile->is_paired) {
        for (int k = 0; k < chunk->padded; k++)
            for (int v = 0, at = k * TILE + chunk->lane; v < chunk->vectors; v++, at += LANES)
                *(Halves *)(pairs + at / 2) = narrowed(AT(by_key + at));
        by_key = pairs;
    }
    bool in_place = chunk->is_dense && size == width;
    multiply(tile, (Product){by_key + lane, rows + lane * width, in_place ? first : sums,
                             words(tile, chunk->vectors * LANES), words(tile, TILE), 1, width, in_place,
                             (const char *)(first + CHUNK * size), tile->is_paired ? 32 : 8},
             chunk->padded, width / LANES);
    for (int k = 0; k < chunk->count && !in_place; k++)
        for (int d = 0; d < size; d++) stored[chunk->slots[k] * size + d] += sums[k * width + d];
}

static Tile tile_at(const Layout *layout, const Heads *keys, int64_t head, int64_t first) {
    int64_t rows = least(TILE, layout->queries * layout->group - first);
    bool is_paired = PAIRS && keys->bytes == 2;
    return (Tile){layout, head, first, rows, round_up(layout->size, LANES << is_paired), is_paired};
}

// A tile's online softmax: its queries [width, TILE], and for each lane the sum of weighted values [width, TILE], the
// highest score so far, and the sum of the weights.
typedef struct {
    float *queries, *mixed, highest[TILE], total[TILE];
} Softmax;

static void attend(const Tile *tile, const Chunk *chunk, const Heads *keys, const Heads *values, Softmax *softmax) {
    float rows[CHUNK * tile->width] ALIGNED, scores[CHUNK * TILE] ALIGNED, scale = tile->layout->scale;
    multiply_by_key(tile, chunk, read_chunk(tile, chunk, keys, rows), softmax->queries, scores, values);
    mask(tile, chunk, scores);
    for (int lane = chunk->lane; lane < chunk->lane + chunk->vectors * LANES; lane += LANES) {
        float *first = scores + lane, *end = first + chunk->count * TILE;
        Floats top = AT(softmax->highest + lane), sum = {};
        for (float *own = first; own < end; own += TILE) top = larger(AT(own), top);
#pragma GCC unroll 4
        for (float *own = first; own < end; own += TILE) sum += AT(own) = exponential((AT(own) - top) * scale);
        Floats kept = exponential((AT(softmax->highest + lane) - top) * scale);
        AT(softmax->highest + lane) = top, AT(softmax->total + lane) = AT(softmax->total + lane) * kept + sum;
        for (int d = 0; d < tile->width; d++) AT(softmax->mixed + d * TILE + lane) *= kept;
    }
    add_weighted(tile, chunk, read_chunk(tile, chunk, values, rows), scores, softmax->mixed, keys);
}

// The same for a chunk that FEW rows see, such as a reply's own keys in decoding. Here the keys lie along the lanes.
INLINE void attend_few(const Tile *tile, const Chunk *chunk, const Heads *keys, const Heads *values, Softmax *softmax,
                       bool is_paired) {
    int width = tile->width, depth = words(tile, width), end = round_up(chunk->count, LANES);
    float spare[CHUNK * width] ALIGNED, pairs[CHUNK / 2 * width] ALIGNED, mixed[FEW * width] ALIGNED, query[depth];
    float weights[FEW * CHUNK] ALIGNED = {}, kept[FEW], scale = tile->layout->scale;
    const float *rows = read_chunk(tile, chunk, keys, spare);
    const char *ahead = address(values, tile->head, chunk->slots[0]);
    for (int r = 0, row = chunk->row; r < chunk->rows; r++, row++) {
        float *own = weights + r * CHUNK, top = softmax->highest[row];
        Floats tops = top - (Floats){}, sum = {};
        for (int d = 0; d < depth; d++) query[d] = softmax->queries[d * TILE + row];
        for (int first = 0; first < end; first += LANES) {
            Floats products[LANES] = {};
            for (int d = 0; d < depth; d += LANES)
#pragma GCC unroll 16
                for (int k = 0; k < LANES; k++) {
                    products[k] = raised(products[k], AT(query + d), AT(rows + (first + k) * depth + d), is_paired);
                    __builtin_prefetch(ahead, 0, 2), ahead += sizeof(Floats) / chunk->rows;
                }
            Ints k = first + lane_numbers();
            Bits distances = (Bits)((int32_t)(chunk->positions[row] - chunk->depth) - k);
            Ints sees = (k < chunk->count) & (distances < (uint32_t)tile->layout->window);
            tops = larger(tops, AT(own + first) = where(sees, sums_of(products), (Floats){} - INFINITY));
        }
        for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
        for (int first = 0; first < end; first += LANES) {
            Floats weight = exponential((AT(own + first) - top) * scale);
            if (is_paired) *(Halves *)(own + first / 2) = narrowed(weight);
            else AT(own + first) = weight;
            sum += weight;
        }
        kept[r] = expf((softmax->highest[row] - top) * scale);
        softmax->highest[row] = top, softmax->total[row] = softmax->total[row] * kept[r] + sum_of(sum);
    }
    rows = read_chunk(tile, chunk, values, spare);
    Product p = {weights, is_paired ? pair_chunk(tile, chunk, rows, pairs) : rows, mixed, words(tile, chunk->count),
                 CHUNK, 1, width, false, address(keys, tile->head, chunk->slots[chunk->count - 1] + 1), 8 * LANES};
    int vector = 0;
    for (; vector + 2 <= width / LANES; vector += 2) panel(&p, 0, vector, FEW, 2, is_paired);
    if (vector < width / LANES) panel(&p, 0, vector, FEW, 1, is_paired);
    for (int r = 0; r < chunk->rows; r++)
        for (int d = 0, at = chunk->row + r; d < width; d++, at += TILE)
            softmax->mixed[at] = softmax->mixed[at] * kept[r] + mixed[r * width + d];
}

// It attends only to one part of its keys, which are dealt out to `parts` a few chunks at a time.
static void forward_tile(const Tile *tile, const Heads *inputs, int part, int parts, float *output, float *logsumexp) {
    int width = tile->width, size = tile->layout->size, number = 0;
    float queries[width * TILE] ALIGNED, mixed[width * TILE] ALIGNED;
    Softmax softmax ALIGNED = {queries, mixed};
    read_tile(tile, &inputs[0], mixed, queries);
    memset(mixed, 0, sizeof mixed);
    for (int r = 0; r < TILE; r++) softmax.highest[r] = -1e30f, softmax.total[r] = 1e-30f;

    for (Chunk chunk = {}; next_chunk(tile, &chunk);) {
        if (number++ / DEALT % parts != part) continue;
        if (chunk.rows > FEW || !tile->layout->takes_few) attend(tile, &chunk, &inputs[1], &inputs[2], &softmax);
        else if (tile->is_paired) attend_few(tile, &chunk, &inputs[1], &inputs[2], &softmax, true);
        else attend_few(tile, &chunk, &inputs[1], &inputs[2], &softmax, false);
    }
    for (int r = 0; r < tile->rows; r++) {
        float *own = output + place(tile, r) * size, share = 1 / softmax.total[r];
        for (int d = 0; d < size; d++) own[d] = mixed[d * TILE + r] * share;
        logsumexp[place(tile, r)] = softmax.highest[r] * tile->layout->scale + logf(softmax.total[r]);
    }
}

static void backward_tile(const Tile *tile, const Heads *inputs, const float *output, const float *logsumexp,
                          float *at_queries, float *at_keys, float *at_values) {
    const Heads *keys = &inputs[1], *values = &inputs[2];
    int width = tile->width, size = tile->layout->size;
    float query_rows[TILE * width] ALIGNED, queries[width * TILE] ALIGNED, at_lanes[width * TILE] ALIGNED;
    float at_rows[TILE * width] ALIGNED, at_mixed[width * TILE] ALIGNED, rows[CHUNK * width] ALIGNED;
    float weights[CHUNK * TILE] ALIGNED, at_scores[CHUNK * TILE] ALIGNED, shift[TILE] = {}, mean[TILE] = {};
    float scale = tile->layout->scale;
    read_tile(tile, &inputs[0], query_rows, queries);
    read_tile(tile, &inputs[3], at_rows, at_mixed);
    memset(at_lanes, 0, sizeof at_lanes);
    for (int r = 0; r < tile->rows; r++) {
        const float *own = output + place(tile, r) * size;
        Floats sums = {};
        int d = 0;
        for (; d + LANES <= size; d += LANES) sums += AT(own + d) * AT(at_rows + r * width + d);
        for (; d < size; d++) mean[r] += own[d] * at_rows[r * width + d];
        mean[r] += sum_of(sums), shift[r] = logsumexp[place(tile, r)];
    }
    if (tile->is_paired) {
        pair_rows(query_rows, query_rows, TILE, width / LANES, width);
        pair_rows(at_rows, at_rows, TILE, width / LANES, width);
    }

    for (Chunk chunk = {}; next_chunk(tile, &chunk);) {
        multiply_by_key(tile, &chunk, read_chunk(tile, &chunk, values, rows), at_mixed, at_scores, keys);
        const float *own_keys = read_chunk(tile, &chunk, keys, rows);
        multiply_by_key(tile, &chunk, own_keys, queries, weights, keys);
        mask(tile, &chunk, weights);
        for (int lane = chunk.lane; lane < chunk.lane + chunk.vectors * LANES; lane += LANES) {
            Floats own_shift = AT(shift + lane), own_mean = AT(mean + lane);
#pragma GCC unroll 4
            for (int k = 0, at = lane; k < chunk.count; k++, at += TILE) {
                Floats weight = AT(weights + at) = exponential(AT(weights + at) * scale - own_shift);
                AT(at_scores + at) = weight * scale * (AT(at_scores + at) - own_mean);
            }
        }
        add_weighted(tile, &chunk, own_keys, at_scores, at_lanes, values);
        add_to_keys(tile, &chunk, at_scores, query_rows, at_keys);
        add_to_keys(tile, &chunk, weights, at_rows, at_values);
    }
    for (int r = 0; r < tile->rows; r++) {
        float *own = at_queries + place(tile, r) * size;
        for (int d = 0; d < size; d++) own[d] = at_lanes[d * TILE + r];
    }
}

// `inputs` are the queries, keys and values. With too few tiles for the threads, as in decoding, each tile's keys are
// dealt to `parts`. The results have room for each part's, and the first gets the merged ones.
void flash_forward(const Layout *layout, const Heads *inputs, float *output, float *logsumexp, int parts, int threads) {
    int64_t rows = layout->queries * layout->group, each = rows * layout->key_heads, size = layout->size;
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads)
    for (int64_t head = 0; head < layout->key_heads; head++)
        for (int64_t first = 0; first < rows; first += TILE)
            for (int64_t part = 0; part < parts; part++) {
                Tile tile = tile_at(layout, &inputs[1], head, first);
                forward_tile(&tile, inputs, part, parts, output + part * each * size, logsumexp + part * each);
            }
    for (int64_t other = each; other < parts * each; other++) {
        int64_t row = other % each;
        float gap = logsumexp[other] - logsumexp[row], smaller = expf(-fabsf(gap));
        float share = (gap > 0 ? 1 : smaller) / (1 + smaller), *own = output + row * size;
        for (int d = 0; d < size; d++) own[d] += share * (output[other * size + d] - own[d]);
        logsumexp[row] = fmaxf(logsumexp[row], logsumexp[other]) + log1pf(smaller);
    }
}

// `inputs` also has the gradient at the output. A head's tiles are dealt to `parts`, so that no two threads add to one
// element of at_stored [parts, 2, key heads, slots, size].
void flash_backward(const Layout *layout, const Heads *inputs, const float *output, const float *logsumexp,
                    float *at_queries, float *at_stored, int slots, int parts, int threads) {
    int64_t heads = layout->key_heads, each = slots * layout->size;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t head = 0; head < heads; head++)
        for (int64_t part = 0; part < parts; part++)
            for (int64_t first = part * TILE; first < layout->queries * layout->group; first += parts * TILE) {
                Tile tile = tile_at(layout, &inputs[1], head, first);
                float *at_keys = at_stored + (part * 2 * heads + head) * each;
                backward_tile(&tile, inputs, output, logsumexp, at_queries, at_keys, at_keys + heads * each);
            }
}
