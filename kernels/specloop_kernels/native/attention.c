// Tree attention over the KV pool, for trees and prefill chunks alike.
//
// A task is up to PAIRS (token, query head) pairs of one request and KV head. It reads their keys and values once, a
// tile at a time, and widens each tile to fp32. A lane is a key in the scores and a channel in the output, so nothing
// is summed across lanes. Sums run over a token's visible keys one by one, in cache order. Ancestors lie there in
// position order, so a tree's node gets exactly the sums that it would get as the next token of plain decoding.
#include "program.h"
#include "tiles.h"

enum {
  VECTORS = 4,
  TILE = VECTORS * LANES,             // the keys in a tile, and the channels in a tile of values
  QUERIES = REGISTERS == 32 ? 6 : 3,  // multiplied at once, with VECTORS accumulators each
  PAIRS = 96,
  FEWEST_PAIRS = 8,  // in a task that is split off to keep a thread busy; fewer would not pay for its tiles
  LINE = 64,         // bytes in a cache line
  HIDDEN = -1,       // in place of a weight: 0 would not cancel a stale NaN
};

INLINE int64_t depth_of(const Token *token, int64_t node) {
  const Block *block = token->block;
  return block->depths[token->row * block->depth_strides[0] + node * block->depth_strides[1]];
}

INLINE int is_skipped(const Block *block, int64_t row, int64_t column) {
  return block->tokens[row * block->token_strides[0] + column * block->token_strides[1]] < 0;
}

INLINE int sees(const Token *token, int64_t node) {
  const Block *block = token->block;
  const int64_t *strides = block->visible_strides, column = node - (block->nodes - block->new_nodes);
  return block->visible[token->row * strides[0] + token->column * strides[1] + node * strides[2]] &&
         !(column >= 0 && is_skipped(block, token->row, column));
}

// Describes each row, and checks every entry that it will touch. `context` becomes the most entries that any reads.
int64_t place_tokens(const Batch *batch, int64_t rows, Token *tokens, int64_t *context) {
  int64_t placed = 0;
  for (const Block *block = batch->blocks; block < batch->blocks + batch->block_count; block++) {
    if (placed + block->count > rows || block->first_slot < 0 || block->first_slot > batch->slots - block->rows)
      return OUT_OF_BOUNDS;
    for (int64_t i = 0; i < block->count; i++) {
      int64_t cell = block->cells[i];
      if (cell < 0 || cell >= block->rows * block->new_nodes) return OUT_OF_BOUNDS;
      Token *token = tokens + placed++;
      *token = (Token){block, cell / block->new_nodes, cell % block->new_nodes};
      if ((token->absent = is_skipped(block, token->row, token->column))) continue;
      int64_t node = block->nodes - block->new_nodes + token->column;
      token->first_entry = batch->offsets[block->first_slot + token->row];
      token->start = block->starts[token->row * block->start_stride];
      if (token->start < 0 || token->start > batch->entries || token->first_entry < 0) return OUT_OF_BOUNDS;
      int64_t depth = depth_of(token, node);  // positions are compared in 32 bits
      if (depth < INT32_MIN || depth >= INT32_MAX - token->start) return OUT_OF_BOUNDS;
      token->position = token->start + depth;
      while (token->dense < block->nodes && sees(token, token->dense)) token->dense++;
      for (token->last = block->nodes; token->last > token->dense && !sees(token, token->last - 1);) token->last--;
      int64_t used = token->start + MAX(token->last, node + 1);
      if (used > batch->room || token->first_entry > batch->entries - used) return OUT_OF_BOUNDS;
      *context = MAX(*context, used);
    }
  }
  return placed == rows ? DONE : OUT_OF_BOUNDS;
}

INLINE int64_t whole_tiles(int64_t count) { return CDIV(count, TILE) * TILE; }

// For each pair its query, output and weights; a tile; and the entries' positions.
int64_t attention_scratch(const Batch *batch, const Op *op, int64_t context) {
  int64_t tokens = 0;
  for (int64_t i = 0; i < batch->block_count; i++) tokens = MAX(tokens, batch->blocks[i].count);
  int64_t pairs = MIN(PAIRS, tokens * (op->x.heads / op->y.heads));
  int64_t key_size = whole_tiles(op->x.size), length = whole_tiles(context) + LANES;
  return pairs * (key_size + whole_tiles(op->z.size) + length) + key_size * TILE + length;
}

INLINE char *entry_address(const Batch *batch, const Op *op, int64_t head, int64_t entry) {
  int64_t index = (op->layer * batch->heads + head) * batch->entries + entry;
  return batch->pool + index * batch->channels * bytes_of(batch->type);
}

static void write_channels(char *to, const float *x, int64_t size, int64_t type) {
  if (type == FLOAT32) {
    memcpy(to, x, size * sizeof(float));
    return;
  }
  int64_t i = 0;
#if defined(__F16C__) && defined(__AVX2__) && defined(__FMA__)
  for (; type == FLOAT16 && i + 8 <= size; i += 8)
    _mm_storeu_si128((__m128i *)(to + 2 * i), _mm256_cvtps_ph(_mm256_loadu_ps(x + i), _MM_FROUND_TO_NEAREST_INT));
#endif
  for (; i < size; i++) ((uint16_t *)to)[i] = narrow(x[i], type);
}

// An infinite key may score minus infinity, and be ignored in silence. A NaN reaches the logits.
static void spoil_overflows(uint16_t *keys, int64_t size) {
  for (int64_t i = 0; i < size; i++) keys[i] = (keys[i] & 0x7fff) == 0x7c00 ? 0x7e00 : keys[i];
}

static void write_cache(const Worker *worker, const Op *op) {
  int64_t count = worker->rows * op->y.heads, type = worker->batch->type;
  for (int64_t item = share_begin(worker, count); item < share_end(worker, count); item++) {
    int64_t row = item / op->y.heads, head = item % op->y.heads;
    const Token *token = worker->tokens + row;
    if (token->absent) continue;
    int64_t node = token->block->nodes - token->block->new_nodes + token->column;
    char *entry = entry_address(worker->batch, op, head, token->first_entry + token->start + node);
    write_channels(entry, address(worker, &op->y, row, head), op->y.size, type);
    write_channels(entry + op->y.size * bytes_of(type), address(worker, &op->z, row, head), op->z.size, type);
    if (type == FLOAT16) spoil_overflows((uint16_t *)entry, op->y.size);
  }
}

// A pair sees positions `low` to `high`, and its own. Of the task's entries it sees the first `clear`, and none from
// `end` on.
typedef struct {
  const Token *token;
  int64_t row, head, clear, end;
  int32_t low, high;
} Pair;

// It reads `length` entries from number `begin`, which lies at `entries`. They are `stride` bytes apart.
typedef struct {
  Pair pairs[PAIRS];
  int64_t count, begin, length, stride;
  const char *entries;
} Task;

static void find_extents(const Span *span, Task *task) {
  int64_t start = task->pairs[0].token->start;
  task->begin = start;
  for (Pair *pair = task->pairs; pair < task->pairs + task->count; pair++) {
    int64_t at = pair->token->position, low = MIN(span->first, INT32_MAX), high = span->causal ? at : INT32_MAX;
    if (span->window) low = MAX(low, at - span->window + 1);
    if (span->chunk) {
      low = MAX(low, at / span->chunk * span->chunk);
      high = MIN(high, (at / span->chunk + 1) * span->chunk - 1);
    }
    pair->low = low;
    pair->high = high;
    task->begin = MIN(task->begin, low);
  }
  task->length = 0;
  for (Pair *pair = task->pairs; pair < task->pairs + task->count; pair++) {
    pair->end = start + pair->token->last - task->begin;
    task->length = MAX(task->length, pair->end);
    pair->clear = 0;
    if (!span->window && !span->chunk && !span->causal && start >= span->first)
      pair->clear = start + pair->token->dense - task->begin;
  }
}

static void find_positions(const Task *task, int32_t *positions) {
  const Token *token = task->pairs[0].token;
  int64_t text = token->start - task->begin;
  for (int64_t i = 0; i < text; i++) positions[i] = task->begin + i;
  for (int64_t i = text; i < task->length; i++) positions[i] = token->start + depth_of(token, i - text);
}

// The lanes of the LANES entries from `first` that a pair sees.
static ints find_visible(const Task *task, const Pair *pair, const int32_t *positions, int64_t first) {
  const Token *token = pair->token;
  ints at = *(const ints *)(positions + first), lanes;
  UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  ints seen = ((at >= pair->low) & (at <= pair->high)) | (at == (int32_t)token->position);
  seen &= lanes < (int32_t)(pair->end - first);
  int64_t text = token->start - task->begin;
  for (int64_t i = MAX(first, text + token->dense); i < MIN(first + LANES, pair->end); i++)
    if (!sees(token, i - text)) seen[i - first] = 0;
  return seen;
}

// What a product prefetches: a cache line at each step.
typedef struct { const char *next; int64_t pace; } Lookahead;

// Each group of pairs takes one line of the `bytes` at `from` in each entry of the next tile.
INLINE Lookahead look_ahead(const Task *task, const char *from, int64_t bytes, int64_t first_pair) {
  int64_t offset = first_pair / QUERIES * LINE;
  if (offset >= bytes) return (Lookahead){from, 0};
  return (Lookahead){from + TILE * task->stride + offset, task->stride};
}

// The first bytes of each entry that the products prefetch. The reading of a tile prefetches the rest.
INLINE int64_t bytes_looked_ahead(const Task *task) { return CDIV(task->count, QUERIES) * LINE; }

// sums[q] += factors[q][step] * tile[step], for each step in turn. From step `clear` on, a factor may be HIDDEN.
INLINE void multiply_rows(const int count, const float *factors, int64_t factor_stride, const floats *tile,
                          int64_t steps, int64_t clear, int resumes, float *sums, int64_t sum_stride,
                          Lookahead ahead) {
  floats held[QUERIES][VECTORS];
  UNROLL for (int q = 0; q < count; q++) {
    UNROLL for (int v = 0; v < VECTORS; v++) held[q][v] = resumes ? ((floats *)(sums + q * sum_stride))[v] : splat(0);
  }
  int64_t step = 0;
  for (; step < clear; step++, tile += VECTORS) {
    __builtin_prefetch(ahead.next + step * ahead.pace);
    floats factor[QUERIES];
    UNROLL for (int q = 0; q < count; q++) factor[q] = splat(factors[q * factor_stride + step]);
    UNROLL for (int v = 0; v < VECTORS; v++) {
      UNROLL for (int q = 0; q < count; q++) held[q][v] = multiply_add(factor[q], tile[v], held[q][v]);
    }
  }
  for (; step < steps; step++, tile += VECTORS) {
    UNROLL for (int q = 0; q < count; q++) {
      float factor = factors[q * factor_stride + step];
      if (to_bits(factor) == to_bits(HIDDEN)) continue;
      UNROLL for (int v = 0; v < VECTORS; v++) held[q][v] = multiply_add(splat(factor), tile[v], held[q][v]);
    }
  }
  UNROLL for (int q = 0; q < count; q++) {
    UNROLL for (int v = 0; v < VECTORS; v++) ((floats *)(sums + q * sum_stride))[v] = held[q][v];
  }
}

static __attribute__((noinline)) void multiply_tile(int64_t count, const float *factors, int64_t factor_stride,
                                                    const floats *tile, int64_t steps, int64_t clear, int resumes,
                                                    float *sums, int64_t sum_stride, Lookahead ahead) {
#define ROWS(n) \
  if (n <= QUERIES && count == n) \
    multiply_rows(MIN(n, QUERIES), factors, factor_stride, tile, steps, clear, resumes, sums, sum_stride, ahead)
  ROWS(1);
  ROWS(2);
  ROWS(3);
  ROWS(4);
  ROWS(5);
  ROWS(6);
}

// The least `clear` and the greatest `end` of the QUERIES pairs from `first`, and how many of those there are.
typedef struct { int64_t count, clear, end; } Group;

INLINE Group group_at(const Task *task, int64_t first) {
  Group group = {MIN(QUERIES, task->count - first), INT64_MAX, 0};
  for (const Pair *pair = task->pairs + first; pair < task->pairs + first + group.count; pair++) {
    group.clear = MIN(group.clear, pair->clear);
    group.end = MAX(group.end, pair->end);
  }
  return group;
}

// tile[channel] becomes that channel of the keys from `first`. What lies past the last key means nothing.
INLINE void read_keys(const int64_t type, const Task *task, int64_t first, int64_t size, floats *tile) {
  const int64_t stride = task->stride, length = task->length, covered = bytes_looked_ahead(task);
  for (int64_t v = 0; v < VECTORS && first < length; v++, first += LANES)
    for (int64_t channel = 0; channel < size; channel += LANES) {
      const char *from = task->entries + first * stride + channel * bytes_of(type);
      floats square[LANES];
      if (first + LANES <= length && channel + LANES <= size) {
        UNROLL for (int i = 0; i < LANES; i++, from += stride) {
          if (channel * bytes_of(type) >= covered) __builtin_prefetch(from + TILE * stride);
          square[i] = load_widened(from, LANES, type);
        }
      } else {
        floats edge[LANES];
        for (int i = 0; i < LANES; i++)
          edge[i] = first + i < length ? load_widened(from + i * stride, size - channel, type) : splat(0);
        UNROLL for (int i = 0; i < LANES; i++) square[i] = edge[i];
      }
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) tile[(channel + i) * VECTORS + v] = square[i];
    }
}

// tile[i] becomes the first `size` channels at `from` of entry i.
INLINE void read_values(const int64_t type, const Task *task, const char *from, int64_t count, int64_t size,
                        floats *tile) {
  const int64_t stride = task->stride, covered = bytes_looked_ahead(task);
  for (int64_t i = 0; i < count; i++, from += stride, tile += VECTORS) {
    if (size < TILE) {
      for (int v = 0; v < VECTORS; v++)
        tile[v] = load_widened(from + v * LANES * bytes_of(type), size - v * LANES, type);
      continue;
    }
    UNROLL for (int byte = 0; byte < TILE * bytes_of(type); byte += LINE) {
      if (byte >= covered) __builtin_prefetch(from + TILE * stride + byte);
    }
    UNROLL for (int v = 0; v < VECTORS; v++) tile[v] = load_widened(from + v * LANES * bytes_of(type), LANES, type);
  }
}

// Compiles `function` once for each type of pool.
#define BY_TYPE(function, type, ...) \
  (type == FLOAT32 ? function(FLOAT32, __VA_ARGS__) \
   : type == FLOAT16 ? function(FLOAT16, __VA_ARGS__) : function(BFLOAT16, __VA_ARGS__))

static void score(const Task *task, int64_t type, const float *queries, int64_t size, floats *tile, float *scores,
                  int64_t stride) {
  if (task->length < TILE) memset(tile, 0, size * TILE * sizeof(float));  // stale memory may hold slow subnormals
  for (int64_t first = 0; first < task->length; first += TILE) {
    BY_TYPE(read_keys, type, task, first, size, tile);
    for (int64_t q = 0; q < task->count; q += QUERIES) {
      Group group = group_at(task, q);
      if (first < group.end)
        multiply_tile(group.count, queries + q * size, size, tile, size, size, 0, scores + q * stride + first, stride,
                      look_ahead(task, task->entries + first * task->stride, size * bytes_of(type), q));
    }
  }
}

// A pair's scores become unnormalised weights. Returns the weight of its sink.
static float weigh(const Op *op, const Task *task, const Pair *pair, const int32_t *positions, floats *scores) {
  const int64_t clear = pair->clear / LANES, count = CDIV(pair->end, LANES);
  const float sink = op->sinks ? op->sinks[pair->head] : -INFINITY, scale = op->scale, softcap = op->softcap;
  floats bests = splat(sink);
  for (int64_t i = 0; i < count; i++) {
    floats x = scores[i] * scale;
    if (softcap) x = hyperbolic_tangent(x / softcap) * softcap;
    if (i >= clear) x = where(find_visible(task, pair, positions, i * LANES), x, splat(-INFINITY));
    scores[i] = x;
    bests = where(x > bests, x, bests);
  }
  float best = sink;
  UNROLL for (int lane = 0; lane < LANES; lane++) best = MAX(bests[lane], best);
  if (best == -INFINITY) best = 0;
  for (int64_t i = 0; i < clear; i++) scores[i] = exponential(scores[i] - best);
  for (int64_t i = clear; i < count; i++)
    scores[i] = where(find_visible(task, pair, positions, i * LANES), exponential(scores[i] - best), splat(HIDDEN));
  for (int64_t i = count; i < CDIV(task->length, LANES); i++) scores[i] = splat(HIDDEN);
  return exponential(splat(sink - best))[0];
}

// The sum of the weights of each of `count` pairs, a pair in each lane.
static floats sum_weights(const float *weights, int64_t stride, int64_t count, int64_t length) {
  floats total = {0};
  for (int64_t first = 0; first < length; first += LANES) {
    floats square[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
      floats x = i < count ? load(weights + i * stride + first, LANES) : splat(0);
      square[i] = where(x == HIDDEN, splat(0), x);
    }
    transpose(square);
    UNROLL for (int i = 0; i < LANES; i++) total += square[i];
  }
  return total;
}

static void sum_values(const Task *task, int64_t type, const Op *op, const float *weights, int64_t stride, floats *tile,
                       float *sums) {
  int64_t width = whole_tiles(op->z.size);
  memset(sums, 0, task->count * width * sizeof(float));
  for (int64_t first = 0; first < task->length; first += TILE)
    for (int64_t channel = 0; channel < width; channel += TILE) {
      const char *from = task->entries + first * task->stride + (op->x.size + channel) * bytes_of(type);
      BY_TYPE(read_values, type, task, from, MIN(TILE, task->length - first), op->z.size - channel, tile);
      for (int64_t q = 0; q < task->count; q += QUERIES) {
        Group group = group_at(task, q);
        if (first >= group.end) continue;
        int64_t steps = MIN(TILE, group.end - first), clear = MIN(TILE, group.clear - first);
        multiply_tile(group.count, weights + q * stride + first, stride, tile, steps, clear, 1,
                      sums + q * width + channel, width, look_ahead(task, from, TILE * bytes_of(type), q));
      }
    }
}

static void attend(const Worker *worker, const Op *op, Task *task, int64_t kv_head) {
  const Batch *batch = worker->batch;
  find_extents(batch->spans + op->layer, task);
  task->entries = entry_address(batch, op, kv_head, task->pairs[0].token->first_entry + task->begin);
  task->stride = batch->channels * bytes_of(batch->type);

  int64_t key_size = op->x.size, value_size = op->z.size, width = whole_tiles(value_size);
  int64_t stride = whole_tiles(task->length) + LANES;  // rows that are a power of two apart would share cache sets
  floats *tile = (floats *)worker->scratch;
  float *sums = worker->scratch + whole_tiles(key_size) * TILE;
  float *weights = sums + task->count * width;
  int32_t *positions = (int32_t *)(weights + task->count * stride);
  float *queries = (float *)(positions + stride);
  for (int64_t q = 0; q < task->count; q++) {
    const float *query = address(worker, &op->x, task->pairs[q].row, task->pairs[q].head);
    memcpy(queries + q * key_size, query, key_size * sizeof(float));
  }

  find_positions(task, positions);
  score(task, batch->type, queries, key_size, tile, weights, stride);
  float totals[PAIRS];
  for (int64_t q = 0; q < task->count; q++)
    totals[q] = weigh(op, task, task->pairs + q, positions, (floats *)(weights + q * stride));
  for (int64_t q = 0; q < task->count; q += LANES) {
    int64_t count = task->count - q;
    floats total = sum_weights(weights + q * stride, stride, count, task->length) + load(totals + q, count);
    store(totals + q, where(total == 0, splat(1), total), count);
  }
  sum_values(task, batch->type, op, weights, stride, tile, sums);
  for (int64_t q = 0; q < task->count; q++) {
    float *out = address(worker, &op->out, task->pairs[q].row, task->pairs[q].head);
    for (int64_t i = 0; i < value_size; i += LANES)
      store(out + i, load(sums + q * width + i, LANES) / totals[q], value_size - i);
  }
}

// Tasks are as large as they can be, unless there are too few KV heads to share evenly among the threads.
static int64_t pairs_per_task(int64_t pairs, int64_t kv_heads, int64_t threads) {
  int64_t parts = CDIV(pairs, PAIRS);
  while (parts * kv_heads < 4 * threads && parts * kv_heads % threads && (parts + 1) * FEWEST_PAIRS <= pairs) parts++;
  return CDIV(pairs, parts);
}

// Tasks differ in length, so each thread takes the next when it is free.
void run_attention(const Worker *worker, const Op *op, int64_t *next_task) {
  write_cache(worker, op);
#pragma omp barrier
  const Token *tokens = worker->tokens;
  int64_t group = op->x.heads / op->y.heads, index = 0, mine = __atomic_fetch_add(next_task, 1, __ATOMIC_RELAXED);
  for (int64_t first = 0, end; first < worker->rows; first = end) {
    end = first + 1;
    if (tokens[first].absent) {
      if (!worker->thread) memset(address(worker, &op->out, first, 0), 0, op->out.width * sizeof(float));
      continue;
    }
    while (end < worker->rows && tokens[end].block == tokens[first].block && tokens[end].row == tokens[first].row &&
           !tokens[end].absent)
      end++;
    int64_t pairs = (end - first) * group, size = pairs_per_task(pairs, op->y.heads, worker->threads);
    for (int64_t kv_head = 0; kv_head < op->y.heads; kv_head++)
      for (int64_t pair = 0; pair < pairs; pair += size) {
        if (index++ != mine) continue;
        Task task;
        task.count = MIN(size, pairs - pair);
        for (int64_t q = 0; q < task.count; q++) {
          int64_t row = first + (pair + q) / group;
          task.pairs[q] = (Pair){tokens + row, row, kv_head * group + (pair + q) % group};
        }
        attend(worker, op, &task, kv_head);
        mine = __atomic_fetch_add(next_task, 1, __ATOMIC_RELAXED);
      }
  }
}
