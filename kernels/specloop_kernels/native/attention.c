// Tree attention over the KV pool, for trees and prefill chunks alike.
//
// A task is LANES (token, query head) pairs of one request and KV head, a pair in each lane. Sums run over a token's
// visible keys one by one, in cache order. Ancestors lie there in position order, so a tree's node gets exactly the
// sums that it would get as the next token of plain decoding.
#include "program.h"

enum {
  KEYS = 8,                           // scored at once
  QUERIES = REGISTERS == 32 ? 4 : 2,  // summed at once, over CHANNELS vectors of the values
  CHANNELS = 4,
  HIDDEN = -1,  // in place of a weight: 0 would not cancel a stale NaN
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

int64_t attention_scratch(const Batch *batch, const Op *op, int64_t context) {
  return (op->x.size + 2 * (context + KEYS)) * LANES + (batch->type == FLOAT32 ? 0 : context * batch->channels);
}

INLINE int64_t entry_index(const Batch *batch, const Op *op, int64_t head, int64_t entry) {
  return ((op->layer * batch->heads + head) * batch->entries + entry) * batch->channels;
}

static void write_channels(const Batch *batch, int64_t index, const float *x, int64_t size) {
  if (batch->type == FLOAT32)
    memcpy((float *)batch->pool + index, x, size * sizeof(float));
  else
    for (int64_t i = 0; i < size; i++) ((uint16_t *)batch->pool)[index + i] = narrow(x[i], batch->type);
}

static void write_cache(const Worker *worker, const Op *op) {
  int64_t count = worker->rows * op->y.heads;
  for (int64_t item = share_begin(worker, count); item < share_end(worker, count); item++) {
    int64_t row = item % worker->rows, head = item / worker->rows;
    const Token *token = worker->tokens + row;
    if (token->absent) continue;
    int64_t node = token->block->nodes - token->block->new_nodes + token->column;
    int64_t index = entry_index(worker->batch, op, head, token->first_entry + token->start + node);
    write_channels(worker->batch, index, address(worker, &op->y, row, head), op->y.size);
    write_channels(worker->batch, index + op->y.size, address(worker, &op->z, row, head), op->z.size);
  }
}

// The lanes of a task. Those from `count` on repeat the last, and write nothing.
typedef struct {
  int64_t count, row[LANES], head[LANES];
  const Token *token[LANES];
  int64_t begin, end, clear;  // it reads entries `begin` to `end`, and every lane sees the first `clear` of those
} Task;

// For each entry of the task, the lanes that see it.
static void find_visible(const Span *span, Task *task, ints *visible) {
  ints position, floor, ceiling;
  int64_t start = task->token[0]->start, dense = INT64_MAX;
  task->begin = task->end = start;
  for (int lane = 0; lane < LANES; lane++) {
    const Token *token = task->token[lane];
    int64_t at = token->position, low = MIN(span->first, INT32_MAX), high = span->causal ? at : INT32_MAX;
    if (span->window) low = MAX(low, at - span->window + 1);
    if (span->chunk) low = MAX(low, at / span->chunk * span->chunk), high = MIN(high, (at / span->chunk + 1) * span->chunk - 1);
    position[lane] = at, floor[lane] = low, ceiling[lane] = high;
    task->begin = MIN(task->begin, low), task->end = MAX(task->end, start + token->last);
    dense = MIN(dense, token->dense);
  }
  int limited = span->window || span->chunk || span->causal;
  task->clear = limited ? 0 : start - task->begin + (start >= span->first ? dense : 0);
  for (int64_t entry = task->begin + task->clear; entry < task->end; entry++) {
    int64_t node = entry - start;
    int32_t at = node < 0 ? entry : start + (int32_t)depth_of(task->token[0], node);
    ints seen = ((at >= floor) & (at <= ceiling)) | (at == position);
    for (int lane = 0; node >= dense && lane < LANES; lane++)
      if (!sees(task->token[lane], node)) seen[lane] = 0;
    visible[entry - task->begin] = seen;
  }
}

static void score(const floats *queries, const float *entries, int64_t stride, int64_t size, int64_t count,
                  floats *scores) {
  for (int64_t first = 0; first < count; first += KEYS) {
    const float *keys[KEYS];
    floats sums[KEYS] = {0};
    UNROLL for (int j = 0; j < KEYS; j++) keys[j] = entries + MIN(first + j, count - 1) * stride;
    const float *ahead = entries + (first + KEYS) * stride;  // the next keys, and their values
    for (int64_t d = 0; d < size; d++) {
      __builtin_prefetch(ahead + 2 * KEYS * d);
      UNROLL for (int j = 0; j < KEYS; j++) sums[j] = multiply_add(queries[d], splat(keys[j][d]), sums[j]);
    }
    UNROLL for (int j = 0; j < KEYS; j++) scores[first + j] = sums[j];
  }
}

// Scores become unnormalised weights. Returns their totals.
static floats weigh(const Op *op, const Task *task, const ints *visible, floats *scores) {
  int64_t count = task->end - task->begin;
  floats sinks = splat(-INFINITY), total = {0};
  for (int lane = 0; op->sinks && lane < LANES; lane++) sinks[lane] = op->sinks[task->head[lane]];
  floats best = sinks;
  for (int64_t i = 0; i < count; i++) {
    floats x = scores[i] * (float)op->scale;
    if (op->softcap) x = hyperbolic_tangent(x / (float)op->softcap) * (float)op->softcap;
    scores[i] = x = i < task->clear ? x : where(visible[i], x, splat(-INFINITY));
    best = where(x > best, x, best);
  }
  best = where(best == -INFINITY, splat(0), best);
  for (int64_t i = 0; i < count; i++) {
    floats weight = exponential(scores[i] - best);
    total += weight;
    scores[i] = i < task->clear ? weight : where(visible[i], weight, splat(HIDDEN));
  }
  total += exponential(sinks - best);
  return where(total == 0, splat(1), total);
}

// QUERIES lanes from `lane`, over `size` channels of the values from `channel`.
INLINE void sum_values(const Worker *worker, const Op *op, const Task *task, const float *values, int64_t stride,
                       const float *weights, floats total, int lane, int64_t channel, const int64_t size) {
  floats sums[QUERIES][CHANNELS] = {0};
  for (int64_t i = 0; i < task->end - task->begin; i++, values += stride, weights += LANES) {
    floats value[CHANNELS];
    UNROLL for (int c = 0; c < CHANNELS; c++) value[c] = load(values + channel + c * LANES, size - c * LANES);
#define ADD(q) UNROLL for (int c = 0; c < CHANNELS; c++) sums[q][c] = multiply_add(value[c], splat(weights[lane + q]), sums[q][c])
    if (i < task->clear) {
      UNROLL for (int q = 0; q < QUERIES; q++) { ADD(q); }
    } else {
      UNROLL for (int q = 0; q < QUERIES; q++) if (weights[lane + q] != HIDDEN) { ADD(q); }
    }
  }
  UNROLL for (int q = 0; q < QUERIES; q++) {
    if (lane + q >= task->count) break;
    float *out = address(worker, &op->out, task->row[lane + q], task->head[lane + q]) + channel;
    UNROLL for (int c = 0; c < CHANNELS; c++) store(out + c * LANES, sums[q][c] / total[lane + q], size - c * LANES);
  }
}

static void attend(const Worker *worker, const Op *op, Task *task, int64_t kv_head) {
  const Batch *batch = worker->batch;
  int64_t key_size = op->x.size, value_size = op->z.size, stride = batch->channels, most = 0;
  for (int lane = 0; lane < LANES; lane++) most = MAX(most, task->token[lane]->start + task->token[lane]->last);
  floats *queries = (floats *)worker->scratch, *scores = queries + key_size;
  ints *visible = (ints *)(scores + most + KEYS);
  find_visible(batch->spans + op->layer, task, visible);

  memset(queries, 0, key_size * sizeof(floats));
  for (int lane = 0; lane < task->count; lane++) {
    const float *query = address(worker, &op->x, task->row[lane], task->head[lane]);
    for (int64_t d = 0; d < key_size; d++) worker->scratch[d * LANES + lane] = query[d];
  }
  int64_t count = task->end - task->begin;
  int64_t first = entry_index(batch, op, kv_head, task->token[0]->first_entry + task->begin);
  float *entries = batch->type == FLOAT32 ? (float *)batch->pool + first : (float *)(visible + most + KEYS);
  for (int64_t i = 0; batch->type != FLOAT32 && i < count * stride; i++)
    entries[i] = widen(batch->pool, first + i, batch->type);

  score(queries, entries, stride, key_size, count, scores);
  floats total = weigh(op, task, visible, scores);
  const float *values = entries + key_size, *weights = (const float *)scores;
  for (int lane = 0; lane < task->count; lane += QUERIES)
    for (int64_t channel = 0; channel < value_size; channel += CHANNELS * LANES)
      if (value_size - channel >= CHANNELS * LANES)
        sum_values(worker, op, task, values, stride, weights, total, lane, channel, CHANNELS * LANES);
      else
        sum_values(worker, op, task, values, stride, weights, total, lane, channel, value_size - channel);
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
    int64_t pairs = (end - first) * group;
    for (int64_t kv_head = 0; kv_head < op->y.heads; kv_head++)
      for (int64_t pair = 0; pair < pairs; pair += LANES) {
        if (index++ != mine) continue;
        Task task = {MIN(LANES, pairs - pair)};
        for (int lane = 0; lane < LANES; lane++) {
          int64_t own = MIN(pair + lane, pairs - 1);
          task.row[lane] = first + own / group, task.head[lane] = kv_head * group + own % group;
          task.token[lane] = tokens + task.row[lane];
        }
        attend(worker, op, &task, kv_head);
        mine = __atomic_fetch_add(next_task, 1, __ATOMIC_RELAXED);
      }
  }
}
