// Choosing tokens from float32 logits: a drafter's top-k, and the target's argmax or sample along a tree.
#include "vectors.h"

enum { MAX_NODES = 256, EMPTY = -1, BLOCK = 128, THREADED_LOGITS = 1 << 18 };

// Whether one of `count` values, at most BLOCK, is above `floor` or NaN.
INLINE int any_above(const float *x, int64_t count, float floor) {
  if (count < BLOCK) return 1;
  ints below = ~(ints){0};
  UNROLL for (int i = 0; i < BLOCK; i += LANES) below &= *(const floats *)(x + i) <= floor;
  int all = -1;
  for (int i = 0; i < LANES; i++) all &= below[i];
  return !all;
}

// Merges tokens `first` onwards into the best `width` so far, which fall. Returns 0 at a NaN or +inf.
static int merge_best(const float *x, int64_t count, int64_t first, int64_t width, float *best, int64_t *tokens) {
  for (int64_t block = 0; block < count; block += BLOCK) {
    if (!any_above(x + block, count - block, best[width - 1])) continue;
    for (int64_t at = block; at < MIN(block + BLOCK, count); at++) {
      if (x[at] <= best[width - 1]) continue;
      if (!(x[at] < INFINITY)) return 0;
      int64_t rank = width - 1;
      for (; rank && best[rank - 1] < x[at]; rank--) best[rank] = best[rank - 1], tokens[rank] = tokens[rank - 1];
      best[rank] = x[at], tokens[rank] = first + at;
    }
  }
  return 1;
}

static float log_total(const float *x, int64_t vocab, float top) {
  floats total = {0};
  int64_t at = 0;
  for (; at + LANES <= vocab; at += LANES) total += exponential(load(x + at, LANES) - top);
  float sum = sum_lanes(total);
  for (; at < vocab; at++) sum += expf(x[at] - top);
  return logf(sum);
}

static void clear_best(int64_t width, float *best, int64_t *tokens) {
  for (int64_t rank = 0; rank < width; rank++) best[rank] = -INFINITY, tokens[rank] = EMPTY;
}

int64_t top_tokens(const float *logits, int64_t stride_b, int64_t stride_n, const int64_t *tree, int64_t tree_stride,
                   const uint8_t *wanted, const int64_t *ids, int64_t *all_tokens, float *all_scores, int64_t batch,
                   int64_t nodes, int64_t vocab, int64_t width, int64_t normalise) {
  if (width < 1) return -1;
#pragma omp parallel for schedule(dynamic) if (batch * nodes * vocab >= THREADED_LOGITS)
  for (int64_t row = 0; row < batch * nodes; row++) {
    int64_t b = row / nodes, node = row % nodes, *tokens = all_tokens + row * width;
    const float *x = logits + b * stride_b + node * stride_n;
    float *scores = all_scores + row * width;
    clear_best(width, scores, tokens);
    if (!wanted[b] || tree[b * tree_stride + node] == EMPTY) continue;
    if (!merge_best(x, vocab, 0, width, scores, tokens)) clear_best(width, scores, tokens);
    float top = scores[0], total = normalise && tokens[0] != EMPTY ? log_total(x, vocab, top) : 0;
    for (int64_t rank = 0; rank < width && tokens[rank] != EMPTY; rank++) {
      if (normalise) scores[rank] = scores[rank] - top - total;
      if (ids) tokens[rank] = ids[tokens[rank]];
    }
  }
  return 0;
}

// The logarithm of positive, normal numbers. With x = 2^e m and m near 1, log m = 2 atanh(s).
INLINE floats logarithm(floats x) {
  ints exponent = ((ints)x - 0x3f3504f3) >> 23;  // the bits of sqrt(1/2)
  floats m = (floats)((words)x - ((words)exponent << 23)), e = __builtin_convertvector(exponent, floats);
  floats s = (m - 1) / (m + 1), square = s * s, series = splat(2.0f / 9);
  const float taylor[] = {2.0f / 7, 2.0f / 5, 2.0f / 3};
  UNROLL for (int i = 0; i < 3; i++) series = multiply_add(series, square, splat(taylor[i]));
  floats rest = multiply_add(s * square, series, e * 1.42860677e-6f);  // ln 2, in two parts
  return multiply_add(e, splat(0.693145752f), s + s + rest);
}

typedef struct {
  int64_t stream, position, step, purpose;
} Key;

typedef struct {
  uint32_t c0, c1, c2, c3;
} Counter;

// Philox4x32-10, keyed as noise.py describes: the words of the four tokens from 4 * group on.
INLINE Counter philox(Key key, uint32_t group) {
  Counter c = {group, key.position, key.step, key.purpose};
  uint32_t low = key.stream, high = (uint64_t)key.stream >> 32;
  UNROLL for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
    uint64_t product0 = (uint64_t)c.c0 * 0xD2511F53, product1 = (uint64_t)c.c2 * 0xCD9E8D57;
    c = (Counter){(uint32_t)(product1 >> 32) ^ c.c1 ^ low, product1, (uint32_t)(product0 >> 32) ^ c.c3 ^ high, product0};
  }
  return c;
}

// The noise of the BLOCK tokens `ids`, or if that is NULL of those from `first`, which is a multiple of 4.
static void gumbel_block(Key key, const uint32_t *ids, int64_t first, float *noise) {
  uint32_t bits[BLOCK];
  if (ids)
    for (int at = 0; at < BLOCK; at++) {
      Counter c = philox(key, ids[at] / 4);
      uint32_t odd = -(ids[at] & 1), upper = -(ids[at] >> 1 & 1);  // masks, so that the loop is vectorised
      bits[at] = (~upper & ((~odd & c.c0) | (odd & c.c1))) | (upper & ((~odd & c.c2) | (odd & c.c3)));
    }
  else
    for (int group = 0; group < BLOCK / 4; group++) {
      Counter c = philox(key, (uint32_t)(first / 4) + group);
      bits[4 * group] = c.c0, bits[4 * group + 1] = c.c1, bits[4 * group + 2] = c.c2, bits[4 * group + 3] = c.c3;
    }
  for (int at = 0; at < BLOCK; at += LANES) {
    floats u = (__builtin_convertvector(*(words *)(bits + at), floats) + 0.5f) * 0x1p-32f;
    u = where(u < 1, u, splat(1 - 0x1p-24f));
    floats rest = 1 - u;  // Kahan's log1p cancels its rounding
    store(noise + at, -logarithm(where(rest == 1, u, logarithm(rest) * (u / (rest - 1)))), LANES);
  }
}

int64_t draft_gumbel(const int64_t *streams, const int64_t *positions, const int64_t *steps, const int64_t *purposes,
                     const int64_t *ids, float *noise, int64_t rows, int64_t vocab) {
#pragma omp parallel for if (rows > 1 && rows * vocab >= THREADED_LOGITS / 4)
  for (int64_t row = 0; row < rows; row++) {
    Key key = {streams[row], positions[row], steps ? steps[row] : 0, purposes ? purposes[row] : 0};
    for (int64_t first = 0; first < vocab; first += BLOCK) {
      float block[BLOCK];
      uint32_t own[BLOCK] = {0};
      for (int64_t at = 0; ids && at < MIN(BLOCK, vocab - first); at++) own[at] = ids[first + at];
      gumbel_block(key, ids ? own : NULL, first, block);
      memcpy(noise + row * vocab + first, block, MIN(BLOCK, vocab - first) * sizeof *noise);
    }
  }
  return 0;
}

static int64_t choose(const float *x, int64_t vocab, double temperature, float threshold, Key key) {
  float top = -INFINITY, best = -INFINITY, scale = MAX(temperature, 0x1p-64);
  int64_t token = EMPTY;
  if (!merge_best(x, vocab, 0, 1, &top, &token)) return EMPTY;
  if (token == EMPTY || !(temperature > 0)) return token;
  // Noise lies between -3 and 23, so a token this far below the top cannot win, however the sums round.
  float floor = nextafterf(fmaxf(top - 27 * scale - fabsf(top) * 0x1p-20f, threshold), -INFINITY);
  token = EMPTY;
  for (int64_t first = 0; first < vocab; first += BLOCK) {
    int64_t count = MIN(BLOCK, vocab - first);
    if (!any_above(x + first, count, floor)) continue;
    float scores[BLOCK];
    gumbel_block(key, NULL, first, scores);
    for (int at = 0; at < count; at += LANES) {
      floats logit = load(x + first + at, count - at);
      store(scores + at, where(logit < threshold, splat(-INFINITY), logit / scale + load(scores + at, LANES)), LANES);
    }
    if (!merge_best(scores, count, first, 1, &best, &token)) return EMPTY;
  }
  return token;
}

// It chooses only after the nodes that are accepted. The arrays from `temperatures` to `thresholds` may be NULL.
int64_t verify_match(const float *logits, int64_t stride_b, int64_t stride_n, const int64_t *tokens,
                     const int64_t *parents, const double *temperatures, const int64_t *streams,
                     const int64_t *positions, const float *thresholds, int64_t *path, int64_t *emitted, int64_t *count,
                     int64_t batch, int64_t nodes, int64_t vocab) {
  if (nodes > MAX_NODES) return -1;
#pragma omp parallel for schedule(dynamic) if (batch > 1 && batch * vocab >= THREADED_LOGITS)
  for (int64_t b = 0; b < batch; b++) {
    int64_t choices[MAX_NODES], lengths[MAX_NODES], row = b * nodes, last = 0;  // a rejected node has length 0
    for (int64_t node = 0, at = row; node < nodes; node++, at++) {
      int64_t parent = parents[at];
      int follows = parent >= 0 && parent < node && lengths[parent] && choices[parent] == tokens[at];
      lengths[node] = tokens[at] < 0 ? 0 : follows ? lengths[parent] + 1 : node == 0;
      path[at] = emitted[at] = EMPTY;
      if (!lengths[node]) continue;
      Key key = temperatures ? (Key){streams[b], positions[at], 0, 0} : (Key){0};
      choices[node] = choose(logits + b * stride_b + node * stride_n, vocab, temperatures ? temperatures[b] : 0,
                             thresholds ? thresholds[at] : -INFINITY, key);
      if (lengths[node] > lengths[last]) last = node;
    }
    count[b] = lengths[last];
    for (int64_t k = count[b] - 1; k >= 0; k--, last = parents[row + last])
      path[row + k] = last, emitted[row + k] = choices[last];
  }
  return 0;
}
