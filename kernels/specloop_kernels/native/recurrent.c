// Convolutions and linear recurrences over trees; convolution.py and scan.py give the arguments. Strides count floats.
//
// A token takes the same steps in a tree, in text and in a commit, so its values do not depend on what shares its pass.
#include "program.h"

#include <omp.h>
#include <stdlib.h>

enum { MAX_NODES = 256, VECTORS = 4, WIDTH = VECTORS * LANES, CHANNELS = 1024 };

// 1 + the first row whose path leaves the `room` nodes, or 0.
static int64_t bad_path(const int64_t *path, const int64_t *count, int64_t nodes, int64_t room, int64_t rows) {
  for (int64_t row = 0; row < rows; row++) {
    if (count[row] > nodes) return row + 1;
    for (int64_t k = 0; path && k < count[row]; k++)
      if (path[row * nodes + k] < 0 || path[row * nodes + k] >= room) return row + 1;
  }
  return 0;
}

// Without `inputs`, `extent` counts each row's tokens of text. With them it is a tree's visible mask.
int64_t convolve(const float *x, int64_t token_stride, const float *weight, int64_t tap_stride, int64_t channel_stride,
                 const float *bias, const float *states, int64_t state_stride, float *inputs, int64_t input_stride,
                 const void *extent, float *output, int64_t new_nodes, int64_t nodes, int64_t rows, int64_t channels,
                 int64_t width, int64_t silu, int64_t threads) {
  int64_t first = nodes - new_nodes;
#pragma omp parallel for num_threads(threads)
  for (int64_t begin = 0; begin < channels; begin += CHANNELS) {
    int64_t size = MIN(CHANNELS, channels - begin);
    float factors[width][CHANNELS];
    for (int64_t tap = 0; tap < width; tap++)
      for (int64_t c = 0; c < size; c++) factors[tap][c] = weight[tap * tap_stride + (begin + c) * channel_stride];
    for (int64_t token = 0; token < rows * new_nodes; token++) {
      int64_t row = token / new_nodes, node = first + token % new_nodes;
      const uint8_t *seen = inputs ? (const uint8_t *)extent + token * nodes : NULL;
      float *out = output + token * channels + begin;
      if (seen ? !seen[node] : node >= ((const int64_t *)extent)[row]) {
        memset(out, 0, size * sizeof(float));
        continue;
      }
      if (inputs)
        memcpy(inputs + row * input_stride + node * channels + begin, x + token * token_stride + begin, size * 4);
      const float *taps[width];
      for (int64_t tap = width - 1; tap >= 0; tap--) {  // a negative node is an input of the text
        taps[tap] = begin + (node < 0       ? states + row * state_stride + (width - 1 + node) * channels
                             : node < first ? inputs + row * input_stride + node * channels
                                            : x + (row * new_nodes + node - first) * token_stride);
        for (node--; seen && node >= 0 && !seen[node];) node--;
      }
      for (int64_t c = 0; c < size; c += LANES) {
        floats total = bias ? load(bias + begin + c, size - c) : splat(0);
        for (int64_t tap = 0; tap < width; tap++)
          total = multiply_add(load(taps[tap] + c, size - c), load(factors[tap] + c, size - c), total);
        store(out + c, silu ? activate(total, SILU) : total, size - c);
      }
    }
  }
  return 0;
}

// Without a `path`, the nodes are taken in order.
int64_t commit_convolution(float *states, int64_t state_layer, int64_t state_stride, const float *inputs,
                           int64_t input_layer, int64_t input_stride, int64_t token_stride, const int64_t *path,
                           const int64_t *count, int64_t nodes, int64_t room, int64_t rows, int64_t layers,
                           int64_t held, int64_t channels) {
  int64_t failed = bad_path(path, count, nodes, room, rows);
  for (int64_t layer = 0; layer < layers && !failed; layer++)
    for (int64_t row = 0; row < rows; row++)
      for (int64_t place = 0; place < held && count[row] > 0; place++) {  // in rising order: the state shifts down
        float *state = states + layer * state_layer + row * state_stride;
        const float *scored = inputs + layer * input_layer + row * input_stride;
        int64_t step = count[row] + place - held;
        const float *from = step < 0 ? state + (held + step) * channels
                                     : scored + (path ? path[row * nodes + step] : step) * token_stride;
        memcpy(state + place * channels, from, channels * sizeof(float));
      }
  return failed;
}

// Up to WIDTH columns of one head's state. Columns do not mix, so a tile goes through a whole tree in the cache.
typedef struct { float *data; int64_t stride; } Tile;

INLINE float decay_factor(float decay) { return exponential(splat(decay))[0]; }

// to = factor * from + key * update^T
INLINE void advance(Tile to, Tile from, float factor, const float *key, const float *update, int64_t key_size,
                    int64_t columns) {
  floats u[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++) u[v] = load(update + v * LANES, columns - v * LANES);
  for (int64_t i = 0; i < key_size; i++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      int64_t left = columns - v * LANES;
      if (left <= 0) break;
      floats old = load(from.data + i * from.stride + v * LANES, left);
      store(to.data + i * to.stride + v * LANES, multiply_add(splat(key[i]), u[v], old * factor), left);
    }
  }
}

typedef struct {
  const float *query, *key, *value;
  float overlap, factor, rate, skip;  // query . key, and exp(decay)
} Step;

// A token's update and output, from one read of the state before it.
INLINE void score(Tile state, const Step *step, int64_t delta, float *update, float *out, int64_t key_size,
                  int64_t columns) {
  floats read[VECTORS] = {0}, predicted[VECTORS] = {0};
  for (int64_t i = 0; i < key_size; i++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      if (columns <= v * LANES) break;
      floats old = load(state.data + i * state.stride + v * LANES, columns - v * LANES);
      read[v] = multiply_add(splat(step->query[i]), old, read[v]);
      if (delta) predicted[v] = multiply_add(splat(step->key[i]), old, predicted[v]);
    }
  }
  UNROLL for (int v = 0; v < VECTORS; v++) {
    int64_t left = columns - v * LANES;
    floats value = load(step->value + v * LANES, left), u = (value - predicted[v] * step->factor) * step->rate;
    store(update + v * LANES, u, left);
    store(out + v * LANES, read[v] * step->factor + u * step->overlap + value * step->skip, left);
  }
}

// Full tiles get code without the tests for a ragged edge.
static void advance_tile(Tile to, Tile from, float factor, const float *key, const float *update, int64_t key_size,
                         int64_t columns) {
  if (columns == WIDTH)
    advance(to, from, factor, key, update, key_size, WIDTH);
  else
    advance(to, from, factor, key, update, key_size, columns);
}

static void score_tile(Tile state, const Step *step, int64_t delta, float *update, float *out, int64_t key_size,
                       int64_t columns) {
  if (columns == WIDTH && delta)
    score(state, step, 1, update, out, key_size, WIDTH);
  else if (columns == WIDTH)
    score(state, step, 0, update, out, key_size, WIDTH);
  else
    score(state, step, delta, update, out, key_size, columns);
}

static float dot(const float *a, const float *b, int64_t size) {
  floats sum = {0};
  for (int64_t i = 0; i < size; i += LANES) sum = multiply_add(load(a + i, size - i), load(b + i, size - i), sum);
  return sum_lanes(sum);
}

// Each node's parent, and the tile that holds the state after it: -1 for the committed state, and for a node without
// children, which needs none. A last child takes over its parent's tile, so a chain needs one.
typedef struct { int16_t parent[MAX_NODES], tile[MAX_NODES]; } Plan;

static int64_t plan_tree(Plan *plan, const uint8_t *visible, int64_t new_nodes, int64_t nodes) {
  int16_t last_child[MAX_NODES];
  int64_t tiles = 0, first = nodes - new_nodes;
  for (int64_t node = 0; node < nodes; node++) plan->parent[node] = last_child[node] = -1;
  for (int64_t node = first; node < nodes; node++) {
    const uint8_t *seen = visible + (node - first) * nodes;
    for (int64_t each = 0, parent = -1; each <= node && seen[node]; each++)
      if (seen[each]) plan->parent[each] = parent, parent = each;
  }
  for (int64_t node = 0; node < nodes; node++)
    if (plan->parent[node] >= 0) last_child[plan->parent[node]] = node;
  for (int64_t node = 0; node < nodes; node++) {
    int64_t parent = plan->parent[node];
    plan->tile[node] = last_child[node] < 0 ? -1 : parent >= 0 && last_child[parent] == node ? plan->tile[parent] : tiles++;
  }
  return tiles;
}

// Without `node_keys`, `extent` counts each row's tokens of text. With them it is a tree's visible mask.
int64_t scan(const float *queries, int64_t query_stride, const float *keys, int64_t key_stride, const float *values,
             int64_t value_stride, const float *decays, int64_t decay_stride, const float *rates, int64_t rate_stride,
             float *states, int64_t state_stride, float *node_keys, int64_t node_key_stride, float *node_updates,
             int64_t node_update_stride, float *node_decays, int64_t node_decay_stride, const void *extent,
             int64_t new_nodes, int64_t nodes, const float *skip, float *output, int64_t groups, int64_t rows,
             int64_t heads, int64_t key_size, int64_t value_size, int64_t delta, int64_t normalise, double scale,
             double eps, int64_t threads) {
  const uint8_t *visible = node_keys ? extent : NULL;
  int64_t first = visible ? nodes - new_nodes : 0, tiles = 1, parts = CDIV(value_size, WIDTH);
  Plan *plans = malloc(rows * sizeof(Plan));
  for (int64_t row = 0; plans && visible && row < rows; row++) {
    int64_t needed = plan_tree(plans + row, visible + row * new_nodes * nodes, new_nodes, nodes);
    tiles = MAX(tiles, needed);
  }
  int64_t tile_size = key_size * WIDTH, record = 2 * key_size + 1;  // a query, a key and their product
  float *records = malloc(rows * new_nodes * groups * record * sizeof(float));
  float *scratch = aligned_alloc(64, threads * tiles * tile_size * sizeof(float));
  int64_t status = plans && records && scratch ? DONE : OUT_OF_MEMORY;
#define LIVE(row, new) \
  (visible ? visible[((row) * new_nodes + (new)) * nodes + first + (new)] : (new) < ((const int64_t *)extent)[row])
  if (status == DONE)
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t task = 0; task < rows * new_nodes * groups; task++) {
      int64_t token = task / groups, group = task % groups, row = token / new_nodes, new = token % new_nodes;
      if (!LIVE(row, new)) continue;
      const float *q = queries + token * query_stride + group * key_size, *k = keys + token * key_stride + group * key_size;
      float *query = records + task * record, *key = query + key_size;
      float q_scale = (normalise ? 1 / sqrtf(dot(q, q, key_size) + (float)eps) : 1) * (float)scale;
      float k_scale = normalise ? 1 / sqrtf(dot(k, k, key_size) + (float)eps) : 1;
      for (int64_t i = 0; i < key_size; i++) query[i] = q[i] * q_scale, key[i] = k[i] * k_scale;
      key[key_size] = dot(query, key, key_size);
      if (visible)
        memcpy(node_keys + row * node_key_stride + ((first + new) * groups + group) * key_size, key, key_size * 4);
    }
    float *own = scratch + omp_get_thread_num() * tiles * tile_size;
#pragma omp for schedule(dynamic, 4)
    for (int64_t task = 0; task < rows * heads * parts; task++) {
      int64_t row = task / (heads * parts), head = task / parts % heads, group = head / (heads / groups);
      int64_t begin = task % parts * WIDTH, columns = MIN(WIDTH, value_size - begin), at = head * value_size + begin;
      Tile committed = {states + row * state_stride + head * key_size * value_size + begin, value_size};
      const Plan *plan = plans + row;
      for (int64_t node = 0; node < first + new_nodes; node++) {
        Tile before = committed, after = committed;
        float unkept[WIDTH], *update = unkept, *decay = NULL;
        if (visible) {
          if (plan->parent[node] >= 0) before = (Tile){own + plan->tile[plan->parent[node]] * tile_size, WIDTH};
          after = (Tile){plan->tile[node] < 0 ? NULL : own + plan->tile[node] * tile_size, WIDTH};
          update = node_updates + row * node_update_stride + node * heads * value_size + at;
          decay = node_decays + row * node_decay_stride + node * heads + head;
        }
        if (node < first) {
          const float *key = node_keys + row * node_key_stride + (node * groups + group) * key_size;
          if (after.data) advance_tile(after, before, decay_factor(*decay), key, update, key_size, columns);
          continue;
        }
        int64_t token = row * new_nodes + node - first;
        float *out = output + token * heads * value_size + at;
        if (!LIVE(row, node - first)) {
          memset(out, 0, columns * sizeof(float));
          continue;
        }
        const float *query = records + (token * groups + group) * record, *key = query + key_size;
        float own_decay = decays[token * decay_stride + head];
        Step step = {query, key, values + token * value_stride + at, key[key_size], decay_factor(own_decay),
                     rates[token * rate_stride + head], skip ? skip[head] : 0};
        if (decay && !begin) *decay = own_decay;
        score_tile(before, &step, delta, update, out, key_size, columns);
        if (after.data) advance_tile(after, before, step.factor, key, update, key_size, columns);
      }
    }
  }
#undef LIVE
  free(plans), free(records), free(scratch);
  return status;
}

int64_t commit_scan(float *states, int64_t state_layer, int64_t state_stride, const float *keys, int64_t key_layer,
                    int64_t key_stride, const float *updates, int64_t update_layer, int64_t update_stride,
                    const float *decays, int64_t decay_layer, int64_t decay_stride, const int64_t *path,
                    const int64_t *count, int64_t nodes, int64_t room, int64_t rows, int64_t layers, int64_t heads,
                    int64_t groups, int64_t key_size, int64_t value_size, int64_t threads) {
  int64_t failed = bad_path(path, count, nodes, room, rows);
  if (failed) return failed;
#pragma omp parallel for num_threads(threads) schedule(dynamic, 4)
  for (int64_t task = 0; task < layers * rows * heads; task++) {
    int64_t layer = task / (rows * heads), row = task / heads % rows, head = task % heads;
    float *state = states + layer * state_layer + row * state_stride + head * key_size * value_size;
    for (int64_t begin = 0; begin < value_size; begin += WIDTH)
      for (int64_t k = 0; k < count[row]; k++) {
        int64_t node = path[row * nodes + k], at = node * heads + head;
        const float *key = keys + layer * key_layer + row * key_stride + at / (heads / groups) * key_size;
        const float *update = updates + layer * update_layer + row * update_stride + at * value_size + begin;
        float factor = decay_factor(decays[layer * decay_layer + row * decay_stride + at]);
        Tile tile = {state + begin, value_size};
        advance_tile(tile, tile, factor, key, update, key_size, MIN(WIDTH, value_size - begin));
      }
  }
  return 0;
}
